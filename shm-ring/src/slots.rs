//! The slots of a ring, and the rules that producers and consumers keep.
//!
//! Values occupy 64-bit *positions*, counted from zero. Position `p` lives in slot `p % capacity`, during *lap*
//! `p / capacity`. A slot is one word: a 32-bit *turn*, which is the lap of its last value plus one, and the value.
//! So zeroed memory is an empty ring.
//!
//! - A push is one write to one slot. It fills the first unfilled position, provided that this is below
//!   `head + capacity`. Only producers write slots. One write may also make two pushes, to adjacent slots.
//! - A pop reads filled positions from the head onwards, and then takes them all with one write to the head. Only
//!   consumers write the head.
//!
//! Neither has a step at which something is claimed but unfinished, so a participant can stop for good anywhere.
//!
//! # Orderings
//!
//! Writes to the slots, the head and the tail release, and the reads that a push or pop acts on acquire. That gives:
//!
//! 1. Whoever sees a position filled also sees what its producer saw: the payload, every earlier position filled, and
//!    a head that left room for it.
//! 2. Whoever sees the head beyond a position also sees what its consumer saw: that position filled, and the
//!    consumer's earlier work done.
//!
//! Hence the slot of a position below `head + capacity` is never more than a lap old, and if it is from a later lap, a
//! fresh look at the head finds that beyond the position. Anything else is corruption.

use crate::os::{AtomicU64, View};

/// The slots, of which there are a power of two. That number is private, so no peer can steer an access out of bounds.
#[derive(Clone)]
pub(crate) struct Slots {
    words: View<[AtomicU64]>,
    lap_shift: u32,
}

impl Slots {
    pub(crate) fn new(words: View<[AtomicU64]>) -> Self {
        Self { lap_shift: words.len().trailing_zeros(), words }
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.words.len()
    }

    /// The slot of `position`, and the turn that it has once that position is filled.
    #[inline]
    pub(crate) fn at(&self, position: u64) -> (&AtomicU64, Turn) {
        (&self.words[self.index(position)], self.turn(position))
    }

    /// The slots from `position` to the end of its lap, which are adjacent and share a turn.
    #[inline]
    pub(crate) fn rest_of_lap(&self, position: u64) -> (&[AtomicU64], Turn) {
        (&self.words[self.index(position)..], self.turn(position))
    }

    #[inline]
    fn index(&self, position: u64) -> usize {
        position as usize & (self.words.len() - 1)
    }

    #[inline]
    fn turn(&self, position: u64) -> Turn {
        Turn(((position >> self.lap_shift) as u32).wrapping_add(1))
    }
}

/// What marks a slot as filled in one lap.
#[derive(Clone, Copy)]
pub(crate) struct Turn(u32);

/// What a slot says of one position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// The slot is as the previous lap left it.
    Unfilled,
    Filled,
    /// The reader has been overtaken, or the ring is corrupt. The head tells which.
    OtherLap,
}

impl Turn {
    /// The word of a slot that holds `value` in this turn.
    #[inline]
    pub(crate) fn with(self, value: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(value)
    }

    /// An unfilled slot with the same old value as `word`. An exchange that expects this needs no other check.
    #[inline]
    pub(crate) fn unfilled_like(self, word: u64) -> u64 {
        Self(self.0.wrapping_sub(1)).with(word as u32)
    }

    /// The value in `word`, if it is of this turn.
    #[inline]
    pub(crate) fn value(self, word: u64) -> Option<u32> {
        ((word >> 32) as u32 == self.0).then_some(word as u32)
    }

    #[inline]
    pub(crate) fn state(self, word: u64) -> State {
        match self.0.wrapping_sub((word >> 32) as u32) {
            0 => State::Filled,
            1 => State::Unfilled,
            _ => State::OtherLap,
        }
    }
}
