//! Finds the flow of a packet that is a fragment, or has IP options or extension headers.

use crate::frame::Frame;
use crate::guard::Flow;
use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, Ethernet, Ip, Ipv4, Ipv6, PROTOCOL_UDP};

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

/// How many extension headers are stepped over. A well-formed packet has at most five of these kinds.
const MAX_EXTENSIONS: usize = 6;

/// Which part of its datagram a packet is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    FirstFragment,
    LaterFragment,
}

impl Part {
    #[inline(always)]
    fn new(offset: u16, more_follows: bool) -> Self {
        match (offset, more_follows) {
            (0, false) => Self::Whole,
            (0, true) => Self::FirstFragment,
            _ => Self::LaterFragment,
        }
    }
}

pub struct Packet {
    /// The ports are zero if the packet has no UDP header that can be found.
    pub flow: Flow,
    pub part: Part,
    /// The number that the fragments of one datagram share.
    pub identification: u32,
}

/// Whether a frame may be UDP, and is a fragment or has IP options or extension headers. Every packet is asked this.
#[inline(always)]
pub fn is_unusual(frame: &Frame<'_>) -> bool {
    match frame.ethernet().map(|ethernet| ethernet.ether_type) {
        Some(ETHER_TYPE_IPV4) => frame.udp_over_ipv4().is_some_and(|headers| {
            headers.ip.protocol == PROTOCOL_UDP && !(headers.ip.precedes_udp() && headers.ip.is_whole())
        }),
        Some(ETHER_TYPE_IPV6) => frame.udp_over_ipv6().is_some_and(|headers| is_extension(headers.ip.next_header)),
        _ => false,
    }
}

#[inline(always)]
fn is_extension(protocol: u8) -> bool {
    matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
}

impl Packet {
    /// Reads a frame that [`is_unusual`]. Returns `None` if it cannot be part of a datagram.
    #[inline(always)]
    pub fn read(frame: &Frame<'_>) -> Option<Self> {
        match frame.ethernet()?.ether_type {
            ETHER_TYPE_IPV4 => Some(Self::of_ipv4(frame, &frame.udp_over_ipv4()?.ip)),
            _ => Self::of_ipv6(frame, &frame.udp_over_ipv6()?.ip),
        }
    }

    #[inline(always)]
    fn of_ipv4(frame: &Frame<'_>, ip: &Ipv4) -> Self {
        let flags_and_offset = u16::from_be_bytes(ip.flags_and_offset);
        let part = Part::new(flags_and_offset & 0x1fff, flags_and_offset & 0x2000 != 0);
        let udp_at = size_of::<Ethernet>() as u32 + 4 * u32::from(ip.version_and_header_len & 0xf);
        let ports = if part == Part::LaterFragment { 0 } else { ports_at(frame, udp_at) };

        let flow = Flow { source: ip.source(), destination: ip.destination(), ports, is_ipv4: true };
        Self { flow, part, identification: u16::from_be_bytes(ip.identification).into() }
    }

    #[inline(always)]
    fn of_ipv6(frame: &Frame<'_>, ip: &Ipv6) -> Option<Self> {
        let flow = Flow { source: ip.source(), destination: ip.destination(), ports: 0, is_ipv4: false };
        let mut packet = Self { flow, part: Part::Whole, identification: 0 };
        let mut protocol = ip.next_header;
        let mut at = (size_of::<Ethernet>() + size_of::<Ipv6>()) as u32;

        for _ in 0..MAX_EXTENSIONS {
            let Some([next, units, high, low, identification @ ..]) = frame.eight_bytes_at(at) else { break };
            if protocol == FRAGMENT {
                packet.part = Part::new(u16::from_be_bytes([high, low]) >> 3, low & 1 != 0);
                packet.identification = u32::from_ne_bytes(identification);
                if packet.part == Part::LaterFragment {
                    return (next == PROTOCOL_UDP || is_extension(next)).then_some(packet);
                }
                at += 8;
            } else {
                at += 8 + 8 * u32::from(units);
            }

            protocol = next;
            if !is_extension(protocol) {
                break;
            }
        }

        if protocol == PROTOCOL_UDP {
            packet.flow.ports = ports_at(frame, at);
        }
        Some(packet)
    }
}

/// The ports of the UDP header at this offset, as a [`Flow`] has them, or zero if the frame ends too soon.
#[inline(always)]
fn ports_at(frame: &Frame<'_>, offset: u32) -> u32 {
    frame.eight_bytes_at(offset).map_or(0, |[a, b, c, d, ..]| u32::from_be_bytes([a, b, c, d]))
}
