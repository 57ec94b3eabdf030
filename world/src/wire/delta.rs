//! One slot's update in a snapshot.
//!
//! After its [header](super::SnapshotHeader), a snapshot has the number of slots, and then a bit for each slot that
//! says whether an update follows. That bit is all that an entity's id costs once the client has acknowledged it.
//!
//! A delta's *baseline* is the slot's last sample that the shard knows the client to have. A delta does not name it:
//! the header says which snapshot was last acknowledged, and the client works out the rest.

use super::bits::{Reader, Writer};
use crate::sim::{EntityId, Kind, Mode, Orientation, Sample, Tick};

/// The longest that an update can be.
pub const MAX_BYTES: usize = 96;

/// The width of a snapshot's number of slots.
pub const SLOT_COUNT_BITS: u32 = 7;

// The bits of a delta's change mask. A moving entity usually has the first three, which are then sent as one bit.
const MOVED: u64 = 1;
const SPED: u64 = 2;
const TURNED: u64 = 4;
const MODE: u64 = 8;
const USUAL: u64 = MOVED | SPED | TURNED;

// The orders of the varints of a whole sample.
const WHOLE_ID: u32 = 12;
const WHOLE_POSITION: u32 = 13;
const WHOLE_VELOCITY: u32 = 6;
const WHOLE_ORIENTATION: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// A new sample of the entity that is in the slot.
    Delta(Sample),
    /// The entity that is in the slot from now on, with its sample.
    Whole(EntityId, Sample),
    /// The slot is empty from now on.
    Gone,
}

pub fn write_gone(bits: &mut Writer<'_>) {
    bits.bits(0b00, 2);
}

/// Writes an update that needs no baseline. It is relative to `viewer`, the client's own sample at the snapshot's tick,
/// which is near. `sample` must be no later than that.
pub fn write_whole(bits: &mut Writer<'_>, viewer: &Sample, id: EntityId, sample: &Sample) {
    bits.bits(0b10, 2);
    bits.varint(id.0 % (1 << 47), WHOLE_ID);
    bits.vector(difference(sample.position, viewer.position), WHOLE_POSITION);
    if id.kind() != Kind::Item {
        bits.varint((viewer.tick.since(sample.tick) as u32).into(), 0);
        bits.vector(sample.velocity.map(i32::from), WHOLE_VELOCITY);
    }
    if id.kind() == Kind::Player {
        bits.bits(u64::from(sample.orientation.largest % 4) | (sample.mode as u64) << 2, 5);
        bits.vector(sample.orientation.rest.map(i32::from), WHOLE_ORIENTATION);
    }
}

/// Writes `sample` as a delta against `baseline`, for a snapshot at the tick `now`.
#[inline]
pub fn write_delta(bits: &mut Writer<'_>, now: Tick, baseline: &Sample, sample: &Sample) {
    let orders = Orders::after(baseline, sample.tick);
    let largest = sample.orientation.largest;
    let moved = difference(sample.position, extrapolate(baseline, sample.tick, sample.velocity));
    let sped = difference(sample.velocity.map(i32::from), baseline.velocity.map(i32::from));
    let turned =
        difference(sample.orientation.rest.map(i32::from), baseline.orientation.without(largest).map(i32::from));
    let mask = (u64::from(moved != [0; 3]) * MOVED)
        | (u64::from(sped != [0; 3]) * SPED)
        | (u64::from(sample.orientation != baseline.orientation) * TURNED)
        | (u64::from(sample.mode != baseline.mode) * MODE);

    bits.flag(true);
    bits.varint((now.since(sample.tick) as u32).into(), 0);
    bits.flag(mask == USUAL);
    if mask != USUAL {
        bits.bits(mask, 4);
    }
    if mask & SPED != 0 {
        bits.vector(sped, orders.velocity);
    }
    if mask & MOVED != 0 {
        bits.vector(moved, orders.position);
    }
    if mask & TURNED != 0 {
        bits.varint((largest.wrapping_sub(baseline.orientation.largest) % 4).into(), 0);
        bits.vector(turned, orders.orientation);
    }
    if mask & MODE != 0 {
        bits.bits(sample.mode as u64, 3);
    }
}

/// Reads an update. Returns `None` if it is malformed, or if it needs a baseline and there is none.
pub fn read(bits: &mut Reader<'_>, viewer: &Sample, baseline: Option<&Sample>) -> Option<Update> {
    if bits.flag()? {
        return read_delta(bits, viewer.tick, baseline?).map(Update::Delta);
    }
    if !bits.flag()? {
        return Some(Update::Gone);
    }

    let id = EntityId(bits.varint(WHOLE_ID)?);
    let mut sample = Sample { position: sum(viewer.position, read_all(bits, WHOLE_POSITION)?), ..Sample::default() };
    if id.kind() != Kind::Item {
        sample.tick = read_tick(bits, viewer.tick)?;
        sample.velocity = shorts(read_all(bits, WHOLE_VELOCITY)?);
    }
    if id.kind() == Kind::Player {
        let largest = bits.bits(2)? as u8;
        sample.mode = read_mode(bits)?;
        sample.orientation = Orientation { largest, rest: shorts(read_all(bits, WHOLE_ORIENTATION)?) };
    }
    Some(Update::Whole(id, sample))
}

fn read_delta(bits: &mut Reader<'_>, now: Tick, baseline: &Sample) -> Option<Sample> {
    let mut sample = Sample { tick: read_tick(bits, now)?, ..*baseline };
    let mask = if bits.flag()? { USUAL } else { bits.bits(4)? };
    let orders = Orders::after(baseline, sample.tick);

    if mask & SPED != 0 {
        sample.velocity = shorts(sum(baseline.velocity.map(i32::from), read_all(bits, orders.velocity)?));
    }
    sample.position = extrapolate(baseline, sample.tick, sample.velocity);
    if mask & MOVED != 0 {
        sample.position = sum(sample.position, read_all(bits, orders.position)?);
    }
    if mask & TURNED != 0 {
        let largest = baseline.orientation.largest.wrapping_add(bits.varint(0)? as u8) % 4;
        let rest = sum(baseline.orientation.without(largest).map(i32::from), read_all(bits, orders.orientation)?);
        sample.orientation = Orientation { largest, rest: shorts(rest) };
    }
    if mask & MODE != 0 {
        sample.mode = read_mode(bits)?;
    }
    Some(sample)
}

/// Returns where an entity would be at `tick` if its velocity had changed evenly from the baseline's to `velocity`.
/// The error, which is all that has to be sent, is a centimetre or two.
#[inline]
fn extrapolate(baseline: &Sample, tick: Tick, velocity: [i16; 3]) -> [i32; 3] {
    const DIVISOR: i64 = 2 * Sample::VELOCITY_UNITS as i64 * Tick::RATE as i64;
    let ticks = i64::from(tick.since(baseline.tick) as i16);
    let travel = |axis: usize| {
        let twice_mean_speed = i64::from(baseline.velocity[axis]) + i64::from(velocity[axis]);
        let scaled = twice_mean_speed * ticks * i64::from(Sample::POSITION_UNITS);
        // The offset keeps the dividend positive, which saves an unpredictable branch. The cast drops it again.
        ((scaled + DIVISOR / 2 + (DIVISOR << 32)) as u64 / DIVISOR as u64) as i32
    };
    sum(baseline.position, [0, 1, 2].map(travel))
}

/// The orders of a delta's varints. The older the baseline, the larger the numbers that they expect.
struct Orders {
    position: u32,
    velocity: u32,
    orientation: u32,
}

impl Orders {
    #[inline]
    fn after(baseline: &Sample, tick: Tick) -> Self {
        let age = (tick.since(baseline.tick).clamp(4, 128) as u32).ilog2();
        Self { position: (2 * age).saturating_sub(5).max(1), velocity: age, orientation: age }
    }
}

fn read_all(bits: &mut Reader<'_>, order: u32) -> Option<[i32; 3]> {
    Some([bits.signed(order)?, bits.signed(order)?, bits.signed(order)?])
}

fn read_tick(bits: &mut Reader<'_>, now: Tick) -> Option<Tick> {
    Some(Tick(now.0.wrapping_sub(bits.varint(0)? as u32)))
}

fn read_mode(bits: &mut Reader<'_>) -> Option<Mode> {
    Mode::ALL.get(bits.bits(3)? as usize).copied()
}

#[inline]
fn sum(a: [i32; 3], b: [i32; 3]) -> [i32; 3] {
    [0, 1, 2].map(|axis| a[axis].wrapping_add(b[axis]))
}

#[inline]
fn difference(a: [i32; 3], b: [i32; 3]) -> [i32; 3] {
    [0, 1, 2].map(|axis| a[axis].wrapping_sub(b[axis]))
}

fn shorts(numbers: [i32; 3]) -> [i16; 3] {
    numbers.map(|number| number as i16)
}

#[cfg(test)]
mod tests {
    use glam::{DQuat, DVec3, DVec4};

    use super::*;
    use crate::sim::Body;

    /// Returns a random body, at any scale from a hair's breadth to the far side of the planet.
    fn body(random: &mut fastrand::Rng) -> Body {
        let scale = 0.1_f64.powi(random.i32(0..10));
        let mut number = || 2.0 * random.f64() - 1.0;
        let orientation = DQuat::from_vec4(DVec4::new(number(), number(), number(), number()).normalize());
        let position = DVec3::new(number(), number(), number()) * 6.4e6 * scale;
        let velocity = DVec3::new(number(), number(), number()) * 127.0 * scale;
        Body::new(position, velocity, orientation, *random.choice(&Mode::ALL).unwrap())
    }

    #[test]
    fn any_sample_comes_back_whole_from_any_baseline_and_is_within_a_centimetre_and_a_degree() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let now = Tick(random.u32(..200));
            let truth = body(&mut random);
            let sample = Sample::of(now.plus(-random.i32(0..5)), &truth);
            let baseline = if random.bool() { truth } else { body(&mut random) };
            let baseline = Sample::of(sample.tick.plus(-random.i32(0..128)), &baseline);
            let viewer = Sample::of(now, &body(&mut random));
            let id = EntityId::player(random.u32(..));

            let mut bytes = [0; 2 * MAX_BYTES + 8];
            let mut bits = Writer::new(&mut bytes);
            write_delta(&mut bits, now, &baseline, &sample);
            write_whole(&mut bits, &viewer, id, &sample);
            let len = bits.bytes_used();

            let mut bits = Reader::new(&bytes[..len]);
            assert_eq!(read(&mut bits, &viewer, Some(&baseline)), Some(Update::Delta(sample)));
            assert_eq!(read(&mut bits, &viewer, None), Some(Update::Whole(id, sample)));
            assert!(sample.position().distance(truth.position()) < 0.01);
            assert!(2.0 * sample.orientation().dot(truth.orientation()).abs().min(1.0).acos() <= 1_f64.to_radians());
        }
    }

    #[test]
    fn noise_is_refused_or_reads_as_a_finite_state() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut baseline = Sample::default();
        for _ in 0..100_000 {
            let bytes: Vec<_> =
                (0..random.usize(..60)).map(|_| random.u8(..) & random.u8(..) & random.u8(..)).collect();
            if let Some(Update::Delta(sample) | Update::Whole(_, sample)) =
                read(&mut Reader::new(&bytes), &baseline, Some(&baseline))
            {
                assert!(sample.orientation().is_normalized());
                baseline = sample;
            }
        }
    }
}
