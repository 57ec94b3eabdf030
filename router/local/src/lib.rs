//! A router inside its nodes' own process: the engine, with as little of a daemon as it needs. It builds on every system.
//!
//! A [`Standalone`] one serves a single node on ordinary sockets. The test kit gives one a simulated network instead.
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

pub mod clock;
mod core;
mod io;
mod nodes;
mod router;
mod standalone;

pub use io::{Io, MakeIo, receive_copy, socket_address};
pub use nodes::{Request, Seat};
pub use router::{Attached, Router, SharedRouter, Start};
pub use standalone::Standalone;
