//! Passing a whole shard from one build, the *predecessor*, to the next, its *heir*, while its players play.
//!
//! | step | predecessor | heir |
//! |---|---|---|
//! | The heir attaches under the shard's name | Is told of it by the router | Leaves the store alone |
//! | Warming up | Sends the world's secret, and ghosts of all that it has | Opens, and gets its neighbours' ghosts too |
//! | Moving | Hands its players off, a few in each tick | Takes them, and keeps its changes for later |
//! | The end | Saves, and leaves | Greets the store, which gives it the next fence |
//!
//! The store thus deals with one of the two at a time. Items and evictions wait for the end, because only the predecessor
//! has the chunks, and neither has all players.

use net64_node::{NodeId, Outbox};

use super::persistence::Persistence;
use super::player::Phase;
use super::world::World;
use crate::sim::Tick;

/// For how many ticks an heir collects ghosts before it gets players. Its neighbours must have heard of it by then.
const WARM_UP_TICKS: u32 = 30;

/// The most hand-offs that begin in one tick. With more, some would wait for one of the heir's large buffers.
const MOVES_PER_TICK: usize = 12;

/// An heir goes on alone once its predecessor has been silent for this many ticks.
const SILENCE_TICKS: u32 = 2 * Tick::RATE;

/// An heir that has just been left alone has no store for a moment. That is no problem for this many ticks.
const SETTLING_TICKS: u32 = Tick::RATE;

#[derive(Default)]
pub struct Succession {
    predecessor: Option<Predecessor>,
    settling_ticks: u32,
    heir: Option<Heir>,
}

struct Predecessor {
    node: NodeId,
    silent_ticks: u32,
}

struct Heir {
    node: NodeId,
    /// Whether the router gives it the new sessions. It does not while the heir is unwell.
    is_serving: bool,
    /// For how many ticks it has been open, once it is.
    warm_ticks: Option<u32>,
    /// The logins that the store wants ended, by character and number, since the heir was first given a player.
    evictions: Option<Vec<(u32, u32)>>,
}

impl Succession {
    /// Makes this the heir of `node`.
    pub fn follow(&mut self, node: NodeId) {
        self.predecessor = Some(Predecessor { node, silent_ticks: 0 });
    }

    pub fn predecessor(&self) -> Option<NodeId> {
        self.predecessor.as_ref().map(|predecessor| predecessor.node)
    }

    pub fn heir(&self) -> Option<NodeId> {
        self.heir.as_ref().map(|heir| heir.node)
    }

    /// Whether the shard is not yet expected to have a store.
    pub fn is_settling(&self) -> bool {
        self.predecessor.is_some() || self.settling_ticks > 0
    }

    /// Whether the players are on their way to an heir.
    pub fn is_moving(&self) -> bool {
        let is_warm = |heir: &Heir| heir.is_serving && heir.warm_ticks >= Some(WARM_UP_TICKS);
        self.predecessor.is_none() && self.heir.as_ref().is_some_and(is_warm)
    }

    /// Whether the shard takes a player from this node now.
    pub fn takes_from(&self, giver: NodeId) -> bool {
        !self.is_moving() && self.predecessor().is_none_or(|predecessor| predecessor == giver)
    }

    /// Notes which node, if any, gets the shard's new sessions in place of this one.
    pub fn set_successor(&mut self, successor: Option<NodeId>) {
        match (&mut self.heir, successor) {
            (Some(heir), _) => heir.is_serving = successor == Some(heir.node),
            (None, Some(node)) => self.heir = Some(Heir { node, is_serving: true, warm_ticks: None, evictions: None }),
            (None, None) => {}
        }
    }

    /// Notes a message from another shard.
    pub fn note_heard(&mut self, from: NodeId) {
        if let Some(predecessor) = self.predecessor.as_mut().filter(|predecessor| predecessor.node == from) {
            predecessor.silent_ticks = 0;
        }
        if let Some(heir) = self.heir.as_mut().filter(|heir| heir.node == from) {
            heir.warm_ticks.get_or_insert(0);
        }
    }

    /// Forgets a node that has left. Returns the evictions that were waiting for it.
    pub fn forget(&mut self, node: NodeId) -> Vec<(u32, u32)> {
        if self.predecessor.take_if(|predecessor| predecessor.node == node).is_some() {
            self.settling_ticks = SETTLING_TICKS;
        }
        self.heir.take_if(|heir| heir.node == node).and_then(|heir| heir.evictions).unwrap_or_default()
    }

    /// Keeps an eviction for later if its character may be with the heir, and returns whether it did. The store asks the
    /// heir again when that greets it.
    pub fn puts_off_eviction(&mut self, character: u32, login: u32) -> bool {
        self.heir
            .as_mut()
            .and_then(|heir| heir.evictions.as_mut())
            .map(|waiting| waiting.push((character, login)))
            .is_some()
    }

    /// Counts a tick.
    pub fn advance(&mut self) {
        self.settling_ticks = self.settling_ticks.saturating_sub(1);
        self.predecessor.take_if(|predecessor| {
            predecessor.silent_ticks += 1;
            predecessor.silent_ticks > SILENCE_TICKS
        });
        if let Some(ticks) = self.heir.as_mut().and_then(|heir| heir.warm_ticks.as_mut()) {
            *ticks = ticks.saturating_add(1);
        }
    }

    /// Begins to hand some players to the heir, of those whose items are saved.
    pub fn move_players(&mut self, world: &mut World, persistence: &mut Persistence, out: &mut Outbox) {
        let Some(heir) = self.heir.as_mut().filter(|_| persistence.can_keep_changes()) else { return };
        heir.evictions.get_or_insert_default();
        let mut begun = 0;
        for seat in world.players.seats() {
            if let Some(player) = world.players.get_mut(seat)
                && begun < MOVES_PER_TICK
                && player.phase() == Phase::Playing
                && player.is_hand_off_due()
                && persistence.prepare_hand_off(seat, player, world.shard)
            {
                begun += usize::from(super::hand_offs::begin(seat, heir.node, world, out));
            }
        }
    }
}
