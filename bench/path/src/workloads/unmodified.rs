//! What `net64 exec` does for matches whose server knows nothing of Net64: the same binary runs with it and without.

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use super::games::{self, Game, cpu_per_packet, inputs_lost};
use super::results::{Results, Series};
use crate::contenders::{Contender, EXEC_RECVFROM, EXEC_SELECT, RECVFROM, SELECT};
use crate::runner::Measurement;
use crate::servers::GameRules;
use crate::servers::select::last_waits;

/// A turn begins on an idle host, and the router takes a moment to find it busy. That must be a small part of the turn.
const MIN_TICKS: u32 = 45;

/// Each server under `net64 exec`, the same on its socket, and the most CPU time that the first may take of the second's.
const PAIRS: [(&Contender, &Contender, f64); 2] = [(&EXEC_RECVFROM, &RECVFROM, 0.55), (&EXEC_SELECT, &SELECT, 0.8)];

/// The most milliseconds that may be added to a packet's wait on a busy host.
const BUSY_WAIT: f64 = 1.0;
/// The same on an idle one. It allows for the hop through the router, and for no collecting of packets.
const IDLE_WAIT: f64 = 0.05;

/// The places of the two figures in [`Turn::waits`].
const P50: usize = 0;
const P99: usize = 1;

const fn matches(name: &'static str, processes: u16, players: u32, contenders: &'static [Contender]) -> Game {
    Game { name, processes, rules: GameRules { players, ticks_per_second: 30 }, contenders, min_ticks: MIN_TICKS }
}

const EVERYONE: &[Contender] = &[EXEC_RECVFROM, RECVFROM, EXEC_SELECT, SELECT];
const BUSY: [Game; 2] = [matches("20 unmodified", 20, 64, EVERYONE), matches("40 unmodified", 40, 64, EVERYONE)];
const IDLE: Game = matches("idle host", 1, 8, &[EXEC_SELECT, SELECT]);

struct Turn {
    measurement: Measurement,
    /// For a server in `select`: the median and the 99th percentile of its inputs' waits in milliseconds, as the mean over
    /// its processes.
    waits: Option<[f64; 2]>,
}

impl Turn {
    fn cpu(&self) -> f64 {
        cpu_per_packet(&self.measurement)
    }

    fn wait(&self, which: usize) -> f64 {
        self.waits.map_or(f64::NAN, |waits| waits[which])
    }
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    for game in &BUSY {
        let results = measure(bench, game)?;
        for (ours, theirs, most) in PAIRS {
            if let Some(ratio) = results.ratio(ours, theirs, Turn::cpu) {
                let what = format!("{}: CPU a packet, {} over {}", game.name, ours.name, theirs.name);
                targets.judge(&what, &ratio, Bound::AtMost(most));
            }
        }
        judge_wait(&results, game, P99, BUSY_WAIT, targets);
    }
    judge_wait(&measure(bench, &IDLE)?, &IDLE, P50, IDLE_WAIT, targets);
    Ok(())
}

fn measure(bench: &Bench<'_>, game: &Game) -> Result<Results<Turn>> {
    let results = games::measure(bench, game, |server, measurement| {
        // A server reports after a whole tick without input.
        bench.run.sleep(3 * game.rules.period())?;
        let reports = Vec::from_iter(server.processes.iter().filter_map(|process| last_waits(&process.output())));
        let mean = |which: usize| {
            1e3 * reports.iter().map(|waits| waits[which].as_secs_f64()).sum::<f64>() / reports.len() as f64
        };
        Ok(Turn { measurement, waits: (!reports.is_empty()).then(|| [P50, P99].map(mean)) })
    })?;

    let row = |Series { name, samples }: &Series<Turn>| {
        let wait = |which| {
            samples[0].waits.map_or("-".to_owned(), |_| Summary::by(samples, |turn| turn.wait(which)).to_string())
        };
        vec![
            name.to_string(),
            Summary::by(samples, Turn::cpu).to_string(),
            wait(P50),
            wait(P99),
            samples.iter().map(|turn| inputs_lost(&turn.measurement)).sum::<u64>().to_string(),
            samples.iter().map(|turn| turn.measurement.outcome.link_drops).sum::<u64>().to_string(),
        ]
    };
    let header = ["server", "CPU a packet, ns", "p50 wait, ms", "p99 wait, ms", "inputs lost", "link drops"];
    print_table(&header, &Vec::from_iter(results.series().iter().map(row)));
    Ok(results)
}

/// Judges how much longer an input waits for the server in `select`, if that runs under `net64 exec`.
fn judge_wait(results: &Results<Turn>, game: &Game, which: usize, most: f64, targets: &mut Targets) {
    if let (Some(ours), Some(theirs)) = (results.of(&EXEC_SELECT), results.of(&SELECT)) {
        let added = Summary::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours.wait(which) - theirs.wait(which)));
        let what = format!("{}: ms added to the {} wait", game.name, ["p50", "p99"][which]);
        targets.judge(&what, &added, Bound::AtMost(most));
    }
}
