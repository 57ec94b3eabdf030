//! The instructions that a server takes in true zero-copy, with the kernel's and the driver's.
//!
//! In [the guest](crate::guest), a nanosecond of CPU time is one instruction. The clients run on the same CPU, in threads of
//! their own, which are not counted.

use std::time::Duration;

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use super::games::{Game, inputs_lost};
use super::results::{Results, Series};
use crate::clients::{Schedule, Traffic};
use crate::contenders::{
    BASELINE, Contender, IO_URING, Job, LIBXDP, NET64, RECVFROM, RECVMMSG, SOCKET_SERVERS, TOKIO, XDP_TX,
};
use crate::profile::Profile;
use crate::runner::{Runner, Turn};
use crate::servers::ZERO_COPY;

const CONTENDERS: &[Contender] = &[XDP_TX, LIBXDP, NET64, RECVFROM, RECVMMSG, IO_URING, TOKIO];

/// The targets are for echoes of this size.
const TARGET_SIZE: u16 = 64;
const WINDOW: u16 = 192;
const SETTLING_TIME: Duration = Duration::from_millis(10);
/// The players all join at once, and it takes a few seconds until each has its leases and is established.
const SETTLING_TURNS: u32 = 4;

/// What one turn took.
struct Count {
    /// The instructions for each echo, or for each packet of a game.
    instructions: f64,
    lost: u64,
}

fn instructions(count: &Count) -> f64 {
    count.instructions
}

pub(super) fn echo(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let flows = bench.options.flows;
    for &size in &bench.options.size {
        println!("\n## Instructions for a {size}-byte echo: {flows} flows, {WINDOW} packets under way\n");
        let traffic = Traffic { flows, ports: 1, request_bytes: size, reply_bytes: size, poll: Duration::ZERO };
        let results = measure(
            bench,
            bench.runners(CONTENDERS, Job::ECHO, |_| traffic)?,
            |_| Ok(()),
            |turn| {
                turn.clients.start_loop(WINDOW)?;
                bench.run.sleep(SETTLING_TIME)?;
                let before = (turn.cpu_time()?, turn.clients.loop_progress()?.echoes);
                bench.run.sleep(bench.run.round_time)?;
                let (cpu, echoes) = (turn.cpu_time()? - before.0, turn.clients.loop_progress()?.echoes - before.1);
                ensure!(echoes > 0, "nothing was echoed");
                Ok(Count { instructions: cpu.as_nanos() as f64 / echoes as f64, lost: turn.clients.stop_loop(WINDOW)? })
            },
        )?;
        if let Some(ours) = results.of(&NET64).filter(|_| size == TARGET_SIZE) {
            targets.judge("Instructions for an echo", &Summary::by(ours, instructions), Bound::AtMost(1700.0));
            if let Some(ratio) = results.ratio(&RECVMMSG, &NET64, instructions) {
                targets.judge("Instructions for an echo, recvmmsg over net64", &ratio, Bound::AtLeast(6.5));
            }
        }
    }
    Ok(())
}

/// Measures a game. Net64 may take `target_share` of the best socket server's instructions.
pub(super) fn game(bench: &Bench<'_>, targets: &mut Targets, game: &Game, target_share: f64) -> Result<()> {
    println!("\n## Instructions for a packet of the {}\n", game.name);
    let (job, traffic, schedule) = game.plan(bench);
    let mut runners = bench.runners(game.contenders, job, |_| traffic)?;
    runners.retain(|runner| [&BASELINE].into_iter().chain(CONTENDERS).any(|it| it.name == runner.contender.name));
    let settle = |turn: &mut Turn<'_>| {
        turn.send(Schedule { requests: SETTLING_TURNS * schedule.requests, ..schedule }).map(drop)
    };
    let results = measure(bench, runners, settle, |turn| {
        let measurement = turn.send(schedule)?;
        ensure!(measurement.outcome.answered > 0, "it answered nothing");
        let lost = inputs_lost(&measurement);
        ensure!(lost <= measurement.outcome.sent / 100, "it lost {lost} inputs, so its count is void");
        Ok(Count { instructions: super::games::cpu_per_packet(&measurement), lost })
    })?;
    if let Some(rival) = results.best(&SOCKET_SERVERS, instructions)
        && let Some(ratio) = results.ratio(&NET64, rival, instructions)
    {
        let what = format!("{}: instructions for a packet, net64 over {}", game.name, rival.name);
        targets.judge(&what, &ratio, Bound::AtMost(target_share));
    }
    Ok(())
}

/// Has the runners take turns at `count`, and prints their figures. A server with a router does `settle` first.
fn measure(
    bench: &Bench<'_>,
    mut runners: Vec<Runner<'_>>,
    settle: impl Fn(&mut Turn<'_>) -> Result<()>,
    count: impl Fn(&mut Turn<'_>) -> Result<Count>,
) -> Result<Results<Count>> {
    let results = Results::measure(bench.run, &mut runners, |runner| {
        let name = runner.contender.name;
        let counted = runner.take_turn(|turn| {
            let says_zero_copy = turn.server.processes.iter().any(|process| process.output().contains(ZERO_COPY));
            ensure!(name != LIBXDP.name || says_zero_copy, "it is not in zero-copy mode");
            if turn.server.router.is_some() {
                settle(turn)?;
            }
            let counted = count(turn)?;
            // Sampling costs instructions too, so it has a run of its own.
            if bench.options.profile {
                let profile = Profile::start()?;
                count(turn)?;
                println!("\nThe functions of {name}:");
                profile.print(&Vec::from_iter(turn.pids()), counted.instructions)?;
            }
            Ok(counted)
        })?;
        ensure!(
            runner.router_summary().is_none_or(|it| it.contains("xdp-zerocopy")),
            "{name} is not in zero-copy mode"
        );
        Ok(counted)
    })?;

    let best_socket_server = results.best(&SOCKET_SERVERS, instructions).and_then(|best| results.of(best));
    let row = |Series { name, samples }: &Series<Count>| {
        let ratio = best_socket_server.map(|theirs| Summary::ratio(samples, theirs, instructions).to_string());
        let lost = samples.iter().map(|count| count.lost).sum::<u64>().to_string();
        vec![name.to_string(), Summary::by(samples, instructions).to_string(), ratio.unwrap_or_default(), lost]
    };
    let header = ["server", "instructions", "over the best socket server", "lost"];
    print_table(&header, &Vec::from_iter(results.series().iter().map(row)));
    Ok(results)
}
