//! This host's nodes, and what the other hosts are told about them: that they come and go, and how much they have read.

use std::collections::BTreeMap;

use net64_abi::gateway::NAME;
use net64_node::gateway::Gateway as Router;
use net64_node::{NodeId, NodeInfo};

use super::node_queue::{NodeQueue, Receipts};
use super::remote_hosts::RemoteHosts;
use crate::etcd::Pools;
use crate::link::{HostLink, NodeFrame, SessionFrame};

/// When a node has read this many messages of one sender, its receipts go at once. Fewer wait for the timer.
const RECEIPT_BATCH: u64 = 64;

struct LocalNode {
    info: NodeInfo,
    queue: NodeQueue,
}

impl LocalNode {
    /// Whether other hosts are told of this node. They are not told of `net64-cluster status`.
    fn is_public(&self) -> bool {
        !self.info.name.starts_with(NAME)
    }

    fn announce(&self, link: &mut HostLink) {
        if self.is_public() {
            let frame = NodeFrame::Joined { node: self.info.id.to_bits(), port: self.info.port };
            link.send_node_frame(&frame, self.info.name.as_bytes());
        }
    }
}

#[derive(Default)]
pub(super) struct LocalNodes {
    by_id: BTreeMap<NodeId, LocalNode>,
}

impl LocalNodes {
    pub(super) fn contains(&self, node: NodeId) -> bool {
        self.by_id.contains_key(&node)
    }

    /// Whether there is any node that other hosts are told of.
    pub(super) fn any_public(&self) -> bool {
        self.by_id.values().any(LocalNode::is_public)
    }

    pub(super) fn queue(&mut self, node: NodeId) -> Option<&mut NodeQueue> {
        Some(&mut self.by_id.get_mut(&node)?.queue)
    }

    pub(super) fn queues(&mut self) -> impl Iterator<Item = &mut NodeQueue> {
        self.by_id.values_mut().map(|node| &mut node.queue)
    }

    /// Adds a node that has attached. It is told of the other hosts' nodes, and those hosts are told of it.
    pub(super) fn add(&mut self, info: NodeInfo, hosts: &mut RemoteHosts) {
        let mut node = LocalNode { queue: NodeQueue::new(info.id), info };
        for remote in hosts.nodes() {
            node.queue.push_joined(remote);
        }
        for link in hosts.links() {
            node.announce(link);
        }
        self.by_id.insert(node.info.id, node);
    }

    /// Removes a node that has left with `unread` notices unread, and tells the other hosts. Returns whether it was known.
    pub(super) fn remove(&mut self, id: NodeId, unread: u64, hosts: &mut RemoteHosts) -> bool {
        let Some(node) = self.by_id.remove(&id) else { return false };

        // The receipts go first, so that each sender learns exactly how many of its messages went unread.
        send_receipts(hosts, id, node.queue.close(unread));
        for link in hosts.links() {
            link.send_node_frame(&NodeFrame::Left { node: id.to_bits() }, &[]);
            link.send_session_frame(&SessionFrame::Abandon { node: id.to_bits() }, &[]);
        }
        true
    }

    /// Announces every node over a new link, and prepares each to hear of the nodes behind it.
    pub(super) fn on_link_up(&mut self, link: &mut HostLink) {
        for node in self.by_id.values_mut() {
            node.queue.push_barrier();
            node.announce(link);
        }
    }

    /// Returns the nodes as etcd lists them.
    pub(super) fn pools(&self) -> Pools {
        let mut pools = Pools::new();
        for LocalNode { info, .. } in self.by_id.values().filter(|node| node.is_public()) {
            pools.entry(info.port).or_default().insert(info.id.to_string(), info.name.clone());
        }
        pools
    }

    /// Whether any node needs [`serve`](Self::serve) to be called again.
    pub(super) fn has_work(&self) -> bool {
        self.by_id.values().any(|node| node.queue.has_work())
    }

    /// Sends each node what it has room for, and sends other hosts the receipts for what the nodes have read.
    ///
    /// Returns whether any node has read or been sent anything.
    pub(super) fn serve(&mut self, router: &mut Router, hosts: &mut RemoteHosts, receipts_are_due: bool) -> bool {
        let mut has_progress = false;
        for queue in self.queues().filter(|queue| queue.has_work()) {
            has_progress |= queue.serve(router);

            if receipts_are_due || queue.receipts().values().any(|&count| count >= RECEIPT_BATCH) {
                send_receipts(hosts, queue.node(), queue.take_receipts());
                router.ask_for_receipts(queue.node());
            }
        }
        has_progress
    }
}

/// Tells each sender how many more of its messages `reader` has read. A sender whose link has gone is not told.
fn send_receipts(hosts: &mut RemoteHosts, reader: NodeId, receipts: Receipts) {
    for (sender, count) in receipts {
        if let Some(link) = hosts.link(sender.link) {
            link.send_node_frame(&NodeFrame::Read { by: reader.to_bits(), from: sender.node.to_bits(), count }, &[]);
        }
    }
}
