//! Sleeping through packets that no node is waiting for.
//!
//! Waking costs a loop as much as dozens of packets do. While they come thick and fast for nodes that read only once a
//! tick, the loop therefore takes them in on a timer, much as a NIC moderates its interrupts.
//!
//! A preloaded node usually does wait for each packet, and waking it costs as much again. Its packets collect only on a
//! busy host, where that saves most of both threads' wake-ups.

use std::time::{Duration, Instant};

use net64_engine::{Limit, Published};

/// How long preloaded nodes' packets collect on a busy host, unless the operator has said otherwise. The timer's slack, the
/// turn itself and the other nodes that wake with it take most of what is left of a millisecond.
const BUSY_NAP: Duration = Duration::from_micros(800);

/// A host is busy if, within this time, so many preloaded nodes have had so many packets together. With fewer nodes, the
/// packets may be those of a few clients that each wait for an answer, and a nap would only slow them.
const BUSY_WINDOW: Duration = Duration::from_millis(100);
const BUSY_NODES: u32 = 4;
const BUSY_PACKETS: usize = 600;

/// A node limits the naps until it has had no packet for this long. One without players thus costs the others nothing.
const QUIET_TIMEOUT: Duration = Duration::from_secs(1);

/// The shortest nap. A shorter one saves less than its timer costs.
const SHORTEST: Duration = Duration::from_micros(50);

/// The fewest packets that a nap must be likely to collect. With fewer, it saves less than its timer costs.
const FEWEST_PACKETS: u128 = 3;

/// Decides whether one receive loop naps, and for how long.
pub(super) struct Naps {
    /// The longest nap for the packets of preloaded nodes, and for those of any other.
    longest_if_busy: Duration,
    longest: Duration,
    crowd: Crowd,
    /// The least batch delay that is allowed by the other nodes that have had packets lately.
    allowed: Duration,
    /// When the node that decided `allowed` last had packets.
    allowed_at: Instant,
    length: Duration,
    last_packets: Instant,
    /// Whether a nap would have paid, at the rate at which the last packets came.
    pays: bool,
}

/// Tells whether the host is busy with preloaded nodes.
struct Crowd {
    /// When the current window began, if any such node has ever had a packet.
    window_start: Option<Instant>,
    /// The [preloaded nodes](Published::preloaded) that have had packets in this window.
    nodes: u64,
    packets: usize,
    /// Whether this window or the one before has been busy.
    is_busy: bool,
}

impl Crowd {
    fn record(&mut self, now: Instant, nodes: u64, packets: usize) {
        let age = self.age(now);
        if age >= BUSY_WINDOW {
            let is_busy = age < 2 * BUSY_WINDOW && self.is_window_busy();
            *self = Self { window_start: Some(now), nodes: 0, packets: 0, is_busy };
        }
        self.nodes |= nodes;
        self.packets += packets;
        self.is_busy |= self.is_window_busy();
    }

    fn is_window_busy(&self) -> bool {
        self.nodes.count_ones() >= BUSY_NODES && self.packets >= BUSY_PACKETS
    }

    #[inline]
    fn age(&self, now: Instant) -> Duration {
        self.window_start.map_or(Duration::MAX, |start| now - start)
    }

    /// Returns whether the host is busy, or `None` if no preloaded node has had a packet lately.
    #[inline]
    fn verdict(&self, now: Instant) -> Option<bool> {
        (self.age(now) < QUIET_TIMEOUT).then_some(self.is_busy)
    }
}

impl Naps {
    pub(super) fn new(longest: Limit<Duration>, now: Instant) -> Self {
        Self {
            longest_if_busy: if longest.is_hard() { longest.value() } else { BUSY_NAP },
            longest: longest.value(),
            crowd: Crowd { window_start: None, nodes: 0, packets: 0, is_busy: false },
            length: longest.value(),
            allowed: longest.value().max(BUSY_NAP),
            allowed_at: now,
            last_packets: now,
            pays: false,
        }
    }

    /// Records a turn that brought packets, and what their nodes allow.
    #[inline]
    pub(super) fn record(&mut self, now: Instant, packets: usize, nodes: Published) {
        if nodes.preloaded != 0 {
            self.crowd.record(now, nodes.preloaded, packets);
        }
        // A tick's length varies, and so does the delay that its node allows.
        let allowed = nodes.max_batch_delay.min(self.longest.max(self.longest_if_busy));
        if allowed <= self.allowed + self.allowed / 8 || now >= self.allowed_at + QUIET_TIMEOUT {
            self.allowed = allowed;
            self.allowed_at = now;
        }
        self.length = self.allowed.min(match self.crowd.verdict(now) {
            None => self.longest,
            Some(true) => self.longest_if_busy,
            Some(false) => Duration::ZERO,
        });

        let gap = now - self.last_packets;
        self.last_packets = now;
        self.pays =
            self.length >= SHORTEST && packets as u128 * self.length.as_nanos() >= FEWEST_PACKETS * gap.as_nanos();
    }

    /// Returns whether a nap would have paid after the last packets.
    #[inline]
    pub(super) fn pay(&self) -> bool {
        self.pays
    }

    /// Returns whether a nap goes on after it has been broken for replies. Taking in packets would wake preloaded nodes.
    pub(super) fn is_resumed(&self, now: Instant) -> bool {
        self.crowd.verdict(now) == Some(true)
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
        preloaded: u64,
    }

    /// One packet, soon after the last, for a node that allows the longest nap.
    const DENSE: Turn = Turn { micros_since_last: 50, packets: 1, max_delay_micros: LENIENT, preloaded: 0 };

    /// Returns the length in microseconds of the nap that follows these turns.
    fn nap_after(turns: &[Turn]) -> Option<u128> {
        let mut now = Instant::now();
        let mut naps = Naps::new(Limit::Soft(LONGEST), now);
        for turn in turns {
            now += Duration::from_micros(turn.micros_since_last);
            let max_batch_delay = Duration::from_micros(turn.max_delay_micros);
            naps.record(now, turn.packets, Published { max_batch_delay, preloaded: turn.preloaded });
        }
        assert_eq!(naps.due(now + BUSY_NAP), None, "a nap that brought nothing is the last");
        naps.due(now).map(|nap| nap.as_micros())
    }

    #[test]
    fn dense_traffic_naps_as_long_as_the_operator_and_the_strictest_node_allow() {
        assert_eq!(nap_after(&[DENSE]), Some(500));
        assert_eq!(nap_after(&[DENSE, Turn { micros_since_last: 550, packets: 4, ..DENSE }]), Some(500));
        assert_eq!(nap_after(&[Turn { max_delay_micros: 200, ..DENSE }, DENSE]), Some(200));
    }

    #[test]
    fn the_packets_of_preloaded_nodes_collect_only_if_many_such_nodes_are_busy() {
        let fifth_of_a_second = |nodes: u64, micros_since_last: u64| {
            let turn = |number: u64| Turn { preloaded: 1 << (number % nodes), micros_since_last, ..DENSE };
            nap_after(&Vec::from_iter((0..200_000 / micros_since_last).map(turn)))
        };
        assert_eq!(fifth_of_a_second(20, 50), Some(800));
        assert_eq!(fifth_of_a_second(3, 50), None);
        assert_eq!(fifth_of_a_second(20, 250), None);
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
