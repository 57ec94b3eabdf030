//! What the entries of inboxes and outboxes point at.

use bytemuck::{Pod, Zeroable};

/// An event for a node. The payload, if any, follows it directly.
///
/// The router writes it over the packet's headers, which it has finished with, so that the node finds the record and
/// the start of the payload in one cache line. It is not aligned.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct EventRecord {
    /// The session's [address](crate::address::Address).
    pub session: u64,
    /// When the router took the packet in, or made the notice: nanoseconds on its `CLOCK_MONOTONIC`.
    pub arrived: u64,
    /// The client's IP address, IPv4-mapped if it is IPv4.
    pub peer_ip: [u8; 16],
    /// The client's port.
    pub peer_port: u16,
    /// The length of the payload.
    pub len: u16,
    /// One of the constants of this type. A node skips kinds that it does not know.
    pub kind: u16,
    /// For [`EventRecord::CLOSED`], the reason. Otherwise zero.
    pub detail: u16,
}

impl EventRecord {
    /// A datagram of a session that the node knows.
    pub const PACKET: u16 = 1;
    /// A new session and its first datagram.
    pub const OPENED: u16 = 2;
    /// The last event of a session. Its index is not used again until the node has released this record.
    pub const CLOSED: u16 = 3;
    /// An accepted session of a node that has left is now this node's. There is no payload.
    pub const INHERITED: u16 = 4;

    /// Why a session closed: the client fell silent.
    pub const IDLE: u16 = 1;
    /// Why a session closed: the node did not accept it in time.
    pub const NOT_ACCEPTED: u16 = 2;
}

/// A request from a node, aligned to 8 bytes.
///
/// It names its payload and need not lie next to it. It may lie in the payload's headroom, because the router reads it
/// before writing any header. Each [`SendRecord::SEND`] needs a headroom of its own until it is completed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SendRecord {
    /// The session's [address](crate::address::Address).
    pub session: u64,
    /// The offset of the payload in the node's send area.
    pub payload: u32,
    /// The length of the payload.
    pub len: u16,
    /// One of the constants of this type.
    pub kind: u16,
}

impl SendRecord {
    /// Send the payload to the session's client.
    pub const SEND: u16 = 1;
    /// Accept the session. There is no payload.
    pub const ACCEPT: u16 = 2;
    /// Close the session. There is no payload.
    pub const CLOSE: u16 = 3;
    /// As [`SendRecord::SEND`]. What a pending session's allowance does not cover is charged to the port's budget.
    pub const VOUCH: u16 = 4;
}

const _: () = assert!(size_of::<EventRecord>() == 40 && size_of::<SendRecord>() == 16);
