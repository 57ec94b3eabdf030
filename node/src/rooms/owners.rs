//! Which node has each room, as the rooms' keys tell.

use std::collections::{BTreeMap, BTreeSet};

use net64_abi::gateway::MAX_KEY;

use crate::{NodeId, Outbox, SendError};

pub(super) struct Owners {
    /// What each key has before its room's name. It names the port, so that two games on one host keep apart.
    prefix: String,
    owners: BTreeMap<String, NodeId>,
    claimed: BTreeSet<String>,
}

impl Owners {
    pub(super) fn new(out: &mut Outbox) -> Result<Self, SendError> {
        let prefix = format!("room/{}/", out.attachment().welcome().port);
        out.watch_keys(&prefix)?;
        Ok(Self { prefix, owners: BTreeMap::new(), claimed: BTreeSet::new() })
    }

    pub(super) fn check_name(&self, room: &str) -> Result<(), SendError> {
        SendError::check_length(room.len(), MAX_KEY - self.prefix.len())
    }

    /// Takes in a key's owner, and returns the name of its room if it is a room's.
    pub(super) fn update<'k>(&mut self, key: &'k str, owner: Option<NodeId>) -> Option<&'k str> {
        let room = key.strip_prefix(&self.prefix)?;
        match owner {
            Some(owner) => self.owners.insert(room.to_owned(), owner),
            None => self.owners.remove(room),
        };
        Some(room)
    }

    pub(super) fn of(&self, room: &str) -> Option<NodeId> {
        self.owners.get(room).copied()
    }

    pub(super) fn rooms(&self) -> impl Iterator<Item = (&str, NodeId)> {
        self.owners.iter().map(|(room, &owner)| (&**room, owner))
    }

    /// Whether this node has a room's key, and has not released it.
    pub(super) fn is_ours(&self, out: &Outbox, room: &str) -> bool {
        self.of(room) == Some(out.id()) && self.claimed.contains(room)
    }

    /// Claims a room's key, and returns whether the node may have that many.
    pub(super) fn claim(&mut self, out: &mut Outbox, room: &str) -> bool {
        self.claimed.contains(room) || (out.claim_key(&self.key(room)).is_ok() && self.claimed.insert(room.to_owned()))
    }

    pub(super) fn release(&mut self, out: &mut Outbox, room: &str) {
        if self.claimed.remove(room) {
            out.release_key(&self.key(room));
        }
    }

    fn key(&self, room: &str) -> String {
        format!("{}{room}", self.prefix)
    }
}
