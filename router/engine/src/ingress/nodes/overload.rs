//! Shares a node that cannot keep up fairly among its sessions.
//!
//! A full inbox or a stale packet costs every session in proportion to what it sends, so the loudest would starve the
//! rest. Once a node has been losing packets for a while, its lane therefore keeps only a short backlog open to all.
//! Past that, each session is let in at an equal share of the rate at which the node has been handling packets. The node
//! always has work, a session within its share loses nothing, and the backlog does not grow.

use std::num::NonZeroU32;

use crate::time::{Nanos, SECOND};

/// The shortest time over which a node's rate is measured. A window runs on until the node has just released something, or
/// it would end in the middle of a batch and make the node seem slower or faster than it is.
const WINDOW: Nanos = SECOND / 4;

/// This many windows with losses make an overload. A single one may be only a long tick.
const LOSSY_WINDOWS: u8 = 2;
/// The count goes on up to this, so that one window without losses does not end an overload.
const MAX_LOSSY_WINDOWS: u8 = 2 * LOSSY_WINDOWS;

/// How far ahead of its share a session may be.
const BURST: Nanos = SECOND / 10;

/// All sessions that are not accepted together get one in this many of an overloaded node's packets.
const PENDING_SHARE: u64 = 8;

/// The backlog that stays open to all is never shorter than this, however slow the node.
const MIN_OPEN_BACKLOG: u64 = 16;

/// A lane's running counts at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) time: Nanos,
    /// How many entries the node has released in all.
    pub(super) released: u64,
    /// How many of those it skipped as stale.
    pub(super) stale: u64,
    /// How many entries it holds.
    pub(super) held: u32,
}

#[derive(Default)]
pub(super) struct Overload {
    window_start: Progress,
    /// How many entries the node had released in all at the last review.
    released_at_review: u64,
    /// Whether the lane has turned a player's packet away in this window.
    has_refused: bool,
    /// A bit for this window and for each before it: whether the node finished a batch and found the next one waiting.
    busy_windows: u8,
    /// Goes up with each window that had losses, and down with each that had none.
    lossy_windows: u8,
    /// How long the node took for a packet, in the last window.
    packet_time: Nanos,
    /// During an overload, how many packets may be waiting before shares apply.
    open_backlog: Option<NonZeroU32>,
    pending_next_allowed_ns: Nanos,
}

impl Overload {
    /// Whether the node has been losing packets, though it was working all the while.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        (self.has_refused || self.lossy_windows > 0) && self.busy_windows != 0
    }

    /// Whether sessions are held to their shares while this many packets are waiting.
    #[inline(always)]
    pub(super) fn shares_apply(&self, backlog: u32) -> bool {
        self.open_backlog.is_some_and(|open_backlog| backlog >= open_backlog.get())
    }

    /// During an overload, how many packets may be waiting before shares apply.
    pub(super) fn open_backlog(&self) -> Option<u32> {
        self.open_backlog.map(NonZeroU32::get)
    }

    /// Whether a player's packet has been dropped for lack of room in this window.
    pub(super) fn has_refused(&self) -> bool {
        self.has_refused
    }

    /// Notes that a player's packet was dropped for lack of room.
    pub(super) fn note_refusal(&mut self) {
        self.has_refused = true;
    }

    /// Notes that the node has released some entries, and how many it still holds.
    #[inline]
    pub(super) fn note_release(&mut self, released: u64, still_held: u64) {
        if released > 0 && still_held >= (released / 2).max(4) {
            self.busy_windows |= 1;
        }
    }

    /// Ends the window if it is over, and decides whether the node is overloaded.
    ///
    /// If it is, the open backlog becomes what the node handles in `max_delay`, and at most `max_backlog`.
    pub(super) fn review(&mut self, now: Progress, max_delay: Nanos, max_backlog: u32) {
        let elapsed = now.time.saturating_sub(self.window_start.time);
        let released = now.released - self.window_start.released;
        let has_just_released = std::mem::replace(&mut self.released_at_review, now.released) != now.released;
        if elapsed < WINDOW || (!has_just_released && now.held > 0) {
            return;
        }
        let skipped = now.stale.saturating_sub(self.window_start.stale);
        self.packet_time = elapsed / released.saturating_sub(skipped).max(1);

        // A node that reads all that there is and then rests is handling what it is given, and not what it could.
        // Holding it to that rate would keep it there.
        let was_lately_busy = self.busy_windows & 0b111 != 0;
        let open_backlog = if was_lately_busy {
            (max_delay / self.packet_time.max(1)).max(MIN_OPEN_BACKLOG).min(max_backlog.into()) as u32
        } else {
            max_backlog
        };

        self.lossy_windows = if self.has_refused || skipped > 0 {
            (self.lossy_windows + 1).min(MAX_LOSSY_WINDOWS)
        } else {
            self.lossy_windows.saturating_sub(1)
        };
        self.open_backlog = if self.lossy_windows >= LOSSY_WINDOWS { NonZeroU32::new(open_backlog) } else { None };

        self.window_start = now;
        self.has_refused = false;
        self.busy_windows <<= 1;
    }

    /// Charges one of `sessions` accepted sessions for a packet. Returns its new `next_allowed_ns`, or `None` if it has
    /// had its share.
    ///
    /// Shares shrink as `backlog` grows past the open backlog, in case the node's rate was overestimated.
    #[inline(always)]
    pub(super) fn charge_accepted(
        &mut self,
        next_allowed_ns: Nanos,
        sessions: u32,
        backlog: u32,
        now: Nanos,
    ) -> Option<Nanos> {
        if next_allowed_ns > now + BURST {
            self.note_refusal();
            return None;
        }
        let scaled_round = self.packet_time.saturating_mul(u64::from(sessions.max(1)) * u64::from(backlog));
        let interval_ns = (scaled_round / u64::from(self.open_backlog?.get())).min(SECOND - BURST);
        Some(next_allowed_ns.max(now) + interval_ns)
    }

    /// Charges the one share of all sessions that are not accepted for a packet. Returns false if they have had it.
    pub(super) fn charge_pending(&mut self, now: Nanos) -> bool {
        if self.pending_next_allowed_ns > now + BURST {
            return false;
        }
        let interval_ns = self.packet_time.saturating_mul(PENDING_SHARE).min(SECOND);
        self.pending_next_allowed_ns = self.pending_next_allowed_ns.max(now) + interval_ns;
        true
    }
}
