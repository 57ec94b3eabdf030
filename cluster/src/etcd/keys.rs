//! Who owns each key, which of this host's nodes want it, and what must change in etcd to bring the two together.
//!
//! Only the watch on etcd changes what is known here, never the answer to a write. So a write whose outcome is unknown needs no
//! special care.

use std::collections::{BTreeMap, BTreeSet};

use net64_node::NodeId;

/// The most swaps in one transaction. etcd allows 128 operations by default, and counts those of a nested transaction against
/// what is left.
const MAX_SWAPS: usize = 100;

/// What a node of this host asks about keys.
pub enum KeyRequest {
    /// Take this key whenever it is free, and report its owners.
    Claim(NodeId, String),
    /// Undo a claim, and free the key if the node owns it.
    Release(NodeId, String),
    /// Report the owners of all keys with this prefix.
    Watch(NodeId, String),
    /// Undo a watch.
    Unwatch(NodeId, String),
    /// Report this key's owner once, even if it has none.
    Ask(NodeId, String),
    /// The node has left, so undo all its claims and watches.
    Leave(NodeId),
}

/// The node that owns a key.
#[derive(Clone, Copy)]
pub struct Owner {
    pub node: NodeId,
    /// The revision at which the node took the key.
    pub fence: u64,
}

/// News of a key's owner, for a node of this host.
pub struct OwnerNotice {
    pub to: NodeId,
    pub key: String,
    pub owner: Option<Owner>,
}

/// An owned key, as etcd has it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct KeyEntry {
    pub(super) node: NodeId,
    pub(super) revision: i64,
    pub(super) lease: i64,
}

/// A compare-and-swap in etcd.
pub(super) enum Swap {
    /// Give the key to this node, if it is free.
    Take { key: String, node: NodeId },
    /// Delete the key, if it still has this revision.
    Free { key: String, revision: i64 },
}

#[derive(Default)]
pub(super) struct Keys {
    /// The keys that have an owner, on any host.
    entries: BTreeMap<String, KeyEntry>,
    /// The nodes of this host that claim each key, in the order of their claims.
    claims: BTreeMap<String, Vec<NodeId>>,
    /// Each prefix that a node of this host watches, with that node.
    watches: BTreeSet<(NodeId, String)>,
    /// The keys that may need a swap.
    dirty: BTreeSet<String>,
    /// The keys that their owner on this host has released. Each is freed even if that node claims it again at once.
    released: BTreeSet<String>,
    notices: Vec<OwnerNotice>,
}

impl Keys {
    /// Returns how many keys have an owner.
    pub(super) fn owned_count(&self) -> usize {
        self.entries.len()
    }

    /// Returns the news that nodes have yet to be sent.
    pub(super) fn take_notices(&mut self) -> Vec<OwnerNotice> {
        std::mem::take(&mut self.notices)
    }

    pub(super) fn handle(&mut self, request: KeyRequest) {
        match request {
            KeyRequest::Claim(node, key) => self.claim(node, key),
            KeyRequest::Release(node, key) => self.release(node, key),
            KeyRequest::Watch(node, prefix) => self.watch(node, prefix),
            KeyRequest::Unwatch(node, prefix) => {
                self.watches.remove(&(node, prefix));
            }
            KeyRequest::Ask(node, key) => self.notify(node, key),
            KeyRequest::Leave(node) => self.remove_node(node),
        }
    }

    fn claim(&mut self, node: NodeId, key: String) {
        if self.entries.contains_key(&key) && !self.released.contains(&key) {
            self.notify(node, key.clone());
        }

        let claimants = self.claims.entry(key.clone()).or_default();
        if !claimants.contains(&node) {
            claimants.push(node);
        }
        self.dirty.insert(key);
    }

    fn release(&mut self, node: NodeId, key: String) {
        if self.entries.get(&key).is_some_and(|entry| entry.node == node) {
            self.released.insert(key.clone());
        }

        if let Some(claimants) = self.claims.get_mut(&key) {
            claimants.retain(|&claimant| claimant != node);
            if claimants.is_empty() {
                self.claims.remove(&key);
            }
        }
        self.dirty.insert(key);
    }

    fn watch(&mut self, node: NodeId, prefix: String) {
        let from_prefix = self.entries.range(prefix.clone()..).map(|(key, _)| key);
        let matching: Vec<String> = from_prefix.take_while(|key| key.starts_with(&prefix)).cloned().collect();
        for key in matching {
            self.notify(node, key);
        }
        self.watches.insert((node, prefix));
    }

    fn remove_node(&mut self, node: NodeId) {
        self.watches.retain(|&(watcher, _)| watcher != node);

        let claims = self.claims.iter().filter(|(_, claimants)| claimants.contains(&node));
        let claimed: Vec<String> = claims.map(|(key, _)| key.clone()).collect();
        for key in claimed {
            self.release(node, key);
        }
    }

    /// Queues the news of a key's current owner for a node.
    fn notify(&mut self, to: NodeId, key: String) {
        let owner = self.entries.get(&key).map(|entry| Owner { node: entry.node, fence: entry.revision as u64 });
        self.notices.push(OwnerNotice { to, key, owner });
    }

    /// Applies a change in etcd. `entry` is `None` if the key was deleted.
    pub(super) fn apply(&mut self, key: &str, entry: Option<KeyEntry>) {
        let before = match entry {
            Some(entry) => self.entries.insert(key.to_owned(), entry),
            None => self.entries.remove(key),
        };
        if before == entry {
            return;
        }

        self.released.remove(key);
        self.dirty.insert(key.to_owned());
        for node in self.interested_nodes(key) {
            self.notify(node, key.to_owned());
        }
    }

    /// Replaces all that is known with a fresh listing of etcd.
    pub(super) fn replace_all(&mut self, entries: &BTreeMap<&str, KeyEntry>) {
        let deleted: Vec<String> =
            self.entries.keys().filter(|key| !entries.contains_key(key.as_str())).cloned().collect();
        for key in deleted {
            self.apply(&key, None);
        }
        for (key, &entry) in entries {
            self.apply(key, Some(entry));
        }
    }

    /// Returns the nodes of this host that claim or watch a key.
    fn interested_nodes(&self, key: &str) -> BTreeSet<NodeId> {
        let mut nodes = BTreeSet::from_iter(self.claimants(key).iter().copied());
        for (watcher, prefix) in &self.watches {
            if key.starts_with(prefix) {
                nodes.insert(*watcher);
            }
        }
        nodes
    }

    fn claimants(&self, key: &str) -> &[NodeId] {
        self.claims.get(key).map(Vec::as_slice).unwrap_or_default()
    }

    /// Has every key that this host claims, or owns under `lease`, looked at again. Swaps may have been lost with a connection.
    pub(super) fn mark_all_dirty(&mut self, lease: i64) {
        let owned = self.entries.iter().filter(|(_, entry)| entry.lease == lease).map(|(key, _)| key);
        self.dirty.extend(owned.chain(self.claims.keys()).cloned());
    }

    /// Returns the swaps for the next transaction of the host with this lease.
    ///
    /// None has to be retried. A swap fails only if its key has changed, and then the watch marks that key dirty again.
    pub(super) fn next_swaps(&mut self, lease: i64) -> Vec<Swap> {
        let mut swaps = Vec::new();
        while swaps.len() < MAX_SWAPS
            && let Some(key) = self.dirty.pop_first()
        {
            if let Some(swap) = self.swap_for(key, lease) {
                swaps.push(swap);
            }
        }
        swaps
    }

    fn swap_for(&self, key: String, lease: i64) -> Option<Swap> {
        let claimants = self.claimants(&key);
        let Some(entry) = self.entries.get(&key) else {
            return claimants.first().map(|&node| Swap::Take { key, node });
        };

        let is_ours = entry.lease == lease;
        let is_unwanted = self.released.contains(&key) || !claimants.contains(&entry.node);
        if is_ours && is_unwanted { Some(Swap::Free { key, revision: entry.revision }) } else { None }
    }
}
