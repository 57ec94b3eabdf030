//! Writes the headers of a reply in front of its payload.

use std::mem::offset_of;
use std::sync::Arc;

use bytemuck::{Pod, cast};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Span};

use super::checksum::Sum;
use super::{Be16, ETHERNET_BYTES, IPV4, IPV6, Ipv4Header, Ipv6Header, UDP, UDP_BYTES, UdpHeader, Way};
use crate::Routes;
use crate::key::Key;
use crate::routes::NextHop;

const HOP_LIMIT: u8 = 64;

/// Our end of the Ethernet link.
#[derive(Clone, Debug)]
pub struct Ethernet {
    pub(crate) routes: Arc<Routes>,
    pub(crate) framer: Framer,
}

impl Ethernet {
    /// For an interface with this address.
    pub fn new(mac: [u8; 6], routes: Arc<Routes>) -> Self {
        Self {
            routes,
            framer: Framer { as_ipv4: Way::ethernet(mac, IPV4), as_ipv6: Way::ethernet(mac, IPV6), next_id: 0 },
        }
    }

    /// Takes the place of `earlier`, and goes on with its IP ids, which must not repeat soon.
    pub(crate) fn succeed(&mut self, earlier: &Self) {
        self.framer.next_id = earlier.framer.next_id;
    }
}

/// What goes into every header.
#[derive(Clone, Debug)]
pub(crate) struct Framer {
    /// How our frames come, to whoever gets them.
    as_ipv4: Way,
    as_ipv6: Way,
    next_id: u16,
}

impl Framer {
    /// Makes an Ethernet frame of `payload`, and returns where it is. `None`, with nothing written, if it would be longer
    /// than the MTU or would not lie in one frame of `memory`.
    #[inline(always)]
    pub(crate) fn wrap(&mut self, memory: Memory<'_>, payload: Span, key: &Key, next_hop: NextHop) -> Option<Span> {
        let udp_len = Be16::new((payload.len + UDP_BYTES) as u16);
        if key.is_v6() {
            let (span, frame) = start_frame::<Ipv6Header>(memory, payload, next_hop, self.as_ipv6)?;
            let [destination, source] = cast(key.addresses);
            let ip = Ipv6Header {
                version_class_and_label: [0x60, 0, 0, 0],
                payload_len: udp_len,
                next_header: UDP,
                hop_limit: HOP_LIMIT,
                source,
                destination,
            };
            return finish_frame(frame, ip, key, udp_len, |rest| rest.plus(key.addresses)).map(|()| span);
        }
        let (span, frame) = start_frame::<Ipv4Header>(memory, payload, next_hop, self.as_ipv4)?;
        // Routers are free to fragment, so that no reply waits on path MTU discovery. For that, ids must differ.
        self.next_id = self.next_id.wrapping_add(1);
        let [destination, source] = key.v4_addresses();
        let (total_len, id) = (Be16::new((span.len - ETHERNET_BYTES) as u16), self.next_id);
        let fixed = u32::from_ne_bytes([0x45, 0, HOP_LIMIT, UDP]);
        let ip = Ipv4Header {
            version_and_length: 0x45,
            service: 0,
            total_len,
            id,
            fragment: 0,
            time_to_live: HOP_LIMIT,
            protocol: UDP,
            checksum: !Sum::fold_short([source, destination, fixed, u32::from(total_len.0) + u32::from(id)]),
            source,
            destination,
        };
        finish_frame(frame, ip, key, udp_len, |rest| rest.plus([key.addresses[0]])).map(|()| span)
    }
}

/// Finds the frame around a payload, and writes its Ethernet header.
#[inline(always)]
fn start_frame<IpHeader>(memory: Memory<'_>, payload: Span, next_hop: NextHop, us: Way) -> Option<(Span, Memory<'_>)> {
    let header_len = ETHERNET_BYTES + size_of::<IpHeader>() as u32 + UDP_BYTES;
    let span = Span { offset: payload.offset.checked_sub(header_len)?, len: header_len + payload.len };
    if span.len - ETHERNET_BYTES > next_hop.mtu || span.offset % FRAME_BYTES + span.len > FRAME_BYTES {
        return None;
    }
    let frame = memory.slice(span.offset, span.len)?;
    // The second word covers all of the first but its address.
    frame.write(0, next_hop.way.0.to_le())?;
    frame.write(6, us.0.to_le())?;
    Some((span, frame))
}

/// Writes the IP and UDP headers.
#[inline(always)]
fn finish_frame<IpHeader: Pod>(
    frame: Memory<'_>,
    ip: IpHeader,
    key: &Key,
    len: Be16,
    plus_addresses: impl FnOnce(Sum) -> Sum,
) -> Option<()> {
    let (udp_at, ports) = (ETHERNET_BYTES + size_of::<IpHeader>() as u32, key.ports.rotate_left(16));
    frame.write(ETHERNET_BYTES, ip)?;
    frame.write(udp_at, UdpHeader { ports, len, checksum: 0xffff })?;
    let payload_at = udp_at + UDP_BYTES;
    // The length is in the pseudo-header too.
    let headers = plus_addresses(Sum::of([ports, Be16::new(UDP.into()).0.into(), 2 * u32::from(len.0)]));
    // A checksum of zero would mean that there is none, so the 0xffff stays: in ones' complement they are the same.
    match !headers.plus_bytes(frame, payload_at, frame.len() - payload_at)?.fold() {
        0 => Some(()),
        checksum => frame.write(udp_at + offset_of!(UdpHeader, checksum) as u32, checksum),
    }
}
