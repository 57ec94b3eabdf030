//! Atomic words that somebody outside the router can see too.

use std::sync::atomic::{AtomicU64, Ordering};

use shm_ring::Segment;

/// Memory that the engine's caller has mapped.
pub type Words = Box<dyn AsRef<[AtomicU64]> + Send + Sync>;

/// Zeroed words on the heap, for when the caller supplies none.
pub(crate) fn private_words(len: usize) -> Words {
    Box::new(bytemuck::zeroed_slice_box::<AtomicU64>(len))
}

/// One word of a node's lanes. The node can write it, so whatever is loaded from it is untrusted input.
pub(crate) struct LaneWord {
    segment: Segment,
    offset: usize,
}

impl LaneWord {
    pub(crate) fn at(segment: &Segment, offset: usize) -> Result<Self, shm_ring::Error> {
        segment.atomic_u64(offset)?;
        Ok(Self { segment: segment.clone(), offset })
    }

    /// Loads with Acquire, so that the node has finished with every frame that a count covers.
    #[inline]
    pub(crate) fn load(&self) -> u64 {
        self.word().map_or(0, |word| word.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn store(&self, value: u64) {
        if let Some(word) = self.word() {
            word.store(value, Ordering::Release);
        }
    }

    /// This is never `None`, because [`at`](Self::at) has checked the offset.
    #[inline]
    fn word(&self) -> Option<&AtomicU64> {
        self.segment.atomic_u64(self.offset).ok()
    }
}

/// The node wrote something to its lane that no correct node writes.
pub(crate) struct Corrupt;
