//! What stands in for futexes on systems other than Linux. It works among the threads of one process.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot_core::{DEFAULT_PARK_TOKEN, DEFAULT_UNPARK_TOKEN};

use crate::Interruption;

/// Sleeps while `word` holds `expected`, until a wake-up or the time-out. No signal handler ends the sleep.
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Duration, _: Interruption) -> bool {
    let is_unchanged = || word.load(Ordering::Relaxed) == expected;
    let deadline = Instant::now().checked_add(timeout);
    // SAFETY: the key is the address of a word that only signals use, and no callback panics or calls into that crate.
    unsafe {
        parking_lot_core::park(word.as_ptr().addr(), is_unchanged, || {}, |_, _| {}, DEFAULT_PARK_TOKEN, deadline)
    };
    false
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // SAFETY: the key is the address of a word that only signals use.
    unsafe { parking_lot_core::unpark_all(word.as_ptr().addr(), DEFAULT_UNPARK_TOKEN) };
}
