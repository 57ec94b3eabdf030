//! The AF_XDP queues that one receive loop reads.

use std::io;

use net64_abi::packet::Span;
use net64_engine::{Ingress, Nanos};
use net64_userspace::xdp;

use super::poller::Poller;
use super::snapshot::QueueSnapshot;
use super::taps::Taps;

/// The most packets taken from one queue or socket in a turn. Each turn may wake nodes, so smaller turns cost more
/// system calls a packet, and larger ones keep the first packet waiting.
pub(super) const TURN_PACKETS: usize = 256;

pub(super) struct RxQueues {
    queues: Vec<RxQueue>,
    /// The frames that the kernel held for sockets that are closed. A zero-copy NIC may still write to them.
    quarantined: Vec<u32>,
    /// Room for one turn's packets, which never grows.
    batch: Vec<Span>,
}

/// A receive queue of the NIC.
struct RxQueue {
    number: u32,
    receiver: xdp::Receiver,
    received: u64,
}

impl RxQueues {
    pub(super) fn new() -> Self {
        Self { queues: Vec::new(), quarantined: Vec::new(), batch: Vec::with_capacity(TURN_PACKETS) }
    }

    /// Gives the engine a batch from each queue, and returns the size of the largest.
    #[inline]
    pub(super) fn receive(&mut self, ingress: &mut Ingress<'_>, taps: &mut Taps<'_>, now: Nanos) -> usize {
        let mut largest = 0;
        for queue in &mut self.queues {
            self.batch.clear();
            queue.receiver.receive(&mut self.batch, TURN_PACKETS as u32);
            // Refill at once, so that the warm frames are in place before the next packets come.
            let free_frames = ingress.free_buffers().frames;
            queue.receiver.refill(free_frames);

            if !self.batch.is_empty() {
                largest = largest.max(self.batch.len());
                queue.received += self.batch.len() as u64;
                taps.frames(&self.batch);
                ingress.receive_frames(&self.batch, now);
            }
        }
        largest
    }

    /// Gives the XDP program back the spare room of the packets that have been read.
    #[inline]
    pub(super) fn return_spare_room(&self, ingress: &Ingress<'_>) {
        for queue in &self.queues {
            let (waiting, _) = queue.receiver.depths();
            ingress.return_spare_room(queue.number, waiting);
        }
    }

    #[inline]
    pub(super) fn has_packets(&self) -> bool {
        self.queues.iter().any(|queue| queue.receiver.has_packets())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Starts reading a queue whose socket is bound. The queue is kept even after an error.
    pub(super) fn add(&mut self, number: u32, receiver: xdp::Receiver, poller: &Poller) -> io::Result<()> {
        let watched = poller.wake_on_packets(&receiver);
        self.queues.push(RxQueue { number, receiver, received: 0 });
        watched
    }

    /// Stops reading every queue, and returns their sockets.
    pub(super) fn remove_all(&mut self, poller: &Poller) -> Vec<xdp::Receiver> {
        for queue in &self.queues {
            poller.forget(&queue.receiver);
        }
        self.queues.drain(..).map(|queue| queue.receiver).collect()
    }

    pub(super) fn has_lost_device(&self) -> bool {
        self.queues.iter().any(|queue| queue.receiver.has_lost_device())
    }

    /// Keeps the frames of closed sockets out of use.
    pub(super) fn quarantine(&mut self, frames: Vec<u32>) {
        self.quarantined.extend(frames);
    }

    /// Moves the quarantined frames to a free list.
    pub(super) fn end_quarantine(&mut self, free_frames: &mut Vec<u32>) {
        free_frames.append(&mut self.quarantined);
    }

    /// Returns how many frames the kernel holds, or may hold.
    pub(super) fn frames_with_kernel(&self) -> u32 {
        let in_rings: u32 = self.queues.iter().map(|queue| queue.receiver.frames_with_kernel()).sum();
        in_rings + self.quarantined.len() as u32
    }

    /// Asks the kernel how many packets it has dropped at these queues.
    pub(super) fn drops(&self) -> u64 {
        self.queues.iter().map(|queue| queue.receiver.statistics_reader().read().drops()).sum()
    }

    pub(super) fn snapshot(&self) -> Vec<QueueSnapshot> {
        let snapshot = |RxQueue { number, receiver, received }: &RxQueue| {
            let (rx_ring_entries, fill_ring_entries) = receiver.depths();
            let statistics = receiver.statistics_reader();
            QueueSnapshot { number: *number, received: *received, rx_ring_entries, fill_ring_entries, statistics }
        };
        self.queues.iter().map(snapshot).collect()
    }
}
