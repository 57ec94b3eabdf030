//! What waits for one of this host's nodes. It waits here, so a node that is slow holds up no link and no other node.

use std::collections::{BTreeMap, VecDeque};

use net64_abi::gateway::{GATEWAY_HELLO, HOST_LOST, NAME, OWNER};
use net64_abi::record::EventRecord;
use net64_node::gateway::Gateway;
use net64_node::{NodeId, NodeInfo};

use super::notice::Notice;
use crate::link::LinkId;

/// With more waiting, packets are dropped, offers are refused, and only a key's latest owner is kept. Their senders' windows bound the messages.
const CROWDED: usize = 8192;

const NOBODY: NodeId = NodeId::from_bits(0);

/// A message's sender, and the link by which it came.
pub(super) type Sender = (NodeId, LinkId);

enum Item {
    Notice(Notice, Vec<u8>, Option<Sender>),
    /// With the time at which it came.
    Packet(Notice, Vec<u8>, u64),
    /// Nothing passes until the node has read every notice of a loss.
    Barrier,
}

pub(super) struct Desk {
    pub(super) node: NodeInfo,
    queue: VecDeque<Item>,
    owners: BTreeMap<String, Option<(NodeId, u64)>>,
    /// How many notices it has read, the rest that it has been sent, and the number of the last that told of a loss.
    read: u64,
    unread: VecDeque<Option<Sender>>,
    unread_messages: usize,
    last_loss: u64,
    /// How many messages it has read that their senders have not been told of.
    pub(super) receipts: BTreeMap<Sender, u64>,
}

impl Desk {
    pub(super) fn new(node: NodeInfo) -> Self {
        let queue = [Item::Notice(Notice::about(GATEWAY_HELLO, NOBODY, 0), Vec::new(), None), Item::Barrier].into();
        Self {
            node,
            queue,
            owners: BTreeMap::new(),
            read: 0,
            unread: VecDeque::new(),
            unread_messages: 0,
            last_loss: 0,
            receipts: BTreeMap::new(),
        }
    }

    /// Whether other hosts are told of it.
    pub(super) fn is_listed(&self) -> bool {
        !self.node.name.starts_with(NAME)
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.queue.len() >= CROWDED
    }

    pub(super) fn tell(&mut self, notice: Notice, payload: &[u8]) {
        self.queue.push_back(Item::Notice(notice, payload.to_vec(), None));
    }

    pub(super) fn tell_message(&mut self, sender: Sender, payload: &[u8]) {
        self.queue.push_back(Item::Notice(
            Notice::about(EventRecord::MESSAGE, sender.0, 0),
            payload.to_vec(),
            Some(sender),
        ));
    }

    pub(super) fn tell_owner(&mut self, key: String, owner: Option<(NodeId, u64)>) {
        if self.is_crowded() || !self.owners.is_empty() {
            self.owners.insert(key, owner);
        } else {
            self.queue.push_back(ownership(key, owner));
        }
    }

    /// It is copied only if it has to wait.
    pub(super) fn tell_packet(&mut self, router: &mut Gateway, notice: Notice, payload: &[u8]) {
        let (node, now) = (self.node.id, router.clock());
        let mut send = || notice.with_front(payload.len(), now, |front| router.send_postcard(node, [front, payload]));
        let has_gone = self.queue.is_empty() && send().is_ok();
        if !has_gone && !self.is_crowded() {
            self.queue.push_back(Item::Packet(notice, payload.to_vec(), now));
        }
    }

    pub(super) fn lose_host(&mut self, host: u16) {
        self.tell(Notice::about(HOST_LOST, NOBODY, host.into()), &[]);
    }

    /// A host's nodes come back with the addresses that they had, so the node must first have seen them leave.
    pub(super) fn expect_host(&mut self) {
        self.queue.push_back(Item::Barrier);
    }

    pub(super) fn awaits_receipts(&self) -> bool {
        !(self.queue.is_empty() && self.unread_messages == 0 && self.receipts.is_empty())
    }

    /// Sends as much as the node has room for. Returns whether it has read or been sent anything.
    pub(super) fn serve(&mut self, router: &mut Gateway) -> bool {
        let (node, before) = (self.node.id, (self.read, self.queue.len()));
        let read = router.read_by(node).unwrap_or(self.read);
        self.settle(read.saturating_sub(self.read) as usize);
        while let Some(item) = self.queue.front() {
            let has_gone = match item {
                Item::Barrier => self.read >= self.last_loss,
                Item::Packet(notice, payload, arrived) => notice
                    .with_front(payload.len(), *arrived, |front| router.send_postcard(node, [front, payload]))
                    .is_ok(),
                Item::Notice(notice, payload, _) => notice
                    .with_front(payload.len(), router.clock(), |front| router.send_notice(node, [front, payload]))
                    .is_ok(),
            };
            if !has_gone {
                break;
            }
            if let Some(Item::Notice(notice, _, sender)) = self.queue.pop_front() {
                self.unread.push_back(sender);
                self.unread_messages += usize::from(sender.is_some());
                if matches!(notice.record.kind, GATEWAY_HELLO | HOST_LOST) {
                    self.last_loss = self.read + self.unread.len() as u64;
                }
            }
            self.queue.extend(self.owners.pop_first().map(|(key, owner)| ownership(key, owner)));
        }
        before != (self.read, self.queue.len())
    }

    /// For a node that has left with so many notices unread.
    pub(super) fn close(&mut self, unread: u64) {
        self.settle(self.unread.len().saturating_sub(unread as usize));
    }

    fn settle(&mut self, count: usize) {
        for sender in self.unread.drain(..count.min(self.unread.len())) {
            self.read += 1;
            if let Some(sender) = sender {
                self.unread_messages -= 1;
                *self.receipts.entry(sender).or_default() += 1;
            }
        }
    }
}

fn ownership(key: String, owner: Option<(NodeId, u64)>) -> Item {
    let (node, fence) = owner.unwrap_or((NOBODY, 0));
    Item::Notice(Notice::about(OWNER, node, fence), key.into_bytes(), None)
}
