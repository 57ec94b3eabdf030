//! Reading a copy of the packets that a router receives and sends.
//!
//! The router answers [`Request::Capture`](crate::admin::Request::Capture) with a socket. Each message there is some
//! packets, each a [`Head`] and its bytes. When the reader sends a line on the admin socket or hangs up, the router closes
//! that socket and sends an [`Ending`].

mod filter;
mod head;
mod reader;

pub use filter::Filter;
pub(crate) use head::MESSAGE_BYTES;
pub use head::{Direction, Head};
pub use reader::{Ending, Reader};
