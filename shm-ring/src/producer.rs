//! The pushing side. The rules, and the reasons for the orderings, are in `slots`.

use std::fmt;
use std::sync::atomic::Ordering;

use crate::claim::Claim;
use crate::os::{AtomicU64, View, WORDS_PER_LINE, cpu};
use crate::slots::{Slots, State};
use crate::{Corrupt, PushError, RETRIES, Ring, Signal};

/// How many slots ahead of its writes a shared producer asks for cache lines. With fewer, a line from a distant core
/// comes too late. With more, less of a small ring is covered.
const LOOKAHEAD: usize = 64;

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
    /// What a shared producer last saw in the slot at its tail. A look at the time of the push would fetch the line for
    /// reading, and the exchange would have to fetch it again. If it is out of date, that exchange fails.
    foreseen: u64,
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
            foreseen: 0,
            shared_tail: ring.tail.clone(),
            shared_head: ring.head.clone(),
            signal: ring.signal.clone(),
            claim,
        };
        producer.refresh_head();
        producer.tail = producer.head;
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
    #[inline(always)]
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
    #[inline(always)]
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
    #[inline(always)]
    pub fn push_batch_quietly(&mut self, values: &[u32]) -> Result<usize, Corrupt> {
        match self.fill(values) {
            Ok(pushed) => Ok(pushed),
            Err(PushError::Full | PushError::Busy) => Ok(0),
            Err(PushError::Corrupt) => Err(Corrupt),
        }
    }

    /// Pushes a prefix of `values`, or says why not even the first went in.
    ///
    /// This and its callers are always inlined, so that a user who pushes one value gets none of the code for batches.
    #[inline(always)]
    fn fill(&mut self, values: &[u32]) -> Result<usize, PushError> {
        if self.claim.is_some() { self.fill_exclusive(values) } else { self.fill_shared(values) }
    }

    /// Pushes for an exclusive producer, which never reads a slot. The stores are plain and in order, so that a producer
    /// that dies leaves no gap.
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

    /// Pushes for a shared producer, which starts at its own tail or at the shared hint, whichever is further on.
    #[inline(always)]
    fn fill_shared(&mut self, values: &[u32]) -> Result<usize, PushError> {
        let hint = self.shared_tail.load(Ordering::Acquire);
        if hint.wrapping_sub(self.tail).cast_signed() > 0 {
            self.tail = hint;
        }
        match *values {
            [value] if self.fill_unopposed(value) => Ok(1),
            // A copy, so that the caller's value can stay in a register.
            [value] => self.fill_and_hint(&[value]),
            _ => self.fill_and_hint(values),
        }
    }

    /// Fills the position at the tail if nothing is in the way, and says whether it did.
    #[inline(always)]
    fn fill_unopposed(&mut self, value: u32) -> bool {
        if matches!(self.room(), None | Some(0)) {
            return false;
        }
        let (slot, turn) = self.slots.at(self.tail);
        let next = self.tail.wrapping_add(1);
        let unfilled = turn.unfilled_like(self.foreseen);
        if slot.compare_exchange(unfilled, turn.with(value), Ordering::Release, Ordering::Relaxed).is_err() {
            return false;
        }
        self.tail = next;
        self.foresee();
        if next.is_multiple_of(WORDS_PER_LINE as u64) {
            self.publish_hint();
            self.prefetch(1);
        }
        true
    }

    /// Pushes on a shared side whatever is in the way, and updates the hint if the tail has reached another cache line.
    #[inline(never)]
    fn fill_and_hint(&mut self, values: &[u32]) -> Result<usize, PushError> {
        let line = |position| position / WORDS_PER_LINE as u64;
        let start = self.tail;
        self.prefetch(values.len());
        let outcome = self.fill_each(values);
        self.foresee();
        if line(self.tail) != line(start) {
            self.publish_hint();
        }
        outcome
    }

    /// Fills positions two at a time where it can, and one at a time wherever [`Self::fill_pairs`] stops.
    #[inline]
    fn fill_each(&mut self, values: &[u32]) -> Result<usize, PushError> {
        let mut retries = RETRIES;
        let mut pushed = self.fill_pairs(values);
        while let Some(&value) = values.get(pushed) {
            match self.fill_next(value, &mut retries) {
                Ok(()) => pushed += 1 + self.fill_pairs(&values[pushed + 1..]),
                Err(error) if pushed == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(pushed)
    }

    /// Fills two positions at a time until something is in the way: an odd slot or value, the end of the lap or of the
    /// known room, or another producer's value. Returns how many it filled.
    #[inline(always)]
    fn fill_pairs(&mut self, values: &[u32]) -> usize {
        let (slots, turn) = self.slots.rest_of_lap(self.tail);
        let fitting = &values[..values.len().min(self.room().unwrap_or(0))];
        let mut filled = 0;
        for (pair, two) in cpu::pairs(slots).iter().zip(fitting.as_chunks().0) {
            let unfilled = pair.load().map(|word| turn.unfilled_like(word));
            if !pair.exchange(unfilled, two.map(|value| turn.with(value))) {
                break;
            }
            filled += 2;
        }
        self.tail = self.tail.wrapping_add(filled as u64);
        filled
    }

    /// Reads the slot at the tail ahead of the next push, into `foreseen`.
    #[inline]
    fn foresee(&mut self) {
        self.foreseen = self.slots.at(self.tail).0.load(Ordering::Relaxed);
    }

    /// Asks for the lines of `count` free slots that lie well ahead. An exchange holds up all that follows it, so
    /// without this the cache misses would come one after another.
    #[inline]
    fn prefetch(&self, count: usize) {
        let horizon = self.room().unwrap_or(0).min(LOOKAHEAD + count);
        for ahead in (LOOKAHEAD..horizon).step_by(WORDS_PER_LINE) {
            cpu::prefetch_for_write(self.slots.at(self.tail.wrapping_add(ahead as u64)).0);
        }
    }

    /// Tells the other producers where to start looking. Once for each cache line of slots is enough: a search within a
    /// line is cheaper than contention for the hint's own line.
    #[inline]
    fn publish_hint(&self) {
        self.shared_tail.store(self.tail, Ordering::Release);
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
