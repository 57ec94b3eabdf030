//! Futexes that work across processes.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec, Wait, WaitFlags, WaitPtr, WaitvFlags};
use rustix::time::{ClockId, clock_gettime};

use crate::Interruption;

/// Sleeps while `word` holds `expected`, until a wake-up or the time-out. Returns whether a signal handler ended the
/// sleep instead. Whatever the outcome, the caller must look for work and at its deadline again.
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Duration, interruption: Interruption) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 });
    if interruption == Interruption::UnlessRestarted {
        match wait_restartably(word, expected, timeout) {
            Ok(()) | Err(Errno::AGAIN | Errno::TIMEDOUT) => return false,
            Err(Errno::INTR) => return true,
            // The kernel is older than 5.16, or a sandbox forbids the call.
            Err(_) => {}
        }
    }
    futex::wait(word, Flags::empty(), expected, Some(&timeout)) == Err(Errno::INTR)
}

/// Sleeps in `futex_waitv`. That is the only futex call with a time-out that the kernel restarts after a handler with
/// `SA_RESTART`.
fn wait_restartably(word: &AtomicU32, expected: u32, timeout: Timespec) -> Result<(), Errno> {
    let mut waiter = Wait::new();
    waiter.val = expected.into();
    waiter.uaddr = WaitPtr::new(word.as_ptr().cast());
    waiter.flags = WaitFlags::SIZE_U32;
    let deadline = clock_gettime(ClockId::Monotonic).checked_add(timeout);
    futex::waitv(&[waiter], WaitvFlags::empty(), deadline.as_ref(), ClockId::Monotonic)?;
    Ok(())
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // This fails only where a sandbox forbids futexes, and then the sleepers' time-outs are all that is left.
    let _ = futex::wake(word, Flags::empty(), i32::MAX.cast_unsigned());
}
