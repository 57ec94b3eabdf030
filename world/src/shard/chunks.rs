//! The table of the chunks that a shard has loaded or is loading.

use std::collections::hash_map::Entry;

use arrayvec::ArrayVec;
use foldhash::HashMap;

use super::changes::Tracked;
use crate::messages::MAX_CHUNK_ITEMS;
use crate::sim::{ItemId, Tick};
use crate::space::ChunkId;

/// A chunk may be unloaded when nobody has wanted it for this many ticks.
const UNLOAD_TIMEOUT: i32 = 5 * Tick::RATE as i32;

/// The items that lie in a chunk. Their positions are in the scene.
pub type Ground = Tracked<ArrayVec<ItemId, MAX_CHUNK_ITEMS>>;

struct Chunk {
    /// The chunk's items, or `None` until the store has sent them.
    ground: Option<Ground>,
    last_wanted: Tick,
}

#[derive(Default)]
pub struct Chunks(HashMap<ChunkId, Chunk>);

impl Chunks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the items of every loaded chunk.
    pub fn items(&self) -> impl Iterator<Item = ItemId> {
        self.0.values().filter_map(|chunk| chunk.ground.as_ref()).flat_map(|ground| ground.iter().copied())
    }

    /// Returns the chunks that the store has yet to send.
    pub fn loading(&self) -> impl Iterator<Item = ChunkId> {
        self.0.iter().filter(|(_, chunk)| chunk.ground.is_none()).map(|(&id, _)| id)
    }

    /// Returns a chunk's items, if it is loaded.
    pub fn ground(&self, id: ChunkId) -> Option<&Ground> {
        self.0.get(&id)?.ground.as_ref()
    }

    /// Keeps a chunk from being unloaded, and returns its items if it is loaded. If the chunk is new to the table,
    /// `request` is called to ask the store for it.
    pub fn want(&mut self, id: ChunkId, now: Tick, request: impl FnOnce(ChunkId)) -> Option<&mut Ground> {
        match self.0.entry(id) {
            Entry::Occupied(entry) => {
                let chunk = entry.into_mut();
                chunk.last_wanted = now;
                chunk.ground.as_mut()
            }
            Entry::Vacant(entry) => {
                entry.insert(Chunk { ground: None, last_wanted: now });
                request(id);
                None
            }
        }
    }

    /// Gives a chunk the items that the store has sent. Returns false, and does nothing, unless it was being loaded.
    pub fn finish_loading(&mut self, id: ChunkId, items: impl Iterator<Item = ItemId>) -> bool {
        match self.0.get_mut(&id) {
            Some(chunk) if chunk.ground.is_none() => {
                chunk.ground = Some(Tracked::saved(items.collect()));
                true
            }
            _ => false,
        }
    }

    /// Unloads each chunk that has not been wanted for a while and that `is_saved`, and passes its items to `remove`.
    pub fn unload_unwanted(&mut self, now: Tick, is_saved: impl Fn(&Ground) -> bool, mut remove: impl FnMut(ItemId)) {
        self.0.retain(|_, chunk| match &chunk.ground {
            Some(ground) if now.since(chunk.last_wanted) > UNLOAD_TIMEOUT && is_saved(ground) => {
                for &item in ground.iter() {
                    remove(item);
                }
                false
            }
            _ => true,
        });
    }
}
