//! The engine, with the least of a daemon: one loop that runs when it is called, and a socket at which nodes attach.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Ip, SOCKET_HEADROOM, Span, Written};
use net64_attach::handshake::{self, NodeRequest};
use net64_attach::umem::Umem;
use net64_engine::{
    DropReason, Egress, Engine, Grant, Ingress, Kernel, LaneConfig, Lanes, Layout, Nanos, NodeSlot, Policy, PoolPolicy,
    Roster, Shared, Sizes, Transmit, Wake,
};
use net64_node::NodeId;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shm_ring::Segment;
use tempfile::TempDir;

use crate::wire::Wire;

const SIZES: Sizes = Sizes { max_nodes: 8, node_frames: None, max_sessions: 16_384, loops: 1, kernel_frames: 0 };
const FIRST_PORT: u16 = 7777;

type Outcome<T> = Result<T, Box<dyn Error>>;

struct Loop<'a> {
    ingress: Ingress<'a>,
    egress: Egress<'a>,
}

self_cell::self_cell! {
    struct Core {
        owner: (Engine, Umem),
        #[not_covariant]
        dependent: Loop,
    }
}

struct Guest {
    lane_config: LaneConfig,
    shares_port: bool,
    /// Until it has hung up.
    connection: Option<OwnedFd>,
}

pub(crate) struct Router {
    core: Core,
    /// For the nodes to come.
    pub(crate) pool: PoolPolicy,
    guests: BTreeMap<NodeSlot, Guest>,
    generation: u32,
    roster: Roster,
    listener: OwnedFd,
    folder: TempDir,
}

impl Router {
    pub(crate) fn new() -> Outcome<Self> {
        let layout = Layout::new(SIZES)?;
        let engine =
            Engine::new(layout, Policy { max_tokens: SIZES.max_sessions, ..Policy::default() }, Shared::default())?;
        let umem = Umem::new(layout.receive_bytes, layout.send_bytes, layout.max_nodes.into())?;
        let core = Core::try_new((engine, umem), |(engine, umem)| {
            engine
                .ingress(0, umem.memory())
                .map(|ingress| Loop { ingress, egress: engine.egress(0, umem.memory(), None) })
        })?;
        let listener =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let pool = PoolPolicy { stall_timeout: None, stale_after: None, ..PoolPolicy::default() };
        let (guests, roster, folder) = (BTreeMap::new(), Roster::default(), TempDir::with_prefix("net64-")?);
        let router = Self { core, pool, guests, generation: 0, roster, listener, folder };
        rustix::net::bind(&router.listener, &SocketAddrUnix::new(router.control())?)?;
        rustix::net::listen(&router.listener, 8)?;
        Ok(router)
    }

    pub(crate) fn control(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.core.borrow_owner().0
    }

    /// Attaches a node, if one calls within a millisecond.
    pub(crate) fn answer_caller(&mut self) {
        let millisecond = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        if is_ready(&self.listener, PollFlags::IN, Some(&millisecond))
            && let Ok(connection) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC)
            && is_ready(&connection, PollFlags::IN, None)
            && let Ok(Some(request)) = handshake::read_request(connection.as_fd())
            && let Err(error) = self.attach(&connection, request)
        {
            handshake::refuse(connection.as_fd(), &error.to_string());
        }
    }

    fn attach(
        &mut self,
        connection: &OwnedFd,
        NodeRequest { pool: shares_port, port, listed_name, draining, .. }: NodeRequest,
    ) -> Outcome<()> {
        let present = || self.guests.values().filter(|guest| guest.connection.is_some());
        let is_free =
            |&port: &u16| present().all(|guest| guest.lane_config.port != port || (shares_port && guest.shares_port));
        let ports = if port == 0 { FIRST_PORT..=u16::MAX } else { port..=port };
        let port = ports.into_iter().find(is_free).ok_or_else(|| format!("another node has port {port}"))?;
        let slot =
            (0..SIZES.max_nodes).find(|slot| !self.guests.contains_key(slot)).ok_or("there are eight nodes already")?;
        self.generation += 1;
        let lane_config = LaneConfig {
            name: listed_name,
            pool: self.pool,
            ..LaneConfig::new(Address::node(0, slot.into(), self.generation), port)
        };

        let (engine, umem) = self.core.borrow_owner();
        let (segment, lanes) = Segment::anonymous("net64-lanes", Lanes::segment_bytes(engine.layout(), &lane_config))?;
        let Lanes { mut inboxes, mut outboxes, waker, welcome } = Lanes::new(&segment, engine.layout(), &lane_config)?;
        let send_area = umem.lease_send_area(slot.into())?;
        // It stands for the presence and the doorbells, none of which this router looks at.
        let unheard = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let [unheard, bell] = [unheard.as_fd(), waker.eventfd.as_fd()];
        let descriptors = [umem.receive_area(), send_area.as_fd(), lanes.as_fd(), unheard, bell, unheard, unheard];
        self.roster.add(&lane_config, segment, welcome.roster_offset, waker.clone());
        handshake::welcome(connection.as_fd(), welcome, &descriptors)?;
        self.core.with_dependent_mut(|_, Loop { ingress, egress }| {
            egress.attach(outboxes.remove(0));
            ingress.attach(inboxes.remove(0));
            ingress.set_draining(slot, draining);
        });
        self.guests.insert(slot, Guest { lane_config, shares_port, connection: Some(connection.try_clone()?) });
        Ok(())
    }

    pub(crate) fn nodes(&self) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter(
            self.guests.values().filter(|guest| guest.connection.is_some()).map(|guest| guest.lane_config.address),
        );
        nodes.sort_by_key(|node| node.generation());
        nodes.into_iter().map(|node| NodeId::from_bits(node.to_bits())).collect()
    }

    pub(crate) fn add_token(
        &self,
        node: NodeId,
        token: &[u8],
        expires: Nanos,
        single_use: bool,
        now: Nanos,
    ) -> Outcome<()> {
        let node = Address::from_bits(node.to_bits());
        let guest =
            self.guests.values().find(|guest| guest.lane_config.address == node).ok_or("there is no such node")?;
        let place = guest
            .lane_config
            .pool
            .placement
            .token()
            .ok_or("call `route_by_prefix` or `route_by_suffix` before `attach`")?;
        let has_left = |node: Address| !self.nodes().contains(&NodeId::from_bits(node.to_bits()));
        Ok(self.engine().grant(
            guest.lane_config.port,
            place,
            token,
            Grant { node, expires, single_use },
            has_left,
            now,
        )?)
    }

    /// Returns whether anything happened.
    pub(crate) fn turn(&mut self, wire: &mut Wire) -> bool {
        let (now, Self { core, guests, roster, .. }) = (wire.now, self);
        core.with_dependent_mut(|(_, umem), Loop { ingress, egress }| {
            let exit = &mut Exit { wire, memory: umem.memory() };
            ingress.reclaim();
            let busy = ingress.run_commands(exit, now);
            let mut busy = busy | egress.send(exit);
            egress.report_completed();
            while let Some((client, port, payload)) = exit.wire.land() {
                receive(ingress, umem.memory(), Flow::new(client, (server_for(client), port).into()), &payload, now);
            }
            ingress.expire(now);
            guests.retain(|&slot, Guest { connection, .. }| {
                if !busy
                    && connection.take_if(|it| is_ready(it, PollFlags::RDHUP, Some(&Timespec::default()))).is_some()
                {
                    ingress.withdraw(slot, exit, now);
                    egress.withdraw(slot);
                    ingress.end_sessions(slot, now);
                    busy = true;
                }
                if connection.is_some() || ingress.has_business(slot) {
                    return true;
                }
                roster.remove(slot);
                umem.is_leased(slot.into()) || egress.detach(slot).and(ingress.detach(slot)).is_none()
            });
            ingress.publish(|wake| match wake {
                Wake::Node(waker) => waker.notify(),
                Wake::Corrupt(node) => exit.corrupt(node),
                Wake::Loop(_) => {}
            });
            busy
        })
    }

    pub(crate) fn drops(&mut self) -> BTreeMap<&'static str, u64> {
        self.core.with_dependent_mut(|_, Loop { ingress, egress }| {
            let count = |&reason: &DropReason| {
                (reason.name(), ingress.counters.drops(reason) + egress.counters().drops(reason))
            };
            DropReason::ALL.iter().map(count).filter(|&(_, count)| count > 0).collect()
        })
    }
}

fn is_ready(socket: &OwnedFd, flags: PollFlags, timeout: Option<&Timespec>) -> bool {
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(socket, flags)], timeout)) == Ok(1)
}

fn server_for(client: SocketAddr) -> IpAddr {
    match client.ip().to_canonical() {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 1).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    }
}

fn receive(ingress: &mut Ingress<'_>, memory: Memory<'_>, flow: Flow, payload: &[u8], now: Nanos) {
    let (len, (frames, large_buffers)) = (payload.len() as u32, ingress.free_places());
    let place = if SOCKET_HEADROOM + len <= FRAME_BYTES { frames.pop() } else { large_buffers.pop() };
    let offset = place.expect("a loop has more places than its nodes can hold") + SOCKET_HEADROOM;
    memory.write_bytes(offset, payload);
    ingress.receive_datagrams(&[Datagram { flow, scope: 0, payload: Span { offset, len } }], now);
}

struct Exit<'a> {
    wire: &'a mut Wire,
    memory: Memory<'a>,
}

impl Kernel for Exit<'_> {
    fn source_for(&mut self, _: NodeSlot, peer: SocketAddr) -> Option<(Ip, u32)> {
        Some((server_for(peer).into(), 0))
    }

    fn send(&mut self, _: NodeSlot, Datagram { flow, payload, .. }: Datagram) -> bool {
        let mut bytes = vec![0; payload.len as usize];
        self.memory.read_bytes(payload.offset, &mut bytes);
        self.wire.put((IpAddr::from(flow.peer_ip), flow.peer_port).into(), None, bytes);
        true
    }
}

impl Transmit for Exit<'_> {
    fn room(&self) -> usize {
        usize::MAX
    }

    /// An egress that has no Ethernet makes no frames.
    fn submit(&mut self, _: &[Span]) {}

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        Written { sent: datagrams.iter().filter(|&&datagram| self.send(node, datagram)).count(), failed: 0 }
    }

    fn corrupt(&mut self, _: NodeSlot) {
        panic!("a node has written over its rings");
    }
}
