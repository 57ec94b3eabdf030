//! Noticing a node that has made itself costly to wake.
//!
//! The kernel visits everything that waits on an eventfd or a futex, on the thread that wakes it. A node can put its
//! eventfd in hundreds of epolls, hundreds of times each, and so make one wake-up take a tenth of a second.
//!
//! The wall clock is cheap to read, but it also runs while the thread is preempted. So a slow wake-up only has the next
//! one timed by the thread's CPU clock, which takes system calls. That clock can include interrupts, so only an unbroken
//! run of costly wake-ups counts.

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};

use crate::time::{Nanos, SECOND};

/// A wake-up is costly from here on. An ordinary one takes a few microseconds.
const COSTLY: Nanos = 250_000;

/// How much a run of costly wake-ups may take in all.
const MAX_RUN: Nanos = 20_000_000;

/// The most that one wake-up adds to its run, so that no single accident ends a node.
const MAX_COUNTED: Nanos = MAX_RUN / 4;

/// The cost of one way of waking a node. Threads that race may lose each other's counts, which only delays the verdict.
#[derive(Default)]
pub(super) struct WakeCost {
    /// The CPU time of the present run of costly wake-ups, or zero if the last wake-up was cheap.
    run: AtomicU64,
}

impl WakeCost {
    /// Whether the node has cost too much. It is then never woken in this way again.
    #[inline]
    pub(super) fn is_excessive(&self) -> bool {
        self.run.load(Ordering::Relaxed) > MAX_RUN
    }

    /// Calls `wake` and counts its cost, unless the cost is already excessive.
    pub(super) fn measure(&self, wake: impl FnOnce()) {
        self.measure_by(read_clock, wake);
    }

    fn measure_by(&self, read: impl Fn(ClockId) -> Nanos, wake: impl FnOnce()) {
        let run = self.run.load(Ordering::Relaxed);
        if run > MAX_RUN {
            return;
        }
        let clock = if run == 0 { ClockId::Monotonic } else { ClockId::ThreadCPUTime };
        let start = read(clock);
        wake();
        let cost = read(clock).saturating_sub(start);

        let longer_run = match run {
            _ if cost < COSTLY => 0,
            // The wall clock proves nothing, so this only starts the run.
            0 => 1,
            _ => run + cost.min(MAX_COUNTED),
        };
        if longer_run != run {
            _ = self.run.compare_exchange(run, longer_run, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}

fn read_clock(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec.cast_unsigned() * SECOND + time.tv_nsec as Nanos
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Returns how many of 1,000 wake-ups are made, if they take these times by the wall and CPU clocks in turn.
    fn wake_ups_made(times: &[(Nanos, Nanos)]) -> usize {
        let cost = WakeCost::default();
        let (wall_clock, cpu_clock) = (Cell::new(0), Cell::new(0));
        let read = |clock| if clock == ClockId::Monotonic { wall_clock.get() } else { cpu_clock.get() };
        let mut made = 0;
        for (wall_time, cpu_time) in times.iter().cycle().take(1000) {
            cost.measure_by(read, || {
                wall_clock.set(wall_clock.get() + wall_time);
                cpu_clock.set(cpu_clock.get() + cpu_time);
                made += 1;
            });
        }
        assert_eq!(cost.is_excessive(), made < 1000);
        made
    }

    #[test]
    fn preemption_and_accidents_are_not_held_against_a_node() {
        assert_eq!(wake_ups_made(&[(SECOND, 5_000)]), 1000);
        assert_eq!(wake_ups_made(&[(SECOND, SECOND), (SECOND, SECOND), (SECOND, SECOND), (5_000, 5_000)]), 1000);
    }

    #[test]
    fn a_run_of_costly_wake_ups_ends_them() {
        assert_eq!(wake_ups_made(&[(SECOND, SECOND)]), 5);
        assert_eq!(wake_ups_made(&[(COSTLY, COSTLY)]), 81);
    }
}
