//! The client's copy of the slots of its view, with the baselines that deltas are read against.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use crate::sim::{EntityId, Kind, Sample};
use crate::wire::bits::Reader;
use crate::wire::delta::{self, Update};
use crate::wire::{Ack, SLOTS, SnapshotHeader};

/// A slot's samples are kept until a later one is the baseline. More than this many pile up only if the shard has
/// stopped getting the client's acknowledgements.
const MAX_KEPT_SAMPLES: usize = 256;

/// One update of a snapshot.
#[derive(Clone, Copy)]
pub struct SlotUpdate {
    pub slot: u8,
    /// The entity that the update is about.
    pub id: EntityId,
    pub update: Update,
}

pub type Updates = ArrayVec<SlotUpdate, SLOTS>;

struct Received {
    /// The number of the snapshot that had the sample.
    snapshot: u16,
    sample: Sample,
}

#[derive(Default)]
struct Slot {
    id: EntityId,
    /// The entity's samples, oldest first. There are none while the slot is empty.
    samples: VecDeque<Received>,
}

impl Slot {
    /// Returns the last sample that came in a snapshot up to `acknowledged`, and forgets those before it.
    fn baseline(&mut self, acknowledged: u16) -> Option<&Sample> {
        let is_acknowledged = |received: &Received| acknowledged.wrapping_sub(received.snapshot) as i16 >= 0;
        while self.samples.get(1).is_some_and(is_acknowledged) || self.samples.len() > MAX_KEPT_SAMPLES {
            self.samples.pop_front();
        }
        let oldest = self.samples.front()?;
        is_acknowledged(oldest).then_some(&oldest.sample)
    }

    fn apply(&mut self, id: EntityId, update: Update, snapshot: u16) {
        if self.id != id || update == Update::Gone {
            self.samples.clear();
        }
        self.id = id;
        if let Update::Delta(sample) | Update::Whole(_, sample) = update {
            self.samples.push_back(Received { snapshot, sample });
        }
    }
}

#[derive(Default)]
pub struct Replica {
    slots: Vec<Slot>,
    ack: Option<Ack>,
    needs_whole_samples: bool,
}

impl Replica {
    /// Returns the entities in view, each with its latest sample.
    pub fn entities(&self) -> impl Iterator<Item = (EntityId, &Sample)> {
        self.slots.iter().filter_map(|slot| Some((slot.id, &slot.samples.back()?.sample)))
    }

    /// Which snapshots have been read, if any have.
    pub fn ack(&self) -> Option<Ack> {
        self.ack
    }

    /// Whether the last snapshot could not be read.
    pub fn needs_whole_samples(&self) -> bool {
        self.needs_whole_samples
    }

    /// Applies and returns all of a snapshot's updates. If any cannot be read, none is applied.
    pub fn read(&mut self, header: &SnapshotHeader, viewer: &Sample, bytes: &[u8]) -> Option<Updates> {
        let before = self.ack.unwrap_or(Ack { last: u16::MAX, missed: 0 });
        // A number comes twice only if a hand-off was called off after the other shard had begun to send.
        let Ok(gap @ 1..) = u32::try_from(header.number.wrapping_sub(before.last) as i16) else { return None };

        let updates = self.decode(header, viewer, &mut Reader::new(bytes));
        self.needs_whole_samples = updates.is_none();
        for &SlotUpdate { slot, id, update } in updates.as_ref()? {
            self.slots[usize::from(slot)].apply(id, update, header.number);
        }

        let newly_missed = !u32::MAX.unbounded_shl(gap - 1);
        self.ack = Some(Ack { last: header.number, missed: before.missed.unbounded_shl(gap) | newly_missed });
        updates
    }

    fn decode(&mut self, header: &SnapshotHeader, viewer: &Sample, bits: &mut Reader<'_>) -> Option<Updates> {
        let count = bits.bits(delta::SLOT_COUNT_BITS)? as usize;
        if count > SLOTS {
            return None;
        }
        self.slots.resize_with(count.max(self.slots.len()), Slot::default);

        let acknowledged = header.number.wrapping_sub(header.unacknowledged);
        let mut updates = Updates::new();
        let mut checksum = 0;
        for (index, slot) in (0..).zip(&mut self.slots[..count]) {
            if !bits.flag()? {
                continue;
            }
            let update = delta::read(bits, viewer, slot.baseline(acknowledged))?;
            let id = if let Update::Whole(id, _) = update { id } else { slot.id };
            if let Update::Delta(sample) | Update::Whole(_, sample) = update
                && id.kind() == Kind::Player
            {
                checksum = sample.mix_into(checksum);
            }
            updates.push(SlotUpdate { slot: index, id, update });
        }
        ((checksum >> 24) as u8 == header.checksum).then_some(updates)
    }
}
