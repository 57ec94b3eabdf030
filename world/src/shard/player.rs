//! What a shard keeps for one player, apart from its body and its view.

use net64_node::Session;
use serde::{Deserialize, Serialize};

use super::changes::Tracked;
use super::inputs::InputQueue;
use super::rate_control::RateControl;
use super::stats::Stats;
use super::view::View;
use crate::messages::{Epoch, Profile};
use crate::sim::Tick;
use crate::wire::seal::{Key, PacketHeader, kind};
use crate::wire::{Channel, Controls, Echo, Inventory, Notice, TICKS_PER_PACKET};

/// The room for a decrypted packet of controls, which is more than the longest needs.
const MAX_CONTROLS_BYTES: usize = 320;

/// How far a player's hand-off to another shard has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// No hand-off is under way.
    #[default]
    Playing,
    /// A hand-off has begun, and the router has yet to fence the session.
    Leaving,
    /// The player's state has gone to the other shard. It is not simulated here until that shard has answered.
    Offered,
}

/// A player. The fields that are serialised travel with it in a hand-off, in this order.
#[derive(Serialize, Deserialize)]
pub struct Player {
    pub character: u32,
    pub epoch: Epoch,
    key: Key,
    /// The counter of the client's last packet.
    last_counter: u32,
    /// When the client's last packet came.
    last_received: Tick,
    pub inputs: InputQueue,
    pub notices: Channel<Notice>,
    pub inventory: Tracked<Inventory>,
    pub rate: RateControl,
    /// The ticks until another hand-off may be tried.
    pub hand_off_delay: u8,

    /// The set of the shards that the store must ask for the character. The player goes to no other.
    #[serde(skip)]
    pub shards: Tracked<u64>,
    /// Whether the body has changed since it was last sent to the store.
    #[serde(skip)]
    pub has_moved: bool,
    /// Whether the next tick must send the player nothing. An heir that accepted too late may have sealed a snapshot of that
    /// tick, and with the same nonce.
    #[serde(skip)]
    pub skips_tick: bool,
    /// Whether the client has sent this shard a packet since the player came here.
    #[serde(skip)]
    pub has_sent_here: bool,
    #[serde(skip, default = "no_session")]
    pub session: Session,
    /// The index of the player's entity in the scene.
    #[serde(skip)]
    pub entity: u32,
    #[serde(skip)]
    phase: Phase,
    /// Another shard that owns the item or the ground that the player wants to use.
    #[serde(skip)]
    pub requested_shard: Option<u8>,
    /// The number of a login that the store wants ended as soon as the player's hand-off has.
    #[serde(skip)]
    pub pending_eviction: Option<u32>,
}

fn no_session() -> Session {
    Session::from_bits(0)
}

impl Player {
    /// Makes a player who has just logged in. The client learns its inventory from the first notices.
    pub fn new(profile: &Profile, key: Key, items: Inventory, now: Tick) -> Self {
        let &Profile { character, epoch, shards, .. } = profile;
        let mut notices = Channel::default();
        for &item in &items {
            notices.send(Notice::Gained(item));
        }
        // The character's number spreads the players' snapshots over the ticks.
        let first_snapshot = now.plus(1 + (character % TICKS_PER_PACKET as u32) as i32);

        Self {
            character,
            epoch,
            key,
            last_counter: 0,
            last_received: now,
            inputs: InputQueue::new(now),
            notices,
            inventory: Tracked::saved(items),
            rate: RateControl::new(now, first_snapshot),
            hand_off_delay: 0,
            shards: Tracked::saved(shards),
            has_moved: false,
            skips_tick: false,
            has_sent_here: false,
            session: no_session(),
            entity: 0,
            phase: Phase::Playing,
            requested_shard: None,
            pending_eviction: None,
        }
    }

    /// The key that seals the session's packets.
    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Sets the phase, and returns the one before. Only `Players` calls this, because it counts who is leaving.
    pub fn replace_phase(&mut self, phase: Phase) -> Phase {
        std::mem::replace(&mut self.phase, phase)
    }

    /// Counts a tick towards the next try at a hand-off, and returns whether that may be now.
    pub fn is_hand_off_due(&mut self) -> bool {
        self.hand_off_delay = self.hand_off_delay.saturating_sub(1);
        self.hand_off_delay == 0
    }

    /// Whether this shard simulates the player, which it does unless the player is on offer to another.
    pub fn is_simulated(&self) -> bool {
        self.phase != Phase::Offered
    }

    /// Opens a packet from the client, queues its inputs and applies its acknowledgements. The commands in it are left
    /// to the caller. Returns `None` for a packet that is forged, malformed or out of date.
    #[inline]
    pub fn receive_controls(
        &mut self,
        datagram: &[u8],
        view: &mut View,
        now: Tick,
        stats: &mut Stats,
    ) -> Option<Controls> {
        let header = PacketHeader::of(datagram)?;
        // A packet that comes after a later one has nothing new, so the counter alone keeps replays out.
        if header.kind != kind::CONTROLS || header.counter <= self.last_counter {
            return None;
        }
        let mut scratch = [0; MAX_CONTROLS_BYTES];
        let text = self.key.open(datagram, &mut scratch)?;
        let controls: Controls = postcard::from_bytes(text).ok()?;

        self.last_counter = header.counter;
        self.last_received = now;
        self.has_sent_here = true;
        stats.lost_inputs += u64::from(self.inputs.receive(controls.newest, &controls.inputs));
        if let Some(ack) = controls.ack
            && let Some(delivery) = view.acknowledge(ack)
        {
            self.rate.acknowledge(delivery.bytes, delivery.last_sent, ack.missed.count_ones(), now);
        }
        if controls.needs_whole_samples {
            view.forget_baselines();
        }
        Some(controls)
    }

    /// Returns what a snapshot tells the client so that it can time the round trip.
    pub fn echo(&self, now: Tick) -> Echo {
        Echo { counter: self.last_counter as u8, held_ticks: now.since(self.last_received).clamp(0, 255) as u8 }
    }
}
