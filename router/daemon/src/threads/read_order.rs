//! Decides whether a turn reads a loop's queues, its sockets or both, so that a flow stays in order as it changes ways.
//!
//! As a rule the queues come first: a flow that has just left XDP has its earlier packets there. Leases begin only in a
//! *step*, during which the sockets come first, because those flows have their earlier packets there.

use net64_engine::{Ingress, Nanos};
use net64_userspace::xdp;

use super::rx_queues::TURN_PACKETS;

/// How long a step that is due waits for the queues and the sockets to be empty. If they never are, the router is
/// overloaded, and it is better to move flows to XDP than to keep their order.
const MAX_WAIT: Nanos = 100_000_000;

/// The most turns for which the queues wait for the sockets, or the sockets for the queues. It empties a full queue.
pub(super) const MAX_TURNS: usize = xdp::RING_ENTRIES as usize / TURN_PACKETS;

#[derive(Default)]
pub(super) struct ReadOrder {
    /// How many turns the step that is under way has taken.
    step_turns: Option<usize>,
    /// For how many turns the sockets have waited for the queues.
    socket_waits: usize,
    /// Whether the last turn read the queues to their end.
    are_queues_empty: bool,
}

impl ReadOrder {
    /// Starts a step if one is due, and returns whether it did. The loop must then ask afresh which sockets are readable.
    #[inline]
    pub(super) fn start_step(&mut self, ingress: &mut Ingress<'_>, are_sockets_empty: bool, now: Nanos) -> bool {
        let Some(overdue) = now.checked_sub(ingress.lease_step_due()) else { return false };
        let is_idle = self.are_queues_empty && are_sockets_empty;
        if self.is_in_step() || !(is_idle || overdue >= MAX_WAIT) {
            return false;
        }
        ingress.begin_leases(now);
        self.step_turns = Some(0);
        self.are_queues_empty = false;
        true
    }

    #[inline]
    pub(super) fn is_in_step(&self) -> bool {
        self.step_turns.is_some()
    }

    /// Whether the last turn has read the queues to their end.
    #[inline]
    pub(super) fn has_read_all(&self) -> bool {
        self.are_queues_empty
    }

    /// Notes that a turn of a step has read the sockets, and ends the step if they are empty.
    pub(super) fn continue_step(&mut self, ingress: &mut Ingress<'_>, are_sockets_empty: bool, now: Nanos) {
        self.step_turns = self.step_turns.map(|turns| turns + 1);
        if are_sockets_empty || self.step_turns == Some(MAX_TURNS) {
            self.step_turns = None;
            ingress.end_due_leases(now);
        }
    }

    /// Notes the largest batch that a turn took from any queue, and returns whether that turn may read the sockets.
    #[inline]
    pub(super) fn may_sockets_follow(&mut self, largest_batch: usize) -> bool {
        self.are_queues_empty = largest_batch < TURN_PACKETS;
        let may_follow = self.are_queues_empty || self.socket_waits == MAX_TURNS;
        self.socket_waits = if may_follow { 0 } else { self.socket_waits + 1 };
        may_follow
    }
}
