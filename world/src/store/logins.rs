//! The logins that are under way, and which shards each is waiting for.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use net64_node::NodeId;

use crate::bit_set;

/// A session that wants to log in, and the shard's node that it reached.
#[derive(Clone, Copy)]
pub struct LoginRequest {
    pub node: NodeId,
    pub session: u64,
}

struct PendingLogin {
    request: LoginRequest,
    /// The set of the shards that have yet to evict the character. Once it is empty, the character is being loaded.
    awaited_shards: u64,
}

pub struct PendingLogins {
    by_character: HashMap<u32, PendingLogin>,
    shard_count: u8,
}

impl PendingLogins {
    pub fn new(shard_count: u8) -> Self {
        Self { by_character: HashMap::default(), shard_count }
    }

    /// Begins a login, which then waits for every shard. If the character has one under way, the later request takes
    /// that over, and the earlier request is returned.
    pub fn begin(&mut self, character: u32, request: LoginRequest) -> Option<LoginRequest> {
        match self.by_character.entry(character) {
            Entry::Occupied(mut entry) => Some(std::mem::replace(&mut entry.get_mut().request, request)),
            Entry::Vacant(entry) => {
                entry.insert(PendingLogin { request, awaited_shards: u64::MAX >> (64 - self.shard_count) });
                None
            }
        }
    }

    /// Notes that a shard does not have a character. Returns true if that was the last answer that its login needed.
    pub fn record_eviction(&mut self, character: u32, shard: u8) -> bool {
        match self.by_character.get_mut(&character) {
            Some(login) if bit_set::contains(login.awaited_shards, shard.into()) => {
                login.awaited_shards &= !(1 << shard);
                login.awaited_shards == 0
            }
            _ => false,
        }
    }

    /// Makes every login that still waits for any shard wait for this one too, and calls `ask` with its character.
    pub fn ask_again(&mut self, shard: u8, mut ask: impl FnMut(u32)) {
        for (&character, login) in &mut self.by_character {
            if login.awaited_shards != 0 {
                login.awaited_shards |= 1 << shard;
                ask(character);
            }
        }
    }

    /// Ends the login of a character that has been loaded, and returns the request to grant.
    pub fn finish(&mut self, character: u32) -> Option<LoginRequest> {
        self.by_character.remove(&character).map(|login| login.request)
    }
}
