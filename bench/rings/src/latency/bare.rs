//! The least that the hardware allows: a store that the other process is polling for, with no queue around it.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;
use shm_ring::Segment;

use super::channel::{Channel, End};
use super::pool::Pool;

const PAGE: usize = 4096;

/// A channel of one word for each direction, `GAP` bytes apart.
///
/// Two words in one line let the answer ride in the line that brought the question. No one-way channel can do that.
pub struct BareLines<const GAP: usize> {
    segment: Segment,
    end: End,
    seen: u64,
}

impl<const GAP: usize> Channel for BareLines<GAP> {
    fn create() -> Result<(Self, OwnedFd)> {
        let (segment, fd) = Segment::anonymous("bare", PAGE)?;
        Ok((Self { segment, end: End::Harness, seen: 0 }, fd))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Ok(Self { segment: Segment::from_fd(fd)?, end: End::Partner, seen: 0 })
    }

    #[inline]
    fn send(&mut self, number: u32) -> Result<()> {
        self.segment.atomic_u64(self.end.outgoing() * GAP)?.store(number.into(), Release);
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<u32>> {
        let word = self.segment.atomic_u64(self.end.incoming() * GAP)?.load(Acquire);
        if word == self.seen {
            return Ok(None);
        }
        self.seen = word;
        Ok(Some(word as u32))
    }
}

/// A channel of one fixed buffer for each direction, and a word that says when it is full.
pub struct BareBuffers<const WORDS: usize> {
    flags: BareLines<128>,
    outgoing: Pool<WORDS>,
    incoming: Pool<WORDS>,
}

impl<const WORDS: usize> BareBuffers<WORDS> {
    fn new(segment: Segment, end: End) -> Result<Self> {
        let pool = |direction| Pool::at(&segment, PAGE + direction * Pool::<WORDS>::BYTES);
        Ok(Self {
            outgoing: pool(end.outgoing())?,
            incoming: pool(end.incoming())?,
            flags: BareLines { segment, end, seen: 0 },
        })
    }
}

impl<const WORDS: usize> Channel for BareBuffers<WORDS> {
    fn create() -> Result<(Self, OwnedFd)> {
        let (segment, fd) = Segment::anonymous("bare", PAGE + 2 * Pool::<WORDS>::BYTES)?;
        Ok((Self::new(segment, End::Harness)?, fd))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Self::new(Segment::from_fd(fd)?, End::Partner)
    }

    #[inline]
    fn send(&mut self, number: u32) -> Result<()> {
        self.outgoing.write(0, number)?;
        self.flags.send(number)
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<u32>> {
        match self.flags.poll()? {
            Some(_) => self.incoming.read(0).map(Some),
            None => Ok(None),
        }
    }
}
