//! The threads that are asleep in the library, and waking them.
//!
//! The router wakes a sleeper for its own news. But any thread may be the one that takes that news out of the rings, and
//! must then wake the others. A thread that waits only for the router's sockets sleeps on the router's futex. Any other
//! sleeps in `ppoll`, with an eventfd of its own.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use shm_ring::Signal;

use crate::ffi::sys;

/// How often the sleepers have been woken. One that finds this changed must not go to sleep on the futex.
static WAKINGS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn wakings() -> u64 {
    WAKINGS.load(SeqCst)
}

#[derive(Default)]
pub(crate) struct Sleepers {
    /// A thread that jumps out of a signal handler, or is cancelled, stays counted. That costs only needless wake-ups.
    on_futex: u32,
    bells: Vec<Bell>,
}

struct Bell {
    eventfd: OwnedFd,
    /// The thread that is asleep on it, if any.
    sleeper: Option<libc::pthread_t>,
    is_rung: bool,
}

impl Bell {
    fn release(&mut self, is_readable: bool) {
        self.sleeper = None;
        if std::mem::take(&mut self.is_rung) || is_readable {
            _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
    }
}

impl Sleepers {
    pub(crate) fn add_on_futex(&mut self) {
        self.on_futex = self.on_futex.saturating_add(1);
    }

    pub(crate) fn remove_on_futex(&mut self) {
        self.on_futex = self.on_futex.saturating_sub(1);
    }

    /// Returns an eventfd for this thread to sleep on.
    pub(crate) fn add_in_poll(&mut self) -> Result<RawFd, Errno> {
        // The thread has a bell still if it jumped out of its last sleep.
        self.remove_in_poll(false);
        let position = match self.bells.iter().position(|bell| bell.sleeper.is_none()) {
            Some(position) => position,
            None => {
                self.bells.push(Bell { eventfd: sys::eventfd(0)?, sleeper: None, is_rung: false });
                self.bells.len() - 1
            }
        };
        self.bells[position].sleeper = Some(sys::thread_id());
        Ok(self.bells[position].eventfd.as_raw_fd())
    }

    /// Takes this thread's eventfd back. `is_readable` says that it was found so, as it is after a signal handler has rung it.
    pub(crate) fn remove_in_poll(&mut self, is_readable: bool) {
        let thread = Some(sys::thread_id());
        self.bells.iter_mut().filter(|bell| bell.sleeper == thread).for_each(|bell| bell.release(is_readable));
    }

    /// Has every sleeper look again. `signal` is the router's futex, if there is a router.
    #[inline]
    pub(crate) fn wake_all(&mut self, signal: Option<&Signal>) {
        if self.on_futex > 0 {
            WAKINGS.fetch_add(1, SeqCst);
            signal.inspect(|signal| signal.notify());
        }
        for bell in self.bells.iter_mut().filter(|bell| bell.sleeper.is_some() && !bell.is_rung) {
            bell.is_rung = true;
            sys::ring(bell.eventfd.as_raw_fd());
        }
    }
}
