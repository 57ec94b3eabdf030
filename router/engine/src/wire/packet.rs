//! A received packet, once its headers have been read.

use bytemuck::{Pod, Zeroable};
use net64_abi::packet::Span;
use net64_abi::record::{IpOptions, PacketInfo};

use crate::flow_key::FlowKey;

/// A received datagram, whichever backend it came from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Packet {
    pub(crate) origin: Origin,
    pub(crate) payload: Span,
    pub(crate) key: FlowKey,
    /// The hash of `key`.
    pub(crate) hash: u32,
    /// Where in the flow table the packet's session seems to be. A node's first datagram, which is forwarded between loops
    /// as a packet, has its sender here instead.
    pub(crate) position: u32,
}

impl Packet {
    /// What a node is told of this packet beside its record, given the scope of its client.
    #[inline(always)]
    pub(crate) fn info(&self, scope: u32) -> PacketInfo {
        let flow = self.key.flow();
        PacketInfo { local_ip: flow.local_ip.0, scope, tos: self.origin.tos, unused: 0, local_port: flow.local_port }
    }

    /// A copy of this packet if it is of this IP family. The code that uses the copy need not look at its family again.
    #[inline(always)]
    pub(crate) fn of_family(&self, is_v6: bool) -> Option<Self> {
        let FlowKey { addresses, ports, .. } = self.key;
        let key = if is_v6 { FlowKey::v6(addresses, ports) } else { FlowKey::v4(addresses[0], ports) };
        (self.key.is_v6() == is_v6).then_some(Self { key, ..*self })
    }
}

/// How a packet came, and what its IP header had beside the addresses. Each flag is zero or one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub(crate) struct Origin {
    tos: u8,
    /// Set if the packet came through the kernel. If not, XDP steered it.
    by_kernel: u8,
    /// Set if the kernel let the packet in from the device that has the XDP program.
    earns_lease: u8,
    /// Set only for a node's first datagram.
    dont_fragment: u8,
    scope: u32,
}

impl Origin {
    #[inline(always)]
    pub(super) fn steered(tos: u8) -> Self {
        Self { tos, ..Self::zeroed() }
    }

    /// The origin of a datagram that has come through a kernel socket, or is to leave through one.
    #[inline]
    pub(crate) fn socket(scope: u32, options: IpOptions, earns_lease: bool) -> Self {
        let IpOptions { tos, dont_fragment } = options;
        Self { tos, by_kernel: 1, earns_lease: earns_lease.into(), dont_fragment: dont_fragment.into(), scope }
    }

    #[inline(always)]
    pub(crate) fn is_steered(self) -> bool {
        self.by_kernel == 0
    }

    #[inline(always)]
    pub(crate) fn earns_lease(self) -> bool {
        self.earns_lease != 0
    }

    /// The interface of a link-local IPv6 client whose packet came through a socket, or else zero.
    #[inline]
    pub(crate) fn scope(self) -> u32 {
        self.scope
    }

    pub(crate) fn options(self) -> IpOptions {
        IpOptions { tos: self.tos, dont_fragment: self.dont_fragment != 0 }
    }
}
