//! Telling the router how long this node's packets can wait.
//!
//! A node that looks at its inbox once a tick gains nothing from a router that wakes for each of its packets. So it
//! offers a small share of the time between its looks, for which the router may sleep while packets collect.

use std::time::{Duration, Instant};

/// Looks that are closer together than this belong to one tick, or to a node that polls.
const SHORTEST_TICK: Duration = Duration::from_millis(2);

/// The share of a tick that is offered: half a millisecond at 60 Hz.
const SHARE: u32 = 32;

/// A node that goes on looking for longer than it paused, or for this long, is polling.
const LONGEST_DRAIN: Duration = Duration::from_millis(50);

pub(crate) struct Patience {
    offer: Duration,
    last_look: Option<Instant>,
    drain_ends: Instant,
}

impl Patience {
    pub(crate) fn new() -> Self {
        Self { offer: Duration::ZERO, last_look: None, drain_ends: Instant::now() }
    }

    /// Notes a call that does not wait. Returns the new offer, if it has changed.
    #[inline]
    pub(crate) fn look(&mut self, now: Instant) -> Option<Duration> {
        let pause = self.last_look.replace(now).map_or(Duration::ZERO, |last| now.saturating_duration_since(last));
        if pause >= SHORTEST_TICK {
            self.drain_ends = now + pause.min(LONGEST_DRAIN);
            return self.change_to(pause / SHARE);
        }
        if now >= self.drain_ends { self.change_to(Duration::ZERO) } else { None }
    }

    /// The same for a call that may wait, and so wants the next packet at once.
    #[inline]
    pub(crate) fn wait(&mut self) -> Option<Duration> {
        self.last_look = None;
        self.change_to(Duration::ZERO)
    }

    #[inline]
    fn change_to(&mut self, offer: Duration) -> Option<Duration> {
        (std::mem::replace(&mut self.offer, offer) != offer).then_some(offer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: u64 = 16_000;

    /// The offer after looks that come this many microseconds after each other, with `None` for a wait.
    fn offer_after(pauses: impl IntoIterator<Item = Option<u64>>) -> u128 {
        let (mut patience, mut published) = (Patience::new(), Duration::ZERO);
        let mut now = Instant::now();
        for pause in pauses {
            now += Duration::from_micros(pause.unwrap_or(TICK));
            published = if pause.is_some() { patience.look(now) } else { patience.wait() }.unwrap_or(published);
        }
        published.as_micros()
    }

    #[test]
    fn a_node_that_drains_its_inbox_on_each_tick_offers_a_share_of_the_tick() {
        assert_eq!(offer_after([TICK, TICK].map(Some)), 500);
        assert_eq!(offer_after([TICK, 5, 5, TICK, 900, 900, 5].map(Some)), 500);
    }

    #[test]
    fn a_node_that_waits_offers_nothing_even_if_it_also_looks() {
        assert_eq!(offer_after([Some(TICK), Some(TICK), None]), 0);
        assert_eq!(offer_after([Some(TICK), None, Some(TICK)]), 0);
    }

    #[test]
    fn a_node_that_polls_soon_takes_back_what_one_pause_offered() {
        assert_eq!(offer_after([1, 60_000_000].into_iter().chain([1000; 50]).map(Some)), 0);
        assert_eq!(offer_after([1, 3000, 1500, 1500].map(Some)), 0);
    }
}
