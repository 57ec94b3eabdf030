//! A loop's nodes by slot, and what is done to all of them in a turn.

use net64_abi::address::Address;

use super::inbox::InboxWriter;
use super::node::Node;
use super::quota::Reservation;
use crate::counters::{Counters, DropReason};
use crate::ingress::frame_pool::{Buffer, BufferSize, FramePool};
use crate::layout::NodeSlot;
use crate::shared_state::SharedState;
use crate::stalls::Stalls;
use crate::time::Nanos;

pub(crate) struct NodeTable<'a> {
    /// By node slot.
    nodes: Box<[Option<Node>]>,
    stalls: &'a Stalls,
    loop_index: u8,
    /// Whether the last [`review`](Self::review) found any node stalled.
    has_stalled_nodes: bool,
}

impl<'a> NodeTable<'a> {
    pub(crate) fn new(shared: &'a SharedState, loop_index: u8) -> Self {
        let nodes = (0..shared.layout.max_nodes).map(|_| None).collect();
        Self { nodes, stalls: &shared.stalls, loop_index, has_stalled_nodes: false }
    }

    pub(crate) fn insert(&mut self, node: Node) {
        let slot = node.slot();
        self.stalls.set(slot, self.loop_index, false);
        self.nodes[usize::from(slot)] = Some(node);
    }

    /// Empties the slot of a node that can no longer touch its buffers, and takes them all back.
    ///
    /// `on_closed` gets the index of each session whose notice the node held.
    pub(crate) fn remove(
        &mut self,
        slot: NodeSlot,
        frame_pool: &mut FramePool<'_>,
        counters: &mut Counters,
        mut on_closed: impl FnMut(u32),
    ) -> Option<Node> {
        let mut node = self.nodes[usize::from(slot)].take()?;
        // If the node's last count is corrupt, all that it held is counted as unread.
        _ = node.inbox.reclaim(frame_pool, &mut on_closed);
        counters.count_drops(DropReason::Stale, node.inbox.take_stale());
        let unread = node.inbox.reclaim_all(frame_pool, on_closed);
        counters.count_drops(DropReason::NodeLeft, unread.into());
        Some(node)
    }

    /// Every slot, whether or not it has a node.
    pub(crate) fn slots(&self) -> std::ops::Range<NodeSlot> {
        0..self.nodes.len() as NodeSlot
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().flatten()
    }

    #[inline]
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.nodes.iter_mut().flatten()
    }

    #[inline]
    pub(crate) fn get(&self, slot: NodeSlot) -> Option<&Node> {
        self.nodes.get(usize::from(slot))?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, slot: NodeSlot) -> Option<&mut Node> {
        self.nodes.get_mut(usize::from(slot))?.as_mut()
    }

    /// The inbox of the node in a slot, or the reason to drop what was meant for it.
    #[inline(always)]
    pub(crate) fn inbox(&mut self, slot: NodeSlot) -> Result<&mut InboxWriter, DropReason> {
        self.get_mut(slot).map(|node| &mut node.inbox).ok_or(DropReason::NodeLeft)
    }

    /// The node in a slot, unless it is leaving.
    #[inline]
    pub(crate) fn serving(&self, slot: NodeSlot) -> Option<&Node> {
        self.get(slot).filter(|node| node.inbox.is_serving())
    }

    /// The node with this address, unless it is leaving. The address may come from another node, and be anything.
    pub(crate) fn serving_at(&self, address: Address) -> Option<&Node> {
        self.serving(address.index() as NodeSlot).filter(|node| node.address() == address)
    }

    /// The nodes of a port that are not leaving.
    pub(crate) fn serving_port(&self, port: u16) -> impl Iterator<Item = &Node> {
        self.iter().filter(move |node| node.ports().contains(&port) && node.inbox.is_serving())
    }

    /// Whether `sender` is an isolated node, and `recipient` is not its user's.
    pub(crate) fn is_untrusted_by(&self, sender: NodeSlot, recipient: NodeSlot) -> bool {
        let tenant_of = |slot| self.get(slot).map(|node| node.reach().tenant);
        tenant_of(sender).zip(tenant_of(recipient)).is_some_and(|(sender, recipient)| sender.is_untrusted_by(recipient))
    }

    /// Checks that `recipient` can take an event from `sender` now. An untrusted sender may not use the part of the quota
    /// that is kept for players.
    pub(crate) fn check_room_from(
        &self,
        sender: NodeSlot,
        recipient: NodeSlot,
        size: BufferSize,
    ) -> Result<(), DropReason> {
        let inbox = &self.get(recipient).ok_or(DropReason::NodeLeft)?.inbox;
        if self.is_untrusted_by(sender, recipient) {
            inbox.check_room_for_untrusted(size)
        } else {
            inbox.check_room(size)
        }
    }

    /// Whether any loop has found this node stalled.
    pub(crate) fn is_stalled(&self, slot: NodeSlot) -> bool {
        self.stalls.is_stalled(slot)
    }

    /// Whether this loop has found any node stalled.
    pub(crate) fn has_stalled_nodes(&self) -> bool {
        self.has_stalled_nodes
    }

    /// Counts a buffer against a node's quota, or gives it back if the node has no room.
    pub(crate) fn reserve(&mut self, payer: NodeSlot, buffer: Buffer) -> Result<Reservation, Buffer> {
        match self.inbox(payer) {
            Ok(inbox) => inbox.reserve(buffer),
            Err(_) => Err(buffer),
        }
    }

    /// Ends a reservation, so that its buffer no longer counts against any quota.
    pub(crate) fn release(&mut self, reservation: Reservation) -> Buffer {
        match self.inbox(reservation.payer()) {
            Ok(inbox) => inbox.release(reservation),
            Err(_) => reservation.into_buffer(),
        }
    }

    /// Moves a reservation to the quota of another node, or gives it back if that node is leaving or has no room.
    pub(crate) fn transfer(&mut self, reservation: Reservation, to: NodeSlot) -> Result<Reservation, Reservation> {
        let payer = reservation.payer();
        let size = reservation.buffer().size();
        let Ok([Some(old), Some(new)]) = self.nodes.get_disjoint_mut([usize::from(payer), usize::from(to)]) else {
            return Err(reservation);
        };
        match new.inbox.room(size) {
            Ok(room) => Ok(room.reserve(old.inbox.release(reservation))),
            Err(_) => Err(reservation),
        }
    }

    /// Lends a reserved buffer to the node that it was reserved for, and returns the event's number. If that node is no
    /// longer served, the buffer is given back instead.
    pub(crate) fn lend_reserved(&mut self, reservation: Reservation) -> Result<u64, Buffer> {
        match self.inbox(reservation.payer()) {
            Ok(inbox) => inbox.lend_reserved(reservation),
            Err(_) => Err(reservation.into_buffer()),
        }
    }

    /// Takes back the buffers that nodes have released. `on_closed` gets the index of each session that its node now
    /// knows to be closed.
    #[inline]
    pub(crate) fn reclaim(&mut self, frame_pool: &mut FramePool<'_>, mut on_closed: impl FnMut(u32)) {
        for node in self.nodes.iter_mut().flatten().filter(|node| node.inbox.is_serving()) {
            if node.inbox.reclaim(frame_pool, &mut on_closed).is_err() {
                node.inbox.mark_corrupt();
            }
            if self.has_stalled_nodes && node.inbox.is_reading() {
                self.stalls.set(node.slot(), self.loop_index, false);
            }
        }
    }

    /// Judges how every node is keeping up, and tells the other loops of those that have stalled or resumed.
    pub(crate) fn review(&mut self, now: Nanos) {
        self.has_stalled_nodes = false;
        for (slot, node) in (0..).zip(&mut self.nodes) {
            let mut is_stalled = false;
            if let Some(node) = node {
                let policy = *node.policy();
                is_stalled = node.inbox.review(&policy, now);
            }
            self.stalls.set(slot, self.loop_index, is_stalled);
            self.has_stalled_nodes |= is_stalled;
        }
    }

    /// Calls `count` with each node's port, and how many packets the node has skipped as stale since the last call.
    pub(crate) fn take_stale(&mut self, mut count: impl FnMut(u16, u64)) {
        for node in self.iter_mut() {
            count(node.port(), node.inbox.take_stale());
        }
    }
}
