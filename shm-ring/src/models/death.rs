//! A participant dies after each of its steps in turn, and the others carry on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use loom::thread::{self, JoinHandle};

use super::os::run_until_killed;
use super::waking::{pop_blocking, sleeper};
use super::{assert_empty_and_usable, explore, pop, ring};
use crate::Options;

/// When the victim dies, and whether it has done so in any interleaving.
#[derive(Clone)]
struct Death {
    steps: u32,
    ever_died: Arc<AtomicBool>,
}

impl Death {
    /// Starts the victim. Its thread returns `None` if it died before the end of `work`.
    fn spawn<T: 'static>(&self, work: impl FnOnce() -> T + 'static) -> JoinHandle<Option<T>> {
        let death = self.clone();
        thread::spawn(move || {
            let outcome = run_until_killed(death.steps, work);
            death.ever_died.fetch_or(outcome.is_none(), Ordering::Relaxed);
            outcome
        })
    }
}

/// Gives the victim one more step each time, until it finishes in every interleaving.
fn explore_each_death(preemptions: usize, model: fn(&Death)) {
    for steps in 0.. {
        let ever_died = Arc::new(AtomicBool::new(false));
        let death = Death { steps, ever_died: ever_died.clone() };
        explore(preemptions, move || model(&death));
        if !ever_died.load(Ordering::Relaxed) {
            assert!(steps > 1, "the victim did no work");
            break;
        }
    }
}

#[test]
fn a_dead_producer_leaves_a_prefix_and_blocks_nobody() {
    explore_each_death(2, |death| {
        let ring = ring(Options::new(4));
        let mut dying = ring.producer().unwrap();
        let mut producer = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let victim = death.spawn(move || dying.push_batch_quietly(&[1, 2]).unwrap());
        let survivor = thread::spawn(move || (producer.push_batch_quietly(&[9]), producer));
        let mut popped = pop(&mut consumer, 2);

        // The survivor's value is there to be popped whether or not the victim ever runs again.
        let (pushed, mut producer) = survivor.join().unwrap();
        assert_eq!(pushed, Ok(1));
        popped.extend(pop(&mut consumer, 4));
        assert_eq!(popped.extract_if(.., |value| *value == 9).count(), 1);

        let finished = victim.join().unwrap().is_some();
        popped.extend(pop(&mut consumer, 4));
        assert!(if finished { popped == [1, 2] } else { [1, 2].starts_with(&popped) }, "{popped:?}");
        assert_empty_and_usable(&ring, &mut producer, &mut consumer);
    });
}

#[test]
fn a_dead_consumer_takes_a_whole_batch_or_nothing() {
    explore_each_death(2, |death| {
        let ring = ring(Options::new(2));
        let mut dying = ring.consumer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let mut producer = ring.producer().unwrap();
        producer.push_batch_quietly(&[1, 2]).unwrap();
        let victim = death.spawn(move || pop(&mut dying, 2));
        let survivor = thread::spawn(move || (pop(&mut consumer, 1), consumer));
        let writer = thread::spawn(move || (2 + producer.push_batch_quietly(&[3]).unwrap(), producer));

        // Taking the batch is a pop's last step, so a victim that died took nothing.
        let (mut popped, mut consumer) = survivor.join().unwrap();
        popped.extend(victim.join().unwrap().unwrap_or_default());
        let (pushed, mut producer) = writer.join().unwrap();
        popped.extend(pop(&mut consumer, 2));
        popped.sort_unstable();
        assert_eq!(popped, [1, 2, 3][..pushed]);
        assert_empty_and_usable(&ring, &mut producer, &mut consumer);
    });
}

#[test]
fn the_replacement_for_a_dead_exclusive_producer_goes_on_after_its_last_value() {
    explore_each_death(3, |death| {
        let ring = ring(Options::new(2).exclusive_producer().exclusive_consumer());
        let mut dying = ring.producer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let victim = death.spawn(move || dying.push_batch(&[1, 2]).unwrap());
        let reader = thread::spawn(move || (pop(&mut consumer, 2), consumer));

        let finished = victim.join().unwrap().is_some();
        assert_eq!(ring.producer().is_ok(), finished);
        let mut replacement = ring.take_over_producer();
        let pushed = replacement.push(9).is_ok();

        let (mut popped, mut consumer) = reader.join().unwrap();
        popped.extend(pop(&mut consumer, 2));
        assert_eq!(popped.pop_if(|last| *last == 9).is_some(), pushed);
        assert!([1, 2].starts_with(&popped) && (popped.len() == 2 || pushed && !finished), "{popped:?}");
        assert_empty_and_usable(&ring, &mut replacement, &mut consumer);
    });
}

#[test]
fn the_replacement_for_a_dead_exclusive_consumer_repeats_nothing() {
    explore_each_death(3, |death| {
        let ring = ring(Options::new(2).exclusive_producer().exclusive_consumer());
        let mut producer = ring.producer().unwrap();
        let mut dying = ring.consumer().unwrap();
        producer.push_batch_quietly(&[1, 2]).unwrap();
        let victim = death.spawn(move || (pop(&mut dying, 2), dying));
        let writer = thread::spawn(move || (producer.push_batch_quietly(&[3]).unwrap(), producer));

        let mut popped = victim.join().unwrap().map(|(popped, _)| popped).unwrap_or_default();
        let mut replacement = ring.take_over_consumer();
        popped.extend(pop(&mut replacement, 2));

        let (pushed, mut producer) = writer.join().unwrap();
        popped.extend(pop(&mut replacement, 2));
        assert_eq!(popped, [1, 2, 3][..2 + pushed]);
        assert_empty_and_usable(&ring, &mut producer, &mut replacement);
    });
}

#[test]
fn a_notifier_that_dies_mid_wake_does_not_silence_the_next() {
    explore_each_death(2, |death| {
        let ring = ring(Options::new(2).exclusive_consumer());
        let mut dying = ring.producer().unwrap();
        let mut producer = ring.producer().unwrap();
        let mut consumer = sleeper(&ring);
        death.spawn(move || dying.push(1).unwrap());
        thread::spawn(move || producer.push(9).unwrap());
        let first = pop_blocking(&mut consumer);
        assert!(first == 9 || first == 1 && pop_blocking(&mut consumer) == 9);
    });
}

#[test]
fn a_sleeper_that_dies_does_not_keep_another_asleep() {
    explore_each_death(2, |death| {
        let ring = ring(Options::new(2).exclusive_producer());
        let mut dying = sleeper(&ring);
        let mut consumer = sleeper(&ring);
        let mut producer = ring.producer().unwrap();
        let victim = death.spawn(move || pop_blocking(&mut dying));
        thread::spawn(move || producer.push_batch(&[1, 2]).unwrap());
        assert_ne!(Some(pop_blocking(&mut consumer)), victim.join().unwrap());
    });
}
