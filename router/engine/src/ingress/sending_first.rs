//! A node's first datagram to an address, which opens an accepted session.
//!
//! The datagram leaves through the kernel, which finds the next hop. Its buffer then carries the outcome to the node.
//! If the flow's home is another loop, the datagram is forwarded there first, like a received packet.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::drops::Loss;
use net64_abi::packet::{Datagram, Flow, Ip, Span};
use net64_abi::record::{EventRecord, IpOptions};

use super::answers::{mark_outbound, remember_beacon, share_flow};
use super::command_reader::{Attempt, Request};
use super::eviction::make_room;
use super::forwarding::{FORWARDED_BATCH, Forwarder};
use super::frame_pool::{Buffer, BufferSize};
use super::kernel::{Kernel, Source, send_counted};
use super::tables::Tables;
use crate::counters::DropReason;
use crate::flow_key::FlowKey;
use crate::layout::NodeSlot;
use crate::loop_links::Home;
use crate::sessions::{Session, State};
use crate::time::Nanos;
use crate::wire::{Origin, Packet};

/// An outbound packet has this bit in its `position`, and its sender's slot below it. No flow table is that large.
const OUTBOUND: u32 = 1 << 31;

/// Whether a forwarded packet is a node's first datagram, and not a client's packet.
pub(super) fn is_outbound(packet: &Packet) -> bool {
    packet.position & OUTBOUND != 0
}

fn sender_of(packet: &Packet) -> NodeSlot {
    packet.position as NodeSlot
}

/// What a first datagram's flow turns out to have.
enum Connection {
    /// The session is new to the node, or newly accepted. `detail` is that of its [`EventRecord::CONNECTED`].
    New { session: Address, detail: u16 },
    /// The node has an accepted session with this peer already.
    Existing(Address),
    /// A node of another user has sent first to this peer. The datagram may leave, and the answers stay that node's.
    OneWay,
    /// The flow belongs on another loop.
    Elsewhere(u8),
    /// No session can be had. This is the reason that the node's [`EventRecord::UNREACHABLE`] gives.
    Refused(u16),
}

pub(super) struct FirstSends {
    /// The first datagrams that other loops have forwarded to this one. It never grows.
    forwarded: VecDeque<Packet>,
}

impl FirstSends {
    pub(super) fn new() -> Self {
        Self { forwarded: VecDeque::with_capacity(FORWARDED_BATCH) }
    }

    /// How many forwarded datagrams wait to be sent. There is room for [`FORWARDED_BATCH`].
    pub(super) fn forwarded_count(&self) -> usize {
        self.forwarded.len()
    }

    /// Keeps a forwarded datagram until commands are next run, which is when the loop can reach the kernel.
    pub(super) fn push_forwarded(&mut self, packet: Packet) {
        self.forwarded.push_back(packet);
    }

    /// Runs a `SEND_FIRST` command.
    pub(super) fn send(
        &mut self,
        tables: &mut Tables<'_>,
        forwarder: &mut Forwarder,
        request: &Request,
        kernel: &mut dyn Kernel,
        now: Nanos,
    ) -> Attempt {
        let Some(sender) = tables.nodes.get(request.node) else { return Attempt::NoRoom };
        let peer_ip = Ip(request.command.peer_ip);
        let wanted = Some(IpAddr::from(Ip(request.command.source()))).filter(|ip| !ip.is_unspecified());
        let local_port = Some(request.command.local_port).filter(|&port| port != 0).unwrap_or(sender.port());
        let source = match kernel.source_for(request.node, local_port, wanted, peer_of(request)) {
            _ if !sender.ports().contains(&local_port) => None,
            Source::Address(ip, scope) => Some((ip, scope)),
            Source::Awaited => return Attempt::NoRoom,
            Source::None => None,
        };
        let (local_ip, scope) = source.unwrap_or((peer_ip, 0));
        let flow = Flow { peer_ip, local_ip, peer_port: request.command.peer_port, local_port };
        let key = FlowKey::of(&flow);
        let hash = tables.flows.hasher().hash(&key);

        // A datagram of an accepted session brings no event, so it need not wait for room in the inbox.
        let size = BufferSize::for_payload(request.payload.len);
        let own_state = open_session_of(tables, request.node, hash, &key).map(Session::state);
        if own_state != Some(State::Accepted) && sender.inbox.check_room(size).is_err() {
            return Attempt::NoRoom;
        }
        if source.is_some() && kernel.is_beacon(request.node, local_port, peer_of(request)) {
            remember_beacon(tables, flow, sender.address(), now);
        }
        let Some(buffer) = tables.frame_pool.take(size) else { return Attempt::NoRoom };
        tables.frame_pool.copy(request.payload, buffer.payload());
        let packet = Packet {
            origin: Origin::socket(scope, IpOptions::from_bits(request.command.options), false),
            payload: Span { offset: buffer.payload(), len: request.payload.len },
            key,
            hash,
            position: OUTBOUND | u32::from(request.node),
        };

        // A node that sent to its own port would hear itself for ever.
        let is_to_itself = flow.peer_ip == flow.local_ip && flow.peer_port == flow.local_port;
        if source.is_none() || is_to_itself {
            report_unreachable(tables, &packet, buffer, EventRecord::NO_ROUTE, now);
        } else {
            connect_and_send(tables, forwarder, &packet, buffer, kernel, now);
        }
        Attempt::Done
    }

    /// Sends the datagrams that other loops have forwarded, and returns whether there were any.
    pub(super) fn send_forwarded(
        &mut self,
        tables: &mut Tables<'_>,
        forwarder: &mut Forwarder,
        kernel: &mut dyn Kernel,
        now: Nanos,
    ) -> bool {
        let has_any = !self.forwarded.is_empty();
        while let Some(packet) = self.forwarded.pop_front() {
            let (buffer, _) = tables.frame_pool.claim(packet.payload);
            // The sender may have left meanwhile, and its slot gone to a node of another port.
            let port = packet.key.flow().local_port;
            let room = match tables.nodes.get(sender_of(&packet)) {
                Some(sender) if sender.ports().contains(&port) => sender.inbox.check_room(buffer.size()),
                _ => Err(DropReason::NodeLeft),
            };
            match room {
                Ok(()) => connect_and_send(tables, forwarder, &packet, buffer, kernel, now),
                Err(DropReason::NodeLeft) => tables.discard(buffer, DropReason::NodeLeft),
                Err(reason) => tables.discard_for(sender_of(&packet), Loss::Sent, buffer, reason),
            }
        }
        has_any
    }
}

/// The address that a `SEND_FIRST` command names.
fn peer_of(request: &Request) -> SocketAddr {
    let Command { peer_ip, peer_port, scope, .. } = request.command;
    match Ip(peer_ip).into() {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, peer_port, 0, scope).into(),
        ip => SocketAddr::new(ip, peer_port),
    }
}

/// Finds or opens the session of a first datagram, sends the datagram, and tells its sender if there is news.
fn connect_and_send(
    tables: &mut Tables<'_>,
    forwarder: &mut Forwarder,
    packet: &Packet,
    buffer: Buffer,
    kernel: &mut dyn Kernel,
    now: Nanos,
) {
    let options = packet.origin.options();
    let datagram =
        Datagram { scope: packet.origin.scope(), options, ..Datagram::new(packet.key.flow(), packet.payload) };
    let connection = connect(tables, packet, now);
    if let Connection::New { session, .. } | Connection::Existing(session) = connection {
        mark_outbound(tables, session);
        tables.outbound.ask(session, now);
    }
    match connection {
        Connection::New { session, detail } => {
            send_counted(kernel, sender_of(packet), datagram, tables);
            let event = packet.key.event(session, EventRecord::CONNECTED, 0, now);
            report(tables, packet, buffer, EventRecord { detail, ..event });
        }
        Connection::Existing(_) | Connection::OneWay => {
            send_counted(kernel, sender_of(packet), datagram, tables);
            tables.frame_pool.put(buffer);
        }
        Connection::Elsewhere(home) => {
            if let Err(buffer) = forwarder.pass(tables, packet, buffer, home) {
                report_unreachable(tables, packet, buffer, EventRecord::NO_ROOM, now);
            }
        }
        Connection::Refused(reason) => report_unreachable(tables, packet, buffer, reason, now),
    }
}

fn connect(tables: &mut Tables<'_>, packet: &Packet, now: Nanos) -> Connection {
    let node = sender_of(packet);
    // Each step changes a session or finds that its TX worker has, so the flow is looked up again.
    loop {
        let ended = tables.flows.find_all(packet.hash, &packet.key).find(|local| !local.session.state().is_open());
        if let Some(ended) = ended {
            if tables.remove_ended(ended, now).is_err() {
                return Connection::Refused(EventRecord::NO_ROOM);
            }
            continue;
        }
        let Some(own) = open_session_of(tables, node, packet.hash, &packet.key) else { break };
        let session = tables.flows.address(own);
        if own.state() != State::Pending {
            return Connection::Existing(session);
        }
        if tables.sessions.advance(own, State::Accepted) {
            return Connection::New { session, detail: EventRecord::WAS_PENDING };
        }
    }

    // Nodes that do not trust each other share no flow, or one could take the packets of the other's players.
    let is_foreign = |other| tables.nodes.is_untrusted_by(node, other) || tables.nodes.is_untrusted_by(other, node);
    if let Some(foreign) =
        tables.flows.find_all(packet.hash, &packet.key).find(|local| is_foreign(local.session.node()))
    {
        let is_outbound = tables.outbound.is_outbound(tables.flows.address(foreign.session));
        return if is_outbound { Connection::OneWay } else { Connection::Refused(EventRecord::TAKEN) };
    }

    match tables.flows.claim_home(packet.hash) {
        Home::Elsewhere(home) => Connection::Elsewhere(home),
        Home::Full => Connection::Refused(EventRecord::NO_ROOM),
        Home::Here => {
            let opened =
                make_room(tables, node, packet.hash, now).and_then(|()| tables.flows.open_accepted(packet, node, now));
            let Ok(session) = opened else {
                tables.flows.abandon_home(packet.hash);
                return Connection::Refused(EventRecord::NO_ROOM);
            };
            tables.counters.sessions_opened += 1;
            if session.word().is_guest() {
                share_flow(tables, session);
            }
            Connection::New { session: tables.flows.address(session), detail: 0 }
        }
    }
}

/// A node's own session on a flow, if it has one that is open.
fn open_session_of<'a>(tables: &Tables<'a>, node: NodeSlot, hash: u32, key: &FlowKey) -> Option<Session<'a>> {
    let mut sessions = tables.flows.find_all(hash, key).map(|local| local.session);
    sessions.find(|session| session.node() == node && session.state().is_open())
}

fn report_unreachable(tables: &mut Tables<'_>, packet: &Packet, buffer: Buffer, reason: u16, now: Nanos) {
    tables.count_loss(sender_of(packet), Loss::Sent, DropReason::Unreachable);
    let event = packet.key.event(Address::from_bits(0), EventRecord::UNREACHABLE, 0, now);
    report(tables, packet, buffer, EventRecord { detail: reason, ..event });
}

/// Lends a datagram's sender an event in the datagram's own buffer. The sender was seen to have room beforehand.
fn report(tables: &mut Tables<'_>, packet: &Packet, buffer: Buffer, event: EventRecord) {
    tables.frame_pool.write(buffer.packet_info(), packet.info(packet.origin.scope()));
    tables.frame_pool.write(buffer.record(), event);
    match tables.nodes.inbox(sender_of(packet)).and_then(|inbox| inbox.room(buffer.size())) {
        Ok(room) => _ = room.lend_event(buffer),
        Err(reason) => tables.discard(buffer, reason),
    }
}
