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

pub use fill::QUEUE_FRAMES;
pub use receiver::{Receiver, Statistics, StatisticsReader};
pub use socket::{BindMode, RING_ENTRIES, Socket, SocketError};
pub use transmitter::Transmitter;
