//! Projectiles. A shot's whole flight follows from its launch, so that is all that is stored or sent.

use glam::DVec3;

use super::{Body, EntityId, GRAVITY, Mode, Random, STEP, Sample, Terrain, Tick};

const MUZZLE_SPEED: f64 = 45.0;
const SCATTER: f64 = 0.02;
const MUZZLE_HEIGHT: f64 = 1.5;

/// A walker cannot aim up or down, and always throws at this slope.
const WALKING_SLOPE: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shot {
    pub id: EntityId,
    pub launch: Sample,
}

impl Shot {
    /// The longest that a shot flies, in ticks.
    pub const LIFE: i32 = 4 * Tick::RATE as i32;

    /// Returns the shot that a character fires with the input of this number.
    pub fn fired(character: u32, number: u32, body: &Body, tick: Tick, random: &mut Random) -> Self {
        let slope = if body.mode() == Mode::Flying { 0.0 } else { WALKING_SLOPE };
        let aim = DVec3::new(1.0, 0.0, slope) + random.in_cube() * SCATTER;
        let velocity = body.velocity() + body.orientation() * aim.normalize() * MUZZLE_SPEED;
        let muzzle = body.position() + body.position().normalize_or_zero() * MUZZLE_HEIGHT;
        Self { id: EntityId::shot(character, number), launch: Sample::point(tick, muzzle, velocity) }
    }

    pub fn has_landed(&self, terrain: Terrain, now: Tick) -> bool {
        let age = now.since(self.launch.tick);
        age >= Self::LIFE || terrain.footing(Self::position(&self.launch, age.into())).clearance < 0.0
    }

    /// Returns where a shot is, so many ticks after its launch.
    pub fn position(launch: &Sample, ticks: f64) -> DVec3 {
        let time = ticks * STEP;
        let down = -launch.position().normalize_or_zero();
        launch.position() + launch.velocity() * time + down * (GRAVITY / 2.0 * time * time)
    }
}
