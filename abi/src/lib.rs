//! What crosses a process or kernel boundary in Net64.
//!
//! **Internal.** The Rust items here may change in any release. The bytes that [`control`], [`lane`], [`record`],
//! [`command`], [`drops`], [`roster`] and [`gateway`] describe are the node protocol, and may only be added to.

#![warn(missing_docs)]
#![no_std]

pub mod address;
pub mod allowance;
pub mod command;
pub mod control;
pub mod cookie;
pub mod drops;
pub mod gateway;
pub mod guard;
pub mod keys;
pub mod lane;
pub mod memory;
pub mod packet;
pub mod preload;
pub mod record;
pub mod roster;
pub mod routing;
pub mod xdp;

/// The size of a huge page.
///
/// A file's huge pages help only a mapping that starts on a multiple of this size. From Linux 6.7, an anonymous mapping
/// starts on such a multiple if its length is one. So the router and the nodes each make an anonymous mapping, and map
/// the receive area over it.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
