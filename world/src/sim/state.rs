//! Everything that one shard simulates. It changes only by [`Simulation::apply`], so a list of changes repeats a run.

use std::hash::{Hash, Hasher};

use glam::DVec3;
use serde::{Deserialize, Serialize};

use super::body::Stance;
use super::{Body, EntityId, Input, Random, Shot, Terrain, Tick};

/// A limit on seat numbers that no shard reaches. It keeps a damaged journal from using up the memory.
const MAX_SEATS: u32 = 1 << 20;

/// One change to a simulation. A *seat* is a player's index in the simulation's arrays.
///
/// Journals store changes by position, so the order of the variants and fields is part of their format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Join {
        seat: u32,
        character: u32,
        body: Body,
    },
    Leave {
        seat: u32,
    },
    /// Has a body take one step in the next tick, with the input of this number.
    Move {
        seat: u32,
        number: u32,
        input: Input,
    },
    Knockback {
        seat: u32,
        push: [f32; 3],
    },
    EndShot(EntityId),
    Tick(Tick),
}

/// A [`Change::Move`] that waits for the next tick.
struct PendingMove {
    seat: u32,
    number: u32,
    input: Input,
}

/// All bodies, with an array for each field. The arrays are indexed by seat.
#[derive(Hash)]
struct Bodies {
    positions: Vec<[i64; 3]>,
    velocities: Vec<[i32; 3]>,
    orientations: Vec<[i16; 4]>,
    spins: Vec<[i16; 3]>,
    stances: Vec<Stance>,
}

impl Bodies {
    fn with_capacity(seats: usize) -> Self {
        Self {
            positions: Vec::with_capacity(seats),
            velocities: Vec::with_capacity(seats),
            orientations: Vec::with_capacity(seats),
            spins: Vec::with_capacity(seats),
            stances: Vec::with_capacity(seats),
        }
    }

    fn resize(&mut self, seats: usize) {
        self.positions.resize(seats, [0; 3]);
        self.velocities.resize(seats, [0; 3]);
        self.orientations.resize(seats, [0; 4]);
        self.spins.resize(seats, [0; 3]);
        self.stances.resize(seats, Stance::default());
    }

    fn copy_from(&mut self, other: &Self) {
        self.positions.copy_from_slice(&other.positions);
        self.velocities.copy_from_slice(&other.velocities);
        self.orientations.copy_from_slice(&other.orientations);
        self.spins.copy_from_slice(&other.spins);
        self.stances.copy_from_slice(&other.stances);
    }

    fn get(&self, seat: usize) -> Body {
        Body {
            position: self.positions[seat],
            velocity: self.velocities[seat],
            orientation: self.orientations[seat],
            spin: self.spins[seat],
            stance: self.stances[seat],
        }
    }

    fn set(&mut self, seat: usize, body: Body) {
        self.positions[seat] = body.position;
        self.velocities[seat] = body.velocity;
        self.orientations[seat] = body.orientation;
        self.spins[seat] = body.spin;
        self.stances[seat] = body.stance;
    }
}

pub struct Simulation {
    terrain: Terrain,
    /// The character in each seat, or zero if the seat is free.
    characters: Vec<u32>,
    /// The bodies as of the last tick.
    current: Bodies,
    /// The bodies as of the tick before. A tick swaps the two buffers, and builds the new state in the older.
    previous: Bodies,
    moves: Vec<PendingMove>,
    shots: Vec<Shot>,
    landed: Vec<EntityId>,
}

impl Simulation {
    /// Makes an empty simulation, which does not allocate again unless it gets more than `seats` players.
    pub fn new(terrain: Terrain, seats: usize) -> Self {
        Self {
            terrain,
            characters: Vec::with_capacity(seats),
            current: Bodies::with_capacity(seats),
            previous: Bodies::with_capacity(seats),
            moves: Vec::with_capacity(8 * seats),
            shots: Vec::with_capacity(12 * seats),
            landed: Vec::with_capacity(12 * seats),
        }
    }

    pub fn terrain(&self) -> Terrain {
        self.terrain
    }

    /// Makes a change. One for a seat that is free does nothing.
    #[inline]
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Join { seat: seat @ ..MAX_SEATS, character, body } => {
                let len = self.characters.len().max(seat as usize + 1);
                self.characters.resize(len, 0);
                self.current.resize(len);
                self.previous.resize(len);
                self.characters[seat as usize] = character;
                self.current.set(seat as usize, body);
            }
            Change::Leave { seat } if self.is_taken(seat) => self.characters[seat as usize] = 0,
            Change::Move { seat, number, input } if self.is_taken(seat) => {
                self.moves.push(PendingMove { seat, number, input });
            }
            Change::Knockback { seat, push } if self.is_taken(seat) => {
                let mut body = self.body(seat);
                body.knock_back(DVec3::from_array(push.map(f64::from)));
                self.current.set(seat as usize, body);
            }
            Change::EndShot(id) => self.shots.retain(|shot| shot.id != id),
            Change::Tick(tick) => self.tick(tick),
            _ => {}
        }
    }

    fn is_taken(&self, seat: u32) -> bool {
        self.characters.get(seat as usize).is_some_and(|&character| character != 0)
    }

    fn tick(&mut self, tick: Tick) {
        std::mem::swap(&mut self.current, &mut self.previous);
        self.current.copy_from(&self.previous);

        let terrain = self.terrain;
        self.landed.clear();
        self.landed.extend(self.shots.extract_if(.., |shot| shot.has_landed(terrain, tick)).map(|shot| shot.id));

        for PendingMove { seat, number, input } in self.moves.drain(..) {
            let seat = seat as usize;
            let mut body = self.current.get(seat);
            if let Some(shot) = Self::step(terrain, self.characters[seat], &mut body, number, input, tick) {
                self.shots.push(shot);
            }
            self.current.set(seat, body);
        }
    }

    /// Applies the input of this number to a character's body, and returns the shot that it fires, if any. This is all
    /// that a client needs to predict itself.
    pub fn step(
        terrain: Terrain,
        character: u32,
        body: &mut Body,
        number: u32,
        input: Input,
        tick: Tick,
    ) -> Option<Shot> {
        let mut random = Random::new(terrain.seed, &[u64::from(character) << 32 | u64::from(number)]);
        let fires = body.step(input, terrain, &mut random);
        fires.then(|| Shot::fired(character, number, body, tick, &mut random))
    }

    /// Returns the body in a seat, which must be taken.
    #[inline]
    pub fn body(&self, seat: u32) -> Body {
        self.current.get(seat as usize)
    }

    /// Whether the last tick changed the body in a seat.
    pub fn has_moved(&self, seat: u32) -> bool {
        self.body(seat) != self.previous.get(seat as usize)
    }

    pub fn shots(&self) -> &[Shot] {
        &self.shots
    }

    /// The shots that the last tick ended.
    pub fn landed(&self) -> &[EntityId] {
        &self.landed
    }

    /// Returns a hash of every body and shot, which is the same on every 64-bit little-endian machine.
    pub fn hash(&self) -> u64 {
        let mut hasher = StableHasher(self.terrain.seed);
        (&self.characters, &self.current, &self.shots).hash(&mut hasher);
        hasher.finish()
    }
}

/// A hasher for journals. The standard library's hashers may change with any release of Rust.
struct StableHasher(u64);

impl Hasher for StableHasher {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let word = chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
            self.0 = Random::new(self.0, &[word]).bits();
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
