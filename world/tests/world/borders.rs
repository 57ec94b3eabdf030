//! Hand-offs, ghosts and shots between shards.

use std::collections::{HashMap, HashSet};

use net64_world::client::Habits;
use net64_world::shard::VIEW_RANGE;
use net64_world::sim::{EntityId, Input, Kind, Mode};
use net64_world::space::{Geodetic, Owners};
use net64_world::store::Spawn;
use net64_world::wire::seal::{PacketHeader, kind};
use net64_world_harness::{LinkProfile, TestWorld};

use crate::{FLYER, WALKER, assert_all_was_readable, new_world, settings};

fn headers(captured: &Option<Vec<Vec<u8>>>) -> Vec<PacketHeader> {
    captured.iter().flatten().map(|datagram| PacketHeader::of(datagram).unwrap()).collect()
}

/// Checks that each client sees every other that is well within range, and returns how many are on another shard.
fn assert_neighbours_are_seen(world: &TestWorld, place: Geodetic) -> usize {
    let mut across_borders = 0;
    for client in &world.clients {
        for other in world.clients.iter().filter(|other| other.name != client.name) {
            let position = other.connection().body.position();
            if position.distance(client.connection().body.position()) >= VIEW_RANGE - 25.0 {
                continue;
            }
            let wanted = EntityId::player(other.character().unwrap());
            let (_, seen) = client.connection().entities().find(|&(id, _)| id == wanted).unwrap();
            assert!(seen.position().distance(position) < 12.0, "at {place:?}");
            across_borders += usize::from(client.connection().shard != other.connection().shard);
        }
    }
    across_borders
}

#[test]
fn players_cross_borders_without_a_hitch_and_see_each_other_across_them_anywhere_on_the_planet() {
    for (latitude, longitude) in [(0.0, 0.0), (90.0, 0.0), (0.0, 180.0), (35.446, 45.0)] {
        let place = Geodetic { latitude, longitude, height: 0.0 };
        let mut world = TestWorld::new(1, settings(4), Spawn { centre: place, radius: 100.0 });
        for number in 0..16 {
            let habits = if number < 12 { FLYER } else { WALKER };
            world.join(&format!("p{number}"), Some(habits), true, LinkProfile::PERFECT);
        }
        world.until_all_play();
        world.run(3.0);
        for client in &mut world.clients {
            client.capture();
        }

        let hand_offs_before = world.stats().hand_offs;
        let mut across_borders = 0;
        for _ in 0..100 {
            world.run(0.25);
            across_borders += assert_neighbours_are_seen(&world, place);
        }
        assert!(world.stats().hand_offs > hand_offs_before + 10, "at {place:?}");
        assert!(across_borders > 1000, "at {place:?}: {across_borders}");

        assert_all_was_readable(&world);
        for client in &world.clients {
            for pair in headers(&client.received).windows(2) {
                let ticks_apart = pair[1].counter.wrapping_sub(pair[0].counter);
                assert!(ticks_apart <= 5, "{} at {place:?}", client.name);
            }
            assert_eq!(client.predicting().corrections(), 0);
        }
    }
}

#[test]
fn a_player_who_keeps_stepping_over_a_border_is_not_passed_to_and_fro() {
    let mut world = new_world(1, 4, 0.0);
    world.join("ada", None, false, LinkProfile::PERFECT);
    world.until_all_play();
    world.clients[0].input = Input { thrust: [127, 0, 0], turn: [0, 0, 127], buttons: 0 };
    world.run(1.0);

    let hand_offs_before = world.stats().hand_offs;
    let mut owners = Vec::new();
    for _ in 0..1800 {
        world.tick();
        owners.push(Owners::new(4).at(world.clients[0].body().position()));
    }
    owners.dedup();
    assert!(owners.len() > 20, "{owners:?}");
    assert_eq!(world.stats().hand_offs, hand_offs_before);
}

#[test]
fn no_nonce_comes_twice_and_no_session_is_lost_though_shards_stall_in_the_middle_of_hand_offs() {
    let mut world = new_world(4, 4, 30.0);
    world.fill(24, LinkProfile::ORDINARY, |_| Habits { roam: 60.0, places: 0.5, ..FLYER });
    for client in &mut world.clients {
        client.capture();
    }
    let addresses: Vec<_> = world.clients.iter().map(|client| client.address).collect();

    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..60 {
        let shard = random.usize(..4);
        world.shards[shard].as_mut().unwrap().is_frozen = true;
        world.run_ticks(random.u32(1..50));
        world.shards[shard].as_mut().unwrap().is_frozen = false;
        world.run_ticks(30);
    }

    assert!(world.stats().hand_offs > 100);
    assert!(world.clients.iter().map(|client| client.address).eq(addresses));
    for client in &world.clients {
        let nonces = [headers(&client.sent), headers(&client.received)].concat();
        assert_eq!(nonces.iter().collect::<HashSet<_>>().len(), nonces.len());
        let snapshots = nonces.iter().filter(|header| header.kind == kind::SNAPSHOT);
        assert!(snapshots.map(|header| header.shard).collect::<HashSet<_>>().len() > 1);
    }

    // The reliable channel has told each client of every change to its inventory, once.
    for client in &mut world.clients {
        client.stand_still();
    }
    world.run(8.0);
    let inventories: HashMap<_, _> = world.characters().map(|character| (character.id, character.items)).collect();
    for client in &world.clients {
        assert_eq!(&client.connection().inventory[..], inventories[&client.character().unwrap()]);
        assert_eq!(client.connection().unanswered, 0);
    }
}

#[test]
fn a_shot_is_seen_in_flight_and_knocks_back_a_player_across_a_border_whose_correction_decays() {
    let mut world = new_world(5, 4, 14.0);
    for number in 0..12 {
        world.join(&format!("p{number}"), None, true, LinkProfile::ORDINARY);
    }
    world.until_all_play();
    world.run(1.0);

    // The first player skims the ground in circles, firing.
    world.clients[0].input = Input { thrust: [0, 0, -20], turn: [0, 0, 20], buttons: Input::FLY | Input::FIRE };
    let mut was_shot_seen = false;
    let mut was_hit_across_border = false;
    let mut last_drawn = HashMap::new();
    for _ in 0..3600 {
        world.tick();
        for (index, client) in world.clients.iter().enumerate().skip(1) {
            was_shot_seen |= client.predicting().others().any(|(id, _)| id.kind() == Kind::Shot);
            let is_across_border = client.connection().shard != world.clients[0].connection().shard;
            was_hit_across_border |= is_across_border && client.connection().body.mode() == Mode::Jumping;

            let drawn = client.predicting().pose().unwrap().position;
            if let Some(last) = last_drawn.insert(index, drawn) {
                assert!(last.distance(drawn) < 0.25);
            }
        }
    }
    assert!(was_shot_seen);
    assert!(was_hit_across_border);

    world.clients[0].input.buttons = 0;
    world.run(10.0);
    assert!(world.clients[1..].iter().any(|client| client.predicting().corrections() > 0));
    for client in &world.clients[1..] {
        let drawn = client.predicting().pose().unwrap().position;
        assert!(drawn.distance(world.true_body(client.character().unwrap()).unwrap().position()) < 0.01);
        assert_eq!(client.predicting().others().filter(|(id, _)| id.kind() == Kind::Shot).count(), 0);
    }
}
