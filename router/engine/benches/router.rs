//! What the engine costs a packet, on one thread and with no kernel.
//!
//! | group | what is timed |
//! |---|---|
//! | `round` | all of the router's work for an echo: reclaim, parse, checksum, session, lend, reply header, complete |
//! | `receive` | the [`Ingress`] half of that |
//! | `send` | the [`Egress`] half |
//! | `swap_headers` | the least that an echo can do: it swaps addresses in place, and checks and sums nothing |
//! | `open` | `receive`, where every packet is the first of its flow, and so comes through the kernel |
//!
//! An iteration is a batch of [`BATCH`] IPv4 packets, from clients in a shuffled order. In an echo, every session has
//! a lease in each direction.
//!
//! # What is left out
//!
//! The engine writes its record over a packet's headers, so no frame can be received twice. Before each batch a
//! stand-in for the NIC therefore writes whole packets into free frames, and between the halves a stand-in for the node
//! writes the replies. Neither is the router's work, so the clock is stopped for both, in every group alike. So:
//!
//! - Frames and rings are in this core's cache. In a router they come from a device or another core, which costs more.
//!   The session tables are as warm as their size lets them be, and share the cache with the stand-ins' data.
//! - No lease ends, because renewing one is mostly the kernel's work.
//! - The clock is read twice for each timed half, and that is counted. It is spread over the batch.

use std::hint::black_box;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use net64_abi::address::Address;
use net64_abi::lane;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, MAX_WIRE_BYTES, SOCKET_HEADROOM, Span, Written};
use net64_abi::record::{EventRecord, SendRecord};
use net64_engine::{
    Egress, Engine, Ethernet, ExternalMemory, Ingress, LaneConfig, Lanes, Layout, Limit, Nanos, NodeSlot, Policy,
    QueueFrames, Sizes, Transmit, Wake,
};
use net64_harness::{Client, INTERFACE, PORT, ROUTER_MAC, Route, XdpProgram, bytes_at};
use shm_ring::{Consumer, Producer, Ring, Segment};

/// How many packets a busy receive loop takes from a queue in a turn.
const BATCH: usize = 256;
const PAYLOADS: [usize; 3] = [64, 400, 1200];
const SESSIONS: [usize; 2] = [1_000, 100_000];

const HEADER_BYTES: usize = 42;

/// The engine's clock moves this much in a batch, so that expiry does its share of the work.
const BATCH_TIME: Nanos = 25_000;

/// Stands in for the receiving side of the NIC and of the kernel.
struct Clients {
    /// The flows, in the order in which they open.
    flows: Vec<Flow>,
    headers: Vec<[u8; HEADER_BYTES]>,
    payload: Vec<u8>,
    next: usize,
}

impl Clients {
    fn new(count: usize, payload_len: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let payload: Vec<u8> = (0..payload_len).map(|_| random.u8(..)).collect();
        let mut flows = Vec::with_capacity(count);
        let mut headers = Vec::with_capacity(count);
        for mut client in (0..count as u32).map(Client::v4) {
            client.address.set_port(random.u16(1024..));
            flows.push(client.flow());
            headers.push(*client.frame(&payload).first_chunk().unwrap());
        }
        Self { flows, headers, payload, next: 0 }
    }

    /// Makes the order of packets differ from that in which the sessions were opened, and so laid out.
    fn shuffle(&mut self) {
        fastrand::Rng::with_seed(1).shuffle(&mut self.headers);
    }

    /// Writes the next client's packet into the frame at `buffer`.
    fn fill(&mut self, memory: Memory<'_>, buffer: u32) -> Span {
        let offset = buffer + FRAME_BYTES - MAX_WIRE_BYTES;
        memory.write_bytes(offset, &self.headers[self.next]).unwrap();
        memory.write_bytes(offset + HEADER_BYTES as u32, &self.payload).unwrap();
        self.next = (self.next + 1) % self.headers.len();
        Span { offset, len: (HEADER_BYTES + self.payload.len()) as u32 }
    }

    /// Writes the next client's payload into the frame at `buffer`, as a socket does.
    fn fill_datagram(&mut self, memory: Memory<'_>, buffer: u32) -> Datagram {
        let payload = Span { offset: buffer + SOCKET_HEADROOM, len: self.payload.len() as u32 };
        memory.write_bytes(payload.offset, &self.payload).unwrap();
        let flow = self.flows[self.next];
        self.next = (self.next + 1) % self.flows.len();
        Datagram { interface: INTERFACE, ..Datagram::new(flow, payload) }
    }
}

/// Stands in for the sending side of the NIC and of the kernel, and is never short of room.
#[derive(Default)]
struct Device {
    frames: Vec<Span>,
    datagrams: Vec<Datagram>,
}

impl Transmit for Device {
    fn room(&self) -> usize {
        BATCH
    }

    fn submit(&mut self, _: u8, frames: &[Span]) {
        self.frames.extend_from_slice(frames);
    }

    fn write(&mut self, _: NodeSlot, datagrams: &[Datagram]) -> Written {
        self.datagrams.extend_from_slice(datagrams);
        Written { sent: datagrams.len(), failed: 0 }
    }

    fn corrupt(&mut self, _: NodeSlot) {
        panic!("the outbox is corrupt");
    }
}

/// Stands in for a node.
struct Node {
    segment: Segment,
    inbox: Consumer,
    outbox: Producer,
    send_area: Memory<'static>,
    headroom: u32,
    released: u64,
}

impl Node {
    /// Makes a request of this kind for each event of a whole batch, packed several to a frame as the SDK packs them.
    fn answer(&mut self, memory: Memory<'_>, expected: Option<u16>, kind: u16, payload: &[u8]) {
        let mut entries = [0; BATCH];
        assert_eq!(self.inbox.pop_batch(&mut entries), Ok(BATCH), "packets were dropped");
        let size = (self.headroom + payload.len() as u32).next_multiple_of(64);
        let per_frame = FRAME_BYTES / size;
        for (number, entry) in (0..).zip(&mut entries) {
            let event: EventRecord = memory.read(*entry).unwrap();
            assert!(expected.is_none_or(|expected| event.kind == expected));
            *entry = number / per_frame * FRAME_BYTES + number % per_frame * size;
            let at = *entry + self.headroom;
            let len = payload.len() as u16;
            self.send_area.write(*entry, SendRecord { session: event.session, payload: at, len, kind }).unwrap();
            self.send_area.write_bytes(at, payload).unwrap();
        }

        assert_eq!(self.outbox.push_batch_quietly(&entries), Ok(BATCH));
        self.released += BATCH as u64;
        self.segment.atomic_u64(lane::FIRST_LANE + lane::RELEASED).unwrap().store(self.released, Ordering::Release);
    }
}

/// How long each half of an echo took.
struct EchoTimes {
    receiving: Duration,
    sending: Duration,
}

/// One loop with one node, sized as a router is by default.
struct Router {
    program: XdpProgram,
    memory: Memory<'static>,
    ingress: Ingress<'static>,
    egress: Egress<'static>,
    node: Node,
    device: Device,
    clients: Clients,
    frames: Vec<Span>,
    now: Nanos,
}

impl Router {
    fn new(clients: Clients) -> Self {
        let sizes = Sizes { max_nodes: 8, node_frames: None, max_sessions: 128_000, loops: 1, kernel_frames: 0 };
        let layout = Layout::with_queues(sizes, QueueFrames { per_loop: 8448, chunk_bytes: FRAME_BYTES }).unwrap();
        // Every limit is checked and none is reached.
        let policy = Policy {
            session_rate: Limit::Hard(1_000_000),
            source_budget: Limit::Hard(100_000_000),
            total_budget: 100_000_000,
            accept_partial_checksums: false,
            ..Policy::default()
        };
        let program = XdpProgram::new(sizes.max_sessions);
        let external = ExternalMemory { guard: Some(program.words()), session_file: None };
        let engine: &Engine = Box::leak(Box::new(Engine::new(layout, policy, external).unwrap()));
        let memory = page_aligned(layout.frame_memory_bytes());
        let mut ingress = engine.ingress(0, memory).unwrap();
        let mut egress = engine.egress(0, memory);
        let ethernet = Ethernet::plain(INTERFACE, ROUTER_MAC, 1500);
        ingress.set_ethernet(Some(ethernet));
        egress.set_ethernet(Some(ethernet));

        let lane_config = LaneConfig::new(Address::node(0, 0, 1), PORT);
        let (segment, _) = Segment::anonymous("net64-bench", Lanes::segment_bytes(&layout, &lane_config)).unwrap();
        let mut lanes = Lanes::new(&segment, &layout, &lane_config).unwrap();
        ingress.attach(lanes.ingress.remove(0));
        egress.attach(lanes.egress.remove(0));

        let ring = |offset| Ring::open_in(&segment, lane::FIRST_LANE + offset).unwrap();
        let node = Node {
            inbox: ring(lane::INBOX).consumer().unwrap(),
            outbox: ring(lanes.welcome.outbox_offset as usize).producer().unwrap(),
            segment,
            send_area: memory.slice(layout.send_area(0), layout.send_bytes).unwrap(),
            headroom: lanes.welcome.send_headroom,
            released: 0,
        };
        Self { program, memory, ingress, egress, node, device: Device::default(), clients, frames: Vec::new(), now: 0 }
    }

    /// A router in which every client has an accepted session, with a lease in each direction.
    fn connected(sessions: usize, payload_len: usize) -> Self {
        let mut router = Self::new(Clients::new(sessions, payload_len));
        for _ in 0..sessions.div_ceil(BATCH) {
            router.receive_datagrams();
            router.node.answer(router.memory, None, SendRecord::ACCEPT, &[]);
            router.send();
        }
        for _ in 0..sessions.div_ceil(BATCH) {
            router.echo_through_kernel();
        }
        assert_eq!(router.program.leases(), sessions, "XDP would not steer every session");
        router.clients.shuffle();
        router
    }

    /// Echoes a batch through the kernel, which earns its sessions their leases.
    fn echo_through_kernel(&mut self) {
        self.receive_datagrams();
        self.node.answer(self.memory, Some(EventRecord::PACKET), SendRecord::SEND, &self.clients.payload);
        self.send();
        for datagram in self.device.datagrams.drain(..) {
            for frame in Route::default().show(&datagram, &bytes_at(self.memory, datagram.payload)) {
                self.ingress.receive_sent_frame(&frame.as_sent_frame(), self.now);
            }
        }
        self.ingress.begin_leases(u64::MAX);
    }

    /// Receives a batch from AF_XDP, and returns how long the engine took.
    fn receive_frames(&mut self) -> Duration {
        let free = self.ingress.queue_frames(0);
        self.frames.clear();
        for buffer in free.drain(free.len() - BATCH..) {
            self.frames.push(self.clients.fill(self.memory, buffer));
        }
        self.turn(&[])
    }

    /// Receives a batch from a socket, and returns how long the engine took.
    fn receive_datagrams(&mut self) -> Duration {
        let free = self.ingress.free_buffers().frames;
        let buffers = free.drain(free.len() - BATCH..);
        let datagrams: Vec<_> = buffers.map(|buffer| self.clients.fill_datagram(self.memory, buffer)).collect();
        for datagram in &datagrams {
            self.program.pass(datagram.flow);
        }
        self.frames.clear();
        self.turn(&datagrams)
    }

    /// Takes a turn in which `self.frames` and these datagrams arrive, and returns how long that took.
    fn turn(&mut self, datagrams: &[Datagram]) -> Duration {
        self.now += BATCH_TIME;
        timed(|| {
            self.ingress.reclaim();
            self.ingress.run_commands(&mut (), self.now);
            self.ingress.receive_frames(&self.frames, self.now);
            self.ingress.receive_datagrams(datagrams, self.now);
            self.ingress.expire(self.now);
            self.ingress.publish(|wake| match wake {
                Wake::Node(_, waker) => waker.notify(),
                Wake::Loop(_) | Wake::Corrupt(_) => panic!("only the node should be woken"),
            });
        })
    }

    /// Serves a batch of requests, and returns how long the engine took.
    fn send(&mut self) -> Duration {
        self.device.frames.clear();
        timed(|| {
            self.egress.send(&mut self.device);
            for frame in &self.device.frames {
                self.egress.complete(frame.offset);
            }
            self.egress.report_completed();
        })
    }

    /// Echoes a batch, and returns how long each half took.
    fn echo(&mut self) -> EchoTimes {
        let receiving = self.receive_frames();
        self.node.answer(self.memory, Some(EventRecord::PACKET), SendRecord::SEND, &self.clients.payload);
        let sending = self.send();
        assert_eq!(self.device.frames.len(), BATCH, "replies were dropped, or left the fast path");
        EchoTimes { receiving, sending }
    }

    /// Opens a batch of sessions, and returns how long that took. The node closes them, and once all clients have had
    /// a turn the engine forgets them, with the clock stopped. The table thus fills and empties as in a flood.
    fn open(&mut self) -> Duration {
        let opening = self.receive_datagrams();
        self.node.answer(self.memory, Some(EventRecord::OPENED), SendRecord::CLOSE, &[]);
        self.send();
        if self.clients.next == 0 {
            self.ingress.end_sessions(0, 0);
        }
        opening
    }
}

/// Makes a frame memory whose frames lie across cache lines and pages as they do in a real mapping.
fn page_aligned(bytes: u32) -> Memory<'static> {
    const PAGE: usize = 4096;
    let memory = Memory::from_words(vec![0; (bytes as usize + PAGE) / 8].leak());
    memory.slice(memory.as_ptr().align_offset(PAGE) as u32, bytes).unwrap()
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn echoes(criterion: &mut Criterion) {
    type Share = fn(EchoTimes) -> Duration;
    let groups: [(&str, Share); 3] = [
        ("round", |times| times.receiving + times.sending),
        ("receive", |times| times.receiving),
        ("send", |times| times.sending),
    ];
    for payload_len in PAYLOADS {
        for sessions in SESSIONS {
            // The router is made on first use, so that listing or filtering the benchmarks builds no tables.
            let mut router = None;
            for (name, share) in groups {
                let id = BenchmarkId::new(format!("{payload_len}_bytes"), format!("{sessions}_sessions"));
                let mut group = criterion.benchmark_group(name);
                group.throughput(Throughput::Elements(BATCH as u64)).bench_function(id, |bencher| {
                    let router = router.get_or_insert_with(|| Router::connected(sessions, payload_len));
                    bencher.iter_custom(|batches| (0..batches).map(|_| share(router.echo())).sum());
                });
            }
        }
    }
}

/// Swaps a frame's source and destination. That leaves both checksums right, so the payload is never read.
fn swap(memory: Memory<'_>, frame: Span) -> Option<()> {
    let [to, from]: [[u8; 6]; 2] = memory.read(frame.offset)?;
    memory.write(frame.offset, [from, to])?;
    let [from, to]: [u32; 2] = memory.read(frame.offset + 26)?;
    memory.write(frame.offset + 26, [to, from])?;
    let [from, to]: [u16; 2] = memory.read(frame.offset + 34)?;
    memory.write(frame.offset + 34, [to, from])
}

fn swap_headers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("swap_headers");
    group.throughput(Throughput::Elements(BATCH as u64));
    // The engine alternates between two batches' worth of frames, so this does too.
    let memory = page_aligned(2 * BATCH as u32 * FRAME_BYTES);
    let mut buffers = (0..memory.len()).step_by(FRAME_BYTES as usize).cycle();
    for payload_len in PAYLOADS {
        let mut clients = Clients::new(SESSIONS[0], payload_len);
        let mut batch = || {
            let frames: [Span; BATCH] = std::array::from_fn(|_| clients.fill(memory, buffers.next().unwrap()));
            timed(|| {
                for &frame in black_box(&frames) {
                    swap(black_box(memory), frame).unwrap();
                }
            })
        };
        group.bench_function(format!("{payload_len}_bytes"), |bencher| {
            bencher.iter_custom(|batches| (0..batches).map(|_| batch()).sum());
        });
    }
}

fn opening(criterion: &mut Criterion) {
    let mut router = None;
    let mut group = criterion.benchmark_group("open");
    group.throughput(Throughput::Elements(BATCH as u64)).bench_function("64_bytes", |bencher| {
        let router = router.get_or_insert_with(|| Router::new(Clients::new(64 * BATCH, 64)));
        bencher.iter_custom(|batches| (0..batches).map(|_| router.open()).sum());
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = echoes, swap_headers, opening
}
criterion_main!(benches);
