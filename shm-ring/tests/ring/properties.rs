//! Seeded random runs: against a model queue, and against a peer that overwrites the memory.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use shm_ring::{Consumer, Corrupt, Options, Producer, PushError, Ring, Segment};

use crate::kit::{HEAD, SHAPE, SLOTS, TAIL, drain, every_kind, peek, poke, ring, ring_at, wait_for};

fn for_each_seed(seeds: u64, trial: impl Fn(&mut Rng, Options, usize)) {
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let capacity = 1 << rng.u32(0..6);
        for options in every_kind(capacity) {
            // Shown only if the test fails.
            println!("seed {seed}, {options:?}");
            trial(&mut rng, options, capacity);
        }
    }
}

/// Makes as many handles as the side allows, up to three.
fn handles<T, E>(make: impl Fn() -> Result<T, E>) -> Vec<T> {
    (0..3).map_while(|_| make().ok()).collect()
}

/// Makes random calls through random handles, and checks each outcome against a `VecDeque`.
fn compare_with_model(rng: &mut Rng, ring: &Ring) {
    let capacity = ring.capacity();
    let mut producers = handles(|| ring.producer());
    let mut consumers = handles(|| ring.consumer());
    let mut model = VecDeque::new();
    for _ in 0..400 {
        let producer = rng.usize(..producers.len());
        let consumer = rng.usize(..consumers.len());
        let mut values: Vec<u32> = (0..rng.usize(..capacity + 3)).map(|_| rng.u32(..)).collect();
        match rng.u32(..10) {
            0 | 1 if model.len() == capacity => assert_eq!(producers[producer].push(0), Err(PushError::Full)),
            0 | 1 => {
                model.push_back(rng.u32(..));
                assert_eq!(producers[producer].push(model[model.len() - 1]), Ok(()));
            }
            2 | 3 => {
                let fitting = values.len().min(capacity - model.len());
                assert_eq!(producers[producer].push_batch(&values), Ok(fitting));
                model.extend(&values[..fitting]);
            }
            4 | 5 => assert_eq!(consumers[consumer].pop(), Ok(model.pop_front())),
            6 | 7 => {
                let expected: Vec<_> = model.drain(..values.len().min(model.len())).collect();
                let count = consumers[consumer].pop_batch(&mut values).unwrap();
                assert_eq!(values[..count], expected);
            }
            8 => {
                producers.remove(producer);
                producers.push(ring.producer().unwrap());
            }
            _ => {
                consumers.remove(consumer);
                consumers.push(ring.consumer().unwrap());
            }
        }
        assert_eq!((consumers[consumer].is_empty(), consumers[consumer].len()), (model.is_empty(), model.len()));
    }
}

#[test]
fn a_new_ring_behaves_like_a_queue() {
    for_each_seed(50, |rng, options, _| compare_with_model(rng, &ring(options).1));
}

#[test]
fn the_turns_and_the_positions_wrap_around_unnoticed() {
    for_each_seed(30, |rng, options, capacity| {
        let capacity = capacity as u64;
        for boundary in [capacity << 31, capacity << 32, 1 << 63, 0] {
            let start = boundary.wrapping_sub(rng.u64(1..=4 * capacity));
            let (segment, ring) = ring_at(options, start);
            compare_with_model(rng, &ring);
            assert!(peek(&segment, HEAD).wrapping_sub(start) > 4 * capacity, "the run stopped short of the boundary");
        }
    });
}

/// Overwrites a word, often with a near miss, which gets further than noise does.
fn scribble(rng: &mut Rng, segment: &Segment, capacity: usize) {
    let offset = match rng.u32(..4) {
        0 => HEAD,
        1 => TAIL,
        2 => SLOTS + 8 * rng.usize(..capacity),
        _ => 8 * rng.usize(..segment.len() / 8),
    };
    let word = match rng.u32(..4) {
        0 => rng.u64(..),
        1 => rng.choice([0, u64::MAX, 1 << 63, u64::MAX >> 1]).unwrap(),
        2 => peek(segment, offset).wrapping_add_signed(rng.i64(-70..70)),
        _ => peek(segment, offset).wrapping_add_signed(rng.i64(-2..=2) << 32),
    };
    poke(segment, offset, word);
}

fn assert_calls_stay_in_bounds(producer: &mut Producer, consumer: &mut Consumer, capacity: usize) {
    let mut values = [0; 40];
    assert!(producer.push_batch(&values).unwrap_or(0) <= values.len());
    assert!(consumer.pop_batch_timeout(&mut values, Duration::ZERO).unwrap_or(0) <= capacity);
}

#[test]
fn scribbles_between_calls_cause_no_panic_and_no_hang() {
    for_each_seed(200, |rng, options, capacity| {
        let (segment, ring) = ring(options);
        let mut producer = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        for _ in 0..30 {
            scribble(rng, &segment, capacity);
            assert_calls_stay_in_bounds(&mut producer, &mut consumer, capacity);
            assert_eq!(consumer.is_empty(), consumer.pop() == Ok(None));
            if let Ok(late) = Ring::open_in(&segment, 0) {
                let mut producer = late.take_over_producer();
                let mut consumer = late.take_over_consumer();
                assert_calls_stay_in_bounds(&mut producer, &mut consumer, late.capacity());
            }
        }
    });
}

#[test]
fn scribbles_during_calls_cause_no_panic_and_no_hang() {
    for options in every_kind(8) {
        let (segment, ring) = ring(options);
        let mut producer = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let started = AtomicBool::new(false);
        thread::scope(|scope| {
            let victim = scope.spawn(|| {
                wait_for("the scribbler", || started.load(Relaxed));
                for _ in 0..50_000 {
                    assert_calls_stay_in_bounds(&mut producer, &mut consumer, 8);
                }
            });
            let mut rng = Rng::with_seed(1);
            started.store(true, Relaxed);
            while !victim.is_finished() {
                scribble(&mut rng, &segment, 8);
            }
        });
    }
}

#[test]
fn a_damaged_slot_is_reported_after_the_values_before_it() {
    for options in every_kind(4) {
        let (segment, ring) = ring(options);
        let mut consumer = ring.consumer().unwrap();
        ring.producer().unwrap().push_batch(&[1, 2, 3]).unwrap();
        poke(&segment, SLOTS + 16, 7 << 32);
        assert_eq!(consumer.pop_batch(&mut [0; 4]), Ok(2));
        assert!(!consumer.is_empty());
        assert_eq!(consumer.pop(), Err(Corrupt));
        assert_eq!(consumer.pop_timeout(Duration::MAX), Err(Corrupt));
    }
}

#[test]
fn a_damaged_head_is_reported_to_the_producer() {
    for options in every_kind(4) {
        for head in [1000, u64::MAX - 1000] {
            let (segment, ring) = ring(options);
            let mut producer = ring.producer().unwrap();
            producer.push_batch(&[1, 2, 3, 4]).unwrap();
            poke(&segment, HEAD, head);
            assert_eq!(producer.push(5), Err(PushError::Corrupt));
            assert_eq!(producer.push_batch(&[5]), Err(Corrupt));
        }
    }
}

#[test]
fn a_ring_keeps_the_shape_that_it_was_opened_with() {
    let (segment, ring) = ring(Options::new(2));
    poke(&segment, SHAPE, 1 << 20);
    assert_eq!(ring.producer().unwrap().push_batch(&[1, 2, 3]), Ok(2));
    assert_eq!(drain(&mut ring.consumer().unwrap()), [1, 2]);
}
