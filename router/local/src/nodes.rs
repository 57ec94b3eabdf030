//! The nodes that have attached, and the ports and slots that they hold.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use net64_abi::address::Address;
use net64_abi::control::{Hello, Welcome};
use net64_abi::lane;
use net64_engine::succession::{Build, Line};
use net64_engine::{LaneConfig, NodeSlot, Tenant, Waker};
use shm_ring::Segment;

/// The port of a node that names none.
pub(crate) const FIRST_PORT: u16 = 7777;

/// What a node asks for.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Request {
    pub hello: Hello,
    pub other_ports: Vec<u16>,
}

impl Request {
    pub(crate) fn has(&self, flag: u32) -> bool {
        self.hello.flags & flag != 0
    }

    fn is_for_pool(&self) -> bool {
        self.hello.claim == Hello::POOL
    }

    pub(crate) fn name(&self) -> &str {
        let name = self.hello.name.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(name).unwrap_or_default()
    }

    pub(crate) fn line(&self, port: u16) -> Line<'_> {
        if self.is_for_pool() { Line::Namesakes(port, Tenant::Operator, self.name()) } else { Line::Owners(port) }
    }
}

/// A node's place on a router. The node leaves when it drops the last clone.
#[derive(Clone)]
pub struct Seat(Arc<Address>);

impl Seat {
    pub(crate) fn new(address: Address) -> Self {
        Self(Arc::new(address))
    }

    /// The node's address.
    pub fn address(&self) -> Address {
        *self.0
    }

    pub(crate) fn downgrade(&self) -> Weak<Address> {
        Arc::downgrade(&self.0)
    }
}

/// What lasts as long as a node does.
pub(crate) struct Record {
    pub(crate) request: Request,
    pub(crate) config: LaneConfig,
    pub(crate) seat: Weak<Address>,
    pub(crate) rank: u32,
    pub(crate) is_drained: bool,
    /// Whether the node is to be given no events.
    pub(crate) is_held_back: bool,
}

/// A node, and the lanes that the present engine has made for it.
pub(crate) struct Node {
    pub(crate) record: Record,
    pub(crate) lanes: Segment,
    pub(crate) waker: Waker,
    pub(crate) welcome: Welcome,
    /// Whether the node still has the lanes of an earlier engine.
    pub(crate) is_awaited: bool,
    pub(crate) is_corrupt: bool,
    /// Whether the node has gone. It keeps its slot until the engine has finished with it.
    pub(crate) is_withdrawn: bool,
}

impl Node {
    pub(crate) fn address(&self) -> Address {
        self.record.config.address
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.record.seat.strong_count() == 0
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.lanes.atomic_u64(lane::NOT_READY).is_ok_and(|word| word.load(Relaxed) == 0)
    }

    /// Writes a word of the lanes, and has the node look if that is a change.
    pub(crate) fn tell(&self, offset: usize, value: u64) {
        if self.lanes.atomic_u64(offset).is_ok_and(|word| word.swap(value, Relaxed) != value) {
            self.waker.announce(&self.lanes);
        }
    }

    pub(crate) fn as_build(&self, is_stalled: bool) -> Build<'_> {
        let Record { request, config, rank, is_drained, .. } = &self.record;
        Build {
            address: config.address,
            line: request.line(config.port),
            rank: *rank,
            is_listed: config.name.is_some(),
            is_drained: *is_drained,
            is_well: self.is_ready() && !is_stalled,
        }
    }
}

#[derive(Default)]
pub(crate) struct Nodes {
    pub(crate) by_slot: BTreeMap<NodeSlot, Node>,
    /// The generation in the last node's address. It counts all nodes, so it also gives the order in which they came.
    generation: u32,
}

impl Nodes {
    pub(crate) fn connected(&self) -> impl Iterator<Item = &Node> {
        self.by_slot.values().filter(|node| !node.is_withdrawn)
    }

    pub(crate) fn at(&mut self, address: Address) -> Option<&mut Node> {
        self.by_slot.values_mut().find(|node| node.address() == address && !node.is_withdrawn)
    }

    /// The first port for a node, if it can have that and its others. Zero asks for the lowest that it can have.
    pub(crate) fn choose_port(&self, request: &Request) -> Result<u16, String> {
        let wanted = request.hello.port;
        let may_share = |other: &Request| {
            if other.is_for_pool() {
                request.is_for_pool()
            } else {
                !request.is_for_pool() && request.has(Hello::TAKEOVER)
            }
        };
        let is_available = |&port: &u16| {
            self.connected().map(|node| &node.record).all(|Record { config, request: other, .. }| {
                !config.other_ports.contains(&port) && (config.port != port || may_share(other))
            })
        };
        let mut candidates = if wanted == 0 { FIRST_PORT..=u16::MAX } else { wanted..=wanted };
        let first = candidates.find(is_available).ok_or_else(|| format!("another node has port {wanted}"))?;

        let strangers = || self.connected().map(|node| &node.record.config).filter(|config| config.port != first);
        let is_taken = |port: &&u16| {
            **port == first || strangers().any(|config| config.port == **port || config.other_ports.contains(port))
        };
        match request.other_ports.iter().find(is_taken) {
            Some(port) => Err(format!("another node has port {port}")),
            None => Ok(first),
        }
    }

    /// The address for a new node, in a free slot.
    pub(crate) fn choose_address(&mut self, max_nodes: NodeSlot) -> Result<Address, String> {
        let slot = (0..max_nodes).find(|slot| !self.by_slot.contains_key(slot));
        let slot = slot.ok_or_else(|| format!("there are {max_nodes} nodes already"))?;
        self.generation += 1;
        Ok(Address::node(0, slot.into(), self.generation))
    }
}
