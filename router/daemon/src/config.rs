//! What an operator can set.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::{PortRange, WaitStrategy};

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
    /// Never empty. The first port is the default pool's.
    pub ports: Vec<PortRange>,
    pub backend: BackendChoice,
    pub control: Option<PathBuf>,
    /// Names or numbers.
    pub allowed_users: Vec<String>,
    pub max_nodes: u16,
    pub node_frames: Option<u32>,
    pub max_sessions: u32,
    pub max_pending: u32,
    pub session_rate: u32,
    pub pending_timeout: Duration,
    pub idle_timeout: Option<Duration>,
    pub strict_checksums: bool,
    pub loops: Option<u32>,
    pub tx_worker: TxPlacement,
    pub wait: WaitStrategy,
    pub coalesce: Option<Duration>,
    pub pin: Vec<usize>,
    pub busy_poll: bool,
    pub checksum_offload: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            iface: None,
            listen: Vec::new(),
            ports: vec![PortRange::only(7777)],
            backend: BackendChoice::Auto,
            control: None,
            allowed_users: Vec::new(),
            max_nodes: 8,
            node_frames: None,
            max_sessions: 128_000,
            max_pending: 16_384,
            session_rate: 2_000,
            pending_timeout: Duration::from_secs(5),
            idle_timeout: Some(Duration::from_secs(30)),
            strict_checksums: false,
            loops: None,
            tx_worker: TxPlacement::Auto,
            wait: WaitStrategy::default(),
            coalesce: Some(Duration::from_micros(500)),
            pin: Vec::new(),
            busy_poll: false,
            checksum_offload: false,
        }
    }
}
