//! What becomes of a received packet, from top to bottom.
//!
//! Every packet takes this path, whichever backend it came by. Each step either passes the packet's buffer on and returns
//! the proof of that, or leaves the buffer alone and returns the reason to drop the packet.
//!
//! | a new rule that concerns | goes in |
//! |---|---|
//! | whether a flow gets a session | [`open_session`](PacketPath::open_session) |
//! | each later packet of a session | [`deliver_to_session`] |
//! | any packet's bytes, whatever its session | [`Stage`](super::staging::Stage), which comes before this path |

use std::hint::cold_path;
use std::net::IpAddr;

use net64_abi::drops::Loss;
use net64_abi::guard::{HANDSHAKES, OPENINGS};
use net64_abi::packet::Span;
use net64_abi::record::EventRecord;

use super::answers::{choose_hearers, late_asker, mark_outbound, may_answer_beacon};
use super::filter::Filter;
use super::flows::{FlowTable, LocalSession};
use super::forwarding::Forwarder;
use super::frame_pool::{BufferSize, Claimed};
use super::hand_offs::HandOffs;
use super::inheritance::tell_new_owner;
use super::leases::Leases;
use super::nodes::Room;
use super::opening::Opener;
use super::placement::{TokenCheck, check_token, choose_node};
use super::roaming::Roaming;
use super::tables::{Tables, lend_packet};
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::loop_links::Home;
use crate::sessions::{SessionTable, State};
use crate::time::Nanos;
use crate::tokens::TokenTable;
use crate::wire::Packet;

/// The parts of a loop that a packet can touch, borrowed for one batch.
pub(super) struct PacketPath<'p, 'a> {
    pub(super) tables: &'p mut Tables<'a>,
    pub(super) filter: &'p Filter<'a>,
    pub(super) leases: &'p mut Leases<'a>,
    pub(super) opener: &'p mut Opener,
    pub(super) roaming: &'p mut Roaming,
    pub(super) hand_offs: &'p mut HandOffs,
    pub(super) forwarder: &'p mut Forwarder,
    pub(super) loop_index: u8,
    pub(super) is_loopback_only: bool,
    pub(super) takes_shortcuts: bool,
    pub(super) context: Context<'a>,
}

/// What is the same for every packet of a batch.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) now: Nanos,
    /// How many loops the router has.
    pub(super) loops: u32,
    /// The tokens, if any pool places its sessions by them.
    pub(super) tokens: Option<&'a TokenTable>,
}

impl PacketPath<'_, '_> {
    /// Delivers each packet of a stage, or drops it.
    #[inline]
    pub(super) fn deliver_stage(&mut self, packets: &mut [Packet]) {
        self.tables.flows.guess_all(packets);
        let mut packets = &*packets;
        while let [first, ..] = packets {
            let run = if self.takes_shortcuts { take_shortcut(self, first, packets) } else { Run::default() };
            packets = &packets[run.delivered..];
            let Some(next) = packets.first() else { break };
            match run.refusal {
                Some(reason) => self.tables.discard_packet(next, reason),
                // Another copy of the shortcut may suit the next packet.
                None if run.delivered > 0 => continue,
                None => self.deliver(next),
            }
            packets = &packets[1..];
        }
    }

    /// Delivers any packet, or drops it.
    #[inline(never)]
    pub(super) fn deliver(&mut self, packet: &Packet) {
        if let Err(reason) = self.find_session_and_deliver(packet) {
            self.tables.discard_packet(packet, reason);
        }
    }

    /// The packets of accepted sessions skip this function, so it must hold no rule for them.
    fn find_session_and_deliver(&mut self, packet: &Packet) -> Result<Claimed, DropReason> {
        let Some(local) = self.tables.flows.find(packet.hash, &packet.key) else {
            return self.deliver_new_flow(packet, !packet.origin.is_steered());
        };
        if !local.session.word().is_shared() {
            return self.deliver_by_state(packet, local);
        }

        // The packet itself goes last, because lending it gives its bytes away.
        let mut hearers = choose_hearers(self.tables, packet);
        let last = hearers.pop(self.tables, packet).unwrap_or(local);
        while let Some(other) = hearers.pop(self.tables, packet) {
            self.deliver_copy(packet, other);
        }
        self.deliver_by_state(packet, last)
    }

    /// Gives a copy of a packet to another open session of its flow.
    #[cold]
    fn deliver_copy(&mut self, packet: &Packet, local: LocalSession<'_>) {
        let node = local.session.node();
        let Some(buffer) = self.tables.frame_pool.take(BufferSize::for_payload(packet.payload.len)) else {
            return self.tables.count_loss(node, Loss::Received, DropReason::NodeFull);
        };
        self.tables.frame_pool.copy(packet.payload, buffer.payload());
        let copy = Packet { payload: Span { offset: buffer.payload(), ..packet.payload }, ..*packet };
        if let Err(reason) = self.deliver_by_state(&copy, local) {
            self.tables.discard_for(node, Loss::Received, buffer, reason);
        }
    }

    /// Does what the state of a packet's session calls for, and delivers the packet.
    #[inline]
    fn deliver_by_state(&mut self, packet: &Packet, local: LocalSession<'_>) -> Result<Claimed, DropReason> {
        match local.session.state() {
            State::Accepted | State::Held | State::Moving => {}
            State::Pending => {
                self.filter.charge_budgets(packet, HANDSHAKES, self.context.now)?;
                self.tables.sessions.standing(local.session).note_pending_packet();
            }
            // The new owner must hear of the session first. If it has no room for that, the packet is dropped.
            State::Inherited => tell_new_owner(self.tables, local.session, self.context.now)?,
            State::Closed | State::TimedOut | State::Kicked => {
                self.tables.remove_ended(local, self.context.now)?;
                // If XDP steered the packet, it did so under the lease of the session that has just ended.
                return self.deliver_new_flow(packet, true);
            }
        }
        if packet.origin.earns_lease() && local.session.state() != State::Pending {
            // A flow that is over in a moment never gets a lease, and that is no fault.
            self.tables.counters.awaited_lease +=
                u64::from(self.tables.sessions.standing(local.session).is_established());
            self.leases.admit(local.session, self.context.now);
        }
        deliver_to_session(self.tables, self.hand_offs, self.context, packet, local)
    }

    /// Handles a packet whose flow has no session on this loop.
    ///
    /// Only a flow that the kernel has let in gets one. XDP tells flows apart by a hash, so it may steer one by mistake.
    #[inline(never)]
    fn deliver_new_flow(&mut self, packet: &Packet, is_let_in: bool) -> Result<Claimed, DropReason> {
        let asker = late_asker(self.tables, packet, self.context.now);
        if self.is_loopback_only
            && asker.is_none()
            && !IpAddr::from(packet.key.flow().local_ip).is_loopback()
            && !may_answer_beacon(self.tables, packet, self.context.now)
        {
            return Err(DropReason::NoNode);
        }

        // A token that already has a session means that its client may have changed address.
        let token = check_token(self.tables, self.context.tokens, packet);
        if let TokenCheck::Registered { entry, stripped } = &token
            && let Some(session) = self.tables.sessions.find(entry.holder)
        {
            if session.home() != self.loop_index {
                return Ok(self.forwarder.forward(self.tables, packet, session.home()));
            }
            self.filter.charge_budgets(stripped, OPENINGS, self.context.now)?;
            return self.roaming.deliver(self.tables, stripped, session, self.context.now);
        }

        match self.tables.flows.claim_home(packet.hash) {
            Home::Elsewhere(home) => Ok(self.forwarder.forward(self.tables, packet, home)),
            Home::Full => Err(DropReason::SessionsFull),
            Home::Here => {
                let outcome =
                    if is_let_in { self.open_session(packet, &token, asker) } else { Err(DropReason::BadSource) };
                if outcome.is_err() {
                    self.tables.flows.abandon_home(packet.hash);
                }
                outcome
            }
        }
    }

    /// Picks a node for a new flow, opens a pending session on it, and lends it the first packet. `asker` is the node
    /// that last sent first to this peer, if that is known.
    fn open_session(
        &mut self,
        packet: &Packet,
        token: &TokenCheck,
        asker: Option<NodeSlot>,
    ) -> Result<Claimed, DropReason> {
        self.filter.charge_budgets(packet, OPENINGS, self.context.now)?;
        if let Some(node) = asker
            && !matches!(token, TokenCheck::Registered { .. })
        {
            let (session, claimed) = self.opener.open(self.tables, packet, node, self.context.now)?;
            mark_outbound(self.tables, session);
            self.tables.outbound.forget_ended(packet.hash);
            return Ok(claimed);
        }
        match token {
            TokenCheck::NotNeeded => {
                let node = choose_node(self.tables, packet)?;
                let port = packet.key.flow().local_port;
                if self.tables.nodes.get(node).is_some_and(|node| node.wants_cookie_on(port)) {
                    return self.opener.open_by_cookie(self.tables, packet, node, self.context.now);
                }
                let (_, claimed) = self.opener.open(self.tables, packet, node, self.context.now)?;
                Ok(claimed)
            }
            TokenCheck::Registered { entry, stripped } if entry.is_valid(self.context.now) => {
                let node = self.tables.nodes.serving_at(entry.grant.node).ok_or(DropReason::NoNode)?.slot();
                let locked = self.context.tokens.and_then(|tokens| tokens.lock(*entry)).ok_or(DropReason::BadToken)?;
                let (session, claimed) = self.opener.open(self.tables, stripped, node, self.context.now)?;
                locked.bind(session);
                if let Some(session) = self.tables.sessions.find(session) {
                    self.tables.sessions.standing(session).note_proof();
                }
                Ok(claimed)
            }
            TokenCheck::Registered { .. } | TokenCheck::Unknown => Err(DropReason::BadToken),
        }
    }
}

/// Applies an open session's limits to one of its packets, and lends the packet to the session's node.
#[inline(always)]
fn deliver_to_session(
    tables: &mut Tables<'_>,
    hand_offs: &mut HandOffs,
    context: Context<'_>,
    packet: &Packet,
    local: LocalSession<'_>,
) -> Result<Claimed, DropReason> {
    let Tables { flows, nodes, frame_pool, sessions, received, .. } = tables;
    let now = context.now;
    let session = local.session;
    let address = flows.address(session);

    // A session that was opened by a token must carry it in every packet. The node does not see it.
    let mut payload = packet.payload;
    let port = packet.key.flow().local_port;
    if let Some(tokens) = context.tokens
        && nodes.get(session.node()).is_some_and(|node| node.token_on(port).is_some())
    {
        payload = tokens.strip(address, frame_pool.memory(), payload).ok_or(DropReason::BadToken)?;
    }

    if !flows.charge_rate(local, port, now) {
        cold_path();
        if flows.is_rate_hard(port) || !nodes.inbox(session.node())?.has_room_over_rate() {
            return Err(DropReason::SessionRate);
        }
    }

    let record = packet.key.event(address, EventRecord::PACKET, payload.len as u16, now);
    let info = packet.info(session.scope());
    let size = frame_pool.size_at(payload.offset);
    let room = match session.state() {
        State::Held => return hand_offs.hold(tables, payload, info, record),
        State::Pending => {
            let room = nodes.inbox(session.node())?.room_for_pending(size, now)?;
            sessions.credit_allowance(session.index(), record.len);
            room
        }
        // A session is looked up as inherited just before its new owner is told, and never as moving by its own loop.
        State::Accepted | State::Inherited | State::Moving => {
            let mut room = nodes.inbox(session.node())?.room_for_accepted(size)?;
            if room.is_short() {
                cold_path();
                ration(flows, sessions, &mut room, local, context)?;
            }
            room
        }
        State::Closed | State::TimedOut | State::Kicked => return Err(DropReason::SessionClosed),
    };
    Ok(lend_packet(frame_pool, received, room, payload, info, record))
}

/// Decides whether a packet of an accepted session may have some of its node's last room.
///
/// Established sessions share the node among themselves, so that no number of other sessions makes their shares smaller.
#[inline(never)]
fn ration(
    flows: &mut FlowTable<'_>,
    sessions: &SessionTable,
    room: &mut Room<'_>,
    local: LocalSession<'_>,
    context: Context<'_>,
) -> Result<(), DropReason> {
    let standing = sessions.standing(local.session);
    if !standing.is_established() {
        room.check_spare()?;
    }
    let sharers = if standing.is_counted() {
        room.established_sessions()
    } else {
        sessions.accepted_on(local.session.node()).div_ceil(context.loops)
    };
    if !room.is_rationed() {
        return Ok(());
    }
    let by_share = room.charge_share(flows.next_allowed_before(local), sharers, context.now);
    flows.apply_share(local, by_share)
}

/// How far the shortcut got.
#[derive(Default)]
struct Run {
    delivered: usize,
    /// Why the next packet is to be dropped, if that ended the run. Dropping it within the loop would slow every round.
    refusal: Option<DropReason>,
}

/// Runs the copy of [`deliver_accepted`] that suits the `first` of these packets.
#[inline]
fn take_shortcut(path: &mut PacketPath<'_, '_>, first: &Packet, packets: &[Packet]) -> Run {
    let deliver = match (first.key.is_v6(), path.context.tokens.is_some()) {
        (false, false) => deliver_accepted::<false, false>,
        (true, false) => deliver_accepted::<true, false>,
        (false, true) => deliver_accepted::<false, true>,
        (true, true) => deliver_accepted::<true, true>,
    };
    deliver(path.tables, path.hand_offs, path.context, packets)
}

/// The shortcut: delivers packets for as long as they belong to accepted sessions, as nearly all do.
///
/// It skips only the search for the session, and takes no packet that earns a lease. Each copy is compiled for frames of one
/// IP family, and for a router with tokens or without.
#[inline(never)]
fn deliver_accepted<const V6: bool, const TOKENS: bool>(
    tables: &mut Tables<'_>,
    hand_offs: &mut HandOffs,
    context: Context<'_>,
    packets: &[Packet],
) -> Run {
    let context = if TOKENS { context } else { Context { tokens: None, ..context } };
    let mut rest = packets;
    let mut refusal = None;
    while let [packet, later @ ..] = rest
        && tables.frame_pool.size_at(packet.payload.offset) == BufferSize::Frame
        && !packet.origin.earns_lease()
        && let Some(packet) = packet.of_family(V6)
        && let Some(local) = tables.flows.find_accepted(&packet)
    {
        if let Err(reason) = deliver_to_session(tables, hand_offs, context, &packet, local) {
            refusal = Some(reason);
            break;
        }
        rest = later;
    }
    Run { delivered: packets.len() - rest.len(), refusal }
}
