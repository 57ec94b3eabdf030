//! The XDP program and AF_XDP sockets.
//!
//! ```text
//!  free frames --fill ring--> kernel --RX ring--> Receiver
//!  Transmitter --TX ring----> kernel --completion ring--> Transmitter
//! ```

mod bpf_link;
mod error;
mod fill;
pub mod program;
mod receiver;
mod ring;
mod socket;
mod transmitter;
mod window;

pub use receiver::{Receiver, Statistics, StatisticsReader};
pub use socket::{BindMode, Socket, SocketError};
pub use transmitter::Transmitter;
pub use window::{RING_ENTRIES, Window};
