//! The router as a process: it gives the engine packets, time and threads, and lets nodes and operators in.
//!
//! [`serve`] picks a backend and starts the packet threads, which own all that the packet path touches. The calling
//! thread becomes the control thread. It does all that may block or wait for another process, and reaches the packet
//! threads only through the operations of `threads::Threads`. That module lists what the packet threads do besides
//! moving packets.
//!
//! Each module uses only those below it:
//!
//! | module | job |
//! |---|---|
//! | `serve` | Start-up, from settings to running threads |
//! | `control` | The control thread's event loop |
//! | `admin_server` | Answers operators |
//! | `losses` | Tells nodes and the log of dropped packets |
//! | `upgrade` | Both sides of a takeover, and recovery after a crash |
//! | `router` | The changes that span nodes, ports, lists and the state files |
//! | `claims` | Which ports a node may have |
//! | `listeners` | The control sockets, and the callers that wait at them |
//! | `monitoring` | `/metrics`, `/live` and `/ready` |
//! | `lists` | The deny and allow lists, and the file that keeps them |
//! | `nodes` | Each node's life, from attaching until its frames are back |
//! | `datapath` | Addresses, ports, the XDP program and its queues |
//! | `threads` | The receive loops and TX workers. Only they call the engine's `Ingress` and `Egress` |
//! | `state` | The files that outlive a router |
//! | `port` | The kernel sockets of one port |
//! | `protocol` | What a router and the `net64` command say to each other |
//! | `users` | Who may use the router, who is trusted, and what each user's nodes may have |
//! | `supervisor`, `privileges` | Whoever runs the router, and what the router may do |
//! | `config` | What an operator can set |
//! | `sys` | System calls and systemd |
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

mod admin_server;
mod claims;
mod config;
mod control;
mod datapath;
mod listeners;
mod lists;
mod losses;
mod monitoring;
mod node_requests;
mod nodes;
mod port;
mod privileges;
mod protocol;
mod router;
mod serve;
mod state;
mod supervisor;
mod sys;
mod threads;
mod upgrade;
mod users;

pub use config::{
    BackendChoice, Cidr, Config, ConfigError, Confinement, Footprint, Listing, Lists, Plan, PortRange, Queues, Source,
    TxPlacement,
};
pub use lists::default_state_dir;
pub use net64_attach::clock::clock;
pub use net64_engine::{Limit, Placement, Policy, PoolPolicy, TokenPlace};
pub use privileges::Account;
pub use protocol::{admin, capture, lists as list_changes, status};
pub use serve::serve;
pub use shm_ring::WaitStrategy;
pub use state::has_saved_state;
pub use supervisor::{Signal, Supervisor};
pub use sys::{allowed_cores, available_memory, on_core, raise_descriptor_limit, sudo_user};
