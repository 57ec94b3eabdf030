//! What the fast paths do not do: call the kernel, or allocate.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use shm_ring::{Consumer, Options, Producer, Signal, WaitStrategy};

use crate::child::{Child, Status, forbid_system_calls};
use crate::kit::{SIGNAL, TEST_TIMEOUT, every_kind, ring};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// An allocator that counts each thread's allocations.
struct Counting;

// SAFETY: every call is passed on to the system allocator, which meets the trait's requirements.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller promises that `layout` has a size above zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller promises that `block` came from `alloc`, and so from `System`, with this `layout`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Takes a ring of four through full and empty, by every call that need not wait.
fn traffic(producer: &mut Producer, consumer: &mut Consumer) {
    for _ in 0..100 {
        assert_eq!(producer.push(1), Ok(()));
        assert_eq!(producer.push_batch_quietly(&[2]), Ok(1));
        assert_eq!(producer.push_batch(&[3, 4, 5]), Ok(2));
        assert_eq!(consumer.pop_timeout(TEST_TIMEOUT), Ok(Some(1)));
        assert_eq!(consumer.pop_batch(&mut [0; 8]), Ok(3));
        assert_eq!(consumer.pop(), Ok(None));
        assert!(consumer.is_empty());
    }
}

fn traffic_without_system_calls(mut producer: Producer, mut consumer: Consumer) -> Status {
    let mut child = Child::fork(|| {
        forbid_system_calls();
        traffic(&mut producer, &mut consumer);
    });
    child.wait()
}

#[test]
fn no_system_call_is_made_while_nobody_sleeps() {
    for options in every_kind(4) {
        let (_, ring) = ring(options);
        assert_eq!(traffic_without_system_calls(ring.producer().unwrap(), ring.consumer().unwrap()), Status::Exited(0));
    }
}

#[test]
fn a_sleeper_that_has_left_costs_one_system_call() {
    let (segment, ring) = ring(Options::new(4));
    let signal = Signal::at(&segment, SIGNAL).unwrap();
    let run = || traffic_without_system_calls(ring.producer().unwrap(), ring.consumer().unwrap());
    signal.arm();
    assert_eq!(run(), Status::Killed(libc::SIGSYS));

    let mut consumer = ring.consumer().unwrap();
    ring.producer().unwrap().push(2).unwrap();
    assert_eq!(consumer.pop_batch(&mut [0; 4]), Ok(2));
    assert_eq!(run(), Status::Exited(0));
}

#[test]
fn pushing_popping_and_waiting_allocate_nothing() {
    for options in every_kind(4) {
        let (_, ring) = ring(options);
        let mut producer = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let before = ALLOCATIONS.get();
        assert!(before > 0, "the allocator does not count");
        for strategy in [WaitStrategy::Spin, WaitStrategy::Sleep, WaitStrategy::Adaptive] {
            consumer.set_wait_strategy(strategy);
            assert_eq!(consumer.pop_timeout(Duration::from_micros(200)), Ok(None));
            traffic(&mut producer, &mut consumer);
        }
        assert_eq!(ALLOCATIONS.get(), before);
    }
}
