//! The node that keeps the world in SQLite or PostgreSQL, and makes sure that no character is live twice.
//!
//! **Saving.** A shard sends its changes, and then a *mark*. The store writes all the changes before a mark in one
//! transaction with that mark, and then confirms it. Until then the shard keeps them, for the next store if need be.
//!
//! **Logging in.** A character's row has the set of the shards that may have it. A shard is added to the set, on disk,
//! before the character goes there, and a logout empties the set. So a login involves no other shards than those:
//!
//! 1. The ticket's token is spent. If the set is empty, the same transaction grants the login.
//! 2. Otherwise each shard in the set is told to evict the character, and to refuse it if another shard offers it. So
//!    the character cannot slip from a shard that has not answered to one that has.
//! 3. Each shard sends its changes before its answer. After each answer the set is read again, and the login is granted
//!    once no shard is left in it that has not answered.
//!
//! **No item is ever in two places.** On disk an item is one row. A shard lets go of a player or a chunk only when every
//! move that it took part in is on disk, so when a shard dies, everybody who knew of its unwritten moves dies with it.
//!
//! A host that is cut off from its cluster may go on running a shard or a store that has been replaced. Each has a
//! *fence*, a number that is higher for every replacement, which keeps the old one harmless:
//!
//! | the one that is out of date | is stopped by |
//! |---|---|
//! | a store that writes or loads | the database, in the same transaction |
//! | a shard that saves | the store, which listens only to the highest fence of each shard |
//! | a shard that hands a player off | the shard that the player is offered to |

mod batch;
mod changes;
mod database;
mod fault;
mod logins;
mod postgres;
mod shards;
mod sql;
mod sqlite;
mod worker;

use anyhow::{Context, Result};
use batch::{Answers, Batch, Greeting};
pub use database::{Database, Spawn};
pub use fault::Fault;
use logins::{LoginRequest, PendingLogins};
use net64_node::{Event, NodeId, Outbox};
use shards::Shards;
use worker::{Report, Worker};

use crate::messages::{self, FromStore, ToStore};
use crate::wire::Secret;

pub struct Store {
    shards: Shards,
    logins: PendingLogins,
    /// What the worker is to do next, apart from the logins.
    next_batch: Batch,
    worker: Worker,
    /// Whether the worker's batch has any changes.
    is_writing_changes: bool,
    /// Why the last try of the worker's batch failed, if it did.
    failure: Option<String>,
    secret: Secret,
    seed: u64,
}

impl Store {
    /// Takes a database over under `fence`. On one host that is zero, and a lock on the folder keeps other stores out.
    pub fn new(mut database: Database, fence: u64, secret: Secret, shards: u8) -> Result<Self> {
        let fences = database.take_over(fence).context("cannot use the world's database")?;
        Ok(Self {
            shards: Shards::new(shards, &fences),
            logins: PendingLogins::default(),
            next_batch: Batch::default(),
            seed: database.seed(),
            worker: Worker::start(database),
            is_writing_changes: false,
            failure: None,
            secret,
        })
    }

    /// Deals with one of the SDK's events. Call [`poll`](Self::poll) after each batch of them.
    pub fn handle(&mut self, event: Event<'_>) {
        match event {
            Event::Message { from, payload, .. } => {
                for message in messages::decode(payload) {
                    self.handle_message(from, message);
                }
            }
            Event::NodeLeft { node, .. } => {
                self.shards.disconnect(node);
                self.logins.cancel(|request| request.node == node);
            }
            _ => {}
        }
    }

    fn handle_message(&mut self, node: NodeId, message: ToStore) {
        match (message, self.shards.index_of(node)) {
            (ToStore::Hello { shard, shards, fence }, _) => {
                if let Some(fence) = self.shards.connect(node, shard, shards, fence) {
                    self.next_batch.greetings.push(Greeting { node, shard, fence });
                }
            }
            // A node that has been replaced is ignored, because its replacement may have loaded what it writes about.
            (_, None) => {}

            (ToStore::Login { session, token }, Some(shard)) => {
                self.logins.add(LoginRequest { node, shard, session, token });
            }
            (ToStore::CancelLogin { session }, _) => {
                self.logins.cancel(|request| request.node == node && request.session == session);
            }
            (ToStore::Evicted { character, login }, Some(shard)) => {
                self.logins.record_eviction(character, login, shard)
            }
            (ToStore::Load(chunk), _) => self.next_batch.chunks.push((node, chunk)),

            (ToStore::Profile(profile), Some(shard)) => self.shards.unmarked(shard).add_profile(profile),
            (ToStore::Inventory { character, items }, Some(shard)) => {
                self.shards.unmarked(shard).add_inventory(character, &items);
            }
            (ToStore::Chunk { chunk, items }, Some(shard)) => self.shards.unmarked(shard).add_chunk(chunk, &items),
            (ToStore::Mark(mark), Some(shard)) => {
                self.next_batch.changes.append(std::mem::take(self.shards.unmarked(shard)));
                self.next_batch.marks.insert(shard, (node, self.shards.mark_of(shard, mark)));
            }
        }
    }

    /// Acts on what the database has done, gives it more to do, and sends what is queued. Flush the outbox afterwards.
    /// After an error the store must end, and [`Fault::of`] says why.
    pub fn poll(&mut self, out: &mut Outbox) -> Result<()> {
        while let Some(report) = self.worker.next_report().context("cannot use the world's database")? {
            match report {
                Report::Written(answers) => {
                    self.failure = None;
                    self.is_writing_changes = false;
                    self.handle_answers(answers);
                }
                Report::Failed(error) => {
                    if self.failure.replace(format!("{error:#}")).is_none() {
                        self.shards.broadcast(&FromStore::Failing);
                    }
                }
            }
        }
        self.submit_batch();
        self.shards.flush(out);
        Ok(())
    }

    /// Gives the worker all that has gathered, if it is free.
    fn submit_batch(&mut self) {
        if self.worker.is_busy() {
            return;
        }
        let batch = Batch { logins: self.logins.take_claims(&self.shards), ..std::mem::take(&mut self.next_batch) };
        if !batch.is_empty() {
            self.is_writing_changes = !batch.changes.is_empty();
            self.worker.submit(batch);
        }
    }

    fn handle_answers(&mut self, answers: Answers) {
        for (node, mark) in answers.saved {
            self.shards.send(node, &FromStore::Saved(mark));
        }
        for (node, mark) in answers.greeted {
            if let Some(shard) = self.shards.welcome(node, &self.secret, self.seed, mark) {
                self.logins.ask_again(shard, &mut self.shards);
            }
        }
        for (request, outcome) in answers.logins {
            self.logins.handle_outcome(request, outcome, &mut self.shards);
        }
        for (node, chunk, items) in answers.chunks {
            self.shards.send(node, &FromStore::Loaded { chunk, items });
        }
    }

    /// Why the database is taking no writes, if it is not. The store keeps trying meanwhile.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Whether the store has been asked to save any play that is not on disk yet.
    pub fn has_unwritten_changes(&self) -> bool {
        self.is_writing_changes || !self.next_batch.changes.is_empty()
    }

    /// Whether the store should be [polled](Self::poll) again soon, even if no event comes.
    pub fn is_busy(&self) -> bool {
        self.worker.is_busy() || self.shards.has_queued_messages()
    }

    /// Waits until the database has tried all that it can be asked. This is for a caller whose time is simulated.
    pub fn wait_for_database(&mut self) {
        self.submit_batch();
        self.worker.wait_for_report();
    }

    /// Closes the database, once it has ended the transaction that is under way. Nothing more is written.
    pub fn close(self) {
        self.worker.close();
    }
}
