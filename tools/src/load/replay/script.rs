//! When each of a capture's datagrams is sent.

use std::time::Duration;

use crate::load::capture::Datagram;
use crate::load::sender::Schedule;

/// Longer silences are cut to this. Captures have gaps of hours, and clocks that jump by years.
const LONGEST_GAP: Duration = Duration::from_millis(100);
/// Shorter gaps are stretched to this. Packets that were stamped alike, or out of order, would otherwise leave in one
/// burst and overflow some queue.
const SHORTEST_GAP: Duration = Duration::from_micros(100);
/// A flow's mean gap is at least this, which keeps it to half of a router's default session rate.
const FLOW_GAP: Duration = Duration::from_millis(1);
/// How far a flow may run ahead of the pace that [`FLOW_GAP`] sets.
const FLOW_BURST: Duration = Duration::from_millis(100);

/// Datagrams in the file's order, each with its time.
pub struct Script<'a> {
    pub datagrams: &'a [Datagram<'a>],
    /// When each datagram is sent, counted from the start. The times never fall.
    pub times: Vec<Duration>,
}

impl<'a> Script<'a> {
    /// Spaces the datagrams evenly at `rate`, or else as they were captured.
    pub fn new(datagrams: &'a [Datagram<'a>], rate: Option<u64>) -> Self {
        let times = match rate {
            Some(rate) => (0..datagrams.len() as u64).map(|n| Duration::from_nanos(n * 1_000_000_000 / rate)).collect(),
            None => as_captured(datagrams),
        };
        Self { datagrams, times }
    }

    /// Returns the time from the first datagram to the last.
    pub fn length(&self) -> Duration {
        self.times.last().copied().unwrap_or_default()
    }

    /// Returns the mean number of packets a second, which is at least 1.
    pub fn mean_rate(&self) -> u64 {
        (self.times.len() as f64 / self.length().max(SHORTEST_GAP).as_secs_f64()).ceil() as u64
    }
}

/// Returns how many flows there are. They are numbered from 0 without gaps.
pub fn flow_count(datagrams: &[Datagram<'_>]) -> usize {
    datagrams.iter().map(|datagram| datagram.flow as usize + 1).max().unwrap_or(0)
}

/// Returns times that keep the captured gaps, as far as the limits on gaps and on each flow's pace allow.
fn as_captured(datagrams: &[Datagram<'_>]) -> Vec<Duration> {
    // For each flow, when its next datagram would be due if it kept to FLOW_GAP.
    let mut next_allowed = vec![Duration::ZERO; flow_count(datagrams)];
    let mut times = Vec::with_capacity(datagrams.len());
    let mut now = Duration::ZERO;
    let mut previous = None;

    for datagram in datagrams {
        if let Some(previous) = previous {
            now += datagram.time.saturating_sub(previous).clamp(SHORTEST_GAP, LONGEST_GAP);
        }
        previous = Some(datagram.time);

        let next_allowed = &mut next_allowed[datagram.flow as usize];
        now = now.max(next_allowed.saturating_sub(FLOW_BURST));
        *next_allowed = now.max(*next_allowed) + FLOW_GAP;
        times.push(now);
    }
    times
}

impl Schedule for Script<'_> {
    fn time(&self, sequence: u64) -> Option<Duration> {
        self.times.get(sequence as usize).copied()
    }

    fn count_before(&self, elapsed: Duration) -> u64 {
        self.times.partition_point(|&time| time < elapsed) as u64
    }

    fn datagram<'a>(&'a self, sequence: u64, _: &'a mut [u8]) -> (usize, &'a [u8]) {
        let datagram = &self.datagrams[sequence as usize];
        (datagram.flow as usize, &datagram.payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_flow(millis: impl IntoIterator<Item = u64>) -> Vec<Datagram<'static>> {
        let datagram = |millis| Datagram { time: Duration::from_millis(millis), flow: 0, payload: Vec::new().into() };
        millis.into_iter().map(datagram).collect()
    }

    #[test]
    fn gaps_are_kept_but_silences_and_clock_jumps_are_not() {
        let datagrams = one_flow([5_000, 5_016, u64::MAX, 7, 40]);
        let micros = Vec::from_iter(Script::new(&datagrams, None).times.iter().map(Duration::as_micros));
        assert_eq!(micros, [0, 16_000, 116_000, 116_100, 149_100]);
    }

    #[test]
    fn a_flow_with_no_timestamps_stays_under_the_default_session_rate() {
        let datagrams = one_flow([0; 10_000]);
        let rate = net64_router::Policy::default().session_rate.value() as usize;
        let times = Script::new(&datagrams, None).times;
        assert!(times.windows(rate).all(|window| window[rate - 1] - window[0] > Duration::from_secs(1)));
    }

    #[test]
    fn a_rate_replaces_the_captured_times() {
        let datagrams = one_flow([9, 0, 70_000]);
        assert_eq!(Script::new(&datagrams, Some(50)).times, [0, 20, 40].map(Duration::from_millis));
    }
}
