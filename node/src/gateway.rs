//! The calls that only `net64-cluster` needs. [`net64_abi::gateway`] has the protocol.
//!
//! **Internal.** Anything here may change in any release.

use net64_abi::command::Command;
use net64_abi::gateway::STATUS;
use net64_abi::record::EventRecord;
use rustix::time::ClockId;

use crate::outbox::command;
use crate::sessions::Phase;
use crate::{NodeId, NodeInfo, Outbox, SendError, Session};

/// An outbox whose messages are notices.
#[derive(Debug)]
pub struct Gateway(pub Outbox);

/// Every node of this host, with the gateway and its like.
pub fn roster(out: &mut Outbox) -> Vec<NodeInfo> {
    out.follow_inbox();
    out.rings.attachment.roster().all()
}

/// For any other node. Returns whether it has a gateway to ask.
pub fn ask_for_status(out: &mut Outbox) -> bool {
    let has_gateway = out.rings.attachment.remote.lock().gateway.is_some();
    out.request(command(STATUS, Session::from_bits(0)), &[]);
    has_gateway
}

impl Gateway {
    pub fn new(mut out: Outbox) -> Self {
        out.mail.detail = EventRecord::WRAPPED;
        Self(out)
    }

    /// The time, as the router would put it in a record.
    pub fn clock(&self) -> u64 {
        crate::clock::read(ClockId::Monotonic).wrapping_sub(self.0.rings.attachment.clock_shift)
    }

    pub fn send_notice(&mut self, to: NodeId, parts: [&[u8]; 2]) -> Result<(), SendError> {
        self.0.follow_inbox();
        self.0.try_message(to.0, parts)
    }

    pub fn send_postcard(&mut self, to: NodeId, parts: [&[u8]; 2]) -> Result<(), SendError> {
        self.0.follow_inbox();
        self.0.send_postcard(to.0, parts)
    }

    /// How many notices it has read, unless it has left. The count may be behind until the router is [asked](Self::ask_for_receipts).
    pub fn read_by(&mut self, node: NodeId) -> Option<u64> {
        self.0.follow_inbox();
        self.0.read_by(node.0)
    }

    pub fn ask_for_receipts(&self, reader: NodeId) {
        self.0.ask_for_receipts(reader.0);
    }

    /// Fences a session for a hand-off between two other hosts' nodes. The router only holds its packets, until it is
    /// [resumed](Self::resume) or its time is up.
    pub fn hold(&mut self, session: Session, taker: NodeId) -> Result<(), SendError> {
        self.0.fence(Command {
            node: self.0.id().to_bits(),
            number: taker.to_bits(),
            ..command(Command::FENCE, session)
        })
    }

    /// Calls a hand-off off. `Stayed` follows.
    pub fn resume(&mut self, session: Session) {
        self.0.follow_inbox();
        if let Some(open) = self.0.rings.attachment.sessions.get(session.0) {
            self.0.after_replies(open, command(Command::RESUME, session), [&[], &[]]);
        }
    }

    /// As [`Outbox::hand_off`], in the name of `giver`.
    pub fn hand_off(&mut self, session: Session, giver: NodeId, state: &[u8]) -> Result<(), SendError> {
        self.0.offer(Command { node: giver.to_bits(), ..command(Command::OFFER, session) }, state)
    }

    /// As [`Outbox::refuse`], with the detail of the giver's `STAYED`.
    pub fn refuse(&mut self, session: Session, detail: u16) {
        self.0.follow_inbox();
        if let Some(open) = self.0.rings.attachment.sessions.get(session.0).filter(|open| open.is(Phase::Offered)) {
            self.0.answer_offer(open, Command { detail, ..command(Command::REFUSE, session) });
            self.0.rings.attachment.sessions.close(session.0);
        }
    }
}
