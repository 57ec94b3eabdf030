//! The router as a process: it gives the engine packets, time and threads, and lets nodes and operators in.
//!
//! [`serve`] picks a backend and starts the receive loops and TX workers, which own all that the packet path touches.
//! The calling thread becomes the control thread. It does everything slow, and reaches the others only by sending
//! them short jobs.
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

pub mod admin;
mod backend;
pub mod capture;
mod channel;
mod config;
mod control;
mod estate;
mod lists;
mod monitoring;
mod plan;
mod ports;
mod privileges;
mod serve;
mod site;
pub mod status;
mod supervisor;
mod sys;
mod takeover;
mod threads;

pub use config::{BackendChoice, Config, Fault, TxPlacement};
pub use control::sudo_user;
pub use estate::has_remains;
pub use lists::{Cidr, Listing, Lists};
pub use net64_attach::clock::clock;
pub use net64_engine::{Placement, Policy, PoolPolicy, TokenPlace};
pub use plan::{Plan, Source};
pub use ports::PortRange;
pub use privileges::Account;
pub use serve::serve;
pub use shm_ring::WaitStrategy;
pub use supervisor::{Signal, Supervisor};
pub use sys::{allowed_cores, on_core, raise_descriptor_limit};
