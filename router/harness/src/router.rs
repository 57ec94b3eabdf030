//! The whole router, with the test in the place of the daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
use net64_engine::{
    Counters, DropReason, Engine, Ethernet, ExternalMemory, Grant, LaneConfig, Lanes, LastFrame, Layout, Limit, Nanos,
    NodeSlot, Placement, Policy, PoolPolicy, Sizes, Tenant, TokenPlace, VouchBudget, Words, session_file_words,
};
use shm_ring::Segment;

use crate::node::{Event, Node};
use crate::packets::{Client, INTERFACE, PORT, ROUTER_MAC, Reply};
use crate::receive_loop::Loop;
use crate::xdp_program::XdpProgram;

/// The packets that a node may hold from one loop, unless a test sets `node_frames`.
pub const QUOTA: u32 = 64;
/// How many of a node's [`QUOTA`] may be packets of sessions that are not accepted.
pub const PENDING_QUOTA: u32 = QUOTA * 3 / 4;
/// How many notices of closed sessions a node may hold besides its [`QUOTA`].
pub const NOTICE_QUOTA: u32 = QUOTA / 8;
/// How long a session may stay pending, unless a test sets `pending_timeout`.
pub const PENDING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an accepted session may be silent, unless a test sets `idle_timeout`.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A time that is long enough for expiry to look at every session.
pub const SWEEP: Duration = Duration::from_millis(1100);
/// The time between two steps of expiry.
pub const TICK: Duration = Duration::from_micros(31_250);

/// What a test can change in [`Router::with`].
pub struct Settings {
    pub sizes: Sizes,
    pub policy: Policy,
    pub pool: PoolPolicy,
    /// The device that has the XDP program.
    pub ethernet: Ethernet,
    /// The guard's memory, if a real XDP program supplies it.
    pub guard: Option<Words>,
}

/// An engine and all of its loops, which run only when the test turns them.
pub struct Router {
    pub engine: &'static Engine,
    pub memory: Memory<'static>,
    pub loops: Vec<Loop>,
    pub program: XdpProgram,
    mtu: u32,
    pool: PoolPolicy,
    vouch_budget: Arc<VouchBudget>,
    session_file: &'static [AtomicU64],
}

impl Default for Router {
    fn default() -> Self {
        Self::new()
    }
}

impl Router {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    /// Makes a small router. Its engine and memory are leaked, so that no test has to carry their lifetime.
    pub fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings {
            sizes: Sizes { max_nodes: 3, node_frames: Some(QUOTA), max_sessions: 512, loops: 1, kernel_frames: 128 },
            policy: Policy {
                host: 3,
                max_pending: 512,
                session_rate: Limit::Hard(1_000_000),
                source_budget: Limit::Hard(1_000_000),
                total_budget: 1_000_000,
                ..Policy::default()
            },
            pool: PoolPolicy {
                pending_timeout: Some(Limit::Hard(PENDING_TIMEOUT)),
                idle_timeout: Some(Limit::Hard(IDLE_TIMEOUT)),
                ..PoolPolicy::default()
            },
            ethernet: Ethernet::plain(INTERFACE, ROUTER_MAC, 1500),
            guard: None,
        };
        adjust(&mut settings);

        let layout = Layout::new(settings.sizes).unwrap();
        let session_file: &[AtomicU64] =
            Box::leak(bytemuck::zeroed_slice_box(session_file_words(&layout, &settings.policy)));
        let program = settings.guard.map_or_else(|| XdpProgram::new(settings.sizes.max_sessions), XdpProgram::over);
        let external = ExternalMemory { guard: Some(program.words()), session_file: Some(Box::new(session_file)) };
        let engine: &Engine = Box::leak(Box::new(Engine::new(layout, settings.policy, external).unwrap()));
        let memory = Memory::from_words(vec![0; layout.frame_memory_bytes() as usize / 8].leak());

        let Ethernet { mtu, last_frame, .. } = settings.ethernet;
        let mut loops: Vec<_> =
            (0..layout.loops as u8).map(|index| Loop::new(engine, index, memory, program)).collect();
        for receive_loop in &mut loops {
            receive_loop.set_ethernet(Some(settings.ethernet));
            receive_loop.backend.route.mtu = mtu;
            receive_loop.backend.route.is_shown_by_driver = last_frame == LastFrame::AtDriver;
        }
        Self { engine, memory, loops, program, mtu, pool: settings.pool, vouch_budget: Arc::default(), session_file }
    }

    /// Makes a router that places sessions by token, and its node. The one token is `b"hello"`, which is what
    /// [`open`](Self::open) sends.
    pub fn with_token() -> (Self, Node) {
        let place = TokenPlace { bytes: 5, is_suffix: false };
        let mut router = Self::with(|settings| {
            settings.policy.max_tokens = 1;
            settings.pool.placement = Placement::Token(place);
        });
        let node = router.attach(0);
        let grant = Grant { node: Address::from_bits(node.welcome.address), expires: u64::MAX, single_use: false };
        router.engine.grant(PORT, place, b"hello", grant, |_| false, 0).unwrap();
        (router, node)
    }

    /// The session file that the router would leave if it crashed now.
    pub fn session_file(&self) -> Vec<u8> {
        self.session_file.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect()
    }

    /// Attaches a node to the pool on [`PORT`].
    pub fn attach(&mut self, slot: NodeSlot) -> Node {
        self.attach_to(slot, PORT)
    }

    /// Attaches a node to the pool on `port`.
    pub fn attach_to(&mut self, slot: NodeSlot, port: u16) -> Node {
        self.attach_restored(slot, port, Vec::new())
    }

    /// Attaches a node to the pool on [`PORT`], with other settings than the usual.
    pub fn attach_with(&mut self, slot: NodeSlot, adjust: impl FnOnce(&mut LaneConfig)) -> Node {
        let mut lane_config = self.lane_config(slot, PORT);
        adjust(&mut lane_config);
        self.attach_as(lane_config)
    }

    /// Attaches a node that had these sessions with an earlier router.
    pub fn attach_restored(&mut self, slot: NodeSlot, port: u16, restored: Vec<RestoredSession>) -> Node {
        self.attach_as(LaneConfig { restored, ..self.lane_config(slot, port) })
    }

    /// Attaches an isolated node of this user to the pool on `port`.
    pub fn attach_isolated(&mut self, slot: NodeSlot, port: u16, user: u32) -> Node {
        let (area, _) = Segment::anonymous("net64-test", self.engine.layout().own_area_bytes()).unwrap();
        self.attach_as(LaneConfig { tenant: Tenant::User(user), own_area: Some(area), ..self.lane_config(slot, port) })
    }

    /// Attaches a trusted node that starts a new pool on `port`, though an earlier pool's nodes are still there.
    pub fn attach_to_new_pool(&mut self, slot: NodeSlot, port: u16) -> Node {
        let lane_config = self.lane_config(slot, port);
        self.attach_as(LaneConfig { pool_id: lane_config.address.to_bits(), ..lane_config })
    }

    fn lane_config(&self, slot: NodeSlot, port: u16) -> LaneConfig {
        let address = Address::node(3, slot.into(), 1);
        LaneConfig { pool: self.pool, vouch_budget: self.vouch_budget.clone(), ..LaneConfig::new(address, port) }
    }

    fn attach_as(&mut self, lane_config: LaneConfig) -> Node {
        let layout = self.engine.layout();
        let slot = lane_config.address.index() as NodeSlot;
        let (segment, _) = Segment::anonymous("net64-test", Lanes::segment_bytes(layout, &lane_config)).unwrap();
        let lanes = Lanes::new(&segment, layout, &lane_config).unwrap();
        for ((receive_loop, inbox), outbox) in self.loops.iter_mut().zip(lanes.ingress).zip(lanes.egress) {
            receive_loop.ingress.attach(inbox);
            receive_loop.egress.attach(outbox);
        }

        let receive_area = match lane_config.own_area {
            Some(area) => leak_as_memory(area),
            None => self.memory.slice(0, layout.receive_bytes).unwrap(),
        };
        let send_area = self.memory.slice(layout.send_area(slot), layout.send_bytes).unwrap();
        Node::new(segment, lanes.welcome, receive_area, send_area)
    }

    /// Takes a node through every step of leaving, in the daemon's order.
    pub fn remove(&mut self, slot: NodeSlot) {
        self.withdraw(slot);
        self.detach(slot);
    }

    /// Stops serving a node, and ends its sessions. It keeps its slot and its buffers.
    pub fn withdraw(&mut self, slot: NodeSlot) {
        for receive_loop in &mut self.loops {
            receive_loop.ingress.withdraw(slot, &mut receive_loop.backend, receive_loop.now);
        }
        for receive_loop in &mut self.loops {
            receive_loop.egress.withdraw(slot);
        }
        for receive_loop in &mut self.loops {
            receive_loop.ingress.end_sessions(slot, receive_loop.now);
        }
    }

    /// Frees the slot of a withdrawn node, none of whose messages may still be on its way.
    pub fn detach(&mut self, slot: NodeSlot) {
        for receive_loop in &mut self.loops {
            receive_loop.complete_all();
            assert!(!receive_loop.egress.has_in_flight(slot) && !receive_loop.ingress.has_in_transit(slot));
            assert!(receive_loop.egress.detach(slot).is_some() && receive_loop.ingress.detach(slot).is_some());
        }
    }

    /// Has XDP steer a frame to the first loop, and turns every loop. Returns where the frame lay.
    pub fn receive_frame(&mut self, frame: &[u8]) -> Span {
        self.loops[0].ingress.reclaim();
        let span = self.loops[0].receive_frame(frame);
        self.turn();
        span
    }

    /// Has a client's packet arrive at the first loop, by whichever way its flow has, and turns every loop.
    pub fn receive(&mut self, client: Client, payload: &[u8]) {
        self.loops[0].ingress.reclaim();
        self.loops[0].receive(client, payload);
        self.turn();
    }

    /// Opens a pending session, and returns the one event that `node` gets for it.
    #[track_caller]
    pub fn open(&mut self, node: &mut Node, client: Client) -> Event {
        self.receive(client, b"hello");
        node.take_one()
    }

    /// Opens a session and has `node` accept it. It has no lease yet.
    #[track_caller]
    pub fn connect(&mut self, node: &mut Node, client: Client) -> Event {
        let opened = self.open(node, client);
        node.accept(&opened);
        self.transmit();
        opened
    }

    /// Opens a session and answers it, and has the client send again. Accepting the session then vouches for it.
    #[track_caller]
    pub fn handshake(&mut self, node: &mut Node, client: Client) -> Event {
        let opened = self.open(node, client);
        self.reply(node, &opened, b"cookie");
        self.open(node, client);
        opened
    }

    /// Opens a session that is established at once. It has no lease yet.
    #[track_caller]
    pub fn connect_vouched(&mut self, node: &mut Node, client: Client) -> Event {
        let opened = self.handshake(node, client);
        node.accept(&opened);
        self.transmit();
        opened
    }

    /// Connects a client, and gets its session a lease in each direction, for replies of any length that fits the MTU.
    #[track_caller]
    pub fn connect_leased(&mut self, node: &mut Node, client: Client) -> Event {
        let opened = self.connect(node, client);
        self.open(node, client);
        node.send(&opened, &vec![0; self.longest_payload(client)]);
        assert!(self.transmit()[0].wants_frame());
        self.turn();
        self.loops[opened.lane].step_leases();
        assert!(self.program.steers(client.flow()));
        opened
    }

    /// The longest payload for a client that fits the device's MTU.
    pub fn longest_payload(&self, client: Client) -> usize {
        self.mtu as usize + 14 - client.header_len()
    }

    /// Has a node send a payload, and returns the one reply that leaves. The loops then have a turn.
    #[track_caller]
    pub fn reply(&mut self, node: &mut Node, to: &Event, payload: &[u8]) -> Reply {
        node.send(to, payload);
        let [reply] = self.transmit().try_into().unwrap();
        self.turn();
        reply
    }

    /// Gives every loop one turn.
    pub fn turn(&mut self) {
        for receive_loop in &mut self.loops {
            receive_loop.turn();
        }
    }

    /// Lets time pass, with a turn as often as expiry wants one.
    pub fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_nanos().div_ceil(TICK.as_nanos()) {
            for receive_loop in &mut self.loops {
                receive_loop.now += TICK.as_nanos() as Nanos;
                receive_loop.turn();
            }
        }
    }

    /// Sends and completes all that nodes have asked for, and returns what left since the last call.
    pub fn transmit(&mut self) -> Vec<Reply> {
        let mut replies = Vec::new();
        for receive_loop in &mut self.loops {
            receive_loop.egress.watch_all();
            while receive_loop.egress.send(&mut receive_loop.backend) {}
            receive_loop.complete_all();
            replies.append(&mut receive_loop.backend.sent);
        }
        replies
    }

    /// The sum of every thread's counters.
    pub fn counters(&mut self) -> Counters {
        let mut sum = Counters::default();
        for receive_loop in &mut self.loops {
            sum.add(receive_loop.ingress.counters());
            sum.add(receive_loop.egress.counters());
        }
        sum
    }

    /// The reasons for which packets have been dropped, and how many for each.
    pub fn drops(&mut self) -> Vec<(DropReason, u64)> {
        let counters = self.counters();
        let all = DropReason::ALL.iter().map(|&reason| (reason, counters.drops(reason)));
        all.filter(|&(_, count)| count > 0).collect()
    }

    /// How many sessions are pending, and how many accepted.
    pub fn sessions(&self) -> (u32, u32) {
        let counts = self.engine.session_counts();
        (counts.pending, counts.accepted)
    }

    /// Checks that the loops have every buffer in hand, once each.
    #[track_caller]
    pub fn assert_all_buffers_are_free(&mut self) {
        // The first turn gives spare buffers away, and the second picks them up.
        self.turn();
        self.turn();
        let mut buffers: Vec<u32> = self.loops.iter_mut().flat_map(Loop::free_buffers).collect();
        let all = self.engine.layout().receive_buffers() as usize;
        assert_eq!(buffers.len(), all, "free buffers");
        buffers.sort_unstable();
        buffers.dedup();
        assert_eq!(buffers.len(), all, "distinct free buffers");
    }
}

/// Keeps a segment mapped for ever, and returns a view of it.
#[allow(unsafe_code)]
fn leak_as_memory(segment: Segment) -> Memory<'static> {
    let segment = Box::leak(Box::new(segment));
    // SAFETY: the segment is writable and never unmapped, nothing makes a reference into it, and a router and its nodes
    // stay on one thread.
    unsafe { Memory::from_raw(std::ptr::NonNull::new(segment.as_ptr()).unwrap(), segment.len() as u32) }
}
