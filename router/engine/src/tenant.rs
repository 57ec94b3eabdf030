//! Whose a node is, and which other nodes it may therefore deal with.

/// Those whose nodes trust each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenant {
    /// Root and all other trusted users.
    Operator,
    /// The isolated user with this id.
    User(u32),
    /// The node was restored from a state that does not name its user. It reaches every node, as it did before.
    Unknown,
}

impl Tenant {
    /// Whether this tenant's nodes must be kept from harming those of `other`.
    pub(crate) fn is_untrusted_by(self, other: Self) -> bool {
        matches!(self, Self::User(_)) && ![self, Self::Unknown].contains(&other)
    }
}

/// What decides which nodes know of each other.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(crate) tenant: Tenant,
    pub(crate) port: u16,
}

impl Reach {
    /// Whether two nodes are on each other's roster and may exchange messages: they have one tenant, or share a pool.
    pub(crate) fn includes(self, other: Self) -> bool {
        self.tenant == other.tenant || self.port == other.port || [self.tenant, other.tenant].contains(&Tenant::Unknown)
    }
}
