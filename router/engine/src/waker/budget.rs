//! How much of the receive loops' time one user's wake-ups may take.
//!
//! The kernel visits everything that waits on an eventfd or a futex, on the thread that wakes it. A node can put its
//! eventfd in hundreds of epolls, hundreds of times each, and so make one wake-up take a tenth of a second.
//!
//! A costly wake-up puts its user in debt, which time pays off. The debt grows with the square of the cost, so the longer
//! a stall is, the smaller is the share of a loop's time that such stalls can take:
//!
//! | a wake-up of | adds a debt of | so they take at most |
//! |---|---|---|
//! | 100 µs | 1 ms | 10% |
//! | 1 ms | 100 ms | 1% |
//! | 10 ms | 10 s | 0.1% |

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};

use crate::time::{Nanos, SECOND};

/// A wake-up is costly from here on. An ordinary one takes a few microseconds.
const COSTLY: Nanos = 50_000;

/// A wake-up's debt is the square of its cost, divided by this.
const DEBT_SCALE: Nanos = 10_000;

/// The debt that a user may have. An interrupt that falls in a wake-up can count as its cost, and is forgiven this way.
const ALLOWED_DEBT: Nanos = SECOND / 10;

const MAX_DEBT: Nanos = 600 * SECOND;

#[derive(Default)]
pub(super) struct WakeBudget {
    /// When the debt will have been paid off, on the monotonic clock.
    paid_at: AtomicU64,
}

impl WakeBudget {
    /// Calls `wake` and charges its cost. Returns `false` if that overdraws the budget.
    pub(super) fn charge(&self, wake: impl FnOnce()) -> bool {
        self.charge_by(read_clock, wake)
    }

    /// Returns how long it will be until the budget is no longer overdrawn.
    pub(super) fn overdrawn_for(&self) -> Nanos {
        self.paid_at.load(Ordering::Relaxed).saturating_sub(read_clock(ClockId::Monotonic) + ALLOWED_DEBT)
    }

    fn charge_by(&self, read: impl Fn(ClockId) -> Nanos, wake: impl FnOnce()) -> bool {
        // The wall clock also runs while the thread is preempted, so only the CPU clock can show a cost. Reading that is
        // a system call, which the wall clock saves after a wake-up that was quick.
        let cpu_start = read(ClockId::ThreadCPUTime);
        let start = read(ClockId::Monotonic);
        wake();
        let now = read(ClockId::Monotonic);
        if now.saturating_sub(start) < COSTLY {
            return true;
        }
        let cost = read(ClockId::ThreadCPUTime).saturating_sub(cpu_start);
        if cost < COSTLY {
            return true;
        }

        let debt = cost.saturating_mul(cost) / DEBT_SCALE;
        let add_debt = |paid_at: Nanos| (paid_at.max(now) + debt).min(now + MAX_DEBT);
        add_debt(self.paid_at.update(Ordering::Relaxed, Ordering::Relaxed, add_debt)) <= now + ALLOWED_DEBT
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

    /// Returns how many of 10,000 wake-ups are within the budget, if they take these times by the wall and CPU clocks in
    /// turn.
    fn within_budget(times: &[(Nanos, Nanos)]) -> usize {
        let budget = WakeBudget::default();
        let (wall_clock, cpu_clock) = (Cell::new(0), Cell::new(0));
        let read = |clock| if clock == ClockId::Monotonic { wall_clock.get() } else { cpu_clock.get() };
        let is_within = |(wall_time, cpu_time): &&(Nanos, Nanos)| {
            budget.charge_by(read, || {
                wall_clock.set(wall_clock.get() + wall_time);
                cpu_clock.set(cpu_clock.get() + cpu_time);
            })
        };
        times.iter().cycle().take(10_000).take_while(is_within).count()
    }

    #[test]
    fn preemption_and_rare_accidents_are_not_held_against_a_user() {
        assert_eq!(within_budget(&[(SECOND, 5_000)]), 10_000);
        assert_eq!(within_budget(&[(SECOND, 5_000), (900_000, 900_000)]), 10_000);
    }

    #[test]
    fn one_long_stall_overdraws_the_budget() {
        assert_eq!(within_budget(&[(2_000_000, 2_000_000)]), 0);
        assert_eq!(within_budget(&[(100 * SECOND, 100 * SECOND)]), 0);
    }

    #[test]
    fn cheap_wake_ups_hide_no_costly_ones() {
        assert_eq!(within_budget(&[(200_000, 200_000), (5_000, 5_000)]), 52);
    }
}
