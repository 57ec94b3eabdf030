//! What a game's traffic costs: every player sends once a tick, and is sent a snapshot on the tick.

use std::time::Duration;

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::{Bench, Results};
use crate::charts::{self, Bars};
use crate::clients::{Outcome, Schedule, Traffic};
use crate::contenders::*;
use crate::servers::{Rules, SNAPSHOT_BYTES};

/// The first can serve only one process, since a queue takes only one AF_XDP socket.
const CONTENDERS: &[Contender] = &[LIBXDP, NET64, NET64_SOCKET, NET64_IO_URING, RECVFROM, RECVMMSG, IO_URING, TOKIO];

const INPUT_BYTES: u16 = 64;
/// A turn ends with a tick or two of snapshots for no input, which are then a small part of it.
const FEWEST_TICKS: u32 = 20;
const CLIENT_POLL: Duration = Duration::from_micros(50);

pub(super) struct Game {
    name: &'static str,
    processes: u16,
    rules: Rules,
    /// The most CPU time that Net64 may take, as a share of the best socket server's.
    target_share: f64,
}

pub(super) const WORLD: Game =
    Game { name: "world", processes: 1, rules: Rules { players: 2000, ticks_a_second: 60 }, target_share: 0.333 };
pub(super) const MATCHES: Game =
    Game { name: "matches", processes: 40, rules: Rules { players: 64, ticks_a_second: 30 }, target_share: 0.5 };

struct Sample {
    outcome: Outcome,
    cpu: Duration,
}

impl Sample {
    /// In nanoseconds, over the packets of both directions.
    fn cpu_a_packet(&self) -> f64 {
        self.cpu.as_nanos() as f64 / (self.outcome.answered + self.outcome.replies) as f64
    }

    /// In milliseconds from an input to the snapshot that answers it, the wait for the tick included.
    fn delay(&self, share: f64) -> f64 {
        self.outcome.round_trips.micros(share) / 1e3
    }

    fn lost(&self) -> u64 {
        self.outcome.sent.saturating_sub(self.outcome.answered)
    }
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets, game: &Game) -> Result<()> {
    let Game { name, processes, rules: rules @ Rules { players, ticks_a_second }, target_share } = *game;
    println!(
        "\n## {name}: {processes} x {players} players at {ticks_a_second} Hz, {INPUT_BYTES} bytes in, {SNAPSHOT_BYTES} out\n"
    );
    let flows = players * u32::from(processes);
    let (request_bytes, reply_bytes) = (INPUT_BYTES, SNAPSHOT_BYTES as u16);
    let traffic = Traffic { flows, ports: processes, request_bytes, reply_bytes, poll: CLIENT_POLL };
    let ticks = FEWEST_TICKS.max(bench.run.round_time.div_duration_f64(rules.period()) as u32);
    let rate = flows * ticks_a_second;
    let schedule = Schedule { requests: flows * ticks, rate, random: false, moderation: bench.moderation() };

    let mut rigs = bench.rigs(
        &CONTENDERS[usize::from(processes > 1)..],
        Job { processes, game: Some(rules), ..Job::ECHO },
        |_| traffic,
    )?;
    let results = Results::measure(bench, &mut rigs, |rig| {
        let (outcome, cpu) = rig.take_turn(|turn| turn.send(schedule))?;
        ensure!(outcome.answered > 0, "{} answered nothing", rig.contender.name);
        Ok(Sample { outcome, cpu })
    })?;

    let rows = results.rows(|samples| {
        let total = |count: fn(&Sample) -> u64| samples.iter().map(count).sum::<u64>();
        let cpu = Summary::by(samples, Sample::cpu_a_packet);
        [
            cpu.to_string(),
            format!("{:.0}%", cpu.median * f64::from(2 * rate) / 1e7),
            Summary::by(samples, |sample| sample.delay(0.5)).to_string(),
            Summary::by(samples, |sample| sample.delay(0.99)).to_string(),
            format!("{} of {}", total(Sample::lost), total(|sample| sample.outcome.sent)),
            total(|sample| sample.outcome.link_drops).to_string(),
        ]
    });
    print_table(&["server", "CPU a packet, ns", "of a core", "p50, ms", "p99, ms", "inputs lost", "link drops"], &rows);

    let best = results.best(&SOCKET_SERVERS, Sample::cpu_a_packet);
    for (ours, theirs) in [(&NET64, &BASELINE), (&NET64, &LIBXDP), (&LIBXDP, best.unwrap_or(&RECVMMSG))] {
        if let Some(ratio) = results.ratio(ours, theirs, Sample::cpu_a_packet) {
            println!("CPU a packet, {} over {}: {ratio}", ours.name, theirs.name);
        }
    }
    if let Some((ours, best)) = results.of(&NET64).zip(best) {
        let mut judge = |what: &str, rival: &Contender, figure: fn(&Sample) -> f64, most| {
            let ratio = results.ratio(&NET64, rival, figure);
            ratio.map(|ratio| {
                targets.judge(&format!("{name}: {what}, net64 over {}", rival.name), &ratio, Bound::AtMost(most))
            })
        };
        judge("CPU a packet", best, Sample::cpu_a_packet, target_share);
        if processes == 1 {
            let p99 = |sample: &Sample| sample.delay(0.99);
            judge("p99", results.best(&SOCKET_SERVERS, p99).unwrap_or(best), p99, 1.0);
            // A veth ring overflows whenever the hypervisor takes a core away for a moment, whatever the server.
            let lost = ours.iter().map(|sample| sample.lost().saturating_sub(sample.outcome.link_drops)).sum::<u64>();
            targets.judge(
                &format!("{name}: inputs lost, link drops apart"),
                &Summary::of([lost as f64]),
                Bound::AtMost(0.0),
            );
        }
    }
    let bars = results.0.iter().map(|(name, samples)| (*name, Summary::by(samples, Sample::cpu_a_packet)));
    let chart = [Bars { title: name.to_owned(), bars: bars.collect() }];
    charts::bars(bench.options.charts.as_deref(), name, "CPU a packet, ns (less is better)", &chart)
}
