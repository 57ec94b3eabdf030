//! One loop's index from flows to the sessions that live on it: a hash table with linear probing.
//!
//! It is ours and not a library's because it never resizes or leaves tombstones, so churn causes no pause, and because
//! a batch's slots can be prefetched.

use std::hash::Hasher;

use bytemuck::Zeroable;
use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;
use net64_abi::memory::prefetch;

use crate::key::Key;
use crate::policy::SECOND;
use crate::tables::Pages;
use crate::{Nanos, Policy};

/// A session, and the part of its state that every packet changes. Keeping that here, out of the shared entry, stops
/// the entry's cache line from bouncing between a loop and its TX worker.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Slot {
    /// When the session will have paid for all that it has sent, at the permitted rate. It is never earlier than the
    /// last packet and at most a second later, so it also tells how long the session has been silent.
    pub(super) paid_until: Nanos,
    pub(super) hash: u32,
    /// The session's index. In an empty slot it is one that no table has.
    pub(super) index: u32,
}

impl Slot {
    const EMPTY: Self = Self { paid_until: 0, hash: 0, index: u32::MAX };

    #[inline]
    pub(super) fn session(&self) -> Option<u32> {
        Some(self.index).filter(|&index| index != Self::EMPTY.index)
    }

    /// What `paid_until` becomes with one more packet, unless that would be more than a second away.
    #[inline]
    pub(super) fn paid_after(&self, price: Nanos, now: Nanos) -> Option<Nanos> {
        Some(now.max(self.paid_until) + price).filter(|&due| due <= now + SECOND)
    }
}

pub(super) struct Flows {
    /// At most half full, so every probe ends.
    slots: Pages<Slot>,
    len: u32,
    capacity: u32,
    seed: u64,
    shared_seed: SharedSeed,
}

pub(super) struct FlowHasher<'a> {
    seed: u64,
    shared_seed: SharedSeed,
    slots: &'a [Slot],
    mask: u32,
}

impl FlowHasher<'_> {
    /// Hashes a key, and starts fetching the slot at which the search for it starts.
    #[inline(always)]
    pub(super) fn hash(&self, key: &Key) -> u32 {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared_seed);
        let [first, second, third, fourth] = key.addresses;
        if key.is_v6() {
            hasher.write_u128(u128::from(first) << 64 | u128::from(second));
            hasher.write_u128(u128::from(third) << 64 | u128::from(fourth));
        } else {
            hasher.write_u64(first);
        }
        hasher.write_u32(key.ports);
        let hash = hasher.finish();
        let hash = (hash ^ hash >> 32) as u32;
        prefetch(self.slots.as_ptr().wrapping_add((hash & self.mask) as usize));
        hash
    }
}

impl Flows {
    pub(super) fn new(capacity: u32, Policy { hash_key: key, .. }: &Policy) -> Self {
        let mut slots = Pages::zeroed((2 * capacity as usize).next_power_of_two());
        slots.fill(Slot::EMPTY);
        Self { slots, len: 0, capacity, seed: key[0], shared_seed: SharedSeed::from_u64(key[1]) }
    }

    #[inline(always)]
    pub(super) fn hasher(&self) -> FlowHasher<'_> {
        FlowHasher {
            seed: self.seed,
            shared_seed: self.shared_seed.clone(),
            slots: &self.slots,
            mask: self.slots.len() as u32 - 1,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// How many positions there are.
    pub(super) fn positions(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub(super) fn slot(&mut self, position: usize) -> &mut Slot {
        &mut self.slots[position]
    }

    #[inline]
    pub(super) fn slots(&mut self) -> &mut [Slot] {
        &mut self.slots
    }

    /// Sets `position` to that of the first session with this hash, or else an empty slot. Returns that slot's index.
    #[inline(always)]
    pub(super) fn guess(&self, hash: u32, position: &mut u32) -> u32 {
        let Some(last) = self.slots.len().checked_sub(1) else { return u32::MAX };
        let mut at = hash as usize & last;
        loop {
            let Slot { hash: found, index, .. } = self.slots[at];
            if found == hash || index == Slot::EMPTY.index {
                *position = at as u32;
                return index;
            }
            at = (at + 1) & last;
        }
    }

    /// The position of the first session with this hash that `is_it` returns something for, and that something.
    #[inline]
    pub(super) fn find<T>(&self, hash: u32, mut is_it: impl FnMut(u32) -> Option<T>) -> Option<(usize, T)> {
        let mut position = self.wrap(hash as usize);
        loop {
            let slot = &self.slots[position];
            let session = slot.session()?;
            if slot.hash == hash
                && let Some(found) = is_it(session)
            {
                return Some((position, found));
            }
            position = self.wrap(position + 1);
        }
    }

    /// Adds a session. The table must not be full.
    pub(super) fn insert(&mut self, hash: u32, session: u32, paid_until: Nanos) {
        let mut position = self.wrap(hash as usize);
        while self.slots[position].session().is_some() {
            position = self.wrap(position + 1);
        }
        self.slots[position] = Slot { paid_until, hash, index: session };
        self.len += 1;
    }

    /// Empties a position, and moves later slots back so that no probe stops short at the gap.
    pub(super) fn remove(&mut self, mut gap: usize) {
        let mut position = self.wrap(gap + 1);
        while self.slots[position].session().is_some() {
            let probed = self.wrap(position.wrapping_sub(self.slots[position].hash as usize));
            if probed >= self.wrap(position.wrapping_sub(gap)) {
                self.slots[gap] = self.slots[position];
                gap = position;
            }
            position = self.wrap(position + 1);
        }
        self.slots[gap] = Slot::EMPTY;
        self.len -= 1;
    }

    #[inline]
    fn wrap(&self, position: usize) -> usize {
        position & (self.slots.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_session_stays_findable_through_collisions_and_removals() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut flows = Flows::new(16, &Policy::default());
        let mut present: Vec<(u32, u32)> = Vec::new();
        let position =
            |flows: &Flows, (hash, session)| flows.find(hash, |it| (it == session).then_some(())).map(|f| f.0);
        for session in 0..20_000 {
            if flows.is_full() || (random.bool() && !present.is_empty()) {
                let gone = present.swap_remove(random.usize(..present.len()));
                flows.remove(position(&flows, gone).unwrap());
                assert_eq!(position(&flows, gone), None);
            } else {
                // Hashes crowd around the end of the table, so that runs are long and wrap.
                let hash = random.u32(26..38);
                flows.insert(hash, session, 0);
                present.push((hash, session));
            }
            assert!(present.iter().all(|&entry| position(&flows, entry).is_some()));
        }
    }
}
