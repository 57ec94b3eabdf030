//! The packets that AF_XDP has been given and has not yet finished with, in order.
//!
//! A packet costs only its span here. Which node it came from is kept once for each batch.

use std::collections::VecDeque;
use std::ops::Range;

use net64_abi::packet::Span;

use super::wires::wire_of;
use crate::layout::NodeSlot;

/// The most packets that AF_XDP may have from one TX worker.
const CAPACITY: usize = 4096;

/// More slots than can be in use, so that the slot of the next position is always free.
const SLOTS: usize = 2 * CAPACITY;

/// Stands in the slot of a packet that was completed ahead of an earlier one, and in that of the next position. No frame
/// starts at this offset.
const DONE: u32 = u32::MAX;

/// Sessions share this many places in [`InFlight::last_batches`], by their index. Sharing only makes a datagram wait longer.
const SESSION_PLACES: usize = 4096;

/// Packets are counted from zero, and a packet's count is its *position*.
pub(super) struct InFlight {
    /// By position, modulo the length.
    frames: Box<[Span; SLOTS]>,
    /// Every position before this one is completed.
    oldest: u64,
    next: u64,
    /// The position of the last packet that was completed ahead of an earlier one.
    overtaker: u64,
    batches: VecDeque<Batch>,
    /// For each session, the low half of the first position of the last batch that had a packet for it.
    last_batches: Box<[u32; SESSION_PLACES]>,
}

struct Batch {
    node: NodeSlot,
    positions: Range<u64>,
    /// The number of the first outbox entry that was taken for this batch.
    first_entry: u64,
}

impl InFlight {
    pub(super) fn new() -> Self {
        let frames = Box::new([Span { offset: DONE, len: 0 }; SLOTS]);
        let batches = VecDeque::with_capacity(CAPACITY);
        Self { frames, oldest: 0, next: 0, overtaker: 0, batches, last_batches: bytemuck::zeroed_box() }
    }

    /// How many more packets one batch can add.
    #[inline]
    pub(super) fn room(&self) -> usize {
        if self.batches.len() < CAPACITY { CAPACITY - (self.next - self.oldest) as usize } else { 0 }
    }

    /// The position of the next packet.
    pub(super) fn next_position(&self) -> u64 {
        self.next
    }

    /// Whether any packet before this position is still in flight. It looks at each of them.
    pub(super) fn has_any_before(&self, position: u64) -> bool {
        (self.oldest..position).any(|position| self.frames[position as usize % SLOTS].offset != DONE)
    }

    /// Whether a packet before this position may still be in flight. It is exact just after [`settle`](Self::settle).
    #[inline]
    pub(super) fn may_have_any_before(&self, position: u64) -> bool {
        self.oldest < position
    }

    /// Notes that the next batch to be [added](Self::add) has a packet for this session.
    #[inline(always)]
    pub(super) fn note_session(&mut self, session_index: u32) {
        self.last_batches[session_index as usize % SESSION_PLACES] = self.next as u32;
    }

    /// A position from which on no packet in flight is this session's.
    pub(super) fn end_of_session(&self, session_index: u32) -> u64 {
        let age = (self.next as u32).wrapping_sub(self.last_batches[session_index as usize % SESSION_PLACES]);
        let start = self.next.saturating_sub(age.into());
        let begun = self.batches.partition_point(|batch| batch.positions.start <= start);
        begun.checked_sub(1).map_or(0, |last| self.batches[last].positions.end)
    }

    /// Adds a node's frames, for which there must be room, and returns the position after them.
    #[inline]
    pub(super) fn add(&mut self, node: NodeSlot, first_entry: u64, frames: &[Span]) -> u64 {
        let (wrapped, ahead) = self.frames.split_at_mut(self.next as usize % SLOTS);
        let (before_wrap, after_wrap) = frames.split_at(frames.len().min(ahead.len()));
        ahead[..before_wrap.len()].copy_from_slice(before_wrap);
        wrapped[..after_wrap.len()].copy_from_slice(after_wrap);
        let positions = self.next..self.next + frames.len() as u64;
        self.next = positions.end;
        *self.slot(self.next) = DONE;
        self.batches.push_back(Batch { node, positions, first_entry });
        self.next
    }

    #[inline]
    pub(super) fn complete(&mut self, offset: u32) {
        if *self.slot(self.oldest) == offset {
            self.oldest += 1;
        } else {
            self.complete_out_of_order(offset);
        }
    }

    /// Completes every packet of one wire, and returns how many were still in flight.
    pub(super) fn complete_all_on(&mut self, wire: u8) -> usize {
        let mut count = 0;
        for position in self.oldest..self.next {
            let frame = &mut self.frames[position as usize % SLOTS];
            if wire_of(frame) == wire && frame.offset != DONE {
                frame.offset = DONE;
                count += 1;
            }
        }
        self.skip_done();
        count
    }

    /// Forgets the batches that are completed.
    ///
    /// For each of those, and for the batch in progress, `advance` gets its node and an entry number. None of that node's
    /// packets that are still in flight came from an earlier outbox entry.
    #[inline]
    pub(super) fn settle(&mut self, mut advance: impl FnMut(NodeSlot, u64)) {
        self.skip_done();
        while let Some(Batch { node, positions, first_entry }) = self.batches.front() {
            advance(*node, first_entry + self.oldest.min(positions.end) - positions.start);
            if self.oldest < positions.end {
                break;
            }
            self.batches.pop_front();
        }
    }

    /// One wire's packets overtake another's, and in copy mode a dropped packet can overtake one that the device is still
    /// reading. Each wire's come in order, so the search starts where the last ended.
    #[inline(never)]
    fn complete_out_of_order(&mut self, offset: u32) {
        let start = self.overtaker.max(self.oldest);
        let mut positions = (start..self.next).chain(self.oldest..start);
        if let Some(position) = positions.find(|&position| *self.slot(position) == offset) {
            *self.slot(position) = DONE;
            self.overtaker = position;
        }
        self.skip_done();
    }

    #[inline]
    fn skip_done(&mut self) {
        while self.oldest < self.next && *self.slot(self.oldest) == DONE {
            self.oldest += 1;
        }
    }

    #[inline]
    fn slot(&mut self, position: u64) -> &mut u32 {
        &mut self.frames[position as usize % SLOTS].offset
    }
}
