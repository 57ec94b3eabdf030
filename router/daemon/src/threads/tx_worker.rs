//! Moves what the engine has checked and addressed out through AF_XDP and kernel sockets.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_engine::{Counters, Egress, Ethernet, NodeSlot, OutboxReader, Transmit};
use net64_userspace::{udp, xdp};

use super::node_ports::{NodePort, NodePorts};
use super::poller::Poller;
use super::snapshot::TxSnapshot;
use super::taps::{CaptureSink, Tap, Taps};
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

/// How long a worker spins for a zero-copy NIC to take the frames that a datagram must follow. It takes a few microseconds,
/// and a sleep would hold up the node's replies for a millisecond.
const MAX_FLUSH_SPIN: Duration = Duration::from_micros(50);

pub(super) struct TxWorker<'a> {
    egress: Egress<'a>,
    outputs: Outputs<'a>,
}

/// All that the engine sends through.
struct Outputs<'a> {
    transmitter: Option<xdp::Transmitter>,
    /// How many frames the device has dropped that the engine has yet to count.
    dropped: u64,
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
        let outputs =
            Outputs { transmitter: None, dropped: 0, writer, taps, ports: NodePorts::default(), wakers, index };
        Self { egress, outputs }
    }

    /// Sends a batch from each node, and gives back what has been sent. Returns whether any node had something to send.
    pub(super) fn turn(&mut self) -> bool {
        let busy = self.egress.send(&mut self.outputs);
        if let Some(transmitter) = &mut self.outputs.transmitter
            && transmitter.in_flight() > 0
        {
            let dropped = std::mem::take(&mut self.outputs.dropped) + u64::from(transmitter.kick());
            transmitter.reap(|offset| self.egress.complete(offset));
            self.egress.count_failed(dropped);
        }
        self.egress.report_completed();
        busy
    }

    pub(super) fn has_work(&self) -> bool {
        self.egress.has_work(&self.outputs)
    }

    /// Prepares for sleep, and returns how long that may last.
    pub(super) fn arm(&self) -> Option<Duration> {
        self.egress.arm_doorbells();

        let transmitter = self.outputs.transmitter.as_ref();
        let in_flight = transmitter.map_or(0, xdp::Transmitter::in_flight);
        if in_flight >= MANY_IN_FLIGHT
            || transmitter.is_some_and(|transmitter| transmitter.backlog() > 0)
            || self.egress.has_unsent()
        {
            return Some(URGENT_POLL_INTERVAL);
        }
        (in_flight > 0).then_some(RELAXED_POLL_INTERVAL)
    }
}

impl Transmit for Outputs<'_> {
    #[inline]
    fn room(&self) -> usize {
        self.transmitter.as_ref().map_or(usize::MAX, |transmitter| transmitter.room() as usize)
    }

    #[inline]
    fn submit(&mut self, frames: &[Span]) {
        if let Some(transmitter) = &mut self.transmitter {
            self.taps.frames(frames);
            transmitter.submit(frames);
        }
    }

    fn flush(&mut self, except: u64) -> bool {
        let Some(transmitter) = &mut self.transmitter else { return true };
        let is_flushed = |transmitter: &xdp::Transmitter| u64::from(transmitter.backlog()) <= except;
        if is_flushed(transmitter) {
            return true;
        }

        self.dropped += u64::from(transmitter.kick());
        let deadline = Instant::now() + MAX_FLUSH_SPIN;
        while !is_flushed(transmitter) && Instant::now() < deadline {
            std::hint::spin_loop();
        }
        is_flushed(transmitter)
    }

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        let sockets = self.ports.port_of(node).map(|port| port.senders(self.index)).unwrap_or_default();
        let written = self.writer.write(sockets, datagrams);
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
        let watched = poller.wake_on(&port.bell);
        self.outputs.ports.insert(node, port);
        watched
    }

    pub(super) fn set_vouch_budget(&mut self, node: NodeSlot, rate: u32) {
        self.egress.set_vouch_budget(node, rate);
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

    /// Takes an AF_XDP socket that is bound. It is used once its [device is described](Self::set_ethernet).
    pub(super) fn add_transmitter(&mut self, transmitter: xdp::Transmitter) {
        self.outputs.transmitter = Some(transmitter);
    }

    /// Describes the device. Without one, or without an AF_XDP socket, everything leaves through kernel sockets.
    pub(super) fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.egress.set_ethernet(if self.outputs.transmitter.is_some() { ethernet } else { None });
    }

    /// Goes back to kernel sockets, and returns the AF_XDP socket.
    pub(super) fn remove_transmitter(&mut self) -> Option<xdp::Transmitter> {
        self.turn();
        self.egress.set_ethernet(None);
        self.outputs.transmitter.take()
    }

    /// Gives up on the packets of the socket that was removed, now that the NIC has let go of them.
    pub(super) fn end_quarantine(&mut self) {
        let lost = self.egress.complete_all() as u64;
        self.egress.count_failed(lost);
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
