//! Sleeping through packets that no node is waiting for.
//!
//! Waking costs a loop as much as dozens of packets do. While they come thick and fast for nodes that read only once a
//! tick, the loop therefore takes them in on a timer, much as a NIC moderates its interrupts.

use std::time::{Duration, Instant};

/// A node limits the naps until it has had no packet for this long. One without players thus costs the others nothing.
const MEMORY: Duration = Duration::from_secs(1);

/// A shorter nap saves less than its timer costs.
const SHORTEST: Duration = Duration::from_micros(50);

/// The same is true of one in which fewer packets come.
const FEWEST_PACKETS: u128 = 3;

pub(super) struct Naps {
    longest: Duration,
    /// The least patience among the nodes that have had packets lately, and when that node last had any.
    length: Duration,
    length_set: Instant,
    last_packets: Instant,
    /// Whether a nap would have paid, at the rate at which those came.
    pays: bool,
}

impl Naps {
    pub(super) fn new(longest: Duration, now: Instant) -> Self {
        Self { longest, length: longest, length_set: now, last_packets: now, pays: false }
    }

    /// Notes a turn that brought packets, for nodes of which the least patient would let them wait for `patience`.
    #[inline]
    pub(super) fn note(&mut self, now: Instant, packets: usize, patience: Duration) {
        let patience = patience.min(self.longest);
        // A tick's length varies, and so does its node's patience.
        if patience <= self.length + self.length / 8 || now >= self.length_set + MEMORY {
            (self.length, self.length_set) = (patience, now);
        }
        let gap = now - std::mem::replace(&mut self.last_packets, now);
        self.pays =
            self.length >= SHORTEST && packets as u128 * self.length.as_nanos() >= FEWEST_PACKETS * gap.as_nanos();
    }

    /// How long to sleep without being woken for packets, if at all.
    #[inline]
    pub(super) fn due(&self, now: Instant) -> Option<Duration> {
        (self.last_packets + self.length).checked_duration_since(now).filter(|left| self.pays && !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_micros(500);
    const PATIENT: u64 = 1000;

    /// The nap after these turns, each with its microseconds since the last, its packets and their nodes' patience.
    fn nap_after(turns: impl IntoIterator<Item = (u64, usize, u64)>) -> Option<u128> {
        let mut now = Instant::now();
        let mut naps = Naps::new(LONGEST, now);
        for (gap, packets, patience) in turns {
            now += Duration::from_micros(gap);
            naps.note(now, packets, Duration::from_micros(patience));
        }
        assert_eq!(naps.due(now + LONGEST), None, "a nap that brought nothing is the last");
        naps.due(now).map(|nap| nap.as_micros())
    }

    #[test]
    fn dense_traffic_naps_as_long_as_the_operator_and_the_least_patient_node_allow() {
        assert_eq!(nap_after([(50, 1, PATIENT)]), Some(500));
        assert_eq!(nap_after([(50, 1, PATIENT), (550, 4, PATIENT)]), Some(500));
        assert_eq!(nap_after([(50, 1, 200), (50, 1, PATIENT)]), Some(200));
    }

    #[test]
    fn sparse_traffic_is_taken_as_it_comes() {
        assert_eq!(nap_after([(300, 1, PATIENT)]), None);
        assert_eq!(nap_after([(50, 1, PATIENT), (550, 2, PATIENT)]), None);
    }

    #[test]
    fn a_waiting_node_forbids_naps_until_it_has_been_quiet_for_a_second() {
        let after_quiet =
            |micros: usize| nap_after([(50, 1, 0)].into_iter().chain(vec![(50, 1, PATIENT); micros / 50]));
        assert_eq!((after_quiet(999_000), after_quiet(1_001_000)), (None, Some(500)));
    }
}
