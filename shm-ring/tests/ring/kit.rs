//! What the tests share.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use shm_ring::{Consumer, Options, Ring, Segment};

/// The limit on every wait. Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

// Layout version 1, written out again so that a change to it cannot pass unnoticed.
pub const IDENTITY: usize = 0;
pub const SHAPE: usize = 8;
pub const TAIL: usize = 128;
pub const HEAD: usize = 256;
pub const SIGNAL: usize = 384;
pub const SLOTS: usize = 512;

/// Shared and exclusive sides in all four combinations.
pub fn every_kind(capacity: usize) -> [Options; 4] {
    let shared = Options::new(capacity);
    [shared, shared.exclusive_producer(), shared.exclusive_consumer(), shared.exclusive_producer().exclusive_consumer()]
}

pub fn segment(len: usize) -> Segment {
    Segment::anonymous("test", len).unwrap().0
}

pub fn ring(options: Options) -> (Segment, Ring) {
    ring_at(options, 0)
}

/// An empty ring through which `position` values have already passed.
pub fn ring_at(options: Options, position: u64) -> (Segment, Ring) {
    let segment = segment(options.segment_len());
    let ring = Ring::create_in(&segment, 0, options).unwrap();
    let capacity = ring.capacity() as u64;
    for index in 0..capacity {
        let turn = (position / capacity).wrapping_add(u64::from(index < position % capacity));
        poke(&segment, SLOTS + 8 * index as usize, turn << 32);
    }
    poke(&segment, HEAD, position);
    poke(&segment, TAIL, position);
    (segment, ring)
}

/// Reads the word at `offset`, as a peer could.
pub fn peek(segment: &Segment, offset: usize) -> u64 {
    segment.atomic_u64(offset).unwrap().load(Relaxed)
}

/// Overwrites the word at `offset`, as a peer could.
pub fn poke(segment: &Segment, offset: usize, word: u64) {
    segment.atomic_u64(offset).unwrap().store(word, Relaxed);
}

pub fn drain(consumer: &mut Consumer) -> Vec<u32> {
    std::iter::from_fn(|| consumer.pop().unwrap()).collect()
}

pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::yield_now();
    }
}

/// A segment name that no other test uses. Dropping it removes the segment.
pub struct Name(pub String);

impl Name {
    pub fn unique() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self(format!("shm-ring-test-{}-{}-{:x}", std::process::id(), COUNT.fetch_add(1, Relaxed), fastrand::u32(..)))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = Segment::unlink(&self.0);
    }
}
