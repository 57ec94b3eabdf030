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

/// The size of the receive buffer that each socket asks for.
pub const BUFFER_BYTES: usize = 4 << 20;

/// The size of the send buffer that each socket asks for. The kernel doubles it, and it then holds under 1,000 packets,
/// which is the usual length of a device's queue. So on a slow link the sender waits, where with more the queue would drop
/// its packets and not say so.
const SEND_BUFFER_BYTES: usize = 384 << 10;
