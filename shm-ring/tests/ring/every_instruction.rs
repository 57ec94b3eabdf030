//! A real process is halted after each machine instruction in turn, and then either killed or let go on.

use shm_ring::{Consumer, Options, Producer, Signal};

use crate::child::Child;
use crate::kit::{drain, peek, poke, ring_at, segment};

const CAPACITY: usize = 4;
/// The last slot of a lap, so that the victim's batch wraps around.
const START: u64 = CAPACITY as u64 - 1;

/// Calls `trial` with 0, 1, 2... until it returns `None` because its victim had fewer instructions than that.
fn for_each_instruction(mut trial: impl FnMut(usize) -> Option<()>) {
    let mut instructions = 0;
    while trial(instructions).is_some() {
        instructions += 1;
    }
    assert!(instructions > 10, "the victim did no work");
}

/// Runs `work` in a child, and halts that after so many instructions. Returns `None` if the child ended sooner.
fn halt_after(instructions: usize, work: impl FnOnce()) -> Option<Child> {
    let mut victim = Child::fork_traced(work);
    for _ in 0..instructions {
        if !victim.step() {
            return None;
        }
    }
    Some(victim)
}

/// Shows that an empty ring works to its full capacity.
fn run_laps(producer: &mut Producer, consumer: &mut Consumer) {
    for lap in [[10, 11, 12, 13], [14, 15, 16, 17]] {
        assert_eq!(producer.push_batch(&lap), Ok(CAPACITY));
        assert_eq!(drain(consumer), lap);
    }
}

#[test]
fn a_producer_killed_anywhere_leaves_a_prefix_and_a_working_ring() {
    for options in [Options::new(CAPACITY), Options::new(CAPACITY).exclusive_producer()] {
        let mut prefixes = Vec::new();
        for_each_instruction(|instructions| {
            let (_, ring) = ring_at(options, START);
            let mut dying = ring.producer().unwrap();
            halt_after(instructions, || assert_eq!(dying.push_batch(&[1, 2]), Ok(2)))?.kill();

            let mut replacement = ring.take_over_producer();
            let mut consumer = ring.consumer().unwrap();
            replacement.push(9).unwrap();
            prefixes.push(drain(&mut consumer));
            run_laps(&mut replacement, &mut consumer);
            Some(())
        });
        prefixes.dedup();
        assert_eq!(prefixes, [&[9][..], &[1, 9], &[1, 2, 9]]);
    }
}

#[test]
fn a_producer_killed_anywhere_in_a_run_of_pairs_leaves_no_gap() {
    const BATCH: [u32; 3] = [1, 2, 3];
    for start in [0, 1] {
        for_each_instruction(|instructions| {
            let (_, ring) = ring_at(Options::new(CAPACITY), start);
            let mut dying = ring.producer().unwrap();
            let mut producer = ring.producer().unwrap();
            halt_after(instructions, || assert_eq!(dying.push_batch(&BATCH), Ok(3)))?.kill();

            let mut consumer = ring.consumer().unwrap();
            producer.push(9).unwrap();
            let mut popped = drain(&mut consumer);
            assert_eq!(popped.pop(), Some(9));
            assert!(BATCH.starts_with(&popped), "{popped:?}");
            run_laps(&mut producer, &mut consumer);
            Some(())
        });
    }
}

#[test]
fn a_producer_stopped_anywhere_overwrites_nothing_that_came_meanwhile() {
    for (batch, rivals) in [(&[1][..], &[8][..]), (&[1, 2], &[8]), (&[1, 2], &[8, 9])] {
        for_each_instruction(|instructions| {
            let (_, ring) = ring_at(Options::new(CAPACITY), 0);
            let mut slow = ring.producer().unwrap();
            let mut producer = ring.producer().unwrap();
            let victim = halt_after(instructions, || assert_eq!(slow.push_batch(batch), Ok(batch.len())))?;
            assert_eq!(producer.push_batch(rivals), Ok(rivals.len()));
            victim.finish();

            let popped = drain(&mut ring.consumer().unwrap());
            let (ours, theirs): (Vec<u32>, Vec<u32>) = popped.iter().partition(|value| batch.contains(value));
            assert_eq!((&ours[..], &theirs[..]), (batch, rivals));
            Some(())
        });
    }
}

#[test]
fn a_single_attempt_that_loses_its_race_takes_nothing() {
    let mut outcomes = Vec::new();
    for_each_instruction(|instructions| {
        let (_, ring) = ring_at(Options::new(CAPACITY), START);
        let mut slow = ring.consumer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let report = segment(8);
        ring.producer().unwrap().push_batch(&[1, 2, 3]).unwrap();
        let victim = halt_after(instructions, || poke(&report, 0, slow.pop_batch_once(&mut [0; 2]).unwrap() as u64))?;

        let first = consumer.pop().unwrap().unwrap();
        victim.finish();
        outcomes.push((first, peek(&report, 0), drain(&mut consumer)));
        Some(())
    });
    outcomes.dedup();
    assert_eq!(outcomes, [(1, 2, vec![]), (1, 0, vec![2, 3]), (3, 2, vec![])]);
}

#[test]
fn a_consumer_killed_anywhere_takes_its_whole_batch_or_nothing() {
    for options in [Options::new(CAPACITY), Options::new(CAPACITY).exclusive_consumer()] {
        let mut remainders = Vec::new();
        for_each_instruction(|instructions| {
            let (_, ring) = ring_at(options, START);
            let mut producer = ring.producer().unwrap();
            let mut dying = ring.consumer().unwrap();
            producer.push_batch(&[1, 2, 3]).unwrap();
            halt_after(instructions, || assert_eq!(dying.pop_batch(&mut [0; 2]), Ok(2)))?.kill();

            let mut replacement = ring.take_over_consumer();
            remainders.push(drain(&mut replacement));
            run_laps(&mut producer, &mut replacement);
            Some(())
        });
        remainders.dedup();
        assert_eq!(remainders, [&[1, 2, 3][..], &[3]]);
    }
}

#[test]
fn a_producer_stopped_anywhere_can_be_lapped_and_then_finish() {
    // Across the end of a lap, as a pair, and alone.
    for (start, batch) in [(START, &[1, 2][..]), (0, &[1, 2]), (0, &[1])] {
        for_each_instruction(|instructions| {
            let (_, ring) = ring_at(Options::new(CAPACITY), start);
            let mut slow = ring.producer().unwrap();
            let mut producer = ring.producer().unwrap();
            let mut consumer = ring.consumer().unwrap();
            let victim = halt_after(instructions, || assert_eq!(slow.push_batch(batch), Ok(batch.len())))?;

            let mut popped = drain(&mut consumer);
            run_laps(&mut producer, &mut consumer);
            victim.finish();
            popped.extend(drain(&mut consumer));
            assert_eq!(popped, batch);
            run_laps(&mut producer, &mut consumer);
            Some(())
        });
    }
}

#[test]
fn a_consumer_stopped_anywhere_can_be_lapped_and_repeats_nothing() {
    for_each_instruction(|instructions| {
        let (_, ring) = ring_at(Options::new(CAPACITY), START);
        let mut slow = ring.consumer().unwrap();
        let mut consumer = ring.consumer().unwrap();
        let mut producer = ring.producer().unwrap();
        let report = segment(8);
        producer.push(1).unwrap();
        let victim = halt_after(instructions, || poke(&report, 0, slow.pop().unwrap().unwrap().into()))?;

        let mut popped = drain(&mut consumer);
        run_laps(&mut producer, &mut consumer);
        producer.push(2).unwrap();
        victim.finish();
        popped.push(peek(&report, 0) as u32);
        popped.extend(drain(&mut consumer));
        assert_eq!(popped, [1, 2]);
        Some(())
    });
}

#[test]
fn a_notifier_halted_anywhere_costs_no_sleeper_its_wake_up() {
    const WOKEN: usize = 8;
    for_each_instruction(|instructions| {
        let shared = segment(16);
        let signal = Signal::at(&shared, 0).unwrap();
        let notify = || signal.notify_with(|| poke(&shared, WOKEN, 1));
        signal.arm();
        let victim = halt_after(instructions, notify)?;
        notify();
        assert_eq!(peek(&shared, WOKEN), 1);

        // The sleeper goes back to sleep, and the victim's late steps must not disarm it.
        signal.arm();
        poke(&shared, WOKEN, 0);
        victim.finish();
        notify();
        assert_eq!(peek(&shared, WOKEN), 1);
        Some(())
    });
}
