//! What a game's traffic costs: every player sends once a tick, and is sent a snapshot on the tick.

use std::time::Duration;

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use super::results::{Results, Series};
use crate::charts::{self, BarPanel};
use crate::clients::{Schedule, Traffic};
use crate::contenders::{
    BASELINE, Contender, IO_URING, ISOLATED, Job, LIBXDP, NET64, NET64_IO_URING, NET64_SOCKET, RECVFROM, RECVMMSG,
    SOCKET_SERVERS, Server, TOKIO,
};
use crate::runner::Measurement;
use crate::servers::{GameRules, SNAPSHOT_BYTES};

const INPUT_BYTES: u16 = 64;
/// A turn ends with a tick or two of snapshots for no input, which must be a small part of it.
const MIN_TICKS: u32 = 20;
const CLIENT_POLL: Duration = Duration::from_micros(50);

/// One of the games that are measured.
pub(super) struct Game {
    pub name: &'static str,
    pub processes: u16,
    pub rules: GameRules,
    pub contenders: &'static [Contender],
    /// The fewest ticks in a turn.
    pub min_ticks: u32,
}

impl Game {
    /// The inputs a second of all players together.
    fn input_rate(&self) -> u32 {
        self.rules.players * u32::from(self.processes) * self.rules.ticks_per_second
    }

    /// What the servers and the clients do in a turn.
    pub(super) fn plan(&self, bench: &Bench<'_>) -> (Job, Traffic, Schedule) {
        let slowdown = bench.real_link.as_ref().map_or(1, |link| link.slowdown());
        let rules = GameRules { ticks_per_second: self.rules.ticks_per_second / slowdown, ..self.rules };
        let flows = rules.players * u32::from(self.processes);
        let (ports, poll) = (self.processes, CLIENT_POLL * slowdown);
        let traffic = Traffic { flows, ports, request_bytes: INPUT_BYTES, reply_bytes: SNAPSHOT_BYTES as u16, poll };
        let ticks = self.min_ticks.max(bench.run.round_time.div_duration_f64(rules.period()) as u32);
        let (rate, moderation) = (flows * rules.ticks_per_second, bench.moderation() * slowdown);
        let schedule = Schedule { requests: flows * ticks, rate, random: false, moderation };
        (Job { processes: self.processes, game: Some(rules), max_sessions: None }, traffic, schedule)
    }
}

pub(super) const WORLD: Game = Game {
    name: "world",
    processes: 1,
    rules: GameRules { players: 2000, ticks_per_second: 60 },
    contenders: &[LIBXDP, NET64, ISOLATED, NET64_SOCKET, NET64_IO_URING, RECVFROM, RECVMMSG, IO_URING, TOKIO],
    min_ticks: MIN_TICKS,
};

pub(super) const MATCHES: Game = Game {
    name: "matches",
    processes: 40,
    rules: GameRules { players: 64, ticks_per_second: 30 },
    // libxdp can serve only one process, since a queue takes only one AF_XDP socket.
    contenders: &[NET64, ISOLATED, NET64_SOCKET, NET64_IO_URING, RECVFROM, RECVMMSG, IO_URING, TOKIO],
    min_ticks: MIN_TICKS,
};

/// The server's CPU time for each packet in nanoseconds, over the packets of both directions.
pub(super) fn cpu_per_packet(turn: &Measurement) -> f64 {
    turn.cpu.as_nanos() as f64 / (turn.outcome.answered + turn.outcome.replies) as f64
}

/// A percentile of the milliseconds from an input to the snapshot that answers it, the wait for the tick included.
fn delay(turn: &Measurement, share: f64) -> f64 {
    turn.outcome.round_trips.micros(share) / 1e3
}

pub(super) fn inputs_lost(turn: &Measurement) -> u64 {
    turn.outcome.sent.saturating_sub(turn.outcome.answered)
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets, game: &Game) -> Result<()> {
    let results = measure(bench, game, |_, measurement| Ok(measurement))?;
    report(&results, game.input_rate());
    judge(&results, game, targets);
    let chart = [BarPanel { title: game.name.to_owned(), bars: results.bars(cpu_per_packet) }];
    charts::bars(bench.options.charts.as_deref(), game.name, "CPU a packet, ns (less is better)", &chart)
}

/// Has the game's contenders take turns. `conclude` makes a turn's sample, while its server still runs.
pub(super) fn measure<T>(
    bench: &Bench<'_>,
    game: &Game,
    conclude: impl Fn(&Server, Measurement) -> Result<T>,
) -> Result<Results<T>> {
    let Game { name, processes, rules, .. } = *game;
    let GameRules { players, ticks_per_second } = rules;
    println!(
        "\n## {name}: {processes} x {players} players at {ticks_per_second} Hz, {INPUT_BYTES} bytes in, {SNAPSHOT_BYTES} out\n"
    );

    let (job, traffic, schedule) = game.plan(bench);
    let mut runners = bench.runners(game.contenders, job, |_| traffic)?;
    Results::measure(bench.run, &mut runners, |runner| {
        runner.take_turn(|turn| {
            let measurement = turn.send(schedule)?;
            ensure!(measurement.outcome.answered > 0, "it answered nothing");
            conclude(turn.server, measurement)
        })
    })
}

/// Prints the figures of a game whose players together send `rate` inputs a second.
fn report(results: &Results<Measurement>, rate: u32) {
    let mut rows = Vec::new();
    for Series { name, samples } in results.series() {
        let total = |count: fn(&Measurement) -> u64| samples.iter().map(count).sum::<u64>();
        let cpu = Summary::by(samples, cpu_per_packet);
        rows.push(vec![
            name.to_string(),
            cpu.to_string(),
            format!("{:.0}%", cpu.median * f64::from(2 * rate) / 1e7),
            Summary::by(samples, |turn| delay(turn, 0.5)).to_string(),
            Summary::by(samples, |turn| delay(turn, 0.99)).to_string(),
            format!("{} of {}", total(inputs_lost), total(|turn| turn.outcome.sent)),
            total(|turn| turn.outcome.link_drops).to_string(),
        ]);
    }
    print_table(&["server", "CPU a packet, ns", "of a core", "p50, ms", "p99, ms", "inputs lost", "link drops"], &rows);

    let best_socket_server = results.best(&SOCKET_SERVERS, cpu_per_packet).unwrap_or(&RECVMMSG);
    for ours in [&NET64, &LIBXDP] {
        if let Some(ratio) = results.ratio(ours, best_socket_server, cpu_per_packet) {
            println!("CPU a packet, {} over {}: {ratio}", ours.name, best_socket_server.name);
        }
    }
}

/// Judges Net64 beside each rival that took part.
fn judge(results: &Results<Measurement>, game: &Game, targets: &mut Targets) {
    let name = game.name;
    let Some(ours) = results.of(&NET64) else { return };
    if let Some(ratio) = results.ratio(&NET64, &BASELINE, cpu_per_packet) {
        targets.judge(&format!("{name}: CPU a packet, net64 over baseline"), &ratio, Bound::AtMost(1.05));
    }
    if let Some(ratio) = results.ratio(&ISOLATED, &NET64, cpu_per_packet) {
        targets.judge(&format!("{name}: CPU a packet, net64-isolated over net64"), &ratio, Bound::AtMost(1.1));
    }
    if let Some(ratio) = results.ratio(&NET64, &LIBXDP, cpu_per_packet) {
        targets.judge(&format!("{name}: CPU a packet, net64 over libxdp"), &ratio, Bound::AtMost(1.1));
    }
    if results.best(&SOCKET_SERVERS, cpu_per_packet).is_none() {
        return;
    }

    let mut judge_beside_best = |what: &str, cost: fn(&Measurement) -> f64, most: f64| {
        if let Some(rival) = results.best(&SOCKET_SERVERS, cost)
            && let Some(ratio) = results.ratio(&NET64, rival, cost)
        {
            targets.judge(&format!("{name}: {what}, net64 over {}", rival.name), &ratio, Bound::AtMost(most));
        }
    };
    if game.processes > 1 {
        judge_beside_best("CPU a packet", cpu_per_packet, 0.6);
    } else {
        judge_beside_best("p99", |turn| delay(turn, 0.99), 1.0);

        // A veth ring overflows whenever the hypervisor takes a core away for a moment, whatever the server.
        let lost: u64 = ours.iter().map(|turn| inputs_lost(turn).saturating_sub(turn.outcome.link_drops)).sum();
        let what = format!("{name}: inputs lost, link drops apart");
        targets.judge(&what, &Summary::of([lost as f64]), Bound::AtMost(0.0));
    }
}
