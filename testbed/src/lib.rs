//! Private networks and child processes for Net64's commands, tests and benchmarks.
//!
//! **Internal.** Anything here may change in any release.
//!
//! Nothing made here outlives its process, even one that is killed: namespaces have no names and are held by
//! descriptor, and children die with their parent.

#![warn(missing_docs)]

pub mod games;
mod namespace;
mod network;
mod port;
mod privileges;
mod process;
mod wait;

pub use namespace::Namespace;
pub use network::{Host, Network};
pub use port::free_udp_port;
pub use privileges::{check_privileges, has_privileges, kernel_needs_perfmon, privileged};
pub use process::{Process, die_with_spawning_thread};
pub use wait::wait_until;
