//! Packet I/O for Net64.
//!
//! **Internal.** Anything here may change in any release.

pub mod interface;
pub mod netlink;
pub mod xdp;
