//! The hosts that this one has a link to, and their nodes.

use std::collections::BTreeMap;
use std::time::Instant;

use net64_node::NodeId;

use crate::link::{HostLink, LinkId, LinkStatus};

/// A node of another host.
pub(super) struct RemoteNode {
    pub(super) id: NodeId,
    /// The link over which its host announced it.
    pub(super) link: LinkId,
    pub(super) port: u16,
    pub(super) name: Vec<u8>,
}

struct RemoteHost {
    link: Box<HostLink>,
    nodes: BTreeMap<NodeId, RemoteNode>,
}

#[derive(Default)]
pub(super) struct RemoteHosts {
    by_number: BTreeMap<u16, RemoteHost>,
}

impl RemoteHosts {
    /// Adds the host at the other end of a link. It has no nodes until it announces them.
    pub(super) fn insert(&mut self, link: Box<HostLink>) {
        self.by_number.insert(link.id().host, RemoteHost { link, nodes: BTreeMap::new() });
    }

    /// Forgets a host and its nodes, and closes its link. Returns whether it had one.
    pub(super) fn remove(&mut self, host: u16) -> bool {
        self.by_number.remove(&host).is_some()
    }

    /// Returns the link with this id, unless it has been lost or replaced.
    pub(super) fn link(&mut self, id: LinkId) -> Option<&mut HostLink> {
        self.link_to(id.host).filter(|link| link.id() == id)
    }

    /// Returns the current link to a host.
    pub(super) fn link_to(&mut self, host: u16) -> Option<&mut HostLink> {
        Some(&mut self.by_number.get_mut(&host)?.link)
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut HostLink> {
        self.by_number.values_mut().map(|host| &mut *host.link)
    }

    pub(super) fn link_status(&self, host: u16) -> Option<LinkStatus> {
        Some(self.by_number.get(&host)?.link.status())
    }

    /// Lists a node, unless it is listed already. Returns its entry, or `None` if its host has no link.
    pub(super) fn add_node(&mut self, node: RemoteNode) -> Option<&RemoteNode> {
        let host = self.by_number.get_mut(&node.id.host())?;
        Some(host.nodes.entry(node.id).or_insert(node))
    }

    /// Takes a node off the list. Returns whether it was on it.
    pub(super) fn remove_node(&mut self, node: NodeId) -> bool {
        let Some(host) = self.by_number.get_mut(&node.host()) else { return false };
        host.nodes.remove(&node).is_some()
    }

    pub(super) fn node(&self, node: NodeId) -> Option<&RemoteNode> {
        self.by_number.get(&node.host())?.nodes.get(&node)
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &RemoteNode> {
        self.by_number.values().flat_map(|host| host.nodes.values())
    }

    /// Returns the earliest [deadline](HostLink::deadline) of any link.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.by_number.values().filter_map(|host| host.link.deadline()).min()
    }

    /// Returns a link whose [deadline](HostLink::deadline) has come.
    pub(super) fn overdue_link(&self, now: Instant) -> Option<LinkId> {
        let is_overdue = |host: &&RemoteHost| host.link.deadline().is_some_and(|deadline| deadline <= now);
        self.by_number.values().find(is_overdue).map(|host| host.link.id())
    }

    pub(super) fn flush(&mut self) {
        for link in self.links() {
            link.flush();
        }
    }
}
