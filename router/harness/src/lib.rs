//! A router with no kernel: the engine, its loops, and stand-ins for all around them.
//!
//! **Internal.** It is for tests, and panics when it is surprised.

mod link;
mod node;
mod packets;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use link::RecordingLink;
use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, MAX_WIRE_BYTES, SOCKET_HEADROOM, Span};
use net64_engine::{
    Counters, DropReason, Egress, Engine, Ethernet, ExternalMemory, FreeBuffers, Ingress, LaneConfig, Lanes, Layout,
    Nanos, NodeSlot, Policy, PoolPolicy, Route, Routes, Sizes, VouchBudget, Wake, Words, session_file_words,
};
pub use node::{Event, Node};
pub use packets::{Client, PORT, ROUTER_MAC, Reply, seal};
use shm_ring::Segment;

/// The packets that a node may hold from one loop, unless a test sets `node_frames`.
pub const QUOTA: u32 = 64;
/// How many of them may be of sessions that are not accepted.
pub const STRANGERS: u32 = QUOTA * 3 / 4;
/// The notices that it may hold besides.
pub const NOTICES: u32 = QUOTA / 8;
pub const PENDING_TIMEOUT: Duration = Duration::from_secs(5);
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for expiry to look at every session.
pub const SWEEP: Duration = Duration::from_millis(1100);

const TICK: Duration = Duration::from_micros(31_250);

pub struct Settings {
    pub sizes: Sizes,
    pub policy: Policy,
    pub pool: PoolPolicy,
    pub mtu: u32,
    /// An XDP program's.
    pub guard: Option<Words>,
}

pub struct Router {
    pub engine: &'static Engine,
    pub memory: Memory<'static>,
    pub loops: Vec<Loop>,
    pool: PoolPolicy,
    vouch_budget: Arc<VouchBudget>,
    register: &'static [AtomicU64],
}

/// Both sides of one receive loop.
pub struct Loop {
    pub ingress: Ingress<'static>,
    pub egress: Egress<'static>,
    pub link: RecordingLink,
    pub now: Nanos,
    /// The nodes whose inbox was reported corrupt.
    pub corrupt: Vec<NodeSlot>,
    /// The loops that this one asked to have woken.
    pub woken: Vec<u8>,
    memory: Memory<'static>,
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

    /// A small router. Its engine and memory are leaked, so that no test has to carry their lifetime.
    pub fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings {
            sizes: Sizes { max_nodes: 3, node_frames: Some(QUOTA), max_sessions: 512, loops: 1, kernel_frames: 128 },
            policy: Policy { host: 3, max_pending: 512, session_rate: 1_000_000, ..Policy::default() },
            pool: PoolPolicy {
                pending_timeout: Some(PENDING_TIMEOUT),
                idle_timeout: Some(IDLE_TIMEOUT),
                ..PoolPolicy::default()
            },
            mtu: 1500,
            guard: None,
        };
        adjust(&mut settings);
        let layout = Layout::new(settings.sizes).unwrap();
        let register: &[AtomicU64] =
            Box::leak(bytemuck::zeroed_slice_box(session_file_words(&layout, &settings.policy)));
        let shared = ExternalMemory { guard: settings.guard, session_file: Some(Box::new(register)) };
        let engine: &Engine = Box::leak(Box::new(Engine::new(layout, settings.policy, shared).unwrap()));
        let memory = Memory::from_words(vec![0; layout.frame_memory_bytes() as usize / 8].leak());
        let new_loop = |index| Loop {
            ingress: engine.ingress(index, memory).unwrap(),
            egress: engine.egress(
                index,
                memory,
                Some(Ethernet::new(ROUTER_MAC, Routes::new(vec![Route::on_link(settings.mtu)]).into())),
            ),
            link: RecordingLink::new(memory),
            now: 0,
            corrupt: Vec::new(),
            woken: Vec::new(),
            memory,
        };
        let loops = (0..layout.loops as u8).map(new_loop).collect();
        Self { engine, memory, loops, pool: settings.pool, vouch_budget: Arc::default(), register }
    }

    /// What it would leave if it crashed now.
    pub fn register(&self) -> Vec<u8> {
        self.register.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect()
    }

    /// Attaches a node to the pool on [`PORT`].
    pub fn attach(&mut self, slot: NodeSlot) -> Node {
        self.attach_to(slot, PORT)
    }

    pub fn attach_to(&mut self, slot: NodeSlot, port: u16) -> Node {
        self.attach_keeping(slot, port, Vec::new())
    }

    pub fn attach_keeping(&mut self, slot: NodeSlot, port: u16, restored: Vec<RestoredSession>) -> Node {
        let (layout, address) = (self.engine.layout(), Address::node(3, slot.into(), 1));
        let lane_config = LaneConfig {
            pool: self.pool,
            vouch_budget: self.vouch_budget.clone(),
            restored,
            ..LaneConfig::new(address, port)
        };
        let (segment, _) = Segment::anonymous("net64-test", Lanes::segment_bytes(layout, &lane_config)).unwrap();
        let lanes = Lanes::new(&segment, layout, &lane_config).unwrap();
        for ((each, inbox), outbox) in self.loops.iter_mut().zip(lanes.ingress).zip(lanes.egress) {
            each.ingress.attach(inbox);
            each.egress.attach(outbox);
        }
        let receive_area = self.memory.slice(0, layout.receive_bytes).unwrap();
        let send_area = self.memory.slice(layout.send_area(slot), layout.send_bytes).unwrap();
        Node::new(segment, lanes.welcome, receive_area, send_area)
    }

    /// Takes a node through every step of leaving, in the daemon's order.
    pub fn remove(&mut self, slot: NodeSlot) {
        self.loops.iter_mut().for_each(|each| each.ingress.withdraw(slot, &mut each.link, each.now));
        self.loops.iter_mut().for_each(|each| each.egress.withdraw(slot));
        self.loops.iter_mut().for_each(|each| each.ingress.end_sessions(slot, each.now));
        for each in &mut self.loops {
            each.complete_all();
            assert!(!each.egress.has_in_flight(slot) && !each.ingress.has_in_transit(slot));
            assert!(each.egress.detach(slot).is_some() && each.ingress.detach(slot).is_some());
        }
    }

    /// A whole turn of the first loop, in which this Ethernet frame arrives.
    pub fn receive_frame(&mut self, frame: &[u8]) -> Span {
        self.loops[0].ingress.reclaim();
        let span = self.loops[0].receive_frame(frame);
        self.turn();
        span
    }

    pub fn receive(&mut self, client: Client, payload: &[u8]) {
        self.receive_frame(&client.frame(payload));
    }

    /// Opens a pending session, and returns the one event that `node` gets for it.
    #[track_caller]
    pub fn open(&mut self, node: &mut Node, client: Client) -> Event {
        self.receive(client, b"hello");
        node.take_one()
    }

    /// Opens a session and has `node` accept it.
    #[track_caller]
    pub fn connect(&mut self, node: &mut Node, client: Client) -> Event {
        let opened = self.open(node, client);
        node.accept(&opened);
        self.transmit();
        opened
    }

    pub fn turn(&mut self) {
        self.loops.iter_mut().for_each(Loop::turn);
    }

    /// Lets time pass, with a turn as often as expiry wants one.
    pub fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_nanos().div_ceil(TICK.as_nanos()) {
            for each in &mut self.loops {
                each.now += TICK.as_nanos() as Nanos;
                each.turn();
            }
        }
    }

    /// Sends and completes all that nodes have asked for, and returns what left since the last call.
    pub fn transmit(&mut self) -> Vec<Reply> {
        let mut replies = Vec::new();
        for each in &mut self.loops {
            while each.egress.send(&mut each.link) {}
            each.complete_all();
            replies.append(&mut each.link.sent);
        }
        replies
    }

    /// The sum of every thread's counters.
    pub fn counters(&mut self) -> Counters {
        let mut sum = Counters::default();
        for each in &mut self.loops {
            sum.add(each.ingress.counters());
            sum.add(each.egress.counters());
        }
        sum
    }

    /// The reasons that have been counted, and how often.
    pub fn drops(&mut self) -> Vec<(DropReason, u64)> {
        let counters = self.counters();
        DropReason::ALL.iter().map(|&reason| (reason, counters.drops(reason))).filter(|drops| drops.1 > 0).collect()
    }

    /// How many sessions are pending, and how many accepted.
    pub fn sessions(&self) -> (u32, u32) {
        let counts = self.engine.session_counts();
        (counts.pending, counts.accepted)
    }

    /// Checks that the loops have every place in hand, once each.
    #[track_caller]
    pub fn assert_all_buffers_are_free(&mut self) {
        // The first turn gives spare places away, and the second picks them up.
        self.turn();
        self.turn();
        let mut places: Vec<u32> = self.loops.iter_mut().flat_map(Loop::free_buffers).collect();
        let all = self.engine.layout().receive_buffers() as usize;
        assert_eq!(places.len(), all, "free places");
        places.sort_unstable();
        places.dedup();
        assert_eq!(places.len(), all, "distinct free places");
    }
}

impl Loop {
    /// Hands the engine a frame as AF_XDP would. Nodes see nothing of it until the next turn.
    pub fn receive_frame(&mut self, frame: &[u8]) -> Span {
        let place = self.ingress.free_buffers().frames.pop().expect("a free frame");
        let span = self.fill(place, frame);
        self.ingress.receive_frames(&[span], self.now);
        span
    }

    /// Writes an Ethernet frame where the kernel would.
    pub fn fill(&self, place: u32, frame: &[u8]) -> Span {
        assert!(frame.len() <= MAX_WIRE_BYTES as usize);
        let offset = place + FRAME_BYTES - MAX_WIRE_BYTES;
        self.memory.write_bytes(offset, frame).unwrap();
        Span { offset, len: frame.len() as u32 }
    }

    /// Hands the engine a datagram as a socket would, in a large buffer if it needs one.
    pub fn receive_datagram(&mut self, flow: Flow, scope: u32, payload: &[u8]) {
        let len = payload.len() as u32;
        let FreeBuffers { frames, large: large_buffers } = self.ingress.free_buffers();
        let place = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large_buffers.pop() };
        let offset = place.expect("a free place") + SOCKET_HEADROOM;
        self.memory.write_bytes(offset, payload).unwrap();
        self.ingress.receive_datagrams(&[Datagram { flow, scope, payload: Span { offset, len } }], self.now);
    }

    /// All of a receive loop's turn but the reading of queues and sockets.
    pub fn turn(&mut self) {
        self.ingress.reclaim();
        self.ingress.run_commands(&mut self.link, self.now);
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
        self.egress.complete(self.link.finish(position));
        self.egress.report_completed();
    }

    pub fn complete_all(&mut self) {
        while !self.link.on_wire.is_empty() {
            self.complete(0);
        }
        self.egress.report_completed();
    }

    pub fn free_buffers(&mut self) -> Vec<u32> {
        let FreeBuffers { frames, large: large_buffers } = self.ingress.free_buffers();
        [&frames[..], &large_buffers[..]].concat()
    }
}

pub fn bytes_at(memory: Memory<'_>, span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len as usize];
    memory.read_bytes(span.offset, &mut bytes).expect("the span lies in the memory");
    bytes
}

pub fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Runs a property once for each seed. The last seed that a failed test prints is the one that failed.
pub fn for_seeds(seeds: u64, mut property: impl FnMut(&mut fastrand::Rng)) {
    for seed in 0..seeds {
        println!("seed {seed}");
        property(&mut fastrand::Rng::with_seed(seed));
    }
}
