//! loom models. They drive the shipped code through its public API, on top of a modelled `os`.
//!
//! Run them with `RUSTFLAGS="--cfg loom" cargo test -p shm-ring --lib`.

#![allow(clippy::disallowed_types, reason = "the models keep their own records, outside the ring")]

mod death;
pub(crate) mod os;
mod queue;
mod setup;
mod waking;

use std::rc::Rc;
use std::time::{Duration, Instant};

use loom::cell::Cell;

use crate::{Consumer, Options, Producer, Ring, Segment};

/// Runs `model` in every interleaving that has at most `preemptions` forced switches of thread, and with every stale
/// read that loom knows of.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

fn ring(options: Options) -> Ring {
    Ring::create_in(&Segment::default(), 0, options).unwrap()
}

/// Shared and exclusive sides in all four combinations.
fn every_kind(capacity: usize) -> [Options; 4] {
    let shared = Options::new(capacity);
    [shared, shared.exclusive_producer(), shared.exclusive_consumer(), shared.exclusive_producer().exclusive_consumer()]
}

/// A deadline that no model reaches, so that a lost wake-up is a deadlock.
fn never() -> Instant {
    Instant::now() + Duration::from_secs(1_000_000)
}

fn pop(consumer: &mut Consumer, at_most: usize) -> Vec<u32> {
    let mut values = vec![0; at_most];
    let count = consumer.pop_batch(&mut values).unwrap();
    values.truncate(count);
    values
}

/// Shows that a ring which should be empty is so, and then takes and gives back a whole lap.
fn assert_empty_and_usable(ring: &Ring, producer: &mut Producer, consumer: &mut Consumer) {
    assert!(consumer.is_empty());
    let values: Vec<u32> = (100..).take(ring.capacity() + 1).collect();
    assert_eq!(producer.push_batch_quietly(&values), Ok(ring.capacity()));
    assert_eq!(pop(consumer, values.len()), values[..ring.capacity()]);
}

/// Plain memory, a cell for each value. loom fails a model in which two accesses to one cell are not ordered.
#[derive(Clone)]
struct Payloads(Rc<[Cell<bool>]>);

impl Payloads {
    fn new(count: usize) -> Self {
        Self((0..count).map(|_| Cell::new(false)).collect())
    }

    fn write(&self, values: &[u32]) {
        for &value in values {
            self.0[value as usize].set(true);
        }
    }

    fn read(&self, values: &[u32]) {
        assert!(values.iter().all(|&value| self.0[value as usize].get()), "{values:?} came before their payloads");
    }
}
