//! Tracking which inventories and chunks have changed since they were saved.
//!
//! A shard numbers its changes to items from one. A change is *dirty* until it has been queued for the store, and
//! *saved* once the store has confirmed a mark that is at least its number.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::space::ChunkId;

/// Something that holds items.
#[derive(Clone, Copy)]
pub enum Holder {
    Seat(u32),
    Chunk(ChunkId),
}

/// A value that anybody can read, and that only [`ChangeTracker::edit`] can change, so no change can go unsaved.
#[derive(Serialize, Deserialize)]
pub struct Tracked<T> {
    value: T,
    /// The number of the value's last change on this shard, or zero.
    #[serde(skip)]
    last_change: u64,
}

impl<T> Tracked<T> {
    /// Wraps a value that is as the store has it.
    pub fn saved(value: T) -> Self {
        Self { value, last_change: 0 }
    }
}

impl<T> Deref for Tracked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

pub struct ChangeTracker {
    dirty: Vec<Holder>,
    /// The number of the last change that was made.
    last_made: u64,
    /// The number of the last change that was queued for the store.
    last_queued: u64,
    /// The number of the last change that the store has written.
    last_saved: u64,
}

impl ChangeTracker {
    pub fn new() -> Self {
        Self { dirty: Vec::with_capacity(4096), last_made: 0, last_queued: 0, last_saved: 0 }
    }

    /// Counts a change to the items of `holder`, and returns them for the caller to make it.
    pub fn edit<'a, T>(&mut self, holder: Holder, items: &'a mut Tracked<T>) -> &'a mut T {
        if !self.is_dirty(items) {
            self.dirty.push(holder);
        }
        self.last_made += 1;
        items.last_change = self.last_made;
        &mut items.value
    }

    /// Counts a change that belongs to no holder, so that the next [`drain_dirty`](Self::drain_dirty) returns a mark.
    pub fn force_mark(&mut self) {
        self.last_made += 1;
    }

    pub fn is_dirty<T>(&self, items: &Tracked<T>) -> bool {
        items.last_change > self.last_queued
    }

    pub fn is_saved<T>(&self, items: &Tracked<T>) -> bool {
        items.last_change <= self.last_saved
    }

    /// Passes every dirty holder to `queue`. Returns the mark to send after them, unless nothing has changed.
    pub fn drain_dirty(&mut self, mut queue: impl FnMut(Holder)) -> Option<u64> {
        if self.last_queued == self.last_made {
            return None;
        }
        for holder in self.dirty.drain(..) {
            queue(holder);
        }
        self.last_queued = self.last_made;
        Some(self.last_made)
    }

    /// The last mark that the store has confirmed.
    pub fn saved_mark(&self) -> u64 {
        self.last_saved
    }

    pub fn set_saved_mark(&mut self, mark: u64) {
        self.last_saved = mark;
    }
}
