//! Two producers and two consumers, each a process, run flat out under SIGSTOP and SIGKILL.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use shm_ring::{Options, Ring, Segment};

use crate::child::{Child, Status};
use crate::kit::{drain, ring, segment, wait_for};

const BATCH: u64 = 4;
const ROUNDS: u64 = 40;
/// How far the producers may run ahead of the test. It bounds the values, however slowly the test is scheduled.
const MAX_LEAD: u64 = 4000;
const MAX_VALUES: u64 = 2 * ROUNDS * MAX_LEAD;

/// Shared memory in which the workers draw distinct values and record each delivery.
struct Counters<'a> {
    drawn: &'a AtomicU64,
    allowed: &'a AtomicU64,
    delivered: &'a AtomicU64,
    finished: &'a AtomicU64,
    deliveries: &'a [AtomicU64],
}

impl<'a> Counters<'a> {
    const WORDS: usize = 4 + MAX_VALUES as usize;

    fn new(segment: &'a Segment) -> Self {
        let (counters, deliveries) = segment.atomic_u64_slice(0, Self::WORDS).unwrap().split_first_chunk().unwrap();
        let [drawn, allowed, delivered, finished] = counters;
        Self { drawn, allowed, delivered, finished, deliveries }
    }

    fn record(&self, values: &[u32]) {
        for &value in values {
            self.deliveries[value as usize].fetch_add(1, Relaxed);
        }
        self.delivered.fetch_add(values.len() as u64, Relaxed);
    }

    fn expect_progress(&self) {
        let target = self.delivered.load(Relaxed) + 200;
        self.allowed.store(self.drawn.load(Relaxed) + MAX_LEAD, Relaxed);
        wait_for("the workers to deliver more", || self.delivered.load(Relaxed) >= target);
    }

    /// Starts the worker with this number. Workers 0 and 1 produce, and 2 and 3 consume.
    fn start(&self, ring: &Ring, worker: usize) -> Child {
        let mut producer = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let mut values = [0; BATCH as usize];
        Child::fork(|| {
            while self.finished.load(Relaxed) <= worker as u64 {
                if worker >= 2 {
                    let count = consumer.pop_batch_timeout(&mut values, Duration::from_millis(10)).unwrap();
                    self.record(&values[..count]);
                } else if let Some(values) = self.draw() {
                    let mut pushed = 0;
                    wait_for("room", || {
                        pushed += producer.push_batch(&values[pushed..]).unwrap();
                        pushed == values.len()
                    });
                } else {
                    thread::yield_now();
                }
            }
        })
    }

    /// Takes the next batch of unused values, unless the producers are as far ahead as the test allows.
    fn draw(&self) -> Option<[u32; BATCH as usize]> {
        let advance = |drawn| (drawn < self.allowed.load(Relaxed)).then_some(drawn + BATCH);
        let first = self.drawn.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some(std::array::from_fn(|index| first as u32 + index as u32))
    }
}

/// What is done to a worker.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    KillAndReplace,
    StopAndResume,
}

/// Inflicts `fault` on a random worker in each round. Returns how many values never arrived.
fn values_lost(fault: Fault) -> u64 {
    let (_, ring) = ring(Options::new(1024));
    let memory = segment(8 * Counters::WORDS);
    let counters = Counters::new(&memory);
    let mut workers = [0, 1, 2, 3].map(|worker| counters.start(&ring, worker));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        let victim = rng.usize(..workers.len());
        counters.expect_progress();
        if fault == Fault::KillAndReplace {
            std::mem::replace(&mut workers[victim], counters.start(&ring, victim)).kill();
        } else {
            workers[victim].stop();
            counters.expect_progress();
            workers[victim].resume();
        }
    }
    for worker in &mut workers {
        counters.finished.fetch_add(1, Relaxed);
        assert_eq!(worker.wait(), Status::Exited(0));
    }
    counters.record(&drain(&mut ring.consumer().unwrap()));

    let deliveries = &counters.deliveries[..counters.drawn.load(Relaxed) as usize];
    assert_eq!(deliveries.iter().position(|count| count.load(Relaxed) > 1), None, "a value was delivered twice");
    deliveries.iter().filter(|count| count.load(Relaxed) == 0).count() as u64
}

#[test]
fn stopped_processes_block_nobody_and_lose_nothing() {
    assert_eq!(values_lost(Fault::StopAndResume), 0);
}

#[test]
fn killed_processes_block_nobody_and_lose_only_the_batch_in_their_hands() {
    assert!(values_lost(Fault::KillAndReplace) <= ROUNDS * BATCH);
}
