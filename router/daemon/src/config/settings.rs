//! The router's settings, and their defaults.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use net64_engine::{Limit, Policy, PoolPolicy};
use shm_ring::WaitStrategy;

use super::confinement::Confinement;
use super::lists::Lists;
use super::port_range::PortRange;

/// How packets get in and out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendChoice {
    /// The fastest that works here.
    Auto,
    /// AF_XDP in its fastest mode that works here, or an error.
    Xdp,
    /// Kernel sockets through io_uring, or an error.
    IoUring,
    /// `recvmmsg` and `sendmmsg`.
    Socket,
}

/// Where TX workers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxPlacement {
    /// On threads of their own if there are cores for that.
    Auto,
    /// As a step of each receive loop.
    Inline,
    /// On threads of their own.
    Thread,
}

/// The router's settings. `net64 router --help` describes them.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Config {
    pub iface: Option<String>,
    pub listen: Vec<IpAddr>,
    /// The ports that nodes may have, of which there is at least one. The first port is the default pool's.
    pub ports: Vec<PortRange>,
    pub backend: BackendChoice,
    pub control: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    /// Users are given by name or by number, here and in the next four fields.
    pub allowed_users: Vec<String>,
    pub trusted_users: Vec<String>,
    pub confinements: Vec<(String, Confinement)>,
    pub allowed_admins: Vec<String>,
    pub user: Option<String>,
    pub isolate_all: bool,
    pub takeover: bool,
    pub max_nodes: u16,
    pub node_frames: Option<u32>,
    pub max_sessions: u32,
    /// The engine's policy. The router overwrites its hash key, its first generation and its room for tokens.
    pub policy: Policy,
    /// The policy of every port that `pools` leaves out.
    pub pool: PoolPolicy,
    /// The policies of particular ports. Where ranges overlap, the last one counts.
    pub pools: Vec<(PortRange, PoolPolicy)>,
    pub lists: Lists,
    pub loops: Option<u32>,
    pub tx_worker: TxPlacement,
    pub wait: WaitStrategy,
    pub coalesce: Limit<Duration>,
    pub pin: Vec<usize>,
    pub busy_poll: bool,
    /// Where the operator's own XDP program is pinned.
    pub xdp_filter: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
}

impl Config {
    /// Returns whether no address was chosen, so that only clients on this host are served.
    pub(crate) fn is_loopback_only(&self) -> bool {
        self.listen.is_empty() && self.iface.is_none()
    }

    pub(crate) fn pool_on(&self, port: u16) -> PoolPolicy {
        match self.pools.iter().rfind(|(range, _)| range.ports().contains(&port)) {
            Some(&(_, pool)) => pool,
            None => self.pool,
        }
    }

    /// Returns whether any pool places its sessions by token.
    pub(crate) fn routes_by_token(&self) -> bool {
        let uses_tokens = |pool: &PoolPolicy| pool.placement.token().is_some();
        uses_tokens(&self.pool) || self.pools.iter().any(|(_, pool)| uses_tokens(pool))
    }

    pub(crate) fn allows(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.ports().contains(&port))
    }

    /// Returns every port that a node may have, in the order in which they were given.
    pub(crate) fn allowed_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().flat_map(|range| range.ports())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            iface: None,
            listen: Vec::new(),
            ports: vec![PortRange::only(7777)],
            backend: BackendChoice::Auto,
            control: None,
            state_dir: None,
            allowed_users: Vec::new(),
            trusted_users: Vec::new(),
            confinements: Vec::new(),
            allowed_admins: Vec::new(),
            user: None,
            isolate_all: false,
            takeover: false,
            max_nodes: 8,
            node_frames: None,
            max_sessions: 128_000,
            policy: Policy::default(),
            pool: PoolPolicy::default(),
            pools: Vec::new(),
            lists: Lists::new(),
            loops: None,
            tx_worker: TxPlacement::Auto,
            wait: WaitStrategy::default(),
            coalesce: Limit::Soft(Duration::from_micros(500)),
            pin: Vec::new(),
            busy_poll: false,
            xdp_filter: None,
            metrics: None,
        }
    }
}
