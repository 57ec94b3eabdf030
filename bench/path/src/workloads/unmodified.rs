//! What `net64 exec` does for matches whose server knows nothing of Net64: the same binary runs with it and without.

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use super::games::{self, Game, cpu_per_packet, delay, inputs_lost};
use super::results::{Results, Series};
use crate::contenders::{Contender, EXEC_RECVFROM, EXEC_SELECT, RECVFROM, SELECT};
use crate::runner::Measurement;
use crate::servers::GameRules;

/// A turn is long, because a router takes a fifth of a second to find that the host is busy.
const MIN_TICKS: u32 = 45;

/// Each server under `net64 exec`, the same on its socket, and the most CPU time that the first may take of the second's.
const PAIRS: [(&Contender, &Contender, f64); 2] = [(&EXEC_RECVFROM, &RECVFROM, 0.55), (&EXEC_SELECT, &SELECT, 0.8)];

/// The most milliseconds that may be added to a packet's wait on a busy host.
const BUSY_WAIT: f64 = 1.0;
/// The same on an idle one. It allows for the hop through the router, and for no collecting of packets.
const IDLE_WAIT: f64 = 0.05;

const fn matches(name: &'static str, processes: u16, players: u32, contenders: &'static [Contender]) -> Game {
    Game { name, processes, rules: GameRules { players, ticks_per_second: 30 }, contenders, min_ticks: MIN_TICKS }
}

const EVERYONE: &[Contender] = &[EXEC_RECVFROM, RECVFROM, EXEC_SELECT, SELECT];
const BUSY: [Game; 2] = [matches("20 unmodified", 20, 64, EVERYONE), matches("40 unmodified", 40, 64, EVERYONE)];
const IDLE: Game = matches("idle host", 1, 8, &[EXEC_SELECT, SELECT]);

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    for game in &BUSY {
        let results = measure(bench, game)?;
        for (ours, theirs, most) in PAIRS {
            if let Some(ratio) = results.ratio(ours, theirs, cpu_per_packet) {
                let what = format!("{}: CPU a packet, {} over {}", game.name, ours.name, theirs.name);
                targets.judge(&what, &ratio, Bound::AtMost(most));
            }
        }
        judge_wait(&results, game, ("p99", 0.99), BUSY_WAIT, targets);
    }
    judge_wait(&measure(bench, &IDLE)?, &IDLE, ("p50", 0.5), IDLE_WAIT, targets);
    Ok(())
}

fn measure(bench: &Bench<'_>, game: &Game) -> Result<Results<Measurement>> {
    let results = games::measure(bench, game)?;
    let row = |Series { name, samples }: &Series<Measurement>| {
        vec![
            name.to_string(),
            Summary::by(samples, cpu_per_packet).to_string(),
            Summary::by(samples, |turn| delay(turn, 0.5)).to_string(),
            Summary::by(samples, |turn| delay(turn, 0.99)).to_string(),
            samples.iter().map(inputs_lost).sum::<u64>().to_string(),
            samples.iter().map(|turn| turn.outcome.link_drops).sum::<u64>().to_string(),
        ]
    };
    let header = ["server", "CPU a packet, ns", "p50, ms", "p99, ms", "inputs lost", "link drops"];
    print_table(&header, &Vec::from_iter(results.series().iter().map(row)));
    Ok(results)
}

/// Judges how much longer the server in `select` takes under `net64 exec` to get an input and to have its snapshot out.
fn judge_wait(
    results: &Results<Measurement>,
    game: &Game,
    (name, share): (&str, f64),
    most: f64,
    targets: &mut Targets,
) {
    if let (Some(ours), Some(theirs)) = (results.of(&EXEC_SELECT), results.of(&SELECT)) {
        let added =
            Summary::of(ours.iter().zip(theirs).map(|(ours, theirs)| delay(ours, share) - delay(theirs, share)));
        targets.judge(&format!("{}: ms added to the {name} wait, in and out", game.name), &added, Bound::AtMost(most));
    }
}
