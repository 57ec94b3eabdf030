//! A session whose token comes from a new address.
//!
//! Whoever has seen a token can send it, from any address and in anybody's name. So the node gets such packets marked, and
//! nothing but a challenge goes to the new address until the node has confirmed it.

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;
use net64_abi::command::Command;
use net64_abi::guard::OPENINGS;
use net64_abi::packet::{Datagram, Span};
use net64_abi::record::EventRecord;

use super::{Ingress, Kernel};
use crate::sessions::{Identity, State};
use crate::wire::Packet;
use crate::{DropReason, Nanos, NodeSlot};

/// Sessions share so many places, by their index. One that loses its place has it again with its next packet.
pub(super) const CANDIDATES: usize = 4096;

/// Where a session's token last came from, other than its address.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Candidate {
    session: u64,
    packet: Packet,
    /// What came from there, and what has been sent there, as tallies.
    received: u64,
    sent: u64,
}

impl Candidate {
    fn is(&self, session: u64, peer: ([u8; 16], u16)) -> bool {
        let flow = self.packet.key.flow();
        self.session == session && (flow.peer_ip.0, flow.peer_port) == peer
    }
}

impl Ingress<'_> {
    /// The packet has lost its token, and the session lives on this loop.
    pub(super) fn roam(
        &mut self,
        packet: &Packet,
        session: Address,
        who: Identity,
        now: Nanos,
    ) -> Result<(), DropReason> {
        self.charge_stranger(packet, OPENINGS, now)?;
        if who.state() != State::Accepted {
            return Err(DropReason::CannotRoam);
        }
        self.admit_stranger(who.node(), self.stock.is_large(packet.payload.offset), now)?;
        let (candidate, flow) = (&mut self.candidates[session.index() as usize % CANDIDATES], packet.key.flow());
        if !candidate.is(session.to_bits(), (flow.peer_ip.0, flow.peer_port)) {
            *candidate = Candidate { session: session.to_bits(), ..Zeroable::zeroed() };
        }
        (candidate.packet, candidate.received) = (*packet, Tally(candidate.received).plus(packet.payload.len as u16).0);
        self.lend(packet, session.index(), who, EventRecord::ROAMED, now)
    }

    fn candidate(&mut self, node: NodeSlot, command: &Command) -> Option<&mut Candidate> {
        let session = Address::from_bits(command.session);
        self.own_session(node, session)?;
        let candidate = self.candidates.get_mut(session.index() as usize % CANDIDATES)?;
        candidate.is(command.session, (command.peer_ip, command.peer_port)).then_some(candidate)
    }

    pub(super) fn challenge(&mut self, node: NodeSlot, command: &Command, payload: Span, kernel: &mut dyn Kernel) {
        let paid = self.candidate(node, command).and_then(|candidate| {
            candidate.sent = Tally(candidate.sent).spend(command.len, Tally(candidate.received))?.0;
            Some(candidate.packet)
        });
        let Some(Packet { key, way, .. }) = paid else { return self.counters.count_drops(DropReason::Allowance, 1) };
        self.send_by_kernel(node, Datagram { flow: key.flow(), scope: way.scope(), payload }, kernel);
    }

    /// If it cannot be done, the client's next packet asks the node again.
    pub(super) fn confirm_address(&mut self, node: NodeSlot, command: &Command, now: Nanos) -> Option<()> {
        let (session, Packet { key, way, hash, .. }) =
            (Address::from_bits(command.session), self.candidate(node, command)?.packet);
        let (entry, identity) = self.own_session(node, session).filter(|(_, it)| it.state() == State::Accepted)?;
        let position = self.position_of(session.index(), entry).filter(|_| self.find(hash, &key).is_none())?;
        self.sessions.relocate(session.index(), entry, identity, key, way).then_some(())?;
        let paid_until = self.flows.slot(position).paid_until.max(now);
        // The new flow's bucket may be another loop's, so it is not entered. Its token leads its packets here instead.
        self.unlist(position, identity);
        self.flows.insert(hash, session.index(), paid_until);
        Some(())
    }
}
