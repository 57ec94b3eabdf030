//! What the engine needs to know of a node.

use std::sync::Arc;
use std::time::Duration;

use net64_abi::address::Address;
use net64_abi::lane::RestoredSession;
use shm_ring::Segment;

use crate::layout::NodeSlot;
use crate::policy::PoolPolicy;
use crate::tenant::{Reach, Tenant};
use crate::vouch_budget::VouchBudget;

/// The node that [lanes](crate::Lanes) are made for.
#[derive(Clone)]
pub struct LaneConfig {
    /// The node's address, whose index is the node's slot.
    pub address: Address,
    /// The node's first port.
    pub port: u16,
    /// The node's further ports, which ask for neither tokens nor cookies.
    pub other_ports: Vec<u16>,
    /// Whether a client of the first port must return a [cookie](net64_abi::cookie).
    pub wants_cookies: bool,
    /// Whether the node is a program under the preload library. It gets no sessions until it is
    /// [given its ports](crate::Ingress::set_ports).
    pub is_preloaded: bool,
    /// What the nodes that share the port have in common. A later pool on the same port has another id, because this
    /// one's nodes may still be leaving.
    pub pool_id: u64,
    /// The node's name in the roster, or `None` if it is unlisted.
    pub name: Option<String>,
    /// The node's [seed](crate::seed_of) in its pool's consistent hash.
    pub seed: u64,
    /// The limits of the node's port.
    pub pool: PoolPolicy,
    /// Whether the node's replies keep a session from a soft idle time-out.
    pub keeps_while_sending: bool,
    /// The budget that all nodes of the port share.
    pub vouch_budget: Arc<VouchBudget>,
    /// The sessions that the node had with an earlier router.
    pub restored: Vec<RestoredSession>,
    /// Whose the node is.
    pub tenant: Tenant,
    /// The node's own receive area, of [`Layout::own_area_bytes`](crate::Layout::own_area_bytes), if it is isolated.
    pub own_area: Option<Segment>,
    /// How long the node's sends may wait for room. That helps only if the engine runs on another thread.
    pub send_timeout: Duration,
}

impl LaneConfig {
    /// A new trusted node, alone on a port that has the default limits.
    pub fn new(address: Address, port: u16) -> Self {
        Self {
            address,
            port,
            other_ports: Vec::new(),
            wants_cookies: false,
            is_preloaded: false,
            pool_id: port.into(),
            name: Some(String::new()),
            seed: address.index().into(),
            pool: PoolPolicy::default(),
            keeps_while_sending: false,
            vouch_budget: Arc::default(),
            restored: Vec::new(),
            tenant: Tenant::Operator,
            own_area: None,
            send_timeout: Duration::ZERO,
        }
    }

    pub(crate) fn slot(&self) -> NodeSlot {
        self.address.index() as NodeSlot
    }

    pub(crate) fn reach(&self) -> Reach {
        Reach { tenant: self.tenant, pool_id: self.pool_id }
    }

    pub(crate) fn is_isolated(&self) -> bool {
        self.own_area.is_some()
    }
}
