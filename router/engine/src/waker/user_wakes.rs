//! Waking an isolated user's nodes: on the caller's thread while that is cheap, and on the user's own thread otherwise.
//!
//! All of a user's nodes share one [budget](super::budget), so a new node does not get a new chance to stall a loop.

#![allow(clippy::disallowed_types, reason = "no packet thread takes the lock")]

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use shm_ring::Signal;

use super::Bell;
use super::aio::Signaller;
use super::budget::WakeBudget;

/// What the wakers of one user's nodes share. A thread must [`run`](Self::run) it.
#[derive(Default)]
pub struct UserWakes {
    budget: WakeBudget,
    /// Whether the budget is overdrawn, so that wake-ups are left to the thread. Only the thread clears this.
    is_delegated: AtomicBool,
    is_stopped: AtomicBool,
    thread: OnceLock<Thread>,
    /// No packet thread takes this lock.
    nodes: Mutex<Vec<Weak<IsolatedWaker>>>,
}

impl UserWakes {
    /// Makes the wake-ups that are left to this thread, until [`stop`](Self::stop) is called. Calls `on_delegated` each
    /// time that it takes them over.
    pub fn run(&self, mut on_delegated: impl FnMut()) {
        _ = self.thread.set(thread::current());
        // Either a caller of `unpark` sees the thread, or the thread sees what that caller has asked for.
        std::sync::atomic::fence(Ordering::SeqCst);

        let mut was_delegated = false;
        while !self.is_stopped.load(Ordering::Acquire) {
            for node in self.take_due() {
                node.wake();
            }

            let overdrawn_for = self.budget.overdrawn_for();
            let is_delegated = overdrawn_for > 0;
            self.is_delegated.store(is_delegated, Ordering::Relaxed);
            if is_delegated && !was_delegated {
                on_delegated();
            }
            was_delegated = is_delegated;

            if is_delegated {
                thread::park_timeout(Duration::from_nanos(overdrawn_for));
            } else {
                thread::park();
            }
        }
    }

    /// Has [`run`](Self::run) return.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        self.unpark();
    }

    /// Returns the nodes whose wake-ups have been left to the thread since the last call.
    fn take_due(&self) -> Vec<Arc<IsolatedWaker>> {
        let nodes: Vec<_> = self.nodes().iter().filter_map(Weak::upgrade).collect();
        nodes.into_iter().filter(|node| node.is_due.swap(false, Ordering::Acquire)).collect()
    }

    fn nodes(&self) -> MutexGuard<'_, Vec<Weak<IsolatedWaker>>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn charge(&self, wake: impl FnOnce()) {
        if !self.budget.charge(wake) && !self.is_delegated.swap(true, Ordering::Relaxed) {
            self.unpark();
        }
    }

    fn unpark(&self) {
        std::sync::atomic::fence(Ordering::SeqCst);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

/// What it takes to wake an isolated node.
pub(super) struct IsolatedWaker {
    signal: Signal,
    bell: Signal,
    eventfd: Arc<Bell>,
    /// What signals the eventfd, on which the node could make a plain write block.
    signaller: &'static Signaller,
    user: OnceLock<Arc<UserWakes>>,
    /// Whether a wake-up has been left to the user's thread.
    is_due: AtomicBool,
}

impl IsolatedWaker {
    pub(super) fn new(signal: Signal, bell: Signal, eventfd: Arc<Bell>) -> io::Result<Self> {
        let signaller = Signaller::get()?;
        Ok(Self { signal, bell, eventfd, signaller, user: OnceLock::new(), is_due: AtomicBool::new(false) })
    }

    pub(super) fn charge_to(self: &Arc<Self>, user: &Arc<UserWakes>) {
        let mut nodes = user.nodes();
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(self));
        _ = self.user.set(user.clone());
    }

    #[inline]
    pub(super) fn notify(&self) {
        match self.user.get() {
            Some(user) if user.is_delegated.load(Ordering::Relaxed) => {
                if !self.is_due.swap(true, Ordering::Release) {
                    user.unpark();
                }
            }
            _ => self.wake(),
        }
    }

    #[inline]
    fn wake(&self) {
        // The outer call keeps the clocks from being read for a node that is awake. The inner one wakes it.
        self.signal.notify_with(|| self.charge(|| self.signal.notify()));
        self.bell.notify_with(|| self.charge(|| self.signaller.signal(self.eventfd.source().as_fd())));
    }

    fn charge(&self, wake: impl FnOnce()) {
        match self.user.get() {
            Some(user) => user.charge(wake),
            None => wake(),
        }
    }
}
