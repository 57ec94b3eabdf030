//! What crosses a process or kernel boundary in Net64.
//!
//! **Internal.** The Rust items here may change in any release; the bytes that they describe may not.

#![no_std]

pub mod xdp;
