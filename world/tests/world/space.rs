//! Coordinates, checked against GeographicLib, and the division of the planet.

use std::collections::HashMap;
use std::io::Write;
use std::process::{Command, Stdio};

use glam::DVec3;
use net64_world::space::{ChunkId, Frame, Geodetic, Owners, Vertical};

/// Returns places at the poles, on the date line and at the cube's corners and edges, a hair off those, and anywhere.
fn places(count: usize) -> Vec<Geodetic> {
    let mut random = fastrand::Rng::with_seed(84);
    let mut degrees = |awkward: &[f64], most: f64| {
        let special = *random.choice(awkward).unwrap();
        let sign = if random.bool() { 1.0 } else { -1.0 };
        sign * [special, special - 1e-9, special - 0.003 * random.f64(), most * random.f64()][random.usize(..4)]
    };
    let place = |number| Geodetic {
        latitude: degrees(&[90.0, 0.0, 45.19, 35.446], 90.0),
        longitude: degrees(&[180.0, 0.0, 90.0, 45.0], 180.0),
        height: [0.0, -11_000.0, 2_000.0, 8_848.0, 400e3, 36e6][number % 6],
    };
    (0..count).map(place).collect()
}

/// Converts each row with GeographicLib's `CartConvert`.
fn cart_convert(flags: &[String], rows: impl Iterator<Item = [f64; 3]>) -> Vec<[f64; 3]> {
    let mut command = Command::new("CartConvert");
    let mut child = command.args(["-p", "9"]).args(flags).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let text: String = rows.map(|[a, b, c]| format!("{a:.15} {b:.15} {c:.9}\n")).collect();
    let writer = std::thread::spawn(move || input.write_all(text.as_bytes()).unwrap());
    let output = child.wait_with_output().unwrap();
    writer.join().unwrap();
    assert!(output.status.success(), "{output:?}");
    let row =
        |line: &str| line.split(' ').map(|number| number.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(row).collect()
}

fn row(place: &Geodetic) -> [f64; 3] {
    [place.latitude, place.longitude, place.height]
}

#[test]
fn all_three_frames_are_within_a_millimetre_of_cartconvert() {
    let places = places(3000);
    let theirs = cart_convert(&[], places.iter().map(row));
    let back = cart_convert(&["-r".into()], theirs.iter().copied());
    assert_eq!((theirs.len(), back.len()), (3000, 3000));
    for ((place, ecef), [latitude, longitude, height]) in places.iter().zip(theirs).zip(back) {
        let ecef = DVec3::from(ecef);
        assert!(place.to_ecef().distance(ecef) < 1e-3, "{place:?}");
        // The places are compared in metres, since near a pole a large difference of longitude is no distance.
        let ours = Geodetic::of_ecef(ecef);
        assert!(ours.to_ecef().distance(Geodetic { latitude, longitude, height }.to_ecef()) < 1e-3, "{place:?}");
        assert!((ours.height - height).abs() < 1e-3 && (ours.latitude - latitude).abs() < 1e-9, "{place:?}");
    }
    for origin in &places[..40] {
        let mut flags = vec!["-l".to_owned()];
        flags.extend(row(origin).map(|number| format!("{number:.15}")));
        let locals = cart_convert(&flags, places[..100].iter().map(row));
        let frame = Frame::at(*origin);
        for (place, local) in places.iter().zip(locals) {
            assert!(frame.to_local(place.to_ecef()).distance(local.into()) < 1e-3, "{place:?} from {origin:?}");
            assert!(frame.to_ecef(local.into()).distance(place.to_ecef()) < 1e-3, "{place:?} from {origin:?}");
        }
    }
}

#[test]
fn the_simulations_height_is_within_a_centimetre_of_the_geodetic_one() {
    for place in places(3000).into_iter().filter(|place| (0.0..3000.0).contains(&place.height)) {
        let Vertical { up, height } = Vertical::at(place.to_ecef());
        assert!(
            (height - place.height).abs() < 0.01 && Frame::at(place).to_local(place.to_ecef() + up).z > 0.999_999,
            "{place:?}"
        );
    }
}

#[test]
fn a_chunk_has_one_owner_and_no_owner_within_reach_is_missed() {
    let owners = Owners::new(61);
    let mut random = fastrand::Rng::with_seed(1);
    let mut chunks = HashMap::new();
    for place in places(6000) {
        let frame = Frame::at(Geodetic { height: 0.0, ..place });
        let reach = if random.bool() { 200.0 } else { 10.0 };
        let near = owners.near(frame.to_ecef(DVec3::ZERO), reach);
        for (sin, cos) in (0..64).map(|step| (f64::from(step) * std::f64::consts::TAU / 64.0).sin_cos()) {
            let point = frame.to_ecef(DVec3::new(sin, cos, 0.0) * 0.99 * reach);
            assert!(near >> owners.at(point) & 1 == 1, "{place:?}, {reach} m");
            assert_eq!(*chunks.entry(ChunkId::of(point)).or_insert(owners.at(point)), owners.at(point));
        }
    }
}
