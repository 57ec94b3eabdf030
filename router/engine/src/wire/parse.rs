//! Checks an Ethernet frame that no kernel has checked, and finds its UDP payload.

use bytemuck::cast;
use net64_abi::memory::Memory;
use net64_abi::packet::{Flow, Ip, Span};

use super::checksum::Sum;
use super::{
    ETHERNET_BYTES, EthernetHeader, IPV4, IPV6, Ipv4Header, Ipv6Header, Packet, UDP, UDP_BYTES, UdpHeader, Way,
};
use crate::DropReason::{self, BadChecksum, BadSource, Malformed};

/// How a packet's UDP checksum passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checksum {
    /// It verified, or IPv4 left it out.
    Good,
    /// It holds just the pseudo-header's sum. The sender meant its NIC to finish it, and a virtual one did not.
    Partial,
}

/// What the IP header says.
struct Network {
    source: Ip,
    destination: Ip,
    address_sum: Sum,
    udp_at: u32,
    udp_len: u32,
    checksum_is_optional: bool,
}

/// Parses the frame at `span`. Lengths come from the headers, since short frames are padded.
#[inline(always)]
pub(crate) fn parse(memory: Memory<'_>, span: Span) -> Result<(Packet, Checksum), DropReason> {
    let frame = memory.slice(span.offset, span.len).ok_or(Malformed)?;
    let ethernet: EthernetHeader = frame.read(0).ok_or(Malformed)?;
    let way = Way::ethernet(ethernet.source);
    match ethernet.kind {
        _ if ethernet.source[0] & 1 != 0 => Err(BadSource),
        IPV4 => parse_udp(frame, span.offset, way, parse_ipv4(frame)?),
        IPV6 => parse_udp(frame, span.offset, way, parse_ipv6(frame)?),
        _ => Err(Malformed),
    }
}

#[inline(always)]
fn parse_ipv4(frame: Memory<'_>) -> Result<Network, DropReason> {
    const HEADER_BYTES: u32 = size_of::<Ipv4Header>() as u32;
    const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
    let ip: Ipv4Header = frame.read(ETHERNET_BYTES).ok_or(Malformed)?;
    let is_fragment = u16::from_be_bytes(ip.fragment) & MORE_FRAGMENTS_AND_OFFSET != 0;
    if ip.version_and_length != 0x45 || ip.protocol != UDP || is_fragment {
        return Err(Malformed);
    }
    if Sum::default().plus_words::<u32, 5>(cast(ip)).fold() != 0xffff {
        return Err(BadChecksum);
    }
    // "This network", loopback, multicast and broadcast. Our own address would have a node talk to itself for ever.
    if matches!(ip.source, [0 | 127 | 224..=239, ..] | [255, 255, 255, 255]) || ip.source == ip.destination {
        return Err(BadSource);
    }
    Ok(Network {
        source: Ip::v4(ip.source),
        destination: Ip::v4(ip.destination),
        address_sum: Sum::default().plus(cast::<_, u64>([ip.source, ip.destination])),
        udp_at: ETHERNET_BYTES + HEADER_BYTES,
        udp_len: u32::from(u16::from_be_bytes(ip.total_len)).checked_sub(HEADER_BYTES).ok_or(Malformed)?,
        checksum_is_optional: true,
    })
}

#[inline(always)]
fn parse_ipv6(frame: Memory<'_>) -> Result<Network, DropReason> {
    let ip: Ipv6Header = frame.read(ETHERNET_BYTES).ok_or(Malformed)?;
    let (source, destination) = (Ip(ip.source), Ip(ip.destination));
    if ip.version_class_and_label[0] >> 4 != 6 || ip.next_header != UDP || destination.as_v4().is_some() {
        return Err(Malformed);
    }
    // Unspecified, loopback, multicast, and IPv4-mapped, which would pass for an IPv4 client.
    if u128::from_be_bytes(ip.source) <= 1 || ip.source[0] == 0xff || source.as_v4().is_some() || source == destination
    {
        return Err(BadSource);
    }
    Ok(Network {
        source,
        destination,
        address_sum: Sum::default().plus_words::<u64, 4>(cast([source, destination])),
        udp_at: ETHERNET_BYTES + size_of::<Ipv6Header>() as u32,
        udp_len: u16::from_be_bytes(ip.payload_len).into(),
        checksum_is_optional: false,
    })
}

#[inline(always)]
fn parse_udp(frame: Memory<'_>, offset: u32, way: Way, ip: Network) -> Result<(Packet, Checksum), DropReason> {
    let datagram = frame.slice(ip.udp_at, ip.udp_len).ok_or(Malformed)?;
    let udp: UdpHeader = datagram.read(0).ok_or(Malformed)?;
    if u32::from(u16::from_be_bytes(udp.len)) != ip.udp_len {
        return Err(Malformed);
    }
    if udp.source_port == [0, 0] {
        return Err(BadSource);
    }
    let pseudo_header = Sum::of_protocol_and_len(udp.len).plus_sum(ip.address_sum);
    let checksum = match udp.checksum {
        0 if ip.checksum_is_optional => Checksum::Good,
        0 => return Err(BadChecksum),
        _ if pseudo_header.plus_bytes(datagram).fold() == 0xffff => Checksum::Good,
        stated if stated == pseudo_header.fold() => Checksum::Partial,
        _ => return Err(BadChecksum),
    };
    let flow = Flow {
        peer_ip: ip.source,
        local_ip: ip.destination,
        peer_port: u16::from_be_bytes(udp.source_port),
        local_port: u16::from_be_bytes(udp.destination_port),
    };
    let payload = Span { offset: offset + ip.udp_at + UDP_BYTES, len: ip.udp_len - UDP_BYTES };
    Ok((Packet { way, payload, flow, hash: 0 }, checksum))
}
