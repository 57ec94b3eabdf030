//! A datagram whose every header can be changed before it becomes a frame.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpNumber, Ipv4Header, Ipv6Header, Ipv6RawExtHeader, UdpHeader,
};

const PAYLOAD: &[u8] = b"the payload of a crafted datagram";

/// Where an IPv4 header has its checksum.
const IPV4_CHECKSUM: Range<usize> = 10..12;

pub const CUSTOMER_TAG: u16 = 0x8100;
pub const SERVICE_TAG: u16 = 0x88a8;

#[derive(Clone, Copy)]
pub enum Checksum {
    Good,
    Bad,
    /// The sum of the pseudo-header alone.
    Partial,
    Absent,
}

#[derive(Clone)]
pub struct Datagram {
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    /// Each VLAN tag's type, and its priority and VLAN. The outermost comes first.
    pub tags: Vec<(u16, u16)>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The TTL, or IPv6's hop limit.
    pub ttl: u8,
    pub ipv4_options: Vec<u8>,
    pub spoil_ipv4_checksum: bool,
    /// The IPv6 extension headers, each of which holds only padding.
    pub extensions: Vec<IpNumber>,
    pub checksum: Checksum,
    pub payload: Vec<u8>,
    /// Bytes that the IP length covers and the UDP length does not.
    pub trailer_len: usize,
    /// Bytes that only the UDP length covers, and that are not sent.
    pub missing_len: usize,
    /// Bytes after the IP packet.
    pub padding_len: usize,
    /// Splits the IP payload into fragments of this many bytes, which are sent last first.
    pub fragment_len: Option<usize>,
    /// Changes each IP packet's bytes. An IPv4 header's checksum is computed afterwards.
    pub edit_ip_packet: fn(&mut Vec<u8>),
}

/// Where a fragment belongs in its datagram.
#[derive(Clone, Copy)]
struct Fragment {
    offset: IpFragOffset,
    /// Whether more fragments follow.
    more: bool,
}

impl Datagram {
    pub fn new(source_mac: [u8; 6], source: SocketAddr, destination_mac: [u8; 6], destination: SocketAddr) -> Self {
        Self {
            source_mac,
            destination_mac,
            tags: Vec::new(),
            source,
            destination,
            ttl: 64,
            ipv4_options: Vec::new(),
            spoil_ipv4_checksum: false,
            extensions: Vec::new(),
            checksum: Checksum::Good,
            payload: PAYLOAD.into(),
            trailer_len: 0,
            missing_len: 0,
            padding_len: 0,
            fragment_len: None,
            edit_ip_packet: |_| {},
        }
    }

    pub fn frames(&self) -> Vec<Vec<u8>> {
        let udp = self.udp();
        let Some(len) = self.fragment_len else { return vec![self.frame(&udp, None)] };
        let fragment = |(index, bytes): (usize, &[u8])| {
            let offset = IpFragOffset::try_new((index * len / 8) as u16).unwrap();
            self.frame(bytes, Some(Fragment { offset, more: (index + 1) * len < udp.len() }))
        };
        udp.chunks(len).enumerate().rev().map(fragment).collect()
    }

    fn udp(&self) -> Vec<u8> {
        let length = (UdpHeader::LEN + self.payload.len() + self.missing_len) as u16;
        let source_port = self.source.port();
        let destination_port = self.destination.port();
        let mut udp = UdpHeader { source_port, destination_port, length, checksum: 0 };

        let pseudo_header = Sum16BitWords::new()
            .add_slice(&octets(self.source))
            .add_slice(&octets(self.destination))
            .add_2bytes([0, IpNumber::UDP.0])
            .add_2bytes(length.to_be_bytes());

        let partial = !pseudo_header.ones_complement().to_be();
        let good = pseudo_header.add_slice(&udp.to_bytes()).add_slice(&self.payload);
        let good = good.to_ones_complement_with_no_zero().to_be();
        udp.checksum = match self.checksum {
            Checksum::Good => good,
            Checksum::Bad => (1..).find(|&sum| sum != good && sum != partial).unwrap(),
            Checksum::Partial => partial,
            Checksum::Absent => 0,
        };
        [&udp.to_bytes()[..], &self.payload, &vec![0xee; self.trailer_len]].concat()
    }

    /// Puts the IP and Ethernet headers on an IP payload, or on one fragment of it.
    fn frame(&self, ip_payload: &[u8], fragment: Option<Fragment>) -> Vec<u8> {
        let (ether_type, ip) = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let mut ip =
                    Ipv4Header::new(0, self.ttl, IpNumber::UDP, source.octets(), destination.octets()).unwrap();
                ip.options = self.ipv4_options[..].try_into().unwrap();
                ip.set_payload_len(ip_payload.len()).unwrap();
                ip.dont_fragment = false;
                if let Some(Fragment { offset, more }) = fragment {
                    ip.fragment_offset = offset;
                    ip.more_fragments = more;
                }
                (EtherType::IPV4, ip.to_bytes().to_vec())
            }
            _ => (EtherType::IPV6, self.ipv6_headers(ip_payload.len(), fragment)),
        };

        let mut packet = [&ip, ip_payload].concat();
        (self.edit_ip_packet)(&mut packet);
        if ether_type == EtherType::IPV4 {
            let sum = Sum16BitWords::new().add_slice(&packet[..ip.len()]).ones_complement();
            packet[IPV4_CHECKSUM].copy_from_slice(&(sum ^ u16::from(self.spoil_ipv4_checksum)).to_ne_bytes());
        }

        let ethernet = Ethernet2Header { source: self.source_mac, destination: self.destination_mac, ether_type };
        let ethernet = ethernet.to_bytes();
        let tags: Vec<u8> = self.tags.iter().flat_map(|&(kind, tag)| [kind, tag]).flat_map(u16::to_be_bytes).collect();
        [&ethernet[..12], &tags, &ethernet[12..], &packet, &vec![0xa5; self.padding_len]].concat()
    }

    fn ipv6_headers(&self, payload_len: usize, fragment: Option<Fragment>) -> Vec<u8> {
        let mut next_header = IpNumber::UDP;
        let mut extensions = Vec::new();
        if let Some(Fragment { offset, more }) = fragment {
            // etherparse 0.19 puts the offset and the flag in the wrong bits of this header.
            let [high, low] = (offset.value() << 3 | u16::from(more)).to_be_bytes();
            extensions.extend([next_header.0, 0, high, low, 0, 0, 0, 1]);
            next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
        }

        for &kind in self.extensions.iter().rev() {
            extensions.splice(..0, Ipv6RawExtHeader::new_raw(next_header, &[0; 6]).unwrap().to_bytes());
            next_header = kind;
        }

        let ip = Ipv6Header {
            payload_length: (extensions.len() + payload_len) as u16,
            next_header,
            hop_limit: self.ttl,
            source: octets(self.source).try_into().unwrap(),
            destination: octets(self.destination).try_into().unwrap(),
            ..Default::default()
        };
        [&ip.to_bytes()[..], &extensions].concat()
    }
}

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
