//! Writes the headers of a reply in front of its payload.

use bytemuck::{Pod, cast};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Flow, Span};

use super::checksum::Sum;
use super::{ETHERNET_BYTES, EthernetHeader, IPV4, IPV6, Ipv4Header, Ipv6Header, UDP, UDP_BYTES, UdpHeader};

const HOP_LIMIT: u8 = 64;

/// Our end of the Ethernet link.
#[derive(Clone, Copy, Debug)]
pub struct Ethernet {
    mac: [u8; 6],
    mtu: u32,
    next_id: u16,
}

impl Ethernet {
    /// For an interface with this address and MTU.
    pub fn new(mac: [u8; 6], mtu: u32) -> Self {
        Self { mac, mtu, next_id: 0 }
    }

    /// Makes an Ethernet frame of `payload`, and returns where it is. `None` if it is longer than the MTU or does not
    /// lie in one frame, which leaves it to the kernel to send.
    #[inline(always)]
    pub(crate) fn wrap(&mut self, memory: Memory<'_>, payload: Span, flow: &Flow, next_hop: [u8; 6]) -> Option<Span> {
        let udp_len = payload.len + UDP_BYTES;
        let (Some(source), Some(destination)) = (flow.local_ip.as_v4(), flow.peer_ip.as_v4()) else {
            let ip = Ipv6Header {
                version_class_and_label: [0x60, 0, 0, 0],
                payload_len: (udp_len as u16).to_be_bytes(),
                next_header: UDP,
                hop_limit: HOP_LIMIT,
                source: flow.local_ip.0,
                destination: flow.peer_ip.0,
            };
            let addresses = Sum::default().plus_words::<u64, 4>(cast([ip.source, ip.destination]));
            return self.write(memory, payload, flow, addresses, (next_hop, IPV6, ip));
        };
        // Nothing here learns a path's MTU, so routers must be free to fragment, and for that ids must differ.
        self.next_id = self.next_id.wrapping_add(1);
        let mut ip = Ipv4Header {
            version_and_length: 0x45,
            service: 0,
            total_len: ((udp_len + size_of::<Ipv4Header>() as u32) as u16).to_be_bytes(),
            id: self.next_id.to_be_bytes(),
            fragment: [0, 0],
            time_to_live: HOP_LIMIT,
            protocol: UDP,
            checksum: 0,
            source,
            destination,
        };
        ip.checksum = !Sum::default().plus_words::<u32, 5>(cast(ip)).fold();
        let addresses = Sum::default().plus(cast::<_, u64>([source, destination]));
        self.write(memory, payload, flow, addresses, (next_hop, IPV4, ip))
    }

    #[inline(always)]
    fn write<IpHeader: Pod>(
        &self,
        memory: Memory<'_>,
        payload: Span,
        flow: &Flow,
        addresses: Sum,
        (next_hop, kind, ip): ([u8; 6], [u8; 2], IpHeader),
    ) -> Option<Span> {
        let udp_at = ETHERNET_BYTES + size_of::<IpHeader>() as u32;
        let header_len = udp_at + UDP_BYTES;
        let span = Span { offset: payload.offset.checked_sub(header_len)?, len: header_len + payload.len };
        if span.len - ETHERNET_BYTES > self.mtu || span.offset % FRAME_BYTES + span.len > FRAME_BYTES {
            return None;
        }
        let frame = memory.slice(span.offset, span.len)?;

        let mut udp = UdpHeader {
            source_port: flow.local_port.to_be_bytes(),
            destination_port: flow.peer_port.to_be_bytes(),
            len: ((payload.len + UDP_BYTES) as u16).to_be_bytes(),
            checksum: 0,
        };
        let headers = Sum::of_protocol_and_len(udp.len).plus_sum(addresses).plus(cast::<_, u64>(udp));
        // Zero would mean "no checksum", and 0xffff is the same number in ones' complement.
        udp.checksum = match !headers.plus_bytes(frame.slice(header_len, payload.len)?).fold() {
            0 => 0xffff,
            checksum => checksum,
        };
        frame.write(0, EthernetHeader { destination: next_hop, source: self.mac, kind })?;
        frame.write(ETHERNET_BYTES, ip)?;
        frame.write(udp_at, udp)?;
        Some(span)
    }
}
