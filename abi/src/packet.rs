//! How the backends and the engine describe packets to each other.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable, cast};

use crate::guard;
use crate::record::IpOptions;

/// The size of a frame, which is the smallest chunk that AF_XDP allows.
pub const FRAME_BYTES: u32 = 2048;

/// The longest Ethernet frame that fits a frame after the 256 bytes that the kernel keeps for XDP.
pub const MAX_WIRE_BYTES: u32 = FRAME_BYTES - 256;

/// How far apart frames lie when a NIC may write into them. Some, such as igb, round a chunk's room down to whole KiB,
/// and so would cut every packet over 1,024 bytes in two if a chunk were only a frame.
pub const NIC_CHUNK_BYTES: u32 = 4096;

/// The size of a large buffer, for a datagram that does not fit a frame.
pub const LARGE_BYTES: u32 = 16 * 1024;

/// The largest datagram, in either direction.
pub const MAX_PAYLOAD: u16 = 16_000;

/// How many small datagrams a kernel socket holds with its default buffer, of 208 KiB. A node loses none of so few.
pub const SOCKET_PACKETS: u32 = 256;

/// Where a socket backend puts the payload within a frame or large buffer. The router uses the bytes before it.
pub const SOCKET_HEADROOM: u32 = 112;

/// The length of a VLAN tag.
pub const TAG_BYTES: u32 = 4;

/// An IP address of either family in 16 bytes: IPv4 is IPv4-mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ip(pub [u8; 16]);

impl Ip {
    /// The 12 bytes before an IPv4 address, read as little-endian, which spares most CPUs from swapping them.
    const MAPPED: u128 = 0xffff << 80;

    /// The address with these four IPv4 octets.
    #[inline]
    pub const fn v4(octets: [u8; 4]) -> Self {
        Self(((u32::from_le_bytes(octets) as u128) << 96 | Self::MAPPED).to_le_bytes())
    }

    /// The address as a number, in the order of addresses.
    #[inline]
    pub const fn to_bits(self) -> u128 {
        u128::from_be_bytes(self.0)
    }

    /// The address that is this number.
    pub const fn from_bits(bits: u128) -> Self {
        Self(bits.to_be_bytes())
    }

    /// The four octets, if this is IPv4.
    #[inline]
    pub fn as_v4(self) -> Option<[u8; 4]> {
        let [first, second] = bytemuck::cast::<_, [u64; 2]>(self).map(u64::from_le);
        let is_mapped = first == 0 && second as u32 == (Self::MAPPED >> 64) as u32;
        let octets = ((second >> 32) as u32).to_le_bytes();
        is_mapped.then_some(octets)
    }
}

impl From<IpAddr> for Ip {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl From<Ip> for IpAddr {
    #[inline]
    fn from(ip: Ip) -> Self {
        ip.as_v4().map_or(Self::V6(Ipv6Addr::from(ip.0)), Self::from)
    }
}

/// The two ends of a UDP conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    /// The client's address.
    pub peer_ip: Ip,
    /// The address of ours that the client used.
    pub local_ip: Ip,
    /// The client's port.
    pub peer_port: u16,
    /// The served port.
    pub local_port: u16,
}

impl Flow {
    /// The flow from `peer` to `local`.
    #[inline]
    pub fn new(peer: SocketAddr, local: SocketAddr) -> Self {
        Self {
            peer_ip: peer.ip().into(),
            local_ip: local.ip().into(),
            peer_port: peer.port(),
            local_port: local.port(),
        }
    }
}

impl From<Flow> for guard::Flow {
    #[inline]
    fn from(flow: Flow) -> Self {
        Self {
            source: cast(flow.peer_ip),
            destination: cast(flow.local_ip),
            ports: u32::from(flow.peer_port) << 16 | u32::from(flow.local_port),
            is_ipv4: flow.peer_ip.as_v4().is_some(),
        }
    }
}

/// Some bytes of the frame memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Where the bytes start, counted from the start of the receive area, which the send areas follow.
    pub offset: u32,
    /// How many bytes there are.
    pub len: u32,
}

/// A payload that came from a kernel socket, or is to leave through one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// The flow that the payload belongs to.
    pub flow: Flow,
    /// The interface on which a link-local IPv6 client lives, or zero.
    pub scope: u32,
    /// Where the payload lies.
    pub payload: Span,
    /// How the datagram is to be sent. Of one that was received, only the TOS is known.
    pub options: IpOptions,
    /// The index of the interface by which the datagram was received, or zero if it was sent to a group.
    pub interface: u32,
    /// Whether the kernel is to show the [`SentFrame`] that it makes of this datagram.
    pub wants_frame: bool,
}

impl Datagram {
    /// A datagram with no scope and no options.
    #[inline]
    pub fn new(flow: Flow, payload: Span) -> Self {
        Self { flow, scope: 0, payload, options: IpOptions::default(), interface: 0, wants_frame: false }
    }
}

/// How much of a [`SentFrame`] is kept, which is enough for the headers of Ethernet, a VLAN, IPv6 and UDP.
pub const SENT_FRAME_BYTES: usize = 72;

/// A frame that the kernel has made of a datagram, as one device saw it on its way out.
#[derive(Clone, Copy, Debug)]
pub struct SentFrame<'a> {
    /// The first bytes of the frame, which are not Ethernet if the device is not.
    pub start: &'a [u8],
    /// The index of the device.
    pub interface: u32,
    /// Whether the device's driver had the frame. If not, the frame had yet to pass the device's egress rules and queue.
    pub was_with_driver: bool,
}

/// What became of the datagrams at the front of a list. The rest found a socket's buffer full, and can be tried again.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub struct Written {
    /// How many datagrams the kernel took.
    pub sent: usize,
    /// How many datagrams the kernel refused for good: no route, say, or a firewall rule.
    pub failed: usize,
}
