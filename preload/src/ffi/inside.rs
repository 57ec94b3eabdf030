//! Whether a thread is running the library's code.
//!
//! The hooks pass on every call that such a thread makes, so no thread ever waits for a lock that it holds. Its
//! [signal handlers](super::signals) are put off meanwhile, as far as they can be.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{signals, sys};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
}

/// Whether the program has ever cancelled a thread. Until it has, [`Inside::enter`] need not guard against that.
static HAS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// Marks its thread as inside the library. Dropping it puts `errno` back as it was.
pub(crate) struct Inside {
    errno: c_int,
    /// Whether the thread could be cancelled before, if that has been changed.
    cancel_state: Option<c_int>,
}

impl Inside {
    /// Returns `None` if the thread is inside already.
    #[inline]
    pub(crate) fn enter() -> Option<Self> {
        signals::hold().then(|| Self { errno: sys::errno(), cancel_state: None })
    }

    /// Keeps the thread from being cancelled until it leaves, if that could happen. Call it once the lock is held, because
    /// [`note_cancellation`] is called with the lock.
    #[inline]
    pub(crate) fn put_off_cancellation_if_used(&mut self) {
        if has_cancelled() {
            self.put_off_cancellation();
        }
    }

    /// Keeps the thread from being cancelled until it leaves.
    pub(crate) fn put_off_cancellation(&mut self) {
        self.cancel_state.get_or_insert_with(|| set_cancel_state(PTHREAD_CANCEL_DISABLE));
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        if let Some(state) = self.cancel_state {
            set_cancel_state(state);
        }
        sys::set_errno(self.errno);
        signals::release();
    }
}

/// Returns the state that the thread had.
fn set_cancel_state(state: c_int) -> c_int {
    let mut before = 0;
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(state, &raw mut before) };
    before
}

#[inline]
pub(crate) fn is_inside() -> bool {
    signals::is_holding()
}

pub(crate) fn note_cancellation() {
    HAS_CANCELLED.store(true, Relaxed);
}

#[inline]
pub(crate) fn has_cancelled() -> bool {
    HAS_CANCELLED.load(Relaxed)
}

/// Ends this thread if it has been cancelled, as a blocking call of the C library would. No destructor runs then.
#[inline]
pub(crate) fn end_if_cancelled() {
    if has_cancelled() {
        pthread_testcancel();
    }
}
