//! The router's decisions, over plain memory.
//!
//! The daemon supplies packets, the time and threads; tests and benchmarks supply the same by hand. While packets flow,
//! the engine reads no clock, takes no lock and allocates nothing. It reaches the kernel only through what its caller
//! passes in ([`Transmit`], [`Kernel`]) or chooses to call ([`Waker::notify`], [`Roster::remove`]). Building an engine
//! or a node's lanes does make system calls, and the tables take page faults as they first fill.
//!
//! ```text
//! packets -> Ingress: parse, find the session, lend the frame -> inbox  -> node
//! packets <- Egress:  check the request, write the headers    <- outbox <- node
//! ```
//!
//! | to see | read |
//! |---|---|
//! | what becomes of a received packet, or to add a rule for one | `ingress/path.rs` |
//! | what becomes of a node's reply, or to add a rule for one | `egress/path.rs` |
//! | when a session's packets may bypass the kernel | `ingress/leases/` |
//! | what else a node can ask for: messages, hand-offs, sending first | `ingress/commands.rs` |
//!
//! There is one [`Ingress`] and one [`Egress`] for each receive loop, and they may run on different threads. All that
//! they share is in the [`Engine`].
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

// Each group of modules uses only itself and the groups above it.

// Settings, sizes and small tools.
mod counters;
mod lane_config;
mod layout;
mod loss_table;
mod pages;
mod policy;
mod port_counts;
mod private_ring;
mod rate;
mod shared_words;
mod tenant;
mod time;
mod vouch_budget;
mod waker;

// Packets and their addresses.
mod ethernet;
mod flow_key;
mod rules;
mod wire;

// What all threads share.
mod guard;
mod loop_links;
mod outbound;
mod restore;
mod sessions;
mod shared_state;
mod stalls;
mod tokens;

// The two sides of a loop.
mod egress;
mod ingress;

// What the daemon builds them with.
mod engine;
mod keys;
mod lanes;
mod roster;
pub mod succession;

pub use counters::{Counters, DropReason};
pub use egress::{Egress, OutboxReader, Transmit};
pub use engine::Engine;
pub use ethernet::{Ethernet, LastFrame};
pub use guard::{QueueGauge, guard_lines};
pub use ingress::{Affected, FreeBuffers, Ingress, IngressLane, Kernel, NodeUsage, Published, Source, Wake, seed_of};
pub use keys::{Keys, Ownership};
pub use lane_config::LaneConfig;
pub use lanes::Lanes;
pub use layout::{Layout, LayoutError, MAX_NODES, NodeSlot, QueueFrames, Sizes};
pub use loss_table::LossTable;
pub use policy::{Limit, Placement, Policy, PoolPolicy, TokenPlace};
pub use port_counts::PortCount;
pub use restore::{Restored, UnplacedSession};
pub use roster::Roster;
pub use rules::Rules;
pub use sessions::{SessionCounts, SessionView};
pub use shared_state::{ExternalMemory, session_file_words};
pub use shared_words::Words;
pub use tenant::Tenant;
pub use time::Nanos;
pub use tokens::{Grant, GrantError};
pub use vouch_budget::VouchBudget;
#[cfg(target_os = "linux")]
pub use waker::UserWakes;
pub use waker::{Bell, Waker};
