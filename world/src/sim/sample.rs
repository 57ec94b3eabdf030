//! An entity as others see it: its state at one tick, rounded so that it is cheap to send.

use glam::{DQuat, DVec3, DVec4};
use serde::{Deserialize, Serialize};

use super::body::round;
use super::{Body, Mode, Tick};

/// The units of an orientation's quaternion in a length of one. With fewer, an orientation could be off by a degree.
const ORIENTATION_UNITS: i32 = 200;

/// An entity's state at one tick, to the centimetre and the degree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sample {
    pub tick: Tick,
    pub(crate) position: [i32; 3],
    pub(crate) velocity: [i16; 3],
    pub(crate) orientation: Orientation,
    pub mode: Mode,
}

/// A unit quaternion, stored as its three smallest components. The largest is positive, and follows from them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Orientation {
    /// The index of the largest component.
    pub largest: u8,
    /// The three components after the largest, wrapping round from the last to the first.
    pub rest: [i16; 3],
}

impl Orientation {
    fn of(rotation: DQuat) -> Self {
        let parts = DVec4::from(rotation);
        let largest = parts.abs().max_position();
        let scale = f64::from(ORIENTATION_UNITS).copysign(parts[largest]);
        Self { largest: largest as u8, rest: [1, 2, 3].map(|after| round(parts[(largest + after) % 4] * scale) as i16) }
    }

    fn square_of_largest(self) -> i64 {
        let squares_of_rest: i64 = self.rest.iter().map(|&part| i64::from(part).pow(2)).sum();
        (i64::from(ORIENTATION_UNITS).pow(2) - squares_of_rest).max(0)
    }

    /// Returns the three components that would be stored if `largest` were the one left out. Deltas are taken against
    /// these, so that they stay small when another component becomes the largest.
    #[inline]
    pub fn without(self, largest: u8) -> [i16; 3] {
        if largest == self.largest {
            return self.rest;
        }
        let all = [self.square_of_largest().isqrt() as i16, self.rest[0], self.rest[1], self.rest[2]];
        let part = |after: u8| all[usize::from(largest.wrapping_sub(self.largest).wrapping_add(after) % 4)];
        [1, 2, 3].map(|after| if part(0) < 0 { part(after).wrapping_neg() } else { part(after) })
    }
}

impl Sample {
    /// The units of a sample's position in a metre.
    pub(crate) const POSITION_UNITS: i32 = 100;
    /// The units of a sample's velocity in a metre a second.
    pub(crate) const VELOCITY_UNITS: i32 = 4;

    pub fn of(tick: Tick, body: &Body) -> Self {
        let orientation = Orientation::of(body.orientation());
        Self { orientation, mode: body.mode(), ..Self::point(tick, body.position(), body.velocity()) }
    }

    /// Returns a sample of something that has no orientation.
    pub fn point(tick: Tick, position: DVec3, velocity: DVec3) -> Self {
        Self {
            tick,
            position: position.to_array().map(|metres| round(metres * f64::from(Self::POSITION_UNITS)) as i32),
            velocity: velocity.to_array().map(|speed| round(speed * f64::from(Self::VELOCITY_UNITS)) as i16),
            ..Self::default()
        }
    }

    #[inline]
    pub fn position(&self) -> DVec3 {
        DVec3::from_array(self.position.map(f64::from)) * (1.0 / f64::from(Self::POSITION_UNITS))
    }

    pub fn velocity(&self) -> DVec3 {
        DVec3::from_array(self.velocity.map(f64::from)) / f64::from(Self::VELOCITY_UNITS)
    }

    pub fn orientation(&self) -> DQuat {
        let mut parts = DVec4::splat((self.orientation.square_of_largest() as f64).sqrt());
        for (after, part) in (1..).zip(self.orientation.rest) {
            parts[(usize::from(self.orientation.largest) + after) % 4] = part.into();
        }
        DQuat::from_vec4(parts.normalize_or(DVec4::W))
    }

    /// Returns the running checksum `sum` with this sample added to it.
    #[inline]
    pub fn mix_into(&self, sum: u32) -> u32 {
        let shorts = self.velocity.into_iter().chain(self.orientation.rest).map(i32::from);
        let own =
            self.position.into_iter().chain(shorts).fold(self.tick.0, |own, part| own.rotate_left(5) ^ part as u32);
        (sum ^ own).wrapping_mul(0x9e37_79b1)
    }
}
