//! Which bytes of the send area are free.
//!
//! The area holds two sizes of buffer: frames, and a few large buffers. Small replies are packed one after another into
//! a ring's *open frame*, so a tick's worth takes little memory and stays in cache. A buffer is free again once the
//! router has completed the last entry that used it.

use std::collections::VecDeque;

use net64_abi::control::Welcome;

/// Records must be aligned to 8 bytes. With 16, the payload after the headroom is aligned too.
const ALIGN: u32 = 16;

/// The free buffers of the send area.
pub(super) struct SendFrames {
    frame_bytes: u32,
    first_large_buffer: u32,
    /// Both free lists are stacks, so that the next buffer to be used is the likeliest to be in cache.
    free_frames: Vec<u32>,
    free_large_buffers: Vec<u32>,
    /// How many frames only decisions, such as accepts and closes, may use.
    kept_for_decisions: usize,
}

/// The buffers that one ring is using.
pub(super) struct RingFrames {
    /// The start and the end of what is left of the open frame. Both are zero when there is no open frame.
    next: u32,
    end: u32,
    /// The buffers that take no more entries, oldest first.
    full: VecDeque<FullBuffer>,
}

struct FullBuffer {
    offset: u32,
    /// The buffer is free once the router has completed this many of the ring's entries.
    free_after: u64,
}

impl RingFrames {
    /// Where `len` bytes would go, if the open frame has that many left.
    #[inline]
    pub(super) fn in_open_frame(&self, len: u32) -> Option<u32> {
        (len <= self.left_in_open_frame()).then_some(self.next)
    }

    #[inline]
    pub(super) fn left_in_open_frame(&self) -> u32 {
        self.end - self.next
    }

    /// Marks the next `len` bytes of the open frame as used.
    #[inline]
    pub(super) fn advance(&mut self, len: u32) {
        self.next += len.next_multiple_of(ALIGN);
    }

    /// How many of the ring's buffers are full.
    pub(super) fn full_buffers(&self) -> usize {
        self.full.len()
    }

    /// Keeps the full buffers, all but the `skipped` oldest, until the router has completed this many entries.
    pub(super) fn keep_until(&mut self, skipped: usize, entries: u64) {
        for buffer in self.full.iter_mut().skip(skipped) {
            buffer.free_after = entries;
        }
    }
}

impl SendFrames {
    /// Returns `None` if the welcome's sizes make no sense, or describe more than `area_len` bytes.
    pub(super) fn new(welcome: &Welcome, area_len: usize) -> Option<Self> {
        let Welcome { send_frames, frame_bytes, send_large_buffers, large_bytes, send_headroom, .. } = *welcome;
        let first_large_buffer = send_frames.checked_mul(frame_bytes)?;
        let end = first_large_buffer.checked_add(send_large_buffers.checked_mul(large_bytes)?)?;
        let is_valid = end as usize <= area_len
            && (ALIGN..frame_bytes).contains(&send_headroom)
            && frame_bytes.is_multiple_of(ALIGN)
            && large_bytes.is_multiple_of(ALIGN)
            && send_headroom.checked_add(welcome.max_payload.into())? <= large_bytes;
        if !is_valid {
            return None;
        }
        Some(Self {
            frame_bytes,
            first_large_buffer,
            kept_for_decisions: send_frames.div_ceil(32) as usize,
            free_frames: (0..send_frames).rev().map(|n| n * frame_bytes).collect(),
            free_large_buffers: (0..send_large_buffers).rev().map(|n| first_large_buffer + n * large_bytes).collect(),
        })
    }

    /// The state of a ring that uses no buffer yet. It has room to track every buffer, so it never allocates.
    pub(super) fn for_new_ring(&self) -> RingFrames {
        let buffers = self.free_frames.len() + self.free_large_buffers.len();
        RingFrames { next: 0, end: 0, full: VecDeque::with_capacity(buffers) }
    }

    /// Whether `len` bytes need a large buffer.
    #[inline]
    pub(super) fn is_large(&self, len: u32) -> bool {
        len > self.frame_bytes
    }

    /// Whether only the frames that are kept for decisions are left.
    #[inline]
    pub(super) fn is_nearly_full(&self) -> bool {
        self.free_frames.len() <= self.kept_for_decisions
    }

    /// Finds `len` free bytes for the ring's next entry, whose number is `entry`. They stay free until
    /// [`commit`](Self::commit).
    #[inline]
    pub(super) fn reserve(&mut self, ring: &mut RingFrames, len: u32, entry: u64) -> Option<u32> {
        if self.is_large(len) {
            self.free_large_buffers.last().copied()
        } else {
            self.reserve_in_frame(ring, len, entry)
        }
    }

    /// Does what [`reserve`](Self::reserve) does, unless that would take a large buffer.
    #[inline(always)]
    pub(super) fn reserve_in_frame(&mut self, ring: &mut RingFrames, len: u32, entry: u64) -> Option<u32> {
        ring.in_open_frame(len).or_else(|| if self.is_large(len) { None } else { self.open_frame(ring, entry) })
    }

    #[inline(never)]
    fn open_frame(&mut self, ring: &mut RingFrames, entry: u64) -> Option<u32> {
        let frame = self.free_frames.pop()?;
        if ring.end != 0 {
            ring.full.push_back(FullBuffer { offset: ring.end - self.frame_bytes, free_after: entry });
        }
        ring.next = frame;
        ring.end = frame + self.frame_bytes;
        Some(frame)
    }

    /// Marks the first `len` bytes of the last reservation as used by the entry with this number.
    #[inline]
    pub(super) fn commit(&mut self, ring: &mut RingFrames, offset: u32, len: u32, entry: u64) {
        if offset < self.first_large_buffer {
            ring.advance(len);
        } else {
            self.free_large_buffers.pop();
            ring.full.push_back(FullBuffer { offset, free_after: entry + 1 });
        }
    }

    /// Frees the buffers that only the ring's first `completed` entries used.
    #[inline]
    pub(super) fn reclaim(&mut self, ring: &mut RingFrames, completed: u64) {
        while let Some(FullBuffer { offset, .. }) = ring.full.pop_front_if(|buffer| buffer.free_after <= completed) {
            if offset < self.first_large_buffer {
                self.free_frames.push(offset);
            } else {
                self.free_large_buffers.push(offset);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    struct ModelRing {
        frames: RingFrames,
        /// The bytes of each entry that the router has not completed.
        unfinished: VecDeque<Range<u32>>,
        completed: u64,
    }

    #[test]
    fn bytes_are_never_handed_out_while_the_router_may_read_them() {
        let welcome = Welcome {
            send_frames: 6,
            frame_bytes: 256,
            send_large_buffers: 2,
            large_bytes: 1024,
            send_headroom: 16,
            max_payload: 1000,
            ..bytemuck::Zeroable::zeroed()
        };
        let mut pool = SendFrames::new(&welcome, 6 * 256 + 2 * 1024).unwrap();
        let new_ring = || ModelRing { frames: pool.for_new_ring(), unfinished: VecDeque::new(), completed: 0 };
        let mut rings = [new_ring(), new_ring()];
        let mut random = fastrand::Rng::with_seed(7);
        let mut sent = 0;

        for _ in 0..50_000 {
            let in_use: Vec<_> = rings.iter().flat_map(|ring| ring.unfinished.clone()).collect();
            let ring = &mut rings[random.usize(..2)];
            let len = random.u32(16..300);
            let entry = ring.completed + ring.unfinished.len() as u64;
            if random.u8(..5) < 2 {
                let count = random.usize(..=ring.unfinished.len());
                ring.unfinished.drain(..count);
                ring.completed += count as u64;
                pool.reclaim(&mut ring.frames, ring.completed);
            } else if let Some(offset) = pool.reserve(&mut ring.frames, len, entry) {
                assert!(in_use.iter().all(|other| other.end <= offset || offset + len <= other.start));
                assert!(len > 256 || offset % 256 + len <= 256, "a packet must not cross frames");
                let used = random.u32(16..=len);
                if random.u8(..10) > 0 {
                    pool.commit(&mut ring.frames, offset, used, entry);
                    ring.unfinished.push_back(offset..offset + used);
                    sent += 1;
                }
            }
        }
        assert!(sent > 20_000, "frames leaked: only {sent} sends found room");
    }
}
