//! Frames for the payloads that a node has written once for several sessions.
//!
//! AF_XDP sends a packet from one run of bytes, so each destination needs a copy of the payload behind its own headers.

use std::collections::VecDeque;

use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Span};

use super::in_flight::InFlight;
use crate::layout::COPY_FRAMES;
use crate::wire::SEND_HEADROOM;

/// The frames are used in turn, and their uses are counted from zero. Always `freed <= submitted <= used`.
pub(super) struct Copies {
    first_frame: u32,
    freed: u64,
    submitted: u64,
    used: u64,
    /// The batches in flight that used any of these frames, oldest first. It never grows.
    batches: VecDeque<Batch>,
}

struct Batch {
    /// The [position](InFlight) after the batch's last packet.
    end_position: u64,
    /// How many frames had been used by the end of the batch.
    used: u64,
}

impl Copies {
    pub(super) fn new(first_frame: u32) -> Self {
        Self { first_frame, freed: 0, submitted: 0, used: 0, batches: VecDeque::with_capacity(COPY_FRAMES as usize) }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        COPY_FRAMES as usize - (self.used - self.freed) as usize
    }

    /// Copies a payload to the next frame, for which there must be room. Returns `None` if it does not fit a frame.
    ///
    /// The next copy goes to the same frame unless this one is [kept](Self::keep).
    pub(super) fn copy(&self, memory: Memory<'_>, payload: Span) -> Option<Span> {
        if SEND_HEADROOM + payload.len > FRAME_BYTES {
            return None;
        }
        let offset = self.first_frame + (self.used % u64::from(COPY_FRAMES)) as u32 * FRAME_BYTES + SEND_HEADROOM;
        memory.copy(payload.offset, offset, payload.len)?;
        Some(Span { offset, ..payload })
    }

    /// Keeps the last copy until its packet has been sent.
    pub(super) fn keep(&mut self) {
        self.used += 1;
    }

    /// Notes that all copies so far are among the packets before this position.
    #[inline]
    pub(super) fn submit(&mut self, end_position: u64) {
        if self.submitted != self.used {
            self.submitted = self.used;
            self.batches.push_back(Batch { end_position, used: self.used });
        }
    }

    /// Frees the frames of the batches that are no longer in flight.
    #[inline]
    pub(super) fn reclaim(&mut self, in_flight: &InFlight) {
        while let Some(batch) = self.batches.pop_front_if(|batch| !in_flight.may_have_any_before(batch.end_position)) {
            self.freed = batch.used;
        }
    }
}
