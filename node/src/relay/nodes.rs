//! The nodes of other hosts that this node can reach.

use std::collections::{BTreeMap, VecDeque};

use net64_abi::address::Address;
use net64_abi::control::Welcome;

use crate::{Event, NodeId, NodeInfo, NodeState};

#[derive(Default)]
pub(super) struct RemoteNodes(BTreeMap<Address, RemoteNode>);

pub(super) struct RemoteNode {
    name: String,
    port: u16,
    /// The number under which the gateway lists the node. It is new each time that the node can be reached again.
    listing: u64,
    /// Whether the node's leaving is an event.
    is_watched: bool,
    /// For each message that the node has not read, whether that message is large.
    unread: VecDeque<bool>,
    unread_large: u32,
}

impl RemoteNodes {
    pub(super) fn add(&mut self, node: Address, name: String, port: u16, listing: u64, is_watched: bool) {
        let added = RemoteNode { name, port, listing, is_watched, unread: VecDeque::new(), unread_large: 0 };
        self.0.insert(node, added);
    }

    /// Removes every node that `has_left` picks, with an event for each that was watched.
    pub(super) fn remove(&mut self, has_left: impl Fn(Address) -> bool, events: &mut Vec<Event<'static>>) {
        for (address, node) in self.0.extract_if(.., |&address, _| has_left(address)) {
            if node.is_watched {
                events.push(Event::NodeLeft { node: NodeId(address), unread: node.unread.len() as u64 });
            }
        }
    }

    pub(super) fn get_mut(&mut self, node: Address) -> Option<&mut RemoteNode> {
        self.0.get_mut(&node)
    }

    pub(super) fn port_of(&self, node: Address) -> Option<u16> {
        self.0.get(&node).map(|node| node.port)
    }

    pub(super) fn find(&self, name: &str) -> Option<NodeId> {
        self.0.iter().find(|(_, node)| node.name == name).map(|(&address, _)| NodeId(address))
    }

    pub(super) fn list(&self) -> Vec<NodeInfo> {
        self.0
            .iter()
            .map(|(&address, node)| NodeInfo {
                id: NodeId(address),
                name: node.name.clone(),
                port: node.port,
                state: NodeState::Unknown,
                sessions: None,
            })
            .collect()
    }
}

impl RemoteNode {
    pub(super) fn listing(&self) -> u64 {
        self.listing
    }

    /// Makes the node's leaving an event.
    pub(super) fn watch(&mut self) {
        self.is_watched = true;
    }

    /// Whether the node's window has room for another message. The window is the same as for a node of this host.
    pub(super) fn has_room(&self, is_large: bool, welcome: &Welcome) -> bool {
        self.unread.len() < welcome.message_window as usize
            && (!is_large || self.unread_large < welcome.large_message_window)
    }

    pub(super) fn count_sent(&mut self, is_large: bool) {
        self.unread.push_back(is_large);
        self.unread_large += u32::from(is_large);
        self.watch();
    }

    /// Counts the oldest `messages` as read.
    pub(super) fn count_read(&mut self, messages: usize) {
        let messages = messages.min(self.unread.len());
        for is_large in self.unread.drain(..messages) {
            self.unread_large -= u32::from(is_large);
        }
    }
}
