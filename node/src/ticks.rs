//! A fixed rate for a game's loop.

use std::time::{Duration, Instant};

/// A loop that is further behind than this skips ticks, as after a breakpoint. With less, an ordinary hitch would slow the
/// game's clock. With more, players would see it race.
const MAX_LAG: Duration = Duration::from_millis(250);

/// Says when each tick is due. The times do not drift, however long each tick takes.
///
/// ```no_run
/// # let (mut inbox, mut out) = net64_node::Node::builder().attach()?;
/// let mut ticks = net64_node::Ticks::per_second(60);
/// loop {
///     for event in &inbox.recv_until(ticks.due())? {
///         // Take in the players' input.
///     }
///     if let Some(tick) = ticks.take() {
///         // Simulate, and send the outcome.
///     }
///     out.flush();
/// }
/// # Ok::<(), net64_node::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ticks {
    rate: u32,
    /// When the tick with the number `first` was due.
    start: Instant,
    first: u64,
    next: u64,
}

impl Ticks {
    /// Starts now, with tick zero. A rate of zero counts as one.
    pub fn per_second(rate: u32) -> Self {
        Self { rate: rate.max(1), start: Instant::now(), first: 0, next: 0 }
    }

    /// When the next tick is due, which may be in the past.
    pub fn due(&self) -> Instant {
        self.start + Duration::from_secs(self.next - self.first) / self.rate
    }

    /// Returns the number of the next tick, if that is due. The numbers have no gaps.
    ///
    /// A loop that has fallen behind gets its ticks in a row, and can receive between them. One that is more than a quarter
    /// of a second behind goes on from now.
    pub fn take(&mut self) -> Option<u64> {
        self.take_at(Instant::now())
    }

    fn take_at(&mut self, now: Instant) -> Option<u64> {
        if now.checked_duration_since(self.due())? > MAX_LAG {
            (self.start, self.first) = (now, self.next);
        }
        self.next += 1;
        Some(self.next - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_with_hitches_has_exactly_its_rate() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let rate = random.u32(1..=240);
            let mut ticks = Ticks::per_second(rate);
            let mut now = ticks.due();
            let end = now + Duration::from_secs(100);
            let mut count = 0;
            while now < end {
                now = end.min(now + Duration::from_micros(random.u64(..200_000)));
                while let Some(tick) = ticks.take_at(now) {
                    assert_eq!(tick, count);
                    count += 1;
                }
            }
            assert_eq!(count, 100 * u64::from(rate) + 1, "seed {seed}");
        }
    }

    #[test]
    fn a_long_pause_is_not_made_up_for() {
        let mut ticks = Ticks::per_second(50);
        let later = ticks.due() + Duration::from_secs(60);
        assert_eq!([ticks.take_at(later), ticks.take_at(later)], [Some(0), None]);
        assert_eq!(ticks.due(), later + Duration::from_millis(20));
    }
}
