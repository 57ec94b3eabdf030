//! The producer's end of one outbox, or of one ring of commands.

use std::sync::atomic::Ordering;

use shm_ring::{Producer, Signal};

use super::frames::{RingFrames, SendFrames};
use crate::Error;
use crate::attachment::Attachment;

/// A ring is flushed when this many entries are staged, so that the router starts on a long run of sends before the run
/// ends.
pub(super) const AUTO_FLUSH_ENTRIES: usize = 256;

/// What an entry is for. Sends leave a part of each ring and of the frames unused, so that a flood of them does not
/// hold up a decision such as an accept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Send,
    Decision,
}

/// Where the parts of a ring are, within its lane.
#[derive(Clone, Copy)]
pub(super) struct RingOffsets {
    pub(super) ring: usize,
    pub(super) doorbell: usize,
    pub(super) completed: usize,
}

/// A ring, with the entries that wait to be pushed to it and the frames that its entries point at.
pub(super) struct SendRing {
    producer: Producer,
    capacity: u64,
    doorbell: Signal,
    /// The ring's number, which picks its doorbell.
    number: usize,
    /// The offset of the word in which the router counts the entries that it has finished with.
    completed_offset: usize,
    frames: RingFrames,
    /// The entries that have not been pushed yet.
    staged: Vec<u32>,
    /// How many entries there have been, the staged ones included.
    queued: u64,
    /// How many entries the router had finished with at the last flush.
    completed: u64,
    /// What `completed` was when a datagram last gave up waiting for this ring.
    stuck_at: Option<u64>,
}

impl SendRing {
    pub(super) fn open(
        attachment: &Attachment,
        number: usize,
        lane_start: usize,
        offsets: RingOffsets,
        frames: RingFrames,
    ) -> Result<Self, Error> {
        let ring = attachment.ring(lane_start + offsets.ring)?;
        Ok(Self {
            producer: ring.producer().map_err(Error::ring)?,
            capacity: ring.capacity() as u64,
            doorbell: attachment.signal(lane_start + offsets.doorbell)?,
            number,
            completed_offset: lane_start + offsets.completed,
            frames,
            staged: Vec::with_capacity(ring.capacity()),
            queued: 0,
            completed: 0,
            stuck_at: None,
        })
    }

    /// How many entries there have been.
    pub(super) fn queued(&self) -> u64 {
        self.queued
    }

    /// Whether the router had finished with every entry at the last flush, and there has been none since.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.completed == self.queued
    }

    /// Whether the router has finished with every entry by now.
    pub(super) fn is_finished(&self, attachment: &Attachment) -> bool {
        attachment.word(self.completed_offset).is_none_or(|completed| completed.load(Ordering::Acquire) >= self.queued)
    }

    /// Notes that a datagram has waited in vain. Unless the ring is idle, it is stuck until the router finishes an entry.
    pub(super) fn mark_stuck(&mut self) {
        self.stuck_at = (!self.is_idle()).then_some(self.completed);
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.stuck_at == Some(self.completed)
    }

    #[inline]
    pub(super) fn has_room(&self, purpose: Purpose) -> bool {
        let kept_for_decisions = if purpose == Purpose::Send { self.capacity / 4 } else { 0 };
        self.queued - self.completed + kept_for_decisions < self.capacity
    }

    /// How many more entries sends may use.
    pub(super) fn room_for_sends(&self) -> usize {
        (self.capacity - self.capacity / 4).saturating_sub(self.queued - self.completed) as usize
    }

    #[inline]
    pub(super) fn frames(&mut self) -> &mut RingFrames {
        &mut self.frames
    }

    /// Finds `len` free bytes for the next entry. They stay free until [`commit`](Self::commit).
    #[inline]
    pub(super) fn reserve(&mut self, pool: &mut SendFrames, len: u32) -> Option<u32> {
        pool.reserve(&mut self.frames, len, self.queued)
    }

    /// Does what [`reserve`](Self::reserve) does, unless that would take a large buffer.
    #[inline(always)]
    pub(super) fn reserve_in_frame(&mut self, pool: &mut SendFrames, len: u32) -> Option<u32> {
        pool.reserve_in_frame(&mut self.frames, len, self.queued)
    }

    /// Marks the first `len` bytes of the last reservation as used by the next entry.
    #[inline]
    pub(super) fn commit(&mut self, pool: &mut SendFrames, offset: u32, len: u32) {
        pool.commit(&mut self.frames, offset, len, self.queued);
    }

    /// Adds an entry, and returns whether it is time to flush.
    #[inline]
    pub(super) fn stage(&mut self, entry: u32) -> bool {
        self.queued += 1;
        self.staged.push(entry);
        self.staged.len() >= AUTO_FLUSH_ENTRIES
    }

    #[inline]
    pub(super) fn stage_all(&mut self, entries: impl ExactSizeIterator<Item = u32>) {
        self.queued += entries.len() as u64;
        self.staged.extend(entries);
    }

    /// Frees the frames that the router has finished with, and pushes the staged entries.
    pub(super) fn flush(&mut self, attachment: &Attachment, pool: &mut SendFrames) {
        // The count is read before the push. Afterwards the router is about to write it, and would take its cache line
        // away again.
        if let Some(completed) = attachment.word(self.completed_offset) {
            self.completed = completed.load(Ordering::Acquire).clamp(self.completed, self.queued);
            pool.reclaim(&mut self.frames, self.completed);
        }
        if !self.staged.is_empty() {
            // Each entry was staged only if it had room. If the ring is corrupt, the router detaches this node.
            let pushed = self.producer.push_batch_quietly(&self.staged).unwrap_or(self.staged.len());
            self.staged.drain(..pushed);
            self.wake_reader(attachment);
        }
    }

    /// Wakes the router's thread that reads this ring, if it is asleep.
    #[inline]
    pub(super) fn wake_reader(&self, attachment: &Attachment) {
        self.doorbell.notify_with(|| self.ring_doorbell(attachment));
    }

    /// Wakes the router's thread that reads this ring, even if it has not asked for that.
    pub(super) fn ring_doorbell(&self, attachment: &Attachment) {
        attachment.link().ring(self.number);
    }
}
