//! The messages that the world's nodes send each other.
//!
//! They are small, so several travel in one *batch*: a Net64 message that holds them end to end, in postcard's
//! encoding. That encoding goes by position, so the order of the variants and fields here is part of the format.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use net64_node::{NodeId, Outbox};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sim::{Body, EntityId, ItemId, Sample, Tick};
use crate::space::ChunkId;
use crate::wire::{DisconnectReason, Inventory, Secret, Token};

/// The name under which the store attaches to the router.
pub const STORE_NAME: &str = "world-store";

/// A shard attaches under this prefix followed by its index.
pub const SHARD_PREFIX: &str = "world-shard-";

/// The most items that can lie in a chunk.
pub const MAX_CHUNK_ITEMS: usize = 16;

/// The longest batch. A longer one would take one of a node's few large buffers.
const MAX_BATCH_BYTES: usize = 1900;

/// An item that lies on the ground.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PlacedItem {
    pub item: ItemId,
    pub position: [f64; 3],
}

/// The items that lie in one chunk.
pub type ChunkItems = ArrayVec<PlacedItem, MAX_CHUNK_ITEMS>;

/// A stretch of a character's life on one shard. Epochs put in order what different shards have saved of it, and one
/// shard's saves arrive in order anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    /// How many times the character has logged in.
    pub logins: u32,
    /// A number that rises whenever a hand-off during that login ends.
    pub hand_offs: u32,
}

impl Epoch {
    pub fn next_login(self) -> Self {
        Self { logins: self.logins.saturating_add(1), hand_offs: 0 }
    }

    /// Returns the epoch of a shard that accepts a player whom it was offered in this one.
    pub fn when_taken(self) -> Self {
        Self { hand_offs: self.hand_offs.saturating_add(1), ..self }
    }

    /// Returns the epoch of a shard whose offer has failed. It outdates that of a shard which accepted too late.
    pub fn when_stayed(self) -> Self {
        self.when_taken().when_taken()
    }
}

/// What is saved of a character, apart from its items.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Profile {
    pub character: u32,
    pub epoch: Epoch,
    /// The set of the shards that may have the character. It is empty once the character has logged out.
    pub shards: u64,
    pub body: Body,
}

/// A message from a shard to the store.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a box would be an allocation in the tick")]
pub enum ToStore {
    /// Asks the store to listen to the sender, and to no other node, for this shard. A sender that has no fence is
    /// given the next one.
    Hello { shard: u8, shards: u8, fence: Option<u64> },
    /// Asks the store to spend a token and load its character.
    Login { session: u64, token: Token },
    /// The client of a [`ToStore::Login`] has gone. If that is granted all the same, the shard logs the character out.
    CancelLogin { session: u64 },
    /// Answers [`FromStore::Evict`]: the shard does not have the character, and has sent all its changes to it.
    Evicted { character: u32, login: u32 },
    /// Asks for the items in a chunk.
    Load(ChunkId),
    /// Saves a profile, unless the store has one of a later epoch.
    Profile(Profile),
    /// Moves items to a character's inventory, from wherever the store had them.
    Inventory { character: u32, items: Inventory },
    /// Moves items to a chunk, from wherever the store had them.
    Chunk { chunk: ChunkId, items: ChunkItems },
    /// Has the profiles and the moves since the last mark written, all or none, and asks for [`FromStore::Saved`]. A
    /// *mark* is the number of the shard's last change so far.
    Mark(u64),
}

/// A message from the store to a shard.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a box would be an allocation in the tick")]
pub enum FromStore {
    /// Answers [`ToStore::Hello`]. What the shard sent under `fence` is on disk up to `mark`.
    Welcome { secret: Secret, seed: u64, fence: u64, mark: u64 },
    /// Tells the recipient to take no player from a node that runs this shard under a lower fence.
    Fence { shard: u8, fence: u64 },
    /// Another node now runs the recipient's shard.
    Superseded,
    /// The world has this many shards, and the recipient's hello gave another number.
    WrongShardCount(u8),
    /// Somebody is logging in as this character. The recipient must end its login with this number, and refuse hand-offs
    /// of that login until [`FromStore::Unblock`].
    Evict { character: u32, login: u32 },
    /// No shard has the login that was evicted, so the recipient can forget it.
    Unblock { character: u32 },
    /// Grants a [`ToStore::Login`].
    Admit { session: u64, profile: Profile, items: Inventory },
    /// Refuses a [`ToStore::Login`].
    Refuse { session: u64, reason: DisconnectReason },
    /// Answers [`ToStore::Load`].
    Loaded { chunk: ChunkId, items: ChunkItems },
    /// Everything that the shard sent before this mark is on disk.
    Saved(u64),
    /// The database is taking no writes. That holds until the next [`FromStore::Saved`].
    Failing,
}

/// A message between two shards, or between a shard and `net64-world watch`. Any of them may be dropped.
#[derive(Serialize, Deserialize)]
pub enum PeerMessage {
    /// One of the sender's entities, which the recipient should show as a *ghost*: a copy that it does not simulate.
    Ghost(EntityId, Sample),
    /// One of the sender's entities has left the world.
    Gone(EntityId),
    /// A shot has hit a player who is a ghost on the sender, and adds this much to the player's velocity.
    Knockback(EntityId, [f32; 3]),
    /// The sender's figures.
    Status(ShardStatus),
    /// Asks for the recipient's status, followed by ghosts of its entities within `radius` metres of `centre`.
    Query { centre: [f64; 3], radius: f64 },
    /// Gives the sender's heir what it needs to open without a store.
    Introduce { secret: Secret, seed: u64 },
}

/// What a shard reports about itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ShardStatus {
    pub shard: u8,
    pub shards: u8,
    pub seed: u64,
    pub now: Tick,
    pub players: u32,
    pub chunks: u32,
    /// The share of the time that the shard is busy, in per cent.
    pub load: u8,
    /// The position of one of the shard's players, if it has any.
    pub player_position: Option<[f64; 3]>,
}

/// Returns the messages of a batch, up to the first that is malformed.
pub fn decode<T: DeserializeOwned>(mut batch: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        let (message, rest) = postcard::take_from_bytes(batch).ok()?;
        batch = rest;
        Some(message)
    })
}

/// Sends one short message at once. Returns false if the recipient has no room for it.
pub fn send_one(to: NodeId, message: &impl Serialize, out: &mut Outbox) -> bool {
    postcard::to_slice(message, &mut [0; 32]).is_ok_and(|batch| out.send_message(to, batch).is_ok())
}

/// The messages that wait to go to one node, packed into batches.
pub struct SendQueue {
    bytes: Vec<u8>,
    /// The length of each batch in `bytes`.
    batches: VecDeque<usize>,
}

impl Default for SendQueue {
    fn default() -> Self {
        Self { bytes: Vec::with_capacity(64 * MAX_BATCH_BYTES), batches: VecDeque::with_capacity(128) }
    }
}

impl SendQueue {
    pub fn push(&mut self, message: &impl Serialize) {
        let start = self.bytes.len();
        // Writing to a vector cannot fail.
        _ = postcard::to_io(message, &mut self.bytes);
        let len = self.bytes.len() - start;

        match self.batches.back_mut() {
            Some(last) if *last + len <= MAX_BATCH_BYTES => *last += len,
            _ => self.batches.push_back(len),
        }
    }

    /// Sends as many batches as the recipient has room for, and keeps the rest.
    pub fn send(&mut self, to: NodeId, out: &mut Outbox) {
        let mut sent = 0;
        while let Some(&len) = self.batches.front()
            && out.send_message(to, &self.bytes[sent..][..len]).is_ok()
        {
            self.batches.pop_front();
            sent += len;
        }
        self.bytes.drain(..sent);
    }

    /// Sends as many batches as the recipient has room for, and keeps them all.
    pub fn send_copy(&self, to: NodeId, out: &mut Outbox) {
        let mut rest = &self.bytes[..];
        for batch in self.batches.iter().map_while(|&len| rest.split_off(..len)) {
            if out.send_message(to, batch).is_err() {
                break;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.batches.clear();
    }
}
