//! The router's decisions, over plain memory.
//!
//! Once built, nothing here makes a system call, reads a clock, takes a lock or allocates, though the session
//! table's pages are first touched as it fills. The daemon supplies packets,
//! the time and threads; tests and benchmarks supply the same by hand.
//!
//! ```text
//! packets -> Ingress: parse, find the session, lend the frame -> inbox  -> node
//! packets <- Egress:  check the request, write the headers    <- outbox <- node
//! ```
//!
//! What a node asks besides, such as passing a message or a session to another, is a *command* for the [`Ingress`].
//!
//! There is one [`Ingress`] and one [`Egress`] for each receive loop, and they may run on different threads. All that
//! they share is in [`Engine`].
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

mod counters;
mod egress;
mod engine;
mod guard;
mod ingress;
mod key;
mod lanes;
mod layout;
mod policy;
mod roster;
mod routes;
mod rules;
mod sessions;
mod tables;
mod tokens;
mod waker;
mod wire;

pub use counters::{Counters, DropReason};
pub use egress::{Egress, OutboxReader, Transmit, VouchBudget};
pub use engine::{Engine, Shared, Words};
pub use guard::guard_lines;
pub use ingress::{InboxWriter, Ingress, Kernel, Restored, UnplacedSession, Wake, seed_of};
pub use lanes::{LaneConfig, Lanes};
pub use layout::{Layout, LayoutError, Sizes};
pub use policy::{Placement, Policy, PoolPolicy, TokenPlace};
pub use roster::Roster;
pub use routes::{Route, Routes};
pub use rules::Rules;
pub use sessions::register::session_file_words;
pub use sessions::{SessionCounts, SessionView};
pub use tokens::{Grant, GrantError};
pub use waker::Waker;
pub use wire::Ethernet;

/// A node's place among the router's `max_nodes`, which decides its send area.
pub type NodeSlot = u16;

/// Nanoseconds on a clock that never goes back. In a router it is `CLOCK_MONOTONIC`, which the XDP program reads too.
pub type Nanos = u64;
