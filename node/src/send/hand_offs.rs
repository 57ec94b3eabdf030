//! The giver's side of a hand-off: fencing one of this host's sessions, and then giving its state.

use std::collections::BTreeMap;

use net64_abi::address::Address;
use net64_abi::command::Command;

use super::{Payload, SendLanes};
use crate::phase::Step;
use crate::{SendError, commands};

/// Who is to get a session.
#[derive(Clone, Copy)]
pub(crate) enum Taker {
    /// A node that is attached to the same router.
    Direct(Address),
    /// A node that the router does not know. The offer goes to `stand_in`, with the taker's address before the state.
    ThroughStandIn { stand_in: Address, taker: Address },
}

/// The hand-offs that this node has begun.
#[derive(Default)]
pub(crate) struct HandOffs {
    /// The taker of each hand-off through a stand-in, until the state is given. The key is the session's index, so the
    /// entry of a hand-off that fails before then is replaced by the next one at that index.
    indirect_takers: BTreeMap<u32, Address>,
}

impl HandOffs {
    /// Has the router fence a session. `taker` is `None` if the node that was named cannot take it.
    pub(crate) fn begin(
        &mut self,
        lanes: &mut SendLanes,
        session: Address,
        taker: Option<Taker>,
    ) -> Result<(), SendError> {
        let attachment = lanes.attachment();
        let status = attachment.sessions().get(session).ok_or(SendError::Closed)?;
        status.phase().check_can_leave()?;
        let taker = taker.ok_or(SendError::NoSuchNode)?;
        let (Taker::Direct(recipient) | Taker::ThroughStandIn { stand_in: recipient, .. }) = taker;
        if recipient != attachment.address() && attachment.roster().is_stalled(recipient) {
            return Err(SendError::Stalled);
        }

        // The count and the phase change before the command is queued, because the inbox may get its answer at once.
        if !attachment.try_begin_hand_off(status.lane()) {
            return Err(SendError::Full);
        }
        attachment.sessions().advance(session, Step::BeginLeaving);

        let fence = match taker {
            Taker::Direct(taker) => {
                self.indirect_takers.remove(&session.index());
                commands::fence(session, taker)
            }
            Taker::ThroughStandIn { stand_in, taker } => {
                self.indirect_takers.insert(session.index(), taker);
                commands::fence_through_stand_in(session, stand_in, taker)
            }
        };
        // The session's accept may still be in the outbox, and the router must have that first.
        lanes.queue_command_after_replies(status.lane(), fence, Payload::EMPTY);
        Ok(())
    }

    /// Gives the state of the fenced session that the command `offer` names.
    pub(crate) fn give_state(&mut self, lanes: &mut SendLanes, offer: Command, state: &[u8]) -> Result<(), SendError> {
        lanes.check_length(state.len())?;
        let session = Address::from_bits(offer.session);
        let before = lanes.attachment().sessions().advance(session, Step::Give).ok_or(SendError::Closed)?;
        if !before.phase().wants_state()? {
            return Ok(());
        }

        let taker = self.indirect_takers.remove(&session.index()).map(Address::to_bits);
        let payload = match &taker {
            Some(taker) => Payload::joined(bytemuck::bytes_of(taker), state),
            None => Payload::new(state),
        };
        lanes.queue_command_after_replies(before.lane(), offer, payload);
        Ok(())
    }
}
