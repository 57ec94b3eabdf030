//! A session's state, and the one word that holds it together with the session's node and loop.

use net64_abi::address::Address;

use crate::layout::NodeSlot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Closed,
    /// The session's node has not yet accepted it.
    Pending,
    Accepted,
    /// The session was not accepted in time, and its node has yet to be told. It no longer counts as pending.
    TimedOut,
    /// The session is accepted, and has passed to a node that has yet to be told.
    Inherited,
    /// The session is accepted, and its packets wait for the end of a hand-off.
    Held,
    /// The session is accepted, and its loop is writing its new address, which takes a few stores.
    Moving,
    /// An operator has closed the session, and its node has yet to be told.
    Kicked,
}

impl State {
    #[inline]
    pub(crate) fn is_open(self) -> bool {
        !matches!(self, Self::Closed | Self::TimedOut | Self::Kicked)
    }
}

/// All that can change about a session, in one word, so that one compare-and-swap changes it.
///
/// From the top it has 30 bits of generation, 2 that count changes of address, 16 of node, 8 of home loop, 2 for a
/// [shared flow](crate::outbound), 5 of [`State`], and 1 that is set for IPv6.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StateWord(pub(super) u64);

const IS_V6: u64 = 1;
const STATE_SHIFT: u32 = 1;
const STATE_MASK: u64 = 0x1f << STATE_SHIFT;
const IS_SHARED: u64 = 1 << 6;
const IS_GUEST: u64 = 1 << 7;
const HOME_SHIFT: u32 = 8;
const NODE_SHIFT: u32 = 16;
const NODE_MASK: u64 = 0xffff << NODE_SHIFT;
const MOVES_SHIFT: u32 = 32;
const MOVES_MASK: u64 = 0b11 << MOVES_SHIFT;
const GENERATION_SHIFT: u32 = 34;
const _: () = assert!(Address::GENERATIONS == 1 << (u64::BITS - GENERATION_SHIFT));

impl StateWord {
    /// The part of the word that the sessions of one lane have in common.
    #[inline(always)]
    pub(crate) fn new(state: State, home: u8, node: NodeSlot) -> Self {
        Self(u64::from(node) << NODE_SHIFT | u64::from(home) << HOME_SHIFT | (state as u64) << STATE_SHIFT)
    }

    /// Completes a [`new`](Self::new) word, for a session that has never changed its address.
    #[inline(always)]
    pub(crate) fn of_session(self, generation: u32, is_v6: bool) -> Self {
        Self(self.0 | u64::from(is_v6) | u64::from(generation) << GENERATION_SHIFT)
    }

    pub(super) fn with_state(self, state: State) -> Self {
        Self(self.0 & !STATE_MASK | (state as u64) << STATE_SHIFT)
    }

    pub(super) fn with_node(self, node: NodeSlot) -> Self {
        Self(self.0 & !NODE_MASK | u64::from(node) << NODE_SHIFT)
    }

    /// The word of a session that shares its flow with another. Neither shortcut takes such a session.
    pub(super) fn shared(self) -> Self {
        Self(self.0 | IS_SHARED)
    }

    /// The word of a session that opens, as a guest or not.
    pub(super) fn with_guest(self, is_guest: bool) -> Self {
        if is_guest { Self(self.0 | IS_SHARED | IS_GUEST) } else { self }
    }

    /// The word of a guest that has been given its flow's tag.
    pub(super) fn without_guest(self) -> Self {
        Self(self.0 & !IS_GUEST)
    }

    /// Whether the session's flow has ever had another session beside it.
    #[inline(always)]
    pub(crate) fn is_shared(self) -> bool {
        self.0 & IS_SHARED != 0
    }

    /// Whether the session joined a flow that already had one, and so has no tag in the guard.
    pub(crate) fn is_guest(self) -> bool {
        self.0 & IS_GUEST != 0
    }

    /// The word after a change of address. The count of changes goes 1, 2, 3, 1, so that a reader can tell that there
    /// was none while it read.
    pub(super) fn after_move(self, is_v6: bool) -> Self {
        let moves = ((self.0 & MOVES_MASK) >> MOVES_SHIFT) % 3 + 1;
        Self(self.0 & !(MOVES_MASK | IS_V6) | moves << MOVES_SHIFT | u64::from(is_v6))
    }

    /// Whether the session's address has ever changed.
    pub(crate) fn has_moved(self) -> bool {
        self.0 & MOVES_MASK != 0
    }

    #[inline(always)]
    pub(crate) fn is_v6(self) -> bool {
        self.0 & IS_V6 != 0
    }

    #[inline(always)]
    pub(crate) fn state(self) -> State {
        match (self.0 & STATE_MASK) >> STATE_SHIFT {
            7 => State::Kicked,
            6 => State::Moving,
            5 => State::Held,
            4 => State::Inherited,
            3 => State::TimedOut,
            2 => State::Accepted,
            1 => State::Pending,
            _ => State::Closed,
        }
    }

    /// Whether the session is in the state [`State::Accepted`], of this family and not shared, which takes one comparison.
    #[inline(always)]
    pub(crate) fn is_accepted_on(self, is_v6: bool) -> bool {
        self.0 as u8 == (State::Accepted as u8) << STATE_SHIFT | u8::from(is_v6)
    }

    /// The loop on which the session lives.
    #[inline(always)]
    pub(crate) fn home(self) -> u8 {
        (self.0 >> HOME_SHIFT) as u8
    }

    #[inline(always)]
    pub(crate) fn node(self) -> NodeSlot {
        (self.0 >> NODE_SHIFT) as NodeSlot
    }

    #[inline(always)]
    pub(crate) fn generation(self) -> u32 {
        (self.0 >> GENERATION_SHIFT) as u32
    }
}
