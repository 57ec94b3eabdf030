//! Hands out the indices of the session table, and takes them back.

use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam_utils::CachePadded;
use shm_ring::{Consumer, Producer, Ring};

use crate::layout::{Layout, SPARE_INDICES};
use crate::private_ring::private_ring;

pub(super) struct IndexAllocator {
    max_sessions: u32,
    /// [`Layout::closing_indices`].
    max_closing: u32,
    /// The free indices that have been used before, oldest first.
    free: Ring,
    counts: CachePadded<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Every index below this has been used, and no other.
    ever_used: AtomicU32,
    /// How many indices are not free. That includes closed sessions whose node has yet to hear of it.
    taken: AtomicU32,
    /// How many such closed sessions there are.
    closing: AtomicU32,
}

/// One loop's ends of the ring of free indices.
pub(crate) struct FreeIndices {
    oldest: Consumer,
    newest: Producer,
}

impl IndexAllocator {
    pub(super) fn new(layout: &Layout) -> Result<Self, shm_ring::Error> {
        let free = private_ring(layout.session_indices())?;
        Ok(Self {
            max_sessions: layout.max_sessions,
            max_closing: layout.closing_indices(),
            free,
            counts: CachePadded::default(),
        })
    }

    pub(super) fn ends(&self) -> Result<FreeIndices, shm_ring::Error> {
        Ok(FreeIndices { oldest: self.free.consumer()?, newest: self.free.producer()? })
    }

    /// Every index that has ever been used is below this.
    pub(super) fn end(&self) -> u32 {
        self.counts.ever_used.load(Ordering::Relaxed)
    }

    /// How many more indices can be taken.
    pub(super) fn room(&self) -> u32 {
        self.limit().saturating_sub(self.counts.taken.load(Ordering::Relaxed))
    }

    pub(super) fn is_full(&self) -> bool {
        self.room() == 0
    }

    pub(super) fn take(&self, ends: &mut FreeIndices) -> Option<u32> {
        let taken = increment_below(&self.counts.taken, self.limit())? + 1;
        // A fresh index is used only while too few are spare. So the indices, and the memory that the router and its
        // nodes touch, follow the most sessions that there have been at once, and not all that there have been.
        let fresh = increment_below(&self.counts.ever_used, taken + SPARE_INDICES);
        let index = fresh.or_else(|| ends.oldest.pop().ok().flatten());
        if index.is_none() {
            self.counts.taken.fetch_sub(1, Ordering::Relaxed);
        }
        index
    }

    /// Puts an index at the back of the queue.
    pub(super) fn free(&self, ends: &mut FreeIndices, index: u32) {
        // The ring has room for every index, so a refusal means only that other loops got there first.
        while ends.newest.push_batch_quietly(&[index]) == Ok(0) {}
        self.counts.taken.fetch_sub(1, Ordering::Relaxed);
    }

    /// Notes that a session has closed, whose index stays taken until [`free_closing`](Self::free_closing).
    pub(super) fn note_closing(&self) {
        self.counts.closing.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn free_closing(&self, ends: &mut FreeIndices, index: u32) {
        self.counts.closing.fetch_sub(1, Ordering::Relaxed);
        self.free(ends, index);
    }

    fn limit(&self) -> u32 {
        self.max_sessions + self.counts.closing.load(Ordering::Relaxed).min(self.max_closing)
    }

    /// Takes the next fresh index, while an earlier router's table is being restored in order.
    pub(super) fn take_next_fresh(&self) {
        self.counts.ever_used.fetch_add(1, Ordering::Relaxed);
        self.counts.taken.fetch_add(1, Ordering::Relaxed);
    }
}

/// Adds one unless the count has reached `limit`, and returns what the count was.
pub(super) fn increment_below(count: &AtomicU32, limit: u32) -> Option<u32> {
    count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |value| (value < limit).then(|| value + 1)).ok()
}
