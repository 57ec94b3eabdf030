//! The events that a node receives, and the names of sessions and nodes.

use std::fmt;
use std::net::SocketAddr;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use crate::{Arrival, PacketInfo};

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(pub(crate) Address);

        impl $name {
            /// The 64-bit Net64 address, for storing it or sending it to another node.
            pub const fn to_bits(self) -> u64 {
                self.0.to_bits()
            }

            /// The inverse of [`to_bits`](Self::to_bits). Any bits are allowed: if they name nothing, calls that are
            /// given the result fail.
            pub const fn from_bits(bits: u64) -> Self {
                Self(Address::from_bits(bits))
            }

            /// The `--host-number` of the router that made this address. For a session, that is the router that the
            /// client talks to.
            pub const fn host(self) -> u16 {
                self.0.host()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

address! {
    /// Names one client's conversation with the server. Use it as the key for your own data about that player.
    ///
    /// A `Session` is a 64-bit Net64 address, which stays the same when the session is handed to another node. It is
    /// safe to keep: once the session has closed, it names nobody. A client that comes back gets a new one.
    Session
}

address! {
    /// Names a node, by its 64-bit Net64 address.
    ///
    /// A `NodeId` is safe to keep: once the node has left, it names nobody. A node that restarts gets a new one.
    NodeId
}

/// Something that happened. Each session's events come in order, and so do each node's messages.
///
/// A simple server needs only `Opened`, `Packet` and `Closed`. Match with `..` and a `_` arm, because later releases
/// may add fields and variants.
///
/// A session's first event is `Opened`, `Connected`, `Inherited` or `Offered`. Its last is `Closed` or `HandedOff`.
/// `peer` is always the client's real address, and an IPv4 client's is never an IPv4-mapped IPv6 address. A
/// link-local IPv6 client's has the index of its interface as its scope, unless another host relays the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants' docs cover their fields")]
pub enum Event<'a> {
    /// A new client has sent its first packet, and the session is pending. That packet is the next event, unless it has
    /// gone stale or only returned a [cookie](crate::Builder::cookies). `info` is that of the packet.
    #[non_exhaustive]
    Opened { session: Session, peer: SocketAddr, info: PacketInfo<'a> },
    /// Another node of the pool has left, and this node has been given one of its accepted sessions, but none of its
    /// state. This happens only if the router was told that the pool inherits sessions.
    #[non_exhaustive]
    Inherited { session: Session, peer: SocketAddr },
    /// A client has sent a datagram. `payload` is borrowed from the frame in which it arrived. In a pool that routes by
    /// token, the token has been cut off. `info` has the address to which the datagram came, and its TOS.
    #[non_exhaustive]
    Packet { session: Session, peer: SocketAddr, payload: &'a [u8], arrived: Arrival, info: PacketInfo<'a> },
    /// The router has closed the session. There is no such event for a session that the node closes itself.
    #[non_exhaustive]
    Closed { session: Session, peer: SocketAddr, reason: CloseReason },

    /// [`send_first`](crate::Outbox::send_first) has opened this session, or has accepted it if it was pending.
    #[non_exhaustive]
    Connected { session: Session, peer: SocketAddr },
    /// [`send_first`](crate::Outbox::send_first) could not send to `peer`.
    #[non_exhaustive]
    Unreachable { peer: SocketAddr, reason: UnreachableReason },
    /// A packet with the session's token has come from another address, `peer`. That packet is the next event, and
    /// `info` is that of the packet.
    ///
    /// Until you [confirm](crate::Outbox::confirm_address) the new address, replies go to the old one, and each packet
    /// from the new one is announced in this way.
    #[non_exhaustive]
    NewAddress { session: Session, peer: SocketAddr, info: PacketInfo<'a> },

    /// Another node has sent this one a message, with [`send_message`](crate::Outbox::send_message).
    #[non_exhaustive]
    Message { from: NodeId, payload: &'a [u8] },
    /// Another node has come, or was there when this one attached. Only a node that [watches all](crate::Builder::watch_nodes)
    /// gets this. [`Outbox::nodes`](crate::Outbox::nodes) says more of it.
    #[non_exhaustive]
    NodeJoined { node: NodeId },
    /// A node that this one [watches](crate::Outbox::watch_node), or has exchanged messages with, has ended. No more of
    /// its messages follow. It had not finished reading the last `unread` messages that this node sent it.
    ///
    /// A node on another host also counts as having left when the link to that host is lost. It may then have read some
    /// of the `unread` messages, and it may be found again later under the same address.
    #[non_exhaustive]
    NodeLeft { node: NodeId, unread: u64 },

    /// This node gets no new sessions from now on, because it has been drained or another has [taken
    /// over](crate::Builder::takeover). That other node is the `successor`, unless it is unlisted. It may change.
    #[non_exhaustive]
    Draining { successor: Option<NodeId> },
    /// This node was draining, and gets new sessions again.
    #[non_exhaustive]
    Serving {},

    /// You called [`begin_hand_off`](crate::Outbox::begin_hand_off), and have now had the session's last packet. Give
    /// its state to [`hand_off`](crate::Outbox::hand_off).
    #[non_exhaustive]
    Fenced { session: Session, to: NodeId },
    /// Another node offers this one a session, with its state. [Accept](crate::Outbox::accept) the session and its
    /// packets follow, or [refuse](crate::Outbox::refuse) it.
    #[non_exhaustive]
    Offered { session: Session, peer: SocketAddr, from: NodeId, state: &'a [u8] },
    /// The hand-off has succeeded, and the session now belongs to the node `to`. You can forget its state.
    #[non_exhaustive]
    HandedOff { session: Session, to: NodeId },
    /// The hand-off has failed, and the session is still this node's. The packets that came meanwhile follow.
    #[non_exhaustive]
    Stayed { session: Session, reason: StayReason },

    /// Tells who owns a key that this node [claims](crate::Outbox::claim_key) or [watches](crate::Outbox::watch_keys).
    /// Each owner of a key has a higher `fence` than the one before. If the key has no owner, `fence` is zero.
    ///
    /// An owner cannot always be reached yet. While its host has no link to this one, as just after it joins, calls that
    /// name the owner fail with [`NoSuchNode`](crate::SendError::NoSuchNode). Try them again on a later tick.
    #[non_exhaustive]
    Owner { key: &'a str, owner: Option<NodeId>, fence: u64 },
}

/// Why the router closed a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseReason {
    /// The client sent nothing for the router's `--idle-timeout`.
    Idle,
    /// The node did not accept the session within the router's `--pending-timeout`, or before a flood of new sessions
    /// pushed it out.
    NotAccepted,
    /// The session was offered to this node, and the hand-off failed before the router had this node's answer.
    Recalled,
    /// The router has been replaced, and the new one does not have this session. That happens after a clean exit.
    RouterGone,
    /// An operator closed the session with `net64 kick`.
    Kicked,
    /// The client talks to another host, which can no longer relay its packets to this one.
    HostLost,
    /// The router's table was full, and the session made way for a new one. It had been silent, and was not
    /// [established](crate::Outbox::accept).
    Evicted,
    /// A newer router gave a reason that this SDK does not know.
    Other,
}

/// Why [`send_first`](crate::Outbox::send_first) could not send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnreachableReason {
    /// None of the addresses that the router serves has a route to the peer.
    NoRoute,
    /// The peer is a client of another user's node in the pool.
    Taken,
    /// The router has no room for another session.
    NoRoom,
    /// A newer router gave a reason that this SDK does not know.
    Other,
}

/// Why a hand-off failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StayReason {
    /// The other node refused the session.
    Refused,
    /// The other node has ended.
    NodeLeft,
    /// This node took longer than the router's `--stall-timeout` to give the state, or the other node took that long to
    /// answer. A hand-off also ends this way, sooner, if the router could otherwise hold no more of the client's packets.
    TimedOut,
    /// The router was replaced.
    RouterGone,
    /// A newer router gave a reason that this SDK does not know.
    Other,
}

impl CloseReason {
    pub(crate) fn from_detail(detail: u16) -> Self {
        match detail {
            EventRecord::IDLE => Self::Idle,
            EventRecord::NOT_ACCEPTED => Self::NotAccepted,
            EventRecord::RECALLED => Self::Recalled,
            EventRecord::KICKED => Self::Kicked,
            EventRecord::HOST_LOST => Self::HostLost,
            EventRecord::EVICTED => Self::Evicted,
            _ => Self::Other,
        }
    }
}

impl UnreachableReason {
    pub(crate) fn from_detail(detail: u16) -> Self {
        match detail {
            EventRecord::NO_ROUTE => Self::NoRoute,
            EventRecord::TAKEN => Self::Taken,
            EventRecord::NO_ROOM => Self::NoRoom,
            _ => Self::Other,
        }
    }
}

impl StayReason {
    pub(crate) fn from_detail(detail: u16) -> Self {
        match detail {
            EventRecord::REFUSED => Self::Refused,
            EventRecord::TARGET_LEFT => Self::NodeLeft,
            EventRecord::TIMED_OUT => Self::TimedOut,
            EventRecord::INTERRUPTED => Self::RouterGone,
            _ => Self::Other,
        }
    }
}
