//! A player's body, and how it moves in one tick: on foot, or in flight with six degrees of freedom.
//!
//! Quantities are in metres, seconds and radians, unless their names say otherwise.

use glam::{DMat3, DQuat, DVec3};
use serde::{Deserialize, Serialize};

use super::terrain::{Footing, STEP_HEIGHT};
use super::{Input, Random, STEP, Terrain};
use crate::space::Vertical;

pub const GRAVITY: f64 = 9.81;
const WALKING_SPEED: f64 = 6.0;
const WALKING_ACCELERATION: f64 = 30.0;
const WALKING_TURN_RATE: f64 = 3.0;
const JUMPING_SPEED: f64 = 5.5;
const TOP_SPEED: f64 = 100.0;

/// A flyer's full acceleration forward, left and up.
const THRUST: DVec3 = DVec3::new(25.0, 12.0, 12.0);
const FLYING_TURN_RATE: f64 = 1.6;
/// The largest acceleration that random gusts give a flyer on each axis.
const GUST: f64 = 1.0;
/// The highest that a flyer can be above the ground.
const CEILING: f64 = 2000.0;
/// The share of its speed that a flyer loses in a second.
const DRAG: f64 = 0.5;
/// How quickly a flyer's spin follows its controls, as the share of the difference that is made up in a second.
const AGILITY: f64 = 5.0;

const INTERACTION_TICKS: u8 = 20;
const RELOAD_TICKS: u8 = 20;

/// The units of a body's position in a metre.
const POSITION_UNITS: f64 = 4096.0;
/// The units of a body's velocity in a metre a second.
const VELOCITY_UNITS: f64 = 4096.0;
/// The units of a body's spin in a radian a second.
const SPIN_UNITS: f64 = 4096.0;
/// The units of a body's quaternion in a length of one.
const ORIENTATION_UNITS: f64 = 32_767.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Idle,
    Moving,
    /// In the air without flying, whether rising or falling.
    Jumping,
    Interacting,
    Flying,
}

impl Mode {
    pub const ALL: [Self; 5] = [Self::Idle, Self::Moving, Self::Jumping, Self::Interacting, Self::Flying];
}

/// A player's physical state. Its own axes are forward, left and up. It is all integers, so sending it loses nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Body {
    pub(super) position: [i64; 3],
    pub(super) velocity: [i32; 3],
    pub(super) orientation: [i16; 4],
    /// The body's rate of turn about its own axes.
    pub(super) spin: [i16; 3],
    pub(super) stance: Stance,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Stance {
    mode: Mode,
    /// The ticks until the body has finished interacting.
    busy: u8,
    /// The ticks until the body can fire again.
    reloading: u8,
}

impl Body {
    pub fn new(position: DVec3, velocity: DVec3, orientation: DQuat, mode: Mode) -> Self {
        Self {
            position: position.to_array().map(|metres| round(metres * POSITION_UNITS)),
            velocity: units_of(velocity),
            orientation: orientation.to_array().map(|part| short(part * ORIENTATION_UNITS)),
            spin: [0; 3],
            stance: Stance { mode, ..Stance::default() },
        }
    }

    /// Returns a body that stands on the ground below a point, and faces as near to `heading` as is level.
    pub fn standing(terrain: Terrain, point: DVec3, heading: DVec3) -> Self {
        let position = terrain.ground(point);
        Self::new(position, DVec3::ZERO, upright(heading, Vertical::at(position).up), Mode::Idle)
    }

    pub fn position(&self) -> DVec3 {
        DVec3::from_array(self.position.map(|units| units as f64 / POSITION_UNITS))
    }

    pub fn velocity(&self) -> DVec3 {
        DVec3::from_array(self.velocity.map(|units| f64::from(units) / VELOCITY_UNITS))
    }

    pub fn orientation(&self) -> DQuat {
        DQuat::from_vec4(glam::DVec4::from_array(self.orientation.map(f64::from)).normalize_or(glam::DVec4::W))
    }

    pub fn mode(&self) -> Mode {
        self.stance.mode
    }

    /// Adds `push` to the body's velocity, and takes a walker off its feet.
    pub fn knock_back(&mut self, push: DVec3) {
        self.velocity = units_of(self.velocity() + push);
        if self.mode() != Mode::Flying {
            self.stance.mode = Mode::Jumping;
        }
    }

    /// Moves the body on by one tick, and returns whether it fires.
    pub fn step(&mut self, input: Input, terrain: Terrain, random: &mut Random) -> bool {
        let Stance { busy, reloading, .. } = self.stance;
        let fires = input.has(Input::FIRE) && reloading == 0;
        *self = if input.has(Input::FLY) { self.fly(input, terrain, random) } else { self.walk(input, terrain) };

        self.stance.reloading = if fires { RELOAD_TICKS } else { reloading.saturating_sub(1) };
        self.stance.busy = match self.mode() {
            Mode::Interacting => busy.checked_sub(1).unwrap_or(INTERACTION_TICKS),
            _ => 0,
        };
        fires
    }

    /// Returns the body after a tick of flight. A flyer's engine cancels gravity.
    fn fly(&self, input: Input, terrain: Terrain, random: &mut Random) -> Self {
        let spin = DVec3::from_array(self.spin.map(|units| f64::from(units) / SPIN_UNITS));
        let spin = spin + (Input::stick(input.turn) * FLYING_TURN_RATE - spin) * (AGILITY * STEP);
        let orientation = (self.orientation() * DQuat::from_vec4((spin * (STEP / 2.0)).extend(1.0))).normalize();
        let force =
            orientation * (Input::stick(input.thrust) * THRUST) + random.in_cube() * GUST - self.velocity() * DRAG;
        let mut velocity = self.velocity() + force * STEP;

        let wanted = self.position() + (self.velocity() + velocity) * (STEP / 2.0);
        let Footing { position, up, clearance } = terrain.footing(wanted);
        let position = position - up * (clearance.min(0.0) + (clearance - CEILING).max(0.0));
        velocity = slide(velocity, position - wanted);

        Self {
            spin: spin.to_array().map(|rate| short(rate * SPIN_UNITS)),
            ..Self::new(position, velocity, orientation, Mode::Flying)
        }
    }

    fn walk(&self, input: Input, terrain: Terrain) -> Self {
        let is_still = input.thrust == [0; 3] && input.turn == [0; 3] && !input.has(Input::JUMP | Input::INTERACT);
        if is_still && self.mode() == Mode::Idle {
            return *self;
        }

        let from = self.position();
        let stands = !matches!(self.mode(), Mode::Jumping | Mode::Flying);
        let interacts = stands && (self.stance.busy > 0 || input.has(Input::INTERACT));
        let jumps = stands && !interacts && input.has(Input::JUMP);
        let up = Vertical::at(from).up;
        let turn = Input::stick(input.turn).z * WALKING_TURN_RATE * STEP;
        let heading = self.orientation() * DVec3::new(1.0, turn, 0.0);
        let orientation = upright(heading, up);

        let mut velocity = self.velocity() - up * (GRAVITY * STEP);
        if stands {
            let stick = if interacts { DVec3::ZERO } else { Input::stick(input.thrust).with_z(0.0) };
            let target = orientation * stick.clamp_length_max(1.0) * WALKING_SPEED;
            velocity = velocity.reject_from_normalized(up).move_towards(target, WALKING_ACCELERATION * STEP);
            velocity += up * if jumps { JUMPING_SPEED } else { 0.0 };
        }

        let wanted = from + velocity * STEP;
        let Footing { position, clearance, .. } = terrain.footing(wanted);
        velocity = slide(velocity, position - wanted);
        let max_drop = if stands && !jumps { STEP_HEIGHT } else { 0.0 };
        if clearance > max_drop {
            return Self::new(position, velocity, orientation, Mode::Jumping);
        }

        let level = velocity.reject_from_normalized(up);
        let is_stopped = level.length() < 0.02;
        // The climb is part of the velocity, so that other clients can extrapolate it.
        let climb = if stands { -clearance / STEP } else { 0.0 };
        let velocity = if is_stopped { DVec3::ZERO } else { level + up * climb };
        let mode = match (interacts, is_stopped) {
            (true, _) => Mode::Interacting,
            (false, true) => Mode::Idle,
            (false, false) => Mode::Moving,
        };
        Self::new(position - up * clearance, velocity, orientation, mode)
    }
}

/// Returns the velocity of a body that slides along an obstacle, which has moved it by `push`, if at all.
#[inline]
fn slide(velocity: DVec3, push: DVec3) -> DVec3 {
    match push.try_normalize() {
        Some(normal) => velocity - normal * velocity.dot(normal).min(0.0),
        None => velocity,
    }
}

/// Returns the orientation whose own up is `up`, and whose forward is as near to `heading` as that allows.
fn upright(heading: DVec3, up: DVec3) -> DQuat {
    let forward = heading.reject_from_normalized(up).try_normalize().unwrap_or_else(|| up.any_orthonormal_vector());
    DQuat::from_mat3(&DMat3::from_cols(forward, up.cross(forward), up))
}

/// Rounds to the nearest integer. `f64::round` would be a library call on x86-64's baseline.
#[inline]
pub(super) fn round(number: f64) -> i64 {
    (number + 0.5_f64.copysign(number)) as i64
}

fn units_of(velocity: DVec3) -> [i32; 3] {
    velocity.clamp_length_max(TOP_SPEED).to_array().map(|speed| round(speed * VELOCITY_UNITS) as i32)
}

fn short(number: f64) -> i16 {
    round(number).clamp(i16::MIN.into(), i16::MAX.into()) as i16
}
