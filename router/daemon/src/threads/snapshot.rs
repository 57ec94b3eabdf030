//! What the packet threads have counted. Each thread copies its own counts, and the control thread adds them up.

use std::sync::Arc;

use net64_engine::{Counters, DropReason};
use net64_userspace::udp::Socket;
use net64_userspace::xdp;

use crate::protocol::status;

/// One receive loop at one instant, so that its frames add up.
pub(super) struct LoopSnapshot {
    pub(super) counters: Counters,
    pub(super) queues: Vec<QueueSnapshot>,
    pub(super) socket_drops: SocketDrops,
    pub(super) free_frames: u32,
    pub(super) frames_with_kernel: u32,
    /// The inbox of each node slot.
    pub(super) inboxes: Vec<InboxSnapshot>,
}

pub(super) struct InboxSnapshot {
    /// The frames that the node has yet to give back.
    pub(super) frames: u32,
    pub(super) packets_received: u64,
}

/// One TX worker at one instant.
pub(super) struct TxSnapshot {
    pub(super) counters: Counters,
    /// For each node slot, how many entries of its outbox have yet to go to the kernel.
    pub(super) backlogs: Vec<u32>,
}

pub(super) struct QueueSnapshot {
    pub(super) number: u32,
    pub(super) received: u64,
    pub(super) rx_ring_entries: u32,
    pub(super) fill_ring_entries: u32,
    /// The way to the kernel's counts. Reading them takes a system call, which is left to the control thread.
    pub(super) statistics: xdp::StatisticsReader,
}

/// The way to the kernel's drop counts for a loop's sockets. Reading them takes a system call for each socket, which is
/// left to the control thread.
pub(super) struct SocketDrops {
    pub(super) sockets: Vec<Arc<Socket>>,
    /// What to add to the ports' counts, modulo 2^64.
    pub(super) base: u64,
}

impl SocketDrops {
    fn read(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.drops()).fold(self.base, u64::wrapping_add)
    }
}

/// The counts of all packet threads together.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) counters: Counters,
    /// The NIC's queues, in the order of their numbers.
    pub(crate) queues: Vec<status::Queue>,
    pub(crate) free_frames: u32,
    pub(crate) frames_with_kernel: u32,
    /// The counts of each node slot.
    pub(crate) nodes: Vec<NodeTraffic>,
}

/// One node's counts over all of its lanes.
#[derive(Clone, Copy, Default)]
pub(crate) struct NodeTraffic {
    pub(crate) inbox_frames: u32,
    pub(crate) packets_received: u64,
    pub(crate) outbox_entries: u32,
}

impl Traffic {
    /// Adds up the threads' snapshots, and asks the kernel for its counts.
    pub(super) fn sum(loops: Vec<LoopSnapshot>, tx_workers: Vec<TxSnapshot>, max_nodes: u16) -> Self {
        let mut traffic = Self { nodes: vec![NodeTraffic::default(); max_nodes.into()], ..Self::default() };
        for snapshot in &loops {
            traffic.add_loop(snapshot);
        }
        for snapshot in &tx_workers {
            traffic.add_tx_worker(snapshot);
        }
        traffic.queues.sort_by_key(|queue| queue.queue);
        traffic
    }

    fn add_loop(&mut self, snapshot: &LoopSnapshot) {
        self.counters.add(&snapshot.counters);
        self.counters.count_drops(DropReason::SocketFull, snapshot.socket_drops.read());
        self.free_frames += snapshot.free_frames;
        self.frames_with_kernel += snapshot.frames_with_kernel;

        for queue in &snapshot.queues {
            self.add_queue(queue);
        }
        for (node, inbox) in self.nodes.iter_mut().zip(&snapshot.inboxes) {
            node.inbox_frames += inbox.frames;
            node.packets_received += inbox.packets_received;
        }
    }

    fn add_queue(&mut self, queue: &QueueSnapshot) {
        let counts = queue.statistics.read();
        self.counters.count_drops(DropReason::QueueFull, counts.drops());

        let named = [
            ("rx_dropped", counts.rx_dropped),
            ("rx_ring_full", counts.rx_ring_full),
            ("rx_fill_ring_empty", counts.rx_fill_ring_empty),
            ("rx_invalid_descs", counts.rx_invalid_descs),
            ("tx_invalid_descs", counts.tx_invalid_descs),
            ("tx_ring_empty", counts.tx_ring_empty),
        ];
        self.queues.push(status::Queue {
            queue: queue.number,
            received: queue.received,
            rx_ring_entries: queue.rx_ring_entries,
            fill_ring_entries: queue.fill_ring_entries,
            xsk: named.into_iter().map(|(name, count)| (name.to_owned(), count)).collect(),
        });
    }

    fn add_tx_worker(&mut self, snapshot: &TxSnapshot) {
        self.counters.add(&snapshot.counters);
        for (node, backlog) in self.nodes.iter_mut().zip(&snapshot.backlogs) {
            node.outbox_entries += backlog;
        }
    }
}
