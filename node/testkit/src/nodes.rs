//! The nodes that have attached, and the ports and slots that they hold.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use net64_abi::address::Address;
use net64_engine::{LaneConfig, NodeSlot};

pub(crate) const MAX_NODES: NodeSlot = 8;
const FIRST_PORT: u16 = 7777;

pub(crate) struct AttachedNode {
    pub(crate) config: LaneConfig,
    pub(crate) is_in_pool: bool,
    /// This is `None` once the node has hung up. The node keeps its slot until the engine has finished with it.
    pub(crate) connection: Option<OwnedFd>,
}

#[derive(Default)]
pub(crate) struct Nodes {
    by_slot: BTreeMap<NodeSlot, AttachedNode>,
    /// The generation in the last node's address. It counts all nodes, so it also gives the order in which they came.
    generation: u32,
}

impl Nodes {
    fn connected(&self) -> impl Iterator<Item = &AttachedNode> {
        self.by_slot.values().filter(|node| node.connection.is_some())
    }

    /// The port for a node that asks for `wanted`, where zero means the first that it can have.
    pub(crate) fn choose_port(&self, wanted: u16, joins_pool: bool) -> Result<u16, String> {
        let is_available =
            |&port: &u16| self.connected().all(|node| node.config.port != port || (joins_pool && node.is_in_pool));
        let mut candidates = if wanted == 0 { FIRST_PORT..=u16::MAX } else { wanted..=wanted };
        candidates.find(is_available).ok_or_else(|| format!("another node has port {wanted}"))
    }

    /// A free slot, and a new address for the node that takes it.
    pub(crate) fn choose_slot(&mut self) -> Result<(NodeSlot, Address), &'static str> {
        let slot =
            (0..MAX_NODES).find(|slot| !self.by_slot.contains_key(slot)).ok_or("there are eight nodes already")?;
        self.generation += 1;
        Ok((slot, Address::node(0, slot.into(), self.generation)))
    }

    pub(crate) fn insert(&mut self, slot: NodeSlot, node: AttachedNode) {
        self.by_slot.insert(slot, node);
    }

    /// Frees the slot of each node for which `keep` returns false.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(NodeSlot, &mut AttachedNode) -> bool) {
        self.by_slot.retain(|&slot, node| keep(slot, node));
    }

    pub(crate) fn config_of(&self, address: Address) -> Option<&LaneConfig> {
        self.by_slot.values().map(|node| &node.config).find(|config| config.address == address)
    }

    /// The addresses of the nodes that have not hung up, in the order in which they came.
    pub(crate) fn addresses(&self) -> Vec<Address> {
        let mut addresses: Vec<_> = self.connected().map(|node| node.config.address).collect();
        addresses.sort_by_key(|address| address.generation());
        addresses
    }
}
