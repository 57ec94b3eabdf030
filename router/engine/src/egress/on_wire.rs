//! The packets that AF_XDP has, in the order in which it was given them.
//!
//! A packet costs only its offset here. Whose it is, is kept for each batch.

use std::collections::VecDeque;
use std::ops::Range;

use net64_abi::packet::Span;

use crate::NodeSlot;

/// The most packets that AF_XDP may have from one TX worker.
const CAPACITY: usize = 4096;

/// More than can be in use, so that the place of the next position is always free.
const PLACES: usize = 2 * CAPACITY;

/// In place of an offset, for a packet that was completed ahead of an earlier one, and for the next position. No frame
/// starts there.
const DONE: u32 = u32::MAX;

/// Packets are counted from zero, and a packet's count is its *position*.
pub(super) struct OnWire {
    /// By position, modulo the length.
    offsets: [u32; PLACES],
    /// Every earlier position is completed.
    oldest: u64,
    next: u64,
    batches: VecDeque<Batch>,
}

struct Batch {
    node: NodeSlot,
    positions: Range<u64>,
    /// The number of the first outbox entry that was taken for it.
    first_entry: u64,
}

impl OnWire {
    pub(super) fn new() -> Self {
        Self { offsets: [DONE; PLACES], oldest: 0, next: 0, batches: VecDeque::with_capacity(CAPACITY) }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        (CAPACITY - (self.next - self.oldest) as usize).min(if self.batches.len() < CAPACITY { CAPACITY } else { 0 })
    }

    /// Whether any packet before this position is still there.
    pub(super) fn still_has_any_before(&self, position: u64) -> bool {
        (self.oldest..position).any(|position| self.offsets[position as usize % PLACES] != DONE)
    }

    /// The same as of the last [`settle`](Self::settle), or later.
    #[inline]
    pub(super) fn has_any_before(&self, position: u64) -> bool {
        self.oldest < position
    }

    /// Adds a node's frames, for which there must be room, and returns the position after them.
    #[inline]
    pub(super) fn add(&mut self, node: NodeSlot, first_entry: u64, frames: &[Span]) -> u64 {
        let (wrapped, ahead) = self.offsets.split_at_mut(self.next as usize % PLACES);
        let (first, second) = frames.split_at(frames.len().min(ahead.len()));
        for (places, frames) in [(ahead, first), (wrapped, second)] {
            places.iter_mut().zip(frames).for_each(|(place, frame)| *place = frame.offset);
        }
        let positions = self.next..self.next + frames.len() as u64;
        self.next = positions.end;
        *self.at(self.next) = DONE;
        self.batches.push_back(Batch { node, positions, first_entry });
        self.next
    }

    #[inline]
    pub(super) fn complete(&mut self, offset: u32) {
        if *self.at(self.oldest) == offset {
            self.oldest += 1;
        } else {
            self.complete_out_of_turn(offset);
        }
    }

    /// In copy mode a dropped packet can overtake one that the device is still reading.
    #[cold]
    fn complete_out_of_turn(&mut self, offset: u32) {
        if let Some(position) = (self.oldest..self.next).find(|&position| *self.at(position) == offset) {
            *self.at(position) = DONE;
        }
        self.pass_done();
    }

    #[inline]
    fn pass_done(&mut self) {
        while self.oldest < self.next && *self.at(self.oldest) == DONE {
            self.oldest += 1;
        }
    }

    /// Returns how many were not completed until now.
    pub(super) fn complete_all(&mut self) -> usize {
        let positions = std::mem::replace(&mut self.oldest, self.next)..self.next;
        positions.filter(|&position| *self.at(position) != DONE).count()
    }

    /// Forgets the batches that are completed. For each, and for the one in progress, `advance` gets its node and a
    /// number that no outbox entry of that node's remaining packets is below.
    #[inline]
    pub(super) fn settle(&mut self, mut advance: impl FnMut(NodeSlot, u64)) {
        self.pass_done();
        while let Some(Batch { node, positions, first_entry }) = self.batches.front() {
            advance(*node, first_entry + self.oldest.min(positions.end) - positions.start);
            if self.oldest < positions.end {
                break;
            }
            self.batches.pop_front();
        }
    }

    #[inline]
    fn at(&mut self, position: u64) -> &mut u32 {
        &mut self.offsets[position as usize % PLACES]
    }
}
