//! What a node is told.

use std::fmt;
use std::net::SocketAddr;

use net64_abi::address::Address;

/// One client's conversation with this node, named by its 64-bit Net64 address.
///
/// It is safe to keep: once the session has closed, it names nobody. A client that comes back gets a new one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Session(pub(crate) Address);

impl Session {
    /// The Net64 address.
    pub const fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The session with this Net64 address. If there is none, sends to it fail with
    /// [`SendError::Closed`](crate::SendError::Closed).
    pub const fn from_bits(bits: u64) -> Self {
        Self(Address::from_bits(bits))
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that happened to a session. Each session's events come in order: `Opened` or `Inherited`, packets, `Closed`.
///
/// `peer` is always the client's real address. An IPv4 client has an IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants' docs cover their fields")]
pub enum Event<'a> {
    /// A new client has sent its first packet, which is the next event unless it has gone stale. The session is pending.
    #[non_exhaustive]
    Opened { session: Session, peer: SocketAddr },
    /// Another node of the pool has left, and this one has been given an accepted session of it, though none of its
    /// state. It happens only where the router was told that the pool inherits.
    #[non_exhaustive]
    Inherited { session: Session, peer: SocketAddr },
    /// A datagram, borrowed from the frame in which it arrived.
    #[non_exhaustive]
    Packet { session: Session, peer: SocketAddr, payload: &'a [u8] },
    /// The router has closed the session. A session that the node closes itself has no such event.
    #[non_exhaustive]
    Closed { session: Session, peer: SocketAddr, reason: CloseReason },
}

/// Why the router closed a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseReason {
    /// The client sent nothing for the router's `--idle-timeout`.
    Idle,
    /// The node did not accept it within the router's `--pending-timeout`, or before a flood needed its place.
    NotAccepted,
    /// The router that had it has gone, and the next does not know it. That is so after a clean exit.
    RouterGone,
    /// A reason of a newer router.
    Other,
}
