//! What one user's nodes may ask for.

use super::port_range::PortRange;

/// The settings of one `--confine`. Each is empty or `None` unless it was given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Confinement {
    /// The only ports that the user may have. No isolated user may have them unless it is given them too.
    pub ports: Vec<PortRange>,
    /// Whether the user's nodes may be in a pool.
    pub pools: Option<bool>,
    /// How many nodes the user may have.
    pub max_nodes: Option<u16>,
}

impl Confinement {
    /// Returns whether this is one of the ports that were given.
    pub(crate) fn names(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.ports().contains(&port))
    }

    /// Adds later settings for the same user. Their ports add up, and of any other setting the later value counts.
    pub(crate) fn add(&mut self, later: &Self) {
        self.ports.extend(&later.ports);
        self.pools = later.pools.or(self.pools);
        self.max_nodes = later.max_nodes.or(self.max_nodes);
    }
}
