//! The logins that are under way, and which shards each is waiting for.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use net64_node::NodeId;

use super::database::{Claim, ClaimOutcome};
use super::shards::Shards;
use crate::bit_set;
use crate::messages::FromStore;
use crate::wire::{DisconnectReason, Token};

/// The most logins in a transaction, so that a crowd's arrival does not hold up the saves for long.
const MAX_BATCH_LOGINS: usize = 512;

/// A session that wants to log in, and the shard that it reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LoginRequest {
    pub node: NodeId,
    pub shard: u8,
    pub session: u64,
    pub token: Token,
}

/// A login that waits for the character's earlier login to be ended.
struct Eviction {
    request: LoginRequest,
    /// The number of the earlier login.
    login: u32,
    /// The set of the shards that have been told to end it.
    asked: u64,
    /// The set of the shards that have answered.
    cleared: u64,
    /// Whether an answer has come since the character was last claimed.
    is_due: bool,
}

#[derive(Default)]
pub struct PendingLogins {
    /// The logins that the database has yet to see, oldest first.
    queue: VecDeque<LoginRequest>,
    /// The evictions, by character.
    evictions: HashMap<u32, Eviction>,
}

impl PendingLogins {
    pub fn add(&mut self, request: LoginRequest) {
        self.queue.push_back(request);
    }

    /// Drops the logins that nobody waits for any more, unless the database has already seen them.
    pub fn cancel(&mut self, is_abandoned: impl Fn(&LoginRequest) -> bool) {
        self.queue.retain(|request| !is_abandoned(request));
    }

    /// Returns the claims for the next transaction, in which a name can come only once.
    pub fn take_claims(&mut self, shards: &Shards) -> Vec<(LoginRequest, Claim)> {
        let mut names = HashSet::default();
        let mut has_room_for =
            |request: &LoginRequest| names.len() < MAX_BATCH_LOGINS && names.insert(request.token.name);
        let mut claims = Vec::new();

        for eviction in self.evictions.values_mut() {
            if eviction.is_due && has_room_for(&eviction.request) {
                eviction.is_due = false;
                // The world may have had more shards when the character was saved.
                let cleared_shards = eviction.cleared | !shards.all();
                let LoginRequest { token, shard, .. } = eviction.request;
                let claim = Claim { token, is_verified: true, shard, earlier_login: eviction.login, cleared_shards };
                claims.push((eviction.request, claim));
            }
        }

        for request in std::mem::take(&mut self.queue) {
            if has_room_for(&request) {
                let LoginRequest { token, shard, .. } = request;
                claims.push((request, Claim { token, is_verified: false, shard, earlier_login: 0, cleared_shards: 0 }));
            } else {
                self.queue.push_back(request);
            }
        }
        claims
    }

    /// Acts on what the database has made of a login's claim.
    pub fn handle_outcome(&mut self, request: LoginRequest, outcome: ClaimOutcome, shards: &mut Shards) {
        match outcome {
            ClaimOutcome::Spent => refuse(request, DisconnectReason::Spent, shards),
            ClaimOutcome::InUse { character, login, shards: holders } => {
                let eviction = self.eviction_for(request, character, login, shards);
                let unasked = holders & shards.all() & !eviction.asked;
                eviction.asked |= unasked;
                eviction.is_due |= holders & shards.all() & !eviction.cleared == 0;
                shards.send_to_each(unasked, &FromStore::Evict { character, login });
            }
            ClaimOutcome::Granted { profile, items } => {
                if let Some(eviction) = self.evictions.remove(&profile.character) {
                    eviction.end(profile.character, request, shards);
                }
                shards.send(request.node, &FromStore::Admit { session: request.session, profile, items });
            }
        }
    }

    /// Returns the eviction of this login of a character, which is begun if need be. It is now for `request`.
    fn eviction_for(
        &mut self,
        request: LoginRequest,
        character: u32,
        login: u32,
        shards: &mut Shards,
    ) -> &mut Eviction {
        let new = Eviction { request, login, asked: 0, cleared: 0, is_due: false };
        match self.evictions.entry(character) {
            Entry::Vacant(entry) => entry.insert(new),
            Entry::Occupied(entry) => {
                let eviction = entry.into_mut();
                if eviction.login != login {
                    std::mem::replace(eviction, new).end(character, request, shards);
                } else if eviction.request != request {
                    refuse(std::mem::replace(&mut eviction.request, request), DisconnectReason::Replaced, shards);
                }
                eviction
            }
        }
    }

    /// Notes that a shard does not have a character under this login, and will not take it.
    pub fn record_eviction(&mut self, character: u32, login: u32, shard: u8) {
        if let Some(eviction) = self.evictions.get_mut(&character)
            && eviction.login == login
        {
            eviction.cleared |= 1 << shard;
            eviction.is_due = true;
        }
    }

    /// Repeats every eviction for a shard that has just been welcomed, and so knows of none.
    pub fn ask_again(&mut self, shard: u8, shards: &mut Shards) {
        for (&character, eviction) in &mut self.evictions {
            if bit_set::contains(eviction.asked, shard.into()) {
                eviction.cleared &= !(1 << shard);
                shards.send_to_each(1 << shard, &FromStore::Evict { character, login: eviction.login });
            }
        }
    }
}

impl Eviction {
    /// Lets the shards forget the eviction. If it was for another request than `winner`, that one is refused.
    fn end(self, character: u32, winner: LoginRequest, shards: &mut Shards) {
        shards.send_to_each(self.asked, &FromStore::Unblock { character });
        if self.request != winner {
            refuse(self.request, DisconnectReason::Replaced, shards);
        }
    }
}

fn refuse(request: LoginRequest, reason: DisconnectReason, shards: &mut Shards) {
    shards.send(request.node, &FromStore::Refuse { session: request.session, reason });
}
