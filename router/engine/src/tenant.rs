//! Whose a node is, and which other nodes it may therefore deal with.

/// Those whose nodes trust each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tenant {
    /// Root and all other trusted users.
    Operator,
    /// The isolated user with this id.
    User(u32),
    /// The node was restored from a state that does not name its user, and has yet to come back and show who that is.
    Unknown,
}

impl Tenant {
    /// Whether this tenant's nodes must be kept from harming those of `other`.
    pub(crate) fn is_untrusted_by(self, other: Self) -> bool {
        self != Self::Operator && !self.is_same_as(other)
    }

    fn is_same_as(self, other: Self) -> bool {
        self == other && self != Self::Unknown
    }
}

/// What decides which nodes know of each other.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(crate) tenant: Tenant,
    pub(crate) pool_id: u64,
}

impl Reach {
    /// Whether two nodes are on each other's roster and may exchange messages: they have one tenant, or share a pool.
    pub(crate) fn includes(self, other: Self) -> bool {
        self.tenant.is_same_as(other.tenant) || self.pool_id == other.pool_id
    }
}
