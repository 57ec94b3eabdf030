//! Checks an Ethernet frame that no kernel has checked, and finds its UDP payload.
//!
//! The frame's addresses need no check, because it is delivered only to a session whose flow the kernel has let in.

use std::hint::cold_path;
use std::mem::offset_of;

use net64_abi::memory::Memory;
use net64_abi::packet::Span;

use super::checksum::Sum;
use super::headers::{
    Be16, ETHER_TYPE_OFFSET, ETHERNET_BYTES, IPV4, IPV6, Ipv4Header, Ipv6Header, PLAIN_IPV4, UDP, UDP_BYTES, UdpHeader,
    payload_offset,
};
use super::packet::Origin;
use super::shape::{LONG_PAYLOAD, Shape};
use crate::counters::DropReason::{self, BadChecksum, Malformed};
use crate::flow_key::FlowKey;

/// Takes the result of parsing a frame. The parser calls this instead of returning the result, so that the compiler makes
/// a copy of the sink's code for each IP family.
pub(crate) trait Sink {
    /// Decides whether to take a packet whose UDP checksum holds just the pseudo-header's sum. Its sender meant a NIC to
    /// finish the checksum, and a virtual NIC did not.
    fn accept_partial_checksum(&mut self) -> bool;

    /// Takes a frame that is sound.
    fn take(self, origin: Origin, payload: Span, key: &FlowKey);
}

/// Whether the frame has the shape [`Shape::ShortIpv4`], and is long enough for its headers.
#[inline(always)]
pub(crate) fn is_short_ipv4(memory: Memory<'_>, span: Span) -> bool {
    span.len.wrapping_sub(payload_offset::<Ipv4Header>()) < LONG_PAYLOAD
        && memory.slice(span.offset, span.len).and_then(|frame| frame.read(ETHER_TYPE_OFFSET))
            == Some(u16::from_ne_bytes(IPV4))
}

/// Parses the frame at `span`, which must have this `shape`. Lengths come from the headers, since short frames are padded.
#[inline(always)]
pub(crate) fn parse(shape: Shape, memory: Memory<'_>, span: Span, sink: impl Sink) -> Result<(), DropReason> {
    let frame = need(memory.slice(span.offset, span.len))?;
    check(frame.len() >= payload_offset::<Ipv4Header>(), Malformed)?;
    let ether_type: u16 = need(frame.read(ETHER_TYPE_OFFSET))?;
    if shape == Shape::ShortIpv4 || ether_type == u16::from_ne_bytes(IPV4) {
        return parse_ipv4(shape, frame, span.offset, sink);
    }
    check(ether_type == u16::from_ne_bytes(IPV6), Malformed)?;
    parse_ipv6(shape, frame, span.offset, sink)
}

#[inline(always)]
fn parse_ipv4(shape: Shape, frame: Memory<'_>, offset: u32, mut sink: impl Sink) -> Result<(), DropReason> {
    // One comparison checks the flag for more fragments, the fragment's offset and the protocol.
    const FORM_MASK: u32 = u32::from_ne_bytes([0x3f, 0xff, 0, 0xff]);
    const WHOLE_UDP: u32 = u32::from_ne_bytes([0, 0, 0, UDP]);
    let ip: Ipv4Header = need(frame.read(ETHERNET_BYTES))?;
    let form: u32 = need(frame.read(ETHERNET_BYTES + offset_of!(Ipv4Header, fragment) as u32))?;
    check(ip.version_and_length == PLAIN_IPV4, Malformed)?;
    // The header's 20 bytes are summed as 4 and twice 8, of which the last are the two addresses.
    let first_bytes: u32 = need(frame.read(ETHERNET_BYTES))?;
    let [middle_bytes, addresses] = need(frame.read(ETHERNET_BYTES + 4))?;
    check(Sum::of([first_bytes]).plus([middle_bytes, addresses]).verifies(), BadChecksum)?;
    check(form & FORM_MASK == WHOLE_UDP, Malformed)?;
    let udp_len = ip.total_len.get().wrapping_sub(size_of::<Ipv4Header>() as u16);
    let (payload, ports) = parse_udp::<Ipv4Header, 1>(shape, frame, offset, udp_len, [addresses], &mut sink)?;
    sink.take(Origin::steered(ip.service), payload, &FlowKey::v4(addresses, ports));
    Ok(())
}

#[inline(always)]
fn parse_ipv6(shape: Shape, frame: Memory<'_>, offset: u32, mut sink: impl Sink) -> Result<(), DropReason> {
    let ip: Ipv6Header = need(frame.read(ETHERNET_BYTES))?;
    check(ip.version_class_and_label[0] >> 4 == 6 && ip.next_header == UDP, Malformed)?;
    let udp_len = ip.payload_len.get();
    let addresses = need(frame.read(ETHERNET_BYTES + offset_of!(Ipv6Header, source) as u32))?;
    let (payload, ports) = parse_udp::<Ipv6Header, 4>(shape, frame, offset, udp_len, addresses, &mut sink)?;
    let traffic_class = (u32::from_be_bytes(ip.version_class_and_label) >> 20) as u8;
    sink.take(Origin::steered(traffic_class), payload, &FlowKey::v6(addresses, ports));
    Ok(())
}

/// Checks the UDP header and checksum, and returns the payload and the ports. `udp_len` is what the IP header says.
#[inline(always)]
fn parse_udp<IpHeader, const WORDS: usize>(
    shape: Shape,
    frame: Memory<'_>,
    offset: u32,
    udp_len: u16,
    addresses: [u64; WORDS],
    sink: &mut impl Sink,
) -> Result<(Span, u32), DropReason> {
    let payload_at = payload_offset::<IpHeader>();
    let is_ipv4 = WORDS == 1;
    let udp = need(frame.slice(payload_at - UDP_BYTES, UDP_BYTES))?;
    let field = |at: usize| need(udp.read::<u16>(at as u32));
    let stated_len = Be16(field(offset_of!(UdpHeader, len))?);
    check(stated_len.get() == udp_len, Malformed)?;
    // A length too short for its header has wrapped round, or does now, to more than any frame has.
    let len = u32::from(udp_len.wrapping_sub(UDP_BYTES as u16));
    check(len <= frame.len() - payload_at, Malformed)?;
    let checksum = field(offset_of!(UdpHeader, checksum))?;
    if checksum == 0 {
        check(is_ipv4, BadChecksum)?;
    } else {
        let rest_of_pseudo_header = Sum::of([Be16::new(UDP.into()).0.into(), stated_len.0.into()]);
        let headers = rest_of_pseudo_header.plus(addresses).plus([need(udp.read(0))?]);
        if !need(headers.plus_bytes(shape, frame, payload_at, len))?.verifies() {
            cold_path();
            let pseudo_header = rest_of_pseudo_header.plus(addresses);
            check(checksum == pseudo_header.fold() && sink.accept_partial_checksum(), BadChecksum)?;
        }
    }
    Ok((Span { offset: offset + payload_at, len }, need(udp.read(0))?))
}

#[inline(always)]
fn check(holds: bool, otherwise: DropReason) -> Result<(), DropReason> {
    if holds {
        return Ok(());
    }
    cold_path();
    Err(otherwise)
}

/// Unwraps bytes that a sound frame is long enough to have.
#[inline(always)]
fn need<T>(bytes: Option<T>) -> Result<T, DropReason> {
    bytes.ok_or_else(|| {
        cold_path();
        Malformed
    })
}
