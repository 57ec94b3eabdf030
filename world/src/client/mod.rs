//! The game client. It knows nothing of Net64 or of sockets: give it datagrams and ticks, and send what it returns.
//!
//! A [`Connection`] is all that a bot needs. A [`Client`] adds what a person needs: it hides the round trip, by
//! predicting the player's own body and extrapolating the others.

mod connection;
mod pilot;
mod pose;
mod prediction;
mod reckoning;
mod replica;

pub use connection::{Connection, Snapshot};
use glam::DQuat;
pub use pilot::{Habits, Pilot};
pub use pose::Pose;
use prediction::Prediction;
use reckoning::DeadReckoning;
use replica::SlotUpdate;

use crate::sim::{Body, EntityId, Input, Shot, Terrain, Tick};
use crate::wire::delta::Update;
use crate::wire::{SLOTS, Ticket};

/// The share of its error that the client's clock makes up in a tick.
const SLEW_SHARE: f64 = 0.02;

/// The most that the client's clock gains or loses in a tick, in ticks.
const MAX_SLEW: f64 = 0.25;

pub struct Client {
    pub connection: Connection,
    /// What there is to draw, from the first snapshot on.
    presentation: Option<Presentation>,
}

/// The world as the client shows it.
struct Presentation {
    terrain: Terrain,
    own: Prediction,
    /// The other entities, by slot.
    others: Vec<Option<DeadReckoning>>,
    /// The tick of the first snapshot.
    origin: Tick,
    /// The client's estimate of the shard's present, in ticks since `origin`. It never jumps, and never runs back.
    time: f64,
    /// How far `time` is behind what the snapshots suggest.
    lag: f64,
}

impl Presentation {
    fn apply(&mut self, snapshot: Snapshot, round_trip: f64) {
        self.own.confirm(snapshot.applied, snapshot.body);

        let present = f64::from(snapshot.tick.since(self.origin)) + round_trip / 2.0;
        self.lag += 0.1 * (present - self.time - self.lag);

        for SlotUpdate { slot, id, update } in snapshot.updates {
            let other = &mut self.others[usize::from(slot)];
            match update {
                Update::Gone => *other = None,
                Update::Delta(sample) | Update::Whole(_, sample) => match other {
                    Some(known) if known.id() == id => known.correct(sample, self.time),
                    _ => *other = Some(DeadReckoning::new(id, sample, self.terrain, self.origin)),
                },
            }
        }
    }

    fn advance_time(&mut self) {
        let slew = (self.lag * SLEW_SHARE).clamp(-MAX_SLEW, MAX_SLEW);
        self.time = self.time + 1.0 + slew;
        self.lag -= slew;
    }

    fn others(&self) -> impl Iterator<Item = (EntityId, Pose)> {
        let remote = self.others.iter().flatten().filter_map(|other| Some((other.id(), other.pose(self.time)?)));
        let own_shots = self.own.shots().map(|(shot, age)| {
            (shot.id, Pose { position: Shot::position(&shot.launch, age), orientation: DQuat::IDENTITY })
        });
        remote.chain(own_shots)
    }
}

impl Client {
    pub fn new(ticket: Ticket) -> Self {
        Self { connection: Connection::new(ticket), presentation: None }
    }

    /// Deals with a datagram from the server.
    pub fn receive(&mut self, datagram: &[u8]) {
        let Some(snapshot) = self.connection.receive(datagram) else { return };
        let Some(welcome) = self.connection.welcome else { return };
        let round_trip = self.connection.round_trip;

        let terrain = Terrain { seed: welcome.seed };
        let presentation = self.presentation.get_or_insert_with(|| Presentation {
            terrain,
            own: Prediction::new(terrain, welcome.character, snapshot.body),
            others: vec![None; SLOTS],
            origin: snapshot.tick,
            time: round_trip / 2.0,
            lag: 0.0,
        });
        presentation.apply(snapshot, round_trip);
    }

    /// Plays one input, and returns a datagram to send if it is time for one. Call it sixty times a second.
    pub fn tick(&mut self, input: Input) -> Option<&[u8]> {
        if let Some(presentation) = &mut self.presentation {
            presentation.advance_time();
            if !self.connection.is_paused {
                presentation.own.step(input);
            }
        }
        self.connection.tick(input)
    }

    pub fn terrain(&self) -> Option<Terrain> {
        self.presentation.as_ref().map(|presentation| presentation.terrain)
    }

    /// Returns the player's body as it is predicted to be after all of its inputs so far.
    pub fn body(&self) -> Option<Body> {
        self.presentation.as_ref().map(|presentation| presentation.own.body())
    }

    /// Returns where to draw the player, which differs from its [`body`](Self::body) while a correction decays.
    pub fn pose(&self) -> Option<Pose> {
        self.presentation.as_ref().map(|presentation| presentation.own.pose())
    }

    /// How many predictions have turned out wrong.
    pub fn corrections(&self) -> u64 {
        self.presentation.as_ref().map_or(0, |presentation| presentation.own.corrections())
    }

    /// Returns every other entity that there is to draw, where it probably is on the shard at this moment.
    pub fn others(&self) -> impl Iterator<Item = (EntityId, Pose)> {
        self.presentation.iter().flat_map(Presentation::others)
    }
}
