//! Packet I/O for Net64: AF_XDP, io_uring and kernel UDP sockets, all working on the frames of one
//! [`Umem`](net64_attach::umem::Umem).
//! Nothing here knows of nodes or sessions.
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

pub mod changes;
pub mod ethtool;
pub mod interface;
pub mod netlink;
pub mod nftables;
pub mod query;
mod sys;
pub mod words;
pub mod xdp;

pub use net64_sockets::{udp, uring};
