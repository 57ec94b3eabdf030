//! The life of a session as its node sees it: the phases, and the steps between them.
//!
//! ```text
//! Pending --+                BeginLeaving            Fence           Give
//!           +--> Accepted ----------------> Leaving ------> Fenced ------> Given
//! Offered --+       ^                          |               |             |
//!                   +------ Stayed <-----------+---------------+-------------+
//!                   Resume               Stay
//! ```
//!
//! A session can close in any phase.

use crate::SendError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Accepted,
    /// The client's address may be forged, so replies are limited by the [allowance](net64_abi::allowance).
    Pending,
    /// Another node has offered the session, and this one has not answered.
    Offered,
    /// This node has begun a hand-off, and still gets the session's packets.
    Leaving,
    /// The router holds the session's packets, and waits for this node to give its state.
    Fenced,
    /// This node has given the session's state, and waits for the outcome.
    Given,
    /// A hand-off has failed, and the batch that says so has not been released. The session counts as accepted. The
    /// same batch may hold an earlier `Fenced` event, so giving the state is no error.
    Stayed,
}

/// Something that may move a session to another phase.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// The node accepts a pending session, or takes an offered one.
    Accept,
    /// A pending session has been accepted in another way: by sending first, or under the last router.
    AcceptPending,
    BeginLeaving,
    Fence,
    Give,
    Stay,
    /// The batch that reported a failed hand-off has been released.
    Resume,
}

impl Phase {
    /// The phase that `step` leads to, or `None` if the step does not apply in this phase.
    pub(crate) fn after(self, step: Step) -> Option<Self> {
        match (self, step) {
            (Self::Pending | Self::Offered, Step::Accept) => Some(Self::Accepted),
            (Self::Pending, Step::AcceptPending) => Some(Self::Accepted),
            (Self::Accepted | Self::Stayed, Step::BeginLeaving) => Some(Self::Leaving),
            (Self::Leaving, Step::Fence) => Some(Self::Fenced),
            (Self::Fenced, Step::Give) => Some(Self::Given),
            (Self::Leaving | Self::Fenced | Self::Given, Step::Stay) => Some(Self::Stayed),
            (Self::Stayed, Step::Resume) => Some(Self::Accepted),
            _ => None,
        }
    }

    /// Whether this node is handing the session off.
    pub(crate) fn is_leaving(self) -> bool {
        matches!(self, Self::Leaving | Self::Fenced | Self::Given)
    }

    /// Fails if the node may not send to a session in this phase.
    #[inline]
    pub(crate) fn check_can_send(self) -> Result<(), SendError> {
        match self {
            Self::Offered | Self::Given => Err(SendError::InHandOff),
            _ => Ok(()),
        }
    }

    /// Fails if the node may not begin to hand off a session in this phase.
    pub(crate) fn check_can_leave(self) -> Result<(), SendError> {
        match self {
            Self::Accepted | Self::Stayed => Ok(()),
            Self::Pending => Err(SendError::NotAccepted),
            _ => Err(SendError::InHandOff),
        }
    }

    /// Whether anybody waits for the state of a session in this phase. Fails if the node should not be giving it.
    pub(crate) fn wants_state(self) -> Result<bool, SendError> {
        match self {
            Self::Fenced => Ok(true),
            Self::Stayed => Ok(false),
            _ => Err(SendError::NotFenced),
        }
    }
}
