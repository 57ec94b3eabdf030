//! Which nodes have stopped reading.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::layout::NodeSlot;

/// For each node slot, a bit for each loop whose packets the node has left unread for too long.
pub(crate) struct Stalls(Box<[AtomicU64]>);

impl Stalls {
    pub(crate) fn new(max_nodes: u16) -> Self {
        Self(bytemuck::zeroed_slice_box(max_nodes.into()))
    }

    /// Whether any loop has found the node stalled.
    pub(crate) fn is_stalled(&self, node: NodeSlot) -> bool {
        self.0[usize::from(node)].load(Ordering::Relaxed) != 0
    }

    /// Records one loop's finding. It writes only a change, so that the cache line stays shared.
    pub(crate) fn set(&self, node: NodeSlot, loop_index: u8, is_stalled: bool) {
        let bits = &self.0[usize::from(node)];
        let own_bit = 1 << loop_index;
        let was_stalled = bits.load(Ordering::Relaxed) & own_bit != 0;
        if is_stalled != was_stalled {
            bits.fetch_xor(own_bit, Ordering::Relaxed);
        }
    }
}
