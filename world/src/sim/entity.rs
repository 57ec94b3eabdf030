//! The ids of the things in the world.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Player,
    Item,
    Shot,
}

/// An item's number, which no other item in the world has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ItemId(pub u32);

/// An entity's id, which is the same on every shard. The lowest two bits are its kind. Zero is no entity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntityId(pub(crate) u64);

impl EntityId {
    pub fn player(character: u32) -> Self {
        Self(u64::from(character) << 2)
    }

    pub fn item(item: ItemId) -> Self {
        Self(u64::from(item.0) << 2 | 1)
    }

    /// Returns the id of the shot that a character fires with the input of this number. Two shots are at least 16
    /// inputs apart, and an id comes round again only after its shot has landed.
    pub fn shot(character: u32, input: u32) -> Self {
        Self((u64::from(character) << 5 | u64::from(input / 16 % 32)) << 2 | 2)
    }

    pub fn kind(self) -> Kind {
        [Kind::Player, Kind::Item, Kind::Shot, Kind::Item][self.0 as usize % 4]
    }

    /// Returns a player's character, the character that fired a shot, or an item's number.
    pub fn number(self) -> u32 {
        let shift = if self.kind() == Kind::Shot { 7 } else { 2 };
        (self.0 >> shift) as u32
    }
}
