//! A device and kernel sockets that record what they are given.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_engine::{Kernel, NodeSlot, Source, Transmit};

use super::{Client, Reply, Route, ShownFrame, bytes_at};

/// Stands in for a loop's AF_XDP device and its kernel sockets.
pub struct RecordingBackend {
    /// How many frames the device can hold.
    pub capacity: usize,
    /// How many more datagrams the sockets will take.
    pub socket_room: usize,
    /// How many of the next datagrams the sockets will refuse for good.
    pub refusals: usize,
    /// The frames that the device has been given and has not finished with, oldest first.
    pub in_flight: VecDeque<Span>,
    /// All that has left, by either way.
    pub sent: Vec<Reply>,
    /// The nodes whose outbox was reported corrupt.
    pub corrupt: Vec<NodeSlot>,
    /// What the kernel does to the datagrams that it sends.
    pub route: Route,
    /// The frames that the kernel has shown, which the loop's next turn reads.
    pub error_queue: Vec<ShownFrame>,
    memory: Memory<'static>,
}

impl RecordingBackend {
    pub(super) fn new(memory: Memory<'static>) -> Self {
        Self {
            capacity: usize::MAX,
            socket_room: usize::MAX,
            refusals: 0,
            in_flight: VecDeque::new(),
            sent: Vec::new(),
            corrupt: Vec::new(),
            route: Route::default(),
            error_queue: Vec::new(),
            memory,
        }
    }

    /// Reads a frame at the last moment that a device may, and returns its offset.
    pub fn finish(&mut self, position: usize) -> u32 {
        let span = self.in_flight.remove(position).unwrap();
        self.sent.push(Reply::Frame { span, bytes: bytes_at(self.memory, span) });
        span.offset
    }
}

impl Transmit for RecordingBackend {
    fn room(&self) -> usize {
        self.capacity - self.in_flight.len()
    }

    fn submit(&mut self, _: u8, frames: &[Span]) {
        assert!(frames.len() <= self.room(), "more frames than there was room for");
        self.in_flight.extend(frames);
    }

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        let done = datagrams.len().min(self.socket_room);
        let refused = done.min(self.refusals);
        self.socket_room -= done;
        self.refusals -= refused;
        for &datagram in &datagrams[refused..done] {
            let payload = bytes_at(self.memory, datagram.payload);
            self.error_queue.extend(self.route.show(&datagram, &payload));
            self.sent.push(Reply::Datagram { node, datagram, payload });
        }
        Written { sent: done - refused, failed: refused }
    }

    fn corrupt(&mut self, node: NodeSlot) {
        self.corrupt.push(node);
    }
}

impl Kernel for RecordingBackend {
    fn source_for(&mut self, _: NodeSlot, _: u16, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        let client = if peer.is_ipv4() { Client::v4(0) } else { Client::v6(0) };
        if wanted.is_some_and(|wanted| wanted != client.server.ip()) {
            return Source::None;
        }
        let scope = if let SocketAddr::V6(peer) = peer { peer.scope_id() } else { 0 };
        Source::Address(client.server.ip().into(), scope)
    }

    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool {
        self.write(node, &[datagram]).sent == 1
    }
}
