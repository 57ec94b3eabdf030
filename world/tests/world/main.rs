//! The world in made-up time, on the SDK's test kit. `e2e/tests/world/` runs it as real processes.

mod borders;
mod items;
mod links;
mod logins;
mod memory;
mod motion;
mod postgres;
mod saved;
mod space;

use net64_world::client::Habits;
use net64_world::shard::Settings;
use net64_world::space::Geodetic;
use net64_world::store::Spawn;
use net64_world_stage::Stage;

const FLYER: Habits = Habits { flies: true, roam: 150.0, fires: 0.0, places: 0.0 };
const WALKER: Habits = Habits { flies: false, roam: 25.0, ..FLYER };

/// Four regions meet there.
fn spawn(radius: f64) -> Spawn {
    Spawn { centre: Geodetic::default(), radius }
}

fn settings(shards: u8) -> Settings {
    Settings { shards, seats: 512, save_interval: 120, ..Settings::default() }
}

fn stage(seed: u64, shards: u8, radius: f64) -> Stage {
    Stage::new(seed, settings(shards), spawn(radius))
}

fn assert_all_was_readable(stage: &Stage) {
    assert_eq!(stage.actors.iter().map(|actor| actor.connection().unreadable).sum::<u64>(), 0);
}
