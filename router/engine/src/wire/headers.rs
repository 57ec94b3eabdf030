//! The layout of the Ethernet, IP and UDP headers. Plain integer fields are in the order in which they are stored.

use bytemuck::{Pod, Zeroable};
use net64_abi::packet::{Ip, TAG_BYTES};

/// The room that nodes leave before each payload. It covers Ethernet, a VLAN tag, IPv6 and UDP.
pub(crate) const SEND_HEADROOM: u32 = 80;
const _: () = assert!(TAG_BYTES + payload_offset::<Ipv6Header>() <= SEND_HEADROOM);

pub(super) const ETHERNET_BYTES: u32 = 14;
pub(super) const ETHERNET_SOURCE_OFFSET: u32 = 6;
pub(super) const ETHER_TYPE_OFFSET: u32 = 12;
pub(super) const UDP_BYTES: u32 = 8;

/// The EtherType of IPv4.
pub(super) const IPV4: [u8; 2] = [0x08, 0x00];
/// The EtherType of IPv6.
pub(super) const IPV6: [u8; 2] = [0x86, 0xdd];
/// The IP protocol number of UDP.
pub(super) const UDP: u8 = 17;
/// The first byte of an IPv4 header that has no options.
pub(super) const PLAIN_IPV4: u8 = 0x45;

/// Where the UDP payload starts in an Ethernet frame that has this IP header.
pub(super) const fn payload_offset<IpHeader>() -> u32 {
    ETHERNET_BYTES + size_of::<IpHeader>() as u32 + UDP_BYTES
}

/// A big-endian number, as it is stored.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Be16(pub(super) u16);

impl Be16 {
    #[inline]
    pub(super) const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline]
    pub(super) fn get(self) -> u16 {
        u16::from_be(self.0)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Ipv4Header {
    pub(super) version_and_length: u8,
    pub(super) service: u8,
    pub(super) total_len: Be16,
    pub(super) id: u16,
    pub(super) fragment: u16,
    pub(super) time_to_live: u8,
    pub(super) protocol: u8,
    pub(super) checksum: u16,
    /// The source address and then the destination address.
    pub(super) addresses: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ipv6Header {
    pub(super) version_class_and_label: [u8; 4],
    pub(super) payload_len: Be16,
    pub(super) next_header: u8,
    pub(super) hop_limit: u8,
    pub(super) source: Ip,
    pub(super) destination: Ip,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct UdpHeader {
    /// The source port and then the destination port.
    pub(super) ports: u32,
    pub(super) len: Be16,
    pub(super) checksum: u16,
}
