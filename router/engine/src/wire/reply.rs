//! Writes the headers of a reply in front of its payload.

use std::mem::offset_of;

use bytemuck::{Pod, cast};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, OFFLOAD_FROM_BYTES, OffloadRequest, Span};

use super::checksum::{Sum, fold_halves};
use super::endpoints::{Addresses, Endpoints};
use super::headers::{
    Be16, ETHERNET_BYTES, ETHERNET_SOURCE_OFFSET, HOP_LIMIT, IPV4, IPV6, Ipv4Header, Ipv6Header, PLAIN_IPV4, UDP,
    UDP_BYTES, UdpHeader, payload_offset,
};
use super::packet::Origin;
use super::shape::Shape;

const REQUEST_BYTES: u32 = size_of::<OffloadRequest>() as u32;

/// Where one frame goes.
#[derive(Clone, Copy)]
pub(crate) struct NextHop {
    /// The neighbour's hardware address.
    pub(crate) neighbour: Origin,
    /// The largest IP packet that may go there.
    pub(crate) mtu: u32,
}

/// Makes Ethernet frames of payloads.
#[derive(Clone, Debug)]
pub(crate) struct Framer {
    /// Our hardware address and the EtherType, as each IPv4 frame has them.
    ipv4_source: Origin,
    /// Our hardware address and the EtherType, as each IPv6 frame has them.
    ipv6_source: Origin,
    last_ipv4_id: u16,
    offloads: bool,
}

impl Framer {
    pub(crate) fn new(mac: [u8; 6]) -> Self {
        Self {
            ipv4_source: Origin::ethernet(mac, IPV4),
            ipv6_source: Origin::ethernet(mac, IPV6),
            last_ipv4_id: 0,
            offloads: false,
        }
    }

    /// Sets whether the UDP checksums of long frames are left to the NIC.
    pub(crate) fn set_offloads(&mut self, offloads: bool) {
        self.offloads = offloads;
    }

    /// Goes on with the IPv4 ids of the framer that this one replaces, because an id must not repeat soon.
    pub(crate) fn continue_ids_of(&mut self, earlier: &Self) {
        self.last_ipv4_id = earlier.last_ipv4_id;
    }

    /// Makes an Ethernet frame of `payload`, which must have this `shape`, and returns where the frame is.
    ///
    /// Returns `None`, with nothing written, if it would be longer than the MTU or would not lie in one frame of `memory`.
    #[inline(always)]
    pub(crate) fn wrap(
        &mut self,
        shape: Shape,
        memory: Memory<'_>,
        payload: Span,
        endpoints: Endpoints,
        next_hop: NextHop,
    ) -> Option<Span> {
        let udp_len = Be16::new((payload.len + UDP_BYTES) as u16);
        let udp = UdpHeader { ports: endpoints.ports.rotate_left(16), len: udp_len, checksum: 0xffff };
        match endpoints.addresses {
            Addresses::V4(template) => {
                let frame = start_frame::<Ipv4Header>(memory, payload, next_hop, self.ipv4_source)?;
                // Routers are free to fragment, so that no reply waits on path MTU discovery. For that, ids must differ.
                self.last_ipv4_id = self.last_ipv4_id.wrapping_add(1);
                let id = self.last_ipv4_id;
                let total_len = Be16::new((payload.len + UDP_BYTES + size_of::<Ipv4Header>() as u32) as u16);
                let ip = Ipv4Header {
                    version_and_length: PLAIN_IPV4,
                    service: 0,
                    total_len,
                    id,
                    fragment: 0,
                    time_to_live: HOP_LIMIT,
                    protocol: UDP,
                    checksum: !fold_halves(template.ip_sum.wrapping_add(u32::from(total_len.0) + u32::from(id))),
                    addresses: template.addresses,
                };
                let sum_headers = |lengths| Sum::of([template.udp_sum.wrapping_add(lengths)]);
                self.finish_frame(shape, memory, frame, ip, udp, sum_headers)
            }
            Addresses::V6(addresses) => {
                let [destination, source] = cast(addresses);
                let frame = start_frame::<Ipv6Header>(memory, payload, next_hop, self.ipv6_source)?;
                let ip = Ipv6Header {
                    version_class_and_label: [0x60, 0, 0, 0],
                    payload_len: udp_len,
                    next_header: UDP,
                    hop_limit: HOP_LIMIT,
                    source,
                    destination,
                };
                let protocol = Be16::new(UDP.into()).0.into();
                let sum_headers = |lengths| Sum::of([lengths, endpoints.ports, protocol]).plus(addresses);
                self.finish_frame(shape, memory, frame, ip, udp, sum_headers)
            }
        }
    }

    /// Writes the IP and UDP headers, and either computes the UDP checksum or asks the NIC to.
    ///
    /// `sum_headers` sums the UDP header and the pseudo-header, given the sum of the lengths that are to be counted.
    #[inline(always)]
    fn finish_frame<IpHeader: Pod>(
        &self,
        shape: Shape,
        memory: Memory<'_>,
        Frame { span, bytes }: Frame<'_>,
        ip: IpHeader,
        udp: UdpHeader,
        sum_headers: impl FnOnce(u32) -> Sum,
    ) -> Option<Span> {
        let payload_offset = payload_offset::<IpHeader>();
        let udp_offset = payload_offset - UDP_BYTES;
        let checksum_offset = udp_offset + offset_of!(UdpHeader, checksum) as u32;
        bytes.write(ETHERNET_BYTES, ip)?;
        bytes.write(udp_offset, udp)?;

        if shape == Shape::Any && self.offloads && span.len >= OFFLOAD_FROM_BYTES {
            // The field gets only the pseudo-header's sum, because the NIC sums UDP's own header. Adding the complement
            // of the ports takes them out again.
            let ports = udp.ports.rotate_left(16);
            bytes.write(checksum_offset, sum_headers(udp.len.0.into()).plus([u64::from(!ports)]).fold())?;
            memory.write(span.offset - REQUEST_BYTES, OffloadRequest::new(udp_offset as u16))?;
            return Some(span);
        }

        let headers = sum_headers(2 * u32::from(udp.len.0));
        let checksum = !headers.plus_bytes(shape, bytes, payload_offset, bytes.len() - payload_offset)?.fold();
        // A checksum of zero would mean that there is none, so the 0xffff stays: in ones' complement they are the same.
        if checksum != 0 {
            bytes.write(checksum_offset, checksum)?;
        }
        Some(span)
    }
}

/// An Ethernet frame that is being written.
struct Frame<'a> {
    span: Span,
    bytes: Memory<'a>,
}

/// Finds the frame around a payload, and writes its Ethernet header.
#[inline(always)]
fn start_frame<IpHeader>(memory: Memory<'_>, payload: Span, next_hop: NextHop, source: Origin) -> Option<Frame<'_>> {
    let header_len = payload_offset::<IpHeader>();
    // With offload, the kernel counts the room for a request as part of every frame.
    let start = payload.offset.checked_sub(REQUEST_BYTES + header_len)?;
    let span = Span { offset: start + REQUEST_BYTES, len: header_len + payload.len };
    if span.len - ETHERNET_BYTES > next_hop.mtu || start % FRAME_BYTES + REQUEST_BYTES + span.len > FRAME_BYTES {
        return None;
    }
    let bytes = memory.slice(span.offset, span.len)?;
    // The second word overwrites all of the first but its hardware address.
    bytes.write(0, next_hop.neighbour.0.to_le())?;
    bytes.write(ETHERNET_SOURCE_OFFSET, source.0.to_le())?;
    Some(Frame { span, bytes })
}
