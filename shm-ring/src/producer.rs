//! The pushing side. The rules, and the reasons for the orderings, are in `slots`.

use std::fmt;
use std::sync::atomic::Ordering;

use crate::claim::Claim;
use crate::os::{AtomicU64, View};
use crate::slots::{Slots, State};
use crate::{Corrupt, PushError, RETRIES, Ring, Signal};

/// Pushes values into a [`Ring`]. No call blocks.
///
/// ```
/// # use shm_ring::{Options, PushError, Ring, Segment};
/// let options = Options::new(4);
/// # let ring = Ring::create_in(&Segment::anonymous("doc", options.segment_len())?.0, 0, options)?;
/// let mut producer = ring.producer()?;
/// producer.push(1)?;
/// assert_eq!(producer.push_batch(&[2, 3, 4, 5])?, 3);
/// assert_eq!(producer.push(5), Err(PushError::Full));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Producer {
    slots: Slots,
    /// Every earlier position is filled. For an exclusive producer, this one is not.
    tail: u64,
    /// The head when last seen. It is read again only when it seems to leave no room, so that its cache line stays
    /// with the consumers.
    head: u64,
    shared_tail: View<AtomicU64>,
    shared_head: View<AtomicU64>,
    signal: Signal,
    /// Present if the side is exclusive.
    claim: Option<Claim>,
}

impl Producer {
    pub(crate) fn new(ring: &Ring, claim: Option<Claim>) -> Self {
        let mut producer = Self {
            slots: ring.slots.clone(),
            tail: 0,
            head: 0,
            shared_tail: ring.tail.clone(),
            shared_head: ring.head.clone(),
            signal: ring.signal.clone(),
            claim,
        };
        producer.refresh_head();
        if producer.claim.is_some() {
            producer.find_tail();
        }
        producer
    }

    /// Pushes one value, and wakes the consumers that sleep.
    ///
    /// # Errors
    ///
    /// See [`PushError`]. The value was not pushed.
    #[inline]
    pub fn push(&mut self, value: u32) -> Result<(), PushError> {
        self.fill(&[value])?;
        self.signal.notify();
        Ok(())
    }

    /// Pushes the first of `values`, in order, wakes the consumers that sleep, and returns how many it pushed.
    ///
    /// It stops early if the ring is full or busy. Values from other producers may land in between.
    ///
    /// # Errors
    ///
    /// [`Corrupt`], in which case it pushed nothing.
    #[inline]
    pub fn push_batch(&mut self, values: &[u32]) -> Result<usize, Corrupt> {
        let pushed = self.push_batch_quietly(values)?;
        if pushed > 0 {
            self.signal.notify();
        }
        Ok(pushed)
    }

    /// Like [`Producer::push_batch`], but wakes nobody, which saves a memory fence.
    ///
    /// Use it when the consumers only spin, or wait on a [`Signal`] that you notify yourself.
    ///
    /// # Errors
    ///
    /// [`Corrupt`], in which case it pushed nothing.
    #[inline]
    pub fn push_batch_quietly(&mut self, values: &[u32]) -> Result<usize, Corrupt> {
        match self.fill(values) {
            Ok(pushed) => Ok(pushed),
            Err(PushError::Full | PushError::Busy) => Ok(0),
            Err(PushError::Corrupt) => Err(Corrupt),
        }
    }

    /// Pushes a prefix of `values`, or says why not even the first went in.
    #[inline]
    fn fill(&mut self, values: &[u32]) -> Result<usize, PushError> {
        if self.claim.is_some() { self.fill_exclusive(values) } else { self.fill_shared(values) }
    }

    /// Plain stores, in order, so that a producer that dies leaves no gap. It never reads a slot.
    #[inline]
    fn fill_exclusive(&mut self, values: &[u32]) -> Result<usize, PushError> {
        let room = match self.room() {
            Some(room) if room >= values.len() => room,
            _ => {
                self.refresh_head();
                self.room().ok_or(Corrupt)?
            }
        };
        if room == 0 {
            return Err(PushError::Full);
        }
        let count = room.min(values.len());
        let mut rest = &values[..count];
        while !rest.is_empty() {
            let (slots, turn) = self.slots.rest_of_lap(self.tail);
            let (run, later) = rest.split_at(rest.len().min(slots.len()));
            for (slot, &value) in slots.iter().zip(run) {
                slot.store(turn.with(value), Ordering::Release);
            }
            self.tail = self.tail.wrapping_add(run.len() as u64);
            rest = later;
        }
        Ok(count)
    }

    #[inline]
    fn fill_shared(&mut self, values: &[u32]) -> Result<usize, PushError> {
        let start = self.shared_tail.load(Ordering::Acquire);
        self.tail = start;
        let mut retries = RETRIES;
        let mut pushed = 0;
        let outcome = values.iter().try_for_each(|&value| self.fill_next(value, &mut retries).map(|()| pushed += 1));
        if self.tail != start {
            self.shared_tail.store(self.tail, Ordering::Release);
        }
        match outcome {
            Err(error) if pushed == 0 => Err(error),
            _ => Ok(pushed),
        }
    }

    /// Races the other producers for the first unfilled position.
    ///
    /// Stepping over filled positions costs no retry: there may be many, and the room bounds them.
    #[inline]
    fn fill_next(&mut self, value: u32, retries: &mut u32) -> Result<(), PushError> {
        while *retries > 0 {
            if matches!(self.room(), None | Some(0)) {
                *retries -= 1;
                self.catch_up_with_head();
                if self.room().ok_or(Corrupt)? == 0 {
                    return Err(PushError::Full);
                }
            }
            let (slot, turn) = self.slots.at(self.tail);
            let word = slot.load(Ordering::Acquire);
            match turn.state(word) {
                State::Unfilled => {
                    if slot.compare_exchange(word, turn.with(value), Ordering::Release, Ordering::Relaxed).is_ok() {
                        self.tail = self.tail.wrapping_add(1);
                        return Ok(());
                    }
                }
                State::Filled => {
                    self.tail = self.tail.wrapping_add(1);
                    continue;
                }
                State::OtherLap => {
                    if !self.catch_up_with_head() {
                        return Err(PushError::Corrupt);
                    }
                }
            }
            *retries = retries.saturating_sub(1);
        }
        Err(PushError::Busy)
    }

    /// The free positions from the tail on, or `None` if the tail is not within a lap after the head.
    #[inline]
    fn room(&self) -> Option<usize> {
        (self.slots.capacity() as u64).checked_sub(self.tail.wrapping_sub(self.head)).map(|room| room as usize)
    }

    #[inline]
    fn refresh_head(&mut self) {
        self.head = self.shared_head.load(Ordering::Acquire);
    }

    /// Moves the tail up to the head if the consumers have passed it, and says whether they had.
    #[inline]
    fn catch_up_with_head(&mut self) -> bool {
        self.refresh_head();
        let passed = self.head.wrapping_sub(self.tail).cast_signed() > 0;
        if passed {
            self.tail = self.head;
        }
        passed
    }

    /// Finds where the previous exclusive producer stopped. The slots are the one record that its death cannot spoil.
    fn find_tail(&mut self) {
        self.tail = self.head;
        for _ in 0..self.slots.capacity() {
            let (slot, turn) = self.slots.at(self.tail);
            if turn.state(slot.load(Ordering::Relaxed)) != State::Filled {
                break;
            }
            self.tail = self.tail.wrapping_add(1);
        }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("capacity", &self.slots.capacity())
            .field("exclusive", &self.claim.is_some())
            .finish_non_exhaustive()
    }
}
