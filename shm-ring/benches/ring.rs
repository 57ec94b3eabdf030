//! What the ring costs: on one thread, streaming between two, and for a round trip.
//!
//! Threads stand in for processes, since both see the same cache lines. Those benchmarks spin, and need two idle cores.

use std::hint::{self, black_box};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use shm_ring::{Consumer, Options, Producer, Ring, Segment, WaitStrategy};

const SHARED: Options = Options::new(4096);
const EXCLUSIVE: Options = SHARED.exclusive_producer().exclusive_consumer();
const KINDS: [(&str, Options); 2] = [("shared", SHARED), ("exclusive", EXCLUSIVE)];
const BATCHES: [usize; 3] = [1, 32, 256];

fn handles(options: Options) -> (Producer, Consumer) {
    let (segment, _) = Segment::anonymous("bench", options.segment_len()).unwrap();
    let ring = Ring::create_in(&segment, 0, options).unwrap();
    (ring.producer().unwrap(), ring.consumer().unwrap())
}

/// Times `timed` while `background` runs on another thread.
fn time_beside(background: impl FnOnce() + Send, timed: impl FnOnce()) -> Duration {
    thread::scope(|scope| {
        scope.spawn(background);
        let start = Instant::now();
        timed();
        start.elapsed()
    })
}

fn spin_until(mut done: impl FnMut() -> bool) {
    while !done() {
        hint::spin_loop();
    }
}

/// Measures the instructions alone: on one thread, no cache line moves between cores.
fn one_thread(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("one_thread");
    for (kind, options) in KINDS {
        let (mut producer, mut consumer) = handles(options);
        group.throughput(Throughput::Elements(1));
        group.bench_function(BenchmarkId::new(kind, "push_and_pop"), |bencher| {
            bencher.iter(|| (producer.push(black_box(7)), consumer.pop()));
        });
        for batch in BATCHES {
            let mut values = vec![7; batch];
            group.throughput(Throughput::Elements(batch as u64));
            group.bench_function(BenchmarkId::new(kind, format!("quiet_batch_of_{batch}")), |bencher| {
                bencher.iter(|| (producer.push_batch_quietly(black_box(&values)), consumer.pop_batch(&mut values)));
            });
        }
    }
}

fn stream(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("stream");
    for (kind, options) in KINDS {
        for batch in BATCHES {
            let (mut producer, mut consumer) = handles(options);
            let sent = vec![7; batch];
            let mut received = vec![0; batch];
            group.throughput(Throughput::Elements(batch as u64));
            group.bench_function(BenchmarkId::new(kind, batch), |bencher| {
                bencher.iter_custom(|batches| {
                    let total = batches as usize * batch;
                    time_beside(
                        || transfer(total, |left| producer.push_batch(&sent[..left.min(batch)]).unwrap()),
                        || transfer(total, |_| consumer.pop_batch(&mut received).unwrap()),
                    )
                });
            });
        }
    }
}

/// Calls `move_some` with the number of values left, until it has moved them all.
fn transfer(mut left: usize, mut move_some: impl FnMut(usize) -> usize) {
    while left > 0 {
        match move_some(left) {
            0 => hint::spin_loop(),
            moved => left -= moved,
        }
    }
}

fn round_trip(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("round_trip");
    group.bench_function("bare_cache_line", |bencher| bencher.iter_custom(bare_round_trips));
    for (kind, options) in KINDS {
        for strategy in [WaitStrategy::Spin, WaitStrategy::Adaptive, WaitStrategy::Sleep] {
            let (mut ping, mut pinged) = handles(options);
            let (mut pong, mut ponged) = handles(options);
            pinged.set_wait_strategy(strategy);
            ponged.set_wait_strategy(strategy);
            let next = |consumer: &mut Consumer| consumer.pop_timeout(Duration::MAX).unwrap().unwrap();
            group.bench_function(BenchmarkId::new(kind, strategy), |bencher| {
                bencher.iter_custom(|trips| {
                    time_beside(
                        || {
                            for _ in 0..trips {
                                pong.push(next(&mut pinged)).unwrap();
                            }
                        },
                        || {
                            for _ in 0..trips {
                                ping.push(7).unwrap();
                                next(&mut ponged);
                            }
                        },
                    )
                });
            });
        }
    }
}

/// Times the least that a round trip can take: one word each way, with no ring.
fn bare_round_trips(trips: u64) -> Duration {
    let (segment, _) = Segment::anonymous("bench", 256).unwrap();
    let ping = segment.atomic_u64(0).unwrap();
    let pong = segment.atomic_u64(128).unwrap();
    time_beside(
        || {
            for trip in 1..=trips {
                spin_until(|| ping.load(Acquire) == trip);
                pong.store(trip, Release);
            }
        },
        || {
            for trip in 1..=trips {
                ping.store(trip, Release);
                spin_until(|| pong.load(Acquire) == trip);
            }
        },
    )
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    one_thread(&mut criterion);
    stream(&mut criterion);
    round_trip(&mut criterion);
    criterion.final_summary();
}
