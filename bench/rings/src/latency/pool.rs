//! Payloads in shared memory, as plain words.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use anyhow::{Result, ensure};
use shm_ring::Segment;

use super::payload::{self, Payload};

/// The buffers for one direction of a channel: one end only writes them, and the other only reads.
///
/// The channels hand a buffer from one end to the other with a release and an acquire, and touch only those they hold.
pub struct Pool<const WORDS: usize> {
    segment: Segment,
    offset: usize,
}

impl<const WORDS: usize> Pool<WORDS> {
    /// The number of buffers: one is being read, one is about to be written, and the rest are on their way back.
    pub const BUFFERS: u32 = 4;
    /// The distance between buffers. Processors fetch cache lines in pairs, so no two buffers share a pair.
    const STRIDE: usize = size_of::<Payload<WORDS>>().next_multiple_of(2 * payload::ALIGNMENT);
    /// The size of a pool, in whole pages, so that prefetching in one pool does not run into the other.
    pub const BYTES: usize = (Self::BUFFERS as usize * Self::STRIDE).next_multiple_of(4096);

    pub fn at(segment: &Segment, offset: usize) -> Result<Self> {
        segment.atomic_u64_slice(offset, Self::BYTES / size_of::<u64>())?;
        Ok(Self { segment: segment.clone(), offset })
    }

    #[inline]
    pub fn write(&mut self, buffer: u32, number: u32) -> Result<()> {
        let address = self.address(buffer)?.cast::<MaybeUninit<Payload<WORDS>>>();
        // SAFETY: `at` and `address` checked the bounds and alignment, and the other end does not hold this buffer.
        payload::write(unsafe { &mut *address }, number);
        Ok(())
    }

    #[inline]
    pub fn read(&self, buffer: u32) -> Result<u32> {
        let address = self.address(buffer)?;
        // SAFETY: `at` and `address` checked the bounds and alignment, the other end does not hold this buffer, and any
        // bits are a valid payload.
        payload::read(unsafe { &*address })
    }

    #[inline]
    fn address(&self, buffer: u32) -> Result<*mut Payload<WORDS>> {
        ensure!(buffer < Self::BUFFERS, "there is no buffer {buffer}");
        Ok(self.segment.as_ptr().wrapping_add(self.offset + buffer as usize * Self::STRIDE).cast())
    }
}
