//! Everything that a shard's players might see: its own entities, and *ghosts*, which are copies of its neighbours'.
//!
//! The scene also keeps each player's samples of the last two seconds. All views take their baselines from those, so a
//! view needs to remember only ticks.

use std::hint::black_box;
use std::num::NonZeroU64;
use std::ops::{ControlFlow, Index};

use foldhash::HashMap;
use glam::DVec3;

use crate::sim::{EntityId, Kind, Sample, Shot, Tick};
use crate::space::Octree;

/// For how many ticks a player's samples are kept. A client whose acknowledgements take longer gets whole samples.
pub const HISTORY_TICKS: usize = 128;

/// A ghost is removed when its shard has not sent it for this many ticks.
const GHOST_TIMEOUT: i32 = 45;

/// A shot's position is clamped to this many metres on each axis, which is within what the octree can hold.
const MAX_COORDINATE: f64 = 3e7;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Entity {
    /// The entity's id, or the default id if this entry is free.
    pub id: EntityId,
    pub latest: Sample,
    /// For one of this shard's own entities, the set of the shards that it is near, once that has been worked out.
    pub nearby_shards: Option<NonZeroU64>,
    /// When a ghost was last received.
    last_received: Tick,
    /// A player's column in the history.
    column: u32,
    is_own: bool,
    /// For how many ticks back the column holds this player's samples, and not those of the last player to use it.
    history_len: u8,
}

impl Entity {
    /// Whether this shard simulates the entity. Otherwise it is a ghost.
    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// Whether this entry of the scene has no entity in it.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.id == EntityId::default()
    }

    #[inline]
    pub fn position(&self, now: Tick) -> DVec3 {
        match self.id.kind() {
            Kind::Shot => Shot::position(&self.latest, now.since(self.latest.tick).into()),
            _ => self.latest.position(),
        }
    }
}

/// An entity that has left the world, while other shards may still have ghosts of it.
pub struct Despawned {
    pub id: EntityId,
    pub nearby_shards: u64,
}

/// The entities, by index. An entity keeps its index for as long as it is in the scene.
pub struct Scene {
    entities: Vec<Entity>,
    free_indices: Vec<u32>,
    by_id: HashMap<EntityId, u32>,
    despawned: Vec<Despawned>,
    /// The players' samples, by tick and then by column, because a tick writes one row and reads few.
    history: Vec<Vec<Sample>>,
    free_columns: Vec<u32>,
    tree: Octree,
    /// For each entity, the number of the last [search](Self::find_unknown_near) whose caller already knew of it.
    known_in_search: Vec<u32>,
    search_number: u32,
}

impl Scene {
    pub fn new(seats: usize) -> Self {
        Self {
            entities: Vec::with_capacity(4 * seats),
            free_indices: Vec::with_capacity(4 * seats),
            by_id: HashMap::default(),
            despawned: Vec::with_capacity(seats),
            history: (0..HISTORY_TICKS).map(|_| Vec::with_capacity(2 * seats)).collect(),
            free_columns: Vec::with_capacity(2 * seats),
            tree: Octree::with_capacity(4 * seats),
            known_in_search: Vec::with_capacity(4 * seats),
            search_number: 0,
        }
    }

    fn index_of(&self, id: EntityId) -> Option<u32> {
        self.by_id.get(&id).copied()
    }

    pub fn get(&self, id: EntityId) -> Option<&Entity> {
        Some(&self[self.index_of(id)?])
    }

    /// Returns an entity, with no lookup if it is still at the index `hint`. Otherwise `hint` is corrected.
    #[inline]
    pub fn get_with_hint(&self, id: EntityId, hint: &mut u32) -> Option<&Entity> {
        if self.entities.get(*hint as usize).is_none_or(|entity| entity.id != id) {
            *hint = self.index_of(id)?;
        }
        self.entities.get(*hint as usize)
    }

    /// Returns every entity, with its index.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Entity)> {
        (0..).zip(&self.entities).filter(|(_, entity)| !entity.is_free())
    }

    /// Returns this shard's own entities, each with its index.
    pub fn own_mut(&mut self) -> impl Iterator<Item = (u32, &mut Entity)> {
        (0..).zip(&mut self.entities).filter(|(_, entity)| entity.is_own)
    }

    /// Adds an entity of this shard's own, in place of its ghost if there is one. Returns its index.
    pub fn put_own(&mut self, id: EntityId, sample: Sample) -> u32 {
        let index = self.index_of(id).unwrap_or_else(|| self.add(id));
        let entity = &mut self.entities[index as usize];
        entity.is_own = true;
        entity.nearby_shards = None;
        self.update(index, sample);
        index
    }

    /// Adds or updates a ghost, unless the entity is this shard's own.
    pub fn put_ghost(&mut self, id: EntityId, sample: Sample, now: Tick) {
        if id == EntityId::default() {
            return;
        }
        let index = match self.index_of(id) {
            None => self.add(id),
            Some(index) if self[index].is_own => return,
            // Around a hand-off, two shards' messages about a player can come out of order.
            Some(index) if id.kind() == Kind::Player && sample.tick.since(self[index].latest.tick) <= 0 => return,
            Some(index) => index,
        };
        self.entities[index as usize].last_received = now;
        self.update(index, sample);
    }

    /// Gives up one of this shard's own entities. It times out like any ghost, unless another shard goes on sending it.
    pub fn turn_into_ghost(&mut self, index: u32, now: Tick) {
        let entity = &mut self.entities[index as usize];
        entity.is_own = false;
        entity.last_received = now;
    }

    fn add(&mut self, id: EntityId) -> u32 {
        let index = self.free_indices.pop().unwrap_or_else(|| {
            self.entities.push(Entity::default());
            self.known_in_search.push(0);
            self.entities.len() as u32 - 1
        });
        let column = if id.kind() == Kind::Player { self.allocate_column() } else { 0 };
        self.entities[index as usize] = Entity { id, column, ..Entity::default() };
        self.by_id.insert(id, index);
        index
    }

    fn allocate_column(&mut self) -> u32 {
        if let Some(column) = self.free_columns.pop() {
            return column;
        }
        for row in &mut self.history {
            row.push(Sample::default());
        }
        self.history[0].len() as u32 - 1
    }

    /// Gives an entity a new sample.
    #[inline]
    pub fn update(&mut self, index: u32, sample: Sample) {
        let entity = &mut self.entities[index as usize];
        if entity.id.kind() == Kind::Player {
            let ticks = match entity.history_len {
                0 => 1,
                _ => sample.tick.since(entity.latest.tick).clamp(0, 255) as u8,
            };
            entity.history_len = entity.history_len.saturating_add(ticks);
            self.history[row_of(sample.tick)][entity.column as usize] = sample;
        }
        entity.latest = sample;
        self.tree.put(index, sample.position());
    }

    /// Takes an entity out of the world, and notes that the shards near it must be told.
    pub fn despawn(&mut self, id: EntityId) {
        let Some(index) = self.index_of(id) else { return };
        if let Some(shards) = self[index].nearby_shards {
            self.despawned.push(Despawned { id, nearby_shards: shards.get() });
        }
        self.remove(index);
    }

    /// Returns the entities that were despawned since the last call, and that other shards may know of.
    pub fn drain_despawned(&mut self) -> impl Iterator<Item = Despawned> {
        self.despawned.drain(..)
    }

    /// Removes a ghost. An entity of this shard's own stays.
    pub fn remove_ghost(&mut self, id: EntityId) {
        if let Some(index) = self.index_of(id)
            && !self[index].is_own
        {
            self.remove(index);
        }
    }

    fn remove(&mut self, index: u32) {
        let entity = std::mem::take(&mut self.entities[index as usize]);
        self.by_id.remove(&entity.id);
        self.free_indices.push(index);
        if entity.id.kind() == Kind::Player {
            self.free_columns.push(entity.column);
        }
        self.tree.remove(index);
    }

    /// Fetches entities into the cache. Nothing branches on what they hold, so the cache misses overlap.
    #[inline]
    pub fn prefetch_entities(&self, indices: impl Iterator<Item = u32>) {
        let entities = indices.filter_map(|index| self.entities.get(index as usize));
        black_box(entities.fold(0, |sum, entity| sum ^ entity.column));
    }

    /// Fetches samples from the history into the cache. Each is named by its entity's index and its tick.
    #[inline]
    pub fn prefetch_samples(&self, wanted: impl Iterator<Item = (u32, Tick)>) {
        let samples = wanted.filter_map(|(index, tick)| {
            let entity = self.entities.get(index as usize)?;
            self.history[row_of(tick)].get(entity.column as usize)
        });
        black_box(samples.fold(0, |sum, sample| sum ^ sample.tick.0 ^ sample.mode as u32));
    }

    /// Returns a player's sample of exactly that tick, if the history has it.
    #[inline]
    pub fn sample_at(&self, player: &Entity, tick: Tick) -> Option<&Sample> {
        let is_in_history = (0..player.history_len.into()).contains(&player.latest.tick.since(tick));
        let sample = &self.history[row_of(tick)][player.column as usize];
        (is_in_history && sample.tick == tick).then_some(sample)
    }

    /// Removes the ghosts that have timed out, moves the shots, and makes all changes visible to searches. Call it once
    /// a tick, before any search.
    pub fn refresh(&mut self, now: Tick) {
        for index in 0..self.entities.len() as u32 {
            let entity = &self.entities[index as usize];
            if !entity.is_free() && !entity.is_own && now.since(entity.last_received) > GHOST_TIMEOUT {
                self.remove(index);
            } else if entity.id.kind() == Kind::Shot {
                let limit = DVec3::splat(MAX_COORDINATE);
                self.tree.put(index, entity.position(now).clamp(-limit, limit));
            }
        }
        self.tree.refresh();
    }

    /// Calls `visit` with each entity within `radius` of `centre` that is still there, until it breaks.
    pub fn visit_near(&self, centre: DVec3, radius: f64, mut visit: impl FnMut(&Entity) -> ControlFlow<()>) {
        _ = self.tree.within(centre, radius, |index| {
            let entity = &self[index];
            if entity.is_free() { ControlFlow::Continue(()) } else { visit(entity) }
        });
    }

    /// Looks at up to `limit` entities within `radius` of `centre`, and calls `found` with the index of each that is
    /// not in `known`. Returns how many it looked at.
    #[inline]
    pub fn find_unknown_near(
        &mut self,
        centre: DVec3,
        radius: f64,
        known: impl Iterator<Item = u32>,
        limit: usize,
        mut found: impl FnMut(u32),
    ) -> usize {
        self.search_number = self.search_number.wrapping_add(1);
        for index in known {
            self.known_in_search[index as usize] = self.search_number;
        }

        let mut count = 0;
        _ = self.tree.within(centre, radius, |index| {
            if self.known_in_search[index as usize] != self.search_number {
                found(index);
            }
            count += 1;
            if count < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        count
    }
}

impl Index<u32> for Scene {
    type Output = Entity;

    #[inline]
    fn index(&self, index: u32) -> &Entity {
        &self.entities[index as usize]
    }
}

/// Returns the row of the history that holds a tick's samples.
#[inline]
fn row_of(tick: Tick) -> usize {
    tick.0 as usize % HISTORY_TICKS
}
