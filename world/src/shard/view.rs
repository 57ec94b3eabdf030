//! What one client knows of the other entities, and what to tell it next.
//!
//! Each entity that a client sees has a *slot* in its view, and the client has the same table. A slot's *baseline* is
//! the last sample that the client has acknowledged, and updates are deltas against it.
//!
//! Nothing is ever queued for a client. Each snapshot is made from the world as it is, so one that is left out or lost
//! only makes the next one's deltas larger.

use std::cmp::Reverse;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::scene::{Entity, Scene};
use crate::bit_set;
use crate::sim::{EntityId, Kind, Sample, Tick};
use crate::wire::bits::Writer;
use crate::wire::{Ack, SLOTS, delta};

/// How far a player can see, in metres. In a crowd its range shrinks until [`MAX_VISIBLE`] entities fit.
pub const VIEW_RANGE: f64 = 150.0;

/// The most entities that a player is shown.
pub const MAX_VISIBLE: usize = 48;

/// The smallest that a range gets, in metres.
const MIN_RANGE: f64 = 2.0;

/// An entity stays in view until it is this many times the range away, so that the edge does not flicker.
pub const RANGE_HYSTERESIS: f64 = 1.1;

/// The most entities that one search for new ones looks at, however large the crowd.
const MAX_SEARCHED: usize = 4 * MAX_VISIBLE;

/// How many snapshots can be in flight. That is enough for a round trip of a second and a half.
const WINDOW: u16 = 32;

/// An item, a shot or a departure is repeated once in this many snapshots, until it is acknowledged.
const REPEAT_PERIOD: u8 = 4;

/// A slot's urgency grows by this much in each of its periods. Every period divides it.
const URGENCY_PER_PERIOD: u16 = 12;

/// A little over the bytes that a usual update takes, for deciding how many fit.
const UPDATE_BYTES: usize = 10;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum SlotState {
    #[default]
    Free,
    Shown,
    /// The entity is out of view, and the client has yet to acknowledge that.
    Leaving,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Slot {
    id: EntityId,
    /// The index at which the scene last had the entity. After a hand-off it is looked up again.
    #[serde(skip)]
    entity: u32,
    /// For a player, the tick of the baseline. For anything else, the tick of its only sample.
    tick: Tick,
    is_acknowledged: bool,
    state: SlotState,
    /// How many snapshots have left this slot out since it was last in one.
    waited: u8,
}

/// A slot that should be in the next snapshot. If not all such slots fit, the most urgent go.
#[derive(Clone, Copy)]
struct DueSlot {
    urgency: u16,
    index: u8,
}

type DueSlots = ArrayVec<DueSlot, SLOTS>;

/// A snapshot that is in flight.
#[derive(Default, Serialize, Deserialize)]
struct SentSnapshot {
    tick: Tick,
    bytes: u16,
    /// The set of the slots that the snapshot updated.
    slots: u64,
    /// For each of those slots in turn, how many ticks older than the snapshot its sample was.
    ages: ArrayVec<u8, SLOTS>,
    /// The set of the slots that have been put to another use since.
    outdated: u64,
}

#[derive(Serialize, Deserialize)]
pub struct View {
    slots: ArrayVec<Slot, SLOTS>,
    /// A ring of the snapshots in flight, indexed by their numbers.
    sent: [SentSnapshot; WINDOW as usize],
    next_number: u16,
    last_acknowledged: u16,
    was_ever_acknowledged: bool,
    /// How far the player sees at present, in metres.
    range: f64,
}

impl Default for View {
    fn default() -> Self {
        Self {
            slots: ArrayVec::new(),
            sent: Default::default(),
            next_number: 0,
            last_acknowledged: u16::MAX,
            was_ever_acknowledged: false,
            range: VIEW_RANGE,
        }
    }
}

/// The player for whom a snapshot is written.
pub struct Viewer {
    pub character: u32,
    /// The index of the player's entity in the scene.
    pub entity: u32,
    /// The player's position at the snapshot's tick.
    pub sample: Sample,
    /// The value of [`Settings::near`](super::Settings::near).
    pub near: f64,
}

/// What [`View::write`] put in a snapshot.
pub struct Written {
    pub checksum: u8,
    pub samples: usize,
    /// How many entities are in view, whether or not this snapshot updates them.
    pub in_view: usize,
}

/// What an acknowledgement shows to have arrived since the one before.
pub struct Delivery {
    pub bytes: usize,
    /// When the last of those bytes were sent.
    pub last_sent: Tick,
}

impl View {
    /// The number of the next snapshot.
    pub fn next_number(&self) -> u16 {
        self.next_number
    }

    /// Whether the client has acknowledged any snapshot yet.
    pub fn was_ever_acknowledged(&self) -> bool {
        self.was_ever_acknowledged
    }

    /// How far the next snapshot's number is past that of the last one that was acknowledged.
    pub fn unacknowledged(&self) -> u16 {
        self.next_number.wrapping_sub(self.last_acknowledged)
    }

    pub fn is_window_full(&self) -> bool {
        self.unacknowledged() > WINDOW
    }

    /// Returns the numbers of the snapshots in flight, oldest first.
    fn in_flight(&self) -> impl Iterator<Item = u16> + use<> {
        let next = self.next_number;
        (1..self.unacknowledged().min(WINDOW + 1)).rev().map(move |back| next.wrapping_sub(back))
    }

    fn sent_mut(&mut self, number: u16) -> &mut SentSnapshot {
        &mut self.sent[usize::from(number % WINDOW)]
    }

    /// Moves the baselines on to the snapshots that the client has had. Returns `None` if `ack` says nothing new.
    pub fn acknowledge(&mut self, ack: Ack) -> Option<Delivery> {
        if !(1..self.unacknowledged()).contains(&ack.last.wrapping_sub(self.last_acknowledged)) {
            return None;
        }

        // Bit n of this set stands for the snapshot n before `ack.last`, which itself did arrive.
        let missed = u64::from(ack.missed) << 1;
        let mut bytes = 0;
        let mut last_sent = None;
        for number in self.in_flight().take_while(|&number| ack.last.wrapping_sub(number) < WINDOW) {
            let sent = std::mem::take(self.sent_mut(number));
            if !bit_set::contains(missed, ack.last.wrapping_sub(number).into()) {
                bytes += usize::from(sent.bytes);
                last_sent = Some(sent.tick);
                self.acknowledge_slots(&sent);
            }
        }

        self.last_acknowledged = ack.last;
        self.was_ever_acknowledged = true;
        Some(Delivery { bytes, last_sent: last_sent? })
    }

    #[inline]
    fn acknowledge_slots(&mut self, sent: &SentSnapshot) {
        for (index, &age) in bit_set::members(sent.slots).zip(&sent.ages) {
            if bit_set::contains(sent.outdated, index) {
                continue;
            }
            let Some(slot) = self.slots.get_mut(index) else { break };
            match (slot.state, slot.id.kind()) {
                (SlotState::Shown, Kind::Player) => {
                    slot.is_acknowledged = true;
                    slot.tick = sent.tick.plus(-i32::from(age));
                }
                (SlotState::Shown, _) => slot.is_acknowledged = true,
                _ => slot.state = SlotState::Free,
            }
        }
    }

    /// Assumes from now on that the client knows nothing, so that it gets whole samples again.
    pub fn forget_baselines(&mut self) {
        for slot in &mut self.slots {
            slot.is_acknowledged = false;
        }
        for sent in &mut self.sent {
            sent.outdated = u64::MAX;
        }
    }

    /// Puts a slot to a new use. It is due at once, and no snapshot in flight can acknowledge it.
    fn assign(&mut self, index: usize, slot: Slot) {
        self.slots[index] = Slot { is_acknowledged: false, waited: REPEAT_PERIOD, ..slot };
        for number in self.in_flight() {
            self.sent_mut(number).outdated |= 1 << index;
        }
    }

    /// Writes the next snapshot's updates in about `budget` bytes. Call [`record_sent`](Self::record_sent) afterwards.
    pub fn write(&mut self, scene: &mut Scene, viewer: &Viewer, budget: usize, bits: &mut Writer<'_>) -> Written {
        scene.prefetch_entities(self.slots.iter().map(|slot| slot.entity));
        let mut due = DueSlots::new();
        let mut in_view = self.review_slots(scene, viewer, &mut due);
        if self.next_number.is_multiple_of(2) {
            in_view += self.add_new_entities(scene, viewer, in_view, &mut due);
        }

        let chosen = most_urgent(&mut due, budget / UPDATE_BYTES);
        let baselines = bit_set::members(chosen).map(|index| (self.slots[index].entity, self.slots[index].tick));
        scene.prefetch_samples(baselines);

        let now = viewer.sample.tick;
        let mut sent = SentSnapshot { tick: now, ..SentSnapshot::default() };
        let mut samples = 0;
        let mut checksum = 0;
        let slot_count = (u64::BITS - chosen.leading_zeros()) as usize;
        bits.bits(slot_count as u64, delta::SLOT_COUNT_BITS);
        for (index, slot) in self.slots[..slot_count].iter_mut().enumerate() {
            // There must be room for the longest update, and for the flags of all the other slots.
            let is_included = bit_set::contains(chosen, index) && bits.room() > delta::MAX_BYTES + SLOTS / 8;
            bits.flag(is_included);
            if !is_included {
                continue;
            }

            let mut age = 0;
            if let Some(sample) = write_slot(slot, scene, viewer, bits) {
                age = now.since(sample.tick) as u8;
                samples += 1;
                if slot.id.kind() == Kind::Player {
                    checksum = sample.mix_into(checksum);
                }
            }
            slot.waited = 0;
            sent.slots |= 1 << index;
            sent.ages.push(age);
        }

        *self.sent_mut(self.next_number) = sent;
        Written { checksum: (checksum >> 24) as u8, samples, in_view }
    }

    /// Notes that the snapshot that was just written has been sent, and took `bytes` on the wire.
    pub fn record_sent(&mut self, bytes: usize) {
        self.sent_mut(self.next_number).bytes = bytes as u16;
        self.next_number = self.next_number.wrapping_add(1);
    }

    /// Lets go of the entities that are out of sight, and lists the slots that are due. Returns how many are shown.
    fn review_slots(&mut self, scene: &Scene, viewer: &Viewer, due: &mut DueSlots) -> usize {
        let centre = viewer.sample.position();
        let now = viewer.sample.tick;
        let limit = self.range * RANGE_HYSTERESIS + MIN_RANGE;
        let limit_squared = limit * limit;
        let near_squared = viewer.near * viewer.near;

        let mut shown = 0;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let mut period = REPEAT_PERIOD;
            if slot.state == SlotState::Shown {
                let entity = scene.get_with_hint(slot.id, &mut slot.entity);
                let slot = *slot;
                if let Some(entity) = entity
                    && let distance_squared = entity.position(now).distance_squared(centre)
                    && distance_squared <= limit_squared
                {
                    shown += 1;
                    if slot.id.kind() == Kind::Player {
                        if sample_to_send(scene, entity, now).is_none() {
                            continue;
                        }
                        period = period_at(distance_squared, near_squared);
                    } else if entity.latest.tick != slot.tick {
                        // The id has come back with another sample, as when an item is picked up and placed again.
                        self.assign(index, Slot { tick: entity.latest.tick, ..slot });
                    } else if slot.is_acknowledged {
                        continue;
                    }
                } else {
                    self.assign(index, Slot { state: SlotState::Leaving, ..slot });
                }
            }

            let slot = &mut self.slots[index];
            slot.waited = slot.waited.saturating_add(1);
            let urgency = u16::from(slot.waited) * URGENCY_PER_PERIOD / u16::from(period);
            // Every slot is pushed, and taken back unless it is due, because a branch here would often be mispredicted.
            let is_due = (slot.state != SlotState::Free) & (slot.waited >= period);
            let len = due.len() + usize::from(is_due);
            due.push(DueSlot { urgency, index: index as u8 });
            due.truncate(len);
        }
        shown
    }

    /// Gives slots to the entities that have come into range, the nearest if not all fit. Returns how many it added.
    fn add_new_entities(&mut self, scene: &mut Scene, viewer: &Viewer, shown: usize, due: &mut DueSlots) -> usize {
        let centre = viewer.sample.position();
        let in_view = self.slots.iter().filter(|slot| slot.state == SlotState::Shown).map(|slot| slot.entity);
        let known = in_view.chain([viewer.entity]);
        let mut unknown = ArrayVec::<u32, MAX_SEARCHED>::new();
        let in_range = scene.find_unknown_near(centre, self.range, known, MAX_SEARCHED, |index| unknown.push(index));
        self.fit_range_to_crowd(in_range);

        let room = MAX_VISIBLE.saturating_sub(shown);
        if (1..unknown.len()).contains(&room) {
            let distance = |&entity: &u32| scene[entity].latest.position().distance_squared(centre);
            unknown.select_nth_unstable_by(room, |a, b| distance(a).total_cmp(&distance(b)));
        }

        let is_wanted = |entity: &Entity| {
            // A client predicts its own shots.
            let is_own_shot = entity.id.kind() == Kind::Shot && entity.id.number() == viewer.character;
            !is_own_shot && sample_to_send(scene, entity, viewer.sample.tick).is_some()
        };
        let mut added = 0;
        for entity in unknown.into_iter().filter(|&entity| is_wanted(&scene[entity])).take(room) {
            let Entity { id, latest, .. } = scene[entity];
            let index = self.slot_for(id);
            self.assign(index, Slot { id, entity, tick: latest.tick, state: SlotState::Shown, ..Slot::default() });

            due.retain(|other| usize::from(other.index) != index);
            due.push(DueSlot { urgency: URGENCY_PER_PERIOD * u16::from(REPEAT_PERIOD), index: index as u8 });
            added += 1;
        }
        added
    }

    /// Adjusts the range so that a little under [`MAX_VISIBLE`] entities are within it.
    fn fit_range_to_crowd(&mut self, in_range: usize) {
        if !(3 * MAX_VISIBLE / 4..MAX_VISIBLE).contains(&in_range) {
            // A crowd is about flat, so its number goes with the square of the range.
            let factor = (0.85 * MAX_VISIBLE as f64 / in_range.max(1) as f64).sqrt().clamp(0.85, 1.1);
            self.range = (self.range * factor).clamp(MIN_RANGE, VIEW_RANGE);
        }
    }

    /// Picks the slot for an entity that has come into view. A whole sample replaces whatever the client has in a slot,
    /// so one whose entity is leaving will do.
    fn slot_for(&mut self, id: EntityId) -> usize {
        let own_old_slot = self.slots.iter().position(|slot| slot.state == SlotState::Leaving && slot.id == id);
        let unused = own_old_slot.or_else(|| self.slots.iter().position(|slot| slot.state != SlotState::Shown));
        unused.unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        })
    }
}

/// Returns the period of a player's updates, in snapshots: 1 if it is near, 2 if it is within twice that, or else 3.
#[inline]
fn period_at(distance_squared: f64, near_squared: f64) -> u8 {
    1 + u8::from(distance_squared > near_squared) + u8::from(distance_squared > 4.0 * near_squared)
}

/// Returns the set of the `limit` most urgent slots.
#[inline]
fn most_urgent(due: &mut [DueSlot], limit: usize) -> u64 {
    if due.len() > limit {
        due.select_nth_unstable_by_key(limit, |slot| Reverse(slot.urgency));
    }
    due.iter().take(limit).fold(0, |set, slot| set | 1 << slot.index)
}

/// Returns the sample of an entity that a snapshot at `now` can carry, if there is one. That is not always the latest,
/// because a ghost's shard can be a tick ahead of this one.
#[inline]
fn sample_to_send<'a>(scene: &'a Scene, entity: &'a Entity, now: Tick) -> Option<&'a Sample> {
    if entity.is_free() {
        return None;
    }
    match (entity.id.kind(), now.since(entity.latest.tick)) {
        (Kind::Player, ..0 | 256..) => scene.sample_at(entity, now),
        _ => Some(&entity.latest),
    }
}

/// Writes one slot's update. Returns the sample in it, or `None` if it says that the entity is gone.
#[inline]
fn write_slot<'a>(slot: &Slot, scene: &'a Scene, viewer: &Viewer, bits: &mut Writer<'_>) -> Option<&'a Sample> {
    let now = viewer.sample.tick;
    if slot.state == SlotState::Shown
        && let entity = &scene[slot.entity]
        && let Some(sample) = sample_to_send(scene, entity, now)
    {
        if slot.is_acknowledged
            && slot.id.kind() == Kind::Player
            && let Some(baseline) = scene.sample_at(entity, slot.tick)
        {
            delta::write_delta(bits, now, baseline, sample);
        } else {
            delta::write_whole(bits, &viewer.sample, slot.id, sample);
        }
        return Some(sample);
    }
    delta::write_gone(bits);
    None
}
