//! A counter that a process shares with the children that it forks.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags};

pub(crate) struct SharedCounter(NonNull<AtomicU64>);

// SAFETY: it owns its mapping, which holds only an atomic.
unsafe impl Send for SharedCounter {}

impl SharedCounter {
    /// Returns a counter at zero, or `None` if there is no memory for one.
    pub(crate) fn new() -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no memory that is in use changes.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), size_of::<AtomicU64>(), access, MapFlags::SHARED) };
        NonNull::new(start.ok()?.cast()).map(Self)
    }
}

impl Deref for SharedCounter {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, began as zeros, and lasts as long as this.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedCounter {
    fn drop(&mut self) {
        // SAFETY: the mapping is this one's, and nothing borrows it any more.
        _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), size_of::<AtomicU64>()) };
    }
}
