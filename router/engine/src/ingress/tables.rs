//! The three tables that every part of a loop works on, and the few operations that span them.

use net64_abi::drops::Loss;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
use net64_abi::record::{EventRecord, PacketInfo};

use super::answers::remember_asker;
use super::flows::{FlowTable, LocalSession};
use super::frame_pool::{Buffer, BufferSize, Claimed, FramePool};
use super::nodes::{NodeTable, Reservation, Room};
use crate::counters::{Counters, DropReason};
use crate::flow_key::FlowKey;
use crate::layout::NodeSlot;
use crate::outbound::Outbound;
use crate::port_counts::PortCounts;
use crate::sessions::{Session, SessionTable, State};
use crate::shared_state::SharedState;
use crate::time::Nanos;
use crate::wire::Packet;

/// The three tables, with the shared sessions and the loop's counters beside them. Each hides its own state.
///
/// The other parts of [`Ingress`](crate::Ingress) borrow this for the length of a call.
pub(super) struct Tables<'a> {
    /// The sessions that live on this loop.
    pub(super) flows: FlowTable<'a>,
    /// The nodes, and what each has been lent.
    pub(super) nodes: NodeTable<'a>,
    /// The empty buffers.
    pub(super) frame_pool: FramePool<'a>,
    /// The sessions of all loops.
    pub(super) sessions: &'a SessionTable,
    pub(super) outbound: &'a Outbound,
    pub(super) counters: Counters,
    /// What became of the packets that came for each port.
    pub(super) received: PortCounts,
    /// What became of the datagrams that this loop sent itself, from each port.
    pub(super) sent: PortCounts,
}

impl<'a> Tables<'a> {
    pub(super) fn new(shared: &'a SharedState, loop_index: u8, memory: Memory<'a>) -> Result<Self, shm_ring::Error> {
        Ok(Self {
            flows: FlowTable::new(shared, loop_index)?,
            nodes: NodeTable::new(shared, loop_index),
            frame_pool: FramePool::new(shared, loop_index, memory)?,
            sessions: &shared.sessions,
            outbound: &shared.outbound,
            counters: Counters::default(),
            received: PortCounts::new(),
            sent: PortCounts::new(),
        })
    }

    /// Counts a packet or a message as dropped, and frees its buffer. No node is told.
    #[cold]
    pub(super) fn discard(&mut self, buffer: Buffer, reason: DropReason) {
        self.counters.count_drops(reason, 1);
        self.frame_pool.put(buffer);
    }

    /// Counts a packet of a node's session, or something that the node sent, as dropped, and tells the node.
    #[cold]
    pub(super) fn count_loss(&mut self, node: NodeSlot, loss: Loss, reason: DropReason) {
        self.counters.count_drops(reason, 1);
        if let Some(node) = self.nodes.get(node) {
            node.inbox.losses().add(loss, reason, 1);
            let counts = if loss == Loss::Sent { &mut self.sent } else { &mut self.received };
            counts.count_drops(node.port(), 1);
        }
    }

    /// Counts a flow's packet as dropped. It tells the flow's node or, if this loop knows of none, all nodes of the port.
    pub(super) fn count_loss_of_flow(&mut self, key: &FlowKey, hash: u32, reason: DropReason) {
        self.counters.count_drops(reason, 1);
        self.received.count_drops(key.flow().local_port, 1);
        // A socket does not hear of what a firewall drops either.
        if reason == DropReason::Denied {
            return;
        }
        if let Some(local) = self.flows.find(hash, key) {
            if let Some(node) = self.nodes.get(local.session.node()) {
                node.inbox.losses().add(Loss::Received, reason, 1);
            }
            return;
        }
        for node in self.nodes.serving_port(key.flow().local_port) {
            node.inbox.losses().add(Loss::Port, reason, 1);
        }
    }

    /// Drops a received packet whose buffer nothing has claimed.
    #[cold]
    #[inline(never)]
    pub(super) fn discard_packet(&mut self, packet: &Packet, reason: DropReason) {
        self.count_loss_of_flow(&packet.key, packet.hash, reason);
        let (buffer, _) = self.frame_pool.claim(packet.payload);
        self.frame_pool.put(buffer);
    }

    /// Drops what a node was to receive or had sent, tells the node, and frees the buffer.
    #[cold]
    pub(super) fn discard_for(&mut self, node: NodeSlot, loss: Loss, buffer: Buffer, reason: DropReason) {
        self.count_loss(node, loss, reason);
        self.frame_pool.put(buffer);
    }

    /// Drops an Ethernet frame that could not be parsed.
    #[cold]
    pub(super) fn discard_frame(&mut self, frame: Span, reason: DropReason) {
        self.discard(self.frame_pool.buffer_at(frame.offset), reason);
    }

    /// Takes an empty buffer and counts it against a node's quota. Returns `None` if there is no room or no buffer.
    pub(super) fn reserve(&mut self, payer: NodeSlot, size: BufferSize) -> Option<Reservation> {
        let buffer = self.frame_pool.take(size)?;
        match self.nodes.reserve(payer, buffer) {
            Ok(reservation) => Some(reservation),
            Err(buffer) => {
                self.frame_pool.put(buffer);
                None
            }
        }
    }

    /// Frees a reserved buffer that is not needed after all.
    pub(super) fn cancel(&mut self, reservation: Reservation) {
        let buffer = self.nodes.release(reservation);
        self.frame_pool.put(buffer);
    }

    /// Lends a reserved buffer, whose event has been written, to its node. If the node has left, it frees the buffer.
    pub(super) fn lend_reserved(&mut self, reservation: Reservation) {
        if let Err(buffer) = self.nodes.lend_reserved(reservation) {
            self.frame_pool.put(buffer);
        }
    }

    /// Whether a session's node can be told now that the session has closed.
    pub(super) fn can_notify(&mut self, session: Session<'_>) -> bool {
        let has_room = self.nodes.inbox(session.node()).is_ok_and(|inbox| inbox.room_for_notice().is_some());
        has_room && self.frame_pool.has_free_frames(1)
    }

    /// Takes a session that has ended out of the flow table, and tells its node unless that closed it.
    ///
    /// If the node has no room for the notice, this fails and the session stays until a later try.
    #[cold]
    pub(super) fn remove_ended(&mut self, local: LocalSession<'_>, now: Nanos) -> Result<(), DropReason> {
        match local.session.reloaded().state() {
            State::Closed => {
                self.flows.forget(local);
                Ok(())
            }
            State::TimedOut => self.remove_with_notice(local, EventRecord::NOT_ACCEPTED, now),
            State::Kicked => self.remove_with_notice(local, EventRecord::KICKED, now),
            // Its TX worker accepted it just before it would have timed out.
            _ => Err(DropReason::NodeFull),
        }
    }

    /// Tells a session's node that it has closed, and takes it out of the flow table. Its index is freed when the node
    /// releases the notice.
    pub(super) fn remove_with_notice(
        &mut self,
        local: LocalSession<'_>,
        reason: u16,
        now: Nanos,
    ) -> Result<(), DropReason> {
        let inbox = self.nodes.inbox(local.session.node()).map_err(|_| DropReason::NodeFull)?;
        let room = inbox.room_for_notice().ok_or(DropReason::NodeFull)?;
        let buffer = self.frame_pool.take(BufferSize::Frame).ok_or(DropReason::NodeFull)?;
        let notice = self.sessions.event(local.session, EventRecord::CLOSED, now);
        self.frame_pool.write(buffer.packet_info(), info_of(local.session));
        self.frame_pool.write(buffer.record(), EventRecord { detail: reason, ..notice });
        room.lend(buffer, local.session.index());
        self.sessions.note_closing();
        if reason != EventRecord::KICKED {
            remember_asker(self, local.session, now);
        }
        self.flows.remove(local);
        Ok(())
    }
}

/// The info that goes before an event that is about a session and has no packet.
pub(super) fn info_of(session: Session<'_>) -> PacketInfo {
    let flow = session.key().flow();
    PacketInfo { local_ip: flow.local_ip.0, scope: session.scope(), tos: 0, unused: 0, local_port: flow.local_port }
}

/// Writes a received payload's info and record over the headers before it, and lends its buffer to a node.
#[inline(always)]
pub(super) fn lend_packet(
    frame_pool: &mut FramePool<'_>,
    received: &mut PortCounts,
    room: Room<'_>,
    payload: Span,
    info: PacketInfo,
    record: EventRecord,
) -> Claimed {
    received.count_packet(info.local_port, record.len);
    let (buffer, claimed) = frame_pool.claim(payload);
    frame_pool.write(buffer.packet_info(), info);
    frame_pool.write(buffer.record(), record);
    room.lend_packet(frame_pool, buffer);
    claimed
}
