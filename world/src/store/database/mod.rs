//! Reading and writing the world's tables. `schema/` describes them.
//!
//! Apart from a shard's hello, each kind of work takes the same few statements for any number of rows.

mod characters;
mod items;

use std::path::Path;

use anyhow::{Context, Result, ensure};
pub(super) use characters::{Claim, ClaimOutcome};
use glam::DVec3;

use super::changes::Changes;
use super::fault::Superseded;
use super::sql::{Row, Sql, Statement, row};
use super::{postgres, sqlite};
use crate::sim::Terrain;
use crate::space::Geodetic;
use crate::wire::Secret;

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

/// How far a shard's changes under one fence have got.
pub(super) struct ShardMark {
    pub shard: u8,
    pub fence: u64,
    pub mark: u64,
}

/// A world in SQLite or PostgreSQL.
pub struct Database {
    sql: Box<dyn Sql>,
    terrain: Terrain,
    spawn: Spawn,
    /// The fence of the store that uses this database.
    fence: u64,
}

impl Database {
    /// Opens a world in an SQLite file. If the file is new, the world is created with this seed. A file that holds
    /// anything else is refused and left as it is.
    pub fn open(path: &Path, seed: u64, spawn: Spawn) -> Result<Self> {
        let open = || Self::new(Box::new(sqlite::open(path, seed)?), spawn);
        open().with_context(|| format!("cannot open the world {}", path.display()))
    }

    /// Opens a world in PostgreSQL, and returns it with the secret that is kept there. If the database has no world,
    /// one is created with this seed and this secret.
    pub fn connect(url: &str, seed: u64, spawn: Spawn, secret: &Secret) -> Result<(Self, Secret)> {
        let open = || {
            let (sql, secret) = postgres::connect(url, seed, secret)?;
            anyhow::Ok((Self::new(Box::new(sql), spawn)?, secret))
        };
        open().context("cannot open the world in PostgreSQL")
    }

    fn new(mut sql: Box<dyn Sql>, spawn: Spawn) -> Result<Self> {
        let seed = sql.query("SELECT seed FROM world")?.pop().context("it has no seed")?.get_bits(0)?;
        Ok(Self { sql, terrain: Terrain { seed }, spawn, fence: 0 })
    }

    pub fn seed(&self) -> u64 {
        self.terrain.seed
    }

    fn run(&mut self, statement: &Statement, input: &[Row]) -> Result<()> {
        self.sql.query_with(statement, input).map(drop)
    }

    /// Shuts out every store with a lower fence, and returns the shards' fences.
    pub(super) fn take_over(&mut self, fence: u64) -> Result<Vec<ShardFence>> {
        self.fence = fence;
        self.transact(|database| {
            let rows = database.sql.query("SELECT shard, fence FROM shards")?;
            rows.iter().map(|row| Ok(ShardFence { shard: row.get(0)?, fence: row.get_bits(1)? })).collect()
        })
    }

    /// Runs `work` in a transaction, unless a store with a higher fence has taken over. If this fails because the
    /// connection is lost, the commit may have got through all the same.
    pub(super) fn transact<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.try_transaction(work).inspect_err(|_| self.sql.abandon())
    }

    fn try_transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // This locks the row too, so no other store can take over between the check and the commit.
        const CHECK_FENCE: Statement = Statement {
            input: "ours BIGINT",
            text: "UPDATE world SET fence = ours FROM input WHERE fence <= ours RETURNING fence",
        };

        self.sql.query("BEGIN")?;
        let is_current = !self.sql.query_with(&CHECK_FENCE, &[row![self.fence as i64]])?.is_empty();
        ensure!(is_current, Superseded { fence: self.fence });
        let outcome = work(self)?;
        self.sql.commit()?;
        Ok(outcome)
    }

    /// Records a shard's fence, and returns the last mark that was written under that fence.
    pub(super) fn register_shard(&mut self, shard: u8, fence: u64) -> Result<u64> {
        // `WHERE true` keeps SQLite from reading `ON` as a part of a join.
        const REGISTER: Statement = Statement {
            input: "shard BIGINT, fence BIGINT",
            text: "INSERT INTO shards SELECT shard, fence, 0 FROM input WHERE true ON CONFLICT (shard) DO UPDATE \
                   SET fence = excluded.fence, \
                   mark = CASE WHEN shards.fence = excluded.fence THEN shards.mark ELSE 0 END \
                   RETURNING mark",
        };
        self.sql.query_with(&REGISTER, &[row![shard, fence as i64]])?.pop().context("a shard has no mark")?.get_bits(0)
    }

    pub(super) fn save_marks<'a>(&mut self, marks: impl Iterator<Item = &'a ShardMark>) -> Result<()> {
        const SAVE: Statement = Statement {
            input: "shard BIGINT, fence BIGINT, mark BIGINT",
            text: "UPDATE shards SET mark = input.mark FROM input \
                   WHERE shards.shard = input.shard AND shards.fence = input.fence",
        };
        let rows: Vec<_> = marks.map(|saved| row![saved.shard, saved.fence as i64, saved.mark as i64]).collect();
        self.run(&SAVE, &rows)
    }

    pub(super) fn save(&mut self, changes: &Changes) -> Result<()> {
        self.save_profiles(changes.profiles())?;
        self.move_items(changes.places())
    }
}

/// Reads a vector from the three columns that start at `first`.
fn vector(row: &Row, first: usize) -> Result<DVec3> {
    Ok(DVec3::new(row.get(first)?, row.get(first + 1)?, row.get(first + 2)?))
}
