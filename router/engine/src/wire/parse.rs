//! Checks an Ethernet frame that no kernel has checked, and finds its UDP payload.

use std::hint::cold_path;
use std::mem::offset_of;

use bytemuck::cast;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;

use super::checksum::Sum;
use super::{Be16, ETHERNET_BYTES, IPV4, IPV6, Ipv4Header, Ipv6Header, UDP, UDP_BYTES, UdpHeader, Way};
use crate::DropReason::{self, BadChecksum, BadSource, Malformed};
use crate::key::Key;

/// Whoever wants a frame parsed. It is called, and not returned to, so that each family gets a copy of its code.
pub(crate) trait Receiver {
    /// Whether to take a packet whose UDP checksum holds just the pseudo-header's sum. Its sender meant a NIC to finish
    /// it, and a virtual one did not.
    fn accepts_partial_checksum(&mut self) -> bool;

    /// The frame is sound.
    fn take(self, way: Way, payload: Span, key: &Key);
}

/// First bytes of IPv4 addresses that call for a closer look.
static IS_SPECIAL: [bool; 256] = {
    let (mut table, mut first) = ([false; 256], 0);
    while first < 256 {
        table[first] = matches!(first, 0 | 127 | 224..);
        first += 1;
    }
    table
};

/// Parses the frame at `span`. Lengths come from the headers, since short frames are padded.
#[inline(always)]
pub(crate) fn parse(memory: Memory<'_>, span: Span, receiver: impl Receiver) -> Result<(), DropReason> {
    let frame = need(memory.slice(span.offset, span.len))?;
    check(frame.len() >= payload_at::<Ipv4Header>(), Malformed)?;
    let (source, kind): (u8, u16) = (need(frame.read(6))?, need(frame.read(12))?);
    check(source & 1 == 0, BadSource)?;
    if kind == u16::from_ne_bytes(IPV4) {
        return parse_ipv4(frame, span.offset, receiver);
    }
    check(kind == u16::from_ne_bytes(IPV6), Malformed)?;
    parse_ipv6(frame, span.offset, receiver)
}

#[inline(always)]
fn parse_ipv4(frame: Memory<'_>, offset: u32, mut receiver: impl Receiver) -> Result<(), DropReason> {
    // The flag for more fragments, the fragment's offset, and the protocol.
    const FORM_MASK: u32 = u32::from_ne_bytes([0x3f, 0xff, 0, 0xff]);
    const WHOLE_UDP: u32 = u32::from_ne_bytes([0, 0, 0, UDP]);
    let ip: Ipv4Header = need(frame.read(ETHERNET_BYTES))?;
    let form: u32 = need(frame.read(ETHERNET_BYTES + offset_of!(Ipv4Header, fragment) as u32))?;
    check(ip.version_and_length == 0x45, Malformed)?;
    check(form & FORM_MASK == WHOLE_UDP, Malformed)?;
    let words @ [_, addresses] = need(frame.read(ETHERNET_BYTES + 4))?;
    check(Sum::of([need(frame.read(ETHERNET_BYTES))?]).plus(words).verifies(), BadChecksum)?;
    let source = ip.source.to_ne_bytes();
    if IS_SPECIAL[usize::from(source[0])] {
        // "This network", loopback, multicast and broadcast.
        cold_path();
        check(!matches!(source, [0 | 127 | 224..=239, ..] | [255, 255, 255, 255]), BadSource)?;
    }
    // Our own address would have a node talk to itself for ever.
    check(ip.source != ip.destination, BadSource)?;
    let udp_len = u32::from(ip.total_len.get()).wrapping_sub(size_of::<Ipv4Header>() as u32);
    let (payload, ports) = parse_udp::<Ipv4Header, 1>(frame, offset, udp_len, [addresses], &mut receiver)?;
    receiver.take(way_of(frame)?, payload, &Key::v4(addresses, ports));
    Ok(())
}

#[inline(always)]
fn parse_ipv6(frame: Memory<'_>, offset: u32, mut receiver: impl Receiver) -> Result<(), DropReason> {
    let ip @ Ipv6Header { source, destination, .. } = need(frame.read(ETHERNET_BYTES))?;
    check(ip.version_class_and_label[0] >> 4 == 6 && ip.next_header == UDP, Malformed)?;
    check(destination.as_v4().is_none(), Malformed)?;
    // Unspecified, loopback, multicast, and IPv4-mapped, which would pass for an IPv4 client.
    check(source.to_bits() > 1 && source.0[0] != 0xff && source.as_v4().is_none(), BadSource)?;
    check(source != destination, BadSource)?;
    let (udp_len, addresses) = (ip.payload_len.get().into(), cast([source, destination]));
    let (payload, ports) = parse_udp::<Ipv6Header, 4>(frame, offset, udp_len, addresses, &mut receiver)?;
    receiver.take(way_of(frame)?, payload, &Key::v6(addresses, ports));
    Ok(())
}

/// Returns the payload and the ports. `udp_len` is what the IP header says.
#[inline(always)]
fn parse_udp<IpHeader, const WORDS: usize>(
    frame: Memory<'_>,
    offset: u32,
    udp_len: u32,
    addresses: [u64; WORDS],
    receiver: &mut impl Receiver,
) -> Result<(Span, u32), DropReason> {
    let (payload_at, is_ipv4) = (payload_at::<IpHeader>(), WORDS == 1);
    let udp: UdpHeader = need(frame.read(payload_at - UDP_BYTES))?;
    check(u32::from(udp.len.get()) == udp_len, Malformed)?;
    // A length too short for the header wraps round, to more than any frame has.
    let len = udp_len.wrapping_sub(UDP_BYTES);
    check(len <= frame.len() - payload_at, Malformed)?;
    check(cast::<_, [u16; 2]>(udp.ports)[0] != 0, BadSource)?;
    if udp.checksum == 0 {
        check(is_ipv4, BadChecksum)?;
    } else {
        let rest_of_pseudo_header = [Be16::new(UDP.into()).0.into(), udp.len.0.into()];
        let own = [udp.ports, u32::from(udp.len.0) + u32::from(udp.checksum)];
        let headers = Sum::of(rest_of_pseudo_header).plus_short(own).plus(addresses);
        if !need(headers.plus_bytes(frame, payload_at, len))?.verifies() {
            cold_path();
            let pseudo_header = Sum::of(rest_of_pseudo_header).plus(addresses);
            check(udp.checksum == pseudo_header.fold() && receiver.accepts_partial_checksum(), BadChecksum)?;
        }
    }
    Ok((Span { offset: offset + payload_at, len }, udp.ports))
}

const fn payload_at<IpHeader>() -> u32 {
    ETHERNET_BYTES + size_of::<IpHeader>() as u32 + UDP_BYTES
}

#[inline(always)]
fn way_of(frame: Memory<'_>) -> Result<Way, DropReason> {
    need(frame.read(6)).map(|word| Way(u64::from_le(word)))
}

#[inline(always)]
fn check(holds: bool, otherwise: DropReason) -> Result<(), DropReason> {
    if holds {
        return Ok(());
    }
    cold_path();
    Err(otherwise)
}

/// Some bytes that the frame must be long enough to have.
#[inline(always)]
fn need<T>(bytes: Option<T>) -> Result<T, DropReason> {
    bytes.ok_or_else(|| {
        cold_path();
        Malformed
    })
}
