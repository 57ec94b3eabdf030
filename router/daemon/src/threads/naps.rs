//! Sleeping through packets that no node is waiting for.
//!
//! Waking costs a loop as much as dozens of packets do. While they come thick and fast for nodes that read only once a
//! tick, the loop therefore takes them in on a timer, much as a NIC moderates its interrupts.

use std::time::{Duration, Instant};

/// A node limits the naps until it has had no packet for this long. One without players thus costs the others nothing.
const QUIET_TIMEOUT: Duration = Duration::from_secs(1);

/// The shortest nap. A shorter one saves less than its timer costs.
const SHORTEST: Duration = Duration::from_micros(50);

/// The fewest packets that a nap must be likely to collect. With fewer, it saves less than its timer costs.
const FEWEST_PACKETS: u128 = 3;

/// Decides whether one receive loop naps, and for how long.
pub(super) struct Naps {
    longest: Duration,
    /// The least batch delay that is allowed by the nodes that have had packets lately.
    length: Duration,
    /// When the node that decided `length` last had packets.
    length_set: Instant,
    last_packets: Instant,
    /// Whether a nap would have paid, at the rate at which the last packets came.
    pays: bool,
}

impl Naps {
    pub(super) fn new(longest: Duration, now: Instant) -> Self {
        Self { longest, length: longest, length_set: now, last_packets: now, pays: false }
    }

    /// Records a turn that brought packets. The strictest of their nodes lets them wait for `max_batch_delay`.
    #[inline]
    pub(super) fn record(&mut self, now: Instant, packets: usize, max_batch_delay: Duration) {
        let allowed = max_batch_delay.min(self.longest);
        // A tick's length varies, and so does the delay that its node allows.
        if allowed <= self.length + self.length / 8 || now >= self.length_set + QUIET_TIMEOUT {
            self.length = allowed;
            self.length_set = now;
        }

        let gap = now - self.last_packets;
        self.last_packets = now;
        self.pays =
            self.length >= SHORTEST && packets as u128 * self.length.as_nanos() >= FEWEST_PACKETS * gap.as_nanos();
    }

    /// Returns how long to sleep without being woken for packets, if at all.
    #[inline]
    pub(super) fn due(&self, now: Instant) -> Option<Duration> {
        let left = (self.last_packets + self.length).checked_duration_since(now)?;
        (self.pays && !left.is_zero()).then_some(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_micros(500);

    /// A batch delay, in microseconds, that allows the longest nap.
    const LENIENT: u64 = 1000;

    /// A turn that brought packets.
    #[derive(Clone, Copy)]
    struct Turn {
        micros_since_last: u64,
        packets: usize,
        max_delay_micros: u64,
    }

    /// One packet, soon after the last, for a node that allows the longest nap.
    const DENSE: Turn = Turn { micros_since_last: 50, packets: 1, max_delay_micros: LENIENT };

    /// Returns the length in microseconds of the nap that follows these turns.
    fn nap_after(turns: &[Turn]) -> Option<u128> {
        let mut now = Instant::now();
        let mut naps = Naps::new(LONGEST, now);
        for turn in turns {
            now += Duration::from_micros(turn.micros_since_last);
            naps.record(now, turn.packets, Duration::from_micros(turn.max_delay_micros));
        }
        assert_eq!(naps.due(now + LONGEST), None, "a nap that brought nothing is the last");
        naps.due(now).map(|nap| nap.as_micros())
    }

    #[test]
    fn dense_traffic_naps_as_long_as_the_operator_and_the_strictest_node_allow() {
        assert_eq!(nap_after(&[DENSE]), Some(500));
        assert_eq!(nap_after(&[DENSE, Turn { micros_since_last: 550, packets: 4, ..DENSE }]), Some(500));
        assert_eq!(nap_after(&[Turn { max_delay_micros: 200, ..DENSE }, DENSE]), Some(200));
    }

    #[test]
    fn sparse_traffic_is_taken_as_it_comes() {
        assert_eq!(nap_after(&[Turn { micros_since_last: 300, ..DENSE }]), None);
        assert_eq!(nap_after(&[DENSE, Turn { micros_since_last: 550, packets: 2, ..DENSE }]), None);
    }

    #[test]
    fn a_waiting_node_forbids_naps_until_it_has_been_quiet_for_a_second() {
        let after_quiet = |micros: usize| {
            let mut turns = vec![Turn { max_delay_micros: 0, ..DENSE }];
            turns.extend(vec![DENSE; micros / 50]);
            nap_after(&turns)
        };
        assert_eq!(after_quiet(999_000), None);
        assert_eq!(after_quiet(1_001_000), Some(500));
    }
}
