//! The work of one transaction, and what comes of it.

use std::collections::BTreeMap;

use anyhow::Result;
use net64_node::NodeId;

use super::changes::Changes;
use super::database::{Claim, ClaimOutcome, Database, ShardMark};
use super::logins::LoginRequest;
use crate::messages::ChunkItems;
use crate::space::ChunkId;

/// A node that has said hello, and waits for its welcome.
pub struct Greeting {
    pub node: NodeId,
    pub shard: u8,
    pub fence: u64,
}

/// All that was asked of the store while the database was busy with the last batch.
#[derive(Default)]
pub struct Batch {
    pub changes: Changes,
    /// The last mark of each shard, and the node that sent it.
    pub marks: BTreeMap<u8, (NodeId, ShardMark)>,
    pub greetings: Vec<Greeting>,
    pub logins: Vec<(LoginRequest, Claim)>,
    pub chunks: Vec<(NodeId, ChunkId)>,
}

/// What the database has answered to a batch.
pub struct Answers {
    /// The marks that are now on disk.
    pub saved: Vec<(NodeId, u64)>,
    /// For each greeting, the last mark that was written under the node's fence.
    pub greeted: Vec<(NodeId, u64)>,
    pub logins: Vec<(LoginRequest, ClaimOutcome)>,
    pub chunks: Vec<(NodeId, ChunkId, ChunkItems)>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.marks.is_empty() && self.greetings.is_empty() && self.logins.is_empty() && self.chunks.is_empty()
    }

    /// Does the work, inside a transaction. The changes go first, so that all that is read reflects them.
    ///
    /// It is safe to run a batch again after a failure, even one whose commit got through.
    pub fn run(&mut self, database: &mut Database) -> Result<Answers> {
        database.save(&self.changes)?;
        database.save_marks(self.marks.values().map(|(_, mark)| mark))?;
        let saved = self.marks.values().map(|(node, saved)| (*node, saved.mark)).collect();

        let mut greeted = Vec::new();
        for &Greeting { node, shard, fence } in &self.greetings {
            greeted.push((node, database.register_shard(shard, fence)?));
        }

        let outcomes = database.claim(self.logins.iter_mut().map(|(_, claim)| claim).collect())?;
        let logins = self.logins.iter().map(|(request, _)| *request).zip(outcomes).collect();

        let items = database.items_in(self.chunks.iter().map(|(_, chunk)| *chunk))?;
        let load = |&(node, chunk)| (node, chunk, items.get(&chunk).cloned().unwrap_or_default());
        Ok(Answers { saved, greeted, logins, chunks: self.chunks.iter().map(load).collect() })
    }
}
