//! Frames for the payloads that cannot be sent from where a node wrote them.
//!
//! AF_XDP sends a packet from one run of bytes, so a payload for several sessions needs a copy behind each one's headers.
//! An isolated node's payloads are all copied, because it could rewrite any headers that lay in its own send area.

use std::collections::VecDeque;

use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Span};

use super::in_flight::InFlight;
use crate::layout::COPY_FRAMES;
use crate::wire::SEND_HEADROOM;

/// Each copy's headroom starts a cache line.
const COPY_ALIGN: u32 = 64;

/// The frames are used in turn, and their uses are counted from zero. Always `freed <= submitted <= used`.
///
/// Small copies of one batch share a frame, so that they take up little of the cache.
pub(super) struct Copies {
    first_frame: u32,
    freed: u64,
    submitted: u64,
    used: u64,
    /// How many bytes of the frame that was used last can still take copies.
    spare_bytes: u32,
    /// What `used` and `spare_bytes` become if the last copy is kept.
    if_kept: (u64, u32),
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
        let batches = VecDeque::with_capacity(COPY_FRAMES as usize);
        Self { first_frame, freed: 0, submitted: 0, used: 0, spare_bytes: 0, if_kept: (0, 0), batches }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        COPY_FRAMES as usize - (self.used - self.freed) as usize
    }

    /// Copies a payload into `memory`, for which there must be room. Returns `None` if it does not fit a frame.
    ///
    /// The next copy goes to the same place unless this one is [kept](Self::keep).
    #[inline]
    pub(super) fn copy(&mut self, memory: Memory<'_>, payload: Memory<'_>) -> Option<Span> {
        let bytes = (SEND_HEADROOM + payload.len()).next_multiple_of(COPY_ALIGN);
        let (used, spare_bytes) =
            if bytes <= self.spare_bytes { (self.used, self.spare_bytes) } else { (self.used + 1, FRAME_BYTES) };
        self.if_kept = (used, spare_bytes.checked_sub(bytes)?);

        let frame = self.first_frame + ((used - 1) % u64::from(COPY_FRAMES)) as u32 * FRAME_BYTES;
        let offset = frame + (FRAME_BYTES - spare_bytes) + SEND_HEADROOM;
        memory.write_memory(offset, payload)?;
        Some(Span { offset, len: payload.len() })
    }

    /// Keeps the last copy until its packet has been sent.
    #[inline]
    pub(super) fn keep(&mut self) {
        (self.used, self.spare_bytes) = self.if_kept;
    }

    /// Notes that all copies so far are among the packets before this position.
    #[inline]
    pub(super) fn submit(&mut self, end_position: u64) {
        if self.submitted != self.used {
            self.submitted = self.used;
            self.spare_bytes = 0;
            self.batches.push_back(Batch { end_position, used: self.used });
        }
    }

    /// Frees the frames of the batches that are no longer in flight.
    #[inline]
    pub(super) fn reclaim(&mut self, in_flight: &InFlight) {
        while let Some(batch) = self.batches.pop_front_if(|batch| !in_flight.may_have_any_before(batch.end_position)) {
            self.freed = batch.used;
            // With nothing in flight, the next batch starts again at the first frame, which is still in cache.
            if self.freed == self.used {
                self.freed = 0;
                self.submitted = 0;
                self.used = 0;
            }
        }
    }
}
