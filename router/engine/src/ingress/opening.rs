//! The first packet of a flow: where its session will live, and on which node.

use net64_abi::record::EventRecord;

use super::Ingress;
use super::crossings::Home;
use crate::sessions::Opening;
use crate::wire::Packet;
use crate::{DropReason, Nanos, NodeSlot};

impl Ingress<'_> {
    /// Handles a packet whose flow has no session on this loop.
    #[inline(never)]
    pub(super) fn open(&mut self, packet: &Packet, now: Nanos) -> Result<(), DropReason> {
        let crossings = &self.engine.crossings;
        match crossings.enter(packet.hash, self.index) {
            Home::Elsewhere(home) => self.forward(packet, home),
            Home::Full => Err(DropReason::SessionsFull),
            Home::Here => self.open_here(packet, now).inspect_err(|_| crossings.leave(packet.hash)),
        }
    }

    fn open_here(&mut self, packet: &Packet, now: Nanos) -> Result<(), DropReason> {
        if self.sessions.pending_is_full() {
            return Err(DropReason::PendingFull);
        }
        if self.flows.is_full() {
            return Err(DropReason::SessionsFull);
        }
        let node = self.choose_node(packet)?;
        let opening = Opening { flow: packet.flow, way: packet.way, node, home: self.index, now };
        let (index, identity) = self.sessions.open(&mut self.free_indices, opening)?;
        self.flows.insert(packet.hash, index, now + self.packet_price);
        // The node was chosen for having room, so it hears of every session that is opened for it.
        self.lend(packet, index, identity, EventRecord::OPENED)
    }

    /// Of the port's nodes that can take the packet, the one with the fewest sessions.
    fn choose_node(&self, packet: &Packet) -> Result<NodeSlot, DropReason> {
        let large = self.stock.is_large(packet.payload.offset);
        let mut refusal = DropReason::NoNode;
        let serving = self.inboxes.iter().flatten().filter(|inbox| inbox.serves(packet.flow.local_port));
        serving
            .filter(|inbox| inbox.check_room(large).map_err(|reason| refusal = reason).is_ok())
            .map(|inbox| inbox.node)
            .min_by_key(|&node| self.sessions.load_of(node))
            .ok_or(refusal)
    }
}
