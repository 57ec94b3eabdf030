//! The router's side of the [guard](net64_abi::guard): it sets the limits, and keeps the XDP program's list of sessions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast;
use net64_abi::guard::{self, ACCEPTED, BUCKETS, HAS_RULES, Line, LineTable, Place, Refusal, WAYS, tag_at};

use crate::flow_key::FlowKey;
use crate::policy::Policy;
use crate::rate::interval_ns;
use crate::shared_words::{Words, private_words};
use crate::time::{Nanos, SECOND};

/// A session goes in its first bucket while that has fewer than this, and otherwise in the emptier of its two. Most
/// packets thus read one line, and with every session open about one opening in a million finds both full.
const CROWDED: usize = 6;

/// How many lines of memory the XDP program's guard needs for so many sessions.
pub fn guard_lines(max_sessions: u32) -> u32 {
    BUCKETS + (max_sessions.min(net64_abi::address::Address::INDICES) / (WAYS as u32 / 2)).next_power_of_two()
}

pub(crate) struct Guard(Words);

impl Guard {
    /// Sets up the guard in the XDP program's memory. Without that, it uses private memory, which needs no buckets.
    pub(crate) fn new(shared: Option<Words>, policy: &Policy) -> Self {
        let this = Self(shared.unwrap_or_else(|| private_words(8 * BUCKETS as usize)));
        let [_, _, key @ ..] = policy.hash_key;
        let bucket_mask = (this.lines().0.len() as u64).saturating_sub(u64::from(BUCKETS) + 1);
        this.write(guard::SETTINGS, 0, &key);
        this.write(guard::SETTINGS, guard::SHAPE, &[bucket_mask]);
        this.set_limits(policy);
        this
    }

    /// Sets the rates and the lengths. A packet that is judged meanwhile may meet some old limits and some new.
    pub(crate) fn set_limits(&self, policy: &Policy) {
        let source = interval_ns(policy.source_budget);
        let total = interval_ns(policy.total_budget);
        let lengths = u64::from(*policy.lengths.start()) | u64::from(!u32::from(*policy.lengths.end())) << 32;
        self.write(guard::SETTINGS, guard::SESSION_INTERVAL, &[interval_ns(policy.session_rate)]);
        self.write(guard::SETTINGS, guard::LENGTHS, &[lengths]);
        self.write(guard::RATES, guard::SOURCE_RATE, &[source, 4 * SECOND]);
        self.write(guard::RATES, guard::TOTAL_RATE, &[total, total.max(SECOND / 5)]);
    }

    fn write(&self, line: u32, first_word: usize, values: &[u64]) {
        if let Some(line) = self.lines().line(line) {
            for (word, &value) in (first_word..).zip(values) {
                line.set(word, value);
            }
        }
    }

    fn lines(&self) -> Lines<'_> {
        Lines((*self.0).as_ref().as_chunks().0)
    }

    fn open(&self) -> Option<guard::Guard<Lines<'_>>> {
        guard::Guard::new(self.lines())
    }

    /// Says whether the lists have any entry. The XDP program skips them while they are empty.
    pub(crate) fn set_has_rules(&self, has_rules: bool) {
        if let Some(guard::Guard { settings, .. }) = self.open() {
            let mask = settings.get(guard::SHAPE) & !HAS_RULES;
            settings.set(guard::SHAPE, if has_rules { mask | HAS_RULES } else { mask });
        }
    }

    /// Charges the budgets for a packet that the XDP program has not judged.
    pub(crate) fn charge(&self, key: &FlowKey, total: u32, now: Nanos) -> Result<(), Refusal> {
        self.open().map_or(Ok(()), |guard| guard.charge(cast(key.flow().peer_ip), total, now))
    }

    /// Gives the budgets back what a session's first `packets` cost, now that it is accepted.
    pub(crate) fn refund(&self, key: &FlowKey, packets: u32) {
        if let Some(guard) = self.open() {
            guard.refund(cast(key.flow().peer_ip), packets.into());
        }
    }

    /// Tells the XDP program of a pending session. Returns false if there is no room.
    pub(crate) fn add(&self, key: &FlowKey) -> bool {
        let Some((tag, [first, second])) = self.buckets_of(key) else { return true };
        let used = |bucket| (0..WAYS).filter(|&way| tag_at(bucket, way) != 0).count();
        let order =
            if used(first) < CROWDED || used(first) <= used(second) { [first, second] } else { [second, first] };
        let Some((bucket, way)) = replace(order, 0, tag) else { return false };
        // The way's last session may have used up its meter.
        bucket.0[(WAYS + way) / 2].fetch_and(!(u64::from(u32::MAX) << (way % 2 * 32)), Relaxed);
        true
    }

    /// Tells the XDP program that a session is accepted.
    pub(crate) fn accept(&self, key: &FlowKey) {
        if let Some((tag, buckets)) = self.buckets_of(key) {
            replace(buckets, tag, tag | ACCEPTED);
        }
    }

    /// Tells the XDP program that a session has closed.
    pub(crate) fn remove(&self, key: &FlowKey) {
        // The pending tag is tried first, because the session's TX worker may be changing it to the accepted one.
        if let Some((tag, buckets)) = self.buckets_of(key)
            && replace(buckets, tag, 0).is_none()
        {
            replace(buckets, tag | ACCEPTED, 0);
        }
    }

    /// A flow's tag and its two buckets, or `None` if this guard has no buckets.
    fn buckets_of(&self, key: &FlowKey) -> Option<(u32, [AtomicLine<'_>; 2])> {
        let lines = self.lines();
        lines.line(BUCKETS)?;
        let flow = key.flow();
        let ports = u32::from(flow.peer_port) << 16 | u32::from(flow.local_port);
        let Place { tag, buckets: [first, second] } =
            self.open()?.place(&guard::Flow { source: cast(flow.peer_ip), destination: cast(flow.local_ip), ports });
        Some((tag, [lines.line(first)?, lines.line(second)?]))
    }
}

/// Changes the first tag that is `old` to `new`, and returns its bucket and its way in that bucket.
fn replace(buckets: [AtomicLine<'_>; 2], old: u32, new: u32) -> Option<(AtomicLine<'_>, usize)> {
    for bucket in buckets {
        for way in 0..WAYS {
            // Each word holds two tags.
            let shift = way % 2 * 32;
            let change = |pair: u64| ((pair >> shift) as u32 == old).then(|| pair ^ u64::from(old ^ new) << shift);
            if bucket.0[way / 2].fetch_update(Relaxed, Relaxed, change).is_ok() {
                return Some((bucket, way));
            }
        }
    }
    None
}

#[derive(Clone, Copy)]
struct Lines<'a>(&'a [[AtomicU64; 8]]);

impl<'a> LineTable for Lines<'a> {
    type Line = AtomicLine<'a>;

    fn line(self, number: u32) -> Option<AtomicLine<'a>> {
        self.0.get(number as usize).map(AtomicLine)
    }
}

#[derive(Clone, Copy)]
struct AtomicLine<'a>(&'a [AtomicU64; 8]);

impl Line for AtomicLine<'_> {
    fn get(self, word: usize) -> u64 {
        self.0[word].load(Relaxed)
    }

    fn set(self, word: usize, value: u64) {
        self.0[word].store(value, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_of_one_hosts_flows_fits_and_leaves_nothing_behind() {
        const SESSIONS: u32 = 128_000;
        let memory = bytemuck::zeroed_slice_box::<AtomicU64>(8 * guard_lines(SESSIONS) as usize);
        let guard = Guard::new(Some(Box::new(memory)), &Policy::default());
        let keys = || (0..SESSIONS).map(|n| FlowKey::v4(0x0102_0304_0a00_0000 + u64::from(n >> 16), n & 0xffff));
        let tags = || {
            let buckets = guard.lines().0[BUCKETS as usize..].iter().map(AtomicLine);
            buckets.flat_map(|bucket| (0..WAYS).map(move |way| tag_at(bucket, way))).filter(|&tag| tag != 0)
        };
        assert!(keys().all(|key| guard.add(&key)));
        for key in keys().step_by(2) {
            guard.accept(&key);
        }
        assert_eq!((tags().count(), tags().filter(|tag| tag & ACCEPTED != 0).count()), (128_000, 64_000));
        for key in keys() {
            guard.remove(&key);
        }
        assert_eq!(tags().count(), 0);
    }
}
