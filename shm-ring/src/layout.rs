//! Where a ring keeps what, and the header that describes it to other processes.

use std::sync::atomic::Ordering;

use crate::os::{AtomicU64, Segment, View};
use crate::{Corrupt, Error, Options};

/// Words with different writers lie this far apart: two cache lines, because processors fetch lines in pairs.
const LINE: usize = 128;

// Byte offsets from the start of the ring. A change here, or to the meaning of a word, needs a new `VERSION`.
/// `MAGIC` in the high half and `VERSION` in the low half, in every version.
const IDENTITY: usize = 0;
/// The flags in the high half and the capacity in the low half.
const SHAPE: usize = 8;
pub(crate) const PRODUCER_CLAIM: usize = 16;
pub(crate) const CONSUMER_CLAIM: usize = 24;
pub(crate) const TAIL: usize = LINE;
pub(crate) const HEAD: usize = 2 * LINE;
pub(crate) const SIGNAL: usize = 3 * LINE;
pub(crate) const SLOTS: usize = 4 * LINE;

const MAGIC: u32 = u32::from_be_bytes(*b"RING");
const VERSION: u32 = 1;
const EXCLUSIVE_PRODUCER: u64 = 1 << 32;
const EXCLUSIVE_CONSUMER: u64 = 1 << 33;
const MAX_CAPACITY: usize = 1 << 28;

const _: () = assert!(CONSUMER_CLAIM + size_of::<u64>() <= TAIL, "the header fits its line");
const _: () = assert!(MAX_CAPACITY <= u32::MAX as usize, "the capacity fits its half of the shape");

/// The bytes of a ring. A capacity that is too large counts as the largest, so that sums of lengths do not overflow
/// before `check_capacity` can report it.
pub(crate) const fn ring_len(capacity: usize) -> usize {
    let capacity = if capacity < MAX_CAPACITY { capacity } else { MAX_CAPACITY };
    (SLOTS + capacity * size_of::<u64>()).next_multiple_of(LINE)
}

pub(crate) fn check_capacity(capacity: usize) -> Result<(), Error> {
    if capacity.is_power_of_two() && capacity <= MAX_CAPACITY { Ok(()) } else { Err(Error::Capacity { capacity }) }
}

/// The words that say whether there is a ring, and of what kind.
pub(crate) struct Header {
    identity: View<AtomicU64>,
    shape: View<AtomicU64>,
    offset: usize,
}

impl Header {
    pub(crate) fn at(segment: &Segment, offset: usize) -> Result<Self, Error> {
        if !offset.is_multiple_of(LINE) {
            return Err(Error::Misaligned { offset, align: LINE });
        }
        Ok(Self { identity: segment.view(offset + IDENTITY)?, shape: segment.view(offset + SHAPE)?, offset })
    }

    /// Makes `read` fail until the next `publish`.
    pub(crate) fn withdraw(&self) {
        self.identity.store(0, Ordering::Relaxed);
    }

    /// Stores the identity last, so that whoever sees it sees the whole ring.
    pub(crate) fn publish(&self, options: Options) {
        let producer = if options.exclusive_producer { EXCLUSIVE_PRODUCER } else { 0 };
        let consumer = if options.exclusive_consumer { EXCLUSIVE_CONSUMER } else { 0 };
        self.shape.store(options.capacity as u64 | producer | consumer, Ordering::Relaxed);
        self.identity.store(u64::from(MAGIC) << 32 | u64::from(VERSION), Ordering::Release);
    }

    pub(crate) fn read(&self) -> Result<Options, Error> {
        let identity = self.identity.load(Ordering::Acquire);
        match ((identity >> 32) as u32, identity as u32) {
            (MAGIC, VERSION) => {}
            (MAGIC, found) => return Err(Error::Version { found, expected: VERSION }),
            (0, 0) => return Err(Error::NotReady),
            _ => return Err(Error::NotARing { offset: self.offset }),
        }
        let shape = self.shape.load(Ordering::Relaxed);
        // An unknown flag stays in the capacity, and makes it invalid.
        let capacity = usize::try_from(shape & !(EXCLUSIVE_PRODUCER | EXCLUSIVE_CONSUMER)).map_err(|_| Corrupt)?;
        check_capacity(capacity).map_err(|_| Corrupt)?;
        Ok(Options {
            capacity,
            exclusive_producer: shape & EXCLUSIVE_PRODUCER != 0,
            exclusive_consumer: shape & EXCLUSIVE_CONSUMER != 0,
        })
    }
}
