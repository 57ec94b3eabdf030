//! Kernel UDP sockets, which receive into and send from the same frames as AF_XDP.
//!
//! They are the whole of the socket backend. Beside AF_XDP they are the *companion sockets*, which reserve a port and
//! carry whatever the XDP program leaves to the kernel.

pub(crate) mod control;
pub(crate) mod message;
mod reader;
mod sent_frames;
mod socket;
mod spread;
mod writer;

pub use reader::{Discarded, Reader};
pub use sent_frames::SentFrames;
pub(crate) use socket::Binding;
pub use socket::Socket;
pub use spread::Spread;
pub use writer::Writer;

/// The most datagrams that one system call moves.
pub const BATCH: usize = 64;

/// The size of the buffer that each socket asks for, in either direction.
pub const BUFFER_BYTES: usize = 4 << 20;
