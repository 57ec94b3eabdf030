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
    pub(crate) options: u64,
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
        let tos = IpOptions::from_bits(self.options as u16).tos;
        PacketInfo { local_ip: self.key.flow().local_ip.0, scope, tos, unused: [0; _] }
    }

    /// A copy of this packet if it is of this IP family. The code that uses the copy need not look at its family again.
    #[inline(always)]
    pub(crate) fn of_family(&self, is_v6: bool) -> Option<Self> {
        let FlowKey { addresses, ports, .. } = self.key;
        let key = if is_v6 { FlowKey::v6(addresses, ports) } else { FlowKey::v4(addresses[0], ports) };
        (self.key.is_v6() == is_v6).then_some(Self { key, ..*self })
    }
}

/// How a packet came: by Ethernet from a hardware address, or through a kernel socket with an IPv6 scope.
///
/// For Ethernet it is the header's source and EtherType, read as little-endian. For a socket the EtherType is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Origin(pub(crate) u64);

impl Origin {
    pub(super) fn ethernet(mac: [u8; 6], ether_type: [u8; 2]) -> Self {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&mac);
        bytes[6..].copy_from_slice(&ether_type);
        Self(u64::from_le_bytes(bytes))
    }

    /// The origin of a neighbour's packets, as far as a reply to it needs: a reply ignores the EtherType.
    pub(crate) fn neighbour(mac: [u8; 6]) -> Self {
        Self::ethernet(mac, super::headers::IPV4)
    }

    #[inline]
    pub(crate) fn socket(scope: u32) -> Self {
        Self(scope.into())
    }

    #[inline]
    pub(crate) fn is_ethernet(self) -> bool {
        self.0 >> 48 != 0
    }

    /// Whether the hardware address is a multicast address or the broadcast address.
    #[inline]
    pub(super) fn is_group(self) -> bool {
        self.0 & 1 != 0
    }

    /// The interface of a link-local IPv6 client whose packet came through a socket, or else zero.
    #[inline]
    pub(crate) fn scope(self) -> u32 {
        if self.is_ethernet() { 0 } else { self.0 as u32 }
    }
}
