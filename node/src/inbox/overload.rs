//! Telling an overload from a pause or a burst, which only the node can do.
//!
//! All three make packets wait, and to the router a node that is working through a long batch looks like one that has
//! stopped. A node is *overloaded* if it has been working for a while, and its packets came faster all the same. After a
//! pause or a burst it catches up by itself, and needs to skip nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use net64_abi::packet::SOCKET_PACKETS;

/// How far behind a node is at one moment.
pub(super) struct Backlog {
    /// How many entries it has yet to handle.
    pub(super) waiting: u64,
    /// How many packets it has skipped, or had no room for, in all.
    pub(super) lost: u64,
}

/// Judges a node over one *window* of time after another. The fields are atomic because a batch is read through shared
/// references.
#[derive(Default)]
pub(super) struct OverloadWatch {
    last_seen: AtomicU64,
    window_start: AtomicU64,
    /// The sum of the [`Backlog`] at the start of the window. It grows by what comes, and shrinks by what is handled.
    unhandled: AtomicU64,
    is_overloaded: AtomicBool,
}

impl OverloadWatch {
    /// Notes that the node is working on packets that have waited for long, and returns whether it is overloaded.
    ///
    /// If this has not been called for a whole window, the node has paused or caught up, and the judging starts afresh.
    pub(super) fn observe(&self, now: u64, window_ns: u64, measure: impl FnOnce() -> Backlog) -> bool {
        let was_working = now.wrapping_sub(self.last_seen.swap(now, Relaxed)) <= window_ns;
        if !was_working || now.wrapping_sub(self.window_start.load(Relaxed)) >= window_ns {
            let Backlog { waiting, lost } = measure();
            let unhandled = waiting.saturating_add(lost);
            let has_fallen_behind = unhandled > self.unhandled.swap(unhandled, Relaxed);
            // A socket would deliver a backlog that fits its buffer, however late.
            self.is_overloaded.store(was_working && has_fallen_behind && waiting > SOCKET_PACKETS.into(), Relaxed);
            self.window_start.store(now, Relaxed);
        }
        self.is_overloaded.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::ops::Range;

    use super::super::staleness::GROUP_LEN;
    use super::*;

    /// Times here are in microseconds.
    const SECOND: u64 = 1_000_000;
    const LIMIT: u64 = SECOND / 2;
    const QUOTA: usize = 4096;

    #[derive(Debug, Default)]
    struct Outcome {
        skipped: u64,
        /// The longest wait of a packet that was handled while others were still coming.
        longest_wait: u64,
    }

    /// Plays a node that can handle `capacity` packets a second and does nothing during `pause`, until it has read all
    /// the packets, which come at the times given. The router does no more than keep to the quota.
    fn run(arrivals: impl Iterator<Item = u64>, capacity: u64, pause: Range<u64>) -> Outcome {
        let mut arrivals = arrivals.peekable();
        let watch = OverloadWatch::default();
        let mut outcome = Outcome::default();
        let mut inbox = VecDeque::new();
        let mut batch_len = 0;
        let mut position = 0;
        let mut refused = 0;
        let mut now = SECOND;
        while arrivals.peek().is_some() || !inbox.is_empty() {
            while let Some(arrived) = arrivals.next_if(|&arrived| arrived <= now) {
                if inbox.len() < QUOTA { inbox.push_back(arrived) } else { refused += 1 }
            }
            if pause.contains(&now) || inbox.is_empty() {
                now += 100;
                continue;
            }
            if position == batch_len {
                inbox.drain(..batch_len);
                batch_len = inbox.len();
                position = 0;
                continue;
            }

            let backlog = Backlog { waiting: (inbox.len() - position) as u64, lost: refused + outcome.skipped };
            let may_skip = now - inbox[0] > LIMIT / 2 && watch.observe(now, LIMIT / 2, || backlog);
            let judged_at = now;
            for &arrived in inbox.range(position..batch_len.min(position + GROUP_LEN)) {
                position += 1;
                if may_skip && judged_at - arrived > LIMIT {
                    outcome.skipped += 1;
                } else {
                    if arrivals.peek().is_some() {
                        outcome.longest_wait = outcome.longest_wait.max(now - arrived);
                    }
                    now += SECOND / capacity;
                }
            }
        }
        outcome
    }

    /// The times of packets that come at a steady rate, from the first second on.
    fn steady(rate: u64, seconds: u64) -> impl Iterator<Item = u64> {
        (0..rate * seconds).map(move |number| SECOND + number * SECOND / rate)
    }

    #[test]
    fn an_overload_is_found_before_any_packet_has_waited_much_past_the_limit() {
        for rate in [4800, 6000, 8000, 13_000, 20_000, 29_000, 40_000] {
            let outcome = run(steady(rate, 6), 4000, 0..0);
            assert!(outcome.skipped > 0, "{rate}: {outcome:?}");
            assert!(outcome.longest_wait < LIMIT * 21 / 20, "{rate}: {outcome:?}");
        }
    }

    #[test]
    fn a_node_that_catches_up_after_a_pause_skips_nothing() {
        for (rate, capacity, seconds) in
            [(50, 100_000, 2), (50, 100, 2), (50, 100, 60), (3000, 4000, 1), (3000, 4000, 9)]
        {
            let outcome = run(steady(rate, seconds + 5), capacity, 2 * SECOND..(2 + seconds) * SECOND);
            assert!(outcome.skipped == 0 && outcome.longest_wait >= seconds * SECOND * 9 / 10, "{rate}: {outcome:?}");
        }
    }

    #[test]
    fn a_burst_is_no_overload_and_nor_is_a_backlog_that_a_socket_would_hold() {
        assert_eq!(run(std::iter::repeat_n(SECOND, 4000), 1000, 0..0).skipped, 0);
        assert_eq!(run(steady(150, 4), 100, 0..0).skipped, 0);
        assert!(run(steady(150, 20), 100, 0..0).skipped > 0);
    }
}
