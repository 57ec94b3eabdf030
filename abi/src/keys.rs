//! Keys on a host that is in no cluster, where the router says who owns them.
//!
//! A node makes the [gateway](crate::gateway)'s requests about keys on its [connection](crate::control), as the kind of a
//! header with the key behind it. The router sends [`OWNER`] notices there, and then raises the node's
//! [`DEPARTURES`](crate::lane::DEPARTURES).

/// A kind of header. A [`MessageHeader`](crate::record::MessageHeader) follows, with a key's owner and fence or else zeros,
/// and then the key.
pub const OWNER: u16 = 7;

/// A kind of header: the node has read one more notice.
pub const NOTICE_READ: u16 = 8;

/// The most notices that a node has unread, so that its connection always has room for the next router's welcome.
pub const WINDOW: u32 = 32;

/// The most keys and prefixes that one node can claim and watch.
pub const MAX_PER_NODE: usize = 1024;
