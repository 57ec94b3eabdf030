//! The description that comes before each captured packet.

use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable};
use net64_abi::packet::Flow;

/// The longest message on a capture's socket. Any one packet fits.
pub(crate) const MESSAGE_BYTES: usize = 32 << 10;

/// The length of the Ethernet, IP and UDP headers together.
const IPV4_HEADERS_BYTES: u32 = 42;
const IPV6_HEADERS_BYTES: u32 = 62;

/// Which way a packet went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    Inbound,
    Outbound,
}

/// What comes before a packet's bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    /// When the packet was copied, in nanoseconds since 1970.
    pub time: u64,
    /// The packet's addresses and ports. They are zeros as far as a frame's headers make no sense.
    flow: Flow,
    /// The length of the frame, or else of the payload.
    pub len: u32,
    /// How many of those bytes follow.
    captured: u32,
    is_outbound: u16,
    is_frame: u16,
}

impl Head {
    /// Describes an Ethernet frame of `len` bytes.
    pub(crate) fn of_frame(time: u64, direction: Direction, flow: Flow, len: u32) -> Self {
        Self { is_frame: 1, ..Self::of_payload(time, direction, flow, len) }
    }

    /// Describes a payload of `len` bytes that took a kernel socket.
    pub(crate) fn of_payload(time: u64, direction: Direction, flow: Flow, len: u32) -> Self {
        let is_outbound = (direction == Direction::Outbound).into();
        Self { time, flow, len, captured: 0, is_outbound, is_frame: 0 }
    }

    /// Returns this head for a copy of at most `snap` of the packet's bytes.
    pub(crate) fn snapped_to(self, snap: u32) -> Self {
        Self { captured: self.len.min(snap), ..self }
    }

    /// Returns how many of the packet's bytes follow this head.
    pub(crate) fn captured_len(&self) -> usize {
        self.captured as usize
    }

    /// Returns which way the packet went.
    pub fn direction(&self) -> Direction {
        if self.is_outbound == 0 { Direction::Inbound } else { Direction::Outbound }
    }

    /// Returns whether the packet's bytes are an Ethernet frame. If it took a kernel socket, they are only the payload.
    pub fn is_frame(&self) -> bool {
        self.is_frame != 0
    }

    /// Returns the packet's length with Ethernet, IP and UDP headers.
    pub fn wire_len(&self) -> u32 {
        let headers = if self.flow.peer_ip.as_v4().is_some() { IPV4_HEADERS_BYTES } else { IPV6_HEADERS_BYTES };
        if self.is_frame() { self.len } else { self.len.saturating_add(headers) }
    }

    /// Returns the packet's source and its destination.
    pub fn ends(&self) -> [SocketAddr; 2] {
        let Flow { peer_ip, local_ip, peer_port, local_port } = self.flow;
        let peer = SocketAddr::new(peer_ip.into(), peer_port);
        let local = SocketAddr::new(local_ip.into(), local_port);
        if self.direction() == Direction::Inbound { [peer, local] } else { [local, peer] }
    }
}
