//! What players see, and what is kept, while the store is slow, stuck or dead. `e2e/tests/world/` breaks the database.

use std::collections::{HashMap, VecDeque};

use glam::DVec3;
use net64_world::client::Habits;
use net64_world::shard::{SaveProblem, Shard};
use net64_world::wire::Command;
use net64_world_harness::{LinkProfile, TestWorld};

use crate::items::assert_survives_a_crash;
use crate::{FLYER, WALKER, new_world, settings};

#[derive(Clone, Copy, Debug)]
enum Outage {
    Stuck,
    Dead,
}

impl Outage {
    const ALL: [Self; 2] = [Self::Stuck, Self::Dead];

    fn begin(self, world: &mut TestWorld) {
        match self {
            Self::Stuck => world.set_store_frozen(true),
            Self::Dead => world.kill_store(),
        }
    }
}

fn end_outage(world: &mut TestWorld) {
    world.set_store_frozen(false);
    world.start(None);
}

fn all_are_paused(world: &TestWorld) -> bool {
    world.clients.iter().all(|client| client.connection().is_paused)
}

/// Returns where the database has each character.
fn saved_positions(world: &TestWorld) -> HashMap<u32, DVec3> {
    let database = rusqlite::Connection::open(world.path("world.db")).unwrap();
    let mut query = database.prepare("SELECT id, x, y, z FROM characters").unwrap();
    let read = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, DVec3::new(row.get(1)?, row.get(2)?, row.get(3)?)));
    query.query_map([], read).unwrap().map(Result::unwrap).collect()
}

#[test]
fn the_database_is_never_more_than_the_save_interval_behind_any_player() {
    let interval = settings(4).save_interval as usize;
    for seed in 0..4 {
        let mut world = new_world(seed, 4, 20.0);
        let mut random = fastrand::Rng::with_seed(seed);
        world.fill(8, LinkProfile::PERFECT, |_| Habits { roam: 60.0, ..FLYER });

        // For each character, the places that it has moved through in its last interval of play, and the one before.
        let mut trails: HashMap<_, _> =
            saved_positions(&world).into_iter().map(|(id, position)| (id, VecDeque::from([position]))).collect();
        let mut paused_ticks = 0;
        for tick in 0..3000 {
            match random.u32(..400) {
                0 | 1 => random.choice(Outage::ALL).unwrap().begin(&mut world),
                2 | 3 => end_outage(&mut world),
                _ => {}
            }
            world.tick();
            paused_ticks += u32::from(all_are_paused(&world));

            for character in world.characters() {
                let trail = trails.get_mut(&character.id).unwrap();
                if trail.back() != Some(&character.body.position()) {
                    trail.push_back(character.body.position());
                    trail.drain(..trail.len().saturating_sub(interval + 1));
                }
            }
            // A player who is in a hand-off is not listed, so the place at which it was offered may be missing.
            for (id, saved) in saved_positions(&world).into_iter().filter(|_| tick % 5 == 0) {
                let is_recent = trails[&id].iter().any(|position| position.distance(saved) < 1.0);
                assert!(is_recent, "seed {seed}, tick {tick}, character {id}");
            }
        }
        assert!(paused_ticks > 100 && world.stats().hand_offs > 10, "seed {seed}: {paused_ticks} paused ticks");
    }
}

#[test]
fn play_pauses_with_nobody_dropped_and_goes_on_with_nothing_lost() {
    for outage in Outage::ALL {
        let mut world = new_world(3, 4, 6.0);
        world.fill(10, LinkProfile::ORDINARY, |_| Habits { roam: 16.0, places: 2.0, ..WALKER });
        world.run(3.0);
        assert!(world.living_shards().all(|shard| shard.save_problem().is_none()));
        let addresses: Vec<_> = world.clients.iter().map(|client| client.address).collect();

        outage.begin(&mut world);
        world.until("all to be paused", all_are_paused);
        assert!(world.living_shards().all(|shard| shard.save_problem().is_some()));
        let state = |world: &TestWorld| Vec::from_iter(world.characters().map(|it| (it.body, it.items.to_vec())));
        let at_pause = state(&world);
        world.run(30.0);
        assert!(state(&world) == at_pause, "{outage:?}");

        end_outage(&mut world);
        world.run(2.0);
        assert!(!world.living_shards().any(Shard::is_paused) && state(&world) != at_pause, "{outage:?}");
        assert!(world.clients.iter().map(|client| client.address).eq(addresses));
        assert_survives_a_crash(&mut world);
    }
}

#[test]
fn no_command_is_confirmed_once_the_store_is_known_to_be_gone_and_a_pause_upsets_no_prediction() {
    let mut world = new_world(1, 1, 0.0);
    world.join("ada", Some(WALKER), true, LinkProfile::PERFECT);
    world.until_all_play();
    world.run(2.0);
    let corrections = world.clients[0].predicting().corrections();

    world.kill_store();
    world.until("the shard to notice", |world| {
        world.living_shards().all(|shard| shard.save_problem() == Some(SaveProblem::NoStore))
    });
    assert!(!world.living_shards().any(Shard::is_paused));
    let item = world.clients[0].connection().inventory[0];
    assert!(world.clients[0].connection_mut().command(Command::Place(item)));
    world.run(10.0);
    assert_eq!(world.clients[0].connection().unanswered, 1);

    end_outage(&mut world);
    world.until("the item to be placed", |world| !world.clients[0].connection().inventory.contains(&item));
    world.run(2.0);
    assert_eq!(world.clients[0].predicting().corrections(), corrections);
}

#[test]
fn a_player_who_logs_out_during_an_outage_is_saved_after_it_even_by_a_third_store() {
    for outage in Outage::ALL {
        let mut world = new_world(2, 1, 0.0);
        world.fill(1, LinkProfile::PERFECT, |_| FLYER);
        world.run(3.0);

        outage.begin(&mut world);
        world.until("all to be paused", all_are_paused);
        let position = world.true_body(1).unwrap().position();
        world.log_out(0);
        world.until("the player to be gone", |world| world.characters().count() == 0);
        assert!(saved_positions(&world)[&1].distance(position) > 1.0);

        // The second store welcomes the shard, and dies with all that the shard then sends it unread.
        world.kill_store();
        world.until("the shard to notice", |world| {
            world.living_shards().all(|shard| shard.save_problem() == Some(SaveProblem::NoStore))
        });
        world.start(None);
        world.tick();
        world.set_store_frozen(true);
        world.run(1.0);
        world.kill_store();
        assert!(saved_positions(&world)[&1].distance(position) > 1.0);

        world.start(None);
        world.run(1.0);
        assert_eq!(saved_positions(&world)[&1], position, "{outage:?}");
    }
}

#[test]
fn a_login_waits_for_a_slow_store_without_starting_again_and_one_that_was_given_up_costs_nothing() {
    let mut world = new_world(1, 2, 10.0);
    world.run(0.5);
    world.set_store_frozen(true);
    let patient = world.join("patient", None, false, LinkProfile::ORDINARY);
    let impatient = world.join("impatient", None, false, LinkProfile::PERFECT);
    let address = world.clients[patient].address;
    world.run(1.0);
    world.clients[impatient].is_away = true;
    world.run(20.0);

    world.set_store_frozen(false);
    world.until("the login", |world| world.clients[patient].character().is_some());
    world.run(1.0);
    assert_eq!(world.clients[patient].address, address);
    assert_eq!(saved_positions(&world).len(), 1);
    assert_eq!(world.network.accepted_sessions(), 1);
}

#[test]
fn everybody_gets_in_though_the_store_runs_only_once_in_eight_seconds() {
    let mut world = new_world(1, 4, 10.0);
    world.fill(6, LinkProfile::PERFECT, |_| WALKER);

    // The first six must be evicted before they can log in again, which takes more of the store's turns.
    world.set_store_frozen(true);
    for number in 0..6 {
        world.reconnect(number);
        world.join(&format!("new{number}"), None, false, LinkProfile::PERFECT);
    }
    for _ in 0..3 {
        world.run(8.0);
        world.set_store_frozen(false);
        world.tick();
        world.set_store_frozen(true);
    }
    world.run(1.0);
    assert!(world.clients.iter().all(|client| client.character().is_some()));
}
