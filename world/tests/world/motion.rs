//! The rules of motion, and the journals that depend on them.

use std::io::Cursor;

use glam::DVec3;
use net64_world::client::Habits;
use net64_world::sim::{Body, Change, Input, Mode, Random, Simulation, Terrain, Tick, journal};
use net64_world::space::{Geodetic, Vertical};
use net64_world_harness::{LinkProfile, SEED, TestWorld};

use crate::{FLYER, settings, spawn};

const TERRAIN: Terrain = Terrain { seed: SEED };
const FORWARD: Input = Input { thrust: [127, 0, 0], turn: [0; 3], buttons: 0 };

fn standing(latitude: f64, longitude: f64) -> Body {
    Body::standing(TERRAIN, Geodetic { latitude, longitude, height: 0.0 }.to_ecef(), DVec3::ONE)
}

/// Applies an input for so many ticks, and returns the modes that the body went through.
fn run(body: &mut Body, input: Input, ticks: u32) -> Vec<Mode> {
    let mut modes = Vec::new();
    for number in 0..ticks {
        Simulation::step(TERRAIN, 1, body, number, input, Tick(number));
        assert!(TERRAIN.footing(body.position()).clearance > -0.45, "{body:?}");
        modes.push(body.mode());
    }
    modes.dedup();
    modes
}

#[test]
fn a_walker_idles_moves_jumps_and_interacts_anywhere_on_the_planet() {
    for (latitude, longitude) in [(0.0, 0.0), (90.0, 0.0), (-90.0, 0.0), (10.0, 180.0), (35.446, 45.0)] {
        let start = standing(latitude, longitude);
        let mut body = start;
        assert_eq!(run(&mut body, Input::default(), 60), [Mode::Idle]);
        assert_eq!(body, start);

        assert_eq!(run(&mut body, Input { buttons: Input::JUMP, ..Input::default() }, 30), [Mode::Jumping]);
        assert!((1.3..1.7).contains(&body.position().distance(start.position())));
        assert_eq!(run(&mut body, Input::default(), 60), [Mode::Jumping, Mode::Idle]);

        assert_eq!(run(&mut body, Input { buttons: Input::INTERACT, ..FORWARD }, 1), [Mode::Interacting]);
        assert_eq!(run(&mut body, FORWARD, 20), [Mode::Interacting]);
        assert!(body.position().distance(start.position()) < 0.01);

        assert_eq!(run(&mut body, FORWARD, 60), [Mode::Moving]);
        assert!((2.0..6.5).contains(&body.position().distance(start.position())));
        assert_eq!(run(&mut body, Input::default(), 30), [Mode::Moving, Mode::Idle]);
    }
}

#[test]
fn a_rock_stops_a_walker_who_can_jump_on_to_it() {
    let mut points = Vertical::grid(standing(0.0, 0.0).position(), 1.0, 60);
    let rock = points.find_map(|point| Some(point - TERRAIN.rock_at(point)?)).unwrap();
    let away = rock.normalize().any_orthonormal_vector();
    let mut body = Body::standing(TERRAIN, rock + 4.0 * away, -away);
    run(&mut body, FORWARD, 40);
    let distance = |body: &Body| (body.position() - rock).reject_from(rock).length();
    assert!((1.99..2.05).contains(&distance(&body)), "{}", distance(&body));

    let mut body = Body::standing(TERRAIN, rock + 5.0 * away, -away);
    run(&mut body, Input { thrust: [80, 0, 0], ..FORWARD }, 15);
    run(&mut body, Input { buttons: Input::JUMP, thrust: [80, 0, 0], ..FORWARD }, 1);
    assert_eq!(run(&mut body, Input::default(), 120).last(), Some(&Mode::Idle));
    assert!(Vertical::at(body.position()).height - TERRAIN.height(body.position()).max(0.0) > 1.1);
}

#[test]
fn a_flyer_moves_and_turns_about_each_axis_and_never_enters_the_ground() {
    let fly = |thrust, turn| Input { thrust, turn, buttons: Input::FLY };
    let mut aloft = standing(46.0, 8.0);
    run(&mut aloft, fly([0, 0, 127], [0; 3]), 300);
    run(&mut aloft, fly([0; 3], [0; 3]), 900);
    for (axis, stick) in [(DVec3::X, [127, 0, 0]), (DVec3::Y, [0, 127, 0]), (DVec3::Z, [0, 0, 127])] {
        let mut pushed = aloft;
        let mut turned = aloft;
        run(&mut pushed, fly(stick, [0; 3]), 60);
        run(&mut turned, fly([0; 3], stick), 60);
        assert!((aloft.orientation().inverse() * pushed.velocity()).normalize().dot(axis) > 0.99);
        assert!(
            (aloft.orientation().inverse() * turned.orientation()).to_scaled_axis().normalize().dot(axis).abs() > 0.99
        );
    }
    run(&mut aloft, fly([127, 0, -127], [0, 3, 0]), 1200);
    assert!(TERRAIN.footing(aloft.position()).clearance < 1.0);
}

/// If this hash changes, so have the rules of motion. The journal's version and the protocol's packet kinds must then
/// change too, and the journals in `../fixtures/` must still replay under the old rules.
#[test]
fn a_fixed_run_ends_in_the_same_state_on_every_machine() {
    let mut simulation = Simulation::new(TERRAIN, 0);
    let mut random = Random::new(7, &[]);
    for seat in 0..20 {
        let body = Body::standing(TERRAIN, random.in_cube().normalize() * 6.37e6, random.in_cube());
        simulation.apply(Change::Join { seat, character: seat + 1, body });
    }
    for number in 0..2000 {
        for seat in 0..20 {
            let mut random = Random::new(seat.into(), &[u64::from(number / 40)]);
            let input = Input {
                thrust: Input::axes(random.in_cube()),
                turn: Input::axes(random.in_cube()),
                buttons: random.bits() as u8,
            };
            simulation.apply(Change::Move { seat, number, input });
        }
        simulation.apply(Change::Tick(Tick(number)));
    }
    assert!(!simulation.shots().is_empty());
    assert_eq!(simulation.hash(), 0x209f_596c_a08a_7ea8);
}

#[test]
fn a_journal_replays_to_the_same_hashes_and_a_changed_one_does_not() {
    let mut world = TestWorld::before_start(1, settings(2), spawn(30.0));
    world.start(Some("journal"));
    world.fill(20, LinkProfile::ORDINARY, |number| Habits { flies: number % 2 == 0, roam: 40.0, fires: 2.0, ..FLYER });
    world.run(15.0);
    assert!(world.stats().hits > 0 && world.stats().hand_offs > 20);
    for shard in world.shards.drain(..).flatten() {
        shard.inner.finish().unwrap();
    }

    let bytes = std::fs::read(world.path("journal0")).unwrap();
    let replay = journal::replay(Cursor::new(&bytes)).unwrap();
    assert!(replay.ticks > 900 && replay.hashes > 15 && replay.inputs > 4000 && !replay.is_cut_off, "{replay:?}");
    assert!(journal::replay(Cursor::new(&bytes[..bytes.len() - 1])).unwrap().is_cut_off);

    let mut random = fastrand::Rng::with_seed(1);
    let mut noticed = 0;
    for _ in 0..30 {
        let mut changed = bytes.clone();
        changed[random.usize(..bytes.len())] ^= 1 << random.u8(..8);
        let is_same = journal::replay(Cursor::new(changed)).is_ok_and(|other| other == replay);
        noticed += usize::from(!is_same);
    }
    assert!(noticed > 10);
}
