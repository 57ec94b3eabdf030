//! A node in the shape of ENet's socket.

use std::io;
use std::net::SocketAddr;

use net64_node::Builder;
use rusty_enet::{MTU_MAX, PacketReceived};

/// A bit in a datagram's first byte, which says that the header has two more bytes, for the time.
const HAS_SENT_TIME: u8 = 0x80;

/// The socket of a [`Host`](crate::Host), as in `Peer<Socket>`.
#[derive(Debug)]
pub struct Socket {
    node: net64_node::Socket,
    was_read: bool,
    has_checksums: bool,
}

impl Socket {
    pub(crate) fn attach(node: Builder, has_checksums: bool) -> io::Result<Self> {
        let node = node.unlisted().socket()?;
        node.set_nonblocking(true)?;
        node.set_manual_accept(true);
        Ok(Self { node, was_read: false, has_checksums })
    }

    /// The port that this node serves.
    pub fn port(&self) -> u16 {
        self.node.port()
    }

    /// Gathers sends until the next flush. At other times each leaves at once, as `Peer::disconnect_now` expects.
    pub(crate) fn start_buffering(&self) {
        self.node.set_buffered(true);
    }

    pub(crate) fn flush(&self) {
        self.node.set_buffered(false);
        self.node.flush();
    }

    /// Admits the session at an address, if there is one.
    pub(crate) fn admit(&self, address: SocketAddr) {
        _ = self.node.admit(address);
    }

    pub(crate) fn close(&self, address: SocketAddr) {
        self.node.close(address);
    }

    /// Whether ENet has tried to receive since the last call of this.
    pub(crate) fn take_was_read(&mut self) -> bool {
        std::mem::take(&mut self.was_read)
    }
}

impl rusty_enet::Socket for Socket {
    type Address = SocketAddr;
    type Error = io::Error;

    /// A datagram that cannot be sent is lost. An error would keep ENet from the peers after this one.
    fn send(&mut self, address: SocketAddr, buffer: &[u8]) -> io::Result<usize> {
        Ok(self.node.send_to(buffer, address).unwrap_or(0))
    }

    fn receive(&mut self, buffer: &mut [u8; MTU_MAX]) -> io::Result<Option<(SocketAddr, PacketReceived)>> {
        self.was_read = true;
        let (len, address) = match self.node.try_recv_from(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            received => received?,
        };
        // ENet gives its decompressor the datagram's length less the header's, and does not check that there is a whole
        // header. It ignores an empty datagram, but counts it towards the most that one call reads.
        let header_bytes = 2 + 2 * usize::from(buffer[0] & HAS_SENT_TIME != 0) + 4 * usize::from(self.has_checksums);
        Ok(Some((address, PacketReceived::Complete(if len > header_bytes { len } else { 0 }))))
    }
}
