//! The ring is a queue: each value comes out once, in order, with its payload.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread;

use super::{Payloads, assert_empty_and_usable, every_kind, explore, pop, ring};
use crate::Options;

/// A race on one ring. All values are distinct and below 8, and each producer's ascend.
#[derive(Clone, Copy)]
struct Race {
    options: Options,
    /// What is in the ring at the start. The oldest is in the last slot, so that the race wraps around.
    present: &'static [u32],
    /// For each producer, the batches that it tries once each.
    producers: &'static [&'static [&'static [u32]]],
    /// For each consumer, the sizes of the batches that it asks for.
    consumers: &'static [&'static [usize]],
}

impl Race {
    /// Runs the race in every interleaving.
    ///
    /// loom's pruning can skip a race between a read and another thread's read-then-write. So this also demands
    /// evidence that the threads really met: each consumer must at some time get a value from each producer.
    fn explore(self, preemptions: usize) {
        let meetings = Arc::new(Mutex::new(BTreeSet::new()));
        let record = meetings.clone();
        explore(preemptions, move || {
            for (consumer, popped) in self.run().iter().enumerate() {
                for (producer, batches) in self.producers.iter().enumerate() {
                    if batches.concat().iter().any(|value| popped.contains(value)) {
                        record.lock().unwrap().insert((producer, consumer));
                    }
                }
            }
        });
        assert_eq!(meetings.lock().unwrap().len(), self.producers.len() * self.consumers.len(), "{meetings:?}");
    }

    /// Returns what each consumer popped during the race.
    fn run(self) -> Vec<Vec<u32>> {
        let ring = ring(self.options);
        let payloads = Payloads::new(8);
        {
            let mut producer = ring.producer().unwrap();
            let mut consumer = ring.consumer().unwrap();
            producer.push_batch_quietly(&vec![0; ring.capacity() - 1]).unwrap();
            pop(&mut consumer, ring.capacity());
            payloads.write(self.present);
            assert_eq!(producer.push_batch_quietly(self.present), Ok(self.present.len()));
        }

        // All handles exist before any thread does, so that making them adds no interleavings.
        let producers: Vec<_> = self.producers.iter().map(|&work| (ring.producer().unwrap(), work)).collect();
        let consumers: Vec<_> = self.consumers.iter().map(|&work| (ring.consumer().unwrap(), work)).collect();
        let producers = Vec::from_iter(producers.into_iter().map(|(mut producer, batches)| {
            let payloads = payloads.clone();
            thread::spawn(move || {
                let mut pushed = Vec::new();
                for batch in batches {
                    payloads.write(batch);
                    pushed.extend(&batch[..producer.push_batch_quietly(batch).unwrap()]);
                }
                (producer, pushed)
            })
        }));
        let consumers = Vec::from_iter(consumers.into_iter().map(|(mut consumer, sizes)| {
            let payloads = payloads.clone();
            thread::spawn(move || {
                let popped: Vec<_> = sizes.iter().flat_map(|&size| pop(&mut consumer, size)).collect();
                payloads.read(&popped);
                (consumer, popped)
            })
        }));
        let (mut producers, mut pushed): (Vec<_>, Vec<_>) = producers.into_iter().map(|t| t.join().unwrap()).unzip();
        let (mut consumers, popped): (Vec<_>, Vec<_>) = consumers.into_iter().map(|t| t.join().unwrap()).unzip();

        let rest = pop(&mut consumers[0], 8);
        pushed.push(self.present.to_vec());
        assert_delivered(&pushed, &popped, &rest);
        assert_empty_and_usable(&ring, &mut producers[0], &mut consumers[0]);
        popped
    }
}

/// Checks that each value came out once, and that no consumer saw any producer's values out of order.
fn assert_delivered(pushed: &[Vec<u32>], popped: &[Vec<u32>], rest: &[u32]) {
    let mut all_pushed = pushed.concat();
    let mut all_popped = [&popped.concat(), rest].concat();
    all_pushed.sort_unstable();
    all_popped.sort_unstable();
    assert_eq!(all_popped, all_pushed, "a value was lost, repeated or invented");
    for of_consumer in popped {
        for of_producer in pushed {
            let in_order = of_consumer.iter().chain(rest).filter(|value| of_producer.contains(value)).is_sorted();
            assert!(in_order, "{pushed:?} came out as {popped:?} and then {rest:?}");
        }
    }
}

#[test]
fn two_producers_and_two_consumers_deliver_each_value_once() {
    let race =
        Race { options: Options::new(2), present: &[], producers: &[&[&[0]], &[&[1]]], consumers: &[&[1], &[1]] };
    race.explore(2);
}

#[test]
fn two_producers_and_two_consumers_lap_each_other_in_a_full_ring() {
    let race =
        Race { options: Options::new(1), present: &[0], producers: &[&[&[1]], &[&[2]]], consumers: &[&[1], &[1]] };
    race.explore(2);
}

#[test]
fn batches_of_two_producers_keep_their_order() {
    for options in [Options::new(2), Options::new(2).exclusive_consumer()] {
        let race = Race { options, present: &[], producers: &[&[&[0, 1]], &[&[2, 3]]], consumers: &[&[2]] };
        race.explore(2);
    }
}

#[test]
fn batches_of_two_consumers_never_overlap() {
    for options in [Options::new(2), Options::new(2).exclusive_producer()] {
        let race = Race { options, present: &[0], producers: &[&[&[1, 2]]], consumers: &[&[2], &[2]] };
        race.explore(2);
    }
}

#[test]
fn one_producer_and_one_consumer_pass_through_full_and_empty() {
    for options in every_kind(2) {
        let race = Race { options, present: &[], producers: &[&[&[0, 1, 2], &[3, 4]]], consumers: &[&[1, 3]] };
        race.explore(4);
    }
}

#[test]
fn a_lapped_consumer_sees_no_corruption() {
    let race = Race { options: Options::new(1), present: &[], producers: &[&[&[0], &[1]]], consumers: &[&[1], &[1]] };
    race.explore(3);
}

#[test]
fn a_lapped_producer_sees_no_corruption() {
    let race =
        Race { options: Options::new(1), present: &[], producers: &[&[&[0], &[1]], &[&[2]]], consumers: &[&[1]] };
    race.explore(3);
}

#[test]
fn a_finished_push_is_never_hidden_behind_another_producers() {
    explore(3, || {
        let ring = ring(Options::new(2));
        let mut first = ring.producer().unwrap();
        let mut second = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let done = Arc::new(AtomicBool::new(false));
        let announce = done.clone();
        thread::spawn(move || first.push_batch_quietly(&[1]));
        thread::spawn(move || announce.store(second.push_batch_quietly(&[2]) == Ok(1), Ordering::Release));
        thread::spawn(move || {
            if done.load(Ordering::Acquire) {
                assert!(!consumer.is_empty());
                assert!(pop(&mut consumer, 2).contains(&2));
            }
        });
    });
}

#[test]
fn room_made_by_a_pop_comes_with_the_consumers_earlier_work() {
    for options in every_kind(1) {
        explore(3, move || {
            let ring = ring(options);
            let mut producer = ring.producer().unwrap();
            let mut consumer = ring.consumer().unwrap();
            producer.push(0).unwrap();
            let payloads = Payloads::new(1);
            let written = payloads.clone();
            thread::spawn(move || {
                written.write(&[0]);
                assert_eq!(consumer.pop(), Ok(Some(0)));
            });
            // Quietly, because a notifier's fence would supply the ordering that is being checked.
            thread::spawn(move || {
                if producer.push_batch_quietly(&[1]).unwrap() == 1 {
                    payloads.read(&[0]);
                }
            });
        });
    }
}
