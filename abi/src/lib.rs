//! What crosses a process or kernel boundary in Net64.
//!
//! **Internal.** The Rust items here may change in any release. The bytes that [`control`], [`lane`] and [`record`]
//! describe are the node protocol, and may only be added to.

#![warn(missing_docs)]
#![no_std]

pub mod address;
pub mod allowance;
pub mod control;
pub mod lane;
pub mod memory;
pub mod packet;
pub mod record;
pub mod xdp;
