//! No wake-up is lost. The modelled futex never times out, so loom reports a lost one as a deadlock.

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::os::AtomicU32;
use super::{every_kind, explore, never, ring};
use crate::{Consumer, Options, Ring, Segment, Signal, WaitStrategy, Waiter};

pub(super) fn sleeper(ring: &Ring) -> Consumer {
    let mut consumer = ring.consumer().unwrap();
    consumer.set_wait_strategy(WaitStrategy::Sleep);
    consumer
}

pub(super) fn pop_blocking(consumer: &mut Consumer) -> u32 {
    consumer.pop_timeout(Duration::MAX).unwrap().unwrap()
}

#[test]
fn a_sleeper_is_woken_for_each_push() {
    for options in every_kind(2) {
        explore(3, move || {
            let ring = ring(options);
            let mut producer = ring.producer().unwrap();
            let mut consumer = sleeper(&ring);
            thread::spawn(move || {
                producer.push(1).unwrap();
                producer.push_batch(&[2]).unwrap();
            });
            assert_eq!([pop_blocking(&mut consumer), pop_blocking(&mut consumer)], [1, 2]);
        });
    }
}

#[test]
fn a_sleeper_is_woken_by_each_of_two_producers() {
    explore(3, || {
        let ring = ring(Options::new(2).exclusive_consumer());
        let mut consumer = sleeper(&ring);
        for (mut producer, value) in [1, 2].map(|value| (ring.producer().unwrap(), value)) {
            thread::spawn(move || producer.push(value).unwrap());
        }
        assert_eq!(pop_blocking(&mut consumer) + pop_blocking(&mut consumer), 3);
    });
}

#[test]
fn two_sleepers_are_both_woken() {
    explore(2, || {
        let ring = ring(Options::new(2).exclusive_producer());
        let mut producer = ring.producer().unwrap();
        let sleepers = [sleeper(&ring), sleeper(&ring)].map(|mut one| thread::spawn(move || pop_blocking(&mut one)));
        producer.push(1).unwrap();
        producer.push(2).unwrap();
        assert_eq!(sleepers.map(|sleeper| sleeper.join().unwrap()).iter().sum::<u32>(), 3);
    });
}

#[test]
fn a_sleeper_that_arms_late_does_not_hide_a_wake_up_from_another() {
    explore(3, || {
        let signal = Signal::at(&Segment::default(), 0).unwrap();
        let ring = ring(Options::new(1).exclusive_producer().exclusive_consumer());
        let mut producer = ring.producer().unwrap();
        let consumer = ring.consumer().unwrap();
        let notifier = signal.clone();
        let late_sleeper = signal.clone();
        thread::spawn(move || {
            producer.push_batch_quietly(&[1]).unwrap();
            notifier.notify();
            late_sleeper.arm();
        });
        assert!(Waiter::new(WaitStrategy::Sleep).wait(&signal, never(), || !consumer.is_empty()));
    });
}

/// Makes two rings behind one signal, and returns their consumers. For each ring, a thread pushes quietly and then calls
/// `notify`.
fn two_quiet_producers(signal: &Signal, notify: impl Fn(&Signal) + Clone + 'static) -> [Consumer; 2] {
    let rings = [(); 2].map(|()| ring(Options::new(1).exclusive_producer().exclusive_consumer()));
    let consumers = rings.each_ref().map(|ring| ring.consumer().unwrap());
    for mut producer in rings.map(|ring| ring.producer().unwrap()) {
        let signal = signal.clone();
        let notify = notify.clone();
        thread::spawn(move || {
            producer.push_batch_quietly(&[1]).unwrap();
            notify(&signal);
        });
    }
    consumers
}

#[test]
fn one_signal_serves_two_rings_whatever_it_held_at_first() {
    for garbage in u32::MAX - 3..=u32::MAX {
        explore(2, move || {
            let segment = Segment::default();
            segment.view::<AtomicU32>(0).unwrap().store(garbage, Ordering::Relaxed);
            let signal = Signal::at(&segment, 0).unwrap();
            let consumers = two_quiet_producers(&signal, Signal::notify);
            let both_arrived = || consumers.iter().all(|consumer| !consumer.is_empty());
            assert!(Waiter::new(WaitStrategy::Sleep).wait(&signal, never(), both_arrived));
        });
    }
}

#[derive(Default)]
struct EventFd {
    readable: Mutex<bool>,
    pollers: Condvar,
}

impl EventFd {
    fn write(&self) {
        *self.readable.lock().unwrap() = true;
        self.pollers.notify_all();
    }

    fn poll_and_drain(&self) {
        let mut readable = self.readable.lock().unwrap();
        while !*readable {
            readable = self.pollers.wait(readable).unwrap();
        }
        *readable = false;
    }
}

#[test]
fn a_sleeper_in_epoll_is_woken_through_an_eventfd() {
    explore(3, || {
        let signal = Signal::at(&Segment::default(), 0).unwrap();
        let event = Rc::new(EventFd::default());
        let written = event.clone();
        let consumers = two_quiet_producers(&signal, move |signal| signal.notify_with(|| written.write()));
        loop {
            assert!(signal.arm(), "an only sleeper can always arm");
            if consumers.iter().all(|consumer| !consumer.is_empty()) {
                break;
            }
            event.poll_and_drain();
        }
    });
}
