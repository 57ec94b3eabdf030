//! Gathers the status.

use std::net::SocketAddr;
use std::time::Duration;

use net64_abi::guard::Refusal;
use net64_engine::{Counters, DropReason, Engine};
use rustix::time::{ClockId, clock_gettime};

use super::ports::describe_ports;
use crate::datapath::{BackendInUse, Datapath};
use crate::nodes::Node;
use crate::protocol::status::{self, ByWay, Frames, NodeState, Packets, Sessions, Status};
use crate::router::{Resources, Router};
use crate::threads::Traffic;

/// Makes a [`Status`], and keeps the facts in it that no other part of the router needs.
pub(super) struct Reporter {
    metrics: Option<SocketAddr>,
    last_reload_succeeded: bool,
}

impl Reporter {
    pub(super) fn new(metrics: Option<SocketAddr>) -> Self {
        Self { metrics, last_reload_succeeded: true }
    }

    pub(super) fn record_reload(&mut self, succeeded: bool) {
        self.last_reload_succeeded = succeeded;
    }

    pub(super) fn status(&self, router: &Router<'_>) -> Status {
        let Resources { engine, threads, .. } = router.resources();
        let layout = engine.layout();
        let config = router.config().initial();
        let datapath = router.datapath();

        let mut traffic = threads.traffic(layout.max_nodes);
        let dropped_by_xdp = add_xdp_drops(&mut traffic.counters, datapath);
        let counters = &traffic.counters;
        let sessions = engine.session_counts();
        let BackendInUse { backend, reason } = datapath.backend();
        let nodes: Vec<_> = router.nodes().iter().map(|node| describe_node(node, engine, &traffic)).collect();

        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            started: router.resources().started.as_secs_f64(),
            cpu_seconds: cpu_time().as_secs_f64(),
            ready: datapath.addresses().are_reachable(),
            config_reload_ok: self.last_reload_succeeded,
            metrics: self.metrics,
            backend,
            backend_reason: reason,
            fast_path_fault: datapath.fast_path_fault().map(str::to_owned),
            iface: config.iface.clone(),
            addresses: datapath.addresses().ips(),
            ports: router.config().current().ports.iter().map(ToString::to_string).collect(),
            loops: layout.loops,
            tx_threads: threads.has_tx_threads(),
            max_nodes: layout.max_nodes,
            by_port: describe_ports(router, &nodes),
            nodes,
            nodes_leaving: router.nodes().leaving_count(),
            nodes_left: router.nodes().left_count(),
            node_frames: layout.node_packets(),
            sessions: Sessions {
                accepted: sessions.accepted,
                pending: sessions.pending,
                opened: counters.sessions_opened,
                max: config.max_sessions,
                max_pending: config.policy.max_pending,
            },
            packets: describe_packets(counters, dropped_by_xdp),
            memory_bytes: datapath.footprint().total_bytes,
            frame_memory_bytes: layout.frame_memory_bytes(),
            frames: Frames {
                total: layout.receive_buffers(),
                free: traffic.free_frames,
                with_kernel: traffic.frames_with_kernel,
                with_nodes: traffic.nodes.iter().map(|node| node.inbox_frames).sum(),
            },
            drops: DropReason::ALL.iter().map(|&reason| (reason.name().to_owned(), counters.drops(reason))).collect(),
            queues: traffic.queues,
        }
    }
}

/// Counts the packets that the XDP program has dropped as received and as dropped, and returns how many they are.
fn add_xdp_drops(counters: &mut Counters, datapath: &Datapath<'_>) -> u64 {
    let mut total = 0;
    for refusal in Refusal::ALL {
        let count = datapath.dropped_by_xdp(refusal);
        counters.count_drops(refusal.into(), count);
        total += count;
    }
    counters.received_xdp += total;
    total
}

fn describe_packets(counters: &Counters, dropped_by_xdp: u64) -> Packets {
    Packets {
        received: counters.received_xdp + counters.received_socket,
        sent: counters.sent_xdp + counters.sent_socket,
        received_by: ByWay { xdp: counters.received_xdp, socket: counters.received_socket },
        sent_by: ByWay { xdp: counters.sent_xdp, socket: counters.sent_socket },
        dropped_by_xdp,
        forwarded: counters.forwarded,
        copied: counters.copied,
        partial_checksums: counters.partial_checksums,
    }
}

fn describe_node(node: &Node, engine: &Engine, traffic: &Traffic) -> status::Node {
    let record = node.record();
    let slot = record.slot();
    let counts = traffic.nodes[usize::from(slot)];
    let state = if node.connection().is_none() {
        NodeState::Awaited
    } else if node.is_draining() {
        NodeState::Draining
    } else if engine.is_stalled(slot) {
        NodeState::Stalled
    } else if !node.is_ready() {
        NodeState::NotReady
    } else {
        NodeState::Serving
    };

    status::Node {
        address: node.address().to_string(),
        slot,
        name: record.name.clone(),
        pid: record.pid,
        user: record.user,
        isolated: node.is_isolated(),
        port: record.port,
        ports: record.ports().into_iter().collect(),
        pool: record.pool,
        preloaded: record.is_preloaded(),
        state,
        receives: node.receives(),
        sessions: engine.sessions_of(slot),
        inbox_frames: counts.inbox_frames,
        packets_received: counts.packets_received,
        outbox_entries: counts.outbox_entries,
        waits: node.waits(),
    }
}

/// Returns the CPU time of all of this process's threads.
fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}
