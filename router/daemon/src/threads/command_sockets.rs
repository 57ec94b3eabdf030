//! The kernel's part in nodes' commands: it chooses a source address, and sends a datagram.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::Datagram;
use net64_engine::{Kernel, NodeSlot, Source};
use net64_userspace::udp;

use super::node_ports::NodePorts;
use super::source_probe::SourceProbe;
use super::taps::Taps;
use super::wakers::Wakers;
use crate::port::Port;
use crate::protocol::capture::Direction;

/// The sockets through which a receive loop sends when a node's command calls for it.
pub(super) struct CommandSockets<'a> {
    ports: NodePorts,
    probe: SourceProbe,
    writer: udp::Writer<'a>,
    taps: Taps<'a>,
    wakers: Arc<Wakers>,
    /// The index of the receive loop.
    index: usize,
}

impl<'a> CommandSockets<'a> {
    pub(super) fn new(memory: Memory<'a>, wakers: Arc<Wakers>, index: usize) -> io::Result<Self> {
        Ok(Self {
            ports: NodePorts::default(),
            probe: SourceProbe::new()?,
            writer: udp::Writer::new(memory),
            taps: Taps::new(memory, Direction::Outbound),
            wakers,
            index,
        })
    }

    pub(super) fn ports(&mut self) -> &mut NodePorts {
        &mut self.ports
    }

    pub(super) fn taps(&mut self) -> &mut Taps<'a> {
        &mut self.taps
    }
}

impl Kernel for CommandSockets<'_> {
    /// Unless an address is wanted, takes the kernel's own choice if that is served or can be, and otherwise the first served
    /// address that has a route.
    fn source_for(&mut self, node: NodeSlot, port: u16, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        let Some(port) = self.ports.find(node, port) else { return Source::None };
        let peer = with_scope(peer, port.interface());
        let link = if scope_of(peer) == 0 { port.interface() } else { scope_of(peer) };
        let own_address = |ip| with_scope(SocketAddr::new(ip, port.number()), link);

        let source = match wanted {
            Some(ip) => Some(own_address(ip))
                .filter(|&own| port.serves(ip) && may_reach(own, peer))
                .and_then(|own| self.probe.source_for(Some(own), peer))
                .filter(|&source| source == ip),
            None => match self.probe.source_for(None, peer) {
                Some(chosen) if port.serves(chosen) => Some(chosen),
                Some(chosen) if port.may_reach_out_from(chosen) => {
                    self.wakers.want_address(own_address(chosen));
                    return Source::Awaited;
                }
                _ => possible_sources(port, peer).find_map(|own| self.probe.source_for(Some(own), peer)),
            },
        };
        let Some(source) = source else { return Source::None };
        if port.senders(self.index).iter().any(|socket| socket.serves(source.into()) && !socket.has_room()) {
            self.wakers.report_full_socket();
            return Source::Awaited;
        }
        Source::Address(source.into(), scope_of(peer))
    }

    fn is_beacon(&mut self, node: NodeSlot, port: u16, peer: SocketAddr) -> bool {
        self.ports.find(node, port).is_some_and(|port| port.reaches_out()) && self.probe.is_group(peer)
    }

    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool {
        self.taps.datagrams(&[datagram]);
        let Some(port) = self.ports.find(node, datagram.flow.local_port) else { return false };
        self.writer.write(port.senders(self.index), &[datagram]).sent == 1
    }
}

/// Gives a scope to a peer that needs one and has none, and takes it from any other. `interface` is the default.
fn with_scope(peer: SocketAddr, interface: u32) -> SocketAddr {
    let SocketAddr::V6(peer) = peer else { return peer };
    let is_local_group = peer.ip().is_multicast() && peer.ip().octets()[1] & 0xf <= 2;
    let scope = match peer.scope_id() {
        _ if !peer.ip().is_unicast_link_local() && !is_local_group => 0,
        0 => interface,
        scope => scope,
    };
    SocketAddrV6::new(*peer.ip(), peer.port(), 0, scope).into()
}

fn scope_of(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

/// Returns the addresses of a port from which `peer` might be reached.
fn possible_sources(port: &Port, peer: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let addresses = port.senders(0).iter().filter(|socket| !socket.is_for_group()).map(|socket| socket.address());
    addresses.filter(move |&own| may_reach(own, peer))
}

fn may_reach(own: SocketAddr, peer: SocketAddr) -> bool {
    // A packet from loopback cannot leave the host, though an IPv6 socket would not say so.
    own.is_ipv4() == peer.is_ipv4() && (!own.ip().is_loopback() || peer.ip().is_loopback())
}
