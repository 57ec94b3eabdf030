//! Futexes that work across processes.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`, until a wake-up, a signal or the time-out.
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout = Timespec::try_from(timeout).unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 });
    // Whatever the outcome, the caller looks for work and at its deadline again.
    let _ = futex::wait(word, Flags::empty(), expected, Some(&timeout));
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // This fails only where a sandbox forbids futexes, and then the sleepers' time-outs are all that is left.
    let _ = futex::wake(word, Flags::empty(), i32::MAX.cast_unsigned());
}
