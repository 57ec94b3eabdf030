//! What some commands need of the kernel, which the daemon provides.

use std::net::{IpAddr, SocketAddr};

use net64_abi::drops::Loss;
use net64_abi::packet::{Datagram, Ip};

use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;

/// The kernel sockets of the nodes' ports, as a receive loop uses them.
pub trait Kernel {
    /// The served address from which a node's port would reach `peer`, and the IPv6 scope. If an address is `wanted`,
    /// it is that one or none.
    fn source_for(&mut self, node: NodeSlot, wanted: Option<IpAddr>, peer: SocketAddr) -> Option<(Ip, u32)>;

    /// Sends a datagram through a socket of a node's port, and returns whether the kernel took it.
    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool;
}

/// A kernel that has no route to anywhere.
impl Kernel for () {
    fn source_for(&mut self, _: NodeSlot, _: Option<IpAddr>, _: SocketAddr) -> Option<(Ip, u32)> {
        None
    }

    fn send(&mut self, _: NodeSlot, _: Datagram) -> bool {
        false
    }
}

/// Sends a datagram, and counts it as sent or as dropped.
pub(super) fn send_counted(kernel: &mut dyn Kernel, node: NodeSlot, datagram: Datagram, tables: &mut Tables<'_>) {
    if kernel.send(node, datagram) {
        tables.counters.sent_socket += 1;
    } else {
        tables.count_loss(node, Loss::Sent, DropReason::SendFailed);
    }
}
