//! What the kernel chose for the headers of a reply, read from the frame that it sent.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, cast};
use net64_abi::control::read_prefix;
use net64_abi::packet::SENT_FRAME_BYTES;

use super::headers::{ETHERNET_BYTES, IPV4, IPV6, Ipv4Header, Ipv6Header, PLAIN_IPV4, UDP, UDP_BYTES, UdpHeader};
use crate::flow_key::FlowKey;

/// The bits of a TOS that are its ECN. They are the node's to set in each reply.
pub(crate) const ECN_MASK: u8 = 0b11;

/// The bytes of a reply's headers that follow neither from its flow nor from its length, as they are stored. The ECN bits
/// are clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct KernelHeaders {
    /// The next hop's hardware address, and then two bytes of the IP header. Those are the version and the TOS for IPv4,
    /// and the next header and the hop limit for IPv6.
    pub(crate) next_hop_and_pair: u64,
    /// Four bytes of the IP header: the flags, the TTL and the protocol for IPv4, and the version, the traffic class and
    /// the flow label for IPv6.
    pub(crate) word: u32,
}

impl KernelHeaders {
    fn new(next_hop: [u8; 6], pair: [u8; 2], word: [u8; 4]) -> Self {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&next_hop);
        bytes[6..].copy_from_slice(&pair);
        Self { next_hop_and_pair: cast(bytes), word: cast(word) }
    }

    pub(crate) fn next_hop(self) -> [u8; 6] {
        let [next_hop @ .., _, _]: [u8; 8] = cast(self.next_hop_and_pair);
        next_hop
    }

    #[inline(always)]
    pub(super) fn pair(self) -> [u8; 2] {
        let [.., first, second]: [u8; 8] = cast(self.next_hop_and_pair);
        [first, second]
    }
}

/// A frame that the kernel has sent, which is one whole and plain UDP datagram.
pub(crate) struct SentReply {
    /// The flow that the frame answers, with the client first as in any key.
    pub(crate) key: FlowKey,
    pub(crate) headers: KernelHeaders,
    pub(crate) source_mac: [u8; 6],
    pub(crate) ecn: u8,
    pub(crate) payload_len: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Frame<IpHeader> {
    destination: [u8; 6],
    source: [u8; 6],
    ether_type: [u8; 2],
    ip: IpHeader,
    udp: UdpHeader,
}

const _: () = assert!(offset_of!(Frame<Ipv6Header>, ip) == ETHERNET_BYTES as usize);

impl SentReply {
    /// Reads the start of a frame. Returns `None` for one that the router could not have made itself, such as a fragment
    /// or a packet that is wrapped in another. The frame may have this VLAN `tag`, which some NICs add only later.
    pub(crate) fn parse(start: &[u8], tag: Option<[u8; 4]>) -> Option<Self> {
        let mut untagged = [0; SENT_FRAME_BYTES];
        let mut start = start;
        if let Some((addresses, rest)) = start.split_first_chunk::<12>()
            && let Some(rest) = tag.and_then(|tag| rest.strip_prefix(&tag))
        {
            let untagged = untagged.get_mut(..addresses.len() + rest.len())?;
            untagged[..addresses.len()].copy_from_slice(addresses);
            untagged[addresses.len()..].copy_from_slice(rest);
            start = untagged;
        }
        Self::parse_ipv4(start).or_else(|| Self::parse_ipv6(start))
    }

    fn parse_ipv4(start: &[u8]) -> Option<Self> {
        let Frame { destination, source, ether_type, ip, udp }: Frame<Ipv4Header> = read_prefix(start)?;
        let [flags, offset] = ip.fragment.to_ne_bytes();
        let is_whole = flags & 0x3f == 0 && offset == 0;
        if ether_type != IPV4 || ip.version_and_length != PLAIN_IPV4 || ip.protocol != UDP || !is_whole {
            return None;
        }
        let pair = [PLAIN_IPV4, ip.service & !ECN_MASK];
        Some(Self {
            key: FlowKey::v4(ip.addresses.rotate_left(32), udp.ports.rotate_left(16)),
            headers: KernelHeaders::new(destination, pair, [flags, offset, ip.time_to_live, UDP]),
            source_mac: source,
            ecn: ip.service & ECN_MASK,
            payload_len: udp.len.get().checked_sub(UDP_BYTES as u16)?,
        })
    }

    fn parse_ipv6(start: &[u8]) -> Option<Self> {
        let Frame { destination, source, ether_type, ip, udp }: Frame<Ipv6Header> = read_prefix(start)?;
        if ether_type != IPV6 || ip.next_header != UDP {
            return None;
        }
        // The ECN bits lie in the middle of the second byte.
        let mut word = ip.version_class_and_label;
        let ecn = word[1] >> 4 & ECN_MASK;
        word[1] &= !(ECN_MASK << 4);
        Some(Self {
            key: FlowKey::v6(cast([ip.destination, ip.source]), udp.ports.rotate_left(16)),
            headers: KernelHeaders::new(destination, [UDP, ip.hop_limit], word),
            source_mac: source,
            ecn,
            payload_len: udp.len.get().checked_sub(UDP_BYTES as u16)?,
        })
    }
}
