//! Writes the headers of a reply in front of its payload.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytemuck::{Pod, cast};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Flow, Span};

use super::checksum::Sum;
use super::{ETHERNET_BYTES, EthernetHeader, IPV4, IPV6, Ipv4Header, Ipv6Header, UDP, UDP_BYTES, UdpHeader, Way};
use crate::Routes;

const HOP_LIMIT: u8 = 64;

/// Our end of the Ethernet link.
#[derive(Clone, Debug)]
pub struct Ethernet {
    mac: [u8; 6],
    routes: Arc<Routes>,
    next_id: u16,
}

/// Where one frame goes.
#[derive(Clone, Copy)]
pub(crate) struct Hop {
    mac: [u8; 6],
    mtu: u32,
}

impl Ethernet {
    /// For an interface with this address.
    pub fn new(mac: [u8; 6], routes: Arc<Routes>) -> Self {
        Self { mac, routes, next_id: 0 }
    }

    /// Takes the place of `earlier`, and goes on with its IP ids, which must not repeat soon.
    pub(crate) fn succeed(&mut self, earlier: &Self) {
        self.next_id = earlier.next_id;
    }

    /// The hop that the kernel would choose, or `None` if that is for the kernel to find out.
    #[inline(always)]
    pub(crate) fn hop(&self, flow: &Flow, way: Way, route_hint: &AtomicU32) -> Option<Hop> {
        let route = self.routes.find(flow, route_hint)?;
        Some(Hop { mac: route.next_hop.or(way.sender())?, mtu: route.mtu })
    }

    /// Makes an Ethernet frame of `payload`, and returns where it is. `None` if it is longer than the MTU or does not
    /// lie in one frame, which leaves it to the kernel to send.
    #[inline(always)]
    pub(crate) fn wrap(&mut self, memory: Memory<'_>, payload: Span, flow: &Flow, next_hop: Hop) -> Option<Span> {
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
        // Routers are free to fragment, so that no reply waits on path MTU discovery. For that, ids must differ.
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
        (next_hop, kind, ip): (Hop, [u8; 2], IpHeader),
    ) -> Option<Span> {
        let udp_at = ETHERNET_BYTES + size_of::<IpHeader>() as u32;
        let header_len = udp_at + UDP_BYTES;
        let span = Span { offset: payload.offset.checked_sub(header_len)?, len: header_len + payload.len };
        if span.len - ETHERNET_BYTES > next_hop.mtu || span.offset % FRAME_BYTES + span.len > FRAME_BYTES {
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
        frame.write(0, EthernetHeader { destination: next_hop.mac, source: self.mac, kind })?;
        frame.write(ETHERNET_BYTES, ip)?;
        frame.write(udp_at, udp)?;
        Some(span)
    }
}
