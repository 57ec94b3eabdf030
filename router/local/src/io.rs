//! Where a local router's datagrams come from, and where they go.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use net64_abi::drops::DropReason;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Ip, MAX_PAYLOAD, SOCKET_HEADROOM, Span, Written};
use net64_abi::record::IpOptions;
use net64_engine::{FreeBuffers, Ingress, Kernel, Nanos, NodeSlot, Source, Transmit};

/// A network and its clock. But for its views of the frames, it must be `Send`.
pub trait Io {
    /// The time that the engine is to run on.
    fn now(&self) -> Nanos;

    /// Gives the engine a batch of the datagrams that have come.
    fn receive(&mut self, ingress: &mut Ingress<'_>, now: Nanos);

    /// Finds the address from which `peer` would be reached. If an address is `wanted`, it is that one or none.
    fn source_for(&mut self, wanted: Option<IpAddr>, peer: SocketAddr) -> Source;

    /// Sends datagrams in order. Those for which there is no room are offered again.
    fn write(&mut self, datagrams: &[Datagram]) -> Written;
}

/// Makes the [`Io`] that works on these frames.
pub type MakeIo = Box<dyn for<'a> Fn(Memory<'a>) -> Box<dyn Io + 'a> + Send>;

/// Copies a datagram to a free buffer, and gives it to the engine.
pub fn receive_copy(
    ingress: &mut Ingress<'_>,
    memory: Memory<'_>,
    [peer, local]: [SocketAddr; 2],
    tos: u8,
    payload: &[u8],
    now: Nanos,
) {
    let flow = Flow::new(peer, local);
    if payload.len() > MAX_PAYLOAD.into() {
        return ingress.count_discarded(&flow, DropReason::TooLarge);
    }
    let len = payload.len() as u32;
    let FreeBuffers { frames, large } = ingress.free_buffers();
    let buffer = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large.pop() };
    let Some(offset) = buffer.map(|buffer| buffer + SOCKET_HEADROOM) else {
        return ingress.count_discarded(&flow, DropReason::NoLargeBuffer);
    };
    memory.write_bytes(offset, payload).expect("a buffer lies within the frames");

    let scope = if let SocketAddr::V6(peer) = peer { peer.scope_id() } else { 0 };
    let options = IpOptions { tos, dont_fragment: false };
    ingress.receive_datagrams(&[Datagram { scope, options, ..Datagram::new(flow, Span { offset, len }) }], now);
}

/// Joins the parts of an address. As in the kernel, only a link-local or multicast IPv6 address has a scope.
pub fn socket_address(ip: Ip, port: u16, scope: u32) -> SocketAddr {
    match ip.into() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast() => {
            SocketAddrV6::new(ip, port, 0, scope).into()
        }
        ip => SocketAddr::new(ip, port),
    }
}

/// An [`Io`], as the engine knows it.
pub(crate) struct Outputs<'o> {
    pub(crate) io: &'o mut dyn Io,
    /// The nodes that have written over their rings.
    pub(crate) corrupt: Vec<NodeSlot>,
}

impl Kernel for Outputs<'_> {
    fn source_for(&mut self, _: NodeSlot, _: u16, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        self.io.source_for(wanted, peer)
    }

    fn send(&mut self, _: NodeSlot, datagram: Datagram) -> bool {
        self.io.write(&[datagram]).sent == 1
    }
}

impl Transmit for Outputs<'_> {
    fn room(&self) -> usize {
        usize::MAX
    }

    /// An egress that has no Ethernet makes no frames, so there is never anything to submit.
    fn submit(&mut self, _: u8, _: &[Span]) {}

    fn write(&mut self, _: NodeSlot, datagrams: &[Datagram]) -> Written {
        self.io.write(datagrams)
    }

    fn corrupt(&mut self, node: NodeSlot) {
        self.corrupt.push(node);
    }
}
