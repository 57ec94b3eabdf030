//! What the two threads do with a queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{array, hint, panic, thread};

use anyhow::{Result, ensure};
use net64_bench_kit::{Run, cores};

use super::checksum::Checksum;
use super::queues::{CAPACITY, Pop, Push, Queue, SharedQueue};
use crate::contest::Turn;

/// How many spin-loop hints a thread waits after a call that moved less than a batch. That decides how often it takes a
/// cache line from the other, and queues differ in what suits them. So each tries all, and keeps its best figure.
const PAUSES: [u32; 5] = [4, 16, 64, 256, 1024];

/// How many steps pass between readings of the clock, where each call and each hint is a step. Fewer would put the clock
/// into the figure; more would overrun a short turn.
const STEPS_PER_CLOCK_READING: u32 = 1024;

/// Measures a turn in which one thread pushes, and the other pops.
pub fn stream<Q: Queue, const BATCH: usize>(run: &Run) -> Result<Turn> {
    best_pause(run, |time, pause| {
        let (producer, consumer) = Q::create()?;
        let mut source = Source::<_, BATCH>::new(producer);
        let mut sink = Sink::<_, BATCH>::new(consumer);

        let elapsed = run_on_both_cores(run, time, &mut source, &mut sink, pause)?;
        checked_rate(source.checksum(), sink.drain()?, elapsed)
    })
}

/// Measures a turn in which each thread both pushes and pops, so that there are two producers and two consumers.
pub fn contended<Q: SharedQueue, const BATCH: usize>(run: &Run) -> Result<Turn> {
    best_pause(run, |time, pause| {
        let [first, second] = Q::create_twice()?;
        let mut first = SourceAndSink::<_, _, BATCH>::new(first);
        let mut second = SourceAndSink::<_, _, BATCH>::new(second);

        let elapsed = run_on_both_cores(run, time, &mut first, &mut second, pause)?;
        let pushed = first.source.checksum() + second.source.checksum();
        let popped = first.sink.drain()? + second.sink.drain()?;
        checked_rate(pushed, popped, elapsed)
    })
}

/// Divides a turn among the [`PAUSES`], and keeps the highest rate.
fn best_pause(run: &Run, rate: impl Fn(Duration, u32) -> Result<f64>) -> Result<Turn> {
    let time = run.round_time / PAUSES.len() as u32;
    Turn::measure(run, || {
        let mut best = 0.0;
        for pause in PAUSES {
            best = rate(time, pause)?.max(best);
        }
        Ok(best)
    })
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

    /// The checksum of all that has been pushed.
    fn checksum(&self) -> Checksum {
        Checksum::of_first(self.count)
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
    checksum: Checksum,
}

impl<C: Pop + Send, const BATCH: usize> Sink<C, BATCH> {
    fn new(consumer: C) -> Self {
        Self { consumer, values: [0; BATCH], checksum: Checksum::default() }
    }

    /// Takes what was left in the queue when the threads stopped, and returns the whole checksum.
    fn drain(&mut self) -> Result<Checksum> {
        for _ in 0..CAPACITY.div_ceil(BATCH) {
            self.step()?;
        }
        Ok(self.checksum)
    }
}

impl<C: Pop + Send, const BATCH: usize> Work for Sink<C, BATCH> {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let popped = self.consumer.pop(&mut self.values)?;
        self.checksum.record(&self.values[..popped]);
        Ok(popped == BATCH)
    }
}

/// Pushes and pops by turns.
struct SourceAndSink<P, C, const BATCH: usize> {
    source: Source<P, BATCH>,
    sink: Sink<C, BATCH>,
}

impl<P, C: Pop + Send, const BATCH: usize> SourceAndSink<P, C, BATCH> {
    fn new((producer, consumer): (P, C)) -> Self {
        Self { source: Source::new(producer), sink: Sink::new(consumer) }
    }
}

impl<P: Push + Send, C: Pop + Send, const BATCH: usize> Work for SourceAndSink<P, C, BATCH> {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let pushed_all = self.source.step()?;
        let popped_all = self.sink.step()?;
        Ok(pushed_all & popped_all)
    }
}

/// Repeats `on_client` on this thread and `on_server` on the server core, for about `time`. Returns how long both worked.
fn run_on_both_cores(
    run: &Run,
    time: Duration,
    on_client: &mut impl Work,
    on_server: &mut impl Work,
    pause: u32,
) -> Result<Duration> {
    let ready = AtomicBool::new(false);
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            cores::pin(None, run.cores.server)?;
            ready.store(true, Ordering::Relaxed);
            repeat(on_server, pause, || over.load(Ordering::Relaxed))
        });
        while !ready.load(Ordering::Relaxed) && !server.is_finished() {
            thread::yield_now();
        }

        let start = Instant::now();
        let outcome = repeat(on_client, pause, || start.elapsed() >= time);
        over.store(true, Ordering::Relaxed);
        let elapsed = start.elapsed();

        server.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        outcome?;
        Ok(elapsed)
    })
}

/// Returns millions of values a second. Fails unless what was pushed is what was popped.
fn checked_rate(pushed: Checksum, popped: Checksum, elapsed: Duration) -> Result<f64> {
    ensure!(pushed == popped && pushed.count > 0, "{pushed:?} went in, and {popped:?} came out");
    Ok(popped.count as f64 / elapsed.as_secs_f64() / 1e6)
}

#[inline(never)]
fn repeat(work: &mut impl Work, pause: u32, is_over: impl Fn() -> bool) -> Result<()> {
    while !is_over() {
        let mut steps = 0;
        while steps < STEPS_PER_CLOCK_READING {
            steps += 1;
            if !work.step()? {
                for _ in 0..pause {
                    hint::spin_loop();
                }
                steps += pause;
            }
        }
    }
    Ok(())
}
