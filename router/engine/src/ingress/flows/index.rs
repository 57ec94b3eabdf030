//! A hash table with linear probing, from the hash of a flow to the index of its session.
//!
//! It is ours and not a library's because it never resizes or leaves tombstones, so churn causes no pause, and because
//! a batch's slots can be prefetched.

use std::ops::Range;

use bytemuck::Zeroable;
use net64_abi::memory::prefetch;

use crate::flow_key::{FlowHasher, FlowKey};
use crate::pages::Pages;
use crate::time::Nanos;

/// The session index of an empty slot. No session table is that large.
const EMPTY: u32 = u32::MAX;

/// A session, and the part of its state that every packet changes.
///
/// Keeping that here, out of the shared entry, stops the entry's cache line from bouncing between a loop and its TX
/// worker.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Slot {
    /// The session's [rate limit](crate::rate). It is never earlier than the last packet and at most a second later, so
    /// it also tells how long the session has been silent.
    pub(super) next_allowed_ns: Nanos,
    pub(super) hash: u32,
    pub(super) session: u32,
}

const EMPTY_SLOT: Slot = Slot { next_allowed_ns: 0, hash: 0, session: EMPTY };

pub(super) struct FlowIndex {
    /// At most half of the slots are used, so every probe ends.
    slots: Pages<Slot>,
    /// A bit for each slot that is used. Most tables are nearly empty, and a scan then reads only these.
    used: Box<[u64]>,
    len: u32,
    capacity: u32,
}

/// Hashes keys, and starts fetching the slot at which the search for each will start.
pub(crate) struct SlotHasher<'a> {
    /// A copy, so that a loop over packets can keep the seeds in registers.
    hasher: FlowHasher,
    slots: &'a [Slot],
    mask: u32,
}

impl SlotHasher<'_> {
    #[inline(always)]
    pub(crate) fn hash(&self, key: &FlowKey) -> u32 {
        let hash = self.hasher.hash(key);
        prefetch(self.slots.as_ptr().wrapping_add((hash & self.mask) as usize));
        hash
    }
}

impl FlowIndex {
    pub(super) fn new(capacity: u32) -> Self {
        let mut slots = Pages::zeroed((2 * capacity as usize).next_power_of_two());
        slots.fill(EMPTY_SLOT);
        Self { used: bytemuck::zeroed_slice_box(slots.len().div_ceil(64)), slots, len: 0, capacity }
    }

    #[inline(always)]
    pub(super) fn prefetching(&self, hasher: &FlowHasher) -> SlotHasher<'_> {
        SlotHasher { hasher: hasher.clone(), slots: &self.slots, mask: self.slots.len() as u32 - 1 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// How many more sessions fit.
    pub(super) fn room(&self) -> u32 {
        self.capacity - self.len
    }

    /// How many slots there are, used or not.
    pub(super) fn positions(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub(super) fn slot(&self, position: usize) -> &Slot {
        &self.slots[position]
    }

    #[inline(always)]
    pub(super) fn next_allowed_ns(&mut self, position: usize) -> &mut Nanos {
        &mut self.slots[position].next_allowed_ns
    }

    /// The session index at any position. For an empty slot it is one that no session has.
    #[inline(always)]
    pub(super) fn session_at(&self, position: usize) -> Option<u32> {
        self.slots.get(position).map(|slot| slot.session)
    }

    /// The first of these positions that has a session.
    #[inline]
    pub(super) fn first_used(&self, mut positions: Range<usize>) -> Option<usize> {
        while !positions.is_empty() {
            match self.used.get(positions.start / 64)? >> (positions.start % 64) {
                0 => positions.start = (positions.start + 1).next_multiple_of(64),
                bits => return positions.nth(bits.trailing_zeros() as usize),
            }
        }
        None
    }

    /// The position of the first slot that has this hash or is empty, and the session index there.
    #[inline(always)]
    pub(super) fn guess(&self, hash: u32) -> (usize, u32) {
        // There are always slots. Saying so lets the compiler drop the bounds check from the loop.
        let Some(mask) = self.slots.len().checked_sub(1) else { return (0, EMPTY) };
        let mut position = hash as usize & mask;
        loop {
            let slot = &self.slots[position];
            if slot.hash == hash || slot.session == EMPTY {
                return (position, slot.session);
            }
            position = (position + 1) & mask;
        }
    }

    /// The position and the index of each session that has this hash.
    #[inline]
    pub(super) fn matches(&self, hash: u32) -> impl Iterator<Item = (usize, u32)> {
        let probed = (hash as usize..).map(|position| self.wrap(position));
        let used = probed.take_while(|&position| self.slots[position].session != EMPTY);
        used.filter(move |&position| self.slots[position].hash == hash)
            .map(|position| (position, self.slots[position].session))
    }

    /// Adds a session. The table must not be full.
    pub(super) fn insert(&mut self, slot: Slot) {
        let mut position = self.wrap(slot.hash as usize);
        while self.slots[position].session != EMPTY {
            position = self.wrap(position + 1);
        }
        self.slots[position] = slot;
        self.used[position / 64] |= 1 << (position % 64);
        self.len += 1;
    }

    /// Empties a position, and moves later slots back so that no probe stops short at the gap.
    pub(super) fn remove(&mut self, mut gap: usize) {
        let mut position = self.wrap(gap + 1);
        while self.slots[position].session != EMPTY {
            let distance_from_start = self.wrap(position.wrapping_sub(self.slots[position].hash as usize));
            let distance_from_gap = self.wrap(position.wrapping_sub(gap));
            if distance_from_start >= distance_from_gap {
                self.slots[gap] = self.slots[position];
                gap = position;
            }
            position = self.wrap(position + 1);
        }
        self.slots[gap] = EMPTY_SLOT;
        self.used[gap / 64] &= !(1 << (gap % 64));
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

    fn position_of(index: &FlowIndex, slot: &Slot) -> Option<usize> {
        index.matches(slot.hash).find(|&(_, session)| session == slot.session).map(|(position, _)| position)
    }

    #[test]
    fn every_session_stays_findable_through_collisions_and_removals() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut index = FlowIndex::new(40);
        let mut present = Vec::new();
        for session in 0..20_000 {
            if index.is_full() || (random.bool() && !present.is_empty()) {
                let gone = present.swap_remove(random.usize(..present.len()));
                index.remove(position_of(&index, &gone).unwrap());
                assert_eq!(position_of(&index, &gone), None);
            } else {
                // Hashes crowd around the end of the table, so that runs are long and wrap.
                let slot = Slot { next_allowed_ns: 0, hash: random.u32(122..134), session };
                index.insert(slot);
                present.push(slot);
            }
            assert!(present.iter().all(|slot| position_of(&index, slot).is_some()));

            let mut positions = random.usize(..index.positions())..random.usize(..=index.positions());
            assert_eq!(index.first_used(positions.clone()), positions.find(|&at| index.slot(at).session != EMPTY));
        }
    }
}
