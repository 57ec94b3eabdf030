//! Items and chunks, and what is left of them when shards and the store stall or die.

use std::collections::HashSet;

use glam::DVec3;
use net64_world::client::Habits;
use net64_world::shard::Shard;
use net64_world::sim::{Input, ItemId, Kind};
use net64_world::wire::{Command, Refusal};
use net64_world_harness::{LinkProfile, TestWorld};

use crate::{WALKER, new_world};

/// Returns every item that a shard has, whether carried or on the ground.
fn live_items(world: &TestWorld) -> Vec<ItemId> {
    let carried = world.characters().flat_map(|character| character.items.iter().copied());
    carried.chain(world.living_shards().flat_map(Shard::items_on_ground)).collect()
}

/// Has a client give a command, and returns why it was refused, if it was.
fn command(world: &mut TestWorld, client: usize, command: Command) -> Option<Refusal> {
    assert!(world.clients[client].connection_mut().command(command));
    world.until("an answer", |world| world.clients[client].connection().unanswered == 0);
    world.clients[client].connection().refusal
}

fn items_seen(world: &TestWorld, client: usize) -> usize {
    world.clients[client].connection().entities().filter(|(id, _)| id.kind() == Kind::Item).count()
}

#[test]
fn of_those_who_reach_for_an_item_one_gets_it_and_hands_and_the_ground_can_be_full() {
    // All stand where four regions meet, and start on different shards.
    let mut world = new_world(1, 4, 0.0);
    for number in 0..8 {
        world.join(&format!("p{number}"), None, false, LinkProfile::ORDINARY);
    }
    world.until_all_play();
    world.run(1.0);

    let item = world.clients[0].connection().inventory[0];
    assert_eq!(command(&mut world, 1, Command::Place(item)), Some(Refusal::NotThere));
    assert_eq!(command(&mut world, 1, Command::PickUp(item)), Some(Refusal::NotThere));
    assert_eq!(command(&mut world, 0, Command::Place(item)), None);
    world.until("all to see it", |world| (0..8).all(|client| items_seen(world, client) == 1));

    for client in &mut world.clients {
        client.connection_mut().command(Command::PickUp(item));
    }
    world.until("all to be answered", |world| {
        (0..8).all(|client| world.clients[client].connection().unanswered == 0 && items_seen(world, client) == 0)
    });
    assert_eq!(world.clients.iter().filter(|client| client.connection().inventory.contains(&item)).count(), 1);

    // Of all 24 items, 16 fit on the ground, and then 8 in one player's hands.
    let mut items = Vec::new();
    for client in 0..8 {
        for item in world.clients[client].connection().inventory.clone() {
            let expected = (items.len() >= 16).then_some(Refusal::GroundFull);
            assert_eq!(command(&mut world, client, Command::Place(item)), expected);
            items.push(item);
        }
    }
    assert_eq!(items.len(), 24);
    for &item in &items[..8] {
        assert_eq!(command(&mut world, 0, Command::PickUp(item)), None);
    }
    assert_eq!(command(&mut world, 0, Command::PickUp(items[8])), Some(Refusal::HandsFull));
}

#[test]
fn chunks_load_ahead_of_a_flyer_and_unload_behind_it_with_their_items_kept() {
    let mut world = new_world(2, 1, 0.0);
    world.join("ada", None, false, LinkProfile::PERFECT);
    world.until_all_play();
    let item = world.clients[0].connection().inventory[0];
    let home = world.clients[0].body().position();
    assert_eq!(command(&mut world, 0, Command::Place(item)), None);

    let fly = |thrust| Input { thrust, turn: [0; 3], buttons: Input::FLY };
    world.clients[0].input = fly([0, 0, 127]);
    world.run(3.0);
    world.clients[0].input = fly([127, 0, 0]);
    world.run(40.0);
    let is_loaded = |world: &TestWorld| world.living_shards().flat_map(Shard::items_on_ground).eq([item]);
    assert!(!is_loaded(&world));
    assert!(world.living_shards().all(|shard| shard.loaded_chunks() < 25));

    world.clients[0].input = fly([-127, 0, 0]);
    world.until("the chunk to load", is_loaded);
    assert!(world.clients[0].body().position().distance(home) > 250.0);
    world.until("the item to be seen", |world| items_seen(world, 0) == 1);

    world.clients.clear();
    world.until("the world to be empty", |world| world.living_shards().all(|shard| shard.loaded_chunks() == 0));
}

#[test]
fn a_shard_that_wakes_to_find_itself_replaced_ends_and_has_spoilt_nothing() {
    for seed in 0..4 {
        let mut world = new_world(seed, 4, 6.0);
        world.fill(12, LinkProfile::PERFECT, |_| Habits { roam: 16.0, places: 3.0, ..WALKER });
        world.run(3.0);
        let mut old = world.shards[1].take().unwrap();
        world.start(None);
        world.run(0.2);

        let batch = old.inbox.try_recv().unwrap();
        let error = batch.iter().try_for_each(|event| old.inner.handle(event, &mut old.out)).unwrap_err();
        assert!(error.to_string().contains("a higher fence"), "{error}");
        drop(batch);
        old.inner.save_all(&mut old.out);
        old.out.flush();
        world.tick();
        drop(old);

        world.reconnect_all();
        assert_survives_a_crash(&mut world);
        assert_eq!(live_items(&world).len(), 36);
    }
}

/// What must be left of a character after a crash.
#[derive(Debug)]
struct Kept {
    id: u32,
    position: DVec3,
    items: Vec<ItemId>,
}

fn kept_characters(world: &TestWorld) -> Vec<Kept> {
    let mut all = Vec::new();
    for character in world.characters() {
        let mut items = character.items.to_vec();
        items.sort();
        all.push(Kept { id: character.id, position: character.body.position(), items });
    }
    all.sort_by_key(|kept| kept.id);
    all
}

/// Has everybody stand still for a save interval, kills every node, and checks that everything comes back.
pub fn assert_survives_a_crash(world: &mut TestWorld) {
    for client in &mut world.clients {
        client.stand_still();
    }
    world.run(5.0);
    let characters = kept_characters(world);
    let items: HashSet<_> = live_items(world).into_iter().collect();
    assert_eq!(characters.len(), world.clients.len());

    world.shards.fill_with(|| None);
    world.kill_store();
    world.start(None);
    world.reconnect_all();
    world.run(2.0);

    assert_eq!(live_items(world).into_iter().collect::<HashSet<_>>(), items);
    for (before, after) in characters.iter().zip(kept_characters(world)) {
        let is_same = before.position.distance(after.position) < 0.01 && before.items == after.items;
        assert!(is_same, "{before:?} became {after:?}");
    }
}

/// Kills a shard, and returns how many hand-offs it had taken. Its clients reconnect without waiting for their
/// time-outs, so that their logins race with what is left of their sessions.
fn kill_shard(world: &mut TestWorld, shard: usize) -> u64 {
    let hand_offs = world.shards[shard].take().map_or(0, |node| node.inner.stats().hand_offs);
    for client in 0..world.clients.len() {
        if usize::from(world.clients[client].connection().shard) == shard {
            world.reconnect(client);
        }
    }
    hand_offs
}

#[test]
fn no_character_or_item_is_ever_in_two_places_while_shards_stall_and_players_log_in_again() {
    let mut logins = 0;
    for seed in 0..8 {
        let mut world = new_world(seed, 4, 6.0);
        let mut random = fastrand::Rng::with_seed(seed);
        world.fill(12, LinkProfile::PERFECT, |_| Habits { roam: 16.0, places: 3.0, ..WALKER });

        for _ in 0..3000 {
            world.tick();
            let items = live_items(&world);
            assert_eq!(items.iter().collect::<HashSet<_>>().len(), items.len(), "seed {seed}");
            let characters: HashSet<_> = world.characters().map(|character| character.id).collect();
            assert_eq!(characters.len(), world.characters().count(), "seed {seed}");

            let shard = random.usize(..4);
            let client = random.usize(..12);
            match random.u32(..200) {
                0 | 1 => world.set_shard_frozen(shard, true),
                2..12 => world.set_shard_frozen(shard, false),
                12 if random.bool() => world.kill_store(),
                13 if random.bool() => _ = kill_shard(&mut world, shard),
                14..30 => world.start(None),
                30..40 if world.clients[client].character().is_some() => {
                    world.reconnect(client);
                    logins += 1;
                }
                _ => {}
            }
        }

        for shard in 0..4 {
            world.set_shard_frozen(shard, false);
        }
        world.start(None);
        world.run(10.0);
        assert_survives_a_crash(&mut world);
        assert_eq!(live_items(&world).len(), 36, "seed {seed}");
    }
    assert!(logins > 500, "{logins} logins");
}

#[test]
fn no_item_is_ever_in_two_places_whenever_a_shard_or_the_store_dies() {
    let mut moves = 0;
    let mut hand_offs = 0;
    for seed in 0..8 {
        let mut world = new_world(seed, 4, 6.0);
        let mut random = fastrand::Rng::with_seed(seed);
        world.fill(12, LinkProfile::PERFECT, |_| Habits { roam: 16.0, places: 3.0, ..WALKER });

        let mut last_carried = Vec::new();
        for _ in 0..4000 {
            world.tick();
            let items = live_items(&world);
            assert_eq!(items.iter().collect::<HashSet<_>>().len(), items.len(), "seed {seed}");
            let carried: Vec<_> = world.clients.iter().map(|client| client.connection().inventory.len()).collect();
            moves += usize::from(carried != last_carried);
            last_carried = carried;

            // Faults are ten times as likely while a player is between two shards.
            let playing = world.clients.iter().filter_map(|client| client.character()).count();
            let odds = if world.characters().count() < playing { 60 } else { 600 };
            match random.u32(..odds) {
                0 => hand_offs += kill_shard(&mut world, random.usize(..4)),
                1 | 2 => world.set_store_frozen(true),
                3 => world.kill_store(),
                _ if random.u32(..10) == 0 => {
                    world.set_store_frozen(false);
                    world.start(None);
                }
                _ => {}
            }
        }

        world.set_store_frozen(false);
        world.start(None);
        world.run(10.0);
        assert_survives_a_crash(&mut world);
    }
    assert!(moves > 2000 && hand_offs > 500, "{moves} moves, {hand_offs} hand-offs");
}
