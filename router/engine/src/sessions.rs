//! The session table, which receive loops and TX workers share without locks.
//!
//! A session's *home* loop opens it, and alone frees its index. Its node accepts or closes it through the TX worker of
//! that loop. Every change of state is one compare-and-swap of the entry's identity word, so when the two race, as
//! when a session expires just as it is accepted, exactly one wins and keeps the counts.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use bytemuck::Zeroable;
use crossbeam_utils::CachePadded;
use net64_abi::address::Address;
use net64_abi::allowance::Tally;
use net64_abi::memory::prefetch;
use shm_ring::{Consumer, Producer, Ring};

use crate::engine::private_ring;
use crate::key::Key;
use crate::layout::RESTING_INDICES;
use crate::tables::Pages;
use crate::wire::{Addresses, Ends, V4Template, Way};
use crate::{DropReason, Layout, Nanos, NodeSlot, Policy};

/// How many sessions are open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionCounts {
    /// Accepted by their node.
    pub accepted: u32,
    /// Not yet.
    pub pending: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Closed,
    Pending,
    Accepted,
    /// It was not accepted in time, and its node has yet to be told. It no longer uses the pending budget.
    Lapsed,
}

/// Who has an entry now. From the top: 30 bits of generation, 2 spare, 16 of node, 8 of home loop, 7 of state and 1 for IPv6.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity(u64);

impl Identity {
    fn new(state: State, home: u8, node: NodeSlot) -> Self {
        Self(u64::from(node) << 16 | u64::from(home) << 8).with_state(state)
    }

    /// Completes one that is [`new`](Self::new).
    #[inline]
    fn of_session(self, generation: u32, is_v6: bool) -> Self {
        Self(self.0 | u64::from(is_v6) | u64::from(generation) << 34)
    }

    fn with_state(self, state: State) -> Self {
        Self(self.0 & !0xfe | (state as u64) << 1)
    }

    #[inline]
    pub(crate) fn is_v6(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    pub(crate) fn state(self) -> State {
        match self.0 as u8 >> 1 {
            3 => State::Lapsed,
            2 => State::Accepted,
            1 => State::Pending,
            _ => State::Closed,
        }
    }

    #[inline]
    pub(crate) fn is_accepted_on(self, is_v6: bool) -> bool {
        self.0 as u8 == (State::Accepted as u8) << 1 | u8::from(is_v6)
    }

    #[inline]
    pub(crate) fn is_open(self) -> bool {
        matches!(self.state(), State::Pending | State::Accepted)
    }

    #[inline]
    pub(crate) fn home(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline]
    pub(crate) fn node(self) -> NodeSlot {
        (self.0 >> 16) as NodeSlot
    }

    #[inline]
    pub(crate) fn generation(self) -> u32 {
        (self.0 >> 34) as u32
    }
}

/// What the accepted sessions of one lane have in common, so that one comparison checks a send.
#[derive(Clone, Copy)]
pub(crate) struct Owner(Identity);

impl Owner {
    pub(crate) fn new(home: u8, node: NodeSlot) -> Self {
        Self(Identity::new(State::Accepted, home, node))
    }

    /// The identity that `address` has, if it names one of them and is of this family.
    #[inline(always)]
    pub(crate) fn expects(self, address: Address, is_v6: bool) -> Identity {
        self.0.of_session(address.generation(), is_v6)
    }
}

/// One session, in one cache line that steady traffic only reads.
#[derive(Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Entry {
    identity: AtomicU64,
    /// As in a [`Key`]. For IPv4 the other three words are a [`V4Template`].
    addresses: [AtomicU64; 4],
    ports: AtomicU32,
    /// For [`Routes::find`](crate::Routes::find).
    pub(crate) route_hint: AtomicU32,
    way: AtomicU64,
    opened: AtomicU64,
}

const _: () = assert!(size_of::<Entry>() == 64 && Address::GENERATIONS == 1 << 30);

impl Entry {
    #[inline]
    pub(crate) fn identity(&self) -> Identity {
        Identity(self.identity.load(Ordering::Acquire))
    }

    /// Any thread but the home loop must [`confirm`](Self::confirm) what it read.
    #[inline(always)]
    pub(crate) fn key(&self, is_v6: bool) -> Key {
        let (load, ports) = (|word: &AtomicU64| word.load(Ordering::Relaxed), self.ports.load(Ordering::Relaxed));
        if is_v6 {
            Key::v6(self.addresses.each_ref().map(load), ports)
        } else {
            Key::v4(load(&self.addresses[0]), ports)
        }
    }

    /// The same for a reply.
    #[inline(always)]
    pub(crate) fn ends(&self, is_v6: bool) -> Ends {
        let load = |word: usize| self.addresses[word].load(Ordering::Relaxed);
        let addresses = match is_v6 {
            true => Addresses::V6(bytemuck::cast([load(0), load(1), load(2), load(3)])),
            false => Addresses::V4(bytemuck::cast([load(1), load(2), load(3)])),
        };
        Ends { addresses, ports: self.ports.load(Ordering::Relaxed) }
    }

    pub(crate) fn has_key(&self, key: &Key) -> bool {
        self.identity().is_v6() == key.is_v6() && self.has_ends_of(key)
    }

    /// Whether the addresses and ports are those of a key of the same family.
    #[inline(always)]
    pub(crate) fn has_ends_of(&self, key: &Key) -> bool {
        let agrees = |word: usize| self.addresses[word].load(Ordering::Relaxed) == key.addresses[word];
        self.ports.load(Ordering::Relaxed) == key.ports && agrees(0) && (!key.is_v6() || (1..4).all(agrees))
    }

    #[inline]
    pub(crate) fn way(&self) -> Way {
        Way(self.way.load(Ordering::Relaxed))
    }

    /// Remembers who sent the last Ethernet frame. A datagram from the companion socket says nothing of that, so it
    /// changes nothing.
    #[inline]
    pub(crate) fn learn_way(&self, way: Way) {
        if self.way() != way && way.is_ethernet() {
            self.way.store(way.0, Ordering::Relaxed);
        }
    }

    pub(crate) fn opened(&self) -> Nanos {
        self.opened.load(Ordering::Relaxed)
    }

    /// Whether everything read since `seen` was loaded belongs to that session, and not to the entry's next one.
    /// The fence pairs with the one in [`Sessions::open`], as in a seqlock.
    #[inline]
    pub(crate) fn confirm(&self, seen: Identity) -> bool {
        fence(Ordering::Acquire);
        Identity(self.identity.load(Ordering::Relaxed)) == seen
    }
}

/// A pending session's traffic. The home loop writes `received`, and its TX worker `sent`.
#[derive(Zeroable)]
struct Handshake {
    received: AtomicU64,
    sent: AtomicU64,
}

/// The entries, in a form that a loop can keep in registers.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    entries: &'a [Entry],
    /// With index and generation zero.
    first_address: Address,
}

impl<'a> Table<'a> {
    #[inline(always)]
    pub(crate) fn entry(self, index: u32) -> Option<&'a Entry> {
        self.entries.get(index as usize)
    }

    /// The entry at an address's index, provided that the address is a session's on this host.
    #[inline(always)]
    pub(crate) fn entry_of(self, address: Address) -> Option<&'a Entry> {
        self.entries.get(usize::try_from(address.index_beside(self.first_address)).ok()?)
    }

    /// Starts fetching that entry. Any address will do.
    #[inline(always)]
    pub(crate) fn prefetch_of(self, address: Address) {
        let [first, this] = [self.first_address, address].map(|address| address.index_beside(Address::from_bits(0)));
        prefetch(self.entries.as_ptr().wrapping_sub(first as usize).wrapping_add(this as usize));
    }

    /// Starts fetching an entry. Any index will do.
    #[inline(always)]
    pub(crate) fn prefetch(self, index: u32) {
        prefetch(self.entries.as_ptr().wrapping_add(index as usize));
    }

    #[inline(always)]
    pub(crate) fn address(self, index: u32, identity: Identity) -> Address {
        self.first_address.with(index, identity.generation())
    }
}

pub(crate) struct Sessions {
    first_address: Address,
    max_sessions: u32,
    max_pending: u32,
    entries: Pages<Entry>,
    handshakes: Box<[Handshake]>,
    /// Indices that have been used before, oldest first.
    free: Ring,
    loads: Box<[AtomicU32]>,
    counts: CachePadded<Counts>,
}

#[derive(Default)]
struct Counts {
    /// The first index that has never been used.
    unused: AtomicU32,
    /// Indices that are not free, which includes closed sessions whose node has yet to hear of it.
    taken: AtomicU32,
    pending: AtomicU32,
    accepted: AtomicU32,
}

/// One loop's ends of the ring of free indices.
pub(crate) struct FreeIndices {
    oldest: Consumer,
    newest: Producer,
}

/// What a new session is made of.
pub(crate) struct Opening {
    pub(crate) key: Key,
    pub(crate) way: Way,
    pub(crate) node: NodeSlot,
    pub(crate) home: u8,
    pub(crate) now: Nanos,
}

impl Sessions {
    pub(crate) fn new(layout: &Layout, policy: &Policy) -> Result<Self, shm_ring::Error> {
        let indices = layout.session_indices();
        Ok(Self {
            first_address: Address::session(policy.host, 0, 0),
            max_sessions: layout.max_sessions,
            max_pending: policy.max_pending,
            entries: Pages::zeroed(indices as usize),
            handshakes: bytemuck::zeroed_slice_box(indices as usize),
            free: private_ring(indices)?,
            loads: bytemuck::zeroed_slice_box(layout.max_nodes.into()),
            counts: CachePadded::default(),
        })
    }

    pub(crate) fn free_indices(&self) -> Result<FreeIndices, shm_ring::Error> {
        Ok(FreeIndices { oldest: self.free.consumer()?, newest: self.free.producer()? })
    }

    #[inline]
    pub(crate) fn entry(&self, index: u32) -> Option<&Entry> {
        self.entries.get(index as usize)
    }

    #[inline]
    pub(crate) fn table(&self) -> Table<'_> {
        Table { entries: &self.entries, first_address: self.first_address }
    }

    #[inline]
    pub(crate) fn address(&self, index: u32, identity: Identity) -> Address {
        self.table().address(index, identity)
    }

    pub(crate) fn counts(&self) -> SessionCounts {
        let Counts { accepted, pending, .. } = &*self.counts;
        SessionCounts { accepted: accepted.load(Ordering::Relaxed), pending: pending.load(Ordering::Relaxed) }
    }

    pub(crate) fn load_of(&self, node: NodeSlot) -> u32 {
        self.loads[usize::from(node)].load(Ordering::Relaxed)
    }

    /// Whether [`open`](Self::open) would refuse for lack of pending budget. It lets a flood be refused cheaply.
    pub(crate) fn pending_is_full(&self) -> bool {
        self.counts.pending.load(Ordering::Relaxed) >= self.max_pending
    }

    /// Opens a pending session, and returns its index and identity.
    pub(crate) fn open(&self, free: &mut FreeIndices, new: Opening) -> Result<(u32, Identity), DropReason> {
        increment_below(&self.counts.pending, self.max_pending).ok_or(DropReason::PendingFull)?;
        let Some(index) = self.take_index(free) else {
            self.counts.pending.fetch_sub(1, Ordering::Relaxed);
            return Err(DropReason::SessionsFull);
        };
        self.loads[usize::from(new.node)].fetch_add(1, Ordering::Relaxed);

        let (entry, handshake) = (&self.entries[index as usize], &self.handshakes[index as usize]);
        let generation = (entry.identity().generation() + 1) % Address::GENERATIONS;
        // A reader that sees any of the stores below also sees that the entry's last session closed.
        fence(Ordering::Release);
        let mut words = new.key.addresses;
        if !new.key.is_v6() {
            [words[1], words[2], words[3]] = bytemuck::cast(V4Template::of(&new.key));
        }
        for (word, value) in entry.addresses.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
        entry.ports.store(new.key.ports, Ordering::Relaxed);
        entry.way.store(new.way.0, Ordering::Relaxed);
        entry.opened.store(new.now, Ordering::Relaxed);
        handshake.received.store(0, Ordering::Relaxed);
        handshake.sent.store(0, Ordering::Relaxed);
        let identity = Identity::new(State::Pending, new.home, new.node).of_session(generation, new.key.is_v6());
        entry.identity.store(identity.0, Ordering::Release);
        Ok((index, identity))
    }

    fn take_index(&self, free: &mut FreeIndices) -> Option<u32> {
        let taken = increment_below(&self.counts.taken, self.max_sessions)? + 1;
        // A fresh index is used only while too few are resting. So the indices, and the memory that the router and its
        // nodes touch, follow the most sessions that there have been at once and not all that there have been.
        let index =
            increment_below(&self.counts.unused, taken + RESTING_INDICES).or_else(|| free.oldest.pop().ok().flatten());
        if index.is_none() {
            self.counts.taken.fetch_sub(1, Ordering::Relaxed);
        }
        index
    }

    /// Puts a closed session's index at the back of the queue.
    pub(crate) fn free(&self, free: &mut FreeIndices, index: u32) {
        // The ring has room for every index, so a refusal means only that other loops got there first.
        while free.newest.push_batch_quietly(&[index]) == Ok(0) {}
        self.counts.taken.fetch_sub(1, Ordering::Relaxed);
    }

    /// Moves an open session from the state in `seen` to another. False if it has changed since.
    pub(crate) fn advance(&self, entry: &Entry, seen: Identity, to: State) -> bool {
        let before = match seen.state() {
            State::Pending => &self.counts.pending,
            State::Accepted => &self.counts.accepted,
            State::Closed | State::Lapsed => return false,
        };
        // Counted first, so that a close that follows at once never takes the count below zero.
        if to == State::Accepted {
            self.counts.accepted.fetch_add(1, Ordering::Relaxed);
        }
        let won = entry.identity.compare_exchange(seen.0, seen.with_state(to).0, Ordering::AcqRel, Ordering::Relaxed);
        match (won, to) {
            (Ok(_), State::Closed | State::Lapsed) => {
                _ = self.loads[usize::from(seen.node())].fetch_sub(1, Ordering::Relaxed)
            }
            (Err(_), State::Accepted) => _ = self.counts.accepted.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
        if won.is_ok() {
            before.fetch_sub(1, Ordering::Relaxed);
        }
        won.is_ok()
    }

    /// Credits a pending session with a datagram that it sent.
    pub(crate) fn credit(&self, index: u32, len: u16) {
        let received = &self.handshakes[index as usize].received;
        received.store(Tally(received.load(Ordering::Relaxed)).plus(len).0, Ordering::Relaxed);
    }

    /// Charges a pending session for a reply, if its allowance covers it.
    pub(crate) fn charge(&self, index: u32, len: u16) -> bool {
        let Handshake { received, sent } = &self.handshakes[index as usize];
        let after = Tally(sent.load(Ordering::Relaxed)).spend(len, Tally(received.load(Ordering::Relaxed)));
        after.inspect(|after| sent.store(after.0, Ordering::Relaxed)).is_some()
    }
}

/// Adds one unless the count has reached `limit`, and returns what it was.
fn increment_below(count: &AtomicU32, limit: u32) -> Option<u32> {
    count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |now| (now < limit).then(|| now + 1)).ok()
}
