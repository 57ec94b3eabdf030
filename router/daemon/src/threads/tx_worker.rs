//! Moves what the engine has checked and addressed out through AF_XDP and kernel sockets.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_engine::{Counters, Egress, Ethernet, NodeSlot, OutboxReader, PortCount, Transmit};
use net64_userspace::{udp, xdp};

use super::node_ports::{NodePort, NodePorts};
use super::poller::Poller;
use super::progress::{Progress, Sleep};
use super::snapshot::TxSnapshot;
use super::taps::{CaptureSink, Tap, Taps};
use super::tx_queues::TxQueues;
use super::wakers::Wakers;
use crate::port::Port;
use crate::protocol::capture::Direction;

/// How soon a worker looks again if a node may be waiting for the kernel, which says neither when it has room again nor
/// when it has finished with a packet.
const URGENT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How soon a worker looks again while only a few packets are in flight. A short time-out would make every sleep
/// reprogram the CPU's timer.
const RELAXED_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// With this many packets in flight, a node may be waiting for their bytes.
const MANY_IN_FLIGHT: u32 = 512;

pub(super) struct TxWorker<'a> {
    egress: Egress<'a>,
    outputs: Outputs<'a>,
}

/// All that the engine sends through.
struct Outputs<'a> {
    queues: TxQueues,
    writer: udp::Writer<'a>,
    taps: Taps<'a>,
    ports: NodePorts,
    wakers: Arc<Wakers>,
    /// The index of the worker's receive loop.
    index: usize,
}

/// The packet path.
impl<'a> TxWorker<'a> {
    pub(super) fn new(
        egress: Egress<'a>,
        writer: udp::Writer<'a>,
        memory: Memory<'a>,
        wakers: Arc<Wakers>,
        index: usize,
    ) -> Self {
        let taps = Taps::new(memory, Direction::Outbound);
        let outputs = Outputs { queues: TxQueues::default(), writer, taps, ports: NodePorts::default(), wakers, index };
        Self { egress, outputs }
    }

    /// Looks at these nodes' outboxes, from now until the worker is next armed.
    #[inline]
    pub(super) fn watch(&mut self, nodes: impl Iterator<Item = NodeSlot>) {
        for node in nodes {
            self.egress.watch(node);
        }
    }

    /// Looks at every outbox, from now until the worker is next armed.
    #[inline]
    pub(super) fn watch_all(&mut self) {
        self.egress.watch_all();
    }

    /// Sends a batch from each node that is watched, and gives back what has been sent.
    pub(super) fn turn(&mut self) -> Progress {
        let busy = self.egress.send(&mut self.outputs);
        let dropped = self.outputs.queues.reap(|offset| self.egress.complete(offset));
        if dropped > 0 {
            self.egress.count_failed(dropped);
        }
        self.egress.report_completed();
        Progress::of(busy, || !self.egress.has_unsent())
    }

    pub(super) fn has_work(&self) -> bool {
        self.egress.has_work(&self.outputs)
    }

    /// Prepares for sleep, and returns how long that may last.
    pub(super) fn arm(&mut self, sleep: Sleep) -> Option<Duration> {
        match sleep {
            Sleep::Nap => self.egress.arm_urgent_doorbells(),
            Sleep::UntilWoken => self.egress.arm_doorbells(),
        }

        let in_flight = self.outputs.queues.in_flight();
        if in_flight >= MANY_IN_FLIGHT || self.outputs.queues.backlog() > 0 || self.egress.has_unsent() {
            return Some(URGENT_POLL_INTERVAL);
        }
        (in_flight > 0).then_some(RELAXED_POLL_INTERVAL)
    }
}

impl Transmit for Outputs<'_> {
    #[inline]
    fn room(&self) -> usize {
        self.queues.room()
    }

    #[inline]
    fn submit(&mut self, wire: u8, frames: &[Span]) {
        self.taps.frames(frames);
        self.queues.submit(wire, frames);
    }

    fn flush(&mut self, except: u64) -> bool {
        self.queues.flush(except)
    }

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        let mut written = Written::default();
        for run in datagrams.chunk_by(|first, second| first.flow.local_port == second.flow.local_port) {
            let port = self.ports.find(node, run[0].flow.local_port);
            let Written { sent, failed } = self.writer.write(port.map_or(&[], |port| port.senders(self.index)), run);
            written.sent += sent;
            written.failed += failed;
            if sent + failed < run.len() {
                break;
            }
        }
        self.taps.datagrams(&datagrams[..written.sent + written.failed]);
        if written.sent + written.failed < datagrams.len() {
            self.wakers.report_full_socket();
        }
        written
    }

    fn corrupt(&mut self, node: NodeSlot) {
        self.wakers.report_corrupt(node);
    }

    fn wake_loop(&mut self) {
        self.wakers.wake_loop(self.index);
    }
}

/// The worker's part in the control thread's operations, which `Threads` describes. A job returns whatever is slow to
/// drop.
impl TxWorker<'_> {
    pub(super) fn attach(
        &mut self,
        node: NodeSlot,
        outbox: OutboxReader,
        port: NodePort,
        poller: &Poller,
    ) -> io::Result<()> {
        self.egress.attach(outbox);
        let watched = poller.wake_on_outbox(&port.bell, node);
        self.outputs.ports.insert(node, port);
        watched
    }

    pub(super) fn set_vouch_budget(&mut self, node: NodeSlot, rate: u32) {
        self.egress.set_vouch_budget(node, rate);
    }

    pub(super) fn set_ports(&mut self, node: NodeSlot, ports: Vec<Arc<Port>>) -> Vec<Arc<Port>> {
        if let Some(first) = ports.first() {
            self.egress.set_port(node, first.number());
        }
        self.outputs.ports.replace_ports_of(node, ports)
    }

    pub(super) fn count_at(&self, port: u16) -> PortCount {
        self.egress.count_at(port)
    }

    pub(super) fn is_drained(&self, node: NodeSlot) -> bool {
        self.egress.is_drained(node)
    }

    pub(super) fn stop_sending(&mut self, node: NodeSlot, poller: &Poller) {
        self.egress.withdraw(node);
        self.outputs.ports.remove(node, poller);
    }

    pub(super) fn has_in_flight(&self, node: NodeSlot) -> bool {
        self.egress.has_in_flight(node)
    }

    pub(super) fn detach(&mut self, node: NodeSlot) -> Option<OutboxReader> {
        self.egress.detach(node)
    }

    pub(super) fn replace_port(&mut self, new: &Arc<Port>) {
        self.outputs.ports.replace_port(new);
    }

    /// Takes a wire's AF_XDP socket, which is bound. It is used once the [interface is described](Self::set_ethernet).
    pub(super) fn add_transmitter(&mut self, wire: u8, transmitter: xdp::Transmitter) {
        self.outputs.queues.add(wire, transmitter);
    }

    /// Describes the interface. Replies for a wire that it leaves out, or that has no socket here, go through the kernel.
    pub(super) fn set_ethernet(&mut self, mut ethernet: Option<Ethernet>) {
        for (device, wire) in ethernet.iter_mut().flat_map(|ethernet| ethernet.wires.iter_mut().zip(0..)) {
            if self.outputs.queues.of(wire).is_none() {
                *device = 0;
            }
        }
        self.egress.set_ethernet(ethernet);
    }

    pub(super) fn has_frames_on(&mut self, wire: u8) -> bool {
        self.turn();
        self.outputs.queues.of(wire).is_some_and(|transmitter| transmitter.in_flight() > 0)
    }

    /// Returns a wire's AF_XDP socket, and gives up on the frames that it has not sent. The interface's description must
    /// leave that wire out.
    pub(super) fn remove_transmitter(&mut self, wire: u8) -> Option<xdp::Transmitter> {
        self.turn();
        let lost = self.egress.abandon(wire);
        self.egress.count_failed(lost as u64);
        self.outputs.queues.remove(wire)
    }

    /// Returns whether the kernel has taken no frame since the last call, from a queue that had some.
    pub(super) fn is_stuck(&mut self) -> bool {
        self.outputs.queues.audit()
    }

    pub(super) fn add_tap(&mut self, tap: Tap) {
        self.outputs.taps.add(tap);
    }

    pub(super) fn remove_tap(&mut self, sink: &Arc<CaptureSink>) -> Option<Tap> {
        self.outputs.taps.remove(sink)
    }

    pub(super) fn counters(&self) -> Counters {
        self.egress.counters().clone()
    }

    pub(super) fn snapshot(&mut self, max_nodes: u16) -> TxSnapshot {
        let backlogs = (0..max_nodes).map(|node| self.egress.backlog_of(node)).collect();
        TxSnapshot { counters: self.egress.counters().clone(), backlogs }
    }
}
