//! Replacing shards under their players.

use net64_world::sim::Tick;
use net64_world_harness::{LinkProfile, TestWorld};

use crate::{FLYER, WALKER, assert_all_was_readable, new_world};

/// Runs a tick, and returns for how many ticks the client that has waited longest has had no snapshot.
fn tick(world: &mut TestWorld, waits: &mut [(u64, u32)]) -> u32 {
    world.tick();
    for (client, (snapshots, waited)) in world.clients.iter().zip(&mut *waits) {
        let count = client.connection().snapshots;
        *waited = if std::mem::replace(snapshots, count) == count { *waited + 1 } else { 0 };
    }
    waits.iter().map(|&(_, waited)| waited).max().unwrap()
}

#[test]
fn every_shard_is_replaced_under_300_bots_who_notice_nothing() {
    let mut world = new_world(1, 4, 400.0);
    world.fill(300, LinkProfile::PERFECT, |number| if number % 2 == 0 { FLYER } else { WALKER });
    world.run(1.0);
    let addresses = Vec::from_iter(world.clients.iter().map(|client| client.address));

    let mut waits = vec![(0, 0); 300];
    for index in 0..4 {
        let lost_before = world.stats().lost_inputs;
        let predecessor = world.replace_shard(index);
        for _ in 0..Tick::RATE {
            assert!(tick(&mut world, &mut waits) < Tick::RATE / 10, "shard {index}");
            assert!(world.stats().lost_inputs <= lost_before, "shard {index}");
        }
        assert!(world.shards[predecessor].is_none(), "shard {index} has not ended");
    }
    assert_eq!(world.stats().lost_inputs, 0);
    assert_eq!(Vec::from_iter(world.clients.iter().map(|client| client.address)), addresses);
    assert_eq!(world.network.accepted_sessions(), 300);
    assert_all_was_readable(&world);
}

#[test]
fn a_shard_goes_on_if_its_heir_dies_before_it_has_taken_anything() {
    let mut world = new_world(2, 2, 100.0);
    world.fill(20, LinkProfile::PERFECT, |_| WALKER);
    let predecessor = world.replace_shard(0);
    world.shards[0] = None;
    let mut waits = vec![(0, 0); 20];
    for _ in 0..2 * Tick::RATE {
        assert!(tick(&mut world, &mut waits) < Tick::RATE / 10);
    }
    assert!(world.shards[predecessor].is_some());
    world.join("newcomer", None, true, LinkProfile::PERFECT);
    world.until_all_play();
}
