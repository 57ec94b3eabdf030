//! The router's side of the [guard](net64_abi::guard): it sets the limits, and tells the XDP program of sessions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast;
use net64_abi::guard::{
    self, ACCEPTED, BUCKETS, DESTINATION_UNIT_BITS, DESTINATIONS, ESTABLISHED, HARD_SESSION_RATE, HAS_RULES, LEASED,
    Line, LineTable, PASSED, Place, Refusal, STATE_BITS, UNUSUAL, WAYS, meter_at, tag_at,
};
use net64_abi::packet::Flow;

use crate::flow_key::FlowKey;
use crate::policy::Policy;
use crate::rate::interval_ns;
use crate::shared_words::{Words, private_words};
use crate::time::{Nanos, SECOND};

/// A session goes in its first bucket while that has fewer than this, and otherwise in the emptier of its two. Most
/// packets thus read one line. With a higher number, a table that is nearly full would now and then refuse a flow because
/// both of its buckets are.
const CROWDED: usize = 4;

/// How many lines of memory the XDP program's guard needs for so many sessions.
pub fn guard_lines(max_sessions: u32) -> u32 {
    BUCKETS + (max_sessions.min(net64_abi::address::Address::INDICES) / (WAYS as u32 / 2)).next_power_of_two()
}

/// For how long after its last datagram the XDP program guards a destination, in the units of [`DESTINATION_UNIT_BITS`].
const DESTINATION_LIFETIME: u64 = 9;

/// Two guards with the same limits, one in front of the kernel and one behind it.
///
/// A packet may pass both, and the router cannot tell whether it has. So each has budgets of its own, and no budget is
/// charged twice.
pub(crate) struct Guard {
    /// The XDP program's memory, if there is a program.
    program: Option<Words>,
    /// The router's own, which has only the settings and the budgets.
    own: Words,
}

impl Guard {
    pub(crate) fn new(program: Option<Words>, policy: &Policy) -> Self {
        let this = Self { program, own: private_words(8 * DESTINATIONS as usize) };
        let [_, _, key @ ..] = policy.hash_key;
        this.write(guard::SETTINGS, 0, &key);
        if let Some(lines) = this.program_lines() {
            let bucket_mask = (lines.0.len() as u64).saturating_sub(u64::from(BUCKETS) + 1);
            this.write(guard::SETTINGS, guard::SHAPE, &[bucket_mask]);
        }
        this.set_limits(policy);
        this
    }

    /// Sets the rates and the lengths. A packet that is judged meanwhile may meet some old limits and some new.
    pub(crate) fn set_limits(&self, policy: &Policy) {
        let source = interval_ns(policy.source_budget.value());
        let total = interval_ns(policy.total_budget);
        let total_burst = total.max(SECOND / 5);
        let lengths = u64::from(*policy.lengths.start()) | u64::from(!u32::from(*policy.lengths.end())) << 32;
        // The XDP program has one rate for all ports, so it gets the highest. The loops apply each port's own.
        let session = interval_ns(policy.session_rate.value().max(policy.highest_port_rate));
        self.write(guard::SETTINGS, guard::SESSION_INTERVAL, &[session]);
        self.write(guard::SETTINGS, guard::LENGTHS, &[lengths]);
        self.write(guard::RATES, guard::SOURCE_RATE, &[source, 4 * SECOND]);
        self.write(guard::RATES, guard::TOTAL_RATE, &[total, total_burst]);
        let lending_burst = if policy.source_budget.is_hard() { 0 } else { total_burst / 2 };
        self.write(guard::RATES, guard::LENDING_RATE, &[2 * total, lending_burst]);
        self.set_in_shape(HARD_SESSION_RATE, policy.session_rate.is_hard());
    }

    /// Writes the same words in both guards.
    fn write(&self, line: u32, first_word: usize, values: &[u64]) {
        for line in self.both().filter_map(|lines| lines.line(line)) {
            for (word, &value) in (first_word..).zip(values) {
                line.set(word, value);
            }
        }
    }

    fn both(&self) -> impl Iterator<Item = Lines<'_>> {
        self.program_lines().into_iter().chain([Lines::of(&self.own)])
    }

    fn program_lines(&self) -> Option<Lines<'_>> {
        self.program.as_ref().map(Lines::of)
    }

    fn program_guard(&self) -> Option<guard::Guard<Lines<'_>>> {
        guard::Guard::new(self.program_lines()?)
    }

    /// Says whether the lists have any entry. The XDP program skips them while they are empty.
    pub(crate) fn set_has_rules(&self, has_rules: bool) {
        self.set_in_shape(HAS_RULES, has_rules);
    }

    fn set_in_shape(&self, bit: u64, is_set: bool) {
        if let Some(guard::Guard { settings, .. }) = self.program_guard() {
            let others = settings.get(guard::SHAPE) & !bit;
            settings.set(guard::SHAPE, if is_set { others | bit } else { others });
        }
    }

    #[inline]
    pub(crate) fn queue_gauge(&self, queue: u32) -> QueueGauge<'_> {
        QueueGauge { guard: self.program_guard(), queue }
    }

    /// Charges the router's own budgets for a packet.
    pub(crate) fn charge(&self, key: &FlowKey, total: u32, now: Nanos) -> Result<(), Refusal> {
        let guard = guard::Guard::new(Lines::of(&self.own));
        guard.map_or(Ok(()), |guard| guard.charge(cast(key.flow().peer_ip), total, now))
    }

    /// Gives the budgets back what a session's first `packets` cost, now that it is vouched for.
    pub(crate) fn refund(&self, key: &FlowKey, packets: u32) {
        for guard in self.both().filter_map(guard::Guard::new) {
            guard.refund(cast(key.flow().peer_ip), packets.into());
        }
    }

    /// Tells the XDP program that the kernel delivers datagrams for this flow's address and port to the router.
    pub(crate) fn note_destination(&self, flow: &Flow, now: Nanos) {
        let Some(guard) = self.program_guard() else { return };
        let Some((line, tag)) = guard.destination(cast(flow.local_ip), flow.local_port.into()) else { return };

        // The destination keeps its word if it has one, and otherwise takes the one that expires first.
        let word = (0..8).min_by_key(|&word| (line.get(word) >> 32 != tag, line.get(word) as u32)).unwrap_or(0);
        let entry = tag << 32 | ((now >> DESTINATION_UNIT_BITS) + DESTINATION_LIFETIME);
        // Every queue reads this line in a flood, so it is written only when it changes.
        if line.get(word) != entry {
            line.set(word, entry);
        }
    }

    /// Tells the XDP program of a pending session. Returns false if there is no room.
    pub(crate) fn add(&self, key: &FlowKey) -> bool {
        let Some((tag, [first, second])) = self.buckets_of(key) else { return true };
        let used = |bucket| (0..WAYS).filter(|&way| tag_at(bucket, way) != 0).count();
        let order =
            if used(first) < CROWDED || used(first) <= used(second) { [first, second] } else { [second, first] };
        let Some((bucket, way)) = replace_matching(order, |found| (found == 0).then_some(tag)) else { return false };
        // The way's last session may have used up its meter.
        bucket.clear_in_meter(way, u32::MAX);
        true
    }

    /// Tells the XDP program that a session is accepted.
    pub(crate) fn accept(&self, key: &FlowKey, is_established: bool) {
        self.change_state(key, 0, |_| if is_established { ACCEPTED | ESTABLISHED } else { ACCEPTED });
    }

    /// Tells the XDP program whether an accepted session is established.
    pub(crate) fn set_established(&self, key: &FlowKey, is_established: bool) {
        self.change_state(
            key,
            ACCEPTED,
            |state| if is_established { state | ESTABLISHED } else { state & !ESTABLISHED },
        );
    }

    /// Whether the XDP program has [passed](PASSED) a packet of an accepted session since its lease last began.
    pub(crate) fn has_passed(&self, key: &FlowKey) -> bool {
        let Some((tag, buckets)) = self.buckets_of(key) else { return true };
        find_accepted(buckets, tag).is_some_and(|(bucket, way)| meter_at(bucket, way) & PASSED != 0)
    }

    /// Whether the XDP program has [passed](PASSED) a packet of a session in spite of its lease, as it does a fragment.
    pub(crate) fn has_left_lease(&self, key: &FlowKey) -> bool {
        let found = self.buckets_of(key).and_then(|(tag, buckets)| find_accepted(buckets, tag));
        found.is_some_and(|(bucket, way)| tag_at(bucket, way) & LEASED != 0 && meter_at(bucket, way) & PASSED != 0)
    }

    /// Has the XDP program steer an accepted session's packets, if it has [passed](PASSED) one and none was [`UNUSUAL`].
    pub(crate) fn begin_lease(&self, key: &FlowKey) {
        let Some((tag, buckets)) = self.buckets_of(key) else { return };
        let Some((bucket, way)) = find_accepted(buckets, tag) else { return };

        let meter = meter_at(bucket, way);
        if meter & UNUSUAL != 0 {
            bucket.clear_in_meter(way, UNUSUAL);
        } else if meter & PASSED != 0 {
            change_state(buckets, tag, ACCEPTED, |state| state | LEASED);
            bucket.clear_in_meter(way, PASSED);
        }
    }

    /// Has the XDP program leave a session's packets to the kernel.
    pub(crate) fn end_lease(&self, key: &FlowKey) {
        self.change_state(key, ACCEPTED, |state| state & !LEASED);
    }

    /// Tells the XDP program that a session has closed.
    pub(crate) fn remove(&self, key: &FlowKey) {
        let Some((tag, buckets)) = self.buckets_of(key) else { return };
        replace_matching(buckets, |found| (found & !STATE_BITS == tag).then_some(0));
    }

    fn change_state(&self, key: &FlowKey, accepted: u32, change: impl Fn(u32) -> u32) {
        if let Some((tag, buckets)) = self.buckets_of(key) {
            change_state(buckets, tag, accepted, change);
        }
    }

    /// A flow's tag and its two buckets, or `None` if there is no XDP program.
    fn buckets_of(&self, key: &FlowKey) -> Option<(u32, [AtomicLine<'_>; 2])> {
        let lines = self.program_lines()?;
        let Place { tag, buckets: [first, second] } = self.program_guard()?.place(&key.flow().into());
        Some((tag, [lines.line(first)?, lines.line(second)?]))
    }
}

/// What the XDP program and a loop tell each other of one receive queue. Without a program it does nothing.
#[derive(Clone, Copy)]
pub struct QueueGauge<'a> {
    guard: Option<guard::Guard<Lines<'a>>>,
    queue: u32,
}

impl QueueGauge<'_> {
    /// How many packets the program has steered to the queue.
    #[inline]
    pub fn steered(self) -> u64 {
        self.guard.and_then(|guard| guard.queue_line(self.queue)).map_or(0, |line| line.get(guard::STEERED))
    }

    /// Has the program drop the queue's packets once it has [`steered`](Self::steered) so many.
    #[inline]
    pub fn set_full_at(self, steered: u64) {
        self.set(guard::FULL_AT, steered.max(1));
    }

    /// Sets how many packets may be using the queue's [spare room](guard::Guard::take_spare_room).
    pub fn set_spare_room(self, packets: u32) {
        self.set(guard::SPARE_ROOM, packets.into());
    }

    /// Lets the program use the queue's spare room again, but for the packets that are still `waiting`.
    #[inline]
    pub fn return_spare_room(self, waiting: u32) {
        if let Some(guard) = self.guard {
            guard.return_spare_room(self.queue, waiting);
        }
    }

    /// Writes only a change, because the program needs the line for every packet.
    #[inline]
    fn set(self, word: usize, value: u64) {
        if let Some(line) = self.guard.and_then(|guard| guard.queue_line(self.queue))
            && line.get(word) != value
        {
            line.set(word, value);
        }
    }
}

/// Returns the bucket and the way of an accepted session's tag.
fn find_accepted(buckets: [AtomicLine<'_>; 2], tag: u32) -> Option<(AtomicLine<'_>, usize)> {
    let mut ways = buckets.into_iter().flat_map(|bucket| (0..WAYS).map(move |way| (bucket, way)));
    ways.find(|&(bucket, way)| tag_at(bucket, way) & !(LEASED | ESTABLISHED) == tag | ACCEPTED)
}

/// Changes the [`STATE_BITS`] of a session's tag, if its [`ACCEPTED`] bit is as in `accepted`.
fn change_state(buckets: [AtomicLine<'_>; 2], tag: u32, accepted: u32, change: impl Fn(u32) -> u32) {
    let is_wanted = |found: u32| found & !(LEASED | ESTABLISHED) == tag | accepted;
    replace_matching(buckets, |found| is_wanted(found).then(|| tag | change(found & STATE_BITS)));
}

/// Changes the first tag for which there is a `replacement`, and returns its bucket and its way in that bucket.
fn replace_matching(
    buckets: [AtomicLine<'_>; 2],
    replacement: impl Fn(u32) -> Option<u32>,
) -> Option<(AtomicLine<'_>, usize)> {
    for bucket in buckets {
        for way in 0..WAYS {
            // Each word holds two tags.
            let shift = way % 2 * 32;
            let change = |pair: u64| {
                let old = (pair >> shift) as u32;
                replacement(old).map(|new| pair ^ u64::from(old ^ new) << shift)
            };
            if bucket.0[way / 2].fetch_update(Relaxed, Relaxed, change).is_ok() {
                return Some((bucket, way));
            }
        }
    }
    None
}

#[derive(Clone, Copy)]
struct Lines<'a>(&'a [[AtomicU64; 8]]);

impl<'a> Lines<'a> {
    fn of(words: &'a Words) -> Self {
        Self((**words).as_ref().as_chunks().0)
    }
}

impl<'a> LineTable for Lines<'a> {
    type Line = AtomicLine<'a>;

    fn line(self, number: u32) -> Option<AtomicLine<'a>> {
        self.0.get(number as usize).map(AtomicLine)
    }
}

#[derive(Clone, Copy)]
struct AtomicLine<'a>(&'a [AtomicU64; 8]);

impl AtomicLine<'_> {
    fn clear_in_meter(self, way: usize, bits: u32) {
        self.0[(WAYS + way) / 2].fetch_and(!(u64::from(bits) << (way % 2 * 32)), Relaxed);
    }
}

impl Line for AtomicLine<'_> {
    fn get(self, word: usize) -> u64 {
        self.0[word].load(Relaxed)
    }

    fn set(self, word: usize, value: u64) {
        self.0[word].store(value, Relaxed);
    }

    fn add(self, word: usize, amount: u64) {
        self.0[word].fetch_add(amount, Relaxed);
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
            let buckets = guard.program_lines().unwrap().0[BUCKETS as usize..].iter().map(AtomicLine);
            buckets.flat_map(|bucket| (0..WAYS).map(move |way| tag_at(bucket, way))).filter(|&tag| tag != 0)
        };
        assert!(keys().all(|key| guard.add(&key)));
        for key in keys().step_by(2) {
            guard.accept(&key, false);
        }
        assert_eq!((tags().count(), tags().filter(|tag| tag & ACCEPTED != 0).count()), (128_000, 64_000));
        for key in keys() {
            guard.remove(&key);
        }
        assert_eq!(tags().count(), 0);
    }
}
