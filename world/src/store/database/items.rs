//! The table of items.
//!
//! A world that was saved under schema 1 can have more items in an inventory or a chunk than fit. Those with the
//! highest numbers stay on disk until there is room.

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::{Database, vector};
use crate::messages::{ChunkItems, PlacedItem};
use crate::sim::ItemId;
use crate::space::ChunkId;
use crate::store::changes::Place;
use crate::store::sql::{Statement, Value, row};
use crate::wire::Inventory;

/// How many items a new character has. No item comes into the world in any other way.
const STARTING_ITEMS: usize = 3;

impl Database {
    pub(super) fn create_starting_items(&mut self, characters: &[u32]) -> Result<()> {
        const CREATE: Statement =
            Statement { input: "owner BIGINT", text: "INSERT INTO items (character) SELECT owner FROM input" };
        let owners = characters.iter().flat_map(|&character| [character; STARTING_ITEMS]);
        self.run(&CREATE, &owners.map(|owner| row![owner]).collect::<Vec<_>>())
    }

    pub(super) fn move_items(&mut self, places: impl Iterator<Item = (ItemId, Place)>) -> Result<()> {
        const MOVE: Statement = Statement {
            input: "id BIGINT, owner BIGINT, chunk BIGINT, x FLOAT8, y FLOAT8, z FLOAT8",
            text: "UPDATE items SET (character, chunk, x, y, z) = (input.owner, input.chunk, input.x, input.y, input.z) \
                   FROM input WHERE items.id = input.id",
        };
        const NULL: Value = Value::Null;

        let to_row = |(item, place): (ItemId, Place)| match place {
            Place::Carried { character } => row![item.0, character, NULL, NULL, NULL, NULL],
            Place::Ground { chunk, position: [x, y, z] } => row![item.0, NULL, chunk.0 as i64, x, y, z],
        };
        self.run(&MOVE, &places.map(to_row).collect::<Vec<_>>())
    }

    /// Loads the inventories of these characters. An empty one is left out.
    pub(super) fn inventories_of(&mut self, characters: impl Iterator<Item = u32>) -> Result<HashMap<u32, Inventory>> {
        const LOAD: Statement = Statement {
            input: "owner BIGINT",
            text: "SELECT owner, id FROM input JOIN items ON items.character = owner ORDER BY id",
        };

        let mut inventories = HashMap::<u32, Inventory>::default();
        for row in self.sql.query_with(&LOAD, &characters.map(|character| row![character]).collect::<Vec<_>>())? {
            _ = inventories.entry(row.get(0)?).or_default().try_push(ItemId(row.get(1)?));
        }
        Ok(inventories)
    }

    /// Loads the items of these chunks. An empty chunk is left out.
    pub(in crate::store) fn items_in(
        &mut self,
        chunks: impl Iterator<Item = ChunkId>,
    ) -> Result<HashMap<ChunkId, ChunkItems>> {
        const LOAD: Statement = Statement {
            input: "wanted BIGINT",
            text: "SELECT chunk, id, x, y, z FROM input JOIN items ON chunk = wanted ORDER BY id",
        };

        let distinct: HashSet<_> = chunks.collect();
        let wanted: Vec<_> = distinct.iter().map(|chunk| row![chunk.0 as i64]).collect();
        let mut loaded = HashMap::<ChunkId, ChunkItems>::default();
        for row in self.sql.query_with(&LOAD, &wanted)? {
            let placed = PlacedItem { item: ItemId(row.get(1)?), position: vector(&row, 2)?.into() };
            _ = loaded.entry(ChunkId(row.get_bits(0)?)).or_default().try_push(placed);
        }
        Ok(loaded)
    }
}
