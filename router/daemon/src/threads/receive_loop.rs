//! Moves packets from AF_XDP queues, io_uring and kernel sockets into the engine, and wakes the nodes that got some.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_attach::clock::clock;
use net64_engine::{
    Affected, Counters, DropReason, Ethernet, Ingress, IngressLane, Limit, Nanos, NodeSlot, Policy, PoolPolicy,
    PortCount, Rules, Tenant, UnplacedSession, Wake,
};
use net64_userspace::udp::Socket;
use net64_userspace::xdp;

use super::command_sockets::CommandSockets;
use super::naps::Naps;
use super::node_ports::NodePort;
use super::poller::{Poller, Ready};
use super::progress::Progress;
use super::read_order::{self, ReadOrder};
use super::rx_queues::RxQueues;
use super::rx_sockets::{Delivery, RxSockets};
use super::snapshot::{InboxSnapshot, LoopSnapshot};
use super::taps::{CaptureSink, Tap, Taps};
use super::wakers::Wakers;
use crate::config::QueuePlace;
use crate::port::Port;
use crate::protocol::capture::Direction;

/// How soon a loop looks again while a message or a command waits for a node to release frames.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct ReceiveLoop<'a> {
    ingress: Ingress<'a>,
    queues: RxQueues<'a>,
    sockets: RxSockets<'a>,
    command_sockets: CommandSockets<'a>,
    taps: Taps<'a>,
    naps: Naps,
    read_order: ReadOrder,
    wakers: Arc<Wakers>,
    index: usize,
    /// Whether another router is taking over. Meanwhile no session may expire and no command is run.
    is_paused: bool,
    clocks: ClockPair,
}

/// One moment on the standard library's clock and on the engine's, so that a turn has to read only the first.
struct ClockPair {
    instant: Instant,
    nanos: Nanos,
}

impl ClockPair {
    #[inline]
    fn engine_time(&self, time: Instant) -> Nanos {
        self.nanos + time.duration_since(self.instant).as_nanos() as Nanos
    }
}

/// The packet path.
impl<'a> ReceiveLoop<'a> {
    pub(super) fn new(
        ingress: Ingress<'a>,
        sockets: RxSockets<'a>,
        memory: Memory<'a>,
        wakers: Arc<Wakers>,
        index: usize,
        longest_nap: Limit<Duration>,
    ) -> io::Result<Self> {
        Ok(Self {
            ingress,
            queues: RxQueues::new(),
            sockets,
            command_sockets: CommandSockets::new(memory, wakers.clone(), index)?,
            taps: Taps::new(memory, Direction::Inbound),
            naps: Naps::new(longest_nap, Instant::now()),
            read_order: ReadOrder::default(),
            wakers,
            index,
            is_paused: false,
            clocks: ClockPair { instant: Instant::now(), nanos: clock() },
        })
    }

    /// Starts a lease step if one is due, and returns whether it did. The sockets must then be polled before the next turn.
    #[inline]
    pub(super) fn start_lease_step(&mut self, time: Instant, ready: &Ready) -> bool {
        self.read_order.start_step(&mut self.ingress, ready.are_sockets_empty(), self.clocks.engine_time(time))
    }

    /// Takes a batch from every source, and shows the nodes what came.
    pub(super) fn turn(&mut self, time: Instant, ready: &mut Ready) -> Progress {
        let now = self.clocks.engine_time(time);
        let received_before = self.received();
        let mut busy = false;

        for node in ready.commands.drain(..) {
            self.ingress.poll_commands_of(node);
        }
        self.ingress.reclaim();
        if !self.is_paused {
            busy |= self.ingress.run_commands(&mut self.command_sockets, now);
        }

        busy |= self.receive(ready, now);
        // Packets that use spare room may be waiting in the sockets too.
        if ready.are_sockets_empty() {
            self.queues.return_spare_room();
        }
        if self.ingress.has_forwarded() {
            busy = true;
            self.ingress.receive_forwarded(now);
        }

        if !self.is_paused {
            self.ingress.expire(now);
        }
        let published = self.ingress.publish(|wake| match wake {
            Wake::Node(node, waker) => {
                waker.notify();
                // On this core, the node may have answered already. While naps pay, no node is waiting to.
                if !self.naps.pay() {
                    ready.outboxes.push(node);
                }
            }
            Wake::Loop(index) => self.wakers.wake_loop(index.into()),
            Wake::Corrupt(node) => self.wakers.report_corrupt(node),
        });

        let packets = self.received() - received_before;
        if packets > 0 {
            self.naps.record(time, packets as usize, published);
        }
        Progress::of(busy, || {
            self.read_order.has_read_all()
                && ready.are_sockets_empty()
                && !self.sockets.uses_io_uring()
                && !self.ingress.has_unfinished_commands()
        })
    }

    /// Takes a batch from the queues and from the sockets, as far as the order allows. Returns whether there was any work.
    #[inline]
    fn receive(&mut self, ready: &mut Ready, now: Nanos) -> bool {
        let Self { ingress, queues, sockets, taps, read_order, .. } = self;
        if read_order.is_in_step() {
            sockets.receive(ready, queues, true, &mut Delivery { ingress, taps, now });
            read_order.continue_step(ingress, ready.are_sockets_empty(), now);
            return true;
        }

        let largest_batch = queues.receive(ingress, taps, now);
        let mut busy = largest_batch > 0;
        if read_order.may_sockets_follow(largest_batch) {
            busy |= sockets.receive(ready, queues, false, &mut Delivery { ingress, taps, now });
        }
        busy
    }

    fn received(&self) -> u64 {
        self.ingress.counters().received_xdp + self.ingress.counters().received_socket
    }

    /// Returns whether a ring has packets or commands. Kernel sockets are not looked at.
    pub(super) fn has_work(&mut self) -> bool {
        self.queues.has_packets() || self.sockets.io_uring_has_work() || self.has_urgent_work()
    }

    /// Returns whether there is anything that no nap may hold up.
    pub(super) fn has_urgent_work(&self) -> bool {
        self.ingress.has_forwarded() || (!self.is_paused && self.ingress.has_commands())
    }

    /// Returns whether all packets come by kernel sockets, which only a system call can look at.
    pub(super) fn has_only_sockets(&self) -> bool {
        self.queues.is_empty() && !self.sockets.uses_io_uring()
    }

    /// Returns how long the loop should sleep without being woken for packets, if at all.
    #[inline]
    pub(super) fn nap_due(&self, now: Instant) -> Option<Duration> {
        self.naps.due(now)
    }

    /// Returns whether a nap that was broken for replies should go on, and no packet be taken yet.
    #[inline]
    pub(super) fn resumes_nap(&self, now: Instant, ready: &Ready) -> bool {
        self.naps.is_resumed(now)
            && self.naps.due(now).is_some()
            && ready.commands.is_empty()
            && !self.has_urgent_work()
    }

    /// Prepares for sleep, and returns how long that may last.
    pub(super) fn arm(&mut self, time: Instant) -> Option<Duration> {
        let is_waiting = self.ingress.arm_command_bells();
        self.wakers.arm_loop(self.index, is_waiting);
        if self.is_paused {
            return None;
        }

        let until = |due: Nanos| Duration::from_nanos(due.saturating_sub(self.clocks.engine_time(time)));
        let until_timer = self.ingress.timer_due().map(until);
        if is_waiting {
            Some(until_timer.map_or(ROOM_POLL_INTERVAL, |until_timer| until_timer.min(ROOM_POLL_INTERVAL)))
        } else {
            until_timer
        }
    }

    /// Has `poller` watch the sources that the loop has from its start.
    pub(super) fn register(&self, poller: &Poller) -> io::Result<()> {
        self.sockets.watch_io_uring(poller)
    }
}

/// The loop's part in the control thread's operations, which `Threads` describes. A job returns whatever is slow to drop.
impl ReceiveLoop<'_> {
    pub(super) fn attach(
        &mut self,
        node: NodeSlot,
        inbox: IngressLane,
        port: NodePort,
        draining: bool,
        poller: &Poller,
    ) -> io::Result<()> {
        self.ingress.attach(inbox);
        self.ingress.set_draining(node, draining);
        self.ingress.set_awaited(node, true);

        let watched = poller.wake_on_commands(&port.bell, node);
        self.command_sockets.ports().insert(node, port);
        watched
    }

    pub(super) fn note_welcomed(&mut self, node: NodeSlot) {
        self.ingress.set_awaited(node, false);
    }

    pub(super) fn set_draining(&mut self, node: NodeSlot, draining: bool) {
        self.ingress.set_draining(node, draining);
    }

    pub(super) fn set_tenant(&mut self, node: NodeSlot, tenant: Tenant) {
        self.ingress.set_tenant(node, tenant);
    }

    pub(super) fn set_pool(&mut self, node: NodeSlot, pool: PoolPolicy) {
        self.ingress.set_pool(node, pool);
    }

    /// `numbers` are those of `ports`. Returns both as they were.
    pub(super) fn set_ports(
        &mut self,
        node: NodeSlot,
        numbers: Vec<u16>,
        ports: Vec<Arc<Port>>,
    ) -> (Vec<u16>, Vec<Arc<Port>>) {
        (self.ingress.set_ports(node, numbers, clock()), self.command_sockets.ports().replace_ports_of(node, ports))
    }

    pub(super) fn set_port_rate(&mut self, port: u16, packets_per_second: Option<u32>) {
        self.ingress.set_port_rate(port, packets_per_second);
    }

    pub(super) fn counts_at(&self, port: u16) -> [PortCount; 2] {
        self.ingress.counts_at(port)
    }

    pub(super) fn run_commands_of(&mut self, node: NodeSlot) {
        self.ingress.run_commands_of(node, &mut self.command_sockets, clock());
    }

    pub(super) fn stop_delivering(&mut self, node: NodeSlot) {
        self.ingress.withdraw(node, &mut self.command_sockets, clock());
    }

    pub(super) fn stop_sending(&mut self, node: NodeSlot, poller: &Poller) {
        self.command_sockets.ports().remove(node, poller);
    }

    pub(super) fn end_sessions(&mut self, node: NodeSlot) {
        self.ingress.end_sessions(node, clock());
    }

    pub(super) fn has_in_transit(&mut self, node: NodeSlot) -> bool {
        self.ingress.has_in_transit(node)
    }

    pub(super) fn detach(&mut self, node: NodeSlot) -> Option<IngressLane> {
        self.ingress.detach(node)
    }

    pub(super) fn read_port(&mut self, number: u16, sockets: Vec<Arc<Socket>>, poller: &Poller) -> io::Result<()> {
        self.sockets.remove(number, poller);
        self.sockets.add(number, sockets, poller)
    }

    pub(super) fn stop_reading_port(&mut self, number: u16, poller: &Poller) -> Vec<Arc<Socket>> {
        self.sockets.remove(number, poller)
    }

    pub(super) fn replace_sending_port(&mut self, new: &Arc<Port>) {
        self.command_sockets.ports().replace_port(new);
    }

    pub(super) fn pause(&mut self) {
        self.is_paused = true;
        self.ingress.interrupt_hand_offs(clock());
        self.catch_up();
    }

    pub(super) fn resume(&mut self) {
        self.is_paused = false;
    }

    /// Takes enough turns to end a lease step and to empty a full ring.
    pub(super) fn catch_up(&mut self) {
        for _ in 0..read_order::MAX_TURNS + 2 {
            self.turn(Instant::now(), &mut Ready::default());
        }
    }

    pub(super) fn divide_queue_frames(&mut self, banks: u32) {
        self.ingress.divide_queue_frames(banks);
    }

    pub(super) fn fill(&mut self, place: QueuePlace, receiver: &mut xdp::Receiver) {
        receiver.refill(self.ingress.queue_frames(place.bank as usize));
    }

    pub(super) fn read_queue(&mut self, place: QueuePlace, receiver: xdp::Receiver, poller: &Poller) -> io::Result<()> {
        self.queues.add(place, receiver, self.ingress.queue_gauge(place.number), poller)
    }

    pub(super) fn has_lost_device(&self, wire: u8) -> bool {
        self.queues.has_lost_device(wire)
    }

    /// Counts the steered packets that have gone missing as dropped, and returns how many they are.
    pub(super) fn audit_queues(&mut self) -> u64 {
        let missing = self.queues.audit();
        self.ingress.count_drops(DropReason::QueueFull, missing);
        missing
    }

    /// Stops reading a wire's queues, and keeps the kernel's drop counts, which would go with the sockets.
    pub(super) fn remove_queues(&mut self, wire: u8, poller: &Poller) -> Vec<xdp::Receiver> {
        let receivers = self.queues.remove(wire, poller);
        for receiver in &receivers {
            self.ingress.count_drops(DropReason::QueueFull, receiver.statistics_reader().read().drops());
        }
        receivers
    }

    pub(super) fn quarantine(&mut self, ifindex: u32, frames: Vec<u32>) {
        self.queues.quarantine(ifindex, frames);
    }

    pub(super) fn end_quarantine(&mut self, ifindex: u32) {
        self.queues.end_quarantine(ifindex, &mut self.ingress);
    }

    pub(super) fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.ingress.set_ethernet(ethernet);
    }

    pub(super) fn hurry_leases(&mut self) {
        self.ingress.hurry_leases();
    }

    pub(super) fn end_leases_of(&mut self, affected: &Affected) {
        self.ingress.end_leases_of(affected, self.clocks.engine_time(Instant::now()));
    }

    pub(super) fn set_rules(&mut self, rules: Arc<Rules>) -> Arc<Rules> {
        self.ingress.set_rules(rules)
    }

    pub(super) fn set_limits(&mut self, policy: &Policy) {
        self.ingress.set_limits(policy);
    }

    pub(super) fn adopt(&mut self, sessions: &[UnplacedSession]) {
        self.ingress.adopt(sessions, clock());
    }

    pub(super) fn last_heard(&mut self, sessions: &[Address]) -> Vec<Option<Nanos>> {
        sessions.iter().map(|&session| self.ingress.last_heard(session)).collect()
    }

    /// Closes sessions, and returns those that were open on this loop.
    pub(super) fn kick(&mut self, mut sessions: Vec<Address>) -> Vec<Address> {
        sessions.retain(|&session| self.ingress.kick(session, clock()));
        sessions
    }

    /// Adds a tap for what the loop receives, and one for what it sends for nodes' commands.
    pub(super) fn add_taps(&mut self, inbound: Tap, outbound: Tap) {
        self.taps.add(inbound);
        self.command_sockets.taps().add(outbound);
    }

    pub(super) fn remove_taps(&mut self, sink: &Arc<CaptureSink>) -> [Option<Tap>; 2] {
        [self.taps.remove(sink), self.command_sockets.taps().remove(sink)]
    }

    /// Returns the engine's counts, with the kernel's drops at the queues as of their last audit. It allocates nothing.
    pub(super) fn counters(&mut self) -> Counters {
        self.ingress.count_stale();
        let mut counters = self.ingress.counters().clone();
        counters.count_drops(DropReason::QueueFull, self.queues.drops());
        counters
    }

    /// Copies the loop's counts, and makes no system call.
    pub(super) fn snapshot(&mut self, max_nodes: u16) -> LoopSnapshot {
        self.ingress.reclaim();
        self.ingress.count_stale();

        let inbox_of = |node| {
            let usage = self.ingress.usage_of(node);
            InboxSnapshot { frames: usage.buffers, packets_received: usage.packets }
        };
        LoopSnapshot {
            counters: self.ingress.counters().clone(),
            queues: self.queues.snapshot(),
            socket_drops: self.sockets.drops(),
            free_frames: self.ingress.unused_buffers(),
            frames_with_kernel: self.queues.frames_with_kernel() + self.sockets.frames_with_kernel(),
            inboxes: (0..max_nodes).map(inbox_of).collect(),
        }
    }
}
