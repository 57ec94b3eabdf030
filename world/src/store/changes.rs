//! Changes that wait to be written. Only the latest to each character and each item is kept.

use std::collections::BTreeMap;

use crate::messages::{PlacedItem, Profile};
use crate::sim::ItemId;
use crate::space::ChunkId;

/// Where an item is.
#[derive(Clone, Copy)]
pub enum Place {
    Carried { character: u32 },
    Ground { chunk: ChunkId, position: [f64; 3] },
}

#[derive(Default)]
pub struct Changes {
    profiles: BTreeMap<u32, Profile>,
    places: BTreeMap<ItemId, Place>,
}

impl Changes {
    /// Adds a profile, unless one of a later epoch is here.
    pub fn add_profile(&mut self, profile: Profile) {
        let kept = self.profiles.entry(profile.character).or_insert(profile);
        if profile.epoch >= kept.epoch {
            *kept = profile;
        }
    }

    pub fn add_inventory(&mut self, character: u32, items: &[ItemId]) {
        self.places.extend(items.iter().map(|&item| (item, Place::Carried { character })));
    }

    pub fn add_chunk(&mut self, chunk: ChunkId, items: &[PlacedItem]) {
        self.places
            .extend(items.iter().map(|&PlacedItem { item, position }| (item, Place::Ground { chunk, position })));
    }

    /// Adds changes that came after these.
    pub fn append(&mut self, later: Self) {
        for profile in later.profiles.into_values() {
            self.add_profile(profile);
        }
        self.places.extend(later.places);
    }

    pub fn is_empty(&self) -> bool {
        self.profiles.is_empty() && self.places.is_empty()
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        self.profiles.values()
    }

    pub fn places(&self) -> impl Iterator<Item = (ItemId, Place)> {
        self.places.iter().map(|(&item, &place)| (item, place))
    }
}
