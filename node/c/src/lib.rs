//! The SDK for C and C++. `include/net64.h` is generated from this crate, with its comments.
//!
//! **Internal** as a Rust crate. Only that header is stable.
//!
//! # Safety
//!
//! Every function trusts its C caller in these things:
//!
//! - A pointer is null, or valid for the length that goes with it. A string ends with a NUL.
//! - A handle came from this library, has not been freed, and is used by no more threads than the header allows.
//! - Each call returns normally, and a forked child does not use its parent's handles.

#![allow(unsafe_code, non_camel_case_types)]
#![allow(clippy::missing_safety_doc, reason = "the crate's documentation has what every function trusts")]

mod boundary;
mod cookies;
mod event;
mod inbox;
mod losses;
mod nodes;
mod options;
mod outbox;
mod packet_info;
mod rooms;
mod socket;
mod system;
mod ticks;

pub use event::net64_event;
pub use losses::net64_losses;
pub use nodes::net64_node_info;
pub use options::net64_options;
pub use packet_info::net64_packet_info;
pub use rooms::net64_room_calls;
