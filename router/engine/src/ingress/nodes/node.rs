//! One node, as a loop sees it.

use net64_abi::address::Address;

use super::inbox::{InboxParts, InboxWriter};
use crate::lane_config::LaneConfig;
use crate::layout::{Layout, NodeSlot};
use crate::policy::{PoolPolicy, TokenPlace};
use crate::tenant::{Reach, Tenant};

pub(crate) struct Node {
    pub(crate) inbox: InboxWriter,
    address: Address,
    port: u16,
    /// The ports whose sessions the node gets.
    ports: Vec<u16>,
    wants_cookies: bool,
    is_preloaded: bool,
    reach: Reach,
    seed: u64,
    policy: PoolPolicy,
    keeps_while_sending: bool,
    is_draining: bool,
    is_awaited: bool,
}

impl Node {
    pub(crate) fn new(layout: &Layout, config: &LaneConfig, inbox: InboxParts) -> Self {
        Self {
            inbox: InboxWriter::new(layout, config.slot(), inbox),
            address: config.address,
            port: config.port,
            ports: if config.is_preloaded { Vec::new() } else { [&[config.port], &config.other_ports[..]].concat() },
            wants_cookies: config.wants_cookies,
            is_preloaded: config.is_preloaded,
            reach: config.reach(),
            seed: config.seed,
            policy: config.pool,
            keeps_while_sending: config.keeps_while_sending,
            is_draining: false,
            is_awaited: false,
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn slot(&self) -> NodeSlot {
        self.address.index() as NodeSlot
    }

    /// The node's first port, to which losses go that have no port of their own.
    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    pub(crate) fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// Where the packets for one of the node's ports have their token, if they have one.
    #[inline]
    pub(crate) fn token_on(&self, port: u16) -> Option<TokenPlace> {
        self.policy.placement.token().filter(|_| port == self.port || self.is_preloaded)
    }

    pub(crate) fn wants_cookie_on(&self, port: u16) -> bool {
        self.wants_cookies && port == self.port
    }

    /// Changes the node's ports, and returns those that it had.
    pub(crate) fn replace_ports(&mut self, ports: Vec<u16>) -> Vec<u16> {
        self.port = ports.first().copied().unwrap_or(self.port);
        std::mem::replace(&mut self.ports, ports)
    }

    #[inline]
    pub(crate) fn is_preloaded(&self) -> bool {
        self.is_preloaded
    }

    pub(crate) fn reach(&self) -> Reach {
        self.reach
    }

    pub(crate) fn set_tenant(&mut self, tenant: Tenant) {
        self.reach.tenant = tenant;
    }

    /// The node's seed in its pool's consistent hash.
    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    /// The limits of the node's pool.
    pub(crate) fn policy(&self) -> &PoolPolicy {
        &self.policy
    }

    /// Changes the limits. The placement stays, because the node's sessions were placed by it.
    pub(crate) fn set_policy(&mut self, policy: PoolPolicy) {
        self.policy = PoolPolicy { placement: self.policy.placement, ..policy };
    }

    /// Whether the node's replies keep a session from a soft idle time-out.
    pub(crate) fn keeps_while_sending(&self) -> bool {
        self.keeps_while_sending
    }

    /// Whether the node is to get no new sessions.
    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub(crate) fn set_draining(&mut self, is_draining: bool) {
        self.is_draining = is_draining;
    }

    /// Whether the node was an earlier router's, and has yet to be given its lanes to this one.
    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(crate) fn set_awaited(&mut self, is_awaited: bool) {
        self.is_awaited = is_awaited;
    }
}
