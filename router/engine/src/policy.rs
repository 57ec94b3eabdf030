//! The limits that the engine enforces.

use std::ops::RangeInclusive;
use std::time::Duration;

use net64_abi::packet::MAX_PAYLOAD;

/// A limit that is either a default or the operator's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit<T> {
    /// A default, which gives way while nothing is short.
    Soft(T),
    /// A limit that the operator has set, which always holds.
    Hard(T),
}

impl<T> Limit<T> {
    /// The limit itself.
    pub fn value(self) -> T {
        let (Self::Soft(value) | Self::Hard(value)) = self;
        value
    }

    /// Whether the limit always holds.
    pub fn is_hard(&self) -> bool {
        matches!(self, Self::Hard(_))
    }
}

/// The limits of the whole router.
#[derive(Clone, Debug)]
pub struct Policy {
    /// This host's number in Net64 addresses.
    pub host: u16,
    /// How many sessions may wait to be accepted.
    pub max_pending: u32,
    /// How many tokens may be registered at once.
    pub max_tokens: u32,
    /// How many packets a second one session may send. A second's worth may come at once. A soft rate may be
    /// exceeded while the router and the session's node have room to spare.
    pub session_rate: Limit<u32>,
    /// The highest session rate that any [port has of its own](PoolPolicy::session_rate), or zero.
    pub highest_port_rate: u32,
    /// How many packets a second one source may send outside accepted sessions. Four seconds' worth may come at once. A
    /// soft budget may be exceeded, up to half of the total.
    pub source_budget: Limit<u32>,
    /// How many first packets a second all sources together may send, and as many later packets of pending sessions. A
    /// fifth of a second's worth may come at once.
    pub total_budget: u32,
    /// The payload lengths that may come.
    pub lengths: RangeInclusive<u16>,
    /// Whether to accept a UDP checksum that covers only the pseudo-header, as senders behind virtual devices leave it.
    pub accept_partial_checksums: bool,
    /// Whether only loopback is open to clients. The host's other addresses then take only the answers of peers to which a
    /// node has sent first.
    pub is_loopback_only: bool,
    /// The key of the flow hash, and then the guard's. They must be secret, or clients could pick flows that collide.
    pub hash_key: [u64; 7],
    /// The generation with which each session index starts. If it is random, an address that a node has kept from an
    /// earlier router names nobody.
    pub first_generation: u32,
}

/// A router's defaults, but for the key and the generation, which it draws at random.
impl Default for Policy {
    fn default() -> Self {
        Self {
            host: 0,
            max_pending: 16_384,
            max_tokens: 0,
            session_rate: Limit::Soft(2_000),
            highest_port_rate: 0,
            source_budget: Limit::Soft(2_000),
            total_budget: 50_000,
            lengths: 0..=MAX_PAYLOAD,
            accept_partial_checksums: true,
            is_loopback_only: false,
            hash_key: [1, 2, 3, 4, 5, 6, 7].map(|n| 0x243f_6a88_85a3_08d3_u64.wrapping_pow(n)),
            first_generation: 1,
        }
    }
}

/// The limits of one port. `None` turns a limit off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolPolicy {
    /// Which node gets a new session.
    pub placement: Placement,
    /// How long a node has to accept a session. A soft time-out waits for a node that is stalled.
    pub pending_timeout: Option<Limit<Duration>>,
    /// How long an accepted session may be silent. A soft time-out also counts replies, for a node that asks for that.
    pub idle_timeout: Option<Limit<Duration>>,
    /// A node that leaves its packets unread for this long gets no new sessions. It must be longer than any tick. With a
    /// soft time-out, the node still gets those that no other node can take.
    pub stall_timeout: Option<Limit<Duration>>,
    /// A packet that has waited for its node for this long is dropped. A soft limit holds only while the node is overloaded.
    pub stale_after: Option<Limit<Duration>>,
    /// How many packets a second one session may send, if the port has a limit of its own. Such a limit always holds.
    pub session_rate: Option<u32>,
    /// Whether the accepted sessions of a node that leaves go to the others.
    pub inherit: bool,
    /// How many bytes a second, with headers, the port's nodes may vouch for.
    pub vouch_budget: u32,
}

impl Default for PoolPolicy {
    fn default() -> Self {
        Self {
            placement: Placement::LeastLoad,
            pending_timeout: Some(Limit::Soft(Duration::from_secs(5))),
            idle_timeout: Some(Limit::Soft(Duration::from_secs(30))),
            stall_timeout: Some(Limit::Soft(Duration::from_millis(500))),
            stale_after: Some(Limit::Soft(Duration::from_millis(500))),
            session_rate: None,
            inherit: false,
            vouch_budget: 250_000,
        }
    }
}

/// Which of a port's nodes gets a new session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The node with the fewest sessions.
    LeastLoad,
    /// The node that a consistent hash of the client's address and port picks.
    Hash,
    /// The node that a consistent hash of the client's address alone picks.
    HashIp,
    /// The node for which the packet's token was registered.
    Token(TokenPlace),
}

impl Placement {
    /// Where packets have their token, if they have one.
    pub fn token(self) -> Option<TokenPlace> {
        if let Self::Token(place) = self { Some(place) } else { None }
    }
}

/// Where in every payload its token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenPlace {
    /// The token's length, from 1 to [`TokenPlace::MAX_BYTES`].
    pub bytes: u8,
    /// Whether the token is at the payload's end, and not at its start.
    pub is_suffix: bool,
}

impl TokenPlace {
    /// The longest token.
    pub const MAX_BYTES: u8 = 16;
}
