//! The node's decisions about sessions: to open one by sending first, to accept it, to move it, and to close it.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::lane::RestoredSession;
use net64_abi::record::SendRecord;

use super::{Payload, SendLanes};
use crate::phase::{Phase, Step};
use crate::sessions::SessionTable;
use crate::{SendError, commands};

/// How many closed sessions are remembered.
const RECENTLY_CLOSED: usize = 64;

/// Passes decisions to the router, so that those about one client reach it in order.
pub(crate) struct Decisions {
    /// The last sessions that were closed, latest first. With a single lane there is no need to remember any.
    recently_closed: VecDeque<ClosedSession>,
}

struct ClosedSession {
    peer: SocketAddr,
    lane: usize,
}

impl Decisions {
    pub(crate) fn new() -> Self {
        Self { recently_closed: VecDeque::with_capacity(RECENTLY_CLOSED) }
    }

    /// Sends a datagram to `peer`, which must be canonical, and has the router open an accepted session with it.
    pub(crate) fn send_first(
        &self,
        lanes: &mut SendLanes,
        source: Option<IpAddr>,
        port: u16,
        peer: SocketAddr,
        payload: &[u8],
    ) -> Result<(), SendError> {
        lanes.check_length(payload.len())?;

        // The command must not overtake the close of an earlier session with that address, so it takes the same lane.
        let is_peer = |closed: &&ClosedSession| closed.peer.ip() == peer.ip() && closed.peer.port() == peer.port();
        let lane = self.recently_closed.iter().find(is_peer).map_or(0, |closed| closed.lane);
        let command = lanes.after_replies(lane, commands::send_first(source, port, peer, lanes.options()));
        queue_unless_full(lanes, lane, command, payload)
    }

    /// Accepts a pending session, or takes an offered one. `kind` is [`SendRecord::ACCEPT`] or [`SendRecord::ADMIT`].
    pub(crate) fn accept(&self, lanes: &mut SendLanes, session: Address, kind: u16) -> Result<(), SendError> {
        let sessions = lanes.attachment().sessions();
        let before = sessions.advance(session, Step::Accept).ok_or(SendError::Closed)?;
        match before.phase() {
            Phase::Pending => lanes.queue_record(before.lane(), kind, session),
            Phase::Offered => {
                let take = commands::take_offer(session, sessions.offer(session));
                lanes.queue_command(before.lane(), take, Payload::EMPTY);
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends a datagram to the address that a session claims to have moved to.
    pub(crate) fn challenge_address(
        &self,
        lanes: &mut SendLanes,
        session: Address,
        peer: SocketAddr,
        payload: &[u8],
    ) -> Result<(), SendError> {
        let status = lanes.attachment().sessions().get(session).ok_or(SendError::Closed)?;
        lanes.check_length(payload.len())?;
        queue_unless_full(lanes, status.lane(), commands::challenge_address(session, peer, lanes.options()), payload)
    }

    /// Moves a session to the address that it claims to have moved to.
    pub(crate) fn confirm_address(
        &self,
        lanes: &mut SendLanes,
        session: Address,
        peer: SocketAddr,
    ) -> Result<(), SendError> {
        let status = lanes.attachment().sessions().get(session).ok_or(SendError::Closed)?;
        queue_unless_full(lanes, status.lane(), commands::confirm_address(session, peer), &[])?;
        lanes.attachment().sessions().confirm_peer(session, peer);
        Ok(())
    }

    /// Closes a session, or refuses it if it has only been offered.
    pub(crate) fn close(&mut self, lanes: &mut SendLanes, session: Address) {
        let sessions = lanes.attachment().sessions();
        let Some(status) = sessions.get(session) else { return };
        let lane = status.lane();
        if lanes.lane_count() > 1 {
            self.recently_closed.truncate(RECENTLY_CLOSED - 1);
            self.recently_closed.push_front(ClosedSession { peer: sessions.peer(session), lane });
        }

        match status.phase() {
            Phase::Offered => {
                let refusal = commands::refuse_offer(session, sessions.offer(session));
                lanes.queue_command(lane, refusal, Payload::EMPTY);
            }
            phase if phase.is_leaving() => {
                lanes.queue_command_after_replies(lane, commands::close(session), Payload::EMPTY);
            }
            _ => lanes.queue_record(lane, SendRecord::CLOSE, session),
        }
        lanes.attachment().sessions().close(session);
    }

    /// Closes a session only if it has been offered and not taken.
    pub(crate) fn refuse(&mut self, lanes: &mut SendLanes, session: Address) {
        if lanes.attachment().sessions().get(session).is_some_and(|status| status.is(Phase::Offered)) {
            self.close(lanes, session);
        }
    }

    /// Tells a new router of each accept and close that it has not heard of. `last` has the sessions as they stood
    /// under the router before.
    pub(crate) fn repeat_to_new_router(&mut self, lanes: &mut SendLanes, last: &SessionTable) {
        self.recently_closed.clear();
        let restored: Vec<_> = lanes.attachment().restored_sessions().collect();
        for RestoredSession { session, lane, accepted } in restored {
            let session = Address::from_bits(session);
            match last.get(session) {
                None => {
                    lanes.attachment().sessions().close(session);
                    lanes.queue_record(lane as usize, SendRecord::CLOSE, session);
                }
                Some(status) if accepted == 0 && !status.is(Phase::Pending) => {
                    lanes.attachment().sessions().advance(session, Step::AcceptPending);
                    lanes.queue_record(lane as usize, SendRecord::ACCEPT, session);
                }
                Some(_) => {}
            }
        }
    }
}

fn queue_unless_full(lanes: &mut SendLanes, lane: usize, command: Command, payload: &[u8]) -> Result<(), SendError> {
    lanes.queue_datagram_command(lane, command, Payload::new(payload))
}
