//! The outbox's calls that concern keys.

use super::Outbox;
use crate::SendError;

impl Outbox {
    /// Asks to own a key, such as a region's name. One node at a time owns each key: on this host or, in a cluster, on
    /// all hosts. A key has up to 255 bytes.
    ///
    /// This node gets the key now if it is free. Otherwise it competes for the key whenever it becomes free, until you
    /// [release](Self::release_key) it. An [`Event::Owner`](crate::Event::Owner) reports each new owner.
    ///
    /// If the router has no `--host-number` and no `net64-cluster` has run, the router keeps the keys, and a node can claim
    /// and watch up to 1,024. Otherwise they are the cluster's, and a claim waits while `net64-cluster` has yet to start or
    /// cannot reach etcd. The call fails with [`SendError::NoCluster`] if the node is [unlisted](crate::Builder::unlisted).
    ///
    /// A node loses its keys when it ends, or when its host's lease in etcd does. A host that is cut off cannot hear of
    /// that, so two nodes may both believe that they own a key. To be safe, give the event's `fence` to whatever stores
    /// your writes, and have the store refuse a write whose fence is lower than one that it has seen.
    ///
    /// ```no_run
    /// # use net64_node::{Event, Node};
    /// # let (mut inbox, mut out) = Node::builder().attach()?;
    /// out.claim_key("region/harbour")?;
    /// let mut our_fence = None;
    /// loop {
    ///     out.flush();
    ///     for event in &inbox.recv()? {
    ///         if let Event::Owner { key: "region/harbour", owner, fence, .. } = event {
    ///             our_fence = (owner == Some(out.id())).then_some(fence);
    ///         }
    ///     }
    ///     // While `our_fence` is set, simulate the harbour, and save it under that fence.
    /// }
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    pub fn claim_key(&mut self, key: &str) -> Result<(), SendError> {
        self.follow_inbox();
        self.requests().claim_key(key)
    }

    /// Gives up a key that this node owns, or stops competing for one that it has [claimed](Self::claim_key).
    pub fn release_key(&mut self, key: &str) {
        self.follow_inbox();
        self.requests().release_key(key);
    }

    /// Follows the owners of all keys that start with `prefix`, without claiming them.
    ///
    /// You get an [`Event::Owner`](crate::Event::Owner) for each such key that has an owner now, and then one for each
    /// change. An event may repeat the one before it. After etcd has been unreachable, you may be told only of the
    /// latest owner. It fails as [`claim_key`](Self::claim_key) does.
    pub fn watch_keys(&mut self, prefix: &str) -> Result<(), SendError> {
        self.follow_inbox();
        self.requests().watch_keys(prefix)
    }

    /// Undoes a call of [`watch_keys`](Self::watch_keys) with the same prefix.
    pub fn unwatch_keys(&mut self, prefix: &str) {
        self.follow_inbox();
        self.requests().unwatch_keys(prefix);
    }
}
