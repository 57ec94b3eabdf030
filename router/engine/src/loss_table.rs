//! The counts by which a node learns of the packets that the router has dropped.

use std::sync::atomic::Ordering;

use net64_abi::drops::{DropReason, Loss};
use net64_abi::lane;
use shm_ring::Segment;

/// One lane's [loss table](net64_abi::drops). Any thread may add to it.
#[derive(Clone)]
pub struct LossTable {
    segment: Segment,
    lane_end: usize,
}

impl LossTable {
    /// The table of one lane, in a segment whose lanes are `lane_bytes` apart.
    pub fn new(segment: &Segment, lane_bytes: usize, lane_index: usize) -> Self {
        Self { segment: segment.clone(), lane_end: lane::FIRST_LANE + (lane_index + 1) * lane_bytes }
    }

    /// Tells the node that more packets were dropped.
    pub fn add(&self, loss: Loss, reason: DropReason, packets: u64) {
        if let Ok(word) = self.segment.atomic_u64(loss.row_start(self.lane_end) + reason as usize * size_of::<u64>()) {
            word.fetch_add(packets, Ordering::Relaxed);
        }
    }
}
