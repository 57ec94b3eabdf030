//! The engine, with as little of a daemon as it needs: one loop that runs when it is called, and a socket at which nodes
//! attach.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Ip, SOCKET_HEADROOM, Span, Written};
use net64_abi::record::IpOptions;
use net64_attach::handshake::{self, Claim, NodeRequest};
use net64_attach::umem::Umem;
use net64_engine::{
    DropReason, Engine, ExternalMemory, FreeBuffers, Grant, Ingress, Kernel, LaneConfig, Lanes, Layout, Nanos,
    NodeSlot, Placement, Policy, PoolPolicy, Roster, Sizes, Source, Transmit, Wake,
};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shm_ring::Segment;
use tempfile::TempDir;

use crate::core::{Core, Loop};
use crate::nodes::{AttachedNode, MAX_NODES, Nodes};
use crate::wire::{Received, ToRouter, Wire};

const SIZES: Sizes =
    Sizes { max_nodes: MAX_NODES, node_frames: None, max_sessions: 16_384, loops: 1, kernel_frames: 0 };

const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
const ACCEPT_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(crate) struct Router {
    core: Core,
    /// The policy for the nodes that attach from now on.
    pool: PoolPolicy,
    nodes: Nodes,
    roster: Roster,
    listener: OwnedFd,
    folder: TempDir,
}

impl Router {
    pub(crate) fn new() -> Result<Self> {
        let layout = Layout::new(SIZES)?;
        let policy = Policy { max_tokens: SIZES.max_sessions, ..Policy::default() };
        let engine = Engine::new(layout, policy, ExternalMemory::default())?;
        let umem = Umem::new(layout.receive_bytes, layout.send_bytes, layout.max_nodes.into())?;
        let router = Self {
            core: Core::new(engine, umem)?,
            pool: PoolPolicy { stall_timeout: None, stale_after: None, ..PoolPolicy::default() },
            nodes: Nodes::default(),
            roster: Roster::default(),
            listener: rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?,
            folder: TempDir::with_prefix("net64-")?,
        };
        rustix::net::bind(&router.listener, &SocketAddrUnix::new(router.control_path())?)?;
        rustix::net::listen(&router.listener, MAX_NODES.into())?;
        Ok(router)
    }

    pub(crate) fn control_path(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    pub(crate) fn engine(&self) -> &Engine {
        self.core.engine()
    }

    /// Sets the placement for the nodes that attach from now on.
    pub(crate) fn set_placement(&mut self, placement: Placement) {
        self.pool.placement = placement;
    }

    /// Attaches or refuses a node, if one connects within a millisecond.
    pub(crate) fn accept_node(&mut self) {
        if is_ready(&self.listener, PollFlags::IN, Some(&ACCEPT_TIMEOUT))
            && let Ok(connection) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC)
            && is_ready(&connection, PollFlags::IN, None)
            && let Ok(Some(request)) = handshake::read_request(connection.as_fd())
            && let Err(error) = self.attach(&connection, request)
        {
            handshake::refuse(connection.as_fd(), &error.to_string());
        }
    }

    fn attach(&mut self, connection: &OwnedFd, request: NodeRequest) -> Result<()> {
        let port = self.nodes.choose_port(request.port, request.claim == Claim::Pool)?;
        let (slot, address) = self.nodes.choose_slot()?;
        let config = LaneConfig {
            name: request.listed_name,
            pool: self.pool,
            keeps_while_sending: request.keeps_while_sending,
            ..LaneConfig::new(address, port)
        };

        let (engine, umem) = self.core.parts();
        let (segment, lanes) = Segment::anonymous("net64-lanes", Lanes::segment_bytes(engine.layout(), &config))?;
        let Lanes { ingress: mut inboxes, egress: mut outboxes, waker, welcome } =
            Lanes::new(&segment, engine.layout(), &config)?;
        let send_area = umem.lease_send_area(slot.into())?;
        self.roster.add(&config, segment, welcome.roster_offset, waker.clone());

        // One eventfd stands in for the presence and both doorbells, none of which this router looks at.
        let unused = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let unused = unused.as_fd();
        let bell = waker.eventfd.as_fd();
        let descriptors = [umem.receive_area(), send_area.as_fd(), lanes.as_fd(), unused, bell, unused, unused];
        handshake::welcome(connection.as_fd(), welcome, &descriptors)?;

        self.core.with_loop(|_, Loop { ingress, egress }| {
            egress.attach(outboxes.remove(0));
            ingress.attach(inboxes.remove(0));
            ingress.set_draining(slot, request.draining);
        });
        let connection = Some(connection.try_clone()?);
        self.nodes.insert(slot, AttachedNode { config, is_in_pool: request.claim == Claim::Pool, connection });
        Ok(())
    }

    /// The addresses of the nodes that are attached, in the order in which they came.
    pub(crate) fn node_addresses(&self) -> Vec<Address> {
        self.nodes.addresses()
    }

    pub(crate) fn add_token(&self, token: &[u8], grant: Grant, now: Nanos) -> Result<()> {
        let config = self.nodes.config_of(grant.node).ok_or("there is no such node")?;
        let place =
            config.pool.placement.token().ok_or("call `route_by_prefix` or `route_by_suffix` before `attach`")?;
        let attached = self.nodes.addresses();
        let has_left = |node| !attached.contains(&node);
        Ok(self.engine().grant(config.port, place, token, grant, has_left, now)?)
    }

    /// Runs one turn of the loop, and returns whether another turn may find more to do.
    pub(crate) fn turn(&mut self, wire: &mut Wire) -> bool {
        let now = wire.now();
        let Self { core, nodes, roster, .. } = self;
        core.with_loop(|umem, Loop { ingress, egress }| {
            let kernel = &mut SimulatedKernel { wire, memory: umem.memory() };
            ingress.reclaim();
            let mut is_busy = ingress.run_commands(kernel, now);
            is_busy |= egress.send(kernel);
            egress.report_completed();

            while let Some(datagram) = kernel.wire.take_for_router() {
                receive(ingress, umem.memory(), &datagram, now);
            }
            ingress.expire(now);

            nodes.retain(|slot, node| {
                // A node is withdrawn only in a quiet turn, so that all that it flushed has been carried out.
                if !is_busy && node.connection.as_ref().is_some_and(has_hung_up) {
                    node.connection = None;
                    ingress.withdraw(slot, kernel, now);
                    egress.withdraw(slot);
                    ingress.end_sessions(slot, now);
                    is_busy = true;
                }
                if node.connection.is_some() || ingress.has_in_transit(slot) {
                    return true;
                }
                roster.remove(slot);
                if umem.is_leased(slot.into()) {
                    return true;
                }
                let has_left_egress = egress.detach(slot).is_some();
                let has_left_ingress = ingress.detach(slot).is_some();
                !(has_left_egress && has_left_ingress)
            });

            ingress.publish(|wake| match wake {
                Wake::Node(waker) => waker.notify(),
                Wake::Corrupt(node) => kernel.corrupt(node),
                Wake::Loop(_) => {}
            });
            is_busy
        })
    }

    /// The count for each reason for which anything has been dropped.
    pub(crate) fn drops(&mut self) -> BTreeMap<&'static str, u64> {
        self.core.with_loop(|_, Loop { ingress, egress }| {
            let count = |&reason: &DropReason| {
                (reason.name(), ingress.counters().drops(reason) + egress.counters().drops(reason))
            };
            DropReason::ALL.iter().map(count).filter(|&(_, count)| count > 0).collect()
        })
    }
}

fn is_ready(socket: &OwnedFd, flags: PollFlags, timeout: Option<&Timespec>) -> bool {
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(socket, flags)], timeout)) == Ok(1)
}

fn has_hung_up(connection: &OwnedFd) -> bool {
    is_ready(connection, PollFlags::RDHUP, Some(&NO_WAIT))
}

/// The router's own address, in the client's family.
pub(crate) fn server_for(client: SocketAddr) -> IpAddr {
    match client.ip().to_canonical() {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 1).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    }
}

fn scope_of(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

/// Joins the parts of an address. As in the kernel, only a link-local or multicast IPv6 address has a scope.
fn socket_address(ip: Ip, port: u16, scope: u32) -> SocketAddr {
    match ip.into() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast() => {
            SocketAddrV6::new(ip, port, 0, scope).into()
        }
        ip => SocketAddr::new(ip, port),
    }
}

/// Copies a datagram to a free buffer, as a socket would, and gives it to the engine.
fn receive(ingress: &mut Ingress<'_>, memory: Memory<'_>, datagram: &ToRouter, now: Nanos) {
    let len = datagram.payload.len() as u32;
    let FreeBuffers { frames, large: large_buffers } = ingress.free_buffers();
    let buffer = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large_buffers.pop() };
    let offset = buffer.expect("a loop has more buffers than its nodes can hold") + SOCKET_HEADROOM;
    memory.write_bytes(offset, &datagram.payload).expect("a buffer lies within the frames");

    let plain = Datagram::new(Flow::new(datagram.client, datagram.server), Span { offset, len });
    let options = IpOptions { tos: datagram.tos, dont_fragment: false };
    ingress.receive_datagrams(&[Datagram { scope: scope_of(datagram.client), options, ..plain }], now);
}

/// Takes the place of the kernel's sockets, and puts what the engine sends on the wire.
struct SimulatedKernel<'a> {
    wire: &'a mut Wire,
    memory: Memory<'a>,
}

impl Kernel for SimulatedKernel<'_> {
    fn source_for(&mut self, _: NodeSlot, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        if let Some(wanted) = wanted {
            return Source::Address(wanted.into(), 0);
        }
        Source::Address(server_for(peer).into(), scope_of(peer))
    }

    fn send(&mut self, _: NodeSlot, Datagram { flow, scope, payload, options, .. }: Datagram) -> bool {
        let mut bytes = vec![0; payload.len as usize];
        self.memory.read_bytes(payload.offset, &mut bytes).expect("the engine has checked the payload's bounds");
        let from = socket_address(flow.local_ip, flow.local_port, scope);
        let datagram = Received { payload: bytes, from, tos: options.tos, dont_fragment: options.dont_fragment };
        self.wire.send_to_client(socket_address(flow.peer_ip, flow.peer_port, scope), datagram);
        true
    }
}

impl Transmit for SimulatedKernel<'_> {
    fn room(&self) -> usize {
        usize::MAX
    }

    /// An egress that has no Ethernet makes no frames, so there is never anything to submit.
    fn submit(&mut self, _: u8, _: &[Span]) {}

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        for &datagram in datagrams {
            self.send(node, datagram);
        }
        Written { sent: datagrams.len(), failed: 0 }
    }

    fn corrupt(&mut self, _: NodeSlot) {
        panic!("a node has written over its rings");
    }
}
