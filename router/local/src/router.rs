//! One loop that runs when it is called, and the nodes that it serves.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use net64_abi::address::Address;
use net64_abi::control::{Header, Hello, Welcome};
use net64_abi::drops::{DropReason, Loss};
use net64_abi::lane;
use net64_abi::roster::State;
use net64_abi::routing::Routing;
use net64_engine::succession::{self, Build};
use net64_engine::{
    Bell, Engine, Keys, LaneConfig, Lanes, Layout, LossTable, Nanos, NodeSlot, Ownership, Policy, PoolPolicy, Roster,
    Sizes, Tenant, Wake, seed_of,
};
use parking_lot::FairMutex;
use shm_ring::Segment;

use crate::core::{Core, Loop, join_area};
use crate::io::{MakeIo, Outputs};
use crate::nodes::{Node, Nodes, Record, Request, Seat};

/// A router that its nodes call into. The lock is fair, so that no flood keeps a node from sending.
pub type SharedRouter = Arc<FairMutex<Router>>;

/// What a router is made of.
pub struct Start {
    /// How many nodes it has room for.
    pub max_nodes: NodeSlot,
    /// How many sessions it has room for.
    pub max_sessions: u32,
    /// Its own limits.
    pub policy: Policy,
    /// The limits of its ports.
    pub pool: PoolPolicy,
    /// What its nodes are told of its addresses.
    pub routing: Routing,
    /// How long its nodes' sends may wait for room.
    pub send_timeout: std::time::Duration,
    /// Its keys' fences are higher than this.
    pub last_fence: u64,
    /// Its network.
    pub make_io: MakeIo,
}

/// What a node is given.
#[allow(missing_docs)]
pub struct Attached {
    pub welcome: Welcome,
    pub lanes: Segment,
    /// The receive area, and everything behind it.
    pub frames: Segment,
    pub send_area: Range<usize>,
    pub join_area: Range<usize>,
    pub bell: Arc<Bell>,
}

/// A router with one loop, which does nothing between calls.
pub struct Router {
    start: Start,
    core: Core,
    nodes: Nodes,
    roster: Roster,
    keys: Keys,
}

/// Nodes come, and ask for things.
impl Router {
    /// Makes a router that has no node.
    pub fn new(start: Start) -> io::Result<SharedRouter> {
        let Start { max_nodes, max_sessions, .. } = start;
        let sizes = Sizes { max_nodes, node_frames: None, max_sessions, loops: 1, kernel_frames: 0 };
        let core = Core::new(Layout::new(sizes).map_err(io::Error::other)?, start.policy.clone(), &start.make_io)?;
        let mut keys = Keys::default();
        keys.raise_fences_to(start.last_fence);
        Ok(Arc::new(FairMutex::new(Self { start, core, nodes: Nodes::default(), roster: Roster::default(), keys })))
    }

    /// Lets a node in, or says why not.
    pub fn attach(&mut self, request: Request) -> Result<(Seat, Attached), String> {
        let port = self.nodes.choose_port(&request)?;
        if request.has(Hello::COOKIES) && self.start.pool.placement.token().is_some() {
            return Err(format!("port {port} places its sessions by token: leave `.cookies()` out"));
        }
        let address = self.nodes.choose_address(self.start.max_nodes)?;
        let config = LaneConfig {
            other_ports: request.other_ports.clone(),
            wants_cookies: request.has(Hello::COOKIES),
            name: (!request.has(Hello::UNLISTED)).then(|| request.name().to_owned()),
            seed: seed_of(request.name(), address.index()),
            pool: self.start.pool,
            keeps_while_sending: request.has(Hello::KEEP_WHILE_SENDING),
            send_timeout: self.start.send_timeout,
            ..LaneConfig::new(address, port)
        };
        let seat = Seat::new(address);
        let rank = succession::next_rank(&self.builds(), request.line(port), request.has(Hello::TAKEOVER));
        let is_drained = request.has(Hello::DRAINING);
        let record = Record { request, config, seat: seat.downgrade(), rank, is_drained, is_held_back: false };
        self.make_lanes(record).map_err(|error| error.to_string())?;
        self.review();
        let attached = self.welcome(&seat).ok_or("it has no lanes")?;
        Ok((seat, attached))
    }

    fn make_lanes(&mut self, record: Record) -> io::Result<()> {
        let config = &record.config;
        let slot = config.address.index() as NodeSlot;
        let layout = self.core.engine().layout();
        let lanes = Segment::private(Lanes::segment_bytes(layout, config)).map_err(io::Error::other)?;
        let Lanes { ingress: mut inboxes, egress: mut outboxes, waker, welcome } = Lanes::new(&lanes, layout, config)?;
        lanes.atomic_u64(lane::ROUTING).map_err(io::Error::other)?.store(self.start.routing.to_bits(), Relaxed);
        let state = State::of(record.is_drained, false, true);
        self.roster.add(config, lanes.clone(), welcome.roster_offset, waker.clone(), state);
        self.core.with_loop(|Loop { ingress, egress, .. }| {
            egress.attach(outboxes.remove(0));
            ingress.attach(inboxes.remove(0));
            egress.arm_doorbells();
            ingress.arm_command_bells();
        });
        let node = Node { record, lanes, waker, welcome, is_awaited: true, is_corrupt: false, is_withdrawn: false };
        self.nodes.by_slot.insert(slot, node);
        Ok(())
    }

    /// Gives a node its lanes, unless it has them already.
    pub fn welcome(&mut self, seat: &Seat) -> Option<Attached> {
        let node = self.nodes.at(seat.address()).filter(|node| node.is_awaited)?;
        node.is_awaited = false;
        let layout = self.core.engine().layout();
        let slot = seat.address().index() as NodeSlot;
        Some(Attached {
            welcome: Welcome { clock: crate::clock::now(), ..node.welcome },
            lanes: node.lanes.clone(),
            frames: self.core.frames().clone(),
            send_area: layout.send_area(slot) as usize..layout.send_area(slot + 1) as usize,
            join_area: join_area(layout, slot),
            bell: node.waker.bell.clone(),
        })
    }

    /// Whether a node has written over its rings, and is served no more.
    pub fn is_corrupt(&mut self, seat: &Seat) -> bool {
        self.nodes.at(seat.address()).is_none_or(|node| node.is_corrupt)
    }

    /// Carries out a [request](net64_abi::control) of an attached node.
    pub fn request(&mut self, seat: &Seat, kind: u16, key: &str) {
        match kind {
            Header::DRAIN | Header::SERVE => _ = self.set_draining(seat.address(), kind == Header::DRAIN),
            _ => {
                self.keys.request(seat.address(), Tenant::Operator, kind, key.as_bytes());
                self.announce_to_all();
            }
        }
    }

    /// Takes all that a node has yet to be told of keys.
    pub fn take_notices(&mut self, seat: &Seat) -> Vec<Ownership> {
        let mut notices = Vec::new();
        while let Some(notice) = self.keys.next_notice(seat.address()) {
            self.keys.request(seat.address(), Tenant::Operator, net64_abi::keys::NOTICE_READ, &[]);
            notices.push(notice);
        }
        notices
    }

    /// Whether a node is to be given no events for now.
    pub fn is_held_back(&mut self, seat: &Seat) -> bool {
        self.nodes.at(seat.address()).is_some_and(|node| node.record.is_held_back)
    }

    fn announce_to_all(&self) {
        self.nodes.connected().for_each(|node| node.waker.announce(&node.lanes));
    }
}

/// The loop.
impl Router {
    /// Sends all that the nodes have flushed, as far as there is room. Returns whether anything has to wait.
    pub fn send(&mut self) -> bool {
        self.turn(false)
    }

    /// Does what [`send`](Self::send) does, takes in a batch of datagrams, and ends the sessions whose time has come.
    pub fn send_and_receive(&mut self) -> bool {
        self.turn(true)
    }

    fn turn(&mut self, receives: bool) -> bool {
        let nodes = &mut self.nodes.by_slot;
        self.core.with_loop(|Loop { ingress, egress, io }| {
            let now = io.now();
            let mut outputs = Outputs { io: &mut **io, corrupt: Vec::new() };
            for &slot in nodes.keys() {
                ingress.poll_commands_of(slot);
            }
            let mut receives = receives;
            let is_waiting = loop {
                egress.watch_all();
                ingress.reclaim();
                let is_busy = ingress.run_commands(&mut outputs, now) | egress.send(&mut outputs);
                egress.report_completed();
                if !is_busy && std::mem::take(&mut receives) {
                    outputs.io.receive(ingress, now);
                    ingress.expire(now);
                }
                ingress.publish(|wake| match wake {
                    Wake::Node(_, waker) => waker.notify(),
                    Wake::Corrupt(node) => outputs.corrupt.push(node),
                    Wake::Loop(_) => {}
                });
                if !is_busy {
                    egress.arm_doorbells();
                    let waits_for_room = ingress.arm_command_bells();
                    if !egress.has_work(&outputs) && !ingress.has_commands() {
                        break waits_for_room || egress.has_unsent();
                    }
                }
            };
            for slot in outputs.corrupt {
                nodes.entry(slot).and_modify(|node| node.is_corrupt = true);
            }
            is_waiting
        })
    }

    /// When sessions next need looking at, if there are any.
    pub fn timer_due(&mut self) -> Option<Nanos> {
        self.core.with_loop(|the_loop| the_loop.ingress.timer_due())
    }

    /// Withdraws the nodes that have hung up. Call it after a turn, so that all that they flushed has been carried out.
    /// Returns whether there were any.
    pub fn remove_departed(&mut self) -> bool {
        let Self { core, nodes, roster, .. } = self;
        let mut has_any = false;
        core.with_loop(|Loop { ingress, egress, io }| {
            let now = io.now();
            nodes.by_slot.retain(|&slot, node| {
                if !node.is_withdrawn && node.has_hung_up() {
                    node.is_withdrawn = true;
                    ingress.withdraw(slot, &mut Outputs { io: &mut **io, corrupt: Vec::new() }, now);
                    egress.withdraw(slot);
                    ingress.end_sessions(slot, now);
                    has_any = true;
                }
                if !node.is_withdrawn || ingress.has_in_transit(slot) {
                    return true;
                }
                roster.remove(slot);
                egress.detach(slot);
                ingress.detach(slot);
                false
            });
        });
        if has_any {
            self.keys.retain_nodes(|address| self.nodes.connected().any(|node| node.address() == address));
            self.announce_to_all();
        }
        has_any
    }

    fn builds(&self) -> Vec<Build<'_>> {
        let is_stalled = |node: &Node| self.core.engine().is_stalled(node.address().index() as NodeSlot);
        self.nodes.connected().map(|node| node.as_build(is_stalled(node))).collect()
    }

    /// Works out which nodes get new sessions, and shows each node how the others are doing.
    pub fn review(&mut self) {
        let builds = self.builds();
        let verdicts = Vec::from_iter(builds.iter().map(|build| succession::judge(build, &builds)));
        for (node, verdict) in self.nodes.connected().zip(verdicts) {
            let slot = node.address().index() as NodeSlot;
            let engine = self.core.engine();
            let state = State::of(verdict.standing != 0, engine.is_stalled(slot), node.is_ready());
            self.roster.set_state(slot, state, engine.sessions_of(slot));
            self.core.with_loop(|the_loop| the_loop.ingress.set_draining(slot, !verdict.gets_sessions));
            node.tell(lane::STANDING, verdict.standing);
        }
    }

    /// Tells the nodes of datagrams that the kernel has dropped at their sockets.
    pub(crate) fn count_socket_drops(&mut self, datagrams: u64) {
        for node in self.nodes.connected() {
            LossTable::new(&node.lanes, node.welcome.lane_bytes as usize, 0).add(
                Loss::Port,
                DropReason::SocketFull,
                datagrams,
            );
        }
    }
}

/// What a test does in an operator's place, or in that of bad luck.
impl Router {
    /// The engine, for its counts and its tokens.
    pub fn engine(&self) -> &Engine {
        self.core.engine()
    }

    /// The limits for the nodes that attach from now on.
    pub fn pool_mut(&mut self) -> &mut PoolPolicy {
        &mut self.start.pool
    }

    /// What is known of each node that is attached.
    pub fn nodes(&self) -> impl Iterator<Item = &LaneConfig> {
        self.nodes.connected().map(|node| &node.record.config)
    }

    /// How many packets have been dropped for a reason.
    pub fn drops(&mut self, reason: DropReason) -> u64 {
        self.core.with_loop(|Loop { ingress, egress, .. }| {
            ingress.counters().drops(reason) + egress.counters().drops(reason)
        })
    }

    /// Stops or resumes giving a node new sessions. Returns whether there is such a node.
    pub fn set_draining(&mut self, node: Address, is_drained: bool) -> bool {
        let is_there = self.nodes.at(node).map(|node| node.record.is_drained = is_drained).is_some();
        self.review();
        is_there
    }

    /// Stops or resumes giving a node its events. While any is held back, all are held to a router's stall time-out.
    /// Returns whether there is such a node.
    pub fn set_held_back(&mut self, node: Address, is_held_back: bool) -> bool {
        let is_there = self.nodes.at(node).map(|node| node.record.is_held_back = is_held_back).is_some();
        let has_any = self.nodes.connected().any(|node| node.record.is_held_back);
        let stall_timeout = PoolPolicy::default().stall_timeout.filter(|_| has_any);
        self.start.pool.stall_timeout = stall_timeout;
        for (&slot, Node { record, .. }) in &mut self.nodes.by_slot {
            record.config.pool.stall_timeout = stall_timeout;
            self.core.with_loop(|the_loop| the_loop.ingress.set_pool(slot, record.config.pool));
        }
        self.announce_to_all();
        is_there
    }

    /// Puts a new engine in the place of this one, with only what a crashed router leaves behind.
    pub fn restart(&mut self) -> io::Result<()> {
        let session_file = self.core.session_file();
        self.core = Core::new(*self.core.engine().layout(), self.start.policy.clone(), &self.start.make_io)?;
        self.roster = Roster::default();
        let mut nodes = std::mem::take(&mut self.nodes.by_slot);
        nodes.retain(|_, node| !node.has_hung_up());

        let now = self.core.with_loop(|the_loop| the_loop.io.now());
        let restored = self.core.engine().restore(&session_file, |slot, _| nodes.contains_key(&slot), now);
        let mut restored = restored.ok_or_else(|| io::Error::other("the sessions cannot be read"))?;
        for (slot, last) in nodes {
            last.tell(lane::CHECK_CONNECTION, 1);
            let mut record = last.record;
            record.config.restored = restored.by_node.remove(&slot).unwrap_or_default();
            self.make_lanes(record)?;
        }
        self.core.with_loop(|the_loop| the_loop.ingress.adopt(&restored.by_loop[0], now));
        self.keys.retain_nodes(|address| self.nodes.connected().any(|node| node.address() == address));
        self.review();
        Ok(())
    }
}
