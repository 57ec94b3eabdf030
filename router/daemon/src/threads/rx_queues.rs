//! The AF_XDP queues that one receive loop reads.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use net64_abi::packet::Span;
use net64_engine::{Ingress, Nanos, QueueGauge};
use net64_userspace::xdp;

use super::poller::Poller;
use super::snapshot::QueueSnapshot;
use super::taps::Taps;
use crate::config::QueuePlace;

/// The most packets taken from one queue or socket in a turn. Each turn may wake nodes, so smaller turns cost more
/// system calls a packet, and larger ones keep the first packet waiting.
pub(super) const TURN_PACKETS: usize = 256;

/// In zero-copy mode, this many of a queue's frames are kept from players, or a quarter if that is less. The NIC then has
/// frames for the host's other packets even while the router stands still. Drivers take frames in batches of up to 64.
const FRAMES_KEPT_FOR_HOST: u32 = 256;

/// How long a loop may wait for one queue's driver between two audits. Only an audit tells that a packet will never come.
const PATIENCE: Duration = Duration::from_millis(20);

pub(super) struct RxQueues<'a> {
    queues: Vec<RxQueue<'a>>,
    /// The frames that the kernel held for sockets that are closed, by the index of their device. A zero-copy NIC may still
    /// write to them.
    quarantined: BTreeMap<u32, Vec<u32>>,
    /// Room for one turn's packets, which never grows.
    batch: Vec<Span>,
}

/// A receive queue of the NIC.
struct RxQueue<'a> {
    place: QueuePlace,
    receiver: xdp::Receiver,
    gauge: QueueGauge<'a>,
    /// How many of the receiver's frames are for the host's other packets.
    kept_frames: u32,
    received: u64,
    /// How many of the packets that the gauge counts as steered will never be received from this socket.
    written_off: u64,
    /// How many of those the kernel has counted as dropped.
    kernel_drops: u64,
    /// The gauge's count at the last [audit](RxQueues::audit).
    steered_at_audit: u64,
    /// What is left of [`PATIENCE`].
    patience: Duration,
}

impl RxQueue<'_> {
    /// Lets the XDP program steer as many more packets as there are frames for.
    #[inline]
    fn publish_room(&self) {
        let room = self.receiver.capacity().saturating_sub(self.kept_frames);
        self.gauge.set_full_at(self.written_off + self.received + u64::from(room));
    }

    /// Returns how many of the first `steered` packets have yet to show in the ring.
    #[inline]
    fn awaited(&self, steered: u64) -> u64 {
        let (waiting, _) = self.receiver.depths();
        steered.saturating_sub(self.written_off + self.received + u64::from(waiting))
    }

    /// Writes off the steered packets that have not arrived, and returns for how many the kernel gives no account.
    fn audit(&mut self) -> u64 {
        let kernel_drops = self.receiver.statistics_reader().read().drops();
        self.written_off += kernel_drops.saturating_sub(std::mem::replace(&mut self.kernel_drops, kernel_drops));

        // Packets that were steered since the last audit may still be on their way.
        let due = std::mem::replace(&mut self.steered_at_audit, self.gauge.steered());
        let (waiting, _) = self.receiver.depths();
        let missing = due.saturating_sub(self.written_off + self.received + u64::from(waiting));
        self.written_off += missing;
        self.patience = PATIENCE;
        self.publish_room();
        missing
    }
}

impl<'a> RxQueues<'a> {
    pub(super) fn new() -> Self {
        Self { queues: Vec::new(), quarantined: BTreeMap::new(), batch: Vec::with_capacity(TURN_PACKETS) }
    }

    /// Gives the engine a batch from each queue, and returns the size of the largest.
    #[inline]
    pub(super) fn receive(&mut self, ingress: &mut Ingress<'_>, taps: &mut Taps<'_>, now: Nanos) -> usize {
        let mut largest = 0;
        for queue in &mut self.queues {
            self.batch.clear();
            queue.receiver.receive(&mut self.batch, TURN_PACKETS as u32);
            queue.received += self.batch.len() as u64;

            // Refill at once, so that the warm frames are in place before the next packets come.
            let bank = queue.place.bank as usize;
            queue.receiver.refill(ingress.queue_frames(bank));
            let lacking = self.batch.len().min(queue.receiver.shortfall() as usize);
            if lacking > 0 {
                ingress.free_queue_frames_of(&mut self.batch[..lacking]);
                queue.receiver.refill(ingress.queue_frames(bank));
            }
            queue.publish_room();

            if !self.batch.is_empty() {
                largest = largest.max(self.batch.len());
                taps.frames(&self.batch);
                ingress.receive_frames(&self.batch, now);
            }
        }
        largest
    }

    /// Waits until the rings show all that has been steered so far, if that `matters`. A driver shows its steered packets at the
    /// end of its batch, and by then later ones may have reached a socket.
    #[inline]
    pub(super) fn await_steered(&mut self, matters: impl Fn() -> bool) {
        for queue in &mut self.queues {
            let steered = queue.gauge.steered();
            if queue.awaited(steered) > 0 && matters() {
                let start = Instant::now();
                while queue.awaited(steered) > 0 && start.elapsed() < queue.patience {
                    std::thread::yield_now();
                }
                queue.patience = queue.patience.saturating_sub(start.elapsed());
            }
        }
    }

    /// Gives the XDP program back the spare room of the packets that have been read.
    #[inline]
    pub(super) fn return_spare_room(&self) {
        for queue in &self.queues {
            let (waiting, _) = queue.receiver.depths();
            queue.gauge.return_spare_room(waiting);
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

    /// Starts reading a queue whose socket is bound, and to which nothing is steered yet. The queue is kept even after an
    /// error.
    pub(super) fn add(
        &mut self,
        place: QueuePlace,
        receiver: xdp::Receiver,
        gauge: QueueGauge<'a>,
        poller: &Poller,
    ) -> io::Result<()> {
        let watched = poller.wake_on_packets(&receiver);
        let frames = receiver.capacity() + receiver.shortfall();
        let kept_frames = if receiver.is_zero_copy() { FRAMES_KEPT_FOR_HOST.min(frames / 4) } else { 0 };
        gauge.set_spare_room(frames / 2);

        let steered = gauge.steered();
        let queue = RxQueue {
            place,
            receiver,
            gauge,
            kept_frames,
            received: 0,
            written_off: steered,
            kernel_drops: 0,
            steered_at_audit: steered,
            patience: PATIENCE,
        };
        queue.publish_room();
        self.queues.push(queue);
        watched
    }

    /// Stops reading the queues of one wire, and returns their sockets.
    pub(super) fn remove(&mut self, wire: u8, poller: &Poller) -> Vec<xdp::Receiver> {
        let removed = self.queues.extract_if(.., |queue| queue.place.wire == wire);
        removed.map(|queue| queue.receiver).inspect(|receiver| poller.forget(receiver)).collect()
    }

    pub(super) fn has_lost_device(&self, wire: u8) -> bool {
        self.queues.iter().find(|queue| queue.place.wire == wire).is_some_and(|queue| queue.receiver.has_lost_device())
    }

    /// Keeps the frames of closed sockets out of use.
    pub(super) fn quarantine(&mut self, ifindex: u32, frames: Vec<u32>) {
        self.quarantined.entry(ifindex).or_default().extend(frames);
    }

    /// Gives a device's quarantined frames back to their banks.
    pub(super) fn end_quarantine(&mut self, ifindex: u32, ingress: &mut Ingress<'_>) {
        ingress.return_queue_frames(self.quarantined.remove(&ifindex).into_iter().flatten());
    }

    /// Returns how many frames the kernel holds, or may hold.
    pub(super) fn frames_with_kernel(&self) -> u32 {
        let in_rings: u32 = self.queues.iter().map(|queue| queue.receiver.frames_with_kernel()).sum();
        in_rings + self.quarantined.values().map(|frames| frames.len() as u32).sum::<u32>()
    }

    /// Asks the kernel what it has dropped, and returns how many steered packets have gone missing besides. Call it about
    /// once a second.
    pub(super) fn audit(&mut self) -> u64 {
        self.queues.iter_mut().map(RxQueue::audit).sum()
    }

    /// Returns how many packets the kernel had dropped at these queues by the last [audit](Self::audit).
    pub(super) fn drops(&self) -> u64 {
        self.queues.iter().map(|queue| queue.kernel_drops).sum()
    }

    pub(super) fn snapshot(&self) -> Vec<QueueSnapshot> {
        let snapshot = |RxQueue { place, receiver, received, .. }: &RxQueue<'_>| {
            let (rx_ring_entries, fill_ring_entries) = receiver.depths();
            let statistics = receiver.statistics_reader();
            QueueSnapshot { number: place.number, received: *received, rx_ring_entries, fill_ring_entries, statistics }
        };
        self.queues.iter().map(snapshot).collect()
    }
}

/// Closes each loop's sockets, and returns the frames that the kernel held for each loop.
///
/// Each close waits for the kernel's readers to move on, which takes milliseconds. So they are closed on threads of their own.
pub(super) fn close_together(by_loop: Vec<Vec<xdp::Receiver>>) -> Vec<Vec<u32>> {
    let frames = by_loop.iter().map(|receivers| receivers.iter().flat_map(xdp::Receiver::frames).collect()).collect();
    std::thread::scope(|scope| {
        for receiver in by_loop.into_iter().flatten() {
            // If no thread can be had, the closure is dropped here, and so is the socket.
            _ = std::thread::Builder::new().spawn_scoped(scope, || drop(receiver));
        }
    });
    frames
}
