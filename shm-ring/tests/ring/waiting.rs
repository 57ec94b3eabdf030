//! Blocking pops and wait strategies, on the real futex.

use std::time::{Duration, Instant};

use shm_ring::{Options, Signal, WaitStrategy, Waiter};

use crate::child::{Child, Status, die};
use crate::kit::{TEST_TIMEOUT, poke, ring, segment, wait_for};

const STRATEGIES: [WaitStrategy; 3] = [WaitStrategy::Spin, WaitStrategy::Sleep, WaitStrategy::Adaptive];

#[test]
fn an_empty_ring_times_out_no_sooner_than_asked() {
    for strategy in STRATEGIES {
        let mut consumer = ring(Options::new(1)).1.consumer().unwrap();
        consumer.set_wait_strategy(strategy);
        let start = Instant::now();
        let timeout = Duration::from_millis(5);
        assert_eq!(consumer.pop_timeout(timeout), Ok(None));
        assert!(start.elapsed() >= timeout);
    }
}

/// If wake-ups were lost, each round would last until a sleeper looked by itself, and the test would time out.
#[test]
fn two_processes_wake_each_other() {
    for (strategy, rounds) in STRATEGIES.into_iter().zip([20, 500, 500]) {
        let channel = || {
            let (_, ring) = ring(Options::new(1));
            let mut consumer = ring.consumer().unwrap();
            consumer.set_wait_strategy(strategy);
            (ring.producer().unwrap(), consumer)
        };
        let (mut ping, mut pinged) = channel();
        let (mut pong, mut ponged) = channel();
        let mut echo = Child::fork(|| {
            for _ in 0..rounds {
                let value = pinged.pop_timeout(TEST_TIMEOUT).unwrap().unwrap();
                pong.push(value).unwrap();
            }
        });

        let deadline = Instant::now() + TEST_TIMEOUT;
        for round in 0..rounds {
            ping.push(round).unwrap();
            assert_eq!(ponged.pop_timeout(deadline.saturating_duration_since(Instant::now())), Ok(Some(round)));
        }
        assert_eq!(echo.wait(), Status::Exited(0));
    }
}

#[test]
fn a_sleeper_finds_a_value_whose_wake_up_never_came() {
    let (_, ring) = ring(Options::new(1));
    let mut consumer = ring.consumer().unwrap();
    let mut sleeper = Child::fork(|| assert_eq!(consumer.pop_timeout(Duration::MAX), Ok(Some(7))));
    wait_for("the consumer to fall asleep", || sleeper.is_asleep());
    ring.producer().unwrap().push_batch_quietly(&[7]).unwrap();
    wait_for("the value to be popped", || consumer.is_empty());
    assert_eq!(sleeper.wait(), Status::Exited(0));
}

#[test]
fn a_wait_past_its_deadline_looks_once_and_does_not_arm() {
    let signal = Signal::at(&segment(4), 0).unwrap();
    for strategy in STRATEGIES {
        let mut waiter = Waiter::new(strategy);
        let mut looks = 0;
        assert!(waiter.wait(&signal, Instant::now(), || true));
        assert!(!waiter.wait(&signal, Instant::now(), || {
            looks += 1;
            false
        }));
        assert_eq!(looks, 1);
        signal.notify_with(|| panic!("{strategy} armed the signal"));
    }
}

#[test]
fn a_slow_notifier_does_not_cancel_the_wake_up_that_a_dead_one_owes() {
    let signal = Signal::at(&segment(4), 0).unwrap();
    signal.arm();
    signal.notify_with(|| {
        signal.arm();
        let mut dead = Child::fork(|| signal.notify_with(die));
        assert_eq!(dead.wait(), Status::Killed(libc::SIGKILL));
    });
    let mut woken = false;
    signal.notify_with(|| woken = true);
    assert!(woken);
}

#[test]
fn garbage_in_a_signal_costs_at_most_one_wake_up() {
    let memory = segment(8);
    let signal = Signal::at(&memory, 0).unwrap();
    let wake_ups = || {
        let mut count = 0;
        for _ in 0..3 {
            signal.notify_with(|| count += 1);
        }
        count
    };
    for garbage in (0..8).chain(u32::MAX - 7..=u32::MAX).map(|half| u64::from(half) << 32 | u64::from(half)) {
        poke(&memory, 0, garbage);
        assert!(wake_ups() <= 1);
        poke(&memory, 0, garbage);
        assert!(signal.arm());
        assert_eq!(wake_ups(), 1);
    }
}

#[test]
fn a_wait_keeps_its_deadline_while_the_signal_is_overwritten() {
    let memory = segment(8);
    let signal = Signal::at(&memory, 0).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let scribble = || {
        poke(&memory, 0, rng.u64(..));
        false
    };
    assert!(!Waiter::new(WaitStrategy::Sleep).wait(&signal, Instant::now() + Duration::from_millis(5), scribble));
}

#[test]
fn strategies_parse_from_the_names_that_they_print() {
    for strategy in STRATEGIES {
        assert_eq!(strategy.to_string().parse::<WaitStrategy>().unwrap(), strategy);
    }
    assert!("yield".parse::<WaitStrategy>().unwrap_err().to_string().contains("spin, sleep or adaptive"));
}
