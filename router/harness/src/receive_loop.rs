//! One loop of the router, with the test in the place of its threads.

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, MAX_WIRE_BYTES, SOCKET_HEADROOM, Span};
use net64_engine::{Egress, Engine, Ethernet, FreeBuffers, Ingress, Nanos, NodeSlot, Wake};

use crate::backend::RecordingBackend;
use crate::packets::{INTERFACE, ROUTER_MAC};

/// Both sides of one receive loop.
pub struct Loop {
    pub ingress: Ingress<'static>,
    pub egress: Egress<'static>,
    pub backend: RecordingBackend,
    pub now: Nanos,
    /// The nodes whose inbox was reported corrupt.
    pub corrupt: Vec<NodeSlot>,
    /// The loops that this one asked to have woken.
    pub woken: Vec<u8>,
    memory: Memory<'static>,
}

impl Loop {
    pub(crate) fn new(engine: &'static Engine, index: u8, memory: Memory<'static>, mtu: u32) -> Self {
        let mut this = Self {
            ingress: engine.ingress(index, memory).unwrap(),
            egress: engine.egress(index, memory),
            backend: RecordingBackend::new(memory),
            now: 0,
            corrupt: Vec::new(),
            woken: Vec::new(),
            memory,
        };
        let ethernet = Ethernet {
            interface: INTERFACE,
            mac: ROUTER_MAC,
            mtu,
            driver_shows_frames: false,
            offloads_checksums: false,
        };
        this.ingress.set_ethernet(Some(ethernet));
        this.egress.set_ethernet(Some(ethernet));
        this
    }

    /// Hands the engine a frame as AF_XDP would. Nodes see nothing of it until the next turn.
    pub fn receive_frame(&mut self, frame: &[u8]) -> Span {
        let buffer = self.ingress.free_buffers().frames.pop().expect("a free frame");
        let span = self.fill(buffer, frame);
        self.ingress.receive_frames(&[span], self.now);
        span
    }

    /// Writes an Ethernet frame where the kernel would.
    pub fn fill(&self, buffer: u32, frame: &[u8]) -> Span {
        assert!(frame.len() <= MAX_WIRE_BYTES as usize);
        let offset = buffer + FRAME_BYTES - MAX_WIRE_BYTES;
        self.memory.write_bytes(offset, frame).unwrap();
        Span { offset, len: frame.len() as u32 }
    }

    /// Hands the engine a datagram as a socket would, in a large buffer if it needs one.
    pub fn receive_datagram(&mut self, flow: Flow, scope: u32, payload: &[u8]) {
        let len = payload.len() as u32;
        let FreeBuffers { frames, large } = self.ingress.free_buffers();
        let buffer = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large.pop() };
        let offset = buffer.expect("a free buffer") + SOCKET_HEADROOM;
        self.memory.write_bytes(offset, payload).unwrap();
        self.ingress.receive_datagrams(&[Datagram { scope, ..Datagram::new(flow, Span { offset, len }) }], self.now);
    }

    /// Does all of a receive loop's turn but the reading of queues and sockets.
    pub fn turn(&mut self) {
        self.ingress.reclaim();
        self.ingress.run_commands(&mut self.backend, self.now);
        self.ingress.receive_forwarded(self.now);
        self.ingress.expire(self.now);
        self.ingress.publish(|wake| match wake {
            Wake::Node(waker) => waker.notify(),
            Wake::Loop(index) => self.woken.push(index),
            Wake::Corrupt(node) => self.corrupt.push(node),
        });
    }

    /// Has the device finish with the packet at this position among those that it holds.
    pub fn complete(&mut self, position: usize) {
        self.egress.complete(self.backend.finish(position));
        self.egress.report_completed();
    }

    /// Has the device finish with all packets that it holds, oldest first.
    pub fn complete_all(&mut self) {
        while !self.backend.in_flight.is_empty() {
            self.complete(0);
        }
        self.egress.report_completed();
    }

    /// The offsets of the loop's empty buffers, of both sizes.
    pub fn free_buffers(&mut self) -> Vec<u32> {
        let FreeBuffers { frames, large } = self.ingress.free_buffers();
        [&frames[..], &large[..]].concat()
    }
}
