//! The ring, carrying values or the indices of buffers.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use shm_ring::{Consumer, Options, Producer, Ring, Segment};

use super::channel::{Channel, End};
use super::pool::Pool;

const SHARED: Options = Options::new(1024);
const EXCLUSIVE: Options = SHARED.exclusive_producer().exclusive_consumer();
const RING_BYTES: usize = SHARED.segment_len().next_multiple_of(4096);

/// Makes a segment that starts with `rings` rings, and has `spare` bytes after them.
fn lay_out(options: Options, rings: usize, spare: usize) -> Result<(Segment, OwnedFd)> {
    let (segment, fd) = Segment::anonymous("rings", rings * RING_BYTES + spare)?;
    for index in 0..rings {
        Ring::create_in(&segment, index * RING_BYTES, options)?;
    }
    Ok((segment, fd))
}

/// A channel of one ring for each direction.
pub struct Rings<const IS_EXCLUSIVE: bool> {
    outgoing: Producer,
    incoming: Consumer,
}

impl<const IS_EXCLUSIVE: bool> Rings<IS_EXCLUSIVE> {
    /// Takes this end's sides of two rings: number `first` in the segment, and the next.
    fn new(segment: &Segment, first: usize, end: End) -> Result<Self> {
        let ring = |direction| Ring::open_in(segment, (first + direction) * RING_BYTES);
        Ok(Self { outgoing: ring(end.outgoing())?.producer()?, incoming: ring(end.incoming())?.consumer()? })
    }
}

impl<const IS_EXCLUSIVE: bool> Channel for Rings<IS_EXCLUSIVE> {
    fn create() -> Result<(Self, OwnedFd)> {
        let (segment, fd) = lay_out(if IS_EXCLUSIVE { EXCLUSIVE } else { SHARED }, 2, 0)?;
        Ok((Self::new(&segment, 0, End::Harness)?, fd))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Self::new(&Segment::from_fd(fd)?, 0, End::Partner)
    }

    /// Pushes without a wake-up, as for any consumer that only spins. Neither iceoryx2 nor a bare store wakes anybody.
    #[inline]
    fn send(&mut self, number: u32) -> Result<()> {
        ensure!(self.outgoing.push_batch_quietly(&[number])? == 1, "the ring is full");
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<u32>> {
        Ok(self.incoming.pop()?)
    }
}

/// A channel that has for each direction a pool, a ring that lends its buffers, and a ring that brings them back.
pub struct RingBuffers<const WORDS: usize> {
    filled: Rings<true>,
    freed: Rings<true>,
    outgoing: Pool<WORDS>,
    incoming: Pool<WORDS>,
    /// The buffer for the next send.
    next: u32,
    /// The buffer of the last message received.
    borrowed: Option<u32>,
}

impl<const WORDS: usize> RingBuffers<WORDS> {
    fn new(segment: &Segment, end: End) -> Result<Self> {
        let pool = |direction| Pool::at(segment, 4 * RING_BYTES + direction * Pool::<WORDS>::BYTES);
        let filled = Rings::new(segment, 0, end)?;
        let mut freed = Rings::new(segment, 2, end)?;
        // The other end starts with buffer 0 in hand.
        for buffer in 1..Pool::<WORDS>::BUFFERS {
            freed.send(buffer)?;
        }
        Ok(Self {
            filled,
            freed,
            outgoing: pool(end.outgoing())?,
            incoming: pool(end.incoming())?,
            next: 0,
            borrowed: None,
        })
    }
}

impl<const WORDS: usize> Channel for RingBuffers<WORDS> {
    fn create() -> Result<(Self, OwnedFd)> {
        let (segment, fd) = lay_out(EXCLUSIVE, 4, 2 * Pool::<WORDS>::BYTES)?;
        Ok((Self::new(&segment, End::Harness)?, fd))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        Self::new(&Segment::from_fd(fd)?, End::Partner)
    }

    #[inline]
    fn send(&mut self, number: u32) -> Result<()> {
        self.outgoing.write(self.next, number)?;
        self.filled.send(self.next)?;
        if let Some(buffer) = self.borrowed.take() {
            self.freed.send(buffer)?;
        }
        self.next = self.freed.poll()?.context("no buffer came back")?;
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<u32>> {
        let Some(buffer) = self.filled.poll()? else { return Ok(None) };
        self.borrowed = Some(buffer);
        self.incoming.read(buffer).map(Some)
    }
}
