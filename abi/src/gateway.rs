//! What a node and its host's *gateway* say to each other. The gateway is the node that `net64-cluster` attaches. It
//! stands in for the router in all that concerns other hosts.
//!
//! - A node's *request* is a message that holds a [`Command`](crate::command::Command) and its payload. Messages, the
//!   steps of a hand-off and changes of address have their usual kinds. In a request to pass a message on, `number` is
//!   the recipient's *listing*, which the node has from [`JOINED`].
//! - The gateway's *notice* is a message marked [`WRAPPED`](crate::record::EventRecord::WRAPPED). It holds an
//!   [`EventRecord`](crate::record::EventRecord) and its payload, which the node reads as if the router had written them.
//! - Clients' datagrams go as [unreliable messages](crate::command::Command::UNRELIABLE_MESSAGE), in both directions.
//! - To hand one of this host's sessions to another host, a node fences it with the gateway as the
//!   [stand-in](crate::command#fields-with-a-second-meaning) for the taker, and puts the taker's address before the state.
//!
//! The constants below are the kinds that only requests and notices have. The payload of each such notice starts with a
//! [`MessageHeader`](crate::record::MessageHeader), whose `node` and `number` are named here.

/// The gateway's name. A node whose name starts with this is not shown to others.
pub const NAME: &str = "net64-cluster";

/// By how many bytes a message or a session's state may exceed [`MAX_PAYLOAD`](crate::packet::MAX_PAYLOAD), so that a
/// request or a notice can hold a payload of the full length.
pub const WRAPPING: u16 = 64;

/// The length of the longest key, in bytes of UTF-8.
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
/// A request: tell this node once who owns the key in the payload, even if nobody does.
pub const ASK: u16 = 105;
/// A request: send the text of `net64-cluster status --json` in messages, and then an empty one.
pub const STATUS: u16 = 106;

/// A notice: the sender is the gateway from now on, and all that an earlier gateway said is void.
pub const GATEWAY_HELLO: u16 = 100;
/// A notice: `node` can be reached, under the listing `number`. Its port is in the record's `peer_port`, and its name
/// follows the header.
pub const JOINED: u16 = 101;
/// A notice: `node` has left.
pub const LEFT: u16 = 102;
/// A notice: the link to host `number` is lost, and so are that host's nodes and sessions. None of them is mentioned
/// again until the node has released this notice.
pub const HOST_LOST: u16 = 103;
/// A notice: `node` has read `number` more of this node's messages.
pub const RECEIPT: u16 = 104;
/// A notice: `node` has owned the key that follows the header since etcd's revision `number`. If `node` is zero, the key
/// has no owner.
pub const OWNER: u16 = 105;
