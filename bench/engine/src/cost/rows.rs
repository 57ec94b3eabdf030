//! The workloads whose cost is measured.

use crate::stand_ins::Family;

/// Who answers the packets.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    /// The engine, and a node that uses the SDK.
    Net64,
    /// A loop that only swaps headers.
    Swap,
}

/// Where each part of the work finds its data.
#[derive(Clone, Copy, PartialEq)]
pub enum Caches {
    /// The data is wherever the last part left it, on the same core.
    Warm,
    /// The core's own caches are emptied before each part, as the kernel's work on that core empties them.
    Emptied,
    /// The data is on another core, where the NIC's stand-in and the node run.
    OtherCore,
}

/// One workload, which is one row of the printed tables.
#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub server: Server,
    pub sessions: usize,
    pub family: Family,
    pub request_bytes: usize,
    pub reply_bytes: usize,
    /// How many packets come in a turn.
    pub batch: usize,
    pub caches: Caches,
    /// Whether the engine takes its shortcuts for the usual packet, as it always does in a router.
    pub shortcuts: bool,
}

/// The row that the others differ from. Its batch is what a busy receive loop takes from a queue.
pub const BASELINE: Row = Row {
    name: "64 bytes, 1,000 sessions",
    server: Server::Net64,
    sessions: 1000,
    family: Family::V4,
    request_bytes: 64,
    reply_bytes: 64,
    batch: 256,
    caches: Caches::Warm,
    shortcuts: true,
};

pub const SWAP: Row = Row { name: "only swapping headers", server: Server::Swap, ..BASELINE };

/// The row that shows what the engine's shortcuts save.
pub const NO_SHORTCUTS: Row = Row { name: "64 bytes, no shortcuts", shortcuts: false, ..BASELINE };

pub const MANY_SESSIONS: Row = Row { name: "64 bytes, 100,000 sessions", sessions: 100_000, ..BASELINE };

const WORLD: Row = Row { name: "64 in, 400 out, 2,000 sessions", sessions: 2000, reply_bytes: 400, ..BASELINE };

pub const ALL: [Row; 12] = [
    SWAP,
    BASELINE,
    NO_SHORTCUTS,
    MANY_SESSIONS,
    Row { name: "400 bytes", request_bytes: 400, reply_bytes: 400, ..BASELINE },
    Row { name: "1,200 bytes", request_bytes: 1200, reply_bytes: 1200, ..BASELINE },
    Row { name: "64 bytes, IPv6", family: Family::V6, ..BASELINE },
    Row { name: "64 bytes, batches of 8", batch: 8, ..BASELINE },
    WORLD,
    Row { name: "64 in, 400 out, cold caches", batch: 64, caches: Caches::Emptied, ..WORLD },
    Row { name: "64 in, 400 out, cold, two cores", caches: Caches::OtherCore, ..WORLD },
    Row { name: "64 bytes, cold, two cores", caches: Caches::OtherCore, ..BASELINE },
];
