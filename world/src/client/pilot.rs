//! What a bot does: it goes from one spot near its home to the next, on foot or in the air.

use std::f64::consts::TAU;

use glam::DVec3;

use super::connection::Connection;
use crate::sim::{Body, Input, ItemId, Kind, Mode, Terrain, Tick};
use crate::space::Vertical;
use crate::wire::{Command, REACH};

/// How many times a second a bot jumps, on average.
const JUMPS_PER_SECOND: f64 = 0.2;

/// How a bot behaves.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub flies: bool,
    /// How many metres the bot strays from where it first was.
    pub roam: f64,
    /// How many times a second the bot fires, on average.
    pub fires: f64,
    /// How many times a second the bot places an item, on average.
    pub places: f64,
}

pub struct Pilot {
    habits: Habits,
    random: fastrand::Rng,
    home: Option<DVec3>,
    goal: DVec3,
    /// For how many more ticks the bot tries to reach its goal.
    goal_ticks_left: u32,
    /// How hard the bot pushes on the way to its goal.
    thrust: DVec3,
    /// How far a flyer banks in its turns.
    bank: f64,
}

impl Pilot {
    pub fn new(habits: Habits, seed: u64) -> Self {
        Self {
            habits,
            random: fastrand::Rng::with_seed(seed),
            home: None,
            goal: DVec3::ZERO,
            goal_ticks_left: 0,
            thrust: DVec3::ZERO,
            bank: 0.0,
        }
    }

    /// Returns the bot's input for the next `ticks`. It may also give `connection` a command.
    pub fn steer(&mut self, body: &Body, connection: &mut Connection, ticks: u32) -> Input {
        let Some(welcome) = connection.welcome else { return Input::default() };
        let position = body.position();

        self.goal_ticks_left = self.goal_ticks_left.saturating_sub(ticks);
        let near_enough = if body.mode() == Mode::Flying { 30.0 } else { 2.0 };
        if self.goal_ticks_left == 0 || position.distance(self.goal) < near_enough {
            self.choose_goal(position, Terrain { seed: welcome.seed }, connection);
        }

        let mut buttons = if self.habits.flies { Input::FLY } else { 0 };
        if self.happens(self.habits.fires, ticks) {
            buttons |= Input::FIRE;
        }
        if self.happens(JUMPS_PER_SECOND, ticks) {
            buttons |= Input::JUMP;
        }
        let wants_to_place = self.happens(self.habits.places, ticks);
        if let Some(command) = self.choose_command(position, wants_to_place, connection)
            && connection.command(command)
        {
            buttons |= Input::INTERACT;
        }
        Input { thrust: Input::axes(self.thrust), turn: Input::axes(self.turn_towards_goal(body)), buttons }
    }

    /// Decides at random whether something that happens so many times a second does so within `ticks`.
    fn happens(&mut self, per_second: f64, ticks: u32) -> bool {
        self.random.f64() * f64::from(Tick::RATE) < per_second * f64::from(ticks)
    }

    /// Returns the roll, pitch and turn that point the body at the goal.
    fn turn_towards_goal(&self, body: &Body) -> DVec3 {
        let to_own_axes = body.orientation().inverse();
        let way = to_own_axes * (self.goal - body.position()).normalize_or_zero();
        let yaw = if way.x < 0.0 { way.y.signum() } else { 2.0 * way.y };
        if body.mode() != Mode::Flying {
            return DVec3::Z * 0.4 * yaw;
        }
        let up = to_own_axes * Vertical::at(body.position()).up;
        DVec3::new(-up.y - self.bank * yaw, -2.0 * way.z, yaw)
    }

    fn choose_goal(&mut self, position: DVec3, terrain: Terrain, connection: &Connection) {
        let Self { habits, random, .. } = self;
        let home = *self.home.get_or_insert(position);
        let up = Vertical::at(home).up;
        let (across, along) = up.normalize_or(DVec3::Z).any_orthonormal_pair();
        let (sin, cos) = (TAU * random.f64()).sin_cos();
        let spot = terrain.ground(home + (across * sin + along * cos) * habits.roam * random.f64().sqrt());

        let items =
            connection.entities().filter(|(id, _)| id.kind() == Kind::Item).map(|(_, sample)| sample.position());
        let item = items.filter(|item| item.distance(home) < habits.roam && item.distance(position) > REACH).last();
        let goes_for_item = item.is_some() && habits.places > 0.0 && random.bool();
        self.goal = match item {
            _ if habits.flies => spot + up * (15.0 + 40.0 * random.f64()),
            Some(item) if goes_for_item => item,
            _ => spot,
        };

        let sideways = if habits.flies { random.f64() - 0.5 } else { 0.0 };
        self.thrust = DVec3::new(0.4 + 0.6 * random.f64(), sideways, 0.0);
        self.bank = random.f64();
        self.goal_ticks_left = random.u32(4..20) * Tick::RATE;
    }

    /// Decides whether to place an item or to pick one up.
    fn choose_command(&mut self, position: DVec3, wants_to_place: bool, connection: &Connection) -> Option<Command> {
        if self.habits.places <= 0.0 || connection.unanswered > 0 {
            return None;
        }
        if wants_to_place && let Some(&item) = connection.inventory.first() {
            return Some(Command::Place(item));
        }
        // A bot passes up most chances to pick something up, or it would take back whatever it had just placed.
        if connection.inventory.is_full() || self.random.f64() > 0.1 * self.habits.places.max(0.5) {
            return None;
        }
        let (id, _) = connection
            .entities()
            .find(|(id, sample)| id.kind() == Kind::Item && sample.position().distance(position) < REACH - 1.0)?;
        Some(Command::PickUp(ItemId(id.number())))
    }
}
