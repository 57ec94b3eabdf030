//! The headers of a UDP datagram as they lie on the wire, and what makes them ordinary.

use crate::abi::{AddressKey, address_key};
use crate::guard::Flow;

pub const ETHER_TYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub const ETHER_TYPE_IPV6: [u8; 2] = [0x86, 0xdd];
pub const PROTOCOL_UDP: u8 = 17;
/// The upper 96 bits of an IPv4-mapped IPv6 address.
const IPV4_MAPPED: u128 = 0xffff;

/// The start of a frame, read as if UDP directly followed a bare IP header. [`Ip::precedes_udp`] says whether it does.
#[repr(C)]
pub struct Headers<I> {
    ethernet: Ethernet,
    pub ip: I,
    pub udp: Udp,
}

impl<I: Ip> Headers<I> {
    /// The frame's length without padding, or `None` if the IP and UDP lengths disagree or cut the UDP header short.
    pub fn unpadded_len(&self) -> Option<u64> {
        let udp_len = u64::from(u16::from_be_bytes(self.udp.len));
        let packet_len = size_of::<I>() as u64 + udp_len;
        let consistent = udp_len >= size_of::<Udp>() as u64 && packet_len == self.ip.packet_len();
        consistent.then_some(size_of::<Ethernet>() as u64 + packet_len)
    }

    #[inline(always)]
    pub fn flow(&self) -> Flow {
        let ports = word_sum(&self.udp.source_port) << 16 | word_sum(&self.udp.destination_port);
        Flow { source: self.ip.source(), destination: self.ip.destination(), ports, is_ipv4: I::IS_V4 }
    }

    /// The length of the UDP payload. It means nothing unless there is an [`unpadded_len`](Self::unpadded_len).
    #[inline(always)]
    pub fn payload_len(&self) -> u32 {
        word_sum(&self.udp.len).wrapping_sub(size_of::<Udp>() as u32)
    }

    /// Whether the checksum field holds just the sum of the pseudo-header, as left for a NIC to finish.
    #[inline(always)]
    pub fn has_partial_checksum(&self) -> bool {
        let sum = self.ip.address_sum() + u32::from(PROTOCOL_UDP) + word_sum(&self.udp.len);
        let sum = (sum & 0xffff) + (sum >> 16);
        (sum & 0xffff) + (sum >> 16) == word_sum(&self.udp.checksum)
    }
}

/// The sum of these bytes' big-endian 16-bit words. For a field of two bytes, that is the field's value.
#[inline(always)]
fn word_sum<const N: usize>(bytes: &[u8; N]) -> u32 {
    bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum()
}

#[repr(C)]
pub struct Ethernet {
    pub destination: [u8; 6],
    source: [u8; 6],
    pub ether_type: [u8; 2],
}

/// What the two versions of IP have in common.
pub trait Ip {
    const IS_V4: bool = false;

    /// Whether a UDP header follows this header directly, as it does in a first fragment too.
    fn precedes_udp(&self) -> bool;
    /// Whether the packet is not a fragment.
    fn is_whole(&self) -> bool;
    /// The length that the header claims for itself and its payload.
    fn packet_len(&self) -> u64;
    fn source(&self) -> AddressKey;
    fn destination(&self) -> AddressKey;
    /// The sum of both addresses' 16-bit words.
    fn address_sum(&self) -> u32;
}

#[repr(C)]
pub struct Ipv4 {
    pub version_and_header_len: u8,
    type_of_service: u8,
    total_len: [u8; 2],
    pub identification: [u8; 2],
    pub flags_and_offset: [u8; 2],
    time_to_live: u8,
    pub protocol: u8,
    checksum: [u8; 2],
    source: [u8; 4],
    destination: [u8; 4],
}

impl Ip for Ipv4 {
    const IS_V4: bool = true;

    fn precedes_udp(&self) -> bool {
        const VERSION_4_WITHOUT_OPTIONS: u8 = 0x45;
        const OFFSET: u16 = 0x1fff;
        self.version_and_header_len == VERSION_4_WITHOUT_OPTIONS
            && self.protocol == PROTOCOL_UDP
            && u16::from_be_bytes(self.flags_and_offset) & OFFSET == 0
    }

    fn is_whole(&self) -> bool {
        const MORE_FRAGMENTS: u8 = 0x20;
        self.flags_and_offset[0] & MORE_FRAGMENTS == 0
    }

    fn packet_len(&self) -> u64 {
        u16::from_be_bytes(self.total_len).into()
    }

    fn destination(&self) -> AddressKey {
        ipv4_key(self.destination)
    }

    fn source(&self) -> AddressKey {
        ipv4_key(self.source)
    }

    fn address_sum(&self) -> u32 {
        word_sum(&self.source) + word_sum(&self.destination)
    }
}

fn ipv4_key(address: [u8; 4]) -> AddressKey {
    let [high, low] = address_key(IPV4_MAPPED << 32);
    [high, low | (u64::from(u32::from_le_bytes(address)) << 32).to_le()]
}

#[repr(C)]
pub struct Ipv6 {
    version_class_and_flow: [u8; 4],
    payload_len: [u8; 2],
    pub next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

impl Ip for Ipv6 {
    fn precedes_udp(&self) -> bool {
        // Net64 writes IPv4 addresses in the mapped form, so an IPv6 packet that carried one could pose as IPv4.
        self.version_class_and_flow[0] >> 4 == 6
            && self.next_header == PROTOCOL_UDP
            && !is_ipv4_mapped(self.source)
            && !is_ipv4_mapped(self.destination)
    }

    fn is_whole(&self) -> bool {
        true
    }

    fn packet_len(&self) -> u64 {
        size_of::<Self>() as u64 + u64::from(u16::from_be_bytes(self.payload_len))
    }

    fn destination(&self) -> AddressKey {
        address_key(u128::from_be_bytes(self.destination))
    }

    fn source(&self) -> AddressKey {
        address_key(u128::from_be_bytes(self.source))
    }

    fn address_sum(&self) -> u32 {
        word_sum(&self.source) + word_sum(&self.destination)
    }
}

/// An IPv6 header, read as if a fragment header followed it.
#[repr(C)]
pub struct Ipv6Fragment {
    ip: Ipv6,
    next_header: u8,
    reserved: u8,
    offset_and_flags: [u8; 2],
    identification: [u8; 4],
}

impl Ipv6 {
    pub fn precedes_fragment_header(&self) -> bool {
        const PROTOCOL_FRAGMENT: u8 = 44;
        self.next_header == PROTOCOL_FRAGMENT
    }
}

impl Ip for Ipv6Fragment {
    fn precedes_udp(&self) -> bool {
        const OFFSET: u16 = 0xfff8;
        self.next_header == PROTOCOL_UDP && u16::from_be_bytes(self.offset_and_flags) & OFFSET == 0
    }

    fn is_whole(&self) -> bool {
        false
    }

    fn packet_len(&self) -> u64 {
        self.ip.packet_len()
    }

    fn destination(&self) -> AddressKey {
        self.ip.destination()
    }

    fn source(&self) -> AddressKey {
        self.ip.source()
    }

    fn address_sum(&self) -> u32 {
        self.ip.address_sum()
    }
}

fn is_ipv4_mapped(address: [u8; 16]) -> bool {
    u128::from_be_bytes(address) >> 32 == IPV4_MAPPED
}

#[repr(C)]
pub struct Udp {
    source_port: [u8; 2],
    destination_port: [u8; 2],
    len: [u8; 2],
    checksum: [u8; 2],
}

impl Udp {
    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes(self.destination_port)
    }
}
