//! One session's entry in the table, and the handle by which the engine reads it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::memory::prefetch;

use super::lease::Lease;
use super::state::{State, StateWord};
use crate::flow_key::FlowKey;
use crate::layout::NodeSlot;
use crate::time::Nanos;
use crate::wire::{Addresses, Endpoints, V4Template};

/// What a session is opened with.
pub(crate) struct NewSession {
    pub(crate) key: FlowKey,
    /// The interface of a link-local IPv6 client, or zero.
    pub(crate) scope: u32,
    pub(crate) node: NodeSlot,
    pub(crate) home: u8,
    /// Whether the flow [has a session already](crate::outbound).
    pub(crate) is_guest: bool,
    pub(crate) now: Nanos,
}

/// One session, in one cache line that steady traffic only reads.
#[derive(Zeroable)]
#[repr(C, align(64))]
pub(super) struct Entry {
    word: AtomicU64,
    /// The addresses, as in a [`FlowKey`]. For IPv4 the second and the third word are a [`V4Template`].
    addresses: [AtomicU64; 4],
    ports: AtomicU32,
    scope: AtomicU32,
    lease: Lease,
}

const _: () = assert!(size_of::<Entry>() == 64);

/// A session's entry, with the state word that the entry had when it was looked up.
///
/// Another thread may change that word at any time. So a change succeeds only if the word is still the same, and any
/// thread but the home loop must [`confirm`](Self::confirm) what it has read.
#[derive(Clone, Copy)]
pub(crate) struct Session<'a> {
    index: u32,
    entry: &'a Entry,
    word: StateWord,
}

impl<'a> Session<'a> {
    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        self.index
    }

    #[inline(always)]
    pub(crate) fn word(self) -> StateWord {
        self.word
    }

    #[inline(always)]
    pub(crate) fn state(self) -> State {
        self.word.state()
    }

    #[inline(always)]
    pub(crate) fn node(self) -> NodeSlot {
        self.word.node()
    }

    #[inline(always)]
    pub(crate) fn home(self) -> u8 {
        self.word.home()
    }

    /// This session, provided that it has exactly this state word.
    #[inline(always)]
    pub(crate) fn if_word_is(self, word: StateWord) -> Option<Self> {
        (self.word == word).then_some(Self { word, ..self })
    }

    /// This session with the state word that it has now.
    #[inline(always)]
    pub(crate) fn reloaded(self) -> Self {
        Self { word: StateWord(self.entry.word.load(Ordering::Acquire)), ..self }
    }

    /// Waits for the few stores of a change of address to end, if one is under way.
    #[inline]
    pub(super) fn settled(mut self) -> Self {
        while self.state() == State::Moving {
            std::hint::spin_loop();
            self = self.reloaded();
        }
        self
    }

    /// Whether all that was read since the look-up belongs to this session, and not to the entry's next one.
    ///
    /// The fence pairs with the one in [`fill`](Self::fill), as in a seqlock.
    #[inline(always)]
    pub(crate) fn confirm(self) -> bool {
        fence(Ordering::Acquire);
        StateWord(self.entry.word.load(Ordering::Relaxed)) == self.word
    }

    #[inline(always)]
    pub(crate) fn key(self) -> FlowKey {
        let ports = self.entry.ports.load(Ordering::Relaxed);
        if self.word.is_v6() {
            FlowKey::v6([0, 1, 2, 3].map(|number| self.address_word(number)), ports)
        } else {
            FlowKey::v4(self.address_word(0), ports)
        }
    }

    /// The session's addresses and ports, in the form that a reply's headers need.
    #[inline(always)]
    pub(crate) fn endpoints(self) -> Endpoints {
        let word = |number| self.address_word(number);
        let addresses = if self.word.is_v6() {
            Addresses::V6([word(0), word(1), word(2), word(3)])
        } else {
            Addresses::V4(bytemuck::cast([word(1), word(2)]))
        };
        Endpoints { addresses, ports: self.entry.ports.load(Ordering::Relaxed) }
    }

    #[inline(always)]
    pub(crate) fn has_key(self, key: &FlowKey) -> bool {
        let agrees = |number: usize| self.address_word(number) == key.addresses[number];
        self.word.is_v6() == key.is_v6()
            && self.entry.ports.load(Ordering::Relaxed) == key.ports
            && agrees(0)
            && (!key.is_v6() || (1..4).all(agrees))
    }

    /// The interface of a link-local IPv6 client, or zero.
    #[inline(always)]
    pub(crate) fn scope(self) -> u32 {
        if self.word.is_v6() { self.entry.scope.load(Ordering::Relaxed) } else { 0 }
    }

    #[inline(always)]
    pub(crate) fn lease(self) -> &'a Lease {
        &self.entry.lease
    }

    /// Changes the state word. Returns false if another thread has changed it since the look-up.
    pub(super) fn change(self, to: StateWord) -> bool {
        self.entry.word.compare_exchange(self.word.0, to.0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Writes the whole entry. Only the home loop may, and only while the entry is closed or [`State::Moving`].
    pub(super) fn fill(self, word: StateWord, new: &NewSession) -> Self {
        // A reader that sees any of the stores below also sees that the entry's last session closed.
        fence(Ordering::Release);
        let mut addresses = new.key.addresses;
        if !new.key.is_v6() {
            let template: [u64; 2] = bytemuck::cast(V4Template::of(&new.key));
            addresses[1..3].copy_from_slice(&template);
        }
        for (stored, value) in self.entry.addresses.iter().zip(addresses) {
            stored.store(value, Ordering::Relaxed);
        }
        self.entry.ports.store(new.key.ports, Ordering::Relaxed);
        self.entry.scope.store(new.scope, Ordering::Relaxed);
        self.entry.lease.clear();
        self.entry.word.store(word.0, Ordering::Release);
        Self { word, ..self }
    }

    #[inline(always)]
    fn address_word(self, number: usize) -> u64 {
        self.entry.addresses[number].load(Ordering::Relaxed)
    }
}

/// All entries of the table, in a form that is small enough for a loop to keep in registers.
#[derive(Clone, Copy)]
pub(crate) struct Entries<'a> {
    entries: &'a [Entry],
    /// The address of this host's session with index and generation zero.
    first_address: Address,
}

impl<'a> Entries<'a> {
    #[inline(always)]
    pub(super) fn new(entries: &'a [Entry], first_address: Address) -> Self {
        Self { entries, first_address }
    }

    /// Whatever is at an index, which may be a closed session.
    #[inline(always)]
    pub(crate) fn at_index(self, index: u32) -> Option<Session<'a>> {
        let entry = self.entries.get(index as usize)?;
        Some(Session { index, entry, word: StateWord(entry.word.load(Ordering::Acquire)) })
    }

    /// Whatever is at an address's index, whichever its generation. The address must be a session's on this host.
    #[inline(always)]
    pub(crate) fn at_address(self, address: Address) -> Option<Session<'a>> {
        let index = usize::try_from(address.index_beside(self.first_address)).ok()?;
        let entry = self.entries.get(index)?;
        Some(Session { index: index as u32, entry, word: StateWord(entry.word.load(Ordering::Acquire)) })
    }

    #[inline(always)]
    pub(crate) fn address(self, session: Session<'_>) -> Address {
        self.first_address.with(session.index, session.word.generation())
    }

    /// Starts fetching the entry at an index, which need not be in range.
    #[inline(always)]
    pub(crate) fn prefetch_index(self, index: u32) {
        prefetch(self.entries.as_ptr().wrapping_add(index as usize));
    }

    /// Starts fetching the entry of an address, which need not be a session's.
    #[inline(always)]
    pub(crate) fn prefetch_address(self, address: Address) {
        let index_bits = |address: Address| address.index_beside(Address::from_bits(0)) as usize;
        prefetch(self.entries.as_ptr().wrapping_sub(index_bits(self.first_address)).wrapping_add(index_bits(address)));
    }
}
