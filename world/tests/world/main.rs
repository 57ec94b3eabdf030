//! The world in simulated time, on the SDK's test kit. `e2e/tests/world/` runs it as real processes.

mod borders;
mod deploys;
mod items;
mod links;
mod logins;
mod memory;
mod motion;
mod outages;
mod saved;
mod space;
mod store;
mod tls;

use net64_world::client::Habits;
use net64_world::shard::Settings;
use net64_world::space::Geodetic;
use net64_world::store::Spawn;
use net64_world_harness::TestWorld;

const FLYER: Habits = Habits { flies: true, roam: 150.0, fires: 0.0, places: 0.0 };
const WALKER: Habits = Habits { flies: false, roam: 25.0, ..FLYER };

/// Returns a spawn around latitude and longitude 0, where four regions meet.
fn spawn(radius: f64) -> Spawn {
    Spawn { centre: Geodetic::default(), radius }
}

fn settings(shards: u8) -> Settings {
    Settings { shards, seats: 512, save_interval: 120, ..Settings::default() }
}

fn new_world(seed: u64, shards: u8, radius: f64) -> TestWorld {
    TestWorld::new(seed, settings(shards), spawn(radius))
}

fn assert_all_was_readable(world: &TestWorld) {
    assert_eq!(world.clients.iter().map(|client| client.connection().unreadable).sum::<u64>(), 0);
}
