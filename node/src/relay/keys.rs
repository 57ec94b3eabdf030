//! The keys that the node claims or watches.

use std::collections::BTreeSet;

use net64_abi::gateway::{ASK, CLAIM, WATCH};
use net64_abi::keys::MAX_PER_NODE;

/// What the node has asked about keys. It is kept so that a new gateway or router can be asked the same.
///
/// Each of the four calls that change a claim or a watch returns whether it changed anything.
#[derive(Default)]
pub(super) struct Keys {
    claimed: BTreeSet<String>,
    watched_prefixes: BTreeSet<String>,
    /// The keys that the node believes to have an owner. A new gateway is asked about each, because it may have none by
    /// then.
    owned: BTreeSet<String>,
}

/// A request to the gateway whose payload is a key or a prefix.
pub(super) struct KeyRequest {
    pub(super) kind: u16,
    pub(super) key: String,
}

impl Keys {
    /// Whether the node neither claims nor watches anything.
    pub(super) fn is_empty(&self) -> bool {
        self.claimed.is_empty() && self.watched_prefixes.is_empty()
    }

    /// Whether the node could have this key or prefix too, if its router keeps them.
    pub(super) fn has_room_for(&self, key: &str) -> bool {
        self.claimed.len() + self.watched_prefixes.len() < MAX_PER_NODE || self.claimed.contains(key)
    }

    pub(super) fn is_claimed(&self, key: &str) -> bool {
        self.claimed.contains(key)
    }

    pub(super) fn claim(&mut self, key: &str) -> bool {
        self.claimed.insert(key.to_owned())
    }

    pub(super) fn release(&mut self, key: &str) -> bool {
        let was_claimed = self.claimed.remove(key);
        if !self.cares_about(key) {
            self.owned.remove(key);
        }
        was_claimed
    }

    pub(super) fn watch(&mut self, prefix: &str) -> bool {
        self.watched_prefixes.insert(prefix.to_owned())
    }

    pub(super) fn unwatch(&mut self, prefix: &str) -> bool {
        let was_watched = self.watched_prefixes.remove(prefix);
        let mut owned = std::mem::take(&mut self.owned);
        owned.retain(|key| self.cares_about(key));
        self.owned = owned;
        was_watched
    }

    /// Records whether a key has an owner, and returns whether the node cares about that key.
    pub(super) fn set_has_owner(&mut self, key: &str, has_owner: bool) -> bool {
        if !self.cares_about(key) {
            return false;
        }
        if has_owner {
            self.owned.insert(key.to_owned());
        } else {
            self.owned.remove(key);
        }
        true
    }

    /// The requests that bring a new gateway or router up to date.
    pub(super) fn requests_to_repeat(&self) -> Vec<KeyRequest> {
        let mut requests = Vec::new();
        for (kind, keys) in [(ASK, &self.owned), (WATCH, &self.watched_prefixes), (CLAIM, &self.claimed)] {
            requests.extend(keys.iter().map(|key| KeyRequest { kind, key: key.clone() }));
        }
        requests
    }

    fn cares_about(&self, key: &str) -> bool {
        self.claimed.contains(key) || self.watched_prefixes.iter().any(|prefix| key.starts_with(prefix))
    }
}
