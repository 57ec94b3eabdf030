//! The node that keeps the world in SQLite or PostgreSQL, and makes sure that no character is live twice.
//!
//! A login goes like this:
//!
//! 1. The ticket's token is spent, on disk.
//! 2. Every shard is told to evict the character, and to refuse it if another shard offers it. So the character cannot
//!    slip from a shard that has not answered to one that has.
//! 3. Each shard sends its changes before its answer. When all have answered, the character is loaded and admitted.
//!
//! No item is ever in two places. On disk an item is one row. A shard lets go of a player or a chunk only when every
//! move that it took part in is on disk, so when a shard dies, everybody who knew of its unwritten moves dies with it.
//! When the store dies, the shards play on, and give those moves to the next store.
//!
//! A host that is cut off from its cluster may go on running a shard or a store that has been replaced. Each has a
//! *fence*, a number that is higher for every replacement, which keeps the old one harmless:
//!
//! | the one that is out of date | is stopped by |
//! |---|---|
//! | a store that writes or loads | the database, in the same transaction |
//! | a shard that saves | the store, which listens only to the highest fence of each shard |
//! | a shard that hands a player off | the shard that the player is offered to |

mod database;
mod logins;
mod postgres;
mod shards;
mod sql;
mod sqlite;
mod worker;

use anyhow::{Context, Result};
pub use database::{Database, Spawn};
use logins::{LoginRequest, PendingLogins};
use net64_node::{Event, NodeId, Outbox};
use shards::Shards;
use worker::{Answer, Job, Worker};

use crate::messages::{self, FromStore, ToStore};
use crate::wire::{DisconnectReason, Secret};

pub struct Store {
    shards: Shards,
    logins: PendingLogins,
    worker: Worker,
    secret: Secret,
    seed: u64,
}

impl Store {
    /// Takes a database over under `fence`. On one host that is zero, and a lock on the folder keeps other stores out.
    pub fn new(mut database: Database, fence: u64, secret: Secret, shards: u8) -> Result<Self> {
        let fences = database.take_over(fence).context("cannot use the world's database")?;
        Ok(Self {
            shards: Shards::new(shards, &fences),
            logins: PendingLogins::new(shards),
            seed: database.seed(),
            worker: Worker::start(database),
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
            Event::NodeLeft { node, .. } => self.shards.disconnect(node),
            _ => {}
        }
    }

    fn handle_message(&mut self, node: NodeId, message: ToStore) {
        if let ToStore::Hello { shard, shards, fence } = message {
            if let Some(fence) = self.shards.connect(node, shard, shards, fence) {
                self.worker.submit(Job::RegisterShard { node, shard, fence });
            }
            return;
        }
        // A node that has been replaced is ignored, because its replacement may have loaded what it writes about.
        let Some(shard) = self.shards.index_of(node) else { return };

        match message {
            ToStore::Login { session, token } => {
                self.worker.submit(Job::Identify { request: LoginRequest { node, session }, token });
            }
            ToStore::Evicted { character } => {
                if self.logins.record_eviction(character, shard) {
                    self.worker.submit(Job::LoadCharacter(character));
                }
            }
            ToStore::Load(chunk) => self.worker.submit(Job::LoadChunk { node, chunk }),
            ToStore::Mark(mark) => self.worker.submit(Job::SaveMark { node, shard, mark }),
            change => self.worker.submit(Job::Save(Box::new(change))),
        }
    }

    /// Acts on what the database has done, and sends what is queued. Flush the outbox afterwards. After an error, the
    /// store must end.
    pub fn poll(&mut self, out: &mut Outbox) -> Result<()> {
        while let Some(answer) = self.worker.next_answer()? {
            self.handle_answer(answer);
        }
        self.shards.flush(out);
        Ok(())
    }

    fn handle_answer(&mut self, answer: Answer) {
        match answer {
            Answer::ShardRegistered { node, mark } => self.welcome(node, mark),
            Answer::MarkSaved { node, mark } => self.shards.send(node, &FromStore::Saved(mark)),
            Answer::TokenWasSpent(request) => self.refuse(request, DisconnectReason::Spent),
            Answer::Identified { request, character } => match self.logins.begin(character, request) {
                Some(earlier) => self.refuse(earlier, DisconnectReason::Replaced),
                None => self.shards.broadcast(&FromStore::Evict { character }),
            },
            Answer::Character { character, body, items } => {
                if let Some(LoginRequest { node, session }) = self.logins.finish(character) {
                    self.shards.broadcast(&FromStore::Unblock { character });
                    self.shards.send(node, &FromStore::Admit { session, character, body, items });
                }
            }
            Answer::Chunk { node, chunk, items } => self.shards.send(node, &FromStore::Loaded { chunk, items: *items }),
        }
    }

    fn welcome(&mut self, node: NodeId, mark: u64) {
        let Some(shard) = self.shards.welcome(node, &self.secret, self.seed, mark) else { return };

        // A player may have come to the shard since it last answered, so it is asked again about every login.
        self.logins.ask_again(shard, |character| self.shards.send(node, &FromStore::Evict { character }));
    }

    fn refuse(&mut self, request: LoginRequest, reason: DisconnectReason) {
        self.shards.send(request.node, &FromStore::Refuse { session: request.session, reason });
    }

    /// Whether the store should be [polled](Self::poll) again soon, even if no event comes.
    pub fn is_busy(&self) -> bool {
        self.worker.owes_answers() || self.shards.has_queued_messages()
    }

    /// Whether any shard is connected.
    pub fn has_shards(&self) -> bool {
        self.shards.any_connected()
    }

    /// Waits until the database has answered all that it was asked. This is for a caller whose time is simulated.
    pub fn wait_for_database(&mut self) {
        self.worker.wait_for_answers();
    }

    /// Writes every change that the store has received, and ends it.
    pub fn close(self) -> Result<()> {
        self.worker.close()
    }
}
