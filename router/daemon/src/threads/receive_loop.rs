//! Moves packets from AF_XDP queues, io_uring and kernel sockets into the engine, and wakes the nodes that got some.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span};
use net64_engine::{Counters, DropReason, InboxWriter, Ingress, Nanos, NodeSlot, Wake};
use net64_userspace::{udp, uring, xdp};

use super::naps::Naps;
use super::node_ports::NodePorts;
use super::poller::SocketId;
use super::{Alarms, NodePort, Poller, Taps};
use crate::capture::Direction;
use crate::ports::Port;
use net64_attach::clock::clock;

/// The most packets taken from one queue or socket in a turn. Each turn may wake nodes, so smaller turns cost more
/// system calls a packet, and larger ones keep the first packet waiting.
const TURN_PACKETS: usize = 256;

/// How soon a loop looks again while a letter or a command waits for a node to release frames.
const LOOK_FOR_ROOM: Duration = Duration::from_millis(1);

/// A receive queue of the NIC.
pub(crate) struct Queue {
    pub(crate) number: u32,
    pub(crate) receiver: xdp::Receiver,
    pub(crate) received: u64,
}

pub(crate) struct ReceiveLoop<'a> {
    pub(crate) ingress: Ingress<'a>,
    pub(crate) queues: Vec<Queue>,
    /// Frames that the kernel held for sockets that are closed. A zero-copy NIC may still write to them.
    in_quarantine: Vec<u32>,
    /// What to add to the open sockets' own drop counts, modulo 2^64, to get all since the router started.
    socket_drops_base: u64,
    /// The ports whose kernel sockets this loop reads.
    ports: BTreeMap<u16, Arc<Port>>,
    reader: udp::Reader<'a>,
    node_ports: NodePorts<'a>,
    taps: Taps<'a>,
    /// On the io_uring backend, this reads the sockets. The poller and the reader then never see them.
    pub(super) ring: Option<uring::Receiver<'a>>,
    frames: Vec<Span>,
    datagrams: Vec<Datagram>,
    pub(super) naps: Naps,
    alarms: &'a Alarms,
    index: usize,
    /// While another router takes over, no session may expire and no command is run.
    pub(crate) is_paused: bool,
    /// One moment on both clocks, so that a turn reads only one.
    started: (Instant, Nanos),
}

impl<'a> ReceiveLoop<'a> {
    pub(super) fn new(
        ingress: Ingress<'a>,
        ring: Option<uring::Receiver<'a>>,
        memory: Memory<'a>,
        alarms: &'a Alarms,
        index: usize,
        longest_nap: Duration,
    ) -> Self {
        Self {
            ingress,
            queues: Vec::new(),
            in_quarantine: Vec::new(),
            socket_drops_base: 0,
            ports: BTreeMap::new(),
            reader: udp::Reader::new(memory),
            node_ports: NodePorts::new(memory),
            taps: Taps::new(memory, Direction::Inbound),
            ring,
            frames: Vec::with_capacity(TURN_PACKETS),
            datagrams: Vec::with_capacity(udp::BATCH.max(uring::Receiver::BATCH)),
            naps: Naps::new(longest_nap, Instant::now()),
            alarms,
            index,
            is_paused: false,
            started: (Instant::now(), clock()),
        }
    }

    /// Returns whether there were any packets.
    pub(super) fn turn(&mut self, time: Instant, readable: &mut Vec<SocketId>) -> bool {
        let (now, before) = (self.engine_time(time), self.received());
        let mut busy = !readable.is_empty();
        self.ingress.reclaim();
        busy |= !self.is_paused && self.ingress.run_commands(&mut self.node_ports, now);
        for queue in &mut self.queues {
            self.frames.clear();
            queue.receiver.receive(&mut self.frames, TURN_PACKETS as u32);
            // At once, so that the warm frames are in place before the next packets come.
            queue.receiver.refill(self.ingress.free_places().0);
            if !self.frames.is_empty() {
                busy = true;
                queue.received += self.frames.len() as u64;
                self.taps.frames(&self.frames);
                self.ingress.receive_frames(&self.frames, now);
            }
        }
        if let Some(ring) = &mut self.ring {
            let (frames, large_buffers) = self.ingress.free_places();
            self.datagrams.clear();
            ring.receive(frames, large_buffers, &mut self.datagrams);
            busy |= !self.datagrams.is_empty();
            self.taps.datagrams(&self.datagrams);
            self.ingress.receive_datagrams(&self.datagrams, now);
        }
        readable.retain(|&socket| self.read_socket(socket, now));
        if self.ingress.has_forwarded() {
            busy = true;
            self.ingress.receive_forwarded(now);
        }
        if !self.is_paused {
            self.ingress.expire(now);
        }
        let patience = self.ingress.publish(|wake| match wake {
            Wake::Node(waker) => waker.notify(),
            Wake::Loop(index) => self.alarms.wake_loop(index.into()),
            Wake::Corrupt(node) => self.alarms.report_corrupt(node),
        });
        if let packets @ 1.. = self.received() - before {
            self.naps.note(time, packets as usize, patience);
        }
        busy
    }

    /// Takes in all that its rings hold, now that nothing more comes to them.
    pub(crate) fn catch_up(&mut self) {
        for _ in 0..=xdp::RING_ENTRIES as usize / TURN_PACKETS {
            self.turn(Instant::now(), &mut Vec::new());
        }
    }

    fn received(&self) -> u64 {
        self.ingress.counters.received_xdp + self.ingress.counters.received_socket
    }

    /// Returns whether the socket may have more.
    fn read_socket(&mut self, id: SocketId, now: Nanos) -> bool {
        let Some(socket) = self.ports.get(&id.port).and_then(|port| port.sockets.get(usize::from(id.index))) else {
            return false;
        };
        (0..TURN_PACKETS / udp::BATCH).all(|_| {
            let (frames, large_buffers) = self.ingress.free_places();
            self.datagrams.clear();
            let more = self.reader.read(socket, frames, large_buffers, &mut self.datagrams);
            self.taps.datagrams(&self.datagrams);
            self.ingress.receive_datagrams(&self.datagrams, now);
            more
        })
    }

    /// Whether a ring has packets. Kernel sockets are not looked at.
    pub(super) fn has_work(&mut self) -> bool {
        self.queues.iter().any(|queue| queue.receiver.has_packets())
            || self.ring.as_mut().is_some_and(uring::Receiver::has_work)
            || self.has_urgent_work()
    }

    /// Whether there is anything that no nap may hold up.
    pub(super) fn has_urgent_work(&self) -> bool {
        self.ingress.has_forwarded() || (!self.is_paused && self.ingress.has_commands())
    }

    /// Whether all packets come by kernel sockets, which only a system call can look at.
    pub(super) fn has_only_sockets(&self) -> bool {
        self.queues.is_empty() && self.ring.is_none()
    }

    /// Prepares for sleep, and returns how long that may last.
    pub(super) fn arm(&mut self, now: Instant) -> Option<Duration> {
        let is_waiting = self.ingress.arm_command_bells();
        self.alarms.arm_loop(self.index, is_waiting);
        let due = self.ingress.expiry_due().map(|due| Duration::from_nanos(due.saturating_sub(self.engine_time(now))));
        due.into_iter().chain(is_waiting.then_some(LOOK_FOR_ROOM)).min().filter(|_| !self.is_paused)
    }

    fn engine_time(&self, now: Instant) -> Nanos {
        self.started.1 + now.duration_since(self.started.0).as_nanos() as Nanos
    }

    /// Starts serving a node. Even after an error, [`let_go`](Self::let_go) undoes what the engine does not.
    pub(crate) fn attach(
        &mut self,
        node: NodeSlot,
        inbox: InboxWriter,
        port: NodePort,
        poller: &Poller,
    ) -> io::Result<()> {
        self.ingress.attach(inbox);
        let watched = poller.wake_on_commands(&port.bell, node);
        self.node_ports.nodes.insert(node, port);
        watched
    }

    pub(crate) fn withdraw(&mut self, node: NodeSlot) {
        self.ingress.withdraw(node, &mut self.node_ports, clock());
    }

    pub(crate) fn let_go(&mut self, node: NodeSlot, poller: &Poller) {
        self.node_ports.nodes.remove(&node).into_iter().for_each(|it| poller.forget(it.bell));
    }

    /// Takes the place of the nodes' port with the same number, whose addresses have changed.
    pub(crate) fn replace_port(&mut self, new: &Arc<Port>) {
        new.replace_in(self.node_ports.nodes.values_mut().map(|it| &mut it.port));
    }

    /// Those of what it receives, and those of what it sends for nodes' commands.
    pub(crate) fn taps(&mut self) -> [&mut Taps<'a>; 2] {
        [&mut self.taps, &mut self.node_ports.taps]
    }

    /// Starts reading a queue whose socket is bound.
    pub(crate) fn add_queue(&mut self, number: u32, receiver: xdp::Receiver, poller: &Poller) -> io::Result<()> {
        let watched = poller.wake_on_packets(&receiver);
        self.queues.push(Queue { number, receiver, received: 0 });
        watched
    }

    /// Stops reading every queue. The sockets are returned, because closing them is slow.
    pub(crate) fn remove_queues(&mut self, poller: &Poller) -> Vec<xdp::Receiver> {
        let receivers: Vec<_> = self.queues.drain(..).map(|queue| queue.receiver).collect();
        for receiver in &receivers {
            poller.forget(receiver);
            self.ingress.counters.count_drops(DropReason::QueueFull, receiver.meter().read().drops());
        }
        receivers
    }

    /// Keeps the frames of a closed socket out of use.
    pub(crate) fn quarantine(&mut self, frames: Vec<u32>) {
        self.in_quarantine.extend(frames);
    }

    /// Uses them again, now that the NIC has let go of them.
    pub(crate) fn end_quarantine(&mut self) {
        self.ingress.free_places().0.append(&mut self.in_quarantine);
    }

    /// How many frames the kernel holds, or may hold.
    pub(crate) fn frames_with_kernel(&self) -> u32 {
        self.queues.iter().map(|queue| queue.receiver.frames_with_kernel()).sum::<u32>()
            + self.ring.as_ref().map_or(0, uring::Receiver::frames_with_kernel)
            + self.in_quarantine.len() as u32
    }

    /// Starts reading a port's sockets. Even after an error, [`remove_port`](Self::remove_port) undoes it.
    pub(crate) fn add_port(&mut self, port: Arc<Port>, poller: &Poller) -> io::Result<()> {
        self.socket_drops_base = self.socket_drops_base.wrapping_sub(port.drops());
        let port = self.ports.entry(port.number).or_insert(port);
        if let Some(ring) = &mut self.ring {
            port.sockets.iter().for_each(|socket| ring.add(socket.clone()));
            return Ok(());
        }
        let watch = |(index, socket)| poller.watch_socket(socket, SocketId { port: port.number, index });
        (0..).zip(&port.sockets).try_for_each(watch)
    }

    pub(crate) fn remove_port(&mut self, number: u16, poller: &Poller) {
        if let Some(port) = self.ports.remove(&number) {
            for socket in &port.sockets {
                match &mut self.ring {
                    Some(ring) => ring.remove(socket),
                    None => poller.forget(socket),
                }
            }
            self.socket_drops_base = self.socket_drops_base.wrapping_add(port.drops());
        }
    }

    /// This loop's counts, and the way to those that the kernel keeps for its queues and sockets.
    pub(crate) fn counters(&self) -> (Counters, KernelCounts) {
        let mut counters = self.ingress.counters.clone();
        let udp::Discarded { too_large, no_large_buffer } =
            self.ring.as_ref().map_or(self.reader.discarded, |ring| ring.discarded);
        counters.received_socket += too_large + no_large_buffer;
        counters.count_drops(DropReason::TooLarge, too_large);
        counters.count_drops(DropReason::NoLargeBuffer, no_large_buffer);
        let meters = self.queues.iter().map(|queue| queue.receiver.meter()).collect();
        (counters, KernelCounts { meters, ports: self.ports.values().cloned().collect(), base: self.socket_drops_base })
    }
}

/// Reading these takes a system call for each socket, which is no work for a loop.
pub(crate) struct KernelCounts {
    /// One for each queue.
    pub(crate) meters: Vec<xdp::Meter>,
    ports: Vec<Arc<Port>>,
    base: u64,
}

impl KernelCounts {
    pub(crate) fn socket_drops(&self) -> u64 {
        self.ports.iter().map(|port| port.drops()).fold(self.base, u64::wrapping_add)
    }
}
