//! The most echoes a second that one server core can give.
//!
//! A fixed window of packets circulates between the server and the clients, so the server always has work and is never
//! sent more than it can hold.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Run, Summary, Targets, core_distance, cores, print_table};

use super::Bench;
use super::results::{Results, Series};
use crate::charts::{self, BarPanel};
use crate::clients::{LoopProgress, Traffic};
use crate::contenders::{
    BASELINE, Contender, IO_URING, ISOLATED, Job, LIBXDP, NET64, NET64_IO_URING, NET64_SOCKET, RECVFROM, RECVMMSG,
    SOCKET_SERVERS, TOKIO, WATCHED,
};
use crate::runner::Turn;
use crate::system_calls::SystemCalls;

const CONTENDERS: &[Contender] =
    &[NET64, ISOLATED, WATCHED, LIBXDP, NET64_SOCKET, NET64_IO_URING, RECVFROM, RECVMMSG, IO_URING, TOKIO];

/// Most targets are for payloads of this size.
const TARGET_SIZE: u16 = 64;
/// The least rate beside libxdp, for each size of payload.
const TARGETS_BESIDE_LIBXDP: [(u16, f64); 3] = [(64, 0.9), (400, 0.85), (1200, 0.8)];
/// The targets hold from this many flows up.
const TARGET_FLOWS: u32 = 1000;
/// Time for the caches and the scheduler to settle after the previous contender, before a measurement starts.
const SETTLING_TIME: Duration = Duration::from_millis(30);
/// Above this share of the server core for other work, the report warns. The meter itself is good to a few per cent.
const TOLERABLE_DISTURBANCE: f64 = 0.1;

/// The figures of one turn.
struct Sample {
    /// Millions of echoes a second.
    rate: f64,
    /// Nanoseconds of the server's CPU time for each echo.
    cpu: f64,
    /// Packets of the window that never came back.
    lost: u64,
    /// The share of the server core that went to anything else.
    disturbance: f64,
    /// The share of the client core that was in use. Near 1, the clients may be the limit.
    client_load: f64,
    /// Whether the two cores shared a cache, just after the turn.
    shared_cache: bool,
}

/// All the meters at one moment.
struct Reading {
    server_idle: Duration,
    client_idle: Duration,
    cpu: Duration,
    time: Instant,
    progress: LoopProgress,
}

impl Reading {
    fn take(run: &Run, turn: &mut Turn<'_>) -> Result<Self> {
        Ok(Self {
            server_idle: cores::idle_time(run.cores.server)?,
            client_idle: cores::idle_time(run.cores.client)?,
            cpu: turn.cpu_time()?,
            time: Instant::now(),
            progress: turn.clients.loop_progress()?,
        })
    }
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let flows = bench.options.flows;
    let window = bench.options.window;
    let mut runners = bench.runners(CONTENDERS, Job::ECHO, |contender| {
        // The interval at which each kind of server is fastest. A shorter one keeps the two cores fighting over the same
        // cache lines. With a longer one, a fast server runs out of packets meanwhile.
        let best_poll = if contender.uses_sockets() { 100 } else { 20 };
        let poll = Duration::from_micros(bench.options.client_poll.unwrap_or(best_poll));
        Traffic { flows, ports: 1, request_bytes: 0, reply_bytes: 0, poll }
    })?;

    let mut chart = Vec::new();
    for &size in &bench.options.size {
        println!("\n## {size}-byte echoes: {flows} flows, {window} packets under way\n");
        for runner in &mut runners {
            runner.traffic.request_bytes = size;
            runner.traffic.reply_bytes = size;
        }

        let run = bench.run;
        let results = Results::measure(run, &mut runners, |runner| runner.take_turn(|turn| sample(run, window, turn)))?;
        let calls = Results::measure_once(&mut runners, |runner| {
            runner.take_turn(|turn| system_calls_per_echo(run, window, turn))
        })?;

        report(&results, &calls);
        report_comparisons(&results);
        if flows >= TARGET_FLOWS {
            judge(&results, &calls, size, targets);
        }
        chart.push(BarPanel { title: format!("{size} bytes"), bars: results.bars(|sample| sample.rate) });
    }
    charts::bars(bench.options.charts.as_deref(), "echo", "million echoes a second", &chart)
}

fn sample(run: &Run, window: u16, turn: &mut Turn<'_>) -> Result<Sample> {
    turn.clients.start_loop(window)?;
    run.sleep(SETTLING_TIME)?;
    let before = Reading::take(run, turn)?;
    run.sleep(run.round_time)?;
    let after = Reading::take(run, turn)?;
    let lost = turn.clients.stop_loop(window)?;
    ensure!(
        after.progress.echoes > before.progress.echoes,
        "nothing was echoed, and {lost} packets were lost; on a busy host, raise --round-ms"
    );

    // Each host has its own clock, and reads it beside its own meters.
    let echoes = after.progress.echoes - before.progress.echoes;
    let rate = echoes as f64 / (after.progress.elapsed - before.progress.elapsed).as_secs_f64();
    let share = |time: Duration| time.div_duration_f64(after.time - before.time);
    let cpu = after.cpu - before.cpu;
    Ok(Sample {
        rate: rate / 1e6,
        cpu: 1e9 * share(cpu) / rate,
        lost,
        disturbance: 1.0 - share(after.server_idle.saturating_sub(before.server_idle) + cpu),
        client_load: 1.0 - share(after.client_idle.saturating_sub(before.client_idle)),
        shared_cache: core_distance::measure(run.cores)? < core_distance::SHARED_CACHE,
    })
}

/// Counts the system calls for each echo. That takes a turn of its own, because counting slows every call down.
fn system_calls_per_echo(run: &Run, window: u16, turn: &mut Turn<'_>) -> Result<f64> {
    let mut calls = SystemCalls::on_core(run.cores.server)?;
    turn.clients.start_loop(window)?;
    run.sleep(run.round_time)?;
    turn.clients.stop_loop(window)?;
    Ok(calls.so_far()? as f64 / turn.clients.loop_progress()?.echoes as f64)
}

/// Prints each contender's own figures.
fn report(results: &Results<Sample>, calls: &Results<f64>) {
    let mut rows = Vec::new();
    for (Series { name, samples }, calls) in results.series().iter().zip(calls.series()) {
        rows.push(vec![
            name.to_string(),
            Summary::by(samples, |sample| sample.rate).to_string(),
            Summary::by(samples, |sample| sample.cpu).to_string(),
            format!("{:.3}", calls.samples[0]),
            format!("{:.0}%", 100.0 * Summary::by(samples, |sample| sample.client_load).median),
            samples.iter().map(|sample| sample.lost).sum::<u64>().to_string(),
        ]);
    }
    let header =
        ["server", "million echoes a second", "CPU an echo, ns", "system calls an echo", "client core", "lost"];
    print_table(&header, &rows);

    for Series { name, samples } in results.series() {
        let disturbance = Summary::by(samples, |sample| sample.disturbance).median;
        if disturbance > TOLERABLE_DISTURBANCE {
            println!("Warning: other work took {:.0}% of the server core from {name}", 100.0 * disturbance);
        }
    }
}

/// The rates of two contenders that both took part.
struct Comparison<'a> {
    label: String,
    ours: &'a [Sample],
    theirs: &'a [Sample],
    /// The least that the ratio may be, if it has a target.
    target: Option<f64>,
}

impl Comparison<'_> {
    fn ratio(&self) -> Summary {
        Summary::ratio(self.ours, self.theirs, |sample| sample.rate)
    }

    /// The median ratio in the rounds in which both turns had, or both lacked, a shared cache, and how many there were.
    fn cell(&self, shared_cache: bool) -> String {
        let mut ratios = Vec::new();
        for (ours, theirs) in self.ours.iter().zip(self.theirs) {
            if ours.shared_cache == shared_cache && theirs.shared_cache == shared_cache {
                ratios.push(ours.rate / theirs.rate);
            }
        }
        match ratios.len() {
            0 => String::new(),
            rounds => format!("{:.2} in {rounds}", Summary::of(ratios).median),
        }
    }
}

fn comparisons(results: &Results<Sample>) -> Vec<Comparison<'_>> {
    let compare = |ours: &Contender, theirs: &Contender, target| {
        let label = format!("{} over {}", ours.name, theirs.name);
        Some(Comparison { label, ours: results.of(ours)?, theirs: results.of(theirs)?, target })
    };
    let best_socket_server = results.best(&SOCKET_SERVERS, |sample| -sample.rate).unwrap_or(&RECVMMSG);
    let comparisons = [
        compare(&NET64, best_socket_server, None),
        compare(&NET64, &LIBXDP, None),
        compare(&NET64_SOCKET, &RECVMMSG, Some(0.9)),
        compare(&NET64_SOCKET, &NET64_IO_URING, Some(1.0)),
        compare(&NET64_IO_URING, &RECVMMSG, None),
        compare(&ISOLATED, &NET64, Some(0.91)),
        compare(&WATCHED, &NET64, Some(0.98)),
        compare(&LIBXDP, best_socket_server, None),
        compare(&NET64, &BASELINE, Some(0.95)),
    ];
    comparisons.into_iter().flatten().collect()
}

fn report_comparisons(results: &Results<Sample>) {
    let mut rows = Vec::new();
    for comparison in comparisons(results) {
        let all_rounds = comparison.ratio().to_string();
        rows.push(vec![comparison.label.clone(), all_rounds, comparison.cell(true), comparison.cell(false)]);
    }
    if !rows.is_empty() {
        print_table(&["rate", "all rounds", "rounds with a shared cache", "rounds without"], &rows);
    }
}

fn judge(results: &Results<Sample>, calls: &Results<f64>, size: u16, targets: &mut Targets) {
    if let Some(&(_, least)) = TARGETS_BESIDE_LIBXDP.iter().find(|&&(bytes, _)| bytes == size)
        && let Some(ratio) = results.ratio(&NET64, &LIBXDP, |sample| sample.rate)
    {
        targets.judge(&format!("Echo rate at {size} bytes, net64 over libxdp"), &ratio, Bound::AtLeast(least));
    }
    if size != TARGET_SIZE {
        return;
    }
    for comparison in comparisons(results) {
        if let Some(least) = comparison.target {
            targets.judge(&format!("Echo rate, {}", comparison.label), &comparison.ratio(), Bound::AtLeast(least));
        }
    }
    if let Some(calls) = calls.of(&NET64) {
        targets.judge("System calls an echo", &Summary::of(calls.to_vec()), Bound::AtMost(0.1));
    }
}
