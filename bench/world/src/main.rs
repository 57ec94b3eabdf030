//! The benchmarks of the reference world.

mod hosts;
mod indices;
mod postgres;
mod scale;
mod wire;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use net64_bench_kit::Options;
use net64_world::client::Habits;
use net64_world::shard::VIEW_RANGE;
use net64_world::space::Geodetic;
use net64_world::store::Spawn;

/// Measures the reference world
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench world --")]
struct Arguments {
    /// Run just these parts
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// In `scale`, leave out the runs with more players. The largest take minutes
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    most_players: usize,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// A tick of moves and queries, beside rstar, kiddo and a grid
    Octree,
    /// Bytes for each update, and what a player on a bad link is shown
    Wire,
    /// One shard's tick, from 1,000 to 10,000 players
    Scale,
    /// Logging in and saving 5,000 players, on PostgreSQL at a round trip of 2 ms
    Postgres,
    /// The whole server as real processes, on XDP and on sockets. Needs root
    Hosts,
}

/// Where the players are. It is nowhere special, so that no axis lies along the ground.
const PLACE: Geodetic = Geodetic { latitude: 46.5, longitude: 8.0, height: 0.0 };

/// Half of a tick, in milliseconds.
const HALF_A_TICK: f64 = 8.33;

/// Returns the radius of a disc in which each of so many players sees about 30 others. It allows for those at the
/// disc's edge, and for the bots' roaming beyond it.
fn radius_for(players: usize) -> f64 {
    VIEW_RANGE * (players as f64 / 30.0).sqrt() - 75.0
}

fn spawn_for(players: usize) -> Spawn {
    Spawn { centre: PLACE, radius: radius_for(players) }
}

/// Returns the habits that `net64-world bots` gives the bot with this number.
fn habits(number: usize) -> Habits {
    Habits { flies: number % 2 == 1, roam: 200.0, fires: 2.0 / 60.0, places: 2.0 / 60.0 }
}

fn main() -> ExitCode {
    let Arguments { parts, most_players, options } = Arguments::parse();
    let parts = if parts.is_empty() { Part::value_variants() } else { &parts };
    options.run(|run, targets| {
        for part in parts {
            match part {
                Part::Octree => indices::measure(run, targets)?,
                Part::Wire => wire::measure(run, targets)?,
                Part::Scale => scale::measure(run, targets, most_players)?,
                Part::Postgres => postgres::measure(run, targets)?,
                Part::Hosts => hosts::measure(run, targets)?,
            }
        }
        Ok(())
    })
}
