//! Predicting the player's own body, so that it answers its inputs at once.
//!
//! When a snapshot's body differs from what was predicted for the same input, the body is rewound to the snapshot's and
//! the later inputs are replayed. What is drawn does not move at that moment: the difference is kept, and decays.

use std::collections::VecDeque;

use glam::{DQuat, DVec3};

use super::pose::Pose;
use crate::sim::{Body, Input, Shot, Simulation, Terrain, Tick};

/// The share of a correction that is made in each tick. Half is gone in a third of a second.
const DECAY: f64 = 0.035;

/// An input that the shard has not confirmed yet.
struct PendingInput {
    input: Input,
    /// The body that is predicted to follow from the input.
    body: Body,
}

pub struct Prediction {
    terrain: Terrain,
    character: u32,
    /// The number of the last input that the shard has applied.
    applied: u32,
    /// The shard's body after that input.
    confirmed: Body,
    pending: VecDeque<PendingInput>,
    /// How far the drawn position is from the predicted one.
    position_error: DVec3,
    /// How far the drawn orientation is turned from the predicted one.
    orientation_error: DQuat,
    /// The player's own shots. Their ticks are the numbers of the inputs that fired them.
    shots: Vec<Shot>,
    corrections: u64,
}

impl Prediction {
    pub fn new(terrain: Terrain, character: u32, body: Body) -> Self {
        Self {
            terrain,
            character,
            applied: 0,
            confirmed: body,
            pending: VecDeque::new(),
            position_error: DVec3::ZERO,
            orientation_error: DQuat::IDENTITY,
            shots: Vec::new(),
            corrections: 0,
        }
    }

    /// Returns the body after the last input.
    pub fn body(&self) -> Body {
        self.pending.back().map_or(self.confirmed, |pending| pending.body)
    }

    /// Returns where to draw the body.
    pub fn pose(&self) -> Pose {
        let body = self.body();
        Pose {
            position: body.position() + self.position_error,
            orientation: self.orientation_error * body.orientation(),
        }
    }

    /// How many predictions have turned out wrong.
    pub fn corrections(&self) -> u64 {
        self.corrections
    }

    /// The number of the last input.
    fn newest(&self) -> u32 {
        self.applied.wrapping_add(self.pending.len() as u32)
    }

    /// Returns the player's own shots, each with its age in ticks.
    pub fn shots(&self) -> impl Iterator<Item = (&Shot, f64)> {
        self.shots.iter().map(|shot| (shot, Tick(self.newest()).since(shot.launch.tick).into()))
    }

    /// Predicts the outcome of the next input.
    pub fn step(&mut self, input: Input) {
        let mut body = self.body();
        let number = self.newest().wrapping_add(1);
        if let Some(shot) = Simulation::step(self.terrain, self.character, &mut body, number, input, Tick(number)) {
            self.shots.push(shot);
        }
        self.shots.retain(|shot| !shot.has_landed(self.terrain, Tick(number)));
        self.pending.push_back(PendingInput { input, body });

        self.position_error *= 1.0 - DECAY;
        self.orientation_error = self.orientation_error.slerp(DQuat::IDENTITY, DECAY);
    }

    /// Takes the shard's `body` after the input numbered `applied`, and corrects the prediction if it differed.
    pub fn confirm(&mut self, applied: u32, body: Body) {
        let drawn = self.pose();
        let newly_applied = applied.wrapping_sub(self.applied) as usize;
        if newly_applied > self.pending.len() {
            return;
        }
        let predicted = self.pending.drain(..newly_applied).next_back().map_or(self.confirmed, |last| last.body);
        self.applied = applied;
        self.confirmed = body;
        if predicted == body {
            return;
        }

        let mut replayed = body;
        let mut number = applied;
        for pending in &mut self.pending {
            number = number.wrapping_add(1);
            Simulation::step(self.terrain, self.character, &mut replayed, number, pending.input, Tick(number));
            pending.body = replayed;
        }

        self.position_error = drawn.position - replayed.position();
        self.orientation_error = (drawn.orientation * replayed.orientation().inverse()).normalize();
        self.corrections += 1;
    }
}
