//! Tickets, the handshake, and a character that logs in twice.

use std::time::{Duration, SystemTime};

use net64_world::client::Habits;
use net64_world::shard::Settings;
use net64_world::wire::{DisconnectReason, Secret, Ticket};
use net64_world_harness::{LinkProfile, PORT, TestClient, TestWorld};

use crate::{FLYER, WALKER, new_world, settings, spawn};

/// Has a new client try a ticket for long enough to get any answer, and returns the client's index.
fn present(world: &mut TestWorld, ticket: Ticket) -> usize {
    let client = world.join_with_ticket(ticket);
    world.run(1.5);
    client
}

fn assert_has_one_player_and_one_session(world: &TestWorld) {
    assert_eq!(world.characters().count(), 1);
    assert_eq!(world.network.accepted_sessions(), 1);
}

#[test]
fn a_ticket_works_once_and_only_in_time_and_only_in_its_world() {
    let mut world = new_world(1, 2, 10.0);
    let ticket: Ticket = world.ticket("ada").to_string().parse().unwrap();
    let first = present(&mut world, ticket.clone());
    assert!(world.clients[first].character().is_some());

    let name = "ada".parse().unwrap();
    let expired = world.secret.issue(name, SystemTime::now() - Duration::from_secs(5));
    let foreign = Secret::random().issue(name, SystemTime::now());
    for (ticket, reason) in
        [(ticket.clone(), Some(DisconnectReason::Spent)), (expired, Some(DisconnectReason::Expired)), (foreign, None)]
    {
        let client = present(&mut world, ticket);
        world.clients[client].is_away = true;
        assert_eq!(world.clients[client].connection().disconnect_reason, reason);
        assert_eq!(world.clients[client].character(), None);
        assert_eq!(world.clients[first].connection().disconnect_reason, None);
        assert_has_one_player_and_one_session(&world);
    }

    world.clients.clear();
    world.kill_store();
    world.start(None);
    // A login that goes to the dead store gets no answer, so the shards meet the next one first.
    world.run(0.2);
    let again = present(&mut world, ticket);
    assert_eq!(world.clients[again].connection().disconnect_reason, Some(DisconnectReason::Spent));
}

#[test]
fn an_eavesdropper_gains_nothing_by_repeating_or_changing_what_it_saw() {
    let mut world = new_world(2, 1, 10.0);
    let client = world.join("ada", Some(FLYER), false, LinkProfile::PERFECT);
    world.clients[client].capture();
    world.run(3.0);
    let sent = world.clients[client].sent.take().unwrap();
    let received = world.clients[client].received.take().unwrap();
    // These are the hello, the proof and the challenge.
    assert_eq!([sent[0].len(), sent[1].len(), received[0].len()], [81, 81, 33]);

    // Each datagram is sent again, as it was and changed, from the player's own address and from another.
    let own = world.clients[client].address;
    let other = world.network.client();
    let mut random = fastrand::Rng::with_seed(2);
    world.clients[client].is_away = true;
    world.run(10.0);
    let before = world.true_body(1).unwrap().orientation();
    for datagram in &sent {
        let mut changed = datagram.clone();
        changed[random.usize(..datagram.len().min(6))] ^= 100;
        changed.resize(*random.choice(&[datagram.len(), datagram.len(), 0, 5, 21, 81, 1400]).unwrap(), 7);
        for from in [own, other] {
            world.network.send(from, PORT, datagram);
            world.network.send(from, PORT, &changed);
        }
        world.tick();
    }
    assert!(world.true_body(1).unwrap().orientation().angle_between(before) < 0.01);
    assert_has_one_player_and_one_session(&world);
    let replies: Vec<_> = std::iter::from_fn(|| world.network.recv(other)).collect();
    assert!(!replies.is_empty() && replies.iter().all(|reply| reply.len() == 33));

    let connection = world.clients[client].connection_mut();
    let snapshots = connection.snapshots;
    for datagram in &received {
        assert!(connection.receive(datagram).is_none());
    }
    assert_eq!(connection.snapshots, snapshots);
}

#[test]
fn a_second_login_takes_the_character_where_it_is_and_it_is_never_live_twice() {
    let restless = Habits { roam: 60.0, ..FLYER };
    let is_put_out = |client: &TestClient| client.connection().disconnect_reason.is_some();
    let is_answered = |client: &TestClient| is_put_out(client) || client.character().is_some();

    for seed in 0..6 {
        let mut world = new_world(seed, 4, 5.0);
        let mut random = fastrand::Rng::with_seed(seed);
        world.join("ada", Some(restless), false, LinkProfile::PERFECT);
        world.until_all_play();

        for _ in 0..25 {
            world.run_ticks(random.u32(1..200));
            let position = world.clients[0].body().position();
            let character = world.clients[0].character();
            for _ in 0..random.usize(1..3) {
                world.join("ada", Some(restless), false, LinkProfile::PERFECT);
            }
            world.until("a new login to replace the old", |world| {
                assert!(world.characters().count() <= 1, "seed {seed}");
                is_put_out(&world.clients[0]) && world.clients.iter().all(is_answered)
            });

            world.run(0.3);
            world.clients.retain(|client| client.connection().disconnect_reason != Some(DisconnectReason::Replaced));
            assert_eq!(world.clients.len(), 1);
            assert_eq!(world.clients[0].character(), character);
            assert_eq!(world.clients[0].connection().inventory.len(), 3);
            assert!(world.clients[0].body().position().distance(position) < 30.0, "seed {seed}");
        }
    }
}

#[test]
fn a_shard_that_is_stalled_or_dead_holds_up_only_the_logins_of_its_own_players() {
    for is_dead in [false, true] {
        let mut world = new_world(1, 4, 200.0);
        for number in 0..16 {
            world.join(&format!("p{number}"), None, false, LinkProfile::PERFECT);
        }
        world.until_all_play();
        world.run(2.0);
        let is_held: Vec<_> = world.clients.iter().map(|client| client.connection().shard == 2).collect();
        assert!(is_held.contains(&true) && is_held.contains(&false));

        // All log in again, and so do a newcomer and a player who had logged out.
        let left = world.join("left", None, false, LinkProfile::PERFECT);
        world.until_all_play();
        world.log_out(left);
        world.run(0.2);
        if is_dead {
            world.shards[2] = None;
        }
        world.set_shard_frozen(2, true);
        world.run(1.0);
        for client in 0..16 {
            world.reconnect(client);
        }
        world.join("left", None, false, LinkProfile::PERFECT);
        world.join("new", None, false, LinkProfile::PERFECT);
        world.run(10.0);
        let is_waiting = world.clients.iter().map(|client| client.character().is_none());
        assert!(is_waiting.eq(is_held.into_iter().chain([false, false])));

        world.set_shard_frozen(2, false);
        world.start(None);
        world.until_all_play();
        world.run(1.0);
        assert_eq!(world.characters().count(), 18);
    }
}

#[test]
fn a_full_shard_says_so_and_one_who_leaves_makes_room_and_vanishes() {
    let mut world = TestWorld::new(3, Settings { seats: 2, ..settings(1) }, spawn(5.0));
    world.fill(2, LinkProfile::PERFECT, |_| WALKER);
    let ticket = world.ticket("late");
    let late = present(&mut world, ticket);
    assert_eq!(world.clients[late].connection().disconnect_reason, Some(DisconnectReason::Full));
    assert_eq!(world.clients[0].connection().entities().count(), 1);

    world.log_out(1);
    world.run(0.5);
    assert_eq!(world.characters().count(), 1);
    assert_eq!(world.clients[0].connection().entities().count(), 0);
}
