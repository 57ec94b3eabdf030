//! A session whose token comes from a new address.
//!
//! Whoever has seen a token can send it, from any address and in anybody's name. So the node gets such packets marked,
//! and nothing but a challenge goes to the new address until the node has confirmed it.

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;
use net64_abi::drops::Loss;
use net64_abi::packet::Datagram;
use net64_abi::record::{EventRecord, IpOptions};

use super::command_reader::Request;
use super::frame_pool::Claimed;
use super::kernel::{Kernel, send_counted};
use super::tables::{Tables, lend_packet};
use crate::counters::DropReason;
use crate::sessions::{Session, State};
use crate::time::Nanos;
use crate::wire::Packet;

/// Sessions share this many candidates, by their index. One whose candidate is overwritten has it again with its next packet.
const CANDIDATES: usize = 4096;

pub(super) struct Roaming {
    /// It is empty unless some pool places sessions by token.
    candidates: Box<[Candidate]>,
}

/// The address, other than its own, from which a session's token last came.
#[derive(Clone, Copy, Zeroable)]
struct Candidate {
    session: u64,
    /// The last packet from that address.
    packet: Packet,
    /// What has come from that address, as a [`Tally`].
    received: u64,
    /// What has been sent to it, as a [`Tally`].
    sent: u64,
}

impl Candidate {
    fn is_for(&self, session: Address, peer_ip: [u8; 16], peer_port: u16) -> bool {
        let flow = self.packet.key.flow();
        self.session == session.to_bits() && flow.peer_ip.0 == peer_ip && flow.peer_port == peer_port
    }
}

impl Roaming {
    pub(super) fn new(uses_tokens: bool) -> Self {
        Self { candidates: bytemuck::zeroed_slice_box(if uses_tokens { CANDIDATES } else { 0 }) }
    }

    /// Lends a node a packet that came from a new address with the token of `session`, which lives on this loop.
    pub(super) fn deliver(
        &mut self,
        tables: &mut Tables<'_>,
        packet: &Packet,
        session: Session<'_>,
        now: Nanos,
    ) -> Result<Claimed, DropReason> {
        if session.state() != State::Accepted {
            return Err(DropReason::CannotRoam);
        }
        let size = tables.frame_pool.size_at(packet.payload.offset);
        let room = tables.nodes.inbox(session.node())?.room_for_pending(size, now)?;

        let address = tables.flows.address(session);
        let flow = packet.key.flow();
        let len = packet.payload.len as u16;
        let candidate = &mut self.candidates[session.index() as usize % CANDIDATES];
        if !candidate.is_for(address, flow.peer_ip.0, flow.peer_port) {
            *candidate = Candidate { session: address.to_bits(), ..Zeroable::zeroed() };
        }
        candidate.packet = *packet;
        candidate.received = Tally(candidate.received).plus(len).0;

        let record = packet.key.event(address, EventRecord::ROAMED, len, now);
        let info = packet.info(packet.origin.scope());
        Ok(lend_packet(&mut tables.frame_pool, &mut tables.received, room, packet.payload, info, record))
    }

    /// Sends a node's challenge to the new address, within three times what has come from there.
    pub(super) fn challenge(&mut self, tables: &mut Tables<'_>, request: &Request, kernel: &mut dyn Kernel) {
        if let Some((_, candidate)) = self.candidate_for(tables, request)
            && let Some(sent) = Tally(candidate.sent).spend(request.command.len, Tally(candidate.received))
        {
            candidate.sent = sent.0;
            let Packet { key, origin, .. } = candidate.packet;
            let options = IpOptions::from_bits(request.command.options);
            let datagram = Datagram { scope: origin.scope(), options, ..Datagram::new(key.flow(), request.payload) };
            send_counted(kernel, request.node, datagram, tables);
        } else {
            tables.count_loss(request.node, Loss::Sent, DropReason::Allowance);
        }
    }

    /// Moves a session to its new address. If that cannot be done, the client's next packet asks the node again.
    pub(super) fn confirm(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) {
        if let Some((session, candidate)) = self.candidate_for(tables, request)
            && session.state() == State::Accepted
        {
            tables.flows.relocate(session, &candidate.packet, now);
        }
    }

    /// The session and the candidate that a command names, provided that the session is its sender's.
    fn candidate_for<'a>(&mut self, tables: &Tables<'a>, request: &Request) -> Option<(Session<'a>, &mut Candidate)> {
        let session = tables.flows.find_owned(request.session(), request.node)?;
        let candidate = self.candidates.get_mut(session.index() as usize % CANDIDATES)?;
        let is_named = candidate.is_for(request.session(), request.command.peer_ip, request.command.peer_port);
        is_named.then_some((session, candidate))
    }
}
