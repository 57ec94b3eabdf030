//! What some commands need of the kernel, which the daemon provides.

use std::net::{IpAddr, SocketAddr};

use net64_abi::drops::Loss;
use net64_abi::packet::{Datagram, Ip};

use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;

/// From where a node's port would reach a peer.
#[derive(Clone, Copy)]
pub enum Source {
    /// From this address, with this IPv6 scope.
    Address(Ip, u32),
    /// From an address to which the port is about to be bound, or whose socket is full. Ask again.
    Awaited,
    /// No address has a route.
    None,
}

/// The kernel sockets of the nodes' ports, as a receive loop uses them.
pub trait Kernel {
    /// Finds the address from which a node's port would reach `peer`. If an address is `wanted`, it is that one or none.
    fn source_for(&mut self, node: NodeSlot, port: u16, wanted: Option<IpAddr>, peer: SocketAddr) -> Source;

    /// Whether `peer` is a broadcast or multicast address, and the node's port would not otherwise let in the answers.
    fn is_beacon(&mut self, _node: NodeSlot, _port: u16, _peer: SocketAddr) -> bool {
        false
    }

    /// Sends a datagram through a socket of a node's port, and returns whether the kernel took it.
    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool;
}

/// A kernel that has no route to anywhere.
impl Kernel for () {
    fn source_for(&mut self, _: NodeSlot, _: u16, _: Option<IpAddr>, _: SocketAddr) -> Source {
        Source::None
    }

    fn send(&mut self, _: NodeSlot, _: Datagram) -> bool {
        false
    }
}

/// Sends a datagram, and counts it as sent or as dropped.
pub(super) fn send_counted(kernel: &mut dyn Kernel, node: NodeSlot, datagram: Datagram, tables: &mut Tables<'_>) {
    if kernel.send(node, datagram) {
        tables.counters.sent_socket += 1;
        tables.sent.count_packet(datagram.flow.local_port, datagram.payload.len as u16);
    } else {
        tables.count_loss(node, Loss::Sent, DropReason::SendFailed);
    }
}
