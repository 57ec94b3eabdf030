//! Which nodes get new sessions, while one build takes over from another.
//!
//! Nothing is decided once and for all. So new sessions return to the old build whenever the new one fails, in whatever way.

use net64_abi::address::Address;
use net64_abi::lane;

use crate::tenant::Tenant;

/// What the builds of one server have in common.
#[derive(Clone, Copy, PartialEq)]
pub enum Line<'a> {
    /// They own this port.
    Owners(u16),
    /// They are in the pool on this port, and have one tenant and one name.
    Namesakes(u16, Tenant, &'a str),
}

/// A node, as far as its succession is concerned.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Build<'a> {
    pub address: Address,
    pub line: Line<'a>,
    /// A build has replaced those of its line that have a lower rank.
    pub rank: u32,
    pub is_listed: bool,
    pub is_drained: bool,
    /// Whether it reads its packets, and says that it is ready.
    pub is_well: bool,
}

/// What is to become of a build.
#[derive(Clone, Copy)]
pub struct Verdict {
    /// Whether the loops are to give it new sessions.
    pub gets_sessions: bool,
    /// What it is [told](lane::STANDING).
    pub standing: u64,
}

/// Returns the rank of a node that joins a line.
pub fn next_rank(builds: &[Build<'_>], line: Line<'_>, takes_over: bool) -> u32 {
    let ranks = builds.iter().filter(|build| build.line == line).map(|build| build.rank);
    ranks.max().map_or(0, |rank| rank.saturating_add(takes_over.into()))
}

/// Judges one of the `builds`. New sessions go to the latest of its line that is well, or else to the latest, but never to
/// one that is drained.
pub fn judge(node: &Build<'_>, builds: &[Build<'_>]) -> Verdict {
    let line = builds.iter().filter(|build| build.line == node.line && !build.is_drained);
    let heir = line.max_by_key(|build| (build.is_well, build.rank));
    let standing = match heir.filter(|heir| heir.rank > node.rank) {
        Some(successor) if successor.is_listed => successor.address.to_bits(),
        Some(_) => lane::REPLACED,
        None if node.is_drained => lane::DRAINING,
        None => 0,
    };
    Verdict { gets_sessions: !node.is_drained && heir.is_none_or(|heir| heir.rank == node.rank), standing }
}
