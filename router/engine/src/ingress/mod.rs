//! The receiving side of one loop: from a packet to a node's inbox.
//!
//! A packet is parsed in [`staging`], and [`path`] decides what becomes of it. [`Ingress`] itself only holds the parts
//! and lends them to each other. Each part keeps its state private.

// Each group of modules uses only itself and the groups above it.

// The three tables that all else works on.
mod flows;
mod frame_pool;
mod nodes;
mod tables;

// What connects a loop to the outside.
mod answers;
mod banks;
mod command_reader;
mod filter;
mod forwarding;
mod kernel;
mod shares;

// Whether a new session may open.
mod cookies;
mod eviction;

// One job each.
mod expiry;
mod hand_offs;
mod inheritance;
mod leases;
mod messages;
mod opening;
mod placement;
mod roaming;
mod sending_first;

// The way of a packet, and the way of a command.
mod commands;
mod lane;
mod path;
mod staging;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub(crate) use command_reader::CommandReader;
use commands::{CommandHandlers, Commands};
use expiry::Expiry;
use filter::Filter;
use forwarding::{FORWARDED_BATCH, Forwarder};
pub use frame_pool::FreeBuffers;
use hand_offs::HandOffs;
use inheritance::Inheritance;
pub use kernel::{Kernel, Source};
pub use lane::IngressLane;
pub use leases::Affected;
use leases::Leases;
use messages::Messages;
pub(crate) use messages::Receipts;
use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, SentFrame, Span};
pub(crate) use nodes::{InboxParts, OwnArea};
use opening::Opener;
use path::{Context, PacketPath};
pub use placement::seed_of;
use roaming::Roaming;
use sending_first::{FirstSends, is_outbound};
use staging::{STAGE, Stage};
use tables::Tables;

use crate::counters::{Counters, DropReason};
use crate::ethernet::Ethernet;
use crate::flow_key::FlowKey;
use crate::guard::QueueGauge;
use crate::layout::NodeSlot;
use crate::policy::{Policy, PoolPolicy};
use crate::port_counts::PortCount;
use crate::restore::UnplacedSession;
use crate::rules::Rules;
use crate::shared_state::SharedState;
use crate::shared_words::Corrupt;
use crate::tenant::Tenant;
use crate::time::Nanos;
use crate::waker::Waker;
use crate::wire::Shape;

/// Somebody who must be told of new work. Telling may take a system call, which is the daemon's to make.
pub enum Wake<'a> {
    /// A node has new events.
    Node(NodeSlot, &'a Waker),
    /// Another loop has been forwarded packets.
    Loop(u8),
    /// This node should be detached, because its lane is corrupt.
    Corrupt(NodeSlot),
}

/// What one node has of one loop's buffers and packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeUsage {
    /// How many buffers are lent to the node or reserved for it now.
    pub buffers: u32,
    /// How many of its clients' packets the node has been lent in all.
    pub packets: u64,
}

/// What the nodes that have just been shown new events allow the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    /// How long the loop may let packets collect: the least [delay](net64_abi::lane::MAX_BATCH_DELAY) of those nodes that
    /// are not preloaded.
    pub max_batch_delay: Duration,
    /// A bit for each of those nodes that is preloaded, by its slot modulo 64.
    pub preloaded: u64,
}

/// The receiving side of one loop.
///
/// A turn of the loop calls [`reclaim`](Self::reclaim), [`run_commands`](Self::run_commands), the `receive` methods,
/// [`expire`](Self::expire) and [`publish`](Self::publish), in that order.
pub struct Ingress<'a> {
    shared: &'a SharedState,
    loop_index: u8,
    takes_shortcuts: bool,
    tables: Tables<'a>,
    stage: Stage,
    filter: Filter<'a>,
    leases: Leases<'a>,
    opener: Opener,
    roaming: Roaming,
    forwarder: Forwarder,
    commands: Commands,
    messages: Messages,
    hand_offs: HandOffs,
    first_sends: FirstSends,
    inheritance: Inheritance,
    expiry: Expiry,
}

/// A turn of the loop.
impl<'a> Ingress<'a> {
    /// Takes back the buffers that nodes have finished with.
    #[inline]
    pub fn reclaim(&mut self) {
        let Tables { flows, nodes, frame_pool, .. } = &mut self.tables;
        nodes.reclaim(frame_pool, |closed| flows.free_index(closed));
        frame_pool.rebalance();
    }

    /// Sends the challenges that wait, runs a batch of each node's commands, and returns whether anything was done.
    ///
    /// Call it between [`reclaim`](Self::reclaim) and the packets, so that no flood can take the room that they wait for.
    #[inline]
    pub fn run_commands(&mut self, kernel: &mut impl Kernel, now: Nanos) -> bool {
        if !self.commands.has_unfinished_work() && !self.has_commands() {
            return false;
        }
        if self.opener.cookies().has_waiting() {
            self.opener.cookies_mut().send_waiting(&mut self.tables, kernel, now);
        }
        let (commands, mut handlers) = self.command_handlers(kernel, now);
        commands.run_all(&mut handlers)
    }

    /// The empty buffers. A backend takes from them, and gives each one back by way of a `receive` method.
    #[inline]
    pub fn free_buffers(&mut self) -> FreeBuffers<'_> {
        self.tables.frame_pool.free_buffers()
    }

    /// Takes Ethernet frames from AF_XDP, which the guard has passed but no kernel has checked.
    pub fn receive_frames(&mut self, frames: &[Span], now: Nanos) {
        self.tables.counters.received_xdp += frames.len() as u64;
        let shape = if self.takes_shortcuts { Shape::ShortIpv4 } else { Shape::Any };
        let (stage, mut path) = self.packet_path(now);
        for frames in frames.chunks(STAGE) {
            let packets = stage.parse_frames(path.tables, frames, shape);
            path.deliver_stage(packets);
        }
    }

    /// Takes datagrams from a kernel socket, which the kernel has checked but the guard may not have seen.
    pub fn receive_datagrams(&mut self, datagrams: &[Datagram], now: Nanos) {
        self.tables.counters.received_socket += datagrams.len() as u64;
        let (stage, mut path) = self.packet_path(now);
        for datagrams in datagrams.chunks(STAGE) {
            let packets = stage.take_datagrams(path.tables, path.filter, path.leases, datagrams, now);
            path.deliver_stage(packets);
        }
    }

    /// Counts a datagram that was read from a kernel socket and could not be kept.
    pub fn count_discarded(&mut self, flow: &Flow, reason: DropReason) {
        let key = FlowKey::of(flow);
        let hash = self.tables.flows.hasher().hash(&key);
        self.tables.counters.received_socket += 1;
        self.tables.count_loss_of_flow(&key, hash, reason);
    }

    /// Takes a batch of the packets that other loops have forwarded to this one.
    pub fn receive_forwarded(&mut self, now: Nanos) {
        // Each packet may turn out to be a first datagram, so no more are taken than can wait as such.
        let mut starts = [0; FORWARDED_BATCH];
        for &start in self.forwarder.receive(&mut starts[self.first_sends.forwarded_count()..]) {
            let packet = Forwarder::unpack(&mut self.tables, start);
            if is_outbound(&packet) {
                self.first_sends.push_forwarded(packet);
                self.commands.note_unfinished_work();
            } else {
                let (_, mut path) = self.packet_path(now);
                path.deliver(&packet);
            }
        }
    }

    /// Does the next step of the periodic work, if it is due: judging nodes, and timing out hand-offs and sessions.
    #[inline]
    pub fn expire(&mut self, now: Nanos) {
        if now >= self.expiry.next_step_due() {
            self.do_periodic_work(now);
        }
    }

    /// Shows nodes all that has been lent to them, and tells `wake` who must be woken.
    #[inline]
    pub fn publish(&mut self, mut wake: impl FnMut(Wake<'_>)) -> Published {
        let mut max_batch_delay = Nanos::MAX;
        let mut preloaded = 0;
        for node in self.tables.nodes.iter_mut() {
            match node.inbox.publish(self.tables.frame_pool.memory()) {
                Ok(true) => {
                    wake(Wake::Node(node.slot(), node.inbox.waker()));
                    if node.is_preloaded() {
                        preloaded |= 1 << (node.slot() % 64);
                    } else {
                        max_batch_delay = max_batch_delay.min(node.inbox.max_batch_delay());
                    }
                }
                Ok(false) => {}
                Err(Corrupt) => wake(Wake::Corrupt(node.slot())),
            }
        }
        while let Some(loop_index) = self.forwarder.next_loop_to_wake() {
            wake(Wake::Loop(loop_index));
            // A forwarded packet may be for any node, and so for one that allows no delay.
            max_batch_delay = 0;
        }
        Published { max_batch_delay: Duration::from_nanos(max_batch_delay), preloaded }
    }

    fn do_periodic_work(&mut self, now: Nanos) {
        self.shared.coarse_time.fetch_max(now, Ordering::Relaxed);
        self.count_stale();
        self.tables.nodes.review(now);
        self.messages.show_stalls(&self.tables.nodes, self.loop_index, now);
        self.hand_offs.expire(&mut self.tables, now);
        self.inheritance.tell_more(&mut self.tables, now);
        self.expiry.step(&mut self.tables, now);
        self.leases.request_step(now);
    }

    #[inline]
    fn packet_path(&mut self, now: Nanos) -> (&mut Stage, PacketPath<'_, 'a>) {
        let SharedState { layout, tokens, .. } = self.shared;
        let path = PacketPath {
            tables: &mut self.tables,
            filter: &self.filter,
            leases: &mut self.leases,
            opener: &mut self.opener,
            roaming: &mut self.roaming,
            hand_offs: &mut self.hand_offs,
            forwarder: &mut self.forwarder,
            loop_index: self.loop_index,
            is_loopback_only: self.shared.policy.is_loopback_only,
            takes_shortcuts: self.takes_shortcuts,
            context: Context { now, loops: layout.loops, tokens: tokens.is_in_use().then_some(tokens) },
        };
        (&mut self.stage, path)
    }

    fn command_handlers<'c>(
        &'c mut self,
        kernel: &'c mut dyn Kernel,
        now: Nanos,
    ) -> (&'c mut Commands, CommandHandlers<'c, 'a>) {
        let handlers = CommandHandlers {
            tables: &mut self.tables,
            messages: &mut self.messages,
            hand_offs: &mut self.hand_offs,
            roaming: &mut self.roaming,
            first_sends: &mut self.first_sends,
            forwarder: &mut self.forwarder,
            kernel,
            now,
        };
        (&mut self.commands, handlers)
    }
}

/// Between turns: whether the loop has work, and how long it may sleep.
impl Ingress<'_> {
    /// Whether other loops have forwarded packets to this one.
    #[inline]
    pub fn has_forwarded(&self) -> bool {
        self.forwarder.has_incoming()
    }

    /// Whether [`run_commands`](Self::run_commands) has been given anything new.
    #[inline]
    pub fn has_commands(&self) -> bool {
        self.commands.has_news(&self.tables.nodes) || self.opener.cookies().has_waiting()
    }

    /// Whether a command or a message has had to wait, and so must be tried again.
    #[inline]
    pub fn has_unfinished_commands(&self) -> bool {
        self.commands.has_unfinished_work()
    }

    /// Asks every node to ring its bell when it next has a command. Look at [`has_commands`](Self::has_commands) after
    /// this and before sleeping.
    ///
    /// Returns whether anything waits for a node to release buffers. A node does that without ringing, so the loop must
    /// then look again soon.
    #[inline]
    pub fn arm_command_bells(&mut self) -> bool {
        self.commands.arm_bells();
        let waits_for_room = |node| self.commands.is_blocked(node) || self.messages.has_any_waiting_for(node);
        self.commands.has_unfinished_work()
            && self.tables.nodes.slots().any(|node| waits_for_room(node) && !self.tables.nodes.is_stalled(node))
    }

    /// Notes that a node has rung its bell, so that [`has_commands`](Self::has_commands) looks at its ring again.
    pub fn poll_commands_of(&mut self, node: NodeSlot) {
        self.commands.poll(node);
    }

    /// When [`expire`](Self::expire) or a [lease step](Self::lease_step_due) next has work, or `None` if there is no session
    /// and no stalled node.
    pub fn timer_due(&self) -> Option<Nanos> {
        let has_work = !self.tables.flows.is_empty() || self.tables.nodes.has_stalled_nodes();
        has_work.then_some(self.expiry.next_step_due().min(self.leases.step_due()))
    }
}

/// The NIC's queues, each of which receives into a bank of [frames of its own](crate::QueueFrames).
impl<'a> Ingress<'a> {
    /// Divides this loop's queue frames among so many banks. No queue may have any meanwhile.
    pub fn divide_queue_frames(&mut self, banks: u32) {
        self.tables.frame_pool.banks().divide(&self.shared.layout, banks);
    }

    /// The empty frames of one bank. AF_XDP takes from the end, and gives each back by way of
    /// [`receive_frames`](Self::receive_frames) or [`return_queue_frames`](Self::return_queue_frames).
    #[inline]
    pub fn queue_frames(&mut self, bank: usize) -> &mut Vec<u32> {
        self.tables.frame_pool.banks().free(bank)
    }

    /// Takes back queue frames that got no packet.
    pub fn return_queue_frames(&mut self, frames: impl IntoIterator<Item = u32>) {
        for frame in frames {
            self.tables.frame_pool.banks().put(frame);
        }
    }

    /// Copies packets that have just come out of their queue's frames, because nodes hold too many of the others.
    pub fn free_queue_frames_of(&mut self, packets: &mut [Span]) {
        self.tables.counters.copied += packets.len() as u64;
        for packet in packets {
            self.tables.frame_pool.move_out_of_bank(packet);
        }
    }

    /// What the XDP program knows of one of this loop's queues.
    #[inline]
    pub fn queue_gauge(&self, queue: u32) -> QueueGauge<'a> {
        self.shared.sessions.guard().queue_gauge(queue)
    }
}

/// Leases. To keep each flow in order, a loop changes them in steps: it calls [`begin_leases`](Self::begin_leases), empties
/// its sockets, and calls [`end_due_leases`](Self::end_due_leases). At other times its queues come before its sockets.
impl Ingress<'_> {
    /// Names the device whose flows can get leases.
    pub fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.leases.set_ethernet(ethernet);
    }

    /// Takes a frame that the kernel has made of a reply of this loop's TX worker.
    pub fn receive_sent_frame(&mut self, frame: &SentFrame<'_>, now: Nanos) {
        self.leases.learn(&self.tables.flows, frame, now);
    }

    /// When the next step is due. It is `Nanos::MAX` if nothing calls for one.
    #[inline]
    pub fn lease_step_due(&self) -> Nanos {
        self.leases.step_due()
    }

    /// Has XDP steer the accepted sessions whose packets the kernel has let in.
    pub fn begin_leases(&mut self, now: Nanos) {
        self.leases.begin(now);
    }

    /// Whether a flow has left XDP in the middle of its lease. Even during a step, its earlier packets are then in the queues.
    pub fn has_left_lease(&self, flow: &Flow) -> bool {
        self.tables.sessions.guard().has_left_lease(&FlowKey::of(flow))
    }

    /// Whether XDP has left a packet of a flow's accepted session to the kernel. It may have steered the one before.
    pub fn has_passed(&self, flow: &Flow) -> bool {
        self.tables.sessions.guard().has_passed(&FlowKey::of(flow))
    }

    /// Ends the leases whose time has come.
    pub fn end_due_leases(&mut self, now: Nanos) {
        self.leases.end_due(now);
    }

    /// Ends every lease within two seconds, because a rule has changed that may concern any flow.
    pub fn hurry_leases(&mut self) {
        self.leases.hurry();
    }

    /// Ends the leases of some flows as soon as can be.
    pub fn end_leases_of(&mut self, affected: &Affected, now: Nanos) {
        self.leases.end_affected(affected, now);
    }
}

/// A node's coming and going. It leaves in three steps: [`withdraw`](Self::withdraw),
/// [`end_sessions`](Self::end_sessions) and [`detach`](Self::detach).
impl Ingress<'_> {
    /// Starts giving a node the sessions of its port.
    pub fn attach(&mut self, lane: IngressLane) {
        let slot = lane.node.slot();
        self.tables.nodes.insert(lane.node);
        self.commands.attach(slot, lane.commands);
        self.messages.attach(slot, lane.mailbox);
    }

    /// Changes the ports whose sessions a preloaded node gets, and closes its sessions on any other. Returns the ports that
    /// it had, so that they can be freed off the packet path.
    pub fn set_ports(&mut self, slot: NodeSlot, ports: Vec<u16>, now: Nanos) -> Vec<u16> {
        let Some(node) = self.tables.nodes.get_mut(slot) else { return ports };
        let before = node.replace_ports(ports);
        if before.iter().any(|port| !node.ports().contains(port)) {
            expiry::kick_from_lost_ports(&mut self.tables, &mut self.hand_offs, slot, now);
        }
        before
    }

    /// Stops or resumes giving a node new sessions.
    pub fn set_draining(&mut self, node: NodeSlot, is_draining: bool) {
        if let Some(node) = self.tables.nodes.get_mut(node) {
            node.set_draining(is_draining);
        }
    }

    /// Changes whose a node is.
    pub fn set_tenant(&mut self, node: NodeSlot, tenant: Tenant) {
        if let Some(node) = self.tables.nodes.get_mut(node) {
            node.set_tenant(tenant);
        }
    }

    /// Says whether an earlier router's node has yet to be given its new lanes. If so, it is not told of the sessions
    /// that it inherits.
    pub fn set_awaited(&mut self, node: NodeSlot, is_awaited: bool) {
        if let Some(node) = self.tables.nodes.get_mut(node) {
            node.set_awaited(is_awaited);
        }
    }

    /// Runs the commands of a node that is about to be withdrawn, up to the first that has to wait.
    pub fn run_commands_of(&mut self, node: NodeSlot, kernel: &mut impl Kernel, now: Nanos) {
        self.reclaim();
        let (commands, mut handlers) = self.command_handlers(kernel, now);
        commands.run_while_leaving(&mut handlers, node);
    }

    /// Runs a node's last commands, and gives it nothing more. Its sessions stay, so that its last replies can go.
    pub fn withdraw(&mut self, node: NodeSlot, kernel: &mut impl Kernel, now: Nanos) {
        self.reclaim();
        let (commands, mut handlers) = self.command_handlers(kernel, now);
        commands.run_last(&mut handlers, node);
        if let Ok(inbox) = self.tables.nodes.inbox(node) {
            inbox.withdraw();
        }
        self.hand_offs.end_all_of(&mut self.tables, node, now);
        self.messages.close(&mut self.tables, node);
    }

    /// Whether messages or offers of a withdrawn node are still on their way. It cannot be detached until they have
    /// arrived, so this drops those that wait for a stalled node.
    pub fn has_in_transit(&mut self, node: NodeSlot) -> bool {
        for recipient in self.tables.nodes.slots() {
            if self.tables.nodes.is_stalled(recipient) {
                self.messages.drop_waiting(&mut self.tables, recipient, |sender| sender == node);
            }
        }
        self.tables.nodes.get(node).is_some_and(|node| node.inbox.reserved() > 0)
    }

    /// Ends a withdrawn node's sessions, once its outbox is no longer read. If its pool inherits, each accepted session
    /// goes to another node instead.
    pub fn end_sessions(&mut self, node: NodeSlot, now: Nanos) {
        self.inheritance.end_sessions_of(&mut self.tables, node, now);
    }

    /// Takes back all of a node's buffers and empties its slot, once the node is known to have no mapping left.
    pub fn detach(&mut self, slot: NodeSlot) -> Option<IngressLane> {
        let Tables { flows, nodes, frame_pool, counters, .. } = &mut self.tables;
        Some(IngressLane {
            node: nodes.remove(slot, frame_pool, counters, |closed| flows.free_index(closed))?,
            commands: self.commands.detach(slot)?,
            mailbox: self.messages.detach(slot)?,
        })
    }
}

/// What the control thread sets and asks.
impl<'a> Ingress<'a> {
    pub(crate) fn new(shared: &'a SharedState, loop_index: u8, memory: Memory<'a>) -> Result<Self, shm_ring::Error> {
        let SharedState { layout, policy, .. } = shared;
        Ok(Self {
            shared,
            loop_index,
            takes_shortcuts: true,
            tables: Tables::new(shared, loop_index, memory)?,
            stage: Stage::new(policy),
            filter: Filter::new(shared.sessions.guard(), policy),
            leases: Leases::new(&shared.sessions, loop_index),
            opener: Opener::new(layout, policy),
            roaming: Roaming::new(shared.tokens.is_in_use()),
            forwarder: Forwarder::new(&shared.loop_links, loop_index)?,
            commands: Commands::new(layout.max_nodes),
            messages: Messages::new(layout.max_nodes),
            hand_offs: HandOffs::new(layout),
            first_sends: FirstSends::new(),
            inheritance: Inheritance::new(layout),
            expiry: Expiry::new(layout.max_nodes),
        })
    }

    /// Sends every packet the general way, for the test and the benchmark that compare the shortcuts with it.
    pub fn disable_shortcuts(&mut self) {
        self.takes_shortcuts = false;
    }

    /// Changes the sessions' rate limit, the payload lengths allowed, and whether unfinished checksums are accepted.
    pub fn set_limits(&mut self, policy: &Policy) {
        self.tables.flows.set_session_rate(policy.session_rate);
        self.filter.set_lengths(policy.lengths.clone());
        self.stage.set_accepts_partial_checksums(policy.accept_partial_checksums);
    }

    /// Changes a node's limits. Its placement stays, because its sessions were placed by that.
    pub fn set_pool(&mut self, node: NodeSlot, pool: PoolPolicy) {
        if let Some(node) = self.tables.nodes.get_mut(node) {
            node.set_policy(pool);
        }
    }

    /// Gives a port's sessions a rate of their own, or else the one that all ports have.
    pub fn set_port_rate(&mut self, port: u16, packets_per_second: Option<u32>) {
        self.tables.flows.set_port_rate(port, packets_per_second);
    }

    /// Changes the deny and allow lists. Returns the old ones, so that they can be freed off the packet path.
    pub fn set_rules(&mut self, rules: Arc<Rules>) -> Arc<Rules> {
        self.filter.replace_rules(rules)
    }

    /// Becomes home to restored sessions, once their nodes are attached. Their silence is counted from `now`.
    pub fn adopt(&mut self, sessions: &[UnplacedSession], now: Nanos) {
        for session in sessions {
            self.tables.flows.adopt(session, now);
        }
        let entries = self.tables.sessions.entries();
        for guest in
            sessions.iter().filter(|session| session.is_guest).filter_map(|guest| entries.at_index(guest.index))
        {
            answers::share_flow(&self.tables, guest);
        }
        self.inheritance.find_untold(&mut self.tables, now);
    }

    /// Gives every session that is being handed off back to its node, because the next router will know of no hand-off.
    pub fn interrupt_hand_offs(&mut self, now: Nanos) {
        self.hand_offs.interrupt_all(&mut self.tables, now);
    }

    /// Closes a session, and tells its node as soon as that has room. Returns false unless it was open on this loop.
    pub fn kick(&mut self, session: Address, now: Nanos) -> bool {
        expiry::kick(&mut self.tables, &mut self.hand_offs, session, now)
    }

    /// About when the last packet of one of this loop's sessions came.
    pub fn last_heard(&self, session: Address) -> Option<Nanos> {
        let flows = &self.tables.flows;
        let local = flows.locate(flows.find_open(session)?)?;
        Some(flows.last_heard(local))
    }

    /// What this loop has counted.
    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.tables.counters
    }

    /// Counts packets that the kernel dropped before they reached this loop.
    pub fn count_drops(&mut self, reason: DropReason, packets: u64) {
        self.tables.counters.count_drops(reason, packets);
    }

    /// Brings the count of stale packets up to date with the nodes' own counts.
    pub fn count_stale(&mut self) {
        let Tables { nodes, counters, received, .. } = &mut self.tables;
        nodes.take_stale(|port, stale| {
            counters.count_drops(DropReason::Stale, stale);
            received.count_drops(port, stale);
        });
    }

    /// What this loop has received for a port, and what it has sent from there for nodes' commands.
    pub fn counts_at(&self, port: u16) -> [PortCount; 2] {
        [self.tables.received.of(port), self.tables.sent.of(port)]
    }

    /// What a node has of this loop's buffers and packets.
    pub fn usage_of(&self, node: NodeSlot) -> NodeUsage {
        let Some(node) = self.tables.nodes.get(node) else { return NodeUsage::default() };
        NodeUsage { buffers: node.inbox.held() + node.inbox.reserved(), packets: node.inbox.packets_lent() }
    }

    /// How many of this loop's share of buffers are neither with a node nor with the kernel. Over all loops, those three
    /// add up to [`Layout::receive_buffers`](crate::Layout::receive_buffers).
    pub fn unused_buffers(&self) -> u32 {
        (self.tables.frame_pool.unused() + self.first_sends.forwarded_count() as i64).max(0) as u32
    }
}
