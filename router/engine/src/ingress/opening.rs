//! The first packet of a flow: where its session will live, and on which node.

use net64_abi::packet::Ip;
use net64_abi::record::EventRecord;

use super::Ingress;
use super::crossings::Home;
use crate::sessions::Opening;
use crate::wire::Packet;
use crate::{DropReason, Nanos, NodeSlot};

impl Ingress<'_> {
    /// Names the addresses from which no Ethernet frame may open a session.
    pub fn set_own_addresses(&mut self, addresses: impl Iterator<Item = Ip>) {
        self.own_addresses = addresses.map(Ip::to_bits).collect();
        self.own_addresses.sort_unstable();
    }

    /// Handles a packet whose flow has no session on this loop.
    #[inline(never)]
    pub(super) fn open(&mut self, packet: &Packet, now: Nanos) -> Result<(), DropReason> {
        // Only a forger sends from one of our addresses, to have a node answer itself for ever.
        if packet.way.is_ethernet() && self.own_addresses.binary_search(&packet.key.flow().peer_ip.to_bits()).is_ok() {
            return Err(DropReason::BadSource);
        }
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
        let node = self.choose_node(packet, now)?;
        let opening = Opening { key: packet.key, way: packet.way, node, home: self.index, now };
        let (index, identity) = self.sessions.open(&mut self.free_indices, opening)?;
        self.flows.insert(packet.hash, index, now + self.packet_price);
        // The node was chosen for having room, so it hears of every session that is opened for it.
        self.lend(packet, index, identity, EventRecord::OPENED)
    }

    /// Of the port's nodes that can take the packet, the one with the fewest sessions. A stalled one comes last.
    fn choose_node(&self, packet: &Packet, now: Nanos) -> Result<NodeSlot, DropReason> {
        let large = self.stock.is_large(packet.payload.offset);
        let (port, mut refusal) = (packet.key.flow().local_port, DropReason::NoNode);
        let serving = self.inboxes.iter().flatten().filter(|inbox| inbox.serves(port));
        serving
            .filter(|inbox| inbox.check_room(large).map_err(|reason| refusal = reason).is_ok())
            .min_by_key(|inbox| (inbox.is_stalled(now), self.sessions.load_of(inbox.node)))
            .map(|inbox| inbox.node)
            .ok_or(refusal)
    }
}
