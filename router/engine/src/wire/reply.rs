//! Writes the headers of a reply in front of its payload.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, cast};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Span, TAG_BYTES};

use super::checksum::{Sum, fold_halves};
use super::endpoints::{Addresses, Endpoints};
use super::headers::{
    Be16, ETHERNET_BYTES, ETHERNET_SOURCE_OFFSET, IPV4, IPV6, Ipv4Header, Ipv6Header, UDP, UDP_BYTES, UdpHeader,
    payload_offset,
};
use super::kernel_headers::KernelHeaders;
use super::shape::Shape;
use crate::ethernet::Ethernet;

/// Makes Ethernet frames of payloads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Framer {
    /// Our hardware address and the EtherType, as each IPv4 frame has them.
    ipv4_source: u64,
    /// Our hardware address and the EtherType, as each IPv6 frame has them.
    ipv6_source: u64,
    last_ipv4_id: u16,
    mtu: u32,
}

impl Framer {
    /// Makes frames for this device from now on.
    pub(crate) fn set_device(&mut self, ethernet: Ethernet) {
        let [a, b, c, d, e, f] = ethernet.mac;
        let source = |[high, low]: [u8; 2]| cast([a, b, c, d, e, f, high, low]);
        self.ipv4_source = source(IPV4);
        self.ipv6_source = source(IPV6);
        self.mtu = ethernet.mtu;
    }

    /// Whether a payload of this length could be framed, if its path is as wide as the device.
    pub(crate) fn could_wrap(&self, len: u16, is_v6: bool) -> bool {
        let headers = if is_v6 { payload_offset::<Ipv6Header>() } else { payload_offset::<Ipv4Header>() };
        let frame_len = headers + u32::from(len);
        frame_len - ETHERNET_BYTES <= self.mtu && TAG_BYTES + frame_len <= FRAME_BYTES
    }

    /// Makes an Ethernet frame of `payload`, which must have this `shape`, and returns where the frame is.
    ///
    /// Returns `None`, with nothing written, if it would not lie in one frame of `memory`.
    #[inline(always)]
    pub(crate) fn wrap(
        &mut self,
        shape: Shape,
        memory: Memory<'_>,
        payload: Span,
        endpoints: Endpoints,
        headers: KernelHeaders,
        ecn: u8,
    ) -> Option<Span> {
        let udp_len = Be16::new((payload.len + UDP_BYTES) as u16);
        let udp = UdpHeader { ports: endpoints.ports.rotate_left(16), len: udp_len, checksum: 0xffff };
        match endpoints.addresses {
            Addresses::V4(template) => {
                let frame = start_frame::<Ipv4Header>(memory, payload, headers, self.ipv4_source)?;
                // Routers may fragment a reply that the kernel gave no DF bit. For that, ids must differ.
                self.last_ipv4_id = self.last_ipv4_id.wrapping_add(1);
                let id = self.last_ipv4_id;
                let total_len = Be16::new((payload.len + UDP_BYTES + size_of::<Ipv4Header>() as u32) as u16).0;
                let version_and_tos = u16::from_ne_bytes(headers.pair()) | Be16::new(ecn.into()).0;
                let [fragment, ttl_and_protocol]: [u16; 2] = cast(headers.word);

                let varying = [version_and_tos, total_len, id, fragment, ttl_and_protocol];
                let checksum = !fold_halves(template.ip_sum + varying.into_iter().map(u32::from).sum::<u32>());
                let start = [version_and_tos, total_len, id, fragment, ttl_and_protocol, checksum];
                let ip = Ipv4Words { start, addresses: template.addresses };
                let sum_headers = |lengths| Sum::of([template.udp_sum.wrapping_add(lengths)]);
                finish_frame(shape, frame, ip, udp, sum_headers)
            }
            Addresses::V6(addresses) => {
                let [destination, source] = cast(addresses);
                let frame = start_frame::<Ipv6Header>(memory, payload, headers, self.ipv6_source)?;
                let [next_header, hop_limit] = headers.pair();
                let ip = Ipv6Header {
                    version_class_and_label: cast(headers.word | u32::from_ne_bytes([0, ecn << 4, 0, 0])),
                    payload_len: udp_len,
                    next_header,
                    hop_limit,
                    source,
                    destination,
                };
                let protocol = Be16::new(UDP.into()).0.into();
                let sum_headers = |lengths| Sum::of([lengths, endpoints.ports, protocol]).plus(addresses);
                finish_frame(shape, frame, ip, udp, sum_headers)
            }
        }
    }
}

/// Writes the IP and UDP headers, with the UDP checksum.
///
/// `sum_headers` sums the UDP header and the pseudo-header, given the sum of the lengths that are to be counted.
#[inline(always)]
fn finish_frame<IpHeader: Pod>(
    shape: Shape,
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

    let headers = sum_headers(2 * u32::from(udp.len.0));
    let checksum = !headers.plus_bytes(shape, bytes, payload_offset, bytes.len() - payload_offset)?.fold();
    // A checksum of zero would mean that there is none, so the 0xffff stays: in ones' complement they are the same.
    if checksum != 0 {
        bytes.write(checksum_offset, checksum)?;
    }
    Some(span)
}

/// Puts a VLAN tag into a frame that a [`Framer`] has made, and returns where the frame then is.
pub(crate) fn insert_tag(memory: Memory<'_>, frame: Span, tag: [u8; 4]) -> Option<Span> {
    let addresses: [u8; 12] = memory.read(frame.offset)?;
    let offset = frame.offset.checked_sub(TAG_BYTES)?;
    memory.write(offset, addresses)?;
    memory.write(offset + size_of_val(&addresses) as u32, tag)?;
    Some(Span { offset, len: frame.len + TAG_BYTES })
}

/// An [`Ipv4Header`] as the 16-bit words that its checksum covers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Ipv4Words {
    start: [u16; 6],
    addresses: u64,
}

/// An Ethernet frame that is being written.
struct Frame<'a> {
    span: Span,
    bytes: Memory<'a>,
}

/// Finds the frame around a payload, and writes its Ethernet header.
#[inline(always)]
fn start_frame<IpHeader>(memory: Memory<'_>, payload: Span, headers: KernelHeaders, source: u64) -> Option<Frame<'_>> {
    let header_len = payload_offset::<IpHeader>();
    // Every frame has room for a tag, which is put in later if the interface is a VLAN.
    let start = payload.offset.checked_sub(TAG_BYTES + header_len)?;
    let span = Span { offset: start + TAG_BYTES, len: header_len + payload.len };
    if start % FRAME_BYTES + TAG_BYTES + span.len > FRAME_BYTES {
        return None;
    }
    let bytes = memory.slice(span.offset, span.len)?;
    // The second word overwrites all of the first but its hardware address.
    bytes.write(0, headers.next_hop_and_pair)?;
    bytes.write(ETHERNET_SOURCE_OFFSET, source)?;
    Some(Frame { span, bytes })
}
