//! What `net64 status` shows.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use net64_abi::lane::WAIT_BOUNDS;
use serde::{Deserialize, Serialize};

/// A snapshot of a router. The manual describes each field.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub started: f64,
    pub cpu_seconds: f64,
    pub ready: bool,
    pub config_reload_ok: bool,
    pub metrics: Option<SocketAddr>,
    pub backend: Backend,
    pub backend_reason: String,
    pub fast_path_fault: Option<String>,
    pub iface: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<String>,
    pub loops: u32,
    pub tx_threads: bool,
    pub max_nodes: u16,
    pub nodes: Vec<Node>,
    #[serde(default)]
    pub by_port: Vec<Port>,
    pub nodes_leaving: usize,
    pub nodes_left: u64,
    pub node_frames: u32,
    pub sessions: Sessions,
    pub packets: Packets,
    pub queues: Vec<Queue>,
    #[serde(default)]
    pub memory_bytes: u64,
    pub frame_memory_bytes: u32,
    pub frames: Frames,
    pub drops: BTreeMap<String, u64>,
}

/// How packets get in and out, in the order in which `auto` tries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// AF_XDP, with the NIC reading and writing the frames.
    XdpZerocopy,
    /// AF_XDP, with the driver running the program and the kernel copying.
    XdpCopy,
    /// AF_XDP, with the network stack running the program and copying.
    XdpGeneric,
    /// Kernel sockets, with multishot receives and batched sends.
    IoUring,
    /// `recvmmsg` and `sendmmsg`.
    Socket,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An attached node.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Node {
    #[serde(rename = "node")]
    pub address: String,
    pub slot: u16,
    pub name: String,
    pub pid: u32,
    pub user: Option<u32>,
    pub isolated: bool,
    pub port: u16,
    #[serde(default)]
    pub ports: Vec<u16>,
    pub pool: bool,
    #[serde(default)]
    pub preloaded: bool,
    pub state: NodeState,
    /// Whether the node has begun to make receive calls. It is false for one that was built with 0.1.0.
    #[serde(default)]
    pub receives: bool,
    pub sessions: u32,
    pub inbox_frames: u32,
    pub packets_received: u64,
    pub outbox_entries: u32,
    pub waits: Waits,
}

/// How long a sample of a node's packets waited for it. The node counts them, so they can be anything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waits {
    /// One count for each of [`Waits::bounds`]. A wait is counted under the first bound that it does not exceed.
    pub counts: Vec<u64>,
    /// The sum of the waits.
    pub seconds: f64,
}

impl Waits {
    /// Returns the upper bounds of the counts, in seconds. The last is infinite.
    pub fn bounds() -> impl Iterator<Item = f64> {
        WAIT_BOUNDS.into_iter().map(|nanos| nanos as f64 / 1e9).chain([f64::INFINITY])
    }

    /// Returns each bound, with how many waits did not exceed it.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let totals = self.counts.iter().scan(0_u64, |total, &count| {
            *total = total.saturating_add(count);
            Some(*total)
        });
        Self::bounds().zip(totals)
    }
}

/// Whether a node gets new sessions, and why not. The first that applies is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeState {
    /// The node lives, and has yet to come back after a router's crash. Its packets wait for it.
    Awaited,
    /// An operator has said that the node should get no new sessions.
    Draining,
    /// The node has stopped reading.
    Stalled,
    /// The node has said that it cannot do its job. It still gets new sessions.
    NotReady,
    /// The node gets new sessions.
    Serving,
}

impl NodeState {
    /// Every state.
    pub const ALL: [Self; 5] = [Self::Serving, Self::NotReady, Self::Stalled, Self::Draining, Self::Awaited];
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A port that a node has, or has lately given up. Its counts are since the router started.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Port {
    pub port: u16,
    pub state: PortState,
    pub name: String,
    pub packets_received: u64,
    pub bytes_received: u64,
    pub packets_sent: u64,
    pub bytes_sent: u64,
    pub packets_dropped: u64,
}

/// Whether a newcomer to a port is served. The port has the first state that any of its nodes gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PortState {
    /// The router takes the port's packets, and a node reads them.
    Serving,
    /// A preloaded node has the port, and its packets still go to the program's own socket.
    Standby,
    /// The port's node gets no new sessions.
    Draining,
    /// The port's node has stopped reading, says that it is not ready, or is awaited.
    Stalled,
    /// The port's last node has given it up.
    Gone,
}

impl PortState {
    /// Returns whether a newcomer is served.
    pub fn is_ready(self) -> bool {
        self <= Self::Standby
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Open sessions.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Sessions {
    pub accepted: u32,
    pub pending: u32,
    pub opened: u64,
    pub max: u32,
    pub max_pending: u32,
}

/// Packets since the router started.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Packets {
    pub received: u64,
    pub sent: u64,
    pub received_by: ByWay,
    pub sent_by: ByWay,
    pub dropped_by_xdp: u64,
    pub forwarded: u64,
    #[serde(default)]
    pub copied: u64,
    pub partial_checksums: u64,
}

/// Packets by the way that they took.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ByWay {
    pub xdp: u64,
    pub socket: u64,
}

/// A receive queue of the NIC.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Queue {
    pub queue: u32,
    #[serde(rename = "packets_received")]
    pub received: u64,
    pub rx_ring_entries: u32,
    pub fill_ring_entries: u32,
    /// The kernel's counts for the queue's AF_XDP socket, by name.
    pub xsk: BTreeMap<String, u64>,
}

/// Who has the frames and large buffers of the receive area. The last three add up to the first.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Frames {
    pub total: u32,
    pub free: u32,
    pub with_kernel: u32,
    pub with_nodes: u32,
}
