//! Reading and writing the world's tables. `sqlite.sql` describes them.

use std::f64::consts::TAU;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use glam::{DQuat, DVec3};

use super::sql::{Row, Sql, Value, values};
use super::{postgres, sqlite};
use crate::messages::{ChunkItems, MAX_CHUNK_ITEMS, PlacedItem, ToStore};
use crate::sim::{Body, ItemId, Mode, Random, Terrain};
use crate::space::{ChunkId, Frame, Geodetic};
use crate::wire::{INVENTORY_SIZE, Inventory, Secret, Token};

/// How many items a new character has. No item comes into the world in any other way.
const STARTING_ITEMS: usize = 3;

/// A spent token is remembered for this many seconds past its expiry, in case the clock is set back.
const SPENT_TOKEN_SECONDS: i64 = 24 * 3600;

/// Where new characters start: anywhere within `radius` metres of `centre`.
#[derive(Clone, Copy, Debug)]
pub struct Spawn {
    pub centre: Geodetic,
    pub radius: f64,
}

/// The highest fence that a shard has had.
pub(super) struct ShardFence {
    pub shard: u8,
    pub fence: u64,
}

/// A world in SQLite or PostgreSQL.
pub struct Database {
    sql: Box<dyn Sql>,
    terrain: Terrain,
    spawn: Spawn,
    /// The fence of the store that uses this database.
    fence: i64,
}

impl Database {
    /// Opens a world in an SQLite file. If the file is new, the world is created with this seed. A file that holds
    /// anything else is refused and left as it is.
    pub fn open(path: &Path, seed: u64, spawn: Spawn) -> Result<Self> {
        let open = || Self::new(Box::new(sqlite::open(path, seed)?), spawn);
        open().with_context(|| format!("cannot open the world {}", path.display()))
    }

    /// Opens a world in PostgreSQL, and returns it with the secret that is kept there. If the database has no world,
    /// one is created with this seed and this secret. `warn` is called at each outage.
    pub fn connect(
        url: &str,
        seed: u64,
        spawn: Spawn,
        secret: &Secret,
        warn: fn(&anyhow::Error),
    ) -> Result<(Self, Secret)> {
        let open = || {
            let (sql, secret) = postgres::connect(url, seed, secret, warn)?;
            anyhow::Ok((Self::new(Box::new(sql), spawn)?, secret))
        };
        open().context("cannot open the world in PostgreSQL")
    }

    fn new(sql: Box<dyn Sql>, spawn: Spawn) -> Result<Self> {
        let mut database = Self { sql, terrain: Terrain { seed: 0 }, spawn, fence: 0 };
        database.terrain.seed = database.row("SELECT seed FROM world", &[])?.get::<i64>(0)? as u64;
        Ok(database)
    }

    pub fn seed(&self) -> u64 {
        self.terrain.seed
    }

    fn run(&mut self, statement: &'static str, values: &[Value]) -> Result<()> {
        self.sql.query(statement, values).map(drop)
    }

    /// Runs a query that must find a row, and returns that row.
    fn row(&mut self, statement: &'static str, values: &[Value]) -> Result<Row> {
        self.sql.query(statement, values)?.pop().with_context(|| format!("`{statement}` finds nothing"))
    }

    /// Shuts out every store with a lower fence, and returns the shards' fences.
    pub(super) fn take_over(&mut self, fence: u64) -> Result<Vec<ShardFence>> {
        self.fence = fence as i64;
        self.transact(|database| {
            let rows = database.sql.query("SELECT shard, fence FROM shards", &[])?;
            rows.iter().map(|row| Ok(ShardFence { shard: row.get(0)?, fence: row.get::<i64>(1)? as u64 })).collect()
        })
    }

    /// Runs `work` in a transaction, unless a store with a higher fence has taken over. If the connection is lost,
    /// `work` runs again, even where the commit may have got through.
    pub(super) fn transact<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            match self.try_transaction(&mut work) {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => bail!("a store with a higher fence than {} has taken over", self.fence),
                Err(error) => self.sql.recover(error)?,
            }
        }
    }

    /// Makes one attempt at a transaction. Returns `None` if the database has a higher fence than this store.
    fn try_transaction<T>(&mut self, work: &mut impl FnMut(&mut Self) -> Result<T>) -> Result<Option<T>> {
        // This locks the row too, so no other store can take over between the check and the commit.
        const CHECK_FENCE: &str = "UPDATE world SET fence = ?1 WHERE fence <= ?1 RETURNING fence";

        self.run("BEGIN", &[])?;
        if self.sql.query(CHECK_FENCE, values![self.fence])?.is_empty() {
            self.run("ROLLBACK", &[])?;
            return Ok(None);
        }
        let outcome = work(self)?;
        self.run("COMMIT", &[])?;
        Ok(Some(outcome))
    }

    /// Records a shard's fence, and returns the last mark that was written under that fence.
    pub(super) fn register_shard(&mut self, shard: u8, fence: u64) -> Result<u64> {
        self.run("DELETE FROM shards WHERE shard = ?1 AND fence != ?2", values![shard, fence as i64])?;
        self.run("INSERT INTO shards VALUES (?1, ?2, 0) ON CONFLICT DO NOTHING", values![shard, fence as i64])?;
        Ok(self.row("SELECT mark FROM shards WHERE shard = ?1", values![shard])?.get::<i64>(0)? as u64)
    }

    pub(super) fn save_mark(&mut self, shard: u8, mark: u64) -> Result<()> {
        self.run("UPDATE shards SET mark = ?2 WHERE shard = ?1", values![shard, mark as i64])
    }

    /// Spends a token, and returns its character, which is created if it is new. Returns `None` if the token had been
    /// spent before.
    pub(super) fn identify(&mut self, token: &Token) -> Result<Option<u32>> {
        const SPEND: &str = "INSERT INTO spent_tokens VALUES (?1, ?2) ON CONFLICT DO NOTHING RETURNING expires";

        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        self.run("DELETE FROM spent_tokens WHERE expires < ?1", values![now - SPENT_TOKEN_SECONDS])?;
        let expires = i64::try_from(token.expires).unwrap_or(i64::MAX);
        if self.sql.query(SPEND, values![expires, token.id.to_vec()])?.is_empty() {
            return Ok(None);
        }

        let name = token.name.to_string();
        let character = match self.sql.query("SELECT id FROM characters WHERE name = ?1", values![name.clone()])?.pop()
        {
            Some(row) => row.get(0)?,
            None => self.create_character(name)?,
        };
        Ok(Some(character))
    }

    fn create_character(&mut self, name: String) -> Result<u32> {
        const INSERT: &str = "INSERT INTO characters (name, x, y, z) VALUES (?1, 0, 0, 0) RETURNING id";
        let character: u32 = self.row(INSERT, values![name])?.get(0).context("there are too many characters")?;

        let mut random = Random::new(self.terrain.seed, &[character.into()]);
        let (north, east) = (TAU * random.signed()).sin_cos();
        let distance = self.spawn.radius * random.signed().abs().sqrt();
        let point = Frame::at(self.spawn.centre).to_ecef(DVec3::new(east, north, 0.0) * distance);
        self.save_body(character, &Body::standing(self.terrain, point, random.in_cube()))?;

        for _ in 0..STARTING_ITEMS {
            self.run("INSERT INTO items (character) VALUES (?1)", values![character])?;
        }
        Ok(character)
    }

    /// Writes a profile, an inventory or a chunk. Any other message changes nothing.
    pub(super) fn save(&mut self, change: &ToStore) -> Result<()> {
        const MOVE_ITEM: &str = "UPDATE items SET (character, chunk, x, y, z) = (?2, ?3, ?4, ?5, ?6) WHERE id = ?1";
        const NULL: Value = Value::Null;

        match change {
            ToStore::Profile { character, body } => self.save_body(*character, body)?,
            ToStore::Inventory { character, items } => {
                for item in items {
                    self.run(MOVE_ITEM, values![item.0, *character, NULL, NULL, NULL, NULL])?;
                }
            }
            ToStore::Chunk { chunk, items } => {
                for &PlacedItem { item, position: [x, y, z] } in items {
                    self.run(MOVE_ITEM, values![item.0, NULL, chunk.0 as i64, x, y, z])?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn save_body(&mut self, character: u32, body: &Body) -> Result<()> {
        let [x, y, z] = body.position().to_array();
        let [vx, vy, vz] = body.velocity().to_array();
        let [qx, qy, qz, qw] = body.orientation().to_array();
        let is_flying = body.mode() == Mode::Flying;
        self.run(
            "UPDATE characters SET (x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying) \
             = (?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12) WHERE id = ?1",
            values![character, x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying],
        )
    }

    /// Loads a character's body. One that was on foot is loaded as falling, so a tick later it stands where it was.
    pub(super) fn body_of(&mut self, character: u32) -> Result<Body> {
        let query = "SELECT x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying FROM characters WHERE id = ?1";
        let row = self.row(query, values![character])?;
        let orientation = DQuat::from_vec4(vector(&row, 6)?.extend(row.get(9)?));
        let mode = if row.get(10)? { Mode::Flying } else { Mode::Jumping };
        Ok(Body::new(vector(&row, 0)?, vector(&row, 3)?, orientation, mode))
    }

    /// Loads a character's items. After a crash it can have more than fit, and the rest stay on disk until there is
    /// room.
    pub(super) fn inventory_of(&mut self, character: u32) -> Result<Inventory> {
        let query = "SELECT id FROM items WHERE character = ?1 ORDER BY id LIMIT ?2";
        let rows = self.sql.query(query, values![character, INVENTORY_SIZE as i64])?;
        rows.iter().map(|row| Ok(ItemId(row.get(0)?))).collect()
    }

    /// Loads a chunk's items. After a crash it can have more than fit, and the rest stay on disk until there is room.
    pub(super) fn items_in(&mut self, chunk: ChunkId) -> Result<ChunkItems> {
        let query = "SELECT id, x, y, z FROM items WHERE chunk = ?1 ORDER BY id LIMIT ?2";
        let rows = self.sql.query(query, values![chunk.0 as i64, MAX_CHUNK_ITEMS as i64])?;
        rows.iter().map(|row| Ok(PlacedItem { item: ItemId(row.get(0)?), position: vector(row, 1)?.into() })).collect()
    }
}

/// Reads a vector from the three columns that start at `first`.
fn vector(row: &Row, first: usize) -> Result<DVec3> {
    Ok(DVec3::new(row.get(first)?, row.get(first + 1)?, row.get(first + 2)?))
}
