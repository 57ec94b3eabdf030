//! The right to be the one handle of an exclusive side.

use std::sync::atomic::Ordering;

use crate::os::{AtomicU64, View};

const FREE: u64 = 0;
const HELD: u64 = 1;

/// Holds an exclusive side until it is dropped. The next holder sees all that this one did.
pub(crate) struct Claim(View<AtomicU64>);

impl Claim {
    /// Takes the side, unless it is held.
    pub(crate) fn take(word: &View<AtomicU64>) -> Option<Self> {
        (word.swap(HELD, Ordering::Acquire) == FREE).then(|| Self(word.clone()))
    }

    /// Takes the side, held or not.
    pub(crate) fn take_over(word: &View<AtomicU64>) -> Self {
        Self::take(word).unwrap_or_else(|| Self(word.clone()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.store(FREE, Ordering::Release);
    }
}
