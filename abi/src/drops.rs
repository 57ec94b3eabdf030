//! Why packets are dropped, and the counts by which a node learns of it.
//!
//! Each [lane](crate::lane) ends with a *loss table*: a `u64` for each [`Loss`] and [`DropReason`]. The router only adds to
//! those words, and a node sums them over its lanes.

use crate::guard::Refusal;

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet went no further. Nodes know a reason by its position in this list, so add new ones at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name under which operators see it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

drop_reasons! {
    /// The kernel had no empty frame for an AF_XDP socket.
    QueueFull = "queue_full",
    /// The kernel dropped the packet at a UDP socket.
    SocketFull = "socket_full",
    /// The packet's headers made no sense.
    Malformed = "malformed",
    /// The packet's IP or UDP checksum was wrong.
    BadChecksum = "bad_checksum",
    /// The packet's source posed as IPv4, or XDP steered the packet and the kernel had not let its flow in.
    BadSource = "bad_source",
    /// The packet's source is on the deny list.
    Denied = "denied",
    /// The payload's length is not one that the operator allows.
    Length = "length",
    /// The packet was not an accepted session's, and its source had sent too many such.
    SourceBudget = "source_budget",
    /// The packet was not an accepted session's, and all sources together had sent too many such.
    TotalBudget = "total_budget",
    /// The packet was longer than the largest datagram.
    TooLarge = "too_large",
    /// The packet needed a large buffer, and its node's share was used up.
    NoLargeBuffer = "no_large_buffer",
    /// The packet's session lives on another receive loop, which was behind.
    LoopFull = "loop_full",
    /// The packet would have opened a session on a port whose nodes had all left or were draining.
    NoNode = "no_node",
    /// The packet would have opened a session on a port whose nodes were not reading, and could take no more.
    NodeStalled = "node_stalled",
    /// The packet's pool routes by token, and it had none that was registered, or not its session's.
    BadToken = "bad_token",
    /// The packet came from a new address with the token of a session that was pending, or being handed off.
    CannotRoam = "cannot_roam",
    /// The packet would have opened a session, and too many were pending.
    PendingFull = "pending_full",
    /// The packet would have opened a session, and the table was full.
    SessionsFull = "sessions_full",
    /// The packet's session was over the rate limit.
    SessionRate = "session_rate",
    /// The packet's node held all the frames that it may.
    NodeFull = "node_full",
    /// The packet's node was overloaded, and its session had had its share.
    OverShare = "over_share",
    /// The packet waited too long for its node.
    Stale = "stale",
    /// The packet's node left before it was read or sent.
    NodeLeft = "node_left",
    /// A node sent the packet to a session that had closed.
    SessionClosed = "session_closed",
    /// A node sent the packet to another node's session.
    ForeignSession = "foreign_session",
    /// An isolated node sent the message to a node that it may not reach, or in the name of the cluster's gateway.
    NotAllowed = "not_allowed",
    /// A node sent the packet to a pending session that had had its allowance.
    Allowance = "allowance",
    /// A node vouched for the packet, and its port's budget for that was used up.
    VouchBudget = "vouch_budget",
    /// A node sent the packet first, to an address with no route or to another node's client.
    Unreachable = "unreachable",
    /// The kernel or the device refused to send the packet.
    SendFailed = "send_failed",
    /// The packet would have opened a session on a port that asks for cookies, and was no valid answer to a challenge.
    NoCookie = "no_cookie",
}

impl From<Refusal> for DropReason {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Denied => Self::Denied,
            Refusal::Length => Self::Length,
            Refusal::SessionRate => Self::SessionRate,
            Refusal::SourceBudget => Self::SourceBudget,
            Refusal::TotalBudget => Self::TotalBudget,
            Refusal::QueueFull => Self::QueueFull,
        }
    }
}

/// Whose packets a row of a loss table counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Packets of the node's own sessions.
    Received,
    /// Datagrams and messages that the node gave the router.
    Sent,
    /// Packets for the node's port that were not known to be any node's.
    Port,
    /// Packets whose port is not known. An isolated node is not told of them.
    Router,
}

/// How many words a row of a loss table has. Those past the last reason are for later releases.
pub const ROW_WORDS: usize = 64;

/// The size of a loss table, which has a row for each [`Loss`].
pub const TABLE_BYTES: usize = 4 * ROW_WORDS * size_of::<u64>();

impl Loss {
    /// Where this row starts, in the table of the lane that ends at `lane_end`.
    pub const fn row_start(self, lane_end: usize) -> usize {
        lane_end - TABLE_BYTES + self as usize * ROW_WORDS * size_of::<u64>()
    }
}

const _: () = assert!(DropReason::ALL.len() <= ROW_WORDS);
