//! The calls that only `net64-cluster` needs. [`net64_abi::gateway`] has the protocol.
//!
//! **Internal.** Anything here may change in any release.

use std::net::IpAddr;

use net64_abi::record::EventRecord;

use crate::phase::Phase;
use crate::send::{Payload, Taker};
use crate::{NodeId, NodeInfo, Outbox, SendError, Session, commands};

/// The gateway's own outbox, whose messages are notices.
#[derive(Debug)]
pub struct Gateway {
    /// The outbox, for all that a gateway does as any node would.
    pub out: Outbox,
}

/// Lists every node of this host, including those that [`Outbox::nodes`] hides.
pub fn roster(out: &mut Outbox) -> Vec<NodeInfo> {
    out.follow_inbox();
    out.attachment().roster().all()
}

/// Has an ordinary node ask its gateway for the cluster's status. Returns whether it has a gateway to ask.
pub fn ask_for_status(out: &mut Outbox) -> bool {
    out.requests().ask_for_status()
}

impl Gateway {
    /// Makes every message from `out` a notice.
    pub fn new(mut out: Outbox) -> Self {
        out.messages.set_detail(EventRecord::WRAPPED);
        Self { out }
    }

    /// The time now, as the router would put it in a record.
    pub fn clock(&self) -> u64 {
        self.out.attachment().router_time()
    }

    /// Queues a notice, given in two parts, for a node of this host.
    pub fn send_notice(&mut self, to: NodeId, [front, back]: [&[u8]; 2]) -> Result<(), SendError> {
        let out = &mut self.out;
        out.follow_inbox();
        out.messages.try_send(&mut out.lanes, to.0, Payload::joined(front, back))
    }

    /// Queues the notice of a client's packet, given in two parts, for a node of this host. It may be lost. The packet
    /// came to `local_ip` on its own host, and had this `tos`.
    pub fn send_packet(
        &mut self,
        to: NodeId,
        local_ip: IpAddr,
        tos: u8,
        [front, back]: [&[u8]; 2],
    ) -> Result<(), SendError> {
        let out = &mut self.out;
        out.follow_inbox();
        let message = commands::relayed_packet(to.0, local_ip, tos);
        out.messages.send_unreliable(&mut out.lanes, message, Payload::joined(front, back))
    }

    /// How many notices `node` has read, or `None` if it has left. The count may be behind until the router is
    /// [asked](Self::ask_for_receipts).
    pub fn read_by(&mut self, node: NodeId) -> Option<u64> {
        let out = &mut self.out;
        out.follow_inbox();
        out.messages.read_by(out.lanes.attachment(), node.0)
    }

    /// Wakes the router, so that it brings [`read_by`](Self::read_by) up to date for `node`.
    pub fn ask_for_receipts(&self, node: NodeId) {
        self.out.messages.ask_for_receipts(&self.out.lanes, node.0);
    }

    /// Fences a session for a hand-off between two nodes of other hosts. The router only holds the session's packets,
    /// until it is [resumed](Self::resume) or the hand-off times out.
    pub fn hold(&mut self, session: Session, taker: NodeId) -> Result<(), SendError> {
        let out = &mut self.out;
        out.check_attached()?;
        let taker = Taker::ThroughStandIn { stand_in: out.id().0, taker: taker.0 };
        out.hand_offs.begin(&mut out.lanes, session.0, Some(taker))
    }

    /// Calls off the hand-off of a session. `Event::Stayed` follows.
    pub fn resume(&mut self, session: Session) {
        let out = &mut self.out;
        out.follow_inbox();
        if let Some(status) = out.attachment().sessions().get(session.0) {
            out.lanes.queue_command_after_replies(status.lane(), commands::resume(session.0), Payload::EMPTY);
        }
    }

    /// Gives a fenced session's state as [`Outbox::hand_off`] does, but in the name of `giver`.
    pub fn hand_off(&mut self, session: Session, giver: NodeId, state: &[u8]) -> Result<(), SendError> {
        let out = &mut self.out;
        out.follow_inbox();
        out.hand_offs.give_state(&mut out.lanes, commands::offer_on_behalf_of(session.0, giver.0), state)
    }

    /// Refuses an offered session as [`Outbox::refuse`] does. The giver's `STAYED` record gets `reason` as its detail.
    pub fn refuse(&mut self, session: Session, reason: u16) {
        let out = &mut self.out;
        out.follow_inbox();
        let sessions = out.attachment().sessions();
        if let Some(status) = sessions.get(session.0)
            && status.is(Phase::Offered)
        {
            let refusal = commands::refuse_offer_with_reason(session.0, sessions.offer(session.0), reason);
            out.lanes.queue_command(status.lane(), refusal, Payload::EMPTY);
            out.attachment().sessions().close(session.0);
        }
    }
}
