//! Each queue behind one interface, by the fastest calls that it has for a value and for a batch.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_queue::ArrayQueue;
use shm_ring::{Options, Ring, Segment};

/// The capacity of every queue.
pub const CAPACITY: usize = 4096;

/// A kind of queue.
pub trait Queue {
    type Producer: Push + Send;
    type Consumer: Pop + Send;

    /// Makes a queue, and returns both of its sides.
    fn create() -> Result<(Self::Producer, Self::Consumer)>;
}

/// A queue that allows several handles on each side.
pub trait SharedQueue: Queue {
    /// Makes a queue, and returns two handles to each of its sides.
    fn create_twice() -> Result<[(Self::Producer, Self::Consumer); 2]>;
}

/// The side that values go into.
pub trait Push {
    /// Pushes the first of `values` without waiting, and returns how many.
    fn push(&mut self, values: &[u32]) -> Result<usize>;
}

/// The side that values come out of.
pub trait Pop {
    /// Pops into the start of `values` without waiting, and returns how many.
    fn pop<const BATCH: usize>(&mut self, values: &mut [u32; BATCH]) -> Result<usize>;
}

/// The ring. If `WAKES`, each push also looks for sleepers, which of the rivals only shaq does.
pub struct ShmRing<const IS_EXCLUSIVE: bool, const WAKES: bool>;

/// The producer of a [`ShmRing`].
pub struct RingProducer<const WAKES: bool>(shm_ring::Producer);

fn ring(is_exclusive: bool) -> Result<Ring> {
    let shared = Options::new(CAPACITY);
    let options = if is_exclusive { shared.exclusive_producer().exclusive_consumer() } else { shared };
    Ok(Ring::create_in(&Segment::anonymous("ring", options.segment_len())?.0, 0, options)?)
}

fn sides<const WAKES: bool>(ring: &Ring) -> Result<(RingProducer<WAKES>, shm_ring::Consumer)> {
    Ok((RingProducer(ring.producer()?), ring.consumer()?))
}

impl<const IS_EXCLUSIVE: bool, const WAKES: bool> Queue for ShmRing<IS_EXCLUSIVE, WAKES> {
    type Producer = RingProducer<WAKES>;
    type Consumer = shm_ring::Consumer;

    fn create() -> Result<(Self::Producer, Self::Consumer)> {
        sides(&ring(IS_EXCLUSIVE)?)
    }
}

impl<const WAKES: bool> SharedQueue for ShmRing<false, WAKES> {
    fn create_twice() -> Result<[(Self::Producer, Self::Consumer); 2]> {
        let ring = ring(false)?;
        Ok([sides(&ring)?, sides(&ring)?])
    }
}

impl<const WAKES: bool> Push for RingProducer<WAKES> {
    #[inline(always)]
    fn push(&mut self, values: &[u32]) -> Result<usize> {
        Ok(if WAKES { self.0.push_batch(values) } else { self.0.push_batch_quietly(values) }?)
    }
}

impl Pop for shm_ring::Consumer {
    #[inline(always)]
    fn pop<const BATCH: usize>(&mut self, values: &mut [u32; BATCH]) -> Result<usize> {
        Ok(self.pop_batch(values)?)
    }
}

/// crossbeam's `ArrayQueue`. It has no call for a batch, so its users loop.
pub type Crossbeam = Arc<ArrayQueue<u32>>;

impl Queue for Crossbeam {
    type Producer = Self;
    type Consumer = Self;

    fn create() -> Result<(Self, Self)> {
        let queue = Arc::new(ArrayQueue::new(CAPACITY));
        Ok((queue.clone(), queue))
    }
}

impl SharedQueue for Crossbeam {
    fn create_twice() -> Result<[(Self, Self); 2]> {
        let sides = Self::create()?;
        Ok([sides.clone(), sides])
    }
}

impl Push for Crossbeam {
    #[inline(always)]
    fn push(&mut self, values: &[u32]) -> Result<usize> {
        let queue: &ArrayQueue<u32> = self;
        for (pushed, &value) in values.iter().enumerate() {
            if queue.push(value).is_err() {
                return Ok(pushed);
            }
        }
        Ok(values.len())
    }
}

impl Pop for Crossbeam {
    #[inline(always)]
    fn pop<const BATCH: usize>(&mut self, values: &mut [u32; BATCH]) -> Result<usize> {
        let queue: &ArrayQueue<u32> = self;
        for (popped, slot) in values.iter_mut().enumerate() {
            let Some(value) = queue.pop() else { return Ok(popped) };
            *slot = value;
        }
        Ok(BATCH)
    }
}

/// shaq's MPMC queue.
pub struct Shaq;

impl Queue for Shaq {
    type Producer = shaq::mpmc::Producer<u32>;
    type Consumer = shaq::mpmc::Consumer<u32>;

    fn create() -> Result<(Self::Producer, Self::Consumer)> {
        Ok(shaq::mpmc::pair(CAPACITY)?)
    }
}

impl SharedQueue for Shaq {
    fn create_twice() -> Result<[(Self::Producer, Self::Consumer); 2]> {
        let sides = Self::create()?;
        Ok([sides.clone(), sides])
    }
}

impl Push for shaq::mpmc::Producer<u32> {
    #[inline(always)]
    fn push(&mut self, values: &[u32]) -> Result<usize> {
        let pushed = if let [value] = *values { self.try_write(value).is_ok() } else { self.try_write_slice(values) };
        Ok(if pushed { values.len() } else { 0 })
    }
}

impl Pop for shaq::mpmc::Consumer<u32> {
    #[inline(always)]
    fn pop<const BATCH: usize>(&mut self, values: &mut [u32; BATCH]) -> Result<usize> {
        if BATCH == 1 {
            let Some(value) = self.try_read() else { return Ok(0) };
            values[0] = value;
            return Ok(1);
        }

        let Some(batch) = NonZeroUsize::new(BATCH).and_then(|most| self.try_reserve_read_batch(most)) else {
            return Ok(0);
        };
        let (first, second) = batch.as_slices();
        values[..first.len()].copy_from_slice(first);
        values[first.len()..batch.len()].copy_from_slice(second);
        Ok(batch.len())
    }
}

/// rtrb, which has one producer and one consumer.
pub struct Rtrb;

impl Queue for Rtrb {
    type Producer = rtrb::Producer<u32>;
    type Consumer = rtrb::Consumer<u32>;

    fn create() -> Result<(Self::Producer, Self::Consumer)> {
        Ok(rtrb::RingBuffer::new(CAPACITY))
    }
}

impl Push for rtrb::Producer<u32> {
    #[inline(always)]
    fn push(&mut self, values: &[u32]) -> Result<usize> {
        Ok(self.push_entire_slice(values).map_or(0, |()| values.len()))
    }
}

impl Pop for rtrb::Consumer<u32> {
    #[inline(always)]
    fn pop<const BATCH: usize>(&mut self, values: &mut [u32; BATCH]) -> Result<usize> {
        // A pop of nothing would still write the head, and take its cache line from the producer.
        Ok(if self.is_empty() { 0 } else { self.pop_partial_slice(values).0.len() })
    }
}
