//! The popping side. The rules, and the reasons for the orderings, are in `slots`.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::claim::Claim;
use crate::os::{AtomicU64, View};
use crate::slots::{Slots, State};
use crate::{Corrupt, RETRIES, Ring, Signal, WaitStrategy, Waiter};

/// The cap on time-outs. A longer one, such as `Duration::MAX`, would overflow an `Instant`.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// A consumer that has lost a race pauses for some 15 µs, in which the winner has the ring's cache lines to itself.
/// If it tried again at once, the two would keep taking those from each other.
const PAUSES_AFTER_LOST_RACE: u32 = 768;

/// Pops values from a [`Ring`], oldest first. Each value goes to one consumer.
///
/// ```
/// # use shm_ring::{Options, Ring, Segment};
/// # let options = Options::new(4);
/// # let ring = Ring::create_in(&Segment::anonymous("doc", options.segment_len())?.0, 0, options)?;
/// ring.producer()?.push_batch(&[1, 2, 3])?;
///
/// let mut consumer = ring.consumer()?;
/// assert_eq!(consumer.pop()?, Some(1));
/// let mut values = [0; 8];
/// let count = consumer.pop_batch(&mut values)?;
/// assert_eq!(values[..count], [2, 3]);
/// assert!(consumer.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Consumer {
    reader: Reader,
    signal: Signal,
    waiter: Waiter,
}

impl Consumer {
    pub(crate) fn new(ring: &Ring, claim: Option<Claim>) -> Self {
        let exclusive = claim.map(|claim| Exclusive { head: ring.head.load(Ordering::Relaxed), _claim: claim });
        Self {
            reader: Reader { slots: ring.slots.clone(), shared_head: ring.head.clone(), exclusive },
            signal: ring.signal.clone(),
            waiter: Waiter::new(WaitStrategy::default()),
        }
    }

    /// Pops one value without waiting.
    ///
    /// `None` means that the ring is empty or, on a shared side, that other consumers won every race.
    ///
    /// # Errors
    ///
    /// [`Corrupt`].
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<u32>, Corrupt> {
        let mut value = [0];
        Ok((self.pop_batch(&mut value)? > 0).then_some(value[0]))
    }

    /// Pops consecutive values into the start of `values` without waiting, and returns how many. The rest of `values`
    /// may be overwritten too.
    ///
    /// Zero means that the ring is empty or, on a shared side, that other consumers won every race.
    ///
    /// # Errors
    ///
    /// [`Corrupt`], once the intact values before the damage have been popped.
    #[inline(always)]
    pub fn pop_batch(&mut self, values: &mut [u32]) -> Result<usize, Corrupt> {
        self.reader.take(values)?.map_or_else(|| self.reader.take_again(values), Ok)
    }

    /// Like [`Consumer::pop_batch`], but returns zero as soon as another consumer wins a race.
    ///
    /// The other calls pause for some 15 µs before they try again, and this one lets you use that time. Zero does not
    /// show that the ring is empty, so ask [`Consumer::is_empty`] before you sleep.
    ///
    /// ```
    /// # use shm_ring::{Options, Ring, Segment};
    /// # let options = Options::new(4);
    /// # let ring = Ring::create_in(&Segment::anonymous("doc", options.segment_len())?.0, 0, options)?;
    /// ring.producer()?.push_batch(&[1, 2, 3])?;
    /// assert_eq!(ring.consumer()?.pop_batch_once(&mut [0; 8])?, 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Corrupt`], once the intact values before the damage have been popped.
    #[inline(always)]
    pub fn pop_batch_once(&mut self, values: &mut [u32]) -> Result<usize, Corrupt> {
        Ok(self.reader.take(values)?.unwrap_or(0))
    }

    /// Whether there is nothing to pop. It writes nothing, so it suits a spinning loop.
    ///
    /// A corrupt ring is not empty, so that the caller goes on to pop and learns of the damage.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.reader.is_empty()
    }

    /// How many values are waiting. The count is for reports: while others push or pop, it is only approximate.
    pub fn len(&self) -> usize {
        // Values lie in a run from the head, so a binary search finds its end in a few loads, and no producer has to count.
        let head = self.reader.head();
        let mut filled = 0;
        let mut limit = self.reader.slots.capacity();
        while filled < limit {
            let middle = filled.midpoint(limit);
            if self.reader.is_unfilled(head.wrapping_add(middle as u64)) {
                limit = middle;
            } else {
                filled = middle + 1;
            }
        }
        filled
    }

    /// Chooses how this handle's blocking pops wait. The default is [`WaitStrategy::Adaptive`].
    pub fn set_wait_strategy(&mut self, strategy: WaitStrategy) {
        self.waiter = Waiter::new(strategy);
    }

    /// Pops one value, waiting up to `timeout` for it.
    ///
    /// ```
    /// # use shm_ring::{Options, Ring, Segment};
    /// # use std::time::Duration;
    /// # let options = Options::new(4);
    /// # let ring = Ring::create_in(&Segment::anonymous("doc", options.segment_len())?.0, 0, options)?;
    /// let mut producer = ring.producer()?;
    /// let mut consumer = ring.consumer()?;
    /// assert_eq!(consumer.pop_timeout(Duration::from_millis(1))?, None);
    ///
    /// std::thread::spawn(move || producer.push(7));
    /// assert_eq!(consumer.pop_timeout(Duration::MAX)?, Some(7));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Corrupt`].
    pub fn pop_timeout(&mut self, timeout: Duration) -> Result<Option<u32>, Corrupt> {
        let mut value = [0];
        Ok((self.pop_batch_timeout(&mut value, timeout)? > 0).then_some(value[0]))
    }

    /// Like [`Consumer::pop_batch`], but waits up to `timeout` for the first value.
    ///
    /// # Errors
    ///
    /// [`Corrupt`].
    pub fn pop_batch_timeout(&mut self, values: &mut [u32], timeout: Duration) -> Result<usize, Corrupt> {
        let count = self.pop_batch(values)?;
        if count > 0 || values.is_empty() {
            return Ok(count);
        }
        let deadline = Instant::now() + timeout.min(CENTURY);
        loop {
            self.waiter.wait(&self.signal, deadline, || !self.reader.is_empty());
            let count = self.pop_batch(values)?;
            if count > 0 || Instant::now() >= deadline {
                return Ok(count);
            }
        }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("capacity", &self.reader.slots.capacity())
            .field("exclusive", &self.reader.exclusive.is_some())
            .finish_non_exhaustive()
    }
}

/// The part of a consumer that never waits.
struct Reader {
    slots: Slots,
    shared_head: View<AtomicU64>,
    exclusive: Option<Exclusive>,
}

/// The state that only an exclusive consumer has.
struct Exclusive {
    /// The true head. The shared one is a copy for the producers, and is never read back.
    head: u64,
    _claim: Claim,
}

impl Reader {
    #[inline]
    fn is_empty(&self) -> bool {
        self.is_unfilled(self.head())
    }

    #[inline]
    fn head(&self) -> u64 {
        self.exclusive.as_ref().map_or_else(|| self.shared_head.load(Ordering::Relaxed), |side| side.head)
    }

    #[inline]
    fn is_unfilled(&self, position: u64) -> bool {
        let (slot, turn) = self.slots.at(position);
        turn.state(slot.load(Ordering::Relaxed)) == State::Unfilled
    }

    /// Makes one attempt to pop into `values`. Returns `None` if another consumer won the race for them.
    ///
    /// This and its callers are always inlined, so that a user who pops one value gets none of the code for batches.
    #[inline(always)]
    fn take(&mut self, values: &mut [u32]) -> Result<Option<usize>, Corrupt> {
        let Some(side) = &mut self.exclusive else { return self.take_shared(values) };
        let count = copy_filled(&self.slots, side.head, values).ok_or(Corrupt)?;
        if count > 0 {
            side.head = side.head.wrapping_add(count as u64);
            self.shared_head.store(side.head, Ordering::Release);
        }
        Ok(Some(count))
    }

    /// Copies first and races for the head afterwards. The loser's copy is void, and the winner has nothing left to do.
    #[inline(always)]
    fn take_shared(&self, values: &mut [u32]) -> Result<Option<usize>, Corrupt> {
        let shared_head = &*self.shared_head;
        let head = shared_head.load(Ordering::Acquire);
        match copy_filled(&self.slots, head, values) {
            Some(0) => Ok(Some(0)),
            Some(count) => {
                let next = head.wrapping_add(count as u64);
                Ok(shared_head.compare_exchange(head, next, Ordering::Release, Ordering::Relaxed).ok().map(|_| count))
            }
            None if shared_head.load(Ordering::Relaxed) == head => Err(Corrupt),
            None => Ok(None),
        }
    }

    /// Retries a shared pop that has lost a race. Returns zero if every retry loses too.
    #[cold]
    fn take_again(&self, values: &mut [u32]) -> Result<usize, Corrupt> {
        let retry = |_| {
            (0..PAUSES_AFTER_LOST_RACE).for_each(|_| std::hint::spin_loop());
            self.take_shared(values).transpose()
        };
        (0..RETRIES).find_map(retry).unwrap_or(Ok(0))
    }
}

/// Copies the values of the filled positions from `head` on, and counts them. `None` if the very first slot belongs to
/// another lap.
#[inline(always)]
fn copy_filled(slots: &Slots, head: u64, values: &mut [u32]) -> Option<usize> {
    let [value] = values else { return copy_many(slots, head, values) };
    let (slot, turn) = slots.at(head);
    let word = slot.load(Ordering::Acquire);
    let Some(filled) = turn.value(word) else { return (turn.state(word) == State::Unfilled).then_some(0) };
    *value = filled;
    Some(1)
}

/// Does the work of [`copy_filled`] for a batch of any size.
#[inline]
fn copy_many(slots: &Slots, head: u64, values: &mut [u32]) -> Option<usize> {
    // More than a lap cannot be filled, so a peer that forges turns cannot enlarge a batch beyond that.
    let wanted = values.len().min(slots.capacity());
    let mut count = 0;
    while count < wanted {
        let (run, turn) = slots.rest_of_lap(head.wrapping_add(count as u64));
        for (slot, value) in run.iter().zip(&mut values[count..wanted]) {
            let word = slot.load(Ordering::Acquire);
            let Some(filled) = turn.value(word) else {
                return (count > 0 || turn.state(word) == State::Unfilled).then_some(count);
            };
            *value = filled;
            count += 1;
        }
    }
    Some(count)
}
