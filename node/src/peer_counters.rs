//! How many messages this node has sent to another, and how many of them that node has read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use net64_abi::address::Address;

use crate::roster::Roster;

/// A bit in the count of messages sent: the inbox has reported that the peer has left, so no more may be counted.
const ENDED: u64 = 1 << 63;

/// The counts of this node's messages to one peer. The outbox and the inbox share them.
pub(crate) struct PeerCounters {
    node: Address,
    sent: AtomicU64,
    read: AtomicU64,
}

impl PeerCounters {
    pub(crate) fn new(node: Address) -> Self {
        Self { node, sent: AtomicU64::new(0), read: AtomicU64::new(0) }
    }

    pub(crate) fn node(&self) -> Address {
        self.node
    }

    /// Counts a message. Returns false if it is too late for that message to be reported as unread.
    pub(crate) fn count_sent(&self) -> bool {
        self.sent.fetch_add(1, Relaxed) & ENDED == 0
    }

    /// Takes in the peer's latest receipt, and returns how many messages it has read.
    ///
    /// The last receipt is lost once the next node at the peer's index has one, or the node moves to another router.
    /// This must be called before either happens.
    pub(crate) fn update_read(&self, roster: Roster<'_>) -> u64 {
        let receipt = roster.receipt_of(self.node);
        let read = receipt.number(self.node, self.sent.load(Relaxed) & !ENDED).unwrap_or(0);
        self.read.fetch_max(read, Relaxed).max(read)
    }

    /// Stops counting because the peer has left, and returns how many messages it had not read.
    pub(crate) fn finish(&self, roster: Roster<'_>) -> u64 {
        let read = self.update_read(roster);
        let sent = self.sent.fetch_or(ENDED, Relaxed) & !ENDED;
        sent.saturating_sub(read)
    }
}
