//! The wake word: how a sleeper asks to be woken, and how a notifier learns that it need not bother.
//!
//! The word holds an epoch and a state. A sleeper makes it `ARMED` in a new epoch, fences, looks for work, and sleeps
//! for as long as the word is unchanged. A notifier publishes work, fences, and reads the word. Unless that is `IDLE`,
//! it makes it `WAKING`, wakes everybody, and makes it `IDLE`, all within the epoch that it read.
//!
//! # Why no wake-up is lost
//!
//! One of the two fences comes first. If it is the notifier's, the sleeper sees the work and stays awake. If it is the
//! sleeper's, the notifier reads the word that the sleeper armed, or a later one:
//!
//! - If that is not `IDLE`, the notifier wakes everybody after the word has changed from what the sleeper armed. So the
//!   sleeper is either woken, or refused by the kernel when it tries to sleep. The epoch keeps a second sleeper from
//!   changing the word back in between.
//! - If it is `IDLE`, another notifier has already done just that. The epoch makes sure of it: a slow notifier, whose
//!   wake-up came before the sleeper armed, cannot mark the new epoch `IDLE`.
//!
//! `WAKING` is there for notifiers that die: it tells the next one that the wake-up may still be owed. Sleepers never
//! disarm, because they cannot know whether another sleeper relies on the word.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::os::{AtomicU32, Segment, View, fence, futex};
use crate::{Error, Interruption, RETRIES};

const IDLE: u32 = 0;
const ARMED: u32 = 1;
/// The fourth state is never written, and behaves like this one.
const WAKING: u32 = 2;
const STATE_MASK: u32 = 0b11;
const EPOCH_STEP: u32 = STATE_MASK + 1;

const fn state(word: u32) -> u32 {
    word & STATE_MASK
}

const fn with_state(word: u32, state: u32) -> u32 {
    word & !STATE_MASK | state
}

/// A 32-bit word in shared memory through which processes wake each other, at no cost in system calls while nobody
/// sleeps.
///
/// Each ring has one for its blocking pops. Place your own to wait for several rings at once, or for anything else in
/// shared memory. Zeroed memory is an idle signal. Garbage can cause a needless wake-up or lose one, and nothing worse.
///
/// ```
/// use shm_ring::{Options, Ring, Segment, Signal, WaitStrategy, Waiter};
/// use std::time::{Duration, Instant};
///
/// let options = Options::new(64);
/// let (segment, _fd) = Segment::anonymous("two-rings", 128 + 2 * options.segment_len())?;
/// let signal = Signal::at(&segment, 0)?;
/// let urgent = Ring::create_in(&segment, 128, options)?;
/// let bulk = Ring::create_in(&segment, 128 + options.segment_len(), options)?;
///
/// let mut producer = bulk.producer()?;
/// let notifier = signal.clone();
/// std::thread::spawn(move || {
///     producer.push_batch_quietly(&[1, 2, 3]).unwrap();
///     notifier.notify();
/// });
///
/// let urgent = urgent.consumer()?;
/// let bulk = bulk.consumer()?;
/// let deadline = Instant::now() + Duration::from_secs(60);
/// assert!(Waiter::new(WaitStrategy::Sleep).wait(&signal, deadline, || !urgent.is_empty() || !bulk.is_empty()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Signal {
    word: View<AtomicU32>,
}

impl Signal {
    /// The signal in the four bytes at `offset`. Use them for nothing else, and keep busy words off their cache line.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::Misaligned`] unless `offset` is a multiple of 4.
    pub fn at(segment: &Segment, offset: usize) -> Result<Self, Error> {
        Ok(Self { word: segment.view(offset)? })
    }

    /// Wakes every [`Waiter`](crate::Waiter) that sleeps on this signal. Call it after publishing work.
    ///
    /// It costs a memory fence, and a system call only if the signal has been armed since the last one.
    #[inline]
    pub fn notify(&self) {
        self.notify_with(|| futex::wake_all(&self.word));
    }

    /// Like [`Signal::notify`], but calls `wake` in place of the futex. All of a signal's notifiers must wake in the
    /// same way.
    ///
    /// ```
    /// # use shm_ring::{Segment, Signal};
    /// # let signal = Signal::at(&Segment::anonymous("doc", 4)?.0, 0)?;
    /// let mut wake_ups = 0;
    /// signal.notify_with(|| wake_ups += 1);
    /// assert_eq!(wake_ups, 0);
    ///
    /// signal.arm();
    /// signal.notify_with(|| wake_ups += 1);
    /// signal.notify_with(|| wake_ups += 1);
    /// assert_eq!(wake_ups, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn notify_with(&self, wake: impl FnOnce()) {
        // The notifier's fence of "Why no wake-up is lost".
        fence(Ordering::SeqCst);
        let seen = self.word.load(Ordering::Relaxed);
        if state(seen) != IDLE {
            self.wake(seen, wake);
        }
    }

    /// Marks the word `WAKING`, wakes the sleepers, and marks it `IDLE`. If either exchange fails, another notifier has
    /// made it already, or a sleeper has begun a new epoch.
    #[cold]
    fn wake(&self, seen: u32, wake: impl FnOnce()) {
        let mut waking = seen;
        if state(seen) == ARMED {
            waking = with_state(seen, WAKING);
            let _ = self.word.compare_exchange(seen, waking, Ordering::Relaxed, Ordering::Relaxed);
        }
        wake();
        let _ = self.word.compare_exchange(waking, with_state(seen, IDLE), Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Asks for a wake-up, for a caller that sleeps by itself: say in `epoll`, on an eventfd that the notifiers write
    /// through [`Signal::notify_with`].
    ///
    /// Keep this order: drain the eventfd, arm, look for work, and sleep if there is none. An eventfd serves one
    /// sleeper. Give the sleep a time-out or watch the peer, which can die between its push and its wake-up.
    ///
    /// Returns `false` if the word kept changing and could not be armed. A signal's only sleeper can ignore that: it
    /// then means that a peer is overwriting the word.
    pub fn arm(&self) -> bool {
        self.arm_for_sleep().is_some()
    }

    pub(crate) fn arm_for_sleep(&self) -> Option<Armed<'_>> {
        let mut seen = self.word.load(Ordering::Relaxed);
        for _ in 0..RETRIES {
            if state(seen) == ARMED {
                break;
            }
            let armed = with_state(seen.wrapping_add(EPOCH_STEP), ARMED);
            let exchange = self.word.compare_exchange(seen, armed, Ordering::Relaxed, Ordering::Relaxed);
            seen = exchange.map_or_else(|actual| actual, |_| armed);
        }
        // The sleeper's fence of "Why no wake-up is lost".
        fence(Ordering::SeqCst);
        (state(seen) == ARMED).then_some(Armed { word: &self.word, expected: seen })
    }

    pub(crate) fn reset(&self) {
        self.word.store(IDLE, Ordering::Relaxed);
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").finish_non_exhaustive()
    }
}

/// Permission to sleep, for a caller that has looked for work since it got this.
pub(crate) struct Armed<'a> {
    word: &'a AtomicU32,
    expected: u32,
}

impl Armed<'_> {
    /// Sleeps until a notification or the time-out. It may return sooner. Returns whether a signal handler ended the
    /// sleep.
    pub(crate) fn sleep(self, timeout: Duration, interruption: Interruption) -> bool {
        futex::wait(self.word, self.expected, timeout, interruption)
    }
}
