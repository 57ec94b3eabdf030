//! Stands in for `crate::os`: loom's atomics, a futex, and processes that die.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering;
use std::sync::{self, Arc};

use loom::sync::{Condvar, Mutex, atomic};

use crate::Error;

// An exchange of a pair is two single ones with no step in between, which is among the interleavings explored here.
#[path = "../os/plain_cpu.rs"]
pub(crate) mod cpu;

/// A modelled cache line holds one word, so that what a producer does once for each line happens in the smallest ring.
pub(crate) const WORDS_PER_LINE: usize = 1;

loom::thread_local! {
    static STEPS_LEFT: Cell<u32> = Cell::new(u32::MAX);
}

struct Killed;

/// Runs `work` as a process that is killed after `steps` atomic accesses, fences and system calls. `None` if it was.
pub(super) fn run_until_killed<T>(steps: u32, work: impl FnOnce() -> T) -> Option<T> {
    STEPS_LEFT.with(|left| left.set(steps));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    STEPS_LEFT.with(|left| left.set(u32::MAX));
    match outcome {
        Ok(value) => Some(value),
        Err(cause) if cause.is::<Killed>() => None,
        Err(cause) => panic::resume_unwind(cause),
    }
}

/// Counts a step, or dies in place of it.
fn step() {
    match STEPS_LEFT.with(Cell::get).checked_sub(1) {
        Some(steps) => STEPS_LEFT.with(|left| left.set(steps)),
        None => panic::resume_unwind(Box::new(Killed)),
    }
}

pub(crate) fn fence(order: Ordering) {
    step();
    atomic::fence(order);
}

#[derive(Default)]
pub(crate) struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub(crate) fn load(&self, order: Ordering) -> u64 {
        step();
        self.0.load(order)
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        // Unwinding runs destructors, which a killed process does not.
        if !std::thread::panicking() {
            step();
            self.0.store(value, order);
        }
    }

    pub(crate) fn swap(&self, value: u64, order: Ordering) -> u64 {
        step();
        self.0.swap(value, order)
    }

    pub(crate) fn compare_exchange(&self, old: u64, new: u64, won: Ordering, lost: Ordering) -> Result<u64, u64> {
        step();
        self.0.compare_exchange(old, new, won, lost)
    }
}

/// A futex word, with the kernel's queue of sleepers.
#[derive(Default)]
pub(crate) struct AtomicU32 {
    word: atomic::AtomicU32,
    queue_lock: Mutex<()>,
    sleepers: Condvar,
}

impl AtomicU32 {
    pub(crate) fn load(&self, order: Ordering) -> u32 {
        step();
        self.word.load(order)
    }

    pub(crate) fn store(&self, value: u32, order: Ordering) {
        step();
        self.word.store(value, order);
    }

    pub(crate) fn compare_exchange(&self, old: u32, new: u32, won: Ordering, lost: Ordering) -> Result<u32, u32> {
        step();
        self.word.compare_exchange(old, new, won, lost)
    }
}

pub(crate) mod futex {
    use std::time::Duration;

    use super::{AtomicU32, Ordering, step};

    /// Never times out, so that no time-out can hide a lost wake-up.
    pub(crate) fn wait(futex: &AtomicU32, expected: u32, _timeout: Duration, _: crate::Interruption) -> bool {
        step();
        let queue = futex.queue_lock.lock().unwrap();
        if futex.word.load(Ordering::Relaxed) == expected {
            drop(futex.sleepers.wait(queue));
        }
        false
    }

    pub(crate) fn wake_all(futex: &AtomicU32) {
        step();
        let _queue = futex.queue_lock.lock().unwrap();
        futex.sleepers.notify_all();
    }
}

pub(crate) type View<T> = Arc<T>;

/// A segment of endless zeroed memory. loom's atomics cannot overlay bytes, so each is made when its offset is first asked for.
#[derive(Clone, Default)]
pub struct Segment(Arc<sync::Mutex<BTreeMap<usize, Box<dyn Any + Send>>>>);

impl Segment {
    pub(crate) fn check_range(&self, _offset: usize, _len: usize) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn view<T: Default + Send + Sync + 'static>(&self, offset: usize) -> Result<View<T>, Error> {
        Ok(self.find_or_make(offset, View::default))
    }

    pub(crate) fn view_slice(&self, offset: usize, count: usize) -> Result<View<[AtomicU64]>, Error> {
        Ok(self.find_or_make(offset, || (0..count).map(|_| AtomicU64::default()).collect()))
    }

    fn find_or_make<V: Clone + Send + 'static>(&self, offset: usize, make: impl FnOnce() -> V) -> V {
        let mut views = self.0.lock().unwrap();
        views.entry(offset).or_insert_with(|| Box::new(make())).downcast_ref::<V>().unwrap().clone()
    }
}
