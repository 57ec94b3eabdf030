//! What a node asks of a receive loop, which alone can change a flow table or write to an inbox.
//!
//! A lane's commands are run in order. One waits, and holds up the rest, only for its own node's barrier or quota, never
//! for another node.

use bytemuck::{Pod, Zeroable};

/// A request, aligned to 8 bytes. Its payload follows it directly. Fields that a kind does not name are zero.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    /// A session's [address](crate::address::Address). Its commands go by its own lane.
    pub session: u64,
    /// Another node's.
    pub node: u64,
    /// Of a message or an offer.
    pub number: u64,
    /// The command waits until so many of the lane's [barriers](crate::record::SendRecord::BARRIER) have been counted.
    pub barriers: u64,
    /// An IP address, IPv4-mapped if it is IPv4.
    pub peer_ip: [u8; 16],
    /// Its port.
    pub peer_port: u16,
    /// The length of the payload.
    pub len: u16,
    /// One of the constants of this type.
    pub kind: u16,
    /// What a message's record gets as its detail, or why an offer is refused.
    pub detail: u16,
    /// Zeros.
    pub unused: [u16; 4],
}

impl Command {
    /// Pass the payload to `node`, as message `number` to it. All for one node go by the lane that is its index, modulo
    /// the lanes.
    pub const MESSAGE: u16 = 1;
    /// Send the payload to the peer, and open an accepted session with it if there is none.
    pub const SEND_FIRST: u16 = 2;
    /// Begin to hand `session` off to `node`. With a `number`, the giver's records name that address as the taker, and `node` may
    /// be the giver itself, which then only has the packets held.
    pub const FENCE: u16 = 3;
    /// Offer `session`, which is fenced, with the payload as its state. With a `node`, the offer names that as the giver.
    pub const OFFER: u16 = 4;
    /// Take `session`, which came in offer `number`.
    pub const TAKE: u16 = 5;
    /// Refuse it. With a `detail`, that is the reason that the giver gets.
    pub const REFUSE: u16 = 6;
    /// Close `session`, whose hand-off this node has begun.
    pub const CLOSE: u16 = 7;
    /// Send the payload to the peer, if that is where `session` last roamed to, within three times what came from there.
    pub const CHALLENGE: u16 = 8;
    /// Move `session` to the peer, on the same condition.
    pub const CONFIRM: u16 = 9;
    /// Call off the hand-off of `session` that this node has begun.
    pub const RESUME: u16 = 10;
    /// A message with no number and no receipt. It keeps its place among the messages, and is dropped if it would have to wait.
    pub const UNRELIABLE_MESSAGE: u16 = 11;
}

const _: () = assert!(size_of::<Command>() == 64);
