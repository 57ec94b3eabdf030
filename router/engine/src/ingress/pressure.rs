//! Sharing out a node that cannot keep up.
//!
//! A full inbox or a stale packet costs every session in proportion to what it sends, so the loudest would starve the
//! rest. Once a node has been losing packets for a while, its lane therefore keeps only a short backlog open to all.
//! Past that, each session is let in at an equal share of the rate at which the node has been handling packets. The node
//! always has work, a session within its share loses nothing, and the backlog does not grow.

use crate::Nanos;
use crate::policy::SECOND;

/// The shortest time over which a node's rate is measured. It runs on until the node releases something.
const WINDOW: Nanos = SECOND / 4;

/// So many windows with losses make an overload. One may be only a long tick.
const STRIKES: u8 = 2;
/// So that one window without losses does not end it.
const MOST_STRIKES: u8 = 2 * STRIKES;

/// How far ahead of its share a session may be.
const BURST: Nanos = SECOND / 10;

/// Sessions that are not accepted get one in this many of an overloaded node's packets, among them all.
const STRANGERS_PART: u64 = 8;

#[derive(Default)]
pub(super) struct Pressure {
    /// When the window began, and the counts then.
    since: Nanos,
    released: u64,
    stale: u64,
    /// Whether the lane has turned a packet away since.
    pub(super) has_refused: bool,
    /// A bit for this window and for each before it: whether the node finished a batch and found the next waiting.
    busy_windows: u8,
    strikes: u8,
    /// How long the node took for a packet.
    packet_time: Nanos,
    /// During an overload, how many packets may be waiting before shares apply.
    pub(super) backlog: Option<u32>,
    strangers_paid_until: Nanos,
}

impl Pressure {
    /// Whether the node has been losing packets, and working all the while.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        (self.has_refused || self.strikes > 0) && self.busy_windows != 0
    }

    /// Notes that the node has released so many entries, and how many that left.
    #[inline]
    pub(super) fn note_release(&mut self, released: u64, left: u64) {
        self.busy_windows |= u8::from(released > 0 && left >= (released / 2).max(4));
    }

    /// Takes the lane's running counts. The backlog is what the node handles in `delay`, and at most `most`.
    pub(super) fn review(&mut self, now: Nanos, (released, stale, held): (u64, u64, u32), delay: Nanos, most: u32) {
        let time = now.saturating_sub(self.since);
        if time < WINDOW || (released == self.released && held > 0) {
            return;
        }
        let skipped = stale.saturating_sub(self.stale);
        self.packet_time = time / (released - self.released).saturating_sub(skipped).max(1);
        // A node that reads all that there is and then rests is handling what it is given, and not what it can. Holding
        // it to that rate would keep it there.
        let backlog = match self.busy_windows & 0b111 != 0 {
            true => (delay / self.packet_time.max(1)).max(16).min(most.into()) as u32,
            false => most,
        };
        self.busy_windows <<= 1;
        let has_lost = std::mem::take(&mut self.has_refused) || skipped > 0;
        self.strikes = if has_lost { (self.strikes + 1).min(MOST_STRIKES) } else { self.strikes.saturating_sub(1) };
        self.backlog = (self.strikes >= STRIKES).then_some(backlog);
        (self.since, self.released, self.stale) = (now, released, stale);
    }

    /// What a session's `paid_until` becomes with one more packet, unless it has had its share. `held` packets are waiting,
    /// which is at least the backlog. Shares shrink as that grows, in case the node's rate was overestimated.
    pub(super) fn pay_share(&self, paid_until: Nanos, sessions: u32, held: u32, now: Nanos) -> Option<Nanos> {
        let share = self.packet_time.saturating_mul(u64::from(sessions.max(1)) * u64::from(held));
        let price = (share / u64::from(self.backlog?.max(1))).min(SECOND - BURST);
        (paid_until <= now + BURST).then(|| paid_until.max(now) + price)
    }

    /// The same for a packet of any session that is not accepted.
    pub(super) fn admits_stranger(&mut self, now: Nanos) -> bool {
        let admits = self.strangers_paid_until <= now + BURST;
        if admits {
            let price = self.packet_time.saturating_mul(STRANGERS_PART).min(SECOND);
            self.strangers_paid_until = self.strangers_paid_until.max(now) + price;
        }
        admits
    }
}
