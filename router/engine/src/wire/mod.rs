//! Ethernet, IP and UDP headers, for the packets that bypass the kernel.
//!
//! Only the plain forms are here: untagged, unfragmented, with no IP options or extension headers. The XDP program
//! leaves all else to the kernel, so every field is at a fixed offset.

mod checksum;
mod parse;
mod reply;

use bytemuck::{Pod, Zeroable};
use net64_abi::packet::{Flow, Span};
pub(crate) use parse::{Checksum, parse};
pub use reply::Ethernet;

/// The room that nodes leave before each payload. It covers Ethernet, two VLAN tags, IPv6 and UDP.
pub(crate) const SEND_HEADROOM: u32 = 80;

const ETHERNET_BYTES: u32 = 14;
const UDP_BYTES: u32 = 8;
const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const UDP: u8 = 17;

/// A received datagram, whichever backend it came from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Packet {
    pub(crate) way: Way,
    pub(crate) payload: Span,
    pub(crate) flow: Flow,
    /// Of the flow, once it has been worked out.
    pub(crate) hash: u32,
}

/// How a client's packet came: by Ethernet from a hardware address, or through a kernel socket with an IPv6 scope.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Way(pub(crate) u64);

impl Way {
    #[inline]
    pub(crate) fn ethernet([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 1]))
    }

    #[inline]
    pub(crate) fn socket(scope: u32) -> Self {
        Self(scope.into())
    }

    #[inline]
    pub(crate) fn sender(self) -> Option<[u8; 6]> {
        let [mac @ .., _, is_ethernet] = self.0.to_le_bytes();
        (is_ethernet != 0).then_some(mac)
    }

    #[inline]
    pub(crate) fn scope(self) -> u32 {
        if self.sender().is_some() { 0 } else { self.0 as u32 }
    }
}

// Checksum fields are `u16` in the order in which they are stored. All other numbers are big-endian byte pairs.

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EthernetHeader {
    destination: [u8; 6],
    source: [u8; 6],
    kind: [u8; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv4Header {
    version_and_length: u8,
    service: u8,
    total_len: [u8; 2],
    id: [u8; 2],
    fragment: [u8; 2],
    time_to_live: u8,
    protocol: u8,
    checksum: u16,
    source: [u8; 4],
    destination: [u8; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv6Header {
    version_class_and_label: [u8; 4],
    payload_len: [u8; 2],
    next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct UdpHeader {
    source_port: [u8; 2],
    destination_port: [u8; 2],
    len: [u8; 2],
    checksum: u16,
}
