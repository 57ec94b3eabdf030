//! Sending from frames through kernel sockets.

use std::io;
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::Datagram;

use super::message::{LocalAddress, Messages, Peer};
use super::{BATCH, Socket};
use crate::uring;

/// What became of the datagrams at the front of a list. The rest found a socket's buffer full, and can be tried again.
#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub struct Written {
    /// The kernel took these.
    pub sent: usize,
    /// The kernel refused these for good: no route, say, or a firewall rule.
    pub failed: usize,
}

/// Sends batches through any number of sockets.
pub struct Writer<'a> {
    memory: Memory<'a>,
    messages: Messages<'a>,
    /// Used in place of `sendmmsg`.
    ring: Option<uring::Sender>,
}

impl<'a> Writer<'a> {
    /// A writer of payloads that lie in `memory`.
    pub fn new(memory: Memory<'a>) -> Self {
        Self { memory, messages: Messages::new(), ring: None }
    }

    /// The same, sending through io_uring.
    pub fn with_uring(memory: Memory<'a>) -> Result<Self, uring::Unavailable> {
        Ok(Self { ring: Some(uring::Sender::new()?), ..Self::new(memory) })
    }

    /// Sends `datagrams` in order, each through the one of `sockets` that has its local address.
    pub fn write(&mut self, sockets: &[Arc<Socket>], datagrams: &[Datagram]) -> Written {
        let mut written = Written::default();
        while let Some(rest @ [first, ..]) = datagrams.get(written.sent + written.failed..) {
            let socket = sockets.iter().find(|socket| socket.serves(first.flow.local_ip));
            // A failure after the first message only shortens the count. The next round starts there and sees why.
            match socket.map(|socket| self.write_run(socket, rest)) {
                Some(Ok(count @ 1..)) => written.sent += count,
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => written.failed += 1,
            }
        }
        written
    }

    /// Sends the datagrams at the front that belong to `socket`, with one system call.
    fn write_run(&mut self, socket: &Socket, datagrams: &[Datagram]) -> io::Result<usize> {
        self.messages.clear();
        for Datagram { flow, scope, payload } in datagrams.iter().take(BATCH) {
            let Some(payload) = self.memory.slice(payload.offset, payload.len) else { break };
            if !socket.serves(flow.local_ip) {
                break;
            }
            let envelope = self.messages.push(payload);
            envelope.peer = Peer::new(flow.peer_ip, flow.peer_port, *scope);
            if socket.is_wildcard() {
                envelope.local = LocalAddress::new(flow.local_ip);
            }
        }
        match &mut self.ring {
            Some(ring) => ring.send(&mut self.messages, socket),
            None => self.messages.send(socket),
        }
    }
}
