//! What the node knows of its sessions on this host, so that a send can be refused at the call, without asking the
//! router.
//!
//! The inbox and the outbox may be on different threads, so the fields are atomic. Relaxed order is enough to find a
//! session: a thread can only name one that it was handed, and the hand-over orders the rest.
//!
//! At any moment the inbox may close a session and open another at the same index, even in the middle of an outbox
//! call that is about the first. Such a call must not touch the second session. So an entry is changed only by
//! compare-and-swap, and whatever else the outbox writes is tagged with the session that it is for.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;
use net64_abi::packet::Ip;

use crate::addresses;
use crate::phase::{Phase, Step};

/// Where an address has its index, and an entry its [`Status`].
const STATUS_SHIFT: u32 = Address::GENERATIONS.trailing_zeros();

const PHASE_BITS: u32 = 3;

/// The phase for each value of a status's phase bits. The last value is never used.
const PHASES: [Phase; 1 << PHASE_BITS] = [
    Phase::Accepted,
    Phase::Pending,
    Phase::Offered,
    Phase::Leaving,
    Phase::Fenced,
    Phase::Given,
    Phase::Stayed,
    Phase::Stayed,
];

/// The lane of an open session, and its phase in the lowest bits.
#[derive(Clone, Copy)]
pub(crate) struct Status(u64);

impl Status {
    pub(crate) fn new(lane: usize, phase: Phase) -> Self {
        Self((lane as u64) << PHASE_BITS | phase as u64)
    }

    #[inline]
    pub(crate) fn lane(self) -> usize {
        (self.0 >> PHASE_BITS) as usize
    }

    #[inline]
    pub(crate) fn phase(self) -> Phase {
        PHASES[self.0 as usize % PHASES.len()]
    }

    /// Whether the session is in this phase. Unlike [`phase`](Self::phase), this reads no table.
    #[inline]
    pub(crate) fn is(self, phase: Phase) -> bool {
        self.0 % (1 << PHASE_BITS) == phase as u64
    }
}

/// The sessions, by index. The pages of indices that this node never sees are never touched.
pub(crate) struct SessionTable {
    /// Zero for a closed session. For an open one, its address with its status XORed into the bits of the index, which
    /// the entry's position implies. One load and one comparison then tell whether a session is open, and its status.
    entries: Box<[AtomicU64]>,
    details: Box<[Details]>,
    /// The client's address, if the session has moved. Only the outbox writes these.
    confirmed_peers: Box<[AtomicPeer]>,
}

/// What is known of a session besides its status.
#[derive(Zeroable)]
struct Details {
    /// The client's address when the session opened, for the events that the SDK makes itself.
    first_peer: AtomicPeer,
    /// While the session is pending, the [`Tally`] of what it has sent. Only the inbox writes it.
    received: AtomicU64,
    /// While the session is offered, the number of the offer. Only the inbox writes it.
    offer: AtomicU64,
    /// The [`Tally`] of the replies to a pending session, and the session that it is for. Only the outbox writes them.
    replies: AtomicU64,
    replies_for: AtomicU64,
    /// The session that this index's entry in `confirmed_peers` is for.
    confirmed_for: AtomicU64,
}

#[derive(Zeroable)]
struct AtomicPeer {
    ip: [AtomicU64; 2],
    port: AtomicU16,
    scope: AtomicU32,
}

impl AtomicPeer {
    fn store(&self, peer: SocketAddr) {
        let [front, back]: [u64; 2] = bytemuck::cast(Ip::from(peer.ip()));
        self.ip[0].store(front, Relaxed);
        self.ip[1].store(back, Relaxed);
        self.port.store(peer.port(), Relaxed);
        self.scope.store(addresses::scope_of(peer), Relaxed);
    }

    fn load(&self) -> SocketAddr {
        let ip: Ip = bytemuck::cast([self.ip[0].load(Relaxed), self.ip[1].load(Relaxed)]);
        addresses::join(ip.into(), self.port.load(Relaxed), || self.scope.load(Relaxed))
    }
}

/// The entry of an open session.
#[inline]
fn entry_for(session: Address, status: Status) -> u64 {
    session.to_bits() ^ status.0 << STATUS_SHIFT
}

impl SessionTable {
    pub(crate) fn new(indices: u32) -> Self {
        let indices = indices.min(Address::INDICES) as usize;
        Self {
            entries: bytemuck::zeroed_slice_box(indices),
            details: bytemuck::zeroed_slice_box(indices),
            confirmed_peers: bytemuck::zeroed_slice_box(indices),
        }
    }

    #[inline]
    fn find(&self, session: Address) -> Option<(&AtomicU64, Status)> {
        let entry = self.entries.get(session.index() as usize)?;
        let word = entry.load(Relaxed);
        let status = (word ^ session.to_bits()).rotate_right(STATUS_SHIFT);
        (word != 0 && status < Address::INDICES.into()).then_some((entry, Status(status)))
    }

    /// The status of a session, if it is open.
    #[inline]
    pub(crate) fn get(&self, session: Address) -> Option<Status> {
        self.find(session).map(|(_, status)| status)
    }

    /// Whether a session is open and has exactly this status.
    #[inline]
    pub(crate) fn has_status(&self, session: Address, status: Status) -> bool {
        let word = entry_for(session, status);
        word != 0 && self.entries.get(session.index() as usize).is_some_and(|entry| entry.load(Relaxed) == word)
    }

    /// Whether the table has a session's index, and no session is open there.
    pub(crate) fn is_vacant(&self, session: Address) -> bool {
        self.entries.get(session.index() as usize).is_some_and(|entry| entry.load(Relaxed) == 0)
    }

    /// Every open session.
    pub(crate) fn all(&self) -> impl Iterator<Item = Address> {
        const STATUS_MASK: u64 = (Address::INDICES as u64 - 1) << STATUS_SHIFT;
        (0_u64..).zip(&self.entries).filter_map(|(index, entry)| match entry.load(Relaxed) {
            0 => None,
            word => Some(Address::from_bits(word & !STATUS_MASK | index << STATUS_SHIFT)),
        })
    }

    /// Opens a session. Only the inbox may call this.
    pub(crate) fn open(&self, session: Address, status: Status, peer: SocketAddr) {
        let index = session.index() as usize;
        let Some(details) = self.details.get(index) else { return };
        details.first_peer.store(peer);
        details.received.store(0, Relaxed);
        // A session that was handed off can come back under the same address, having moved meanwhile.
        details.confirmed_for.store(0, Relaxed);
        self.entries[index].store(entry_for(session, status), Relaxed);
    }

    /// Opens a session that has come in the offer with this number. Only the inbox may call this.
    pub(crate) fn open_offered(&self, session: Address, lane: usize, peer: SocketAddr, offer: u64) {
        if let Some(details) = self.details.get(session.index() as usize) {
            details.offer.store(offer, Relaxed);
            self.open(session, Status::new(lane, Phase::Offered), peer);
        }
    }

    /// Takes a step, if it applies in the session's phase. Returns the status from before, if the session is open.
    pub(crate) fn advance(&self, session: Address, step: Step) -> Option<Status> {
        loop {
            let (entry, before) = self.find(session)?;
            let Some(phase) = before.phase().after(step) else { return Some(before) };
            let after = entry_for(session, Status::new(before.lane(), phase));
            if entry.compare_exchange(entry_for(session, before), after, Relaxed, Relaxed).is_ok() {
                return Some(before);
            }
        }
    }

    /// Closes a session, if it is open.
    pub(crate) fn close(&self, session: Address) {
        while let Some((entry, status)) = self.find(session) {
            if entry.compare_exchange(entry_for(session, status), 0, Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// The details at a session's index. The caller must have found that session open, so the index is in range.
    #[inline]
    fn details(&self, session: Address) -> &Details {
        &self.details[session.index() as usize]
    }

    /// The client's address, for a session that was found open.
    pub(crate) fn peer(&self, session: Address) -> SocketAddr {
        let details = self.details(session);
        if details.confirmed_for.load(Acquire) == session.to_bits() {
            self.confirmed_peers[session.index() as usize].load()
        } else {
            details.first_peer.load()
        }
    }

    /// Records the new address of a session that was found open. Only the outbox may call this.
    pub(crate) fn confirm_peer(&self, session: Address, peer: SocketAddr) {
        self.confirmed_peers[session.index() as usize].store(peer);
        self.details(session).confirmed_for.store(session.to_bits(), Release);
    }

    /// The number of the offer, for a session that was found offered.
    pub(crate) fn offer(&self, session: Address) -> u64 {
        self.details(session).offer.load(Relaxed)
    }

    /// Credits a session that was found pending with a datagram that it sent. Only the inbox may call this.
    pub(crate) fn credit(&self, session: Address, len: u16) {
        let received = &self.details(session).received;
        received.store(Tally(received.load(Relaxed)).plus(len).0, Relaxed);
    }

    /// Charges a session that was found pending for a reply, and returns whether its allowance covered that. Only the
    /// outbox may call this.
    ///
    /// The router has credited every datagram that this node has, so it allows whatever this does.
    pub(crate) fn charge(&self, session: Address, len: u16) -> bool {
        let Details { received, replies, replies_for, .. } = self.details(session);
        let is_answered = replies_for.load(Relaxed) == session.to_bits();
        let before = if is_answered { Tally(replies.load(Relaxed)) } else { Tally::default() };
        let Some(after) = before.spend(len, Tally(received.load(Relaxed))) else { return false };
        replies.store(after.0, Relaxed);
        replies_for.store(session.to_bits(), Relaxed);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::time::Duration;

    use super::*;

    const SESSION: Address = Address::session(3, 5, 7);
    /// The next session at the same index.
    const SUCCESSOR: Address = Address::session(3, 5, 8);

    fn peer(port: u16) -> SocketAddr {
        SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), port)
    }

    fn pending() -> Status {
        Status::new(63, Phase::Pending)
    }

    #[test]
    fn only_its_own_address_finds_a_session_and_only_while_it_is_open() {
        let sessions = SessionTable::new(16);
        let status = |session| sessions.get(session).map(|status| (status.lane(), status.is(Phase::Pending)));

        sessions.open(SESSION, pending(), peer(1));
        assert!(sessions.all().eq([SESSION]));
        assert_eq!(status(SESSION), Some((63, true)));

        sessions.advance(SESSION, Step::Accept);
        assert_eq!(status(SESSION), Some((63, false)));
        assert!((0..64).all(|bit| status(Address::from_bits(SESSION.to_bits() ^ 1 << bit)).is_none()));

        sessions.close(SESSION);
        sessions.advance(SESSION, Step::Accept);
        assert_eq!(status(SESSION), None);
        assert!((0..16).all(|index| status(Address::from_bits(index << STATUS_SHIFT)).is_none()));
    }

    #[test]
    fn closing_a_session_on_one_thread_never_closes_the_next_at_its_index() {
        const INDICES: u32 = 1 << 16;
        let sessions = SessionTable::new(INDICES);
        for _ in 0..100 {
            for index in 0..INDICES {
                sessions.open(Address::session(3, index, 7), pending(), peer(1));
            }

            let closing = AtomicU32::new(0);
            let mut successors = Vec::new();
            std::thread::scope(|scope| {
                let closer = scope.spawn(|| {
                    for index in 0..INDICES {
                        closing.store(index, Relaxed);
                        sessions.close(Address::session(3, index, 7));
                    }
                });
                while !closer.is_finished() {
                    let successor = Address::session(3, closing.load(Relaxed), 8);
                    sessions.open(successor, pending(), peer(2));
                    successors.push(successor);
                    // Waking from this interrupts the closer at a random point, even if the two threads share a core.
                    std::thread::sleep(Duration::from_micros(1));
                }
            });
            assert!(successors.iter().all(|&successor| sessions.get(successor).is_some()));
        }
    }

    #[test]
    fn a_late_reply_to_a_session_is_not_charged_to_the_next_at_its_index() {
        let sessions = SessionTable::new(16);
        sessions.open(SESSION, pending(), peer(1));
        sessions.open(SUCCESSOR, pending(), peer(2));
        sessions.credit(SUCCESSOR, 100);

        sessions.charge(SESSION, 300);
        assert!(sessions.charge(SUCCESSOR, 300));
        assert!(!sessions.charge(SUCCESSOR, 1));
    }

    #[test]
    fn a_late_change_of_address_does_not_move_the_next_session_at_its_index() {
        let sessions = SessionTable::new(16);
        sessions.open(SESSION, pending(), peer(1));
        sessions.open(SUCCESSOR, pending(), peer(2));

        sessions.confirm_peer(SESSION, peer(3));
        assert_eq!(sessions.peer(SUCCESSOR), peer(2));

        sessions.confirm_peer(SUCCESSOR, peer(4));
        assert_eq!(sessions.peer(SUCCESSOR), peer(4));
    }

    #[test]
    fn a_session_that_comes_back_has_the_address_in_its_offer() {
        let sessions = SessionTable::new(16);
        sessions.open(SESSION, pending(), peer(1));
        sessions.confirm_peer(SESSION, peer(2));
        sessions.close(SESSION);

        sessions.open_offered(SESSION, 0, peer(3), 9);
        assert_eq!(sessions.peer(SESSION), peer(3));
        assert_eq!(sessions.offer(SESSION), 9);
    }
}
