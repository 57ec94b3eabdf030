//! Dead reckoning: where another entity probably is now, from a sample that is half a round trip old.
//!
//! The entity's *course* runs on from its last sample: a flyer keeps some of its acceleration and its spin, a walker
//! follows the ground, and a jumper or a shot falls. When a new sample changes the course, a Hermite curve leads from
//! what is drawn to the new course, so neither the position nor the velocity jumps.

use glam::{DQuat, DVec3};

use super::pose::Pose;
use crate::sim::{EntityId, GRAVITY, Kind, Mode, STEP, Sample, Shot, Terrain, Tick};
use crate::space::Vertical;

/// How long the curve to a new course takes.
const BLEND_SECONDS: f64 = 0.35;

/// The time constant with which an acceleration or a spin is taken to fade.
const FADE_SECONDS: f64 = 1.0;

/// How long a course runs at full speed. With no new sample after that, the entity slows to a stop.
const MAX_COURSE_SECONDS: f64 = 1.5;

/// One entity's estimated motion. Each `time` here is in ticks since `origin`.
#[derive(Clone)]
pub struct DeadReckoning {
    id: EntityId,
    terrain: Terrain,
    origin: Tick,
    sample: Sample,
    acceleration: DVec3,
    spin: DVec3,
    /// When the course last changed. The three errors are how what was drawn then differed from the new course.
    corrected_at: f64,
    position_error: DVec3,
    velocity_error: DVec3,
    orientation_error: DQuat,
}

impl DeadReckoning {
    pub fn new(id: EntityId, sample: Sample, terrain: Terrain, origin: Tick) -> Self {
        Self {
            id,
            terrain,
            origin,
            sample,
            acceleration: DVec3::ZERO,
            spin: DVec3::ZERO,
            corrected_at: 0.0,
            position_error: DVec3::ZERO,
            velocity_error: DVec3::ZERO,
            orientation_error: DQuat::IDENTITY,
        }
    }

    pub fn id(&self) -> EntityId {
        self.id
    }

    /// Changes the course to follow a new sample, without moving what is drawn at `time`.
    pub fn correct(&mut self, sample: Sample, time: f64) {
        if self.id.kind() != Kind::Player {
            self.sample = sample;
            return;
        }
        let before = self.sample;
        let seconds = f64::from(sample.tick.since(before.tick)) * STEP;
        if seconds <= 0.0 {
            return;
        }
        let drawn = self.blended(time);
        let drawn_next = self.blended(time + 1.0);

        // Samples are rounded, so the closer two are in time, the less their difference is trusted.
        let trust = (seconds / 0.15).min(1.0);
        let turn = sample.orientation() * before.orientation().inverse();
        let shortest_turn = if turn.w < 0.0 { -turn } else { turn };
        self.acceleration = self.acceleration.lerp((sample.velocity() - before.velocity()) / seconds, trust);
        self.spin = self.spin.lerp(shortest_turn.to_scaled_axis() / seconds, trust);
        self.sample = sample;

        let course = self.course(time);
        let course_next = self.course(time + 1.0);
        self.corrected_at = time;
        self.position_error = drawn.position - course.position;
        self.velocity_error = (drawn_next.position - course_next.position - self.position_error) / STEP;
        self.orientation_error = (drawn.orientation * course.orientation.inverse()).normalize();
    }

    /// Returns where to draw the entity, or `None` for a shot that has landed.
    pub fn pose(&self, time: f64) -> Option<Pose> {
        let position = match self.id.kind() {
            Kind::Player => return Some(self.blended(time)),
            Kind::Item => self.sample.position(),
            Kind::Shot => {
                let shot = Shot { id: self.id, launch: self.sample };
                if shot.has_landed(self.terrain, self.origin.plus(time as i32)) {
                    return None;
                }
                Shot::position(&self.sample, self.age(time).max(0.0))
            }
        };
        Some(Pose { position, orientation: DQuat::IDENTITY })
    }

    /// The age of the sample, in ticks.
    fn age(&self, time: f64) -> f64 {
        time - f64::from(self.sample.tick.since(self.origin))
    }

    /// Returns the pose on the course, plus what is left of the last correction's errors.
    fn blended(&self, time: f64) -> Pose {
        let course = self.course(time);
        let progress = ((time - self.corrected_at) * STEP / BLEND_SECONDS).clamp(0.0, 1.0);
        let remaining = (1.0 - progress) * (1.0 - progress);
        // These are the Hermite basis functions for the curve's starting point and for its starting slope.
        let position_weight = (1.0 + 2.0 * progress) * remaining;
        let velocity_weight = progress * remaining * BLEND_SECONDS;
        Pose {
            position: course.position + self.position_error * position_weight + self.velocity_error * velocity_weight,
            orientation: DQuat::IDENTITY.slerp(self.orientation_error, remaining) * course.orientation,
        }
    }

    /// Returns the pose that the last sample leads to.
    fn course(&self, time: f64) -> Pose {
        let start = self.sample.position();
        let age = (self.age(time) * STEP).max(-MAX_COURSE_SECONDS);
        let seconds =
            if age <= MAX_COURSE_SECONDS { age } else { MAX_COURSE_SECONDS + 1.0 - (MAX_COURSE_SECONDS - age).exp() };
        // Something that fades has had as much effect by now as it would have had in this time at full strength.
        let effective_seconds = FADE_SECONDS * (1.0 - (-seconds / FADE_SECONDS).exp());

        let bend = match self.sample.mode {
            Mode::Flying => self.acceleration * FADE_SECONDS * (seconds - effective_seconds),
            Mode::Jumping => Vertical::at(start).up * (-GRAVITY / 2.0 * seconds * seconds),
            _ => DVec3::ZERO,
        };
        let position = start + self.sample.velocity() * seconds + bend;

        // Rocks are left out, because being pushed round the wrong side of one would be a jump.
        let clearance = |point| Vertical::at(point).height - self.terrain.height(point).max(0.0);
        let lift = match self.sample.mode {
            Mode::Flying | Mode::Jumping => (-clearance(position)).max(0.0),
            _ => clearance(start) - clearance(position),
        };
        let orientation = DQuat::from_scaled_axis(self.spin * effective_seconds) * self.sample.orientation();
        Pose { position: position + Vertical::at(position).up * lift, orientation }
    }
}
