//! What a node and its host's *gateway* say to each other. The gateway is the node that `net64-cluster` attaches, and stands in
//! for the router in all that concerns other hosts.
//!
//! - A node's *request* is a message that holds a [`Command`](crate::command::Command) and its payload. Messages, the steps of a
//!   hand-off and changes of address have their usual kinds. A message's `number` is its reader's *listing*, from [`JOINED`].
//! - The gateway's *notice* is a message marked [`WRAPPED`](crate::record::EventRecord::WRAPPED) that holds an
//!   [`EventRecord`](crate::record::EventRecord) and its payload, which the node reads as if the router had written them.
//! - Datagrams go as [postcards](crate::command::Command::UNRELIABLE_MESSAGE), both ways.
//! - To hand one of this host's sessions to another host, a node fences it for the gateway in the taker's name, and puts the
//!   taker's address before the state.

/// The gateway's name. A node whose name starts with this is not shown to others.
pub const NAME: &str = "net64-cluster";

/// By how much a message, a postcard or a session's state may exceed [`MAX_PAYLOAD`](crate::packet::MAX_PAYLOAD).
pub const WRAPPING: u16 = 64;

/// The longest key, in bytes of UTF-8.
pub const MAX_KEY: usize = 255;

/// A request: send the payload to the client of `session`.
pub const REPLY: u16 = 100;
/// A request: take the key in the payload whenever it is free, and tell this node of its owners.
pub const CLAIM: u16 = 101;
/// A request: undo [`CLAIM`].
pub const RELEASE: u16 = 102;
/// A request: tell this node of the owners of all keys that start with the payload.
pub const WATCH: u16 = 103;
/// A request: undo [`WATCH`].
pub const UNWATCH: u16 = 104;
/// A request: tell this node once of that key's owner, even if it has none.
pub const ASK: u16 = 105;
/// A request: send the text of `net64-cluster status --json` in messages, and then an empty one.
pub const STATUS: u16 = 106;

/// A notice: the sender is the gateway from now on, and all that an earlier one said is void. Every notice below starts with a
/// [`MessageHeader`](crate::record::MessageHeader).
pub const GATEWAY_HELLO: u16 = 100;
/// A notice: that node can be reached, under that listing. Its port is in `peer_port`, and its name follows.
pub const JOINED: u16 = 101;
/// A notice: that node has left.
pub const LEFT: u16 = 102;
/// A notice: the link to the host with that number is lost, with its nodes and its sessions. None of them is mentioned again
/// until the node has released this.
pub const HOST_LOST: u16 = 103;
/// A notice: that node has read so many more of this one's messages.
pub const RECEIPT: u16 = 104;
/// A notice: the key that follows is that node's, or with zero nobody's, since that revision.
pub const OWNER: u16 = 105;
