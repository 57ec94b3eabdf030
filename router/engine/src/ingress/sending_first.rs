//! A node's first datagram to an address, which opens an accepted session.
//!
//! It leaves through the kernel, which finds the next hop. Its frame then carries the news to the node.

use std::net::SocketAddr;

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Ip, SOCKET_HEADROOM, Span};
use net64_abi::record::EventRecord;

use super::commands::Wait;
use super::crossings::Home;
use super::{Ingress, Kernel, record_of};
use crate::key::Key;
use crate::sessions::{Opening, State};
use crate::wire::{Packet, Way};
use crate::{DropReason, Nanos, NodeSlot};

/// In a forwarded packet's position, with the slot of the node that sends it.
const OUTWARD: u32 = 1 << 31;

impl Packet {
    pub(super) fn is_outward(&self) -> bool {
        self.position & OUTWARD != 0
    }
}

enum Progress {
    /// The session is new to the node, or newly accepted, as the detail of its event says.
    Connected(Address, u16),
    Known,
    Forwarded,
}

impl Ingress<'_> {
    pub(super) fn send_first(
        &mut self,
        node: NodeSlot,
        command: &Command,
        bytes: Span,
        kernel: &mut dyn Kernel,
        now: Nanos,
    ) -> Result<(), Wait> {
        let large = SOCKET_HEADROOM + bytes.len > FRAME_BYTES;
        let local_port = self.inbox(node).filter(|inbox| inbox.has_room_for(1, large)).ok_or(Wait)?.port;
        let payload = Span { offset: self.stock.take(large).ok_or(Wait)? + SOCKET_HEADROOM, len: bytes.len };
        self.memory.copy(bytes.offset, payload.offset, payload.len);

        let (peer_ip, peer_port) = (Ip(command.peer_ip), command.peer_port);
        let source = kernel.source_for(node, SocketAddr::new(peer_ip.into(), peer_port));
        let (local_ip, scope) = source.unwrap_or((peer_ip, 0));
        let key = Key::of(&Flow { peer_ip, local_ip, peer_port, local_port });
        let (hash, position) = (self.flows.hasher().hash(&key), OUTWARD | u32::from(node));
        let packet = Packet { way: Way::socket(scope), payload, key, hash, position };
        // A node that wrote to its own port would hear itself for ever.
        if source.is_none() || (peer_ip, peer_port) == (local_ip, local_port) {
            self.report(&packet, Err(EventRecord::NO_ROUTE), now);
        } else {
            self.send_outward(&packet, kernel, now);
        }
        Ok(())
    }

    /// Sends those that other loops have passed to this one, and returns whether there were any.
    pub(super) fn send_forwarded(&mut self, kernel: &mut dyn Kernel, now: Nanos) -> bool {
        let mut any = false;
        while let Some(packet) = self.outward.pop_front() {
            self.send_outward(&packet, kernel, now);
            any = true;
        }
        any
    }

    fn send_outward(&mut self, packet: &Packet, kernel: &mut dyn Kernel, now: Nanos) {
        let (node, flow, large) =
            (packet.position as NodeSlot, packet.key.flow(), self.stock.is_large(packet.payload.offset));
        let inbox = self.inbox(node).filter(|inbox| inbox.port == flow.local_port).ok_or(DropReason::NodeLeft);
        if let Err(reason) = inbox.and_then(|inbox| inbox.check_room(large)) {
            return self.discard(packet.payload.offset, reason);
        }
        let progress = self.connect(packet, node, now);
        if let Ok(Progress::Connected(..) | Progress::Known) = progress {
            self.send_by_kernel(node, Datagram { flow, scope: packet.way.scope(), payload: packet.payload }, kernel);
        }
        match progress {
            Ok(Progress::Connected(session, detail)) => self.report(packet, Ok((session, detail)), now),
            Ok(Progress::Known) => self.stock.put(packet.payload.offset),
            Ok(Progress::Forwarded) => {}
            Err(reason) => self.report(packet, Err(reason), now),
        }
    }

    pub(super) fn send_by_kernel(&mut self, node: NodeSlot, datagram: Datagram, kernel: &mut dyn Kernel) {
        match kernel.send(node, datagram) {
            true => self.counters.sent_socket += 1,
            false => self.counters.count_drops(DropReason::SendFailed, 1),
        }
    }

    /// The error is the detail of an [`EventRecord::UNREACHABLE`].
    fn connect(&mut self, packet: &Packet, node: NodeSlot, now: Nanos) -> Result<Progress, u16> {
        let (sessions, crossings) = (self.sessions, &self.engine.crossings);
        while let Some((position, index, entry)) = self.find(packet.hash, &packet.key) {
            let identity = entry.identity();
            match identity.state() {
                State::Closed | State::Lapsed | State::Kicked => {
                    self.finish(position, index, entry, now).map_err(|_| EventRecord::NO_ROOM)?
                }
                _ if identity.node() != node => return Err(EventRecord::TAKEN),
                State::Pending if sessions.advance(index, entry, identity, State::Accepted) => {
                    return Ok(Progress::Connected(sessions.address(index, identity), EventRecord::WAS_PENDING));
                }
                State::Pending => {}
                _ => return Ok(Progress::Known),
            }
        }
        let opened = match crossings.enter(packet.hash, self.index) {
            Home::Elsewhere(home) => {
                return self.forward(packet, home).map(|()| Progress::Forwarded).map_err(|_| EventRecord::NO_ROOM);
            }
            Home::Full => return Err(EventRecord::NO_ROOM),
            Home::Here if self.flows.is_full() => None,
            Home::Here => {
                let opening = Opening { key: packet.key, way: packet.way, node, home: self.index, now };
                sessions.open_accepted(&mut self.free_indices, opening).ok()
            }
        };
        let session = opened.ok_or(EventRecord::NO_ROOM).inspect_err(|_| crossings.leave(packet.hash))?;
        self.flows.insert(packet.hash, session.index(), now);
        self.counters.sessions_opened += 1;
        Ok(Progress::Connected(session, 0))
    }

    /// The node has room.
    fn report(&mut self, packet: &Packet, outcome: Result<(Address, u16), u16>, now: Nanos) {
        let event = match outcome {
            Ok((session, detail)) => {
                EventRecord { detail, ..packet.key.event(session, EventRecord::CONNECTED, 0, now) }
            }
            Err(detail) => {
                self.counters.count_drops(DropReason::Unreachable, 1);
                EventRecord { detail, ..packet.key.event(Address::from_bits(0), EventRecord::UNREACHABLE, 0, now) }
            }
        };
        self.memory.write(record_of(packet), event);
        let large = self.stock.is_large(packet.payload.offset);
        self.inbox(packet.position as NodeSlot)
            .into_iter()
            .for_each(|inbox| inbox.lend_other(record_of(packet), large));
    }
}
