//! The router's end of an outbox, and the account of which of its entries are finished with.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::drops::Loss;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_abi::record::SendRecord;
use shm_ring::{Consumer, Signal};

use super::in_flight::InFlight;
use super::transmit::Transmit;
use crate::counters::{Counters, DropReason};
use crate::lane_config::LaneConfig;
use crate::layout::{Layout, NodeSlot};
use crate::loss_table::LossTable;
use crate::port_counts::PortCounts;
use crate::shared_words::{Corrupt, LaneWord};
use crate::time::Nanos;
use crate::vouch_budget::VouchBudget;

/// The most entries taken from one node in a turn. More would let a busy node delay the others; fewer would make more
/// system calls.
pub(super) const BATCH: usize = 256;

/// The parts of a node's segment that make up one outbox.
pub(crate) struct OutboxParts {
    pub(crate) ring: Consumer,
    /// The router's count of the entries whose bytes the node may use again.
    pub(crate) completed: LaneWord,
    pub(crate) doorbell: Signal,
    /// The count of barriers passed, which the lane's receive loop reads.
    pub(crate) barriers_passed: Arc<AtomicU64>,
    pub(crate) losses: LossTable,
}

/// A TX worker's end of one lane. Entries are numbered from zero in the order in which they are taken.
pub struct OutboxReader {
    node: NodeSlot,
    shared: OutboxParts,
    capacity: usize,
    /// False once the node has left, or its lane was found corrupt.
    is_open: bool,
    send_area: Span,
    is_isolated: bool,
    is_preloaded: bool,
    /// The port to which the node's lost replies are put down. Such a reply's session may be gone.
    port: u16,
    vouch_budget: Arc<VouchBudget>,
    vouch_bytes_per_second: u32,

    /// The number of the next entry, and of the first entry of the last batch.
    next_entry: u64,
    batch_start: u64,
    /// How many entries the node has been told are finished with.
    completed: u64,
    /// The [position](InFlight) after the node's last packet for AF_XDP.
    in_flight_end: u64,
    /// None of the node's packets that are in flight came from an entry before this one.
    first_in_flight: u64,
    /// The datagrams of the last batch for which a kernel socket has had no room yet. While there are any the ring is not
    /// read, so the node feels the back-pressure.
    unsent: Vec<Datagram>,
    /// The session index of each datagram that the last batch queued.
    unsent_sessions: Vec<u32>,
    /// Those datagrams must follow the frames before this [position](InFlight).
    unsent_follow: u64,
    /// The barriers that have been taken and not yet passed.
    waiting_barriers: u64,
}

impl OutboxReader {
    pub(crate) fn new(layout: &Layout, config: &LaneConfig, shared: OutboxParts) -> Self {
        Self {
            node: config.slot(),
            shared,
            capacity: layout.outbox_entries() as usize,
            is_open: true,
            send_area: layout.send_span(config.slot()),
            is_isolated: config.is_isolated(),
            is_preloaded: config.is_preloaded,
            port: config.port,
            vouch_budget: config.vouch_budget.clone(),
            vouch_bytes_per_second: config.pool.vouch_budget,
            next_entry: 0,
            batch_start: 0,
            completed: 0,
            in_flight_end: 0,
            first_in_flight: 0,
            unsent: Vec::with_capacity(BATCH),
            unsent_sessions: Vec::with_capacity(BATCH),
            unsent_follow: 0,
            waiting_barriers: 0,
        }
    }

    #[inline]
    pub(super) fn node(&self) -> NodeSlot {
        self.node
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Where the node's send area is. Its entries and records are relative to that.
    #[inline]
    pub(super) fn send_area(&self) -> Span {
        self.send_area
    }

    /// Whether the node is isolated, so that no Ethernet frame may be made in its send area.
    #[inline(always)]
    pub(super) fn is_isolated(&self) -> bool {
        self.is_isolated
    }

    pub(super) fn is_preloaded(&self) -> bool {
        self.is_preloaded
    }

    pub(super) fn set_port(&mut self, port: u16) {
        self.port = port;
    }

    /// Whether a batch can be taken.
    #[inline]
    pub(super) fn has_entries(&self) -> bool {
        self.unsent.is_empty() && !self.shared.ring.is_empty()
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// How many entries have yet to go to the kernel.
    pub(super) fn backlog(&self) -> usize {
        self.shared.ring.len() + self.unsent.len()
    }

    /// Asks the node to ring when it next sends, and returns whether it has anything to send already.
    #[inline]
    pub(super) fn arm_doorbell(&self) -> bool {
        self.is_open && {
            self.shared.doorbell.arm();
            self.has_unsent() || self.has_entries()
        }
    }

    /// Takes as many entries as fit. [`end_batch`](Self::end_batch) must follow.
    #[inline]
    pub(super) fn take_batch<'e>(&mut self, entries: &'e mut [u32]) -> Result<&'e [u32], Corrupt> {
        self.unsent_sessions.clear();
        let count = self.shared.ring.pop_batch(entries).map_err(|_| Corrupt)?;
        Ok(&entries[..count])
    }

    /// Notes that `served` entries of the batch were served, and puts the frames that they made in flight.
    ///
    /// Returns the position after the node's last frame.
    #[inline]
    pub(super) fn end_batch(&mut self, served: usize, frames: &[Span], in_flight: &mut InFlight) -> u64 {
        self.batch_start = self.next_entry;
        self.next_entry += served as u64;
        if !frames.is_empty() {
            if !in_flight.may_have_any_before(self.in_flight_end) {
                self.first_in_flight = self.batch_start;
            }
            self.in_flight_end = in_flight.add(self.node, self.batch_start, frames);
        }
        self.unsent_follow =
            self.unsent_sessions.iter().map(|&index| in_flight.end_of_session(index)).max().unwrap_or(0);
        self.in_flight_end
    }

    /// Queues a datagram of this batch for a kernel socket.
    pub(super) fn queue_datagram(&mut self, session_index: u32, datagram: Datagram) {
        self.unsent.push(datagram);
        self.unsent_sessions.push(session_index);
    }

    /// Whether this batch has queued a datagram for a session. A frame for that session would overtake it.
    #[inline(always)]
    pub(super) fn has_queued_for(&self, session_index: u32) -> bool {
        !self.unsent_sessions.is_empty() && self.unsent_sessions.contains(&session_index)
    }

    /// The [position](InFlight) before which the queued datagrams' sessions may have frames.
    pub(super) fn unsent_follow(&self) -> u64 {
        self.unsent_follow
    }

    /// Offers the queued datagrams to the kernel, and keeps those for which it has no room.
    pub(super) fn write_unsent(&mut self, transmit: &mut impl Transmit) -> Written {
        let written = transmit.write(self.node, &self.unsent);
        self.unsent.drain(..written.sent + written.failed);
        written
    }

    /// Counts replies as dropped, and tells the node.
    #[cold]
    pub(super) fn count_losses(
        &self,
        counters: &mut Counters,
        sent: &mut PortCounts,
        reason: DropReason,
        replies: u64,
    ) {
        sent.count_drops(self.port, replies);
        counters.count_drops(reason, replies);
        self.shared.losses.add(Loss::Sent, reason, replies);
    }

    /// Charges the port's budget for a reply that the node vouches for, and returns whether it had enough left.
    pub(super) fn vouch(&self, payload_len: u32, now: Nanos) -> bool {
        self.vouch_budget.charge(payload_len, self.vouch_bytes_per_second, now)
    }

    pub(super) fn set_vouch_budget(&mut self, bytes_per_second: u32) {
        self.vouch_bytes_per_second = bytes_per_second;
    }

    pub(super) fn add_barrier(&mut self) {
        self.waiting_barriers += 1;
    }

    /// Passes the waiting barriers, if all before them has gone to the kernel. Returns whether it passed any.
    #[inline]
    pub(super) fn pass_barriers(&mut self) -> bool {
        if self.waiting_barriers == 0 || self.has_unsent() {
            return false;
        }
        self.shared.barriers_passed.fetch_add(self.waiting_barriers, Ordering::Release);
        self.waiting_barriers = 0;
        true
    }

    /// Notes that no packet from an entry before this one is still in flight.
    #[inline]
    pub(super) fn note_sent_before(&mut self, entry: u64) {
        self.first_in_flight = self.first_in_flight.max(entry);
    }

    /// Whether the NIC may still read from the node's send area.
    pub(super) fn has_in_flight(&self, in_flight: &InFlight) -> bool {
        in_flight.has_any_before(self.in_flight_end)
    }

    /// Tells the node how many entries are finished with, so that it can use their bytes again.
    #[inline]
    pub(super) fn report_completed(&mut self, in_flight: &InFlight) {
        let mut completed = self.next_entry;
        if in_flight.may_have_any_before(self.in_flight_end) {
            completed = self.first_in_flight;
        }
        if self.has_unsent() {
            completed = completed.min(self.batch_start);
        }
        if completed > self.completed {
            self.completed = completed;
            self.shared.completed.store(completed);
        }
    }

    /// Stops reading a ring that is corrupt.
    pub(super) fn close(&mut self) {
        self.is_open = false;
    }

    /// Stops reading the ring of a node that is leaving. Returns how many of its replies are thus dropped.
    pub(super) fn withdraw(&mut self, memory: Memory<'_>) -> usize {
        let mut dropped = self.unsent.len();
        self.unsent.clear();
        if self.is_open
            && let Some(area) = memory.slice(self.send_area.offset, self.send_area.len)
        {
            let is_send = |entry: &&u32| read_record(area, **entry).is_some_and(|record| is_send(&record));
            let mut entries = [0; BATCH];
            // The node may still be pushing, so this stops after a ring's worth.
            for _ in 0..self.capacity.div_ceil(BATCH) {
                dropped += self.take_batch(&mut entries).unwrap_or_default().iter().filter(is_send).count();
            }
        }
        self.close();
        dropped
    }
}

/// Whether a record asks for a datagram to be sent.
#[inline(always)]
pub(super) fn is_send(record: &SendRecord) -> bool {
    matches!(record.request(), SendRecord::SEND | SendRecord::VOUCH | SendRecord::SHARE)
}

/// Copies out the record that an entry points at. The node may be changing it, so it is read exactly once.
#[inline(always)]
pub(super) fn read_record(area: Memory<'_>, entry: u32) -> Option<SendRecord> {
    area.read_once(entry).map(bytemuck::cast)
}
