//! The nodes of this host whose leaving the inbox must report, and which of their messages it has had.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, PoisonError, mpsc};

use net64_abi::address::Address;
use net64_abi::lane;

use crate::NodeId;
use crate::attachment::Attachment;
use crate::peer_counters::PeerCounters;
use crate::relay::Relay;

#[allow(clippy::disallowed_types, reason = "it is never locked, and only makes the inbox `Sync`")]
type NewCounters = std::sync::Mutex<mpsc::Receiver<Arc<PeerCounters>>>;

/// The nodes that this one watches, or has exchanged messages with.
pub(crate) struct Peers {
    peers: Vec<Peer>,
    /// The outbox sends the counters of each node that it starts to watch or to write to.
    new_counters: NewCounters,
    /// The count of [departures](lane::DEPARTURES) at the last review.
    departures_seen: u64,
    /// Whether a review is needed even if no other node has left.
    is_review_due: bool,
    /// Whether every node is a peer, and its coming an event.
    watches_all: bool,
}

struct Peer {
    node: Address,
    counters: Option<Arc<PeerCounters>>,
    /// The number of the peer's last message. After a change of router, those that had no receipt come again.
    last_message: u64,
    /// Set once the peer has left the roster. All its messages have been taken when this many entries have.
    drained_at: Option<u64>,
    is_announced: bool,
}

/// How far the node has read the lane by which its messages come, in entries.
pub(super) struct LaneProgress {
    pub(super) taken: u64,
    pub(super) waiting: u64,
}

impl Peers {
    pub(crate) fn new(new_counters: mpsc::Receiver<Arc<PeerCounters>>, watches_all: bool) -> Self {
        let new_counters = new_counters.into();
        Self { peers: Vec::new(), new_counters, departures_seen: 0, is_review_due: true, watches_all }
    }

    fn get_or_add(&mut self, node: Address) -> &mut Peer {
        let position = match self.peers.iter().position(|peer| peer.node == node) {
            Some(position) => position,
            None => {
                // It may have left already.
                self.is_review_due = true;
                self.peers.push(Peer { node, counters: None, last_message: 0, drained_at: None, is_announced: false });
                self.peers.len() - 1
            }
        };
        &mut self.peers[position]
    }

    /// Records a message, and returns whether it is new. An unreliable message has the number zero, and is always new.
    pub(super) fn take_message(&mut self, sender: Address, number: u64) -> bool {
        let peer = self.get_or_add(sender);
        let is_new = number > peer.last_message || number == 0;
        peer.last_message = peer.last_message.max(number);
        is_new
    }

    /// Whether [`review`](Self::review) may find anything.
    #[inline]
    pub(super) fn need_review(&self, attachment: &Attachment) -> bool {
        self.is_review_due || departures(attachment) != self.departures_seen
    }

    /// Forgets each peer that has left and whose messages have all been taken. `report` is given the peer, and how many
    /// of this node's messages it had not read.
    pub(super) fn review(
        &mut self,
        attachment: &Attachment,
        progress: impl Fn() -> LaneProgress,
        mut report: impl FnMut(Address, u64),
    ) {
        self.departures_seen = departures(attachment);
        self.update_counters(attachment);

        let roster = attachment.roster();
        self.peers.retain_mut(|peer| {
            if roster.has(peer.node) {
                return true;
            }
            // This is read after the roster, because the router delivers a node's last messages before it unlists it.
            let LaneProgress { taken, waiting } = progress();
            let drained_at = *peer.drained_at.get_or_insert(taken + waiting);
            if taken < drained_at && waiting > 0 {
                return true;
            }
            report(peer.node, peer.counters.as_ref().map_or(0, |counters| counters.finish(roster)));
            false
        });
        self.is_review_due = self.peers.iter().any(|peer| peer.drained_at.is_some());
    }

    /// Returns the nodes that have come since the last call, if all are watched.
    pub(super) fn find_new(&mut self, attachment: &Attachment) -> Vec<NodeId> {
        let mut nodes = if self.watches_all { attachment.roster().all() } else { Vec::new() };
        nodes.retain(|node| node.id.0 != attachment.address() && !Relay::is_hidden(node));
        nodes.retain(|node| !std::mem::replace(&mut self.get_or_add(node.id.0).is_announced, true));
        nodes.into_iter().map(|node| node.id).collect()
    }

    /// Takes the last receipts from a router that the inbox is about to leave.
    pub(super) fn leave_router(&mut self, attachment: &Attachment) {
        self.update_counters(attachment);
        for peer in &mut self.peers {
            peer.drained_at = None;
        }
        self.is_review_due = true;
    }

    fn update_counters(&mut self, attachment: &Attachment) {
        while let Ok(counters) = self.new_counters.get_mut().unwrap_or_else(PoisonError::into_inner).try_recv() {
            let peer = self.get_or_add(counters.node());
            peer.counters = Some(counters);
        }
        for counters in self.peers.iter().flat_map(|peer| &peer.counters) {
            counters.update_read(attachment.roster());
        }
    }
}

#[inline]
fn departures(attachment: &Attachment) -> u64 {
    attachment.word(lane::DEPARTURES).map_or(0, |word| word.load(Acquire))
}
