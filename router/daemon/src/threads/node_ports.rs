//! The kernel's part in nodes' commands.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Ip};
use net64_engine::{Kernel, NodeSlot};
use net64_userspace::udp;

use super::{Bell, Taps};
use crate::capture::Direction;
use crate::ports::Port;

/// What a loop or a TX worker keeps of a node.
pub(crate) struct NodePort {
    pub(crate) port: Arc<Port>,
    /// The node rings it when it has something for that thread.
    pub(crate) bell: Arc<Bell>,
}

pub(super) struct NodePorts<'a> {
    writer: udp::Writer<'a>,
    pub(super) taps: Taps<'a>,
    pub(super) nodes: BTreeMap<NodeSlot, NodePort>,
}

impl<'a> NodePorts<'a> {
    pub(super) fn new(memory: Memory<'a>) -> Self {
        Self { writer: udp::Writer::new(memory), taps: Taps::new(memory, Direction::Outbound), nodes: BTreeMap::new() }
    }
}

impl Kernel for NodePorts<'_> {
    /// The kernel's own choice if that is served, and otherwise the first served address that has a route.
    fn source_for(&mut self, node: NodeSlot, peer: SocketAddr) -> Option<(Ip, u32)> {
        let sockets = &self.nodes.get(&node)?.port.sockets;
        let scope_of = |address| if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 };
        let peer = match peer.ip() {
            // Only `--iface` serves link-local addresses, so there is one link that it can be on.
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                let scope = sockets.iter().map(|socket| scope_of(socket.address())).max()?;
                SocketAddrV6::new(ip, peer.port(), 0, scope).into()
            }
            _ => peer,
        };
        let is_served = |&ip: &IpAddr| sockets.iter().any(|socket| socket.serves(ip.into()));
        let of_family = sockets.iter().map(|socket| socket.address()).filter(|own| own.is_ipv4() == peer.is_ipv4());
        // A packet from loopback cannot leave the host, though an IPv6 socket would not say so.
        let mut others = of_family.filter(|own| !own.ip().is_loopback() || peer.ip().is_loopback());
        let source = udp::source_for(None, peer)
            .filter(is_served)
            .or_else(|| others.find_map(|own| udp::source_for(Some(own), peer)))?;
        Some((source.into(), scope_of(peer)))
    }

    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool {
        self.taps.datagrams(&[datagram]);
        self.nodes.get(&node).is_some_and(|it| self.writer.write(&it.port.sockets, &[datagram]).sent == 1)
    }
}
