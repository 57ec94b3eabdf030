//! From a captured packet down to its UDP payload.
//!
//! Checksums are not looked at: a host that captures its own packets sees them before the NIC has filled those in.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::err::{ipv4, ipv6};
use etherparse::{IpFragOffset, UdpHeader, UdpHeaderSlice};
use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6FragmentHeaderSlice, Ipv6HeaderSlice, Ipv6RawExtHeaderSlice};

use super::file::Packet;
use super::fragments::{DatagramId, Fragment, Reassembly};

/// The most that a client can send to a server of either family.
const MAX_PAYLOAD: usize = 65_507;

/// Why a packet gave no datagram.
pub enum Skip {
    /// The packet carries some other protocol.
    NotUdp,
    /// The packet ends before its headers say that it does.
    Short,
    Malformed,
    TooLarge,
    UnknownLink,
    /// The packet is a fragment, which is kept until the rest of its datagram comes.
    Fragment,
}

/// The addresses in an IP header.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hosts {
    pub source: IpAddr,
    pub destination: IpAddr,
}

/// A UDP datagram, without its headers.
pub struct Udp<'a> {
    /// The source and the destination, sorted so that both directions of a flow have the same.
    pub endpoints: [SocketAddr; 2],
    pub payload: Cow<'a, [u8]>,
}

/// Finds the datagrams in a file's packets, which it must be given in order.
#[derive(Default)]
pub struct Decoder {
    reassembly: Reassembly,
}

impl Decoder {
    /// Returns the datagram that this packet holds or completes.
    pub fn udp<'a>(&mut self, packet: &Packet<'a>) -> Result<Udp<'a>, Skip> {
        let bytes = strip_link(packet.link, packet.bytes)?;
        let ip = match bytes.first().ok_or(Skip::Short)? >> 4 {
            4 => IpPacket::v4(bytes)?,
            6 => IpPacket::v6(bytes)?,
            _ => return Err(Skip::Malformed),
        };
        self.above_ip(ip, packet.time)
    }

    /// Returns how many datagrams have lacked a fragment so far.
    pub fn incomplete(&self) -> u64 {
        self.reassembly.incomplete()
    }

    fn above_ip<'a>(&mut self, ip: IpPacket<'a>, time: Duration) -> Result<Udp<'a>, Skip> {
        if ip.protocol != IpNumber::UDP && !(ip.hosts.source.is_ipv6() && is_extension(ip.protocol)) {
            return Err(Skip::NotUdp);
        }
        let Some(FragmentHeader { identification, offset, is_last }) = ip.fragment else {
            let (endpoints, payload) = udp(ip.hosts, ip.payload)?;
            return Ok(Udp { endpoints, payload: payload.into() });
        };
        if !ip.is_whole {
            return Err(Skip::Short);
        }

        let id = DatagramId { hosts: ip.hosts, protocol: ip.protocol, identification };
        let joined = self.reassembly.add(id, time, &Fragment { offset, bytes: ip.payload, is_last })?;
        let (IpNumber::UDP, rest) = skip_extensions(ip.protocol, &joined)? else { return Err(Skip::NotUdp) };
        let (endpoints, payload) = udp(ip.hosts, rest)?;
        Ok(Udp { endpoints, payload: payload.to_vec().into() })
    }
}

/// Returns the IP packet in a frame of this link type.
fn strip_link(link: u16, frame: &[u8]) -> Result<&[u8], Skip> {
    let (type_at, header_bytes) = match link {
        // Ethernet, and Linux's cooked headers v1 and v2.
        1 => (12, 14),
        113 => (14, 16),
        276 => (0, 20),
        // Raw IP, under each of its numbers.
        12 | 14 | 101 | 228 | 229 => return Ok(frame),
        // PPP: plain or in HDLC's framing, as PPPoE, with a byte for its direction, and as Linux's pppd marks that.
        9 | 50 => return strip_ppp(frame),
        51 => return strip_pppoe(frame),
        204 => return strip_ppp(frame.get(1..).ok_or(Skip::Short)?),
        166 => return strip_ppp(frame.get(2..).ok_or(Skip::Short)?),
        // Cisco's HDLC.
        104 => (2, 4),
        // Loopback: an address family in the capturing host's byte order. Each system has its own number for IPv6.
        0 | 108 => {
            return match frame.split_first_chunk().ok_or(Skip::Short)? {
                ([2 | 10 | 23 | 24 | 28 | 30, 0, 0, 0] | [0, 0, 0, 2 | 10 | 23 | 24 | 28 | 30], ip) => Ok(ip),
                _ => Err(Skip::NotUdp),
            };
        }
        _ => return Err(Skip::UnknownLink),
    };

    let (header, mut rest) = frame.split_at_checked(header_bytes).ok_or(Skip::Short)?;
    let mut ether_type = u16::from_be_bytes([header[type_at], header[type_at + 1]]);
    while matches!(ether_type, 0x8100 | 0x88a8 | 0x9100) {
        let (&[_, _, high, low], inner) = rest.split_first_chunk().ok_or(Skip::Short)?;
        ether_type = u16::from_be_bytes([high, low]);
        rest = inner;
    }
    match ether_type {
        0x0800 | 0x86dd => Ok(rest),
        0x8864 => strip_pppoe(rest),
        _ => Err(Skip::NotUdp),
    }
}

/// Returns the IP packet in a PPPoE packet. Only those of a session, whose code is zero, carry PPP.
fn strip_pppoe(packet: &[u8]) -> Result<&[u8], Skip> {
    match packet.split_first_chunk().ok_or(Skip::Short)? {
        ([_, 0, _, _, _, _], ppp) => strip_ppp(ppp),
        _ => Err(Skip::NotUdp),
    }
}

/// Returns the IP packet in a PPP frame. The two ends can agree to leave out the address and control bytes, and the first
/// byte of the protocol.
fn strip_ppp(frame: &[u8]) -> Result<&[u8], Skip> {
    match frame.strip_prefix(&[0xff, 0x03]).unwrap_or(frame) {
        [0, 0x21 | 0x57, ip @ ..] | [0x21 | 0x57, ip @ ..] => Ok(ip),
        // Cisco's HDLC, which shares a link type with PPP.
        [0x0f | 0x8f, 0, 0x08, 0, ip @ ..] | [0x0f | 0x8f, 0, 0x86, 0xdd, ip @ ..] => Ok(ip),
        [] | [_] => Err(Skip::Short),
        _ => Err(Skip::NotUdp),
    }
}

/// An IP packet, past any extension headers that come before its payload or its fragment.
struct IpPacket<'a> {
    hosts: Hosts,
    protocol: IpNumber,
    /// The payload, without the link's padding.
    payload: &'a [u8],
    /// Whether the payload is as long as the header says.
    is_whole: bool,
    fragment: Option<FragmentHeader>,
}

/// Where a fragment belongs.
struct FragmentHeader {
    identification: u32,
    offset: IpFragOffset,
    is_last: bool,
}

impl<'a> IpPacket<'a> {
    fn v4(bytes: &'a [u8]) -> Result<Self, Skip> {
        let header = Ipv4HeaderSlice::from_slice(bytes).map_err(|error| match error {
            ipv4::HeaderSliceError::Len(_) => Skip::Short,
            ipv4::HeaderSliceError::Content(_) => Skip::Malformed,
        })?;
        // Segmentation offload can leave the length for the NIC to fill in.
        let length = if header.total_len() == 0 { bytes.len() } else { header.total_len().into() };
        Ok(Self {
            hosts: Hosts { source: header.source_addr().into(), destination: header.destination_addr().into() },
            protocol: header.protocol(),
            payload: bytes.get(header.slice().len()..length.min(bytes.len())).ok_or(Skip::Malformed)?,
            is_whole: length <= bytes.len(),
            fragment: header.is_fragmenting_payload().then(|| FragmentHeader {
                identification: header.identification().into(),
                offset: header.fragments_offset(),
                is_last: !header.more_fragments(),
            }),
        })
    }

    fn v6(bytes: &'a [u8]) -> Result<Self, Skip> {
        let header = Ipv6HeaderSlice::from_slice(bytes).map_err(|error| match error {
            ipv6::HeaderSliceError::Len(_) => Skip::Short,
            ipv6::HeaderSliceError::Content(_) => Skip::Malformed,
        })?;
        let rest = &bytes[header.slice().len()..];
        let length = if header.payload_length() == 0 { rest.len() } else { header.payload_length().into() };
        let (mut protocol, mut payload) = skip_extensions(header.next_header(), &rest[..length.min(rest.len())])?;

        let mut fragment = None;
        while protocol == IpNumber::IPV6_FRAGMENTATION_HEADER && fragment.is_none() {
            let extension = Ipv6FragmentHeaderSlice::from_slice(payload).map_err(|_| Skip::Short)?;
            protocol = extension.next_header();
            payload = &payload[extension.slice().len()..];

            // The offset is the upper 13 bits, and the lowest bit says that more follows. etherparse 0.19 looks for
            // both in the wrong bits, so its accessors are not used.
            let field = u16::from_be_bytes([extension.slice()[2], extension.slice()[3]]);
            let offset = IpFragOffset::try_new(field >> 3).map_err(|_| Skip::Malformed)?;
            let is_last = field & 1 == 0;
            if offset == IpFragOffset::ZERO && is_last {
                // This fragment is the whole datagram.
                (protocol, payload) = skip_extensions(protocol, payload)?;
            } else {
                fragment = Some(FragmentHeader { identification: extension.identification(), offset, is_last });
            }
        }

        let hosts = Hosts { source: header.source_addr().into(), destination: header.destination_addr().into() };
        Ok(Self { hosts, protocol, payload, is_whole: length <= rest.len(), fragment })
    }
}

fn is_extension(protocol: IpNumber) -> bool {
    protocol == IpNumber::AUTHENTICATION_HEADER || Ipv6RawExtHeaderSlice::header_type_supported(protocol)
}

/// Steps over IPv6 extension headers, up to a fragment header or the upper protocol.
fn skip_extensions(mut protocol: IpNumber, mut bytes: &[u8]) -> Result<(IpNumber, &[u8]), Skip> {
    while is_extension(protocol) {
        let &[next, units] = bytes.first_chunk().ok_or(Skip::Short)?;
        let units = usize::from(units);
        let length = if protocol == IpNumber::AUTHENTICATION_HEADER { (units + 2) * 4 } else { (units + 1) * 8 };
        protocol = IpNumber(next);
        bytes = bytes.get(length..).ok_or(Skip::Short)?;
    }
    Ok((protocol, bytes))
}

/// Returns the sorted endpoints and the payload of the UDP datagram in `bytes`.
fn udp(Hosts { source, destination }: Hosts, bytes: &[u8]) -> Result<([SocketAddr; 2], &[u8]), Skip> {
    let header = UdpHeaderSlice::from_slice(bytes).map_err(|_| Skip::Short)?;
    let length = usize::from(header.length()).checked_sub(UdpHeader::LEN).ok_or(Skip::Malformed)?;
    let payload = bytes[UdpHeader::LEN..].get(..length).ok_or(Skip::Short)?;
    if length > MAX_PAYLOAD {
        return Err(Skip::TooLarge);
    }

    let mut endpoints = [(source, header.source_port()).into(), (destination, header.destination_port()).into()];
    endpoints.sort();
    Ok((endpoints, payload))
}
