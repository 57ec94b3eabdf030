//! The choices that are fixed when a ring is created.

use crate::layout;

/// A ring's capacity, and which of its sides are exclusive.
///
/// A side is shared unless it is made exclusive. A shared side can have any number of handles. An exclusive side has
/// one at a time, and uses plain stores where a shared one needs compare-and-swap.
///
/// ```
/// let options = shm_ring::Options::new(256).exclusive_consumer();
/// assert_eq!(options.segment_len() % 128, 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) capacity: usize,
    pub(crate) exclusive_producer: bool,
    pub(crate) exclusive_consumer: bool,
}

impl Options {
    /// A ring that holds `capacity` values. Creating it fails unless that is a power of two from 1 to 2<sup>28</sup>.
    pub const fn new(capacity: usize) -> Self {
        Self { capacity, exclusive_producer: false, exclusive_consumer: false }
    }

    /// Allows one [`Producer`](crate::Producer) at a time.
    pub const fn exclusive_producer(self) -> Self {
        Self { exclusive_producer: true, ..self }
    }

    /// Allows one [`Consumer`](crate::Consumer) at a time.
    pub const fn exclusive_consumer(self) -> Self {
        Self { exclusive_consumer: true, ..self }
    }

    /// The bytes that the ring takes in a segment. This is a multiple of 128, so another ring can follow directly.
    pub const fn segment_len(&self) -> usize {
        layout::ring_len(self.capacity)
    }
}
