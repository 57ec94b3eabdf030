//! Tracking which profiles, inventories and chunks have changed since they were saved.
//!
//! A shard numbers its changes from one. A change is *dirty* until it has been queued for the store, and
//! *saved* once the store has confirmed a mark that is at least its number.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::space::ChunkId;

/// What a tracked value is saved as a part of. A player is named by its seat.
#[derive(Clone, Copy)]
pub enum Holder {
    Profile(u32),
    Inventory(u32),
    Chunk(ChunkId),
}

/// A value that anybody can read, and that only [`ChangeTracker::edit`] can change, so no change can go unsaved.
#[derive(Default, Serialize, Deserialize)]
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

    /// Counts a change to a value of `holder`, and returns the value for the caller to make it.
    pub fn edit<'a, T>(&mut self, holder: Holder, tracked: &'a mut Tracked<T>) -> &'a mut T {
        if !self.is_dirty(tracked) {
            self.dirty.push(holder);
        }
        self.last_made += 1;
        tracked.last_change = self.last_made;
        &mut tracked.value
    }

    /// Returns a mark that is higher than every earlier mark and change.
    pub fn next_mark(&mut self) -> u64 {
        self.last_made += 1;
        self.last_made
    }

    pub fn is_dirty<T>(&self, tracked: &Tracked<T>) -> bool {
        tracked.last_change > self.last_queued
    }

    pub fn is_saved<T>(&self, tracked: &Tracked<T>) -> bool {
        tracked.last_change <= self.last_saved
    }

    /// Passes every dirty holder to `queue`.
    pub fn drain_dirty(&mut self, queue: impl FnMut(Holder)) {
        self.dirty.drain(..).for_each(queue);
        self.last_queued = self.last_made;
    }

    /// The last mark that the store has confirmed.
    pub fn saved_mark(&self) -> u64 {
        self.last_saved
    }

    pub fn set_saved_mark(&mut self, mark: u64) {
        self.last_saved = mark;
    }
}
