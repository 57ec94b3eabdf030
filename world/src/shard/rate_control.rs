//! Estimating how much a client's link can take, and deciding when its next snapshot goes.
//!
//! A queue on the way shows as a round trip that grows, and the rate is then cut to below what got through. Loss counts
//! only when it is heavy, because on a radio link light loss says nothing about the rate.

use serde::{Deserialize, Serialize};

use crate::sim::Tick;
use crate::wire::{MAX_DATAGRAM, TICKS_PER_PACKET};

/// The rate of a new session, in bytes a tick. That is 7.2 KB a second.
const INITIAL_RATE: f32 = 120.0;

/// The lowest rate, in bytes a tick. That is 0.6 KB a second.
const MIN_RATE: f32 = 10.0;

/// How much the rate grows in each round trip while it is the limit, in bytes a tick.
const GROWTH_PER_ROUND_TRIP: f32 = 8.0;

/// A snapshot waits until it may have this many bytes, or a slow link would carry little but headers.
const MIN_SNAPSHOT_BYTES: f32 = 220.0;

/// A round trip that is this many ticks over the shortest means that there is a queue. Less can be an acknowledgement
/// that waited for the client's next packet: up to three ticks, and three more after a loss.
const MAX_QUEUE_TICKS: f32 = 9.0;

/// Loss is heavy when the client has missed this many of the last 32 snapshots.
const HEAVY_LOSS: u32 = 14;

/// The weight of each chance to send in the running mean of what gets through.
const MEAN_WEIGHT: f32 = 0.05;

/// The ticks between snapshots for a client that has stopped acknowledging them.
const PROBE_TICKS: i32 = Tick::RATE as i32 / 2;

#[derive(Serialize, Deserialize)]
pub struct RateControl {
    /// The bytes that may be sent in each tick.
    rate: f32,
    /// The bytes that may be sent now.
    credit: f32,
    /// A running mean of the bytes that get through in each tick.
    delivered: f32,
    /// The shortest round trip, in ticks. It creeps up, so that a longer route is not taken for a queue for ever.
    shortest_trip: f32,
    last_cut: Tick,
    next_snapshot: Tick,
}

impl RateControl {
    pub fn new(now: Tick, first_snapshot: Tick) -> Self {
        Self {
            rate: INITIAL_RATE,
            credit: MIN_SNAPSHOT_BYTES,
            delivered: INITIAL_RATE,
            shortest_trip: f32::MAX,
            last_cut: now,
            next_snapshot: first_snapshot,
        }
    }

    pub fn is_snapshot_due(&self, now: Tick) -> bool {
        now.since(self.next_snapshot) >= 0
    }

    /// Sets the time of the next snapshot. `is_unresponsive` says that a whole window of them is unacknowledged.
    pub fn schedule_next_snapshot(&mut self, now: Tick, is_unresponsive: bool) {
        let pause = if is_unresponsive { PROBE_TICKS } else { TICKS_PER_PACKET };
        // The player keeps its place among the ticks even if some were skipped, or all would end up in the same one.
        let lateness = now.since(self.next_snapshot) % TICKS_PER_PACKET;
        self.next_snapshot = now.plus(pause - lateness);
    }

    /// Returns how many bytes may be sent now, or `None` if that is too few. Call it once at each chance to send.
    pub fn allowance(&mut self) -> Option<usize> {
        self.delivered *= 1.0 - MEAN_WEIGHT;
        self.credit = (self.credit + self.rate * TICKS_PER_PACKET as f32).min(MAX_DATAGRAM as f32);
        (self.credit >= MIN_SNAPSHOT_BYTES).then_some(self.credit as usize)
    }

    pub fn spend(&mut self, bytes: usize) {
        self.credit -= bytes as f32;
    }

    /// Adjusts the rate to an acknowledgement: `bytes` more have arrived, the last of them were sent at `sent`, and the
    /// client has missed `missed` of the last 32 snapshots.
    pub fn acknowledge(&mut self, bytes: usize, sent: Tick, missed: u32, now: Tick) {
        let trip = now.since(sent) as f32;
        self.delivered += MEAN_WEIGHT * bytes as f32 / TICKS_PER_PACKET as f32;
        self.shortest_trip = trip.min(self.shortest_trip + 0.01);

        let queue_ticks = trip - self.shortest_trip;
        if queue_ticks > MAX_QUEUE_TICKS || missed >= HEAVY_LOSS {
            // What was sent before the last cut cannot show whether that cut was enough.
            if sent.since(self.last_cut) > 0 {
                let share = (1.0 - queue_ticks / Tick::RATE as f32).clamp(0.5, 0.85);
                self.rate = (self.rate.min(self.delivered) * share).max(MIN_RATE);
                self.last_cut = now;
            }
        } else if self.credit < MAX_DATAGRAM as f32 / 2.0 {
            self.rate += GROWTH_PER_ROUND_TRIP * TICKS_PER_PACKET as f32 / trip.max(12.0);
        }
    }
}
