//! The two bare cache lines between the harness and the node's process.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shm_ring::Segment;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// One cache line for each direction.
///
/// Each has one writer, as a ring's slots have, and a page to itself, so that no prefetcher brings the other along.
#[derive(Clone, Copy)]
pub struct BareLines<'a> {
    pub to_node: &'a AtomicU64,
    pub to_harness: &'a AtomicU64,
}

impl<'a> BareLines<'a> {
    pub fn segment() -> Result<(Segment, OwnedFd)> {
        Ok(Segment::anonymous("net64-bench-lines", 8192)?)
    }

    pub fn on(segment: &'a Segment) -> Result<Self> {
        Ok(Self { to_node: segment.atomic_u64(0)?, to_harness: segment.atomic_u64(4096)? })
    }
}

/// Spins until `word` is no longer `old`, and returns what it is then. Fails if the other side seems to have gone.
#[inline]
pub fn await_change(word: &AtomicU64, old: u64) -> Result<u64> {
    let mut since = None;
    loop {
        for _ in 0..1 << 20 {
            let new = word.load(Ordering::Acquire);
            if new != old {
                return Ok(new);
            }
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < ANSWER_TIMEOUT, "the other process has stopped answering");
    }
}
