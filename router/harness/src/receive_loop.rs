//! One loop of the router, with the test in the place of its threads.

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, MAX_WIRE_BYTES, SOCKET_HEADROOM, Span};
use net64_engine::{Egress, Engine, Ethernet, FreeBuffers, Ingress, Nanos, NodeSlot, Wake};

use crate::backend::RecordingBackend;
use crate::packets::{Client, INTERFACE};
use crate::xdp_program::XdpProgram;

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
    program: XdpProgram,
    memory: Memory<'static>,
}

impl Loop {
    pub(crate) fn new(engine: &'static Engine, index: u8, memory: Memory<'static>, program: XdpProgram) -> Self {
        Self {
            ingress: engine.ingress(index, memory).unwrap(),
            egress: engine.egress(index, memory),
            backend: RecordingBackend::new(memory),
            now: 0,
            corrupt: Vec::new(),
            woken: Vec::new(),
            program,
            memory,
        }
    }

    /// Names the device that has the XDP program, if there is one.
    pub fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.ingress.set_ethernet(ethernet);
        self.egress.set_ethernet(ethernet);
    }

    /// Has a client's packet arrive at the device. It comes as a frame if XDP steers it, and else through the kernel.
    pub fn receive(&mut self, client: Client, payload: &[u8]) {
        if client.header_len() + payload.len() > MAX_WIRE_BYTES as usize {
            self.program.pass_unusual(client.flow());
        }
        if self.program.steers(client.flow()) {
            self.receive_frame(&client.frame(payload));
        } else {
            self.receive_datagram_with(client.flow(), payload, |datagram| datagram.options.tos = client.tos);
        }
    }

    /// Hands the engine a frame as AF_XDP would, whether or not its flow has a lease. Nodes see nothing of it until the
    /// next turn.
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

    /// Hands the engine a datagram that came by the device as a socket would, in a large buffer if it needs one.
    pub fn receive_datagram(&mut self, flow: Flow, scope: u32, payload: &[u8]) {
        self.receive_datagram_with(flow, payload, |datagram| datagram.scope = scope);
    }

    /// Hands the engine a datagram, after `adjust` has changed what the socket says of it.
    pub fn receive_datagram_with(&mut self, flow: Flow, payload: &[u8], adjust: impl FnOnce(&mut Datagram)) {
        let len = payload.len() as u32;
        let FreeBuffers { frames, large } = self.ingress.free_buffers();
        let buffer = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large.pop() };
        let offset = buffer.expect("a free buffer") + SOCKET_HEADROOM;
        self.memory.write_bytes(offset, payload).unwrap();
        let mut datagram = Datagram { interface: INTERFACE, ..Datagram::new(flow, Span { offset, len }) };
        adjust(&mut datagram);
        self.program.pass(flow);
        self.ingress.receive_datagrams(&[datagram], self.now);
    }

    /// Does all of a receive loop's turn but the receiving of packets.
    pub fn turn(&mut self) {
        self.ingress.reclaim();
        self.ingress.run_commands(&mut self.backend, self.now);
        self.ingress.receive_forwarded(self.now);
        for frame in self.backend.error_queue.drain(..) {
            self.ingress.receive_sent_frame(&frame.as_sent_frame(), self.now);
        }
        self.ingress.expire(self.now);
        while self.ingress.lease_step_due() <= self.now {
            self.ingress.begin_leases(self.now);
            self.ingress.end_due_leases(self.now);
        }
        self.ingress.publish(|wake| match wake {
            Wake::Node(_, waker) => waker.notify(),
            Wake::Loop(index) => self.woken.push(index),
            Wake::Corrupt(node) => self.corrupt.push(node),
        });
    }

    /// Takes a lease step in which every admission is due. No packet waits in a queue or a socket here, so that is quick.
    pub fn step_leases(&mut self) {
        self.ingress.begin_leases(Nanos::MAX);
        self.ingress.end_due_leases(self.now);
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
