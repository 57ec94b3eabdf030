//! Which nodes get new sessions, while one build takes a port over from another.
//!
//! Nothing is decided once and for all. So the port returns to the old build whenever the new one fails, in whatever way.

use net64_abi::lane;

use crate::state::NodeRecord;

#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub(super) gets_sessions: bool,
    /// What the node is [told](lane::STANDING).
    pub(super) standing: u64,
}

/// Judges a node, given all `owners` of its port. One `is_well` if it reads its packets, and says that it is ready.
///
/// Of several owners, the sessions go to the latest that is well, or else to the latest, but never to one that is drained.
pub(super) fn judge<'r>(
    node: &NodeRecord,
    owners: impl Iterator<Item = &'r NodeRecord>,
    is_well: impl Fn(&NodeRecord) -> bool,
) -> Verdict {
    let heir = owners.filter(|owner| !owner.draining).max_by_key(|owner| (is_well(owner), owner.rank));
    let standing = match heir.filter(|heir| heir.rank > node.rank) {
        Some(successor) if successor.listed_name.is_some() => successor.address,
        Some(_) => lane::REPLACED,
        None if node.draining => lane::DRAINING,
        None => 0,
    };
    Verdict { gets_sessions: heir.map_or(!node.draining, |heir| heir.address == node.address), standing }
}
