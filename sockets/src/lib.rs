//! Linux's UDP sockets, plain and through io_uring, receiving into and sending from Net64's frames. A router and a
//! standalone node both use them.
//!
//! **Internal.** Anything here may change in any release.

#![cfg(target_os = "linux")]
#![warn(missing_docs)]

pub mod sys;
pub mod udp;
pub mod uring;
