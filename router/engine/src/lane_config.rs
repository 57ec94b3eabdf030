//! What the engine needs to know of a node.

use std::sync::Arc;

use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;

use crate::layout::NodeSlot;
use crate::policy::PoolPolicy;
use crate::vouch_budget::VouchBudget;

/// The node that [lanes](crate::Lanes) are made for.
#[derive(Clone)]
pub struct LaneConfig {
    /// The node's address, whose index is the node's slot.
    pub address: Address,
    /// The port that the node serves.
    pub port: u16,
    /// The node's name in the roster, or `None` if it is unlisted.
    pub name: Option<String>,
    /// The node's [seed](crate::seed_of) in its pool's consistent hash.
    pub seed: u64,
    /// The limits of the node's port.
    pub pool: PoolPolicy,
    /// The budget that all nodes of the port share.
    pub vouch_budget: Arc<VouchBudget>,
    /// The sessions that the node had with an earlier router.
    pub restored: Vec<RestoredSession>,
}

impl LaneConfig {
    /// A new node, alone on a port that has the default limits.
    pub fn new(address: Address, port: u16) -> Self {
        Self {
            address,
            port,
            name: Some(String::new()),
            seed: address.index().into(),
            pool: PoolPolicy::default(),
            vouch_budget: Arc::default(),
            restored: Vec::new(),
        }
    }

    pub(crate) fn slot(&self) -> NodeSlot {
        self.address.index() as NodeSlot
    }
}
