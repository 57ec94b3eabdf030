//! Payloads in shared memory, as plain words.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use anyhow::{Result, ensure};
use shm_ring::Segment;

use super::payload::{self, Payload};

/// The buffers for one direction of a link: one end only writes them, and the other only reads.
///
/// The links hand a buffer from one end to the other with a release and an acquire, and touch only those they hold.
pub struct Pool<const WORDS: usize> {
    segment: Segment,
    offset: usize,
}

impl<const WORDS: usize> Pool<WORDS> {
    /// One is being read, one is about to be written, and the rest are on their way back.
    pub const BUFFERS: u32 = 4;
    /// Processors fetch lines in pairs, so no two buffers share a pair.
    const STRIDE: usize = size_of::<Payload<WORDS>>().next_multiple_of(2 * payload::ALIGNMENT);
    /// Whole pages, so that prefetching in one pool does not run into the other.
    pub const BYTES: usize = (Self::BUFFERS as usize * Self::STRIDE).next_multiple_of(4096);

    pub fn at(segment: &Segment, offset: usize) -> Result<Self> {
        segment.atomic_u64_slice(offset, Self::BYTES / size_of::<u64>())?;
        Ok(Self { segment: segment.clone(), offset })
    }

    #[inline]
    pub fn write(&mut self, buffer: u32, number: u32) -> Result<()> {
        let place = self.place(buffer)?.cast::<MaybeUninit<Payload<WORDS>>>();
        // SAFETY: `at` and `place` checked the bounds and alignment, and the other end does not hold this buffer.
        payload::write(unsafe { &mut *place }, number);
        Ok(())
    }

    #[inline]
    pub fn read(&self, buffer: u32) -> Result<u32> {
        let place = self.place(buffer)?;
        // SAFETY: as for `write`, and any bits are a valid payload.
        payload::read(unsafe { &*place })
    }

    #[inline]
    fn place(&self, buffer: u32) -> Result<*mut Payload<WORDS>> {
        ensure!(buffer < Self::BUFFERS, "there is no buffer {buffer}");
        Ok(self.segment.as_ptr().wrapping_add(self.offset + buffer as usize * Self::STRIDE).cast())
    }
}
