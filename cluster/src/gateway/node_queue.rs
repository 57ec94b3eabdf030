//! What waits to be sent to one of this host's nodes. Because it waits here, a slow node holds up no link and no other node.

use std::collections::{BTreeMap, VecDeque};

use net64_abi::gateway::{GATEWAY_HELLO, HOST_LOST, JOINED, LEFT, OWNER, RECEIPT};
use net64_abi::record::EventRecord;
use net64_node::NodeId;
use net64_node::gateway::Gateway as Router;

use super::notice::Notice;
use super::remote_hosts::RemoteNode;
use crate::etcd::Owner;
use crate::link::{LinkId, PacketInfo};

/// A queue of this length is full. Packets are then dropped, offers are refused, and only each key's latest owner is kept.
/// Messages are still queued, because their senders' windows bound them.
const FULL_LENGTH: usize = 8192;

/// What a notice has in place of a node, if it is about none.
const NO_NODE: NodeId = NodeId::from_bits(0);

/// The node of another host that sent a message, and the link by which the message came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sender {
    pub(super) node: NodeId,
    pub(super) link: LinkId,
}

/// For each sender, how many of its messages the node has read since that sender was last told.
pub(super) type Receipts = BTreeMap<Sender, u64>;

enum Item {
    /// A notice that must arrive. It has a sender if it holds a message that needs a receipt.
    Reliable { notice: Notice, payload: Vec<u8>, sender: Option<Sender> },
    /// A client's packet, which goes as an unreliable message. `arrived` is on the router's clock.
    Packet { notice: Notice, info: PacketInfo, payload: Vec<u8>, arrived: u64 },
    /// Nothing passes this until the node has read every notice that made it forget nodes.
    Barrier,
}

pub(super) struct NodeQueue {
    node: NodeId,
    waiting: VecDeque<Item>,
    /// The latest owner of each key that changed while the queue was full.
    deferred_owners: BTreeMap<String, Option<Owner>>,
    /// How many reliable notices the node has read.
    read_count: u64,
    /// The reliable notices that the node has been sent and has not read, each with its sender if it needs a receipt.
    unread: VecDeque<Option<Sender>>,
    /// How many entries of `unread` have a sender.
    unread_messages: usize,
    /// The value of `read_count` at which an [`Item::Barrier`] can be passed.
    barrier_count: u64,
    receipts: Receipts,
}

impl NodeQueue {
    /// Returns the queue of a node that this gateway has not spoken to. It starts with the gateway's hello.
    pub(super) fn new(node: NodeId) -> Self {
        let mut queue = Self {
            node,
            waiting: VecDeque::new(),
            deferred_owners: BTreeMap::new(),
            read_count: 0,
            unread: VecDeque::new(),
            unread_messages: 0,
            barrier_count: 0,
            receipts: Receipts::new(),
        };
        queue.push(Notice::about_node(GATEWAY_HELLO, NO_NODE, 0), &[]);
        queue.push_barrier();
        queue
    }

    pub(super) fn node(&self) -> NodeId {
        self.node
    }

    pub(super) fn is_full(&self) -> bool {
        self.waiting.len() >= FULL_LENGTH
    }

    /// Queues a notice that must arrive.
    pub(super) fn push(&mut self, notice: Notice, payload: &[u8]) {
        self.waiting.push_back(Item::Reliable { notice, payload: payload.to_vec(), sender: None });
    }

    /// Queues the news that a node of another host can be reached.
    pub(super) fn push_joined(&mut self, node: &RemoteNode) {
        self.push(Notice::about_node(JOINED, node.id, node.link.call).with_port(node.port), &node.name);
    }

    /// Queues the news that a node of another host has left.
    pub(super) fn push_left(&mut self, node: NodeId) {
        self.push(Notice::about_node(LEFT, node, 0), &[]);
    }

    /// Queues the news that a host is lost, with all its nodes and sessions.
    pub(super) fn push_host_lost(&mut self, host: u16) {
        self.push(Notice::about_node(HOST_LOST, NO_NODE, host.into()), &[]);
    }

    /// Holds back all that is queued from now on, until the node has read of every loss before it.
    ///
    /// When a lost host returns, its nodes have the addresses that they had. So this node must have seen them leave first.
    pub(super) fn push_barrier(&mut self) {
        self.waiting.push_back(Item::Barrier);
    }

    /// Queues a message from a node of another host, which gets a receipt once this node has read it.
    pub(super) fn push_remote_message(&mut self, from: NodeId, link: LinkId, payload: &[u8]) {
        self.waiting.push_back(Item::Reliable {
            notice: Notice::about_node(EventRecord::MESSAGE, from, 0),
            payload: payload.to_vec(),
            sender: Some(Sender { node: from, link }),
        });
    }

    /// Queues a message from the gateway itself.
    pub(super) fn push_gateway_message(&mut self, gateway: NodeId, payload: &[u8]) {
        self.push(Notice::about_node(EventRecord::MESSAGE, gateway, 0), payload);
    }

    /// Queues the news that `reader` has read `count` more of this node's messages.
    pub(super) fn push_receipt(&mut self, reader: NodeId, count: u64) {
        self.push(Notice::about_node(RECEIPT, reader, count), &[]);
    }

    /// Queues the news of who owns a key.
    pub(super) fn push_owner(&mut self, key: String, owner: Option<Owner>) {
        // While any owner is deferred the rest are too, so that a key's older owner cannot come after its newer one.
        if self.is_full() || !self.deferred_owners.is_empty() {
            self.deferred_owners.insert(key, owner);
        } else {
            self.push(owner_notice(owner), key.as_bytes());
        }
    }

    /// Sends a client's packet at once if nothing waits before it. It is copied only if it has to wait.
    pub(super) fn send_packet(&mut self, router: &mut Router, notice: Notice, info: PacketInfo, payload: &[u8]) {
        let arrived = router.clock();
        if self.waiting.is_empty() && notice.send_packet(router, self.node, info, payload, arrived).is_ok() {
            return;
        }
        if !self.is_full() {
            self.waiting.push_back(Item::Packet { notice, info, payload: payload.to_vec(), arrived });
        }
    }

    /// Whether anything waits to be sent, or any message has yet to get its receipt.
    pub(super) fn has_work(&self) -> bool {
        !self.waiting.is_empty() || self.unread_messages > 0 || !self.receipts.is_empty()
    }

    /// Notes what the node has read, and sends it as much as it has room for. Returns whether either count has changed.
    pub(super) fn serve(&mut self, router: &mut Router) -> bool {
        let read_before = self.read_count;
        let waiting_before = self.waiting.len();

        if let Some(read_count) = router.read_by(self.node) {
            self.mark_read(read_count.saturating_sub(self.read_count) as usize);
        }
        while self.send_first_item(router) {
            if let Some((key, owner)) = self.deferred_owners.pop_first() {
                self.push(owner_notice(owner), key.as_bytes());
            }
        }

        self.read_count != read_before || self.waiting.len() != waiting_before
    }

    /// Sends the item at the front of the queue and removes it. Returns false if there is none, or if it must go on waiting.
    fn send_first_item(&mut self, router: &mut Router) -> bool {
        let has_gone = match self.waiting.front() {
            None => false,
            Some(Item::Barrier) => self.read_count >= self.barrier_count,
            Some(Item::Packet { notice, info, payload, arrived }) => {
                notice.send_packet(router, self.node, *info, payload, *arrived).is_ok()
            }
            Some(Item::Reliable { notice, payload, .. }) => notice.send(router, self.node, payload).is_ok(),
        };
        if !has_gone {
            return false;
        }

        if let Some(Item::Reliable { notice, sender, .. }) = self.waiting.pop_front() {
            self.unread.push_back(sender);
            if sender.is_some() {
                self.unread_messages += 1;
            }
            if matches!(notice.kind(), GATEWAY_HELLO | HOST_LOST) {
                self.barrier_count = self.read_count + self.unread.len() as u64;
            }
        }
        true
    }

    /// Notes that the node has read `count` more reliable notices.
    fn mark_read(&mut self, count: usize) {
        for sender in self.unread.drain(..count.min(self.unread.len())) {
            self.read_count += 1;
            if let Some(sender) = sender {
                self.unread_messages -= 1;
                *self.receipts.entry(sender).or_default() += 1;
            }
        }
    }

    pub(super) fn receipts(&self) -> &Receipts {
        &self.receipts
    }

    pub(super) fn take_receipts(&mut self) -> Receipts {
        std::mem::take(&mut self.receipts)
    }

    /// Ends the queue of a node that has left with `unread` notices unread, and returns its last receipts.
    pub(super) fn close(mut self, unread: u64) -> Receipts {
        self.mark_read(self.unread.len().saturating_sub(unread as usize));
        self.receipts
    }
}

/// Returns the notice whose payload is a key with this owner.
fn owner_notice(owner: Option<Owner>) -> Notice {
    match owner {
        Some(Owner { node, fence }) => Notice::about_node(OWNER, node, fence),
        None => Notice::about_node(OWNER, NO_NODE, 0),
    }
}
