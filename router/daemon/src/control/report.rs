//! Gathers the status.

use net64_abi::guard::Refusal;
use net64_engine::{Counters, DropReason};

use super::{Control, Resources};
use crate::status::{ByWay, Frames, Node, NodeState, Packets, Queue, Sessions, Status};
use crate::threads::ReceiveLoop;

/// One loop at one instant, so that its frames add up.
struct LoopSnapshot {
    counters: Counters,
    queues: Vec<Queue>,
    free: u32,
    with_kernel: u32,
    /// By node slot: frames held and packets received.
    lent: Vec<(u32, u64)>,
}

impl LoopSnapshot {
    fn take(receive: &mut ReceiveLoop<'_>, max_nodes: u16) -> Self {
        receive.ingress.reclaim();
        receive.ingress.count_stale();
        Self {
            counters: receive.counters(),
            queues: receive
                .queues
                .iter()
                .map(|queue| Queue { queue: queue.number, received: queue.received })
                .collect(),
            free: receive.ingress.unused_places(),
            with_kernel: receive.frames_with_kernel(),
            lent: (0..max_nodes).map(|node| receive.ingress.lent_to(node)).collect(),
        }
    }
}

impl Control<'_> {
    pub(super) fn status(&self) -> Status {
        let Resources { config, engine, tx_threads, .. } = self.resources;
        let layout = *engine.layout();
        let mut loops = self.threads.on_loops(move |receive| LoopSnapshot::take(receive, layout.max_nodes));
        let tx_workers = self.threads.on_tx_workers(|worker, _| worker.egress.counters().clone());
        let mut sum = Counters::default();
        loops.iter().map(|one| &one.counters).chain(&tx_workers).for_each(|counters| sum.add(counters));
        let mut dropped_by_xdp = 0;
        for (xdp, refusal) in self.xdp.iter().flat_map(|xdp| Refusal::ALL.map(|refusal| (xdp, refusal))) {
            let count = xdp.program.drops(refusal);
            sum.count_drops(refusal.into(), count);
            dropped_by_xdp += count;
        }
        sum.received_xdp += dropped_by_xdp;
        let mut queues: Vec<_> = loops.iter_mut().flat_map(|one| one.queues.drain(..)).collect();
        queues.sort_by_key(|queue| queue.queue);

        let nodes = self.nodes.iter().map(|(&slot, node)| Node {
            address: node.address().to_string(),
            name: node.member.name.clone(),
            pid: node.member.pid,
            port: node.member.port,
            pool: node.member.pool,
            state: match node.connection() {
                None => NodeState::Awaited,
                _ if node.member.draining => NodeState::Draining,
                _ if engine.is_stalled(slot) => NodeState::Stalled,
                _ => NodeState::Serving,
            },
            sessions: engine.sessions_of(slot),
            frames_held: loops.iter().map(|one| one.lent[usize::from(slot)].0).sum(),
            packets_received: loops.iter().map(|one| one.lent[usize::from(slot)].1).sum(),
        });
        let sessions = engine.session_counts();
        Status {
            pid: std::process::id(),
            backend: self.backend,
            backend_reason: self.full_reason(),
            iface: config.iface.clone(),
            addresses: self.site.ips(),
            ports: config.ports.iter().map(ToString::to_string).collect(),
            loops: layout.loops,
            tx_threads,
            max_nodes: layout.max_nodes,
            nodes: nodes.collect(),
            nodes_leaving: self.leaving.len(),
            sessions: Sessions { accepted: sessions.accepted, pending: sessions.pending },
            packets: Packets {
                received: sum.received_xdp + sum.received_socket,
                sent: sum.sent_xdp + sum.sent_socket,
                received_by: ByWay { xdp: sum.received_xdp, socket: sum.received_socket },
                sent_by: ByWay { xdp: sum.sent_xdp, socket: sum.sent_socket },
                dropped_by_xdp,
                forwarded: sum.forwarded,
                partial_checksums: sum.partial_checksums,
            },
            queues,
            frame_bytes: layout.frame_bytes(),
            frames: Frames {
                total: layout.receive_places(),
                free: loops.iter().map(|one| one.free).sum(),
                with_kernel: loops.iter().map(|one| one.with_kernel).sum(),
                with_nodes: loops.iter().flat_map(|one| &one.lent).map(|&(held, _)| held).sum(),
            },
            drops: DropReason::ALL.iter().map(|&reason| (reason.name().to_owned(), sum.drops(reason))).collect(),
        }
    }
}
