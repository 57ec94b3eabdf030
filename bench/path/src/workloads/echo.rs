//! The most echoes a second that one server core can give.
//!
//! A fixed window of packets circulates between the server and the clients, so the server always has work and is never
//! sent more than it can hold.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, cores, hand_off, print_table};

use super::{Bench, Results, TARGET_FLOWS};
use crate::charts::{self, Bars};
use crate::clients::Traffic;
use crate::contenders::*;
use crate::rig::Turn;
use crate::system_calls::SystemCalls;

const CONTENDERS: &[Contender] =
    &[NET64, WATCHED, LIBXDP, NET64_SOCKET, NET64_IO_URING, RECVFROM, RECVMMSG, IO_URING, TOKIO];

/// The targets are for payloads of this size.
const TARGET_SIZE: u16 = 64;
/// Time for the caches and the scheduler to settle after the previous contender, before a measurement starts.
const SETTLING_TIME: Duration = Duration::from_millis(30);
/// Above this share of the server core for other work, the report warns. The meter itself is good to a few per cent.
const TOLERABLE_DISTURBANCE: f64 = 0.1;

struct Sample {
    /// Millions of echoes a second.
    rate: f64,
    /// Nanoseconds an echo.
    cpu: f64,
    /// Packets of the window that never came home.
    lost: u64,
    /// The share of the server core that went to anything else.
    disturbance: f64,
    /// The share of the client core that was in use. Near 1, the clients may be the limit.
    client_load: f64,
    /// Whether the two cores shared a cache, just afterwards.
    near: bool,
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let (flows, window) = (bench.options.flows, bench.options.window);
    // The interval at which each kind of server is fastest. A shorter one keeps the two cores fighting over the same
    // cache lines. With a longer one, a fast server runs out of packets meanwhile.
    let poll = |contender: &Contender| {
        Duration::from_micros(bench.options.client_poll.unwrap_or(if contender.uses_sockets() { 100 } else { 20 }))
    };
    let traffic =
        |contender: &Contender| Traffic { flows, ports: 1, request_bytes: 0, reply_bytes: 0, poll: poll(contender) };
    let mut rigs = bench.rigs(CONTENDERS, Job::ECHO, traffic)?;
    let mut chart = Vec::new();
    for &size in &bench.options.size {
        println!("\n## {size}-byte echoes: {flows} flows, {window} packets under way\n");
        rigs.iter_mut().for_each(|rig| (rig.traffic.request_bytes, rig.traffic.reply_bytes) = (size, size));
        let results = Results::measure(bench, &mut rigs, |rig| rig.take_turn(|turn| sample(bench, turn)))?;
        let calls = rigs.iter_mut().map(|rig| rig.take_turn(|turn| system_calls_an_echo(bench, turn)));
        let calls = Results(
            results
                .0
                .iter()
                .map(|(name, _)| *name)
                .zip(calls)
                .map(|(name, calls)| Ok((name, vec![calls?])))
                .collect::<Result<_>>()?,
        );
        report(&results, &calls);
        compare(&results, &calls, (size == TARGET_SIZE && flows >= TARGET_FLOWS).then_some(targets));
        let bars = results.0.iter().map(|(name, samples)| (*name, Summary::by(samples, |sample| sample.rate)));
        chart.push(Bars { title: format!("{size} bytes"), bars: bars.collect() });
    }
    charts::bars(bench.options.charts.as_deref(), "echo", "million echoes a second", &chart)
}

fn sample(bench: &Bench<'_>, turn: &mut Turn<'_>) -> Result<Sample> {
    let (run, window) = (bench.run, bench.options.window);
    let read = |turn: &mut Turn<'_>| {
        let idle = [cores::idle_time(run.cores.server)?, cores::idle_time(run.cores.client)?];
        anyhow::Ok((idle, turn.cpu_time()?, Instant::now(), turn.clients.count_echoes()?))
    };
    turn.clients.start_loop(window)?;
    run.sleep(SETTLING_TIME)?;
    let (idle_before, cpu_before, start, (echoes_before, clients_start)) = read(turn)?;
    run.sleep(run.round_time)?;
    let (idle, cpu, end, (echoes, clients_end)) = read(turn)?;
    let lost = turn.clients.stop_loop(window)?;
    ensure!(
        echoes > echoes_before,
        "nothing was echoed, and {lost} packets were lost; on a busy host, raise --round-ms"
    );

    // Each host has its own clock, and reads it beside its own meters.
    let rate = (echoes - echoes_before) as f64 / (clients_end - clients_start).as_secs_f64();
    let share = |time: Duration| time.div_duration_f64(end - start);
    Ok(Sample {
        rate: rate / 1e6,
        cpu: 1e9 * share(cpu - cpu_before) / rate,
        lost,
        disturbance: 1.0 - share(idle[0].saturating_sub(idle_before[0]) + (cpu - cpu_before)),
        client_load: 1.0 - share(idle[1].saturating_sub(idle_before[1])),
        near: hand_off::measure(run.cores)? < hand_off::SHARED_CACHE,
    })
}

/// In a turn of its own, because counting slows every call down.
fn system_calls_an_echo(bench: &Bench<'_>, turn: &mut Turn<'_>) -> Result<f64> {
    let mut calls = SystemCalls::on_core(bench.run.cores.server)?;
    turn.clients.start_loop(bench.options.window)?;
    bench.run.sleep(bench.run.round_time)?;
    turn.clients.stop_loop(bench.options.window)?;
    Ok(calls.so_far()? as f64 / turn.clients.count_echoes()?.0 as f64)
}

fn report(results: &Results<Sample>, calls: &Results<f64>) {
    let mut rows = results.rows(|samples| {
        [
            Summary::by(samples, |sample| sample.rate).to_string(),
            Summary::by(samples, |sample| sample.cpu).to_string(),
            format!("{:.0}%", 100.0 * Summary::by(samples, |sample| sample.client_load).median),
            samples.iter().map(|sample| sample.lost).sum::<u64>().to_string(),
        ]
    });
    rows.iter_mut().zip(&calls.0).for_each(|(row, (_, calls))| row.insert(3, format!("{:.3}", calls[0])));
    let header =
        ["server", "million echoes a second", "CPU an echo, ns", "system calls an echo", "client core", "lost"];
    print_table(&header, &rows);
    for (name, samples) in &results.0 {
        let disturbance = Summary::by(samples, |sample| sample.disturbance).median;
        if disturbance > TOLERABLE_DISTURBANCE {
            println!("Warning: other work took {:.0}% of the server core from {name}", 100.0 * disturbance);
        }
    }
}

fn compare(results: &Results<Sample>, calls: &Results<f64>, mut targets: Option<&mut Targets>) {
    let best = results.best(&SOCKET_SERVERS, |sample| -sample.rate).unwrap_or(&RECVMMSG);
    let mut rows = Vec::new();
    for (ours, theirs, least) in [
        (&NET64, best, Some(4.0)),
        (&NET64, &LIBXDP, Some(0.85)),
        (&NET64_SOCKET, &RECVMMSG, Some(0.8)),
        (&NET64_IO_URING, &RECVMMSG, Some(0.8)),
        (&WATCHED, &NET64, Some(0.98)),
        (&LIBXDP, best, None),
        (&NET64, &BASELINE, None),
    ] {
        let Some(ratio) = results.ratio(ours, theirs, |sample| sample.rate) else { continue };
        let pairs = || results.of(ours).into_iter().flatten().zip(results.of(theirs).into_iter().flatten());
        let when = |near: bool| {
            let alike = pairs().filter(|(a, b)| a.near == near && b.near == near);
            let ratios: Vec<f64> = alike.map(|(a, b)| a.rate / b.rate).collect();
            if ratios.is_empty() {
                String::new()
            } else {
                format!("{:.2} in {}", Summary::of(ratios.clone()).median, ratios.len())
            }
        };
        let what = format!("{} over {}", ours.name, theirs.name);
        rows.push(vec![what.clone(), ratio.to_string(), when(true), when(false)]);
        if let Some((targets, least)) = targets.as_mut().zip(least) {
            targets.judge(&format!("Echo rate, {what}"), &ratio, Bound::AtLeast(least));
        }
    }
    if !rows.is_empty() {
        print_table(&["rate", "all rounds", "rounds with a shared cache", "rounds without"], &rows);
    }
    if let Some((targets, calls)) = targets.zip(calls.of(&NET64)) {
        targets.judge("System calls an echo", &Summary::of(calls.to_vec()), Bound::AtMost(0.1));
    }
}
