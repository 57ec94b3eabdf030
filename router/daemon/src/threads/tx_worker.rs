//! Moves what the engine has checked and addressed out through AF_XDP and kernel sockets.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_engine::{DropReason, Egress, Ethernet, NodeSlot, OutboxReader, Transmit};
use net64_userspace::{udp, xdp};

use super::{Alarms, NodePort, Poller, Taps};
use crate::capture::Direction;
use crate::ports::Port;

/// The kernel says neither when it has room again nor when it has finished with a packet, so we look. Soon, if a node
/// may be waiting for that; otherwise late, because a short time-out makes every sleep reprogram the CPU's timer.
const LOOK_SOON: Duration = Duration::from_millis(1);
const LOOK_LATER: Duration = Duration::from_millis(20);
const MANY_IN_FLIGHT: u32 = 512;

pub(crate) struct TxWorker<'a> {
    pub(crate) egress: Egress<'a>,
    exits: Exits<'a>,
}

/// The ways out.
struct Exits<'a> {
    transmitter: Option<xdp::Transmitter>,
    writer: udp::Writer<'a>,
    taps: Taps<'a>,
    nodes: BTreeMap<NodeSlot, NodePort>,
    alarms: &'a Alarms,
    index: usize,
}

impl<'a> TxWorker<'a> {
    pub(super) fn new(
        egress: Egress<'a>,
        writer: udp::Writer<'a>,
        memory: Memory<'a>,
        alarms: &'a Alarms,
        index: usize,
    ) -> Self {
        let taps = Taps::new(memory, Direction::Outbound);
        let exits = Exits { transmitter: None, writer, taps, nodes: BTreeMap::new(), alarms, index };
        Self { egress, exits }
    }

    pub(crate) fn taps(&mut self) -> &mut Taps<'a> {
        &mut self.exits.taps
    }

    /// Returns whether any node had something to send.
    pub(super) fn turn(&mut self) -> bool {
        let busy = self.egress.send(&mut self.exits);
        if let Some(transmitter) = self.exits.transmitter.as_mut().filter(|transmitter| transmitter.in_flight() > 0) {
            let dropped = transmitter.kick().into();
            transmitter.reap(|offset| self.egress.complete(offset));
            self.count_failed(dropped);
        }
        self.egress.report_completed();
        busy
    }

    pub(super) fn has_work(&self) -> bool {
        self.egress.has_work(&self.exits)
    }

    /// Prepares for sleep, and returns how long that may last.
    pub(super) fn arm(&self) -> Option<Duration> {
        self.egress.arm_doorbells();
        let transmitter = self.exits.transmitter.as_ref();
        let in_flight = transmitter.map_or(0, xdp::Transmitter::in_flight);
        if in_flight >= MANY_IN_FLIGHT
            || transmitter.is_some_and(xdp::Transmitter::has_backlog)
            || self.egress.has_unsent()
        {
            return Some(LOOK_SOON);
        }
        (in_flight > 0).then_some(LOOK_LATER)
    }

    /// Starts sending through a socket that is bound. It is used once there are [routes](Self::set_ethernet).
    pub(crate) fn add_transmitter(&mut self, transmitter: xdp::Transmitter) {
        self.exits.transmitter = Some(transmitter);
    }

    /// Goes back to kernel sockets. The AF_XDP socket is returned, because closing it is slow.
    pub(crate) fn remove_transmitter(&mut self) -> Option<xdp::Transmitter> {
        self.turn();
        self.egress.set_ethernet(None);
        self.exits.transmitter.take()
    }

    /// Gives up on the packets of the socket that was removed, now that the NIC has let go of them.
    pub(crate) fn end_quarantine(&mut self) {
        let lost = self.egress.complete_all() as u64;
        self.count_failed(lost);
    }

    fn count_failed(&mut self, packets: u64) {
        let counters = self.egress.counters();
        counters.sent_xdp = counters.sent_xdp.saturating_sub(packets);
        counters.count_drops(DropReason::SendFailed, packets);
    }

    /// Returns the old value, so that its table is freed off the packet path.
    pub(crate) fn set_ethernet(&mut self, ethernet: Ethernet) -> Option<Ethernet> {
        self.egress.set_ethernet(self.exits.transmitter.is_some().then_some(ethernet))
    }

    /// Takes the place of the port with the same number, whose addresses have changed.
    pub(crate) fn replace_port(&mut self, new: &Arc<Port>) {
        new.replace_in(self.exits.nodes.values_mut().map(|it| &mut it.port));
    }

    /// Starts serving a node. Even after an error, [`withdraw`](Self::withdraw) undoes it.
    pub(crate) fn attach(
        &mut self,
        node: NodeSlot,
        outbox: OutboxReader,
        port: NodePort,
        poller: &Poller,
    ) -> io::Result<()> {
        self.egress.attach(outbox);
        let watched = poller.wake_on(&port.bell);
        self.exits.nodes.insert(node, port);
        watched
    }

    pub(crate) fn withdraw(&mut self, node: NodeSlot, poller: &Poller) {
        self.egress.withdraw(node);
        if let Some(NodePort { bell, .. }) = self.exits.nodes.remove(&node) {
            poller.forget(bell);
        }
    }
}

impl Transmit for Exits<'_> {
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

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        let sockets = self.nodes.get(&node).map_or(&[][..], |it| &it.port.sockets);
        let written = self.writer.write(sockets, datagrams);
        self.taps.datagrams(&datagrams[..written.sent + written.failed]);
        written
    }

    fn corrupt(&mut self, node: NodeSlot) {
        self.alarms.report_corrupt(node);
    }

    fn wake_loop(&mut self) {
        self.alarms.wake_loop(self.index);
    }
}
