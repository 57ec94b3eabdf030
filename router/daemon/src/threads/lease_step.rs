//! Keeps each flow in order while its packets change between a loop's queues and its sockets.
//!
//! Leases begin and end only in a step, which takes a few turns. After leases have begun the loop reads only its
//! sockets, which hold those flows' earlier packets. After leases have ended it reads only its queues.

use net64_engine::{Ingress, Nanos};
use net64_userspace::xdp;

use super::rx_queues::TURN_PACKETS;

/// How long a step that is due waits for the sockets to be empty. If they never are, the router is overloaded, and it is
/// better to move flows to XDP than to keep their order.
const MAX_WAIT: Nanos = 100_000_000;

/// The most turns of each phase, which is enough to empty a full queue.
pub(super) const MAX_TURNS: usize = xdp::RING_ENTRIES as usize / TURN_PACKETS;

/// Where a loop is in a step.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum LeaseStep {
    #[default]
    None,
    EmptyingSockets {
        turns_left: usize,
    },
    EmptyingQueues {
        turns_left: usize,
    },
}

impl LeaseStep {
    /// Starts a step if one is due, and returns whether it did. The loop must then ask afresh which sockets are readable.
    #[inline]
    pub(super) fn start_if_due(&mut self, ingress: &mut Ingress<'_>, are_sockets_empty: bool, now: Nanos) -> bool {
        let Some(overdue) = now.checked_sub(ingress.lease_step_due()) else { return false };
        if *self != Self::None || !(are_sockets_empty || overdue >= MAX_WAIT) {
            return false;
        }
        ingress.begin_leases();
        *self = Self::EmptyingSockets { turns_left: MAX_TURNS };
        true
    }

    #[inline]
    pub(super) fn may_read_queues(self) -> bool {
        !matches!(self, Self::EmptyingSockets { .. })
    }

    #[inline]
    pub(super) fn may_read_sockets(self) -> bool {
        !matches!(self, Self::EmptyingQueues { .. })
    }

    /// Moves on at the end of a turn. `is_emptied` says whether the turn found the end of what it was allowed to read.
    pub(super) fn advance(&mut self, ingress: &mut Ingress<'_>, is_emptied: bool, now: Nanos) {
        match self {
            Self::EmptyingSockets { turns_left } | Self::EmptyingQueues { turns_left }
                if !is_emptied && *turns_left > 0 =>
            {
                *turns_left -= 1;
            }
            Self::EmptyingSockets { .. } => {
                let was_any_steered = ingress.end_due_leases(now);
                *self = if was_any_steered { Self::EmptyingQueues { turns_left: MAX_TURNS } } else { Self::None };
            }
            Self::EmptyingQueues { .. } | Self::None => *self = Self::None,
        }
    }
}
