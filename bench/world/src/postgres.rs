//! The store on a real PostgreSQL server, behind a proxy that gives it the round trip of a network.

use std::time::{Duration, Instant};

use anyhow::Result;
use glam::DVec3;
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use net64_world::messages::Profile;
use net64_world::shard::Settings;
use net64_world::sim::{Body, Tick};
use net64_world::store::Database;
use net64_world_harness::{DelayingProxy, PostgresServer, SEED, ScriptedShard, TestWorld};

const PLAYERS: usize = 5000;

const ROUND_TRIP: Duration = Duration::from_millis(2);

/// What one piece of work has cost.
struct Cost {
    milliseconds: f64,
    round_trips: f64,
}

fn cost_of(proxy: &DelayingProxy, work: impl FnOnce()) -> Cost {
    let round_trips_before = proxy.round_trips();
    let start = Instant::now();
    work();
    let milliseconds = 1e3 * start.elapsed().as_secs_f64();
    Cost { milliseconds, round_trips: (proxy.round_trips() - round_trips_before) as f64 }
}

pub fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    println!("\n## {PLAYERS} players on PostgreSQL without fsync, at a round trip of {ROUND_TRIP:?}\n");
    let server = PostgresServer::start();
    let proxy = DelayingProxy::start(server.port, ROUND_TRIP);
    let settings = Settings::default();
    let spawn = crate::spawn_for(PLAYERS);
    let mut world = TestWorld::before_start(1, settings, spawn);
    let (database, _) = Database::connect(&PostgresServer::url_at(proxy.port), SEED, spawn, &world.secret)?;
    world.start_store(database, 0);
    let (mut shard, _) = ScriptedShard::greet(&mut world, 0, None);

    let mut logins = Vec::new();
    let mut saves = Vec::new();
    for round in 0..run.rounds {
        run.check_interrupt()?;
        let names: Vec<_> = (0..PLAYERS).map(|number| format!("p{round}-{number}")).collect();
        let mut profiles = Vec::new();
        logins.push(cost_of(&proxy, || profiles = shard.log_in(&mut world, &names)));

        for Profile { body, .. } in &mut profiles {
            *body = Body::new(body.position() + DVec3::ONE, body.velocity(), body.orientation(), body.mode());
        }
        saves.push(cost_of(&proxy, || shard.save(&mut world, &profiles)));
    }

    let row = |name: &str, costs: &[Cost]| {
        let round_trips = Summary::by(costs, |cost| cost.round_trips).median;
        vec![name.to_owned(), Summary::by(costs, |cost| cost.milliseconds).to_string(), format!("{round_trips:.0}")]
    };
    print_table(&["all of them", "ms", "round trips"], &[row("log in as new", &logins), row("are saved", &saves)]);

    // Every player is saved once in each half of the save interval.
    let limit = 1e3 * f64::from(settings.save_interval / 2) / f64::from(Tick::RATE);
    let save_times = Summary::by(&saves, |cost| cost.milliseconds);
    targets.judge("Milliseconds to save 5000 players, at 2 ms", &save_times, Bound::AtMost(limit));
    Ok(())
}
