//! What clients get over good and bad links. Time is simulated, so these figures are the same on every machine.

use std::time::Duration;

use net64_world::client::Habits;
use net64_world::shard::{MAX_VISIBLE, Settings};
use net64_world::wire::seal::OVERHEAD;
use net64_world_harness::{Experience, LinkProfile, TestWorld, quantile};

use crate::{FLYER, assert_all_was_readable, new_world, settings, spawn};

#[test]
fn an_update_of_a_flyer_takes_under_ten_bytes_with_five_per_cent_loss() {
    let mut world = new_world(1, 4, 200.0);
    world.fill(80, LinkProfile::ORDINARY, |_| FLYER);
    world.run(5.0);
    let stats = world.measure(10.0);
    let bytes = stats.update_bytes as f64 / stats.updates as f64;
    println!("{bytes} bytes an update");
    assert!(bytes < 10.0);
    assert_all_was_readable(&world);
}

#[test]
fn what_is_further_away_is_sent_less_often() {
    let share_sent = |near| {
        let mut world = TestWorld::new(2, Settings { near, ..settings(1) }, spawn(100.0));
        world.fill(15, LinkProfile::PERFECT, |_| crate::WALKER);
        let stats = world.measure(3.0);
        stats.updates as f64 / stats.in_view as f64
    };
    for (near, expected) in [(1000.0, 0.97..f64::INFINITY), (50.0, 0.4..0.7), (0.0, 0.3..0.37)] {
        let share = share_sent(near);
        assert!(expected.contains(&share), "{share} with {near} m");
    }
}

#[test]
fn in_a_crowd_a_player_sees_the_nearest_up_to_the_cap_even_if_all_are_on_one_spot() {
    for radius in [60.0, 0.0] {
        let mut world = new_world(3, 1, radius);
        world.fill(300, LinkProfile::PERFECT, |_| Habits { roam: radius / 10.0, ..crate::WALKER });
        world.run(3.0);
        for client in &world.clients {
            let position = client.body().position();
            let distances: Vec<_> =
                client.connection().entities().map(|(_, sample)| sample.position().distance(position)).collect();
            assert!((MAX_VISIBLE / 2..=MAX_VISIBLE).contains(&distances.len()), "{distances:?}");
            assert!(distances.iter().all(|&metres| metres < 50.0), "{distances:?}");
        }
        assert_all_was_readable(&world);
    }
}

#[test]
fn a_slow_client_gets_fewer_fresher_snapshots_and_all_of_them_again_when_its_link_recovers() {
    let mut world = new_world(4, 1, 40.0);
    world.fill(50, LinkProfile::PERFECT, |_| Habits { roam: 50.0, ..FLYER });
    let slow = world.join("slow", None, true, LinkProfile { bytes_per_second: 2500.0, ..LinkProfile::ORDINARY });
    world.run(20.0);
    let experience = Experience::of(&mut world, slow, 30.0);
    assert!(experience.longest_backlog < Duration::from_millis(500), "{:?}", experience.longest_backlog);
    assert!((5.0..15.0).contains(&experience.snapshots_per_second), "{}", experience.snapshots_per_second);
    let ages = world.clients[slow].connection().entities().map(|(_, sample)| world.now.since(sample.tick));
    assert!(ages.max().unwrap() < 120);

    world.clients[slow].link = LinkProfile::ORDINARY;
    world.run(10.0);
    let experience = Experience::of(&mut world, slow, 5.0);
    assert!(experience.snapshots_per_second > 18.0);
    assert!(experience.bytes_down_per_second > 20.0 * (200 + OVERHEAD) as f64);
}

#[test]
fn it_is_playable_with_a_round_trip_of_a_second_a_tenth_lost_and_ten_kilobytes_per_second() {
    let mut world = new_world(5, 4, 150.0);
    world.fill(50, LinkProfile::ORDINARY, |number| Habits { flies: number % 2 == 0, ..FLYER });
    let player = world.join("far", Some(FLYER), true, LinkProfile::DREADFUL);
    world.until_all_play();
    world.run(5.0);

    let experience = Experience::of(&mut world, player, 40.0);
    let flyer_error = quantile(&experience.flyer_errors, 0.5);
    let walker_error = quantile(&experience.walker_errors, 0.5);
    let largest_jump = quantile(&experience.jumps, 1.0);
    assert!(flyer_error < 4.0, "{flyer_error}");
    assert!(walker_error < 1.0, "{walker_error}");
    assert!(largest_jump < 0.5, "{largest_jump}");
    assert!(experience.corrections <= 1, "{}", experience.corrections);
    assert!(experience.snapshots_per_second > 15.0, "{}", experience.snapshots_per_second);
    assert!(experience.longest_backlog < Duration::from_millis(300), "{:?}", experience.longest_backlog);
    assert_all_was_readable(&world);
}

#[test]
fn a_client_is_right_again_after_an_outage_in_either_direction() {
    let mut world = new_world(6, 2, 50.0);
    world.fill(10, LinkProfile::PERFECT, |_| FLYER);
    let player = world.join("ada", Some(FLYER), true, LinkProfile::PERFECT);
    world.run(3.0);
    let address = world.clients[player].address;
    for (is_away, loss) in [(true, 0.0), (false, 1.0)] {
        world.clients[player].is_away = is_away;
        world.clients[player].link.loss = loss;
        world.run(3.0);
        world.clients[player].is_away = false;
        world.clients[player].link.loss = 0.0;
        world.run(8.0);

        let experience = Experience::of(&mut world, player, 2.0);
        assert_eq!(experience.corrections, 0);
        assert!(quantile(&experience.own_errors, 1.0) < 0.01);
        assert!(quantile(&experience.flyer_errors, 0.9) < 1.0);
        assert!(experience.snapshots_per_second > 19.0, "{}", experience.snapshots_per_second);
        assert_eq!(world.clients[player].address, address);
    }
}
