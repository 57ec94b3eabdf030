//! Working out how long the router may hold this node's packets back.
//!
//! A node that reads its inbox once a tick gains nothing from a router that wakes for each of its packets. So it allows
//! the router a small share of the time between its reads, for which the router may sleep while packets collect.

use std::time::{Duration, Instant};

/// Polls that are closer together than this belong to one tick, or to a node that polls all the time.
const SHORTEST_TICK: Duration = Duration::from_millis(2);

/// The delay is the tick divided by this: half a millisecond at 60 Hz.
const TICK_DIVISOR: u32 = 32;

/// A node polls all the time if it goes on for longer than it last paused, or for longer than this.
const LONGEST_DRAIN: Duration = Duration::from_millis(50);

/// Derives the node's [`MAX_BATCH_DELAY`](net64_abi::lane::MAX_BATCH_DELAY) from the rhythm of its receive calls.
pub(super) struct BatchDelay {
    delay: Duration,
    last_poll: Option<Instant>,
    /// Until this time, polls count as the draining of one tick's packets.
    drain_ends: Instant,
}

impl BatchDelay {
    pub(super) fn new() -> Self {
        Self { delay: Duration::ZERO, last_poll: None, drain_ends: Instant::now() }
    }

    /// Records a receive call that does not wait. Returns the new delay, if it has changed.
    #[inline]
    pub(super) fn on_poll(&mut self, now: Instant) -> Option<Duration> {
        let pause = self.last_poll.map_or(Duration::ZERO, |last| now.saturating_duration_since(last));
        self.last_poll = Some(now);
        if pause >= SHORTEST_TICK {
            self.drain_ends = now + pause.min(LONGEST_DRAIN);
            return self.change_to(pause / TICK_DIVISOR);
        }
        if now >= self.drain_ends { self.change_to(Duration::ZERO) } else { None }
    }

    /// Records a receive call that may wait, and so wants the next packet at once. Returns the new delay, if it has
    /// changed.
    #[inline]
    pub(super) fn on_wait(&mut self) -> Option<Duration> {
        self.last_poll = None;
        self.change_to(Duration::ZERO)
    }

    #[inline]
    fn change_to(&mut self, delay: Duration) -> Option<Duration> {
        let has_changed = self.delay != delay;
        self.delay = delay;
        has_changed.then_some(delay)
    }
}

#[cfg(test)]
mod tests {
    use Call::{Poll, Wait};

    use super::*;

    const TICK: u64 = 16_000;

    #[derive(Clone, Copy)]
    enum Call {
        /// A poll, this many microseconds after the call before it.
        Poll(u64),
        /// A wait, one tick after the call before it.
        Wait,
    }

    /// The delay that the router has been told after these calls, in microseconds.
    fn delay_after(calls: impl IntoIterator<Item = Call>) -> u128 {
        let mut batch_delay = BatchDelay::new();
        let mut published = Duration::ZERO;
        let mut now = Instant::now();
        for call in calls {
            let change = match call {
                Poll(pause) => {
                    now += Duration::from_micros(pause);
                    batch_delay.on_poll(now)
                }
                Wait => {
                    now += Duration::from_micros(TICK);
                    batch_delay.on_wait()
                }
            };
            published = change.unwrap_or(published);
        }
        published.as_micros()
    }

    #[test]
    fn a_node_that_drains_its_inbox_on_each_tick_allows_a_share_of_the_tick() {
        assert_eq!(delay_after([Poll(TICK), Poll(TICK)]), 500);
        assert_eq!(delay_after([TICK, 5, 5, TICK, 900, 900, 5].map(Poll)), 500);
    }

    #[test]
    fn a_node_that_waits_allows_no_delay_even_if_it_also_polls() {
        assert_eq!(delay_after([Poll(TICK), Poll(TICK), Wait]), 0);
        assert_eq!(delay_after([Poll(TICK), Wait, Poll(TICK)]), 0);
    }

    #[test]
    fn a_node_that_polls_all_the_time_soon_takes_back_what_one_pause_allowed() {
        assert_eq!(delay_after([Poll(1), Poll(60_000_000)].into_iter().chain([Poll(1000); 50])), 0);
        assert_eq!(delay_after([1, 3000, 1500, 1500].map(Poll)), 0);
    }
}
