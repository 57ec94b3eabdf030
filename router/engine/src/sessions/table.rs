//! Opens, changes and closes sessions, and keeps the counts, the guard and the session file in step with them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bytemuck::Zeroable;
use crossbeam_utils::CachePadded;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;
use net64_abi::packet::Flow;
use net64_abi::record::EventRecord;

use super::entry::{Entries, Entry, NewSession, Session};
use super::file::{SavedSession, SessionFile};
use super::indices::{FreeIndices, IndexAllocator, increment_below};
use super::standing::{Finding, Rank, Standing};
use super::state::{State, StateWord};
use crate::counters::DropReason;
use crate::flow_key::FlowKey;
use crate::guard::Guard;
use crate::layout::{Layout, NodeSlot};
use crate::pages::Pages;
use crate::policy::Policy;
use crate::time::Nanos;

/// How many sessions are open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionCounts {
    /// The sessions that their node has accepted.
    pub accepted: u32,
    /// The sessions that wait to be accepted.
    pub pending: u32,
}

/// An open session, as an operator sees it.
#[derive(Clone, Copy, Debug)]
pub struct SessionView {
    /// The session's Net64 address.
    pub address: Address,
    /// The client's address and port, and ours.
    pub flow: Flow,
    /// The node that has the session.
    pub node: NodeSlot,
    /// The loop on which the session lives.
    pub home: u8,
    /// Whether the session waits to be accepted.
    pub is_pending: bool,
    /// Whether the session is safe from floods and from eviction.
    pub is_established: bool,
    /// Whether its node has sent first to the peer.
    pub is_outbound: bool,
    /// Whether it has had traffic in both directions for some seconds, at several packets a second.
    pub is_busy: bool,
    /// When the session opened, or when this router took it over.
    pub opened: Nanos,
}

pub(crate) struct SessionTable {
    first_address: Address,
    first_generation: u32,
    max_pending: u32,
    entries: Pages<Entry>,
    /// By session index.
    allowances: Box<[Allowance]>,
    /// By session index.
    standings: Box<[Standing]>,
    /// By session index: when the session opened. It is zero until the index is first used.
    opened: Box<[AtomicU64]>,
    indices: IndexAllocator,
    /// By node slot.
    node_counts: Box<[NodeCounts]>,
    totals: CachePadded<Totals>,
    guard: Guard,
    file: SessionFile,
}

/// A pending session's traffic in each direction, as a [`Tally`]. Its home loop writes `received`, and that loop's TX
/// worker writes `sent`.
#[derive(Zeroable)]
struct Allowance {
    received: AtomicU64,
    sent: AtomicU64,
}

#[derive(Zeroable)]
struct NodeCounts {
    open: AtomicU32,
    accepted: AtomicU32,
}

#[derive(Default)]
struct Totals {
    pending: AtomicU32,
    accepted: AtomicU32,
}

impl SessionTable {
    pub(crate) fn new(
        layout: &Layout,
        policy: &Policy,
        guard: Guard,
        file: SessionFile,
    ) -> Result<Self, shm_ring::Error> {
        let len = layout.session_indices() as usize;
        Ok(Self {
            first_address: Address::session(policy.host, 0, 0),
            first_generation: policy.first_generation,
            max_pending: policy.max_pending,
            entries: Pages::zeroed(len),
            allowances: bytemuck::zeroed_slice_box(len),
            standings: bytemuck::zeroed_slice_box(len),
            opened: bytemuck::zeroed_slice_box(len),
            indices: IndexAllocator::new(layout)?,
            node_counts: bytemuck::zeroed_slice_box(layout.max_nodes.into()),
            totals: CachePadded::default(),
            guard,
            file,
        })
    }

    pub(crate) fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Makes one loop's ends of the queue of free indices.
    pub(crate) fn free_indices(&self) -> Result<FreeIndices, shm_ring::Error> {
        self.indices.ends()
    }

    #[inline(always)]
    pub(crate) fn entries(&self) -> Entries<'_> {
        Entries::new(&self.entries, self.first_address)
    }

    #[inline(always)]
    pub(crate) fn address(&self, session: Session<'_>) -> Address {
        self.entries().address(session)
    }

    /// The session with this address, if it is open.
    #[inline]
    pub(crate) fn find(&self, address: Address) -> Option<Session<'_>> {
        let session = self.entries().at_address(address)?.settled();
        let is_current = session.state().is_open() && session.word().generation() == address.generation();
        is_current.then_some(session)
    }

    /// Makes the record of an event about a session, with no payload.
    pub(crate) fn event(&self, session: Session<'_>, kind: u16, now: Nanos) -> EventRecord {
        session.key().event(self.address(session), kind, 0, now)
    }

    /// When a session opened, or when this router took it over.
    pub(crate) fn opened(&self, session: Session<'_>) -> Nanos {
        self.opened[session.index() as usize].load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn standing(&self, session: Session<'_>) -> &Standing {
        &self.standings[session.index() as usize]
    }

    /// Every index that has ever had a session is below this.
    pub(crate) fn index_end(&self) -> u32 {
        self.indices.end()
    }

    pub(crate) fn views_from(&self, first_index: u32) -> impl Iterator<Item = SessionView> {
        (first_index..self.indices.end()).filter_map(|index| self.view(index))
    }

    pub(crate) fn counts(&self) -> SessionCounts {
        SessionCounts {
            accepted: self.totals.accepted.load(Ordering::Relaxed),
            pending: self.totals.pending.load(Ordering::Relaxed),
        }
    }

    /// How many more sessions can be opened.
    pub(crate) fn room(&self) -> u32 {
        self.indices.room()
    }

    /// How many open sessions a node has.
    pub(crate) fn open_on(&self, node: NodeSlot) -> u32 {
        self.node_counts[usize::from(node)].open.load(Ordering::Relaxed)
    }

    /// How many accepted sessions a node has.
    pub(crate) fn accepted_on(&self, node: NodeSlot) -> u32 {
        self.node_counts[usize::from(node)].accepted.load(Ordering::Relaxed)
    }

    /// Whether [`open_pending`](Self::open_pending) would refuse because too many sessions are pending. Asking writes
    /// nothing, so it refuses a flood cheaply.
    pub(crate) fn pending_is_full(&self) -> bool {
        self.totals.pending.load(Ordering::Relaxed) >= self.max_pending
    }

    pub(crate) fn open_pending(&self, free: &mut FreeIndices, new: &NewSession) -> Result<Session<'_>, DropReason> {
        increment_below(&self.totals.pending, self.max_pending).ok_or(DropReason::PendingFull)?;
        self.open_counted(free, new)
    }

    /// Opens a session that is accepted from the start, however many are pending.
    pub(crate) fn open_accepted(&self, free: &mut FreeIndices, new: &NewSession) -> Result<Session<'_>, DropReason> {
        self.totals.pending.fetch_add(1, Ordering::Relaxed);
        let session = self.open_counted(free, new)?;
        self.advance(session, State::Accepted);
        Ok(session.reloaded())
    }

    /// Puts an earlier router's session back at its index, if it fits.
    ///
    /// Indices must come in order, and each that gets no session must go to
    /// [`restore_free_index`](Self::restore_free_index).
    pub(crate) fn reopen(&self, saved: &SavedSession, new: &NewSession) -> Option<Session<'_>> {
        let SavedSession { index, generation, state, rank, .. } = *saved;
        let unused = self.entries().at_index(index)?;
        if self.indices.is_full() || !(new.is_guest || self.guard.add(&new.key)) {
            return None;
        }
        self.indices.take_next_fresh();
        self.count_open(new.node, 1);
        if state == State::Pending {
            self.totals.pending.fetch_add(1, Ordering::Relaxed);
        } else {
            self.count_accepted(new.node, 1);
            if !new.is_guest {
                self.guard.accept(&new.key, rank != Rank::Unproven);
            }
        }
        self.standing(unused).reset(rank);
        Some(self.fill(unused, generation, state, new))
    }

    /// Frees an index of an earlier router's table. Its generations go on from where that router left off.
    pub(crate) fn restore_free_index(&self, free: &mut FreeIndices, index: u32, generation: u32) {
        if let Some(unused) = self.entries().at_index(index) {
            let nobody = NewSession { key: FlowKey::v4(0, 0), scope: 0, node: 0, home: 0, is_guest: false, now: 0 };
            self.fill(unused, generation, State::Closed, &nobody);
            self.indices.take_next_fresh();
            self.indices.free(free, index);
        }
    }

    /// Lets the index of a closed session be used again.
    pub(crate) fn free(&self, free: &mut FreeIndices, index: u32) {
        self.indices.free(free, index);
    }

    /// Notes that a closed session's index stays taken until its node has read the notice.
    pub(crate) fn note_closing(&self) {
        self.indices.note_closing();
    }

    /// Frees the index of a session whose node has read that notice.
    pub(crate) fn free_closing(&self, free: &mut FreeIndices, index: u32) {
        self.indices.free_closing(free, index);
    }

    /// Accepts a pending session whose node has judged its client. Returns false if it has changed since it was looked up.
    pub(crate) fn accept_by_hand(&self, session: Session<'_>) -> bool {
        let key = session.key();
        let received = Tally(self.allowances[session.index() as usize].received.load(Ordering::Relaxed));
        let standing = self.standing(session);
        standing.vouch();
        let is_accepted = self.advance(session, State::Accepted);
        if is_accepted && standing.is_established() {
            self.guard.refund(&key, received.datagrams());
        }
        is_accepted
    }

    /// Scores an accepted session, about once a second. `is_active` says whether its client has only just been heard.
    pub(crate) fn review(&self, session: Session<'_>, is_active: bool) {
        let standing = self.standing(session);
        match standing.review(is_active) {
            Finding::Unchanged => {}
            Finding::LacksReply => session.lease().end_outbound(),
            Finding::Established | Finding::Lapsed => {
                if !session.word().is_guest() {
                    self.guard.set_established(&session.key(), standing.is_established());
                }
                self.file.change(session.index(), session.word(), standing.rank());
            }
        }
    }

    /// Accepts or ends an open session. Returns false if it has changed since it was looked up.
    pub(crate) fn advance(&self, session: Session<'_>, to: State) -> bool {
        if !session.state().is_open() {
            return false;
        }
        let node = session.node();
        let was_pending = session.state() == State::Pending;
        let accepts = was_pending && to == State::Accepted;
        // The key is read before the change, because the index may be used again as soon as the session has closed.
        let key = session.key();
        // An accept is counted before the change, so that a close that follows at once never takes a count below zero.
        if accepts {
            self.count_accepted(node, 1);
        }
        let changed = session.word().with_state(to);
        if !session.change(changed) {
            if accepts {
                self.count_accepted(node, -1);
            }
            return false;
        }

        self.file.change(session.index(), changed, self.standing(session).rank());
        if was_pending {
            self.totals.pending.fetch_sub(1, Ordering::Relaxed);
        }
        let has_tag = !changed.is_guest();
        if accepts && has_tag {
            self.guard.accept(&key, self.standing(session).is_established());
        } else if to != State::Accepted {
            if has_tag {
                self.guard.remove(&key);
            }
            self.count_open(node, -1);
            if !was_pending {
                self.count_accepted(node, -1);
            }
        }
        true
    }

    /// Notes that a session's flow has another session too.
    pub(crate) fn share(&self, mut session: Session<'_>) {
        while !session.change(session.word().shared()) {
            session = session.reloaded();
        }
    }

    /// Gives a guest its flow's tag in the guard, which no other session may have. Without room there it stays a guest.
    pub(crate) fn give_tag(&self, mut guest: Session<'_>) {
        let key = guest.key();
        if !self.guard.add(&key) {
            return;
        }
        self.guard.accept(&key, self.standing(guest).is_established());
        while guest.state().is_open() {
            let changed = guest.word().without_guest();
            if guest.change(changed) {
                return self.file.change(guest.index(), changed, self.standing(guest).rank());
            }
            guest = guest.reloaded();
        }
        self.guard.remove(&key);
    }

    /// Tells the next router that a session's node has sent first to its peer.
    pub(crate) fn save_outbound(&self, address: Address) {
        if let Some(session) = self.find(address) {
            self.file.mark_outbound(session.index(), session.word());
        }
    }

    /// Gives an accepted session to `node`, which may be the one that has it, in a state that counts as accepted too.
    /// Returns false if the session has changed since it was looked up.
    pub(crate) fn assign(&self, session: Session<'_>, node: NodeSlot, state: State) -> bool {
        let count = |node: NodeSlot, change: i32| {
            let counts = &self.node_counts[usize::from(node)];
            add(&counts.open, change);
            add(&counts.accepted, change);
        };
        // The new node is counted before the change, so that a close that follows at once never takes it below zero.
        count(node, 1);
        let assigned = session.word().with_node(node).with_state(state);
        if !session.change(assigned) {
            count(node, -1);
            return false;
        }
        count(session.node(), -1);
        // The file learns nothing of a hand-off until it ends, so a crash leaves the session with the node that began it.
        if state != State::Held {
            self.file.change(session.index(), assigned, self.standing(session).rank());
        }
        true
    }

    /// Gives an accepted session another flow. Returns false if the session has changed since it was looked up, or if
    /// the guard has no room.
    pub(crate) fn relocate(&self, session: Session<'_>, key: FlowKey, scope: u32) -> bool {
        if !self.guard.add(&key) {
            return false;
        }
        let standing = self.standing(session);
        self.guard.accept(&key, standing.is_established());
        let old_key = session.key();
        if !session.change(session.word().with_state(State::Moving)) {
            self.guard.remove(&key);
            return false;
        }
        let moved = session.word().after_move(key.is_v6());
        self.file.write(session.index(), moved, standing.rank(), &key.flow(), scope);
        let new = NewSession {
            key,
            scope,
            node: session.node(),
            home: session.home(),
            is_guest: false,
            now: self.opened(session),
        };
        session.fill(moved, &new);
        self.guard.remove(&old_key);
        true
    }

    /// Adds a datagram that a pending session has sent to what it may be sent in return.
    pub(crate) fn credit_allowance(&self, index: u32, len: u16) {
        let received = &self.allowances[index as usize].received;
        received.store(Tally(received.load(Ordering::Relaxed)).plus(len).0, Ordering::Relaxed);
    }

    /// Charges a pending session for a reply, and returns whether its allowance covered it.
    pub(crate) fn charge_allowance(&self, index: u32, len: u16) -> bool {
        let allowance = &self.allowances[index as usize];
        let received = Tally(allowance.received.load(Ordering::Relaxed));
        let Some(sent) = Tally(allowance.sent.load(Ordering::Relaxed)).spend(len, received) else { return false };
        allowance.sent.store(sent.0, Ordering::Relaxed);
        true
    }

    /// Opens a session that the caller has already counted as pending, and takes that count back if it cannot.
    fn open_counted(&self, free: &mut FreeIndices, new: &NewSession) -> Result<Session<'_>, DropReason> {
        let Some(unused) = self.take_entry(free, new) else {
            self.totals.pending.fetch_sub(1, Ordering::Relaxed);
            return Err(DropReason::SessionsFull);
        };
        self.count_open(new.node, 1);
        let allowance = &self.allowances[unused.index() as usize];
        allowance.received.store(0, Ordering::Relaxed);
        allowance.sent.store(0, Ordering::Relaxed);
        self.standing(unused).reset(Rank::Unproven);
        let generation = if self.opened(unused) == 0 { self.first_generation } else { unused.word().generation() + 1 };
        Ok(self.fill(unused, generation, State::Pending, new))
    }

    /// Takes a free entry and, unless the session is a guest, a tag in the guard. It takes neither if it cannot have both.
    fn take_entry(&self, free: &mut FreeIndices, new: &NewSession) -> Option<Session<'_>> {
        let needs_tag = !new.is_guest;
        if needs_tag && !self.guard.add(&new.key) {
            return None;
        }
        let Some(index) = self.indices.take(free) else {
            if needs_tag {
                self.guard.remove(&new.key);
            }
            return None;
        };
        self.entries().at_index(index)
    }

    fn fill<'a>(&self, unused: Session<'a>, generation: u32, state: State, new: &NewSession) -> Session<'a> {
        let word = StateWord::new(state, new.home, new.node)
            .of_session(generation % Address::GENERATIONS, new.key.is_v6())
            .with_guest(new.is_guest);
        self.file.write(unused.index(), word, self.standing(unused).rank(), &new.key.flow(), new.scope);
        self.opened[unused.index() as usize].store(new.now.max(1), Ordering::Relaxed);
        unused.fill(word, new)
    }

    fn view(&self, index: u32) -> Option<SessionView> {
        loop {
            let session = self.entries().at_index(index)?.settled();
            if !session.state().is_open() {
                return None;
            }
            let view = SessionView {
                address: self.address(session),
                flow: session.key().flow(),
                node: session.node(),
                home: session.home(),
                is_pending: session.state() == State::Pending,
                is_established: session.state() != State::Pending && self.standing(session).is_established(),
                is_outbound: false,
                is_busy: self.standing(session).is_busy(),
                opened: self.opened(session),
            };
            if session.confirm() {
                return Some(view);
            }
        }
    }

    fn count_open(&self, node: NodeSlot, change: i32) {
        add(&self.node_counts[usize::from(node)].open, change);
    }

    fn count_accepted(&self, node: NodeSlot, change: i32) {
        add(&self.totals.accepted, change);
        add(&self.node_counts[usize::from(node)].accepted, change);
    }
}

fn add(count: &AtomicU32, change: i32) {
    count.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
}
