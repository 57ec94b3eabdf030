//! Leaving the cluster after SIGTERM, without cutting the host's nodes off in their last work.
//!
//! The nodes may have got the signal at the same moment, so the gateway first goes on as usual while they end. Those
//! that stay are then told that their keys are gone, a little before they are, so that they can save under their fences.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use net64_node::NodeId;

use crate::etcd::OwnerNotice;

/// How long after SIGTERM the nodes are told that they have lost their keys.
const WARNING_DELAY: Duration = Duration::from_secs(12);

/// How long after SIGTERM the gateway ends, even if nodes remain.
pub(super) const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Departure {
    began: Option<Instant>,
    /// The keys that this host's nodes have been told that they own.
    owned: BTreeSet<(NodeId, String)>,
    has_warned: bool,
}

impl Departure {
    pub(super) fn begin(&mut self, now: Instant) {
        self.began.get_or_insert(now);
    }

    pub(super) fn has_begun(&self) -> bool {
        self.began.is_some()
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.began.is_some_and(|began| now >= began + TIMEOUT)
    }

    /// Takes note of a notice, and returns whether to pass it on. After the warning, no node is given a key.
    pub(super) fn admit(&mut self, notice: &OwnerNotice) -> bool {
        let entry = (notice.to, notice.key.clone());
        if notice.owner.is_none_or(|owner| owner.node != notice.to) {
            self.owned.remove(&entry);
            return true;
        }
        if !self.has_warned {
            self.owned.insert(entry);
        }
        !self.has_warned
    }

    pub(super) fn forget_key(&mut self, node: NodeId, key: &[u8]) {
        self.owned.remove(&(node, String::from_utf8_lossy(key).into_owned()));
    }

    pub(super) fn forget_node(&mut self, node: NodeId) {
        self.owned.retain(|&(owner, _)| owner != node);
    }

    /// Returns the notices that take the nodes' keys away, once they are due.
    pub(super) fn take_warnings(&mut self, now: Instant) -> Vec<OwnerNotice> {
        if self.began.is_none_or(|began| now < began + WARNING_DELAY) {
            return Vec::new();
        }
        self.has_warned = true;
        std::mem::take(&mut self.owned).into_iter().map(|(to, key)| OwnerNotice { to, key, owner: None }).collect()
    }
}
