//! What a node asks of a receive loop, which alone can change a flow table or write to an inbox.
//!
//! A lane's commands are run in order. A command may have to wait for its own node's barrier or quota, and then holds up
//! the ones behind it. It never waits for another node.
//!
//! # Fields with a second meaning
//!
//! A cluster gives some fields a second meaning. On one host the first four are always zero.
//!
//! | kind | field | who sets it | what it holds |
//! |---|---|---|---|
//! | [`FENCE`](Command::FENCE) | `number` | a node, or the [gateway](crate::gateway) | The address of the real taker, which is on another host. The giver's records name that address. `node` is then a stand-in: the gateway |
//! | [`OFFER`](Command::OFFER) | `node` | the gateway | The address of the real giver, which is on another host. The offer names that address as its sender |
//! | [`REFUSE`](Command::REFUSE) | `detail` | the gateway | Why the taker on another host did not take the session. The giver gets it as the reason in [`STAYED`](crate::record::EventRecord::STAYED) |
//! | [`UNRELIABLE_MESSAGE`](Command::UNRELIABLE_MESSAGE) | `peer_ip`, `options` | the gateway | The local address and the TOS of the packet that the message holds. They become the message's [`PacketInfo`](crate::record::PacketInfo) |
//! | [`MESSAGE`](Command::MESSAGE), as a request to the gateway | `number` | a node | The recipient's listing, from [`JOINED`](crate::gateway::JOINED), in place of the message's number |

use bytemuck::{Pod, Zeroable};

/// A request, aligned to 8 bytes. Its payload follows it directly. Fields that a kind does not name are zero.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    /// The [address](crate::address::Address) of a session. A command about a session goes by that session's lane.
    pub session: u64,
    /// The address of another node.
    pub node: u64,
    /// The number of a message or of an offer.
    pub number: u64,
    /// The command waits until this many of the lane's [barriers](crate::record::SendRecord::BARRIER) have been counted.
    pub barriers: u64,
    /// The peer's IP address, IPv4-mapped if it is IPv4.
    pub peer_ip: [u8; 16],
    /// The peer's port.
    pub peer_port: u16,
    /// The length of the payload.
    pub len: u16,
    /// What is asked: one of the constants of this type.
    pub kind: u16,
    /// For a message, the detail that its record gets. For a refusal, the reason.
    pub detail: u16,
    /// For a command that sends to the peer, the [bits](crate::record::IpOptions::to_bits) of the datagram's options.
    pub options: u16,
    /// For sending first, the node's port from which to send. Zero means its first.
    pub local_port: u16,
    /// For sending first to a link-local or multicast IPv6 peer, the index of its interface. Zero leaves the choice to the
    /// router.
    pub scope: u32,
}

impl Command {
    /// Pass the payload to `node`, as the sender's message `number` to that node. All messages for one node go by one
    /// lane: that node's index, modulo the number of lanes.
    pub const MESSAGE: u16 = 1;
    /// Send the payload to the peer, and open an accepted session with it if there is none. The command may name its
    /// [source](Self::source).
    pub const SEND_FIRST: u16 = 2;
    /// Begin to hand `session` off to `node`, and hold its packets.
    ///
    /// If `number` is not zero, the giver's records name that address as the taker. `node` may then be the giver itself,
    /// in which case the router only holds the packets.
    pub const FENCE: u16 = 3;
    /// Offer `session`, which must be fenced, with the payload as its state. If `node` is not zero, the offer names that
    /// address as the giver.
    pub const OFFER: u16 = 4;
    /// Take `session`, which came in offer `number`.
    pub const TAKE: u16 = 5;
    /// Refuse `session`, which came in offer `number`. If `detail` is not zero, it is the reason that the giver gets.
    pub const REFUSE: u16 = 6;
    /// Close `session`, whose hand-off this node has begun.
    pub const CLOSE: u16 = 7;
    /// Send the payload to the peer, if that is the address that `session` last roamed to. The peer is sent at most three
    /// times what came from it.
    pub const CHALLENGE: u16 = 8;
    /// Move `session` to the peer, if that is the address that it last roamed to.
    pub const CONFIRM: u16 = 9;
    /// Call off the hand-off of `session` that this node has begun.
    pub const RESUME: u16 = 10;
    /// Pass the payload to `node` as a message that has no number and gets no receipt. It stays in order with the other
    /// messages, and is dropped if it would have to wait.
    pub const UNRELIABLE_MESSAGE: u16 = 11;
}

impl Command {
    /// The address of the router's host from which to send first, IPv4-mapped if it is IPv4. It lies in the fields `session`
    /// and `node`. Zeros leave the choice to the router.
    pub fn source(&self) -> [u8; 16] {
        bytemuck::cast([self.session, self.node])
    }

    /// This command with another [source](Self::source).
    #[must_use]
    pub fn with_source(self, source: [u8; 16]) -> Self {
        let [session, node] = bytemuck::cast(source);
        Self { session, node, ..self }
    }
}

const _: () = assert!(size_of::<Command>() == 64);
