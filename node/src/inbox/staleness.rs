//! Deciding which packets have waited too long to be worth handling.
//!
//! Packets are judged in small groups as the node comes to them, and not when their batch is taken, so the limit holds
//! however slowly the batch is handled. Each result is kept, so a second pass over the batch sees the same events.
//!
//! A limit that the operator has set always holds. The default one holds only during an [overload](super::overload).

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU16, AtomicUsize};

use net64_abi::control::Welcome;

use crate::clock::coarse_now;

use super::overload::{Backlog, OverloadWatch};

/// How many entries are judged by one reading of the clock.
pub(super) const GROUP_LEN: usize = u16::BITS as usize;

/// Which packets of a batch are stale. Some fields are atomic because the batch is read through shared references.
pub(super) struct Staleness {
    /// The longest wait that is allowed, in nanoseconds.
    limit: u64,
    /// The longest wait that is allowed during an overload. Finding one takes half of this time, so the watch for it begins
    /// with the other half left.
    overload_limit: u64,
    /// No packet can be stale, and the watch has nothing to do, until the oldest has waited this long.
    harmless_wait: i64,
    overload: OverloadWatch,
    /// The smallest difference yet seen between this process's clock and a time from the router. It is more than a
    /// moment only across time namespaces. While it is too high, no packet is wrongly skipped.
    skew: AtomicI64,
    earliest_arrival: u64,
    latest_arrival: u64,
    /// For each group that has been judged, a bit for each stale entry.
    stale: Box<[AtomicU16]>,
    groups_judged: AtomicUsize,
}

impl Staleness {
    pub(super) fn new(welcome: &Welcome, max_batch: usize) -> Self {
        Self {
            limit: u64::MAX,
            overload_limit: u64::MAX,
            harmless_wait: i64::MAX,
            overload: OverloadWatch::default(),
            skew: AtomicI64::new(coarse_now().wrapping_sub(welcome.clock) as i64),
            earliest_arrival: 0,
            latest_arrival: 0,
            stale: bytemuck::zeroed_slice_box(max_batch.div_ceil(GROUP_LEN)),
            groups_judged: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(super) fn start_batch(&mut self, limit_ns: u64, overload_limit_ns: u64) {
        self.limit = limit_ns;
        self.overload_limit = overload_limit_ns;
        self.harmless_wait = limit_ns.min(overload_limit_ns / 2) as i64;
        self.earliest_arrival = u64::MAX;
        self.latest_arrival = 0;
        *self.groups_judged.get_mut() = 0;
    }

    /// Records when an entry of the batch arrived. The first and the last entry from each lane are enough.
    #[inline]
    pub(super) fn note_arrival(&mut self, arrived: u64) {
        self.earliest_arrival = self.earliest_arrival.min(arrived);
        self.latest_arrival = self.latest_arrival.max(arrived);
    }

    /// Returns a bit for each stale entry in a group.
    ///
    /// The closures are called only the first time, and only if the batch's oldest entry has waited for long. `find_stale`
    /// is given a test of arrival times, and returns the bits.
    #[inline]
    pub(super) fn stale_in_group(
        &self,
        group: usize,
        backlog: impl FnOnce() -> Backlog,
        find_stale: impl FnOnce(&dyn Fn(u64) -> bool) -> u16,
    ) -> u16 {
        if group >= self.groups_judged.load(Relaxed) {
            let now = coarse_now();
            let skew = self.skew.load(Relaxed).min(now.wrapping_sub(self.latest_arrival) as i64);
            let wait_of = |arrived: u64| (now.wrapping_sub(arrived) as i64).saturating_sub(skew);
            let mut stale = 0;
            if wait_of(self.earliest_arrival) > self.harmless_wait {
                let limit = self.limit_in_force(now, backlog);
                stale = find_stale(&|arrived| wait_of(arrived) > limit);
            }

            self.stale[group].store(stale, Relaxed);
            self.skew.store(skew, Relaxed);
            self.groups_judged.store(group + 1, Relaxed);
        }
        self.stale[group].load(Relaxed)
    }

    #[cold]
    fn limit_in_force(&self, now: u64, backlog: impl FnOnce() -> Backlog) -> i64 {
        let is_overloaded = self.overload.observe(now, self.overload_limit / 2, backlog);
        let limit = if is_overloaded { self.limit.min(self.overload_limit) } else { self.limit };
        limit.try_into().unwrap_or(i64::MAX)
    }
}
