//! The list of nodes, of which the router keeps a copy in each node's [segment](crate::lane).
//!
//! A node's entry is at the index in its address. The router writes the address last and clears it first, and no address is used twice, so a
//! reader that finds the same address before and after has read a whole entry. A node is taken off only once all its
//! messages that will be delivered are in their inboxes.

use crate::address::Address;

/// How many `u64` words an entry has.
pub const ENTRY_WORDS: usize = 16;

/// The word with the node's address, which is zero if the entry is empty.
pub const ADDRESS: usize = 0;
/// The word with the node's port.
pub const PORT: usize = 1;
/// The words with the node's name, in UTF-8 and padded with zeros.
pub const NAME: core::ops::Range<usize> = 2..10;
/// The word with the node's [`Receipt`], which stays when the node leaves.
pub const RECEIPT: usize = 10;
/// The word that is not zero while the node has stopped reading, if it is in the same pool. Each receive loop has a bit.
pub const STALLED: usize = 11;
/// The word with the node's [`State`].
pub const STATE: usize = 12;
/// The word with the number of the node's sessions.
pub const SESSIONS: usize = 13;

/// How a node is doing. If several apply, it is the last of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It gets new sessions.
    Serving = 1,
    /// It says that it cannot do its job.
    NotReady,
    /// It has stopped reading.
    Stalled,
    /// It has been drained or replaced.
    Draining,
}

impl State {
    /// The state of a node of which these things are known.
    pub fn of(is_draining: bool, is_stalled: bool, is_ready: bool) -> Self {
        match (is_draining, is_stalled, is_ready) {
            (true, ..) => Self::Draining,
            (_, true, _) => Self::Stalled,
            (.., false) => Self::NotReady,
            _ => Self::Serving,
        }
    }

    /// The state that a word stands for, if this build knows it.
    pub fn from_bits(bits: u64) -> Option<Self> {
        [Self::Serving, Self::NotReady, Self::Stalled, Self::Draining].into_iter().find(|&state| state as u64 == bits)
    }
}

/// Names the last message from this segment's node that a peer has finished reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt(pub u64);

impl Receipt {
    /// The receipt of `peer` for a message. It has its top bit set, then the peer's generation, and then the low 32 bits
    /// of the message's number.
    pub fn new(peer: Address, number: u64) -> Self {
        Self(1 << 63 | u64::from(peer.generation()) << 32 | u64::from(number as u32))
    }

    /// The whole number of the message, worked out from that of the last one that was `sent`. Returns `None` if this is
    /// not a receipt of `peer`.
    pub fn number(self, peer: Address, sent: u64) -> Option<u64> {
        let unread = (sent as u32).wrapping_sub(self.0 as u32);
        sent.checked_sub(unread.into()).filter(|&number| Self::new(peer, number) == self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_counts_past_32_bits_and_only_for_its_own_peer() {
        let peer = Address::node(0, 3, 0);
        let next = Address::node(0, 3, 1);
        let number = (5 << 32) - 2;
        assert_eq!(Receipt::new(peer, number).number(peer, number + 7), Some(number));
        assert_eq!(Receipt::new(peer, number).number(next, number + 7), None);
        assert_eq!(Receipt(0).number(peer, 7), None);
    }
}
