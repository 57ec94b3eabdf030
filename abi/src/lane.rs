//! The layout of the segment that holds one node's rings.
//!
//! A node has a *lane* to each of the router's receive loops: an inbox, an outbox, a ring of commands, and the words
//! below. Every ring thus has one producer and one consumer. All of a session's traffic uses one lane, which keeps it in
//! order.
//!
//! Frames go back in the order in which they came, so each direction returns them by publishing a running count.
//! No value of that count can free a frame twice, or free somebody else's.
//!
//! The constants here are offsets in bytes. Busy words that have different writers are 128 bytes apart, because CPUs
//! fetch cache lines in pairs.

/// From the start of the segment: the wake word on which the node sleeps.
pub const NODE_SIGNAL: usize = 0;

/// From the start of the segment: a second wake word, for a node that sleeps in `poll`. The router rings it by writing
/// to an eventfd.
pub const NODE_BELL: usize = 4;

/// From the start of the segment: a `u64` in which the node says for how many nanoseconds the router may leave its
/// packets waiting, to take in more at once. It is only a hint, and shares the wake word's line because the router
/// reads the two together.
pub const MAX_BATCH_DELAY: usize = 8;

/// From the start of the segment: a `u64` that the router sets, with a wake-up, when the node should read its connection.
pub const CHECK_CONNECTION: usize = 16;

/// From the start of the segment: a `u64` that the router raises, with a wake-up, after it has put a node on the
/// [roster](crate::roster) or taken one off, changed the node's [`STANDING`], or sent it a [notice](crate::keys). The router
/// never reads it, so the node may raise it too.
pub const DEPARTURES: usize = 24;

/// From the start of the segment: a `u64` that the router may change at any time. The node skips packets that have waited
/// for more nanoseconds than this. `u64::MAX` means never.
pub const STALE_AFTER: usize = 32;

/// From the start of the segment: a `u64` that the router sets to one when a [preloaded](crate::preload) node's ports lack
/// an address. The node clears it, and repeats its bindings.
pub const REBIND_WANTED: usize = 40;

/// From the start of the segment: a `u64` that the router raises about once a second for a [preloaded](crate::preload) node,
/// whose process clears it several times as often while it runs.
pub const SILENCE: usize = 56;

/// From the start of the segment: a `u64` that is zero while the node is meant to get new sessions. Otherwise it is
/// [`DRAINING`], [`REPLACED`], or the address of the listed node that has taken its port over. The router raises [`DEPARTURES`]
/// after a change.
pub const STANDING: usize = 64;

/// From the start of the segment: a `u64` that the node sets to 1 soon after it has begun to make receive calls.
pub const RECEIVES: usize = 72;

/// In [`STANDING`]: the node has been drained.
pub const DRAINING: u64 = 1;

/// In [`STANDING`]: an unlisted node has taken its port over.
pub const REPLACED: u64 = 2;

/// From the start of the segment: a `u64` that the node sets to one while it cannot do its job. The router only reports
/// that.
pub const NOT_READY: usize = 88;

/// From the start of the segment: a `u64` with a [`Routing`](crate::routing::Routing), which the router writes before its
/// welcome.
pub const ROUTING: usize = 48;

/// From the start of the segment: a `u64` that the node sets to one if it can join the
/// [parts](crate::record::EventRecord::PART) of a packet. Any other node is lent only whole packets.
pub const JOINS_PARTS: usize = 96;

/// From the start of the segment: a `u64` like [`STALE_AFTER`], for a limit that holds only while the node finds itself
/// overloaded.
pub const STALE_IN_OVERLOAD: usize = 104;

/// From the start of the segment: a `u64` in which the router says for how many nanoseconds a datagram may wait for room
/// in the outbox. It is zero if the router does nothing while the node's thread waits, as in a test.
pub const SEND_TIMEOUT: usize = 112;

/// From the start of the segment: a `u64` in which the node counts the datagrams for which its outbox had no room.
pub const REFUSED_SENDS: usize = 120;

/// From the start of the segment: a histogram of how long a sample of its packets waited for the node, which the node
/// keeps in `u64`s. There is a count for each of [`WAIT_BOUNDS`], one for longer waits, and then the sum in nanoseconds.
pub const WAITS: usize = 128;

/// The upper bound of each bucket of [`WAITS`], in nanoseconds. A wait is counted once, in the first bucket whose bound it
/// does not exceed.
pub const WAIT_BOUNDS: [u64; 15] = [
    10_000,
    25_000,
    50_000,
    100_000,
    250_000,
    500_000,
    1_000_000,
    2_500_000,
    5_000_000,
    10_000_000,
    25_000_000,
    50_000_000,
    100_000_000,
    250_000_000,
    500_000_000,
];

/// From the start of the segment: the `u64` at the end of [`WAITS`] that holds the sum of the waits.
pub const WAIT_SUM: usize = WAITS + size_of::<u64>() * (WAIT_BOUNDS.len() + 1);

/// From the start of the segment: where lane 0 starts.
pub const FIRST_LANE: usize = 384;

/// Within a lane: the wake word of the TX worker. The node rings it by writing to the lane's eventfd.
pub const DOORBELL: usize = 0;

/// Within a lane: the wake word of the receive loop, which runs the commands. It has an eventfd of its own.
pub const COMMAND_BELL: usize = 64;

/// Within a lane: a `u64` in which the node counts the inbox entries whose frames it has finished reading.
pub const RELEASED: usize = 128;

/// Within a lane: a `u64` in which the node counts the packets that it has skipped because they were stale.
pub const STALE: usize = 136;

/// Within a lane: a `u64` in which the router counts the outbox entries whose bytes nobody will read again.
pub const COMPLETED: usize = 256;

/// Within a lane: a `u64` in which the router counts the commands whose bytes nobody will read again.
pub const COMMANDS_COMPLETED: usize = 320;

/// Within a lane: the inbox ring. Each entry is the offset in the receive area of an
/// [`EventRecord`](crate::record::EventRecord).
///
/// The outbox ring follows it. Each entry there is the offset in the node's send area of a
/// [`SendRecord`](crate::record::SendRecord). The ring of commands comes last, and has the offsets of
/// [`Command`](crate::command::Command)s in the same area. The lane ends with its [loss table](crate::drops).
pub const INBOX: usize = 384;

/// A session that a node keeps from its last router. An array of these follows the roster, and the
/// [`Welcome`](crate::control::Welcome) gives its length. A session that is not in the array has closed.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RestoredSession {
    /// The session's [address](crate::address::Address).
    pub session: u64,
    /// The lane that the session has under the new router.
    pub lane: u32,
    /// One if the router knows the session to be accepted, and zero if it is pending.
    pub accepted: u32,
}
