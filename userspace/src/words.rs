//! A file or a BPF array, mapped as atomic words.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

/// A mapping of atomic words that outlast this process, or that the kernel uses too.
pub struct SharedWords(MmapRaw);

impl SharedWords {
    /// Maps the first `count` words. A file must have them all, and must not be cut short afterwards.
    pub fn map(source: impl AsFd, count: usize) -> io::Result<Self> {
        MmapOptions::new().len(count * size_of::<u64>()).map_raw(&source.as_fd()).map(Self)
    }
}

impl AsRef<[AtomicU64]> for SharedWords {
    fn as_ref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and writable, lasts as long as `self`, and this process reaches it only
        // through atomics. Any value that the kernel or another process stores is valid.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<u64>()) }
    }
}
