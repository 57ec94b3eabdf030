//! What the node knows of its own sessions, so that a send can be refused at the call without asking the router.
//!
//! The inbox and the outbox may be on different threads, so the fields are atomic. Relaxed order is enough: a thread
//! can only name a session that it was handed, and the hand-over orders the rest.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;

/// An open session's entry is its address, with its status XORed into the index, which its place implies. A closed
/// one's is zero. So one load and one comparison tell all.
const STATUS_SHIFT: u32 = Address::GENERATIONS.trailing_zeros();

/// The status is the lane, above this bit.
const PENDING: u64 = 1;

#[derive(Zeroable)]
struct Handshake {
    received: AtomicU64,
    sent: AtomicU64,
}

/// An open session.
#[derive(Clone, Copy)]
pub(crate) struct Open {
    pub(crate) lane: usize,
    pub(crate) pending: bool,
}

/// By session index. The pages of indices that this node never sees are never touched.
pub(crate) struct Sessions {
    entries: Box<[AtomicU64]>,
    handshakes: Box<[Handshake]>,
}

impl Sessions {
    pub(crate) fn new(indices: u32) -> Self {
        let indices = indices.min(Address::INDICES) as usize;
        Self { entries: bytemuck::zeroed_slice_box(indices), handshakes: bytemuck::zeroed_slice_box(indices) }
    }

    /// The entry and the status of a session that is open.
    #[inline]
    fn find(&self, session: Address) -> Option<(&AtomicU64, u64)> {
        let entry = self.entries.get(session.index() as usize)?;
        let word = entry.load(Relaxed);
        let status = (word ^ session.to_bits()).rotate_right(STATUS_SHIFT);
        (word != 0 && status < Address::INDICES.into()).then_some((entry, status))
    }

    #[inline]
    pub(crate) fn get(&self, session: Address) -> Option<Open> {
        self.find(session).map(|(_, status)| Open { lane: (status >> 1) as usize, pending: status & PENDING != 0 })
    }

    /// Every open session.
    pub(crate) fn all(&self) -> impl Iterator<Item = Address> {
        let address = |(index, entry): (u64, &AtomicU64)| {
            let word = Some(entry.load(Relaxed)).filter(|&word| word != 0)?;
            Some(Address::from_bits(word & !(u64::from(Address::INDICES - 1) << STATUS_SHIFT) | index << STATUS_SHIFT))
        };
        (0..).zip(&self.entries).filter_map(address)
    }

    pub(crate) fn open(&self, session: Address, Open { lane, pending }: Open) {
        let index = session.index() as usize;
        if let (Some(entry), Some(handshake)) = (self.entries.get(index), self.handshakes.get(index)) {
            handshake.received.store(0, Relaxed);
            handshake.sent.store(0, Relaxed);
            entry.store(word_of(session, (lane as u64) << 1 | u64::from(pending)), Relaxed);
        }
    }

    /// Marks a pending session as accepted, unless the inbox has just closed it.
    pub(crate) fn accept(&self, session: Address) {
        if let Some((entry, status)) = self.find(session) {
            _ = entry.compare_exchange(word_of(session, status), word_of(session, status & !PENDING), Relaxed, Relaxed);
        }
    }

    pub(crate) fn close(&self, session: Address) {
        if let Some((entry, _)) = self.find(session) {
            entry.store(0, Relaxed);
        }
    }

    /// Credits a pending session with a datagram that it sent.
    pub(crate) fn credit(&self, session: Address, len: u16) {
        let received = &self.handshakes[session.index() as usize].received;
        received.store(Tally(received.load(Relaxed)).plus(len).0, Relaxed);
    }

    /// Charges a pending session for a reply, if its allowance covers it. The router has credited every datagram that
    /// this node has, so it agrees.
    pub(crate) fn charge(&self, session: Address, len: u16) -> bool {
        let Handshake { received, sent } = &self.handshakes[session.index() as usize];
        let after = Tally(sent.load(Relaxed)).spend(len, Tally(received.load(Relaxed)));
        after.inspect(|after| sent.store(after.0, Relaxed)).is_some()
    }
}

fn word_of(session: Address, status: u64) -> u64 {
    session.to_bits() ^ status << STATUS_SHIFT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_address_finds_a_session_and_only_while_it_is_open() {
        let (sessions, session) = (Sessions::new(16), Address::session(3, 5, 7));
        let status = |session| sessions.get(session).map(|open| (open.lane, open.pending));
        sessions.open(session, Open { lane: 63, pending: true });
        assert!(sessions.all().eq([session]));
        assert_eq!(status(session), Some((63, true)));
        sessions.accept(session);
        assert_eq!(status(session), Some((63, false)));
        assert!((0..64).all(|bit| status(Address::from_bits(session.to_bits() ^ 1 << bit)).is_none()));
        sessions.close(session);
        sessions.accept(session);
        assert_eq!(status(session), None);
        assert!((0..16).all(|index| status(Address::from_bits(index << STATUS_SHIFT)).is_none()));
    }
}
