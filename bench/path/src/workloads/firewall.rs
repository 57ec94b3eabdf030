//! What a firewall that changes every second costs a router with 100,000 sessions.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::Namespace;

use super::Bench;
use crate::clients::{Schedule, Traffic};
use crate::contenders::{Job, NET64};
use crate::link::run_in;
use crate::runner::Turn;

const SESSIONS: u32 = 100_000;
/// One port would have too few client ports for that many sessions.
const PORTS: u16 = 2;
/// The packets a second of all sessions together.
const RATE: u32 = 100_000;

const RULESET: &str = "add table inet t ; add set inet t banned { type ipv4_addr ; } ; \
    add chain inet t input { type filter hook input priority 0 ; } ; add rule inet t input ip saddr @banned drop";

/// What is done to the firewall every second.
struct Change {
    name: &'static str,
    /// The arguments of `nft` for the change with this number.
    command: Option<fn(u8) -> String>,
}

const CHANGES: [Change; 4] = [
    Change { name: "nothing", command: None },
    Change {
        name: "an address joins a set",
        command: Some(|n| format!("add element inet t banned {{ 203.0.113.{n} }}")),
    },
    Change {
        name: "a rule drops an address",
        command: Some(|n| format!("insert rule inet t input ip saddr 198.51.100.{n} drop")),
    },
    Change { name: "any other rule", command: Some(|n| format!("insert rule inet t input meta mark {n} counter")) },
];

struct Sample {
    /// The per cent of all sessions that had a packet go through the kernel, in each second.
    judged: f64,
    /// Per cent of a core.
    cpu: f64,
    /// Per cent of the packets, apart from those that the link dropped.
    lost: f64,
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let seconds = (bench.several_leases().as_secs() as u32 / 3).max(1);
    println!("\n## {SESSIONS} sessions that send once a second, while the firewall changes every second");

    let traffic = Traffic { flows: SESSIONS, ports: PORTS, request_bytes: 64, reply_bytes: 64, poll: Duration::ZERO };
    let mut runner = bench.runner(&NET64, Job { processes: PORTS, ..Job::ECHO }, traffic)?;
    let schedule = Schedule { requests: RATE * seconds, rate: RATE, random: false, moderation: bench.moderation() };
    let samples = runner.take_turn(|turn| {
        run_in(turn.namespace(), "nft", RULESET)?;
        // Every lease that the ruleset has ended is renewed before the first measurement.
        turn.send(Schedule { requests: 3 * RATE, ..schedule })?;
        CHANGES.iter().map(|change| sample(turn, change, schedule)).collect::<Result<Vec<_>>>()
    })?;

    let mut rows = Vec::new();
    for (change, Sample { judged, cpu, lost }) in CHANGES.iter().zip(&samples) {
        rows.push(vec![change.name.to_owned(), format!("{judged:.1}"), format!("{cpu:.0}"), format!("{lost:.3}")]);
    }
    print_table(
        &["every second", "sessions that the kernel sees in a second, %", "per cent of a core", "lost, %"],
        &rows,
    );

    for (change, sample) in CHANGES.iter().zip(&samples).skip(1).take(2) {
        let what = format!("firewall: packets through the kernel when {}, over no change", change.name);
        targets.judge(&what, &Summary::of([sample.judged / samples[0].judged]), Bound::AtMost(1.1));
    }
    Ok(())
}

fn sample(turn: &mut Turn<'_>, change: &Change, schedule: Schedule) -> Result<Sample> {
    let router = turn.server.router.as_ref().context("there is no router")?;
    let namespace = turn.namespace();
    let before = router.status()?.packets;
    let start = Instant::now();

    let is_done = AtomicBool::new(false);
    let measurement = thread::scope(|scope| {
        let changer = scope.spawn(|| keep_changing(namespace, change, &is_done));
        let measurement = turn.send(schedule);
        is_done.store(true, Ordering::Relaxed);
        changer.thread().unpark();
        changer.join().expect("changing the firewall does not panic").and(measurement)
    })?;

    let seconds = start.elapsed().as_secs_f64();
    let by_kernel = router.status()?.packets.received_by.socket - before.received_by.socket;
    let outcome = measurement.outcome;
    Ok(Sample {
        judged: 100.0 * by_kernel as f64 / seconds / f64::from(SESSIONS),
        cpu: 100.0 * measurement.cpu.as_secs_f64() / seconds,
        lost: 100.0 * outcome.sent.saturating_sub(outcome.answered + outcome.link_drops) as f64 / outcome.sent as f64,
    })
}

fn keep_changing(namespace: &Namespace, change: &Change, is_done: &AtomicBool) -> Result<()> {
    let Some(command) = change.command else { return Ok(()) };
    for number in (1..=u8::MAX).take_while(|_| !is_done.load(Ordering::Relaxed)) {
        run_in(namespace, "nft", &command(number))?;
        thread::park_timeout(Duration::from_secs(1));
    }
    Ok(())
}
