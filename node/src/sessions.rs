//! What the node knows of its own sessions, so that a send can be refused at the call without asking the router.
//!
//! The inbox and the outbox may be on different threads, so the fields are atomic. Relaxed order is enough: a thread
//! can only name a session that it was handed, and the hand-over orders the rest.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;

const CLOSED: u64 = 0;
const PENDING: u64 = 1;
const ACCEPTED: u64 = 2;
const STATE_MASK: u64 = 0xff;
const LANE_SHIFT: u32 = 8;

#[derive(Zeroable)]
struct Entry {
    /// The session's address. Its index is where the entry is, but comparing all of it costs no more.
    address: AtomicU64,
    lane_and_state: AtomicU64,
}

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
    entries: Box<[Entry]>,
    handshakes: Box<[Handshake]>,
}

impl Sessions {
    pub(crate) fn new(indices: u32) -> Self {
        let indices = indices.min(Address::INDICES) as usize;
        Self { entries: bytemuck::zeroed_slice_box(indices), handshakes: bytemuck::zeroed_slice_box(indices) }
    }

    #[inline]
    fn entry(&self, session: Address) -> Option<&Entry> {
        self.entries.get(session.index() as usize).filter(|entry| entry.address.load(Relaxed) == session.to_bits())
    }

    #[inline]
    pub(crate) fn get(&self, session: Address) -> Option<Open> {
        let word = self.entry(session)?.lane_and_state.load(Relaxed);
        let open = Open { lane: (word >> LANE_SHIFT) as usize, pending: word & STATE_MASK == PENDING };
        (word & STATE_MASK != CLOSED).then_some(open)
    }

    pub(crate) fn open(&self, session: Address, lane: usize) {
        let index = session.index() as usize;
        if let (Some(entry), Some(handshake)) = (self.entries.get(index), self.handshakes.get(index)) {
            handshake.received.store(0, Relaxed);
            handshake.sent.store(0, Relaxed);
            entry.address.store(session.to_bits(), Relaxed);
            entry.lane_and_state.store((lane as u64) << LANE_SHIFT | PENDING, Relaxed);
        }
    }

    /// Marks a pending session as accepted, unless the inbox has just closed it.
    pub(crate) fn accept(&self, session: Address) {
        if let Some(entry) = self.entry(session) {
            let accepted = |word| (word & STATE_MASK == PENDING).then_some(word & !STATE_MASK | ACCEPTED);
            _ = entry.lane_and_state.fetch_update(Relaxed, Relaxed, accepted);
        }
    }

    pub(crate) fn close(&self, session: Address) {
        if let Some(entry) = self.entry(session) {
            entry.lane_and_state.store(CLOSED, Relaxed);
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
