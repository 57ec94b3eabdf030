//! What the two threads do with a queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{array, hint, panic, thread};

use anyhow::{Result, ensure};
use net64_bench_kit::{Run, cores};

use super::queues::{CAPACITY, Pop, Push, Queue, SharedQueue};
use super::tally::Tally;
use crate::contest::Turn;

/// How many spin-loop hints a thread waits after a call that moved less than a batch. That decides how often it takes a
/// cache line from the other, and queues differ in what suits them. So each tries all, and keeps its best figure.
const PAUSES: [u32; 5] = [4, 16, 64, 256, 1024];

/// Calls and hints together. Fewer would put the clock into the figure; more would overrun a short turn.
const STEPS_PER_CLOCK_READING: u32 = 1024;

/// One thread pushes, and the other pops.
pub fn stream<Q: Queue, const BATCH: usize>(run: &Run) -> Result<Turn> {
    best_pause(run, |time, pause| {
        let (producer, consumer) = Q::create()?;
        let (mut source, mut sink) = (Source::<_, BATCH>::new(producer), Sink::<_, BATCH>::new(consumer));
        let race = Race::run(run, time, &mut source, &mut sink, pause)?;
        race.rate(Tally::of_first(source.count), sink.drain()?)
    })
}

/// Each thread pushes and pops by turns, so that there are two producers and two consumers.
pub fn contended<Q: SharedQueue, const BATCH: usize>(run: &Run) -> Result<Turn> {
    best_pause(run, |time, pause| {
        let [mut here, mut there] = Q::create_twice()?
            .map(|(producer, consumer)| (Source::<_, BATCH>::new(producer), Sink::<_, BATCH>::new(consumer)));
        let race = Race::run(run, time, &mut here, &mut there, pause)?;
        race.rate(Tally::of_first(here.0.count) + Tally::of_first(there.0.count), here.1.drain()? + there.1.drain()?)
    })
}

fn best_pause(run: &Run, rate: impl Fn(Duration, u32) -> Result<f64>) -> Result<Turn> {
    let time = run.round_time / PAUSES.len() as u32;
    Turn::measure(run, || PAUSES.iter().try_fold(0.0, |best, &pause| Ok(rate(time, pause)?.max(best))))
}

/// What one thread does again and again.
trait Work: Send {
    /// Returns whether the queue took or gave a whole batch.
    fn step(&mut self) -> Result<bool>;
}

/// Pushes the numbers from zero up. It is aligned so as to share no cache line with the other thread's work.
#[repr(align(128))]
struct Source<P, const BATCH: usize> {
    producer: P,
    count: u64,
}

impl<P, const BATCH: usize> Source<P, BATCH> {
    fn new(producer: P) -> Self {
        Self { producer, count: 0 }
    }
}

impl<P: Push + Send, const BATCH: usize> Work for Source<P, BATCH> {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let values: [u32; BATCH] = array::from_fn(|index| (self.count as u32).wrapping_add(index as u32));
        let pushed = self.producer.push(&values)?;
        self.count += pushed as u64;
        Ok(pushed == BATCH)
    }
}

/// Pops, and adds up what it gets.
#[repr(align(128))]
struct Sink<C, const BATCH: usize> {
    consumer: C,
    values: [u32; BATCH],
    tally: Tally,
}

impl<C: Pop + Send, const BATCH: usize> Sink<C, BATCH> {
    fn new(consumer: C) -> Self {
        Self { consumer, values: [0; BATCH], tally: Tally::default() }
    }

    /// Takes what was left in the queue when the race ended, and returns the whole tally.
    fn drain(&mut self) -> Result<Tally> {
        for _ in 0..CAPACITY.div_ceil(BATCH) {
            self.step()?;
        }
        Ok(self.tally)
    }
}

impl<C: Pop + Send, const BATCH: usize> Work for Sink<C, BATCH> {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let popped = self.consumer.pop(&mut self.values)?;
        self.tally.record(&self.values[..popped]);
        Ok(popped == BATCH)
    }
}

impl<A: Work, B: Work> Work for (A, B) {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        Ok(self.0.step()? & self.1.step()?)
    }
}

/// A stretch of time in which both cores worked.
struct Race(Duration);

impl Race {
    fn run(run: &Run, time: Duration, here: &mut impl Work, there: &mut impl Work, pause: u32) -> Result<Self> {
        let (ready, over) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                cores::pin(None, run.cores.server)?;
                ready.store(true, Ordering::Relaxed);
                repeat(there, pause, || over.load(Ordering::Relaxed))
            });
            while !ready.load(Ordering::Relaxed) && !other.is_finished() {
                thread::yield_now();
            }
            let start = Instant::now();
            let outcome = repeat(here, pause, || start.elapsed() >= time);
            over.store(true, Ordering::Relaxed);
            let race = Self(start.elapsed());
            other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)).and(outcome).map(|()| race)
        })
    }

    fn rate(self, pushed: Tally, popped: Tally) -> Result<f64> {
        ensure!(pushed == popped && pushed.count > 0, "{pushed:?} went in, and {popped:?} came out");
        Ok(popped.count as f64 / self.0.as_secs_f64() / 1e6)
    }
}

#[inline(never)]
fn repeat(work: &mut impl Work, pause: u32, is_over: impl Fn() -> bool) -> Result<()> {
    while !is_over() {
        let mut steps = 0;
        while steps < STEPS_PER_CLOCK_READING {
            steps += 1;
            if !work.step()? {
                (0..pause).for_each(|_| hint::spin_loop());
                steps += pause;
            }
        }
    }
    Ok(())
}
