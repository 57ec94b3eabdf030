//! One loop of a router, which calls the engine as the daemon does.
//!
//! No lease ends here, because renewing one is mostly the kernel's work.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, anyhow, ensure};
use net64_abi::address::Address;
use net64_abi::packet::FRAME_BYTES;
use net64_attach::umem::Umem;
use net64_engine::{
    Egress, Engine, Ethernet, ExternalMemory, Ingress, LaneConfig, Lanes, Layout, Limit, Nanos, Policy, PoolPolicy,
    QueueFrames, Sizes, Wake,
};
use net64_harness::{INTERFACE, XdpProgram};
use net64_node::Node;
use net64_userspace::xdp::RING_ENTRIES;
use rustix::event::{EventfdFlags, eventfd};
use shm_ring::Segment;

use super::kernel::Kernel;
use super::{Clients, ControlSocket, Nic, PORT, Responder, SERVER_MAC};

/// How far each packet moves the engine's clock, so that expiry does its share of the work.
const PACKET_TIME: Nanos = 100;

/// A router's default for `--max-sessions`.
pub const MAX_SESSIONS: u32 = 128_000;

/// The frames and the tables, with a router's default sizes.
pub struct Host {
    umem: Umem,
    engine: Engine,
    program: XdpProgram,
}

impl Host {
    pub fn new() -> Result<Self> {
        let sizes = Sizes { max_nodes: 8, node_frames: None, max_sessions: MAX_SESSIONS, loops: 1, kernel_frames: 0 };
        let layout =
            Layout::with_queues(sizes, QueueFrames { per_loop: 2 * RING_ENTRIES + 256, chunk_bytes: FRAME_BYTES })?;
        // Every limit is checked and none is reached.
        let policy = Policy {
            session_rate: Limit::Hard(1_000_000),
            source_budget: Limit::Hard(u32::MAX),
            total_budget: u32::MAX,
            accept_partial_checksums: false,
            hash_key: std::array::from_fn(|_| fastrand::u64(..)),
            ..Policy::default()
        };
        let umem = Umem::new(layout.receive_bytes, layout.send_bytes, layout.max_nodes.into())?;
        let program = XdpProgram::new(MAX_SESSIONS);
        let external = ExternalMemory { guard: Some(program.words()), session_file: None };
        Ok(Self { umem, engine: Engine::new(layout, policy, external)?, program })
    }

    pub fn umem(&self) -> &Umem {
        &self.umem
    }
}

pub struct Router<'a> {
    pub nic: Nic<'a>,
    host: &'a Host,
    ingress: Ingress<'a>,
    egress: Egress<'a>,
    now: Nanos,
    _connection: OwnedFd,
}

impl<'a> Router<'a> {
    /// Makes a router, and waits for its one node to attach.
    pub fn new(host: &'a Host, clients: Clients, control: &ControlSocket) -> Result<Self> {
        let memory = host.umem.memory();
        let layout = host.engine.layout();
        let ethernet = Ethernet::plain(INTERFACE, SERVER_MAC, 1500);
        let mut ingress = host.engine.ingress(0, memory)?;
        let mut egress = host.engine.egress(0, memory);
        ingress.set_ethernet(Some(ethernet));
        egress.set_ethernet(Some(ethernet));

        // The engine's clock here is slower than the node's. Packets are still judged, and none is found stale.
        let pool = PoolPolicy { stale_after: None, ..PoolPolicy::default() };
        let lane_config = LaneConfig { pool, ..LaneConfig::new(Address::node(0, 0, 1), PORT) };
        let (segment, rings) = Segment::anonymous("net64-lanes", Lanes::segment_bytes(layout, &lane_config))?;
        let Lanes { ingress: inboxes, egress: outboxes, waker, welcome } = Lanes::new(&segment, layout, &lane_config)?;
        for inbox in inboxes {
            ingress.attach(inbox);
        }
        for outbox in outboxes {
            egress.attach(outbox);
        }

        let send_area = host.umem.lease_send_area(0)?;
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC)?;
        // No router follows this one, so any descriptor will do for the node's presence.
        let any = doorbell.as_fd();
        let bell = waker.bell.source().as_fd();
        let descriptors = [host.umem.receive_area(), send_area.as_fd(), rings.as_fd(), any, bell, any, any];
        let _connection = control.welcome(&welcome, descriptors)?;
        Ok(Self { nic: Nic::new(memory, clients), host, ingress, egress, now: 0, _connection })
    }

    /// A router and its node, both for this thread.
    pub fn with_node(host: &'a Host, clients: Clients) -> Result<(Self, Responder)> {
        let control = ControlSocket::open()?;
        let builder = Node::builder().control(control.path());
        let attaching = std::thread::spawn(|| builder.attach());
        let router = Self::new(host, clients, &control)?;
        let (inbox, out) = attaching.join().map_err(|_| anyhow!("attaching panicked"))??;
        Ok((router, Responder::new(inbox, out)))
    }

    /// Sends every packet and reply the engine's general way.
    pub fn disable_shortcuts(&mut self) {
        self.ingress.disable_shortcuts();
        self.egress.disable_shortcuts();
    }

    /// Gets every client an accepted session that XDP steers. `node` is given the size of each batch, and must accept
    /// the sessions that it opens.
    pub fn connect_all(&mut self, mut node: impl FnMut(usize) -> Result<()>) -> Result<()> {
        // A first packet opens a session, a second may have it accepted, and a third earns its lease.
        self.rounds_through_kernel(3, &mut node)?;
        let count = self.nic.clients.count();
        let steered = self.host.program.leases();
        ensure!(steered == count, "XDP would steer {steered} of {count} sessions");
        Ok(())
    }

    /// Has a node answer every client once, which earns the leases for its replies.
    pub fn lease_replies(&mut self, node: &mut Responder) -> Result<()> {
        self.rounds_through_kernel(1, |_| node.answer())
    }

    /// Has packets of every client come through the kernel, and the node's replies leave that way. Each batch of clients has
    /// all its rounds at once, so few sessions are ever pending.
    fn rounds_through_kernel(&mut self, rounds: usize, mut node: impl FnMut(usize) -> Result<()>) -> Result<()> {
        const BATCH: usize = 200;
        let mut kernel = Kernel::new(self.host.umem.memory());
        let count = self.nic.clients.count();
        for first in (0..count).step_by(BATCH).flat_map(|first| std::iter::repeat_n(first, rounds)) {
            let free = self.ingress.free_buffers().frames;
            let clients = first..count.min(first + BATCH);
            let datagrams = clients.map(|n| kernel.receive(free, &self.nic.clients, n)).collect::<Result<Vec<_>>>()?;
            for datagram in &datagrams {
                self.host.program.pass(datagram.flow);
            }
            self.ingress.receive_datagrams(&datagrams, self.now);
            // The NIC has no frames yet, so this turn only lends the datagrams.
            self.receive();
            node(datagrams.len())?;

            self.egress.send(&mut kernel);
            self.egress.report_completed();
            for frame in kernel.error_queue.drain(..) {
                self.ingress.receive_sent_frame(&frame.as_sent_frame(), self.now);
            }
            self.ingress.begin_leases(u64::MAX);
        }
        Ok(())
    }

    /// The NIC's work: packets from clients drawn at random land in free frames.
    pub fn arrive(&mut self, packets: usize) -> Result<()> {
        self.nic.receive_any(self.ingress.queue_frames(0), packets)
    }

    /// A turn of the receive loop.
    #[inline(never)]
    pub fn receive(&mut self) {
        self.now += PACKET_TIME * self.nic.received.len() as Nanos;
        self.ingress.reclaim();
        self.ingress.run_commands(&mut (), self.now);
        self.ingress.receive_frames(&self.nic.received, self.now);
        self.ingress.expire(self.now);
        self.ingress.publish(|wake| {
            if let Wake::Node(_, waker) = wake {
                waker.notify();
            }
        });
    }

    /// A turn of the TX worker, in which the NIC finishes with all that it is given.
    #[inline(never)]
    pub fn send(&mut self) {
        self.egress.send(&mut self.nic);
        for frame in &self.nic.sent {
            self.egress.complete(frame.offset);
        }
        self.egress.report_completed();
    }
}
