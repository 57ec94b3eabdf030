//! The router's end of an outbox, and the account of which of its entries are finished with.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, MAX_PAYLOAD, Span};
use net64_abi::record::SendRecord;
use shm_ring::{Consumer, Signal};

use super::BATCH;
use super::on_wire::OnWire;
use crate::lanes::SharedCount;
use crate::wire::SEND_HEADROOM;
use crate::{LaneConfig, Layout, Nanos, NodeSlot, VouchBudget};

/// One loop's lane from a node. Entries are numbered from zero in the order in which they are taken.
pub struct OutboxReader {
    pub(super) node: NodeSlot,
    pub(super) ring: Consumer,
    pub(super) capacity: usize,
    pub(super) doorbell: Signal,
    /// False once the node has left or its lane was found corrupt.
    pub(super) open: bool,
    /// The node's send area.
    area: Span,
    /// The bytes a second of its port's budget.
    pub(super) vouch_rate: u32,
    vouch_budget: Arc<VouchBudget>,
    completed_for_node: SharedCount,
    completed: u64,
    /// The number of the next entry.
    pub(super) taken: u64,

    /// The [position](OnWire) after its last packet for AF_XDP, and a number that none of those still there is below.
    pub(super) wire_end: u64,
    pub(super) first_on_wire: u64,
    /// Datagrams for which a kernel socket has had no room yet, and a number that none of theirs is below. While there
    /// are any the ring is not read, so the node feels the back-pressure.
    pub(super) unsent: Vec<Datagram>,
    pub(super) first_unsent: u64,
    /// The barriers taken since the lane's loop was last told, and its count of them.
    pub(super) new_barriers: u64,
    barriers: Arc<AtomicU64>,
}

impl OutboxReader {
    pub(crate) fn new(
        layout: &Layout,
        lane_config: &LaneConfig,
        ring: Consumer,
        completed_for_node: SharedCount,
        doorbell: Signal,
        barriers: Arc<AtomicU64>,
    ) -> Self {
        Self {
            node: lane_config.slot(),
            ring,
            capacity: layout.outbox_entries() as usize,
            doorbell,
            open: true,
            area: Span { offset: layout.send_area(lane_config.slot()), len: layout.send_bytes },
            vouch_rate: lane_config.pool.vouch_budget,
            vouch_budget: lane_config.vouch_budget.clone(),
            completed_for_node,
            completed: 0,
            taken: 0,
            wire_end: 0,
            first_on_wire: 0,
            unsent: Vec::with_capacity(BATCH),
            first_unsent: 0,
            new_barriers: 0,
            barriers,
        }
    }

    /// The node's send area, which its entries and records are relative to.
    #[inline]
    pub(super) fn area<'a>(&self, memory: Memory<'a>) -> Option<Memory<'a>> {
        memory.slice(self.area.offset, self.area.len)
    }

    #[inline]
    pub(super) fn area_offset(&self) -> u32 {
        self.area.offset
    }

    /// Where a record's payload is, provided that it and its headroom lie in this node's own area.
    #[inline]
    pub(super) fn payload_of(&self, record: &SendRecord) -> Option<Span> {
        let inside = (record.payload >= SEND_HEADROOM || record.kind == SendRecord::SHARE)
            && record.len <= MAX_PAYLOAD
            && u64::from(record.payload) + u64::from(record.len) <= self.area.len.into();
        inside.then(|| Span { offset: self.area.offset + record.payload, len: record.len.into() })
    }

    /// Charges its port for a reply that the node vouches for, if the budget covers it.
    pub(super) fn vouch(&self, len: u32, now: Nanos) -> bool {
        self.vouch_budget.charge(len, self.vouch_rate, now)
    }

    /// Counts the new barriers if all before them has gone to the kernel. Returns whether there were any.
    #[inline]
    pub(super) fn pass_barriers(&mut self) -> bool {
        let passes = self.new_barriers > 0 && self.unsent.is_empty();
        if passes {
            self.barriers.fetch_add(std::mem::take(&mut self.new_barriers), Ordering::Release);
        }
        passes
    }

    /// Tells the node how many entries are finished with, so that it can use their bytes again.
    #[inline]
    pub(super) fn report_completed(&mut self, on_wire: &OnWire) {
        let mut completed = self.taken;
        if on_wire.has_any_before(self.wire_end) {
            completed = self.first_on_wire;
        }
        if !self.unsent.is_empty() {
            completed = completed.min(self.first_unsent);
        }
        if completed > self.completed {
            self.completed = completed;
            self.completed_for_node.store(completed);
        }
    }
}

/// Copies out the record that an entry points at. The node may be changing it, so it is read exactly once.
#[inline]
pub(super) fn read_record(area: Memory<'_>, entry: u32) -> Option<SendRecord> {
    area.read_once(entry).map(bytemuck::cast)
}
