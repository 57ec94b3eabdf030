//! Creating and opening a ring, and handing out its two sides.

use std::fmt;
use std::sync::atomic::Ordering;

use crate::claim::Claim;
use crate::layout::{self, Header};
use crate::os::{AtomicU64, Segment, View};
use crate::slots::Slots;
use crate::{Consumer, Error, Options, Producer, Signal};

/// A ring in shared memory, from which [`Producer`]s and [`Consumer`]s are made. They can outlive it.
///
/// The capacity and the kind of each side are read once, so a peer that changes them later changes nothing here.
#[derive(Clone)]
pub struct Ring {
    options: Options,
    producer_claim: View<AtomicU64>,
    consumer_claim: View<AtomicU64>,
    /// A position that no unfilled one precedes. It saves shared producers a search, may lag, and may even move back.
    pub(crate) tail: View<AtomicU64>,
    /// The first position that has not been popped.
    pub(crate) head: View<AtomicU64>,
    pub(crate) signal: Signal,
    pub(crate) slots: Slots,
}

impl Ring {
    /// Makes an empty ring in the [`Options::segment_len`] bytes at `offset`, whatever they held.
    ///
    /// ```
    /// use shm_ring::{Options, Ring, Segment};
    ///
    /// let options = Options::new(64);
    /// let (segment, fd) = Segment::anonymous("pair", 2 * options.segment_len())?;
    /// let requests = Ring::create_in(&segment, 0, options)?;
    /// let replies = Ring::create_in(&segment, options.segment_len(), options)?;
    /// requests.producer()?.push(1)?;
    ///
    /// // In the process that received `fd`:
    /// let requests = Ring::open_in(&Segment::from_fd(fd)?, 0)?;
    /// assert_eq!(requests.consumer()?.pop()?, Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Capacity`], [`Error::OutOfBounds`], or [`Error::Misaligned`] unless `offset` is a multiple of 128.
    pub fn create_in(segment: &Segment, offset: usize, options: Options) -> Result<Self, Error> {
        layout::check_capacity(options.capacity)?;
        let header = Header::at(segment, offset)?;
        let ring = Self::at(segment, offset, options)?;
        header.withdraw();
        let cursors_and_claims = [&*ring.tail, &*ring.head, &*ring.producer_claim, &*ring.consumer_claim];
        for word in cursors_and_claims.into_iter().chain(ring.slots.rest_of_lap(0).0) {
            word.store(0, Ordering::Relaxed);
        }
        ring.signal.reset();
        header.publish(options);
        Ok(ring)
    }

    /// Opens the ring that [`Ring::create_in`] made at `offset`.
    ///
    /// # Errors
    ///
    /// [`Error::NotReady`] until its creator has finished. [`Error::Version`], [`Error::NotARing`],
    /// [`Error::Corrupt`], [`Error::OutOfBounds`] or [`Error::Misaligned`] if no usable ring is there.
    pub fn open_in(segment: &Segment, offset: usize) -> Result<Self, Error> {
        Self::at(segment, offset, Header::at(segment, offset)?.read()?)
    }

    fn at(segment: &Segment, offset: usize, options: Options) -> Result<Self, Error> {
        segment.check_range(offset, options.segment_len())?;
        Ok(Self {
            options,
            producer_claim: segment.view(offset + layout::PRODUCER_CLAIM)?,
            consumer_claim: segment.view(offset + layout::CONSUMER_CLAIM)?,
            tail: segment.view(offset + layout::TAIL)?,
            head: segment.view(offset + layout::HEAD)?,
            signal: Signal::at(segment, offset + layout::SIGNAL)?,
            slots: Slots::new(segment.view_slice(offset + layout::SLOTS, options.capacity)?),
        })
    }

    /// How many values the ring can hold.
    pub fn capacity(&self) -> usize {
        self.options.capacity
    }

    /// The options that the ring was created with, for an opener that expects particular ones.
    pub fn options(&self) -> Options {
        self.options
    }

    /// A handle that pushes.
    ///
    /// # Errors
    ///
    /// [`Error::Taken`] if the side is exclusive and its handle has not been dropped.
    pub fn producer(&self) -> Result<Producer, Error> {
        let take = || Claim::take(&self.producer_claim).ok_or(Error::Taken { side: "producer" });
        Ok(Producer::new(self, self.options.exclusive_producer.then(take).transpose()?))
    }

    /// A handle that pops.
    ///
    /// # Errors
    ///
    /// [`Error::Taken`] if the side is exclusive and its handle has not been dropped.
    pub fn consumer(&self) -> Result<Consumer, Error> {
        let take = || Claim::take(&self.consumer_claim).ok_or(Error::Taken { side: "consumer" });
        Ok(Consumer::new(self, self.options.exclusive_consumer.then(take).transpose()?))
    }

    /// Like [`Ring::producer`], but replaces the holder of an exclusive side, and goes on after its last value.
    ///
    /// A process that is killed drops nothing, so its side stays taken. Call this once you have proof of its death, as
    /// from `waitpid` or a pidfd. Silence is no proof: if the holder was only stopped, the two producers overwrite each
    /// other's values. That cannot break memory safety.
    ///
    /// ```
    /// # use shm_ring::{Options, Ring, Segment};
    /// # let options = Options::new(8).exclusive_producer();
    /// # let ring = Ring::create_in(&Segment::anonymous("doc", options.segment_len())?.0, 0, options)?;
    /// let mut first = ring.producer()?;
    /// first.push(1)?;
    /// std::mem::forget(first); // As if killed.
    /// assert!(ring.producer().is_err());
    ///
    /// ring.take_over_producer().push(2)?;
    /// let mut consumer = ring.consumer()?;
    /// assert_eq!([consumer.pop()?, consumer.pop()?], [Some(1), Some(2)]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn take_over_producer(&self) -> Producer {
        Producer::new(self, self.options.exclusive_producer.then(|| Claim::take_over(&self.producer_claim)))
    }

    /// Like [`Ring::consumer`], but replaces the holder of an exclusive side, and goes on after its last pop.
    ///
    /// As with [`Ring::take_over_producer`], the holder must be dead. If it is not, values are delivered twice.
    pub fn take_over_consumer(&self) -> Consumer {
        Consumer::new(self, self.options.exclusive_consumer.then(|| Claim::take_over(&self.consumer_claim)))
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("options", &self.options).finish_non_exhaustive()
    }
}
