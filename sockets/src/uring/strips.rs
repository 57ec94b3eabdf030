//! Where the kernel may put a datagram whose size nobody knows yet.
//!
//! A multishot receive takes one contiguous buffer for each datagram, and what does not fit is lost. So every buffer
//! must have room for the largest datagram, although nearly all need a single frame. A second socket for the large ones
//! would reorder a flow, hear each broadcast twice, and open the port to others through `SO_REUSEPORT`. A large buffer
//! for each would take eight times the memory.
//!
//! Instead, a buffer is a *window* of eight frames that slides along a *strip* of adjacent ones:
//!
//! ```text
//! | lent | lent | window: 8 frames |  ...  | the last 8, which never leave |
//! ```
//!
//! A datagram that fits the window's first frame stays where it is. That frame is lent to the caller, and the window
//! moves on by one. A longer datagram runs on into frames that nobody else has, and is copied to a large buffer. The
//! window always starts just past the last frame that is lent, so it slides back as they return.
//!
//! At the end of its strip a window has no frame to spare, and its datagram is copied to a free one. That is one
//! datagram in 25 while nodes keep up. A stalled node causes more copies, but cannot take a window from the kernel.

use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES};

/// How many datagrams the kernel can deliver between two turns. With fewer, a backlog takes more system calls; each
/// costs 64 KiB.
pub const STRIPS: u16 = 128;

const STRIP_FRAMES: u32 = 32;
/// How many frames of a strip may be lent.
const LENDABLE: u32 = STRIP_FRAMES - LARGE_BYTES / FRAME_BYTES;

/// The most frames that a [`Receiver`](super::Receiver) holds.
pub const KERNEL_FRAMES: u32 = STRIPS as u32 * STRIP_FRAMES;

/// How many old entries of the free list each collection looks at again.
const SWEEP_ENTRIES: usize = 16;

/// Which frames of the strips are lent, and so where each strip's window lies.
pub struct Strips {
    /// The first frame of the first strip.
    start: u32,
    /// For each strip, a bit for each frame that is lent.
    lent: [u32; STRIPS as usize],
    /// How much of the free list has been searched.
    searched: usize,
    /// Where the slow sweep over the searched part goes on.
    sweep_at: usize,
}

impl Strips {
    /// Takes the last [`KERNEL_FRAMES`] of `free`, if they are adjacent and the lowest is last.
    pub fn take_from(free: &mut Vec<u32>) -> Option<Self> {
        let start = *free.last()?;
        let rest = free.len().checked_sub(KERNEL_FRAMES as usize)?;
        let adjacent = (start..=u32::MAX).step_by(FRAME_BYTES as usize).take(KERNEL_FRAMES as usize);
        if !adjacent.eq(free[rest..].iter().rev().copied()) {
            return None;
        }
        free.truncate(rest);
        Some(Self { start, lent: [0; _], searched: rest, sweep_at: 0 })
    }

    /// Returns the first frame of the window that this strip can offer now.
    #[inline]
    pub fn window(&self, strip: u16) -> u32 {
        let position = u32::BITS - self.lent[usize::from(strip)].leading_zeros();
        self.start + (u32::from(strip) * STRIP_FRAMES + position) * FRAME_BYTES
    }

    /// Marks the first frame of a window as lent, and returns whether it could: the last window of a strip has no frame
    /// to spare.
    #[inline]
    pub fn lend(&mut self, frame: u32) -> bool {
        let Some((lent, bit)) = self.bit_of(frame) else { return false };
        *lent |= bit;
        true
    }

    /// Takes the strips' frames back out of `free`, which is a stack that others use too.
    ///
    /// Returned frames are nearly always above where the last search ended. One can slip below if others pop and push
    /// in between, so a slow sweep goes over the rest. Until it is found, it is a free frame like any other.
    #[inline]
    pub fn collect(&mut self, free: &mut Vec<u32>) {
        let old = self.searched.min(free.len());
        let sweep = if self.sweep_at < old { self.sweep_at } else { 0 };
        self.sweep_at = old.min(sweep + SWEEP_ENTRIES);

        for at in (sweep..self.sweep_at).chain(old..free.len()).rev() {
            if let Some((lent, bit)) = self.bit_of(free[at]) {
                *lent &= !bit;
                free.swap_remove(at);
            }
        }
        self.searched = free.len();
    }

    /// Takes a frame from `free` to copy into.
    #[inline]
    pub fn spare_frame(&mut self, free: &mut Vec<u32>) -> Option<u32> {
        let frame = free.pop();
        self.searched = self.searched.min(free.len());
        frame
    }

    /// Returns how many frames are not lent.
    pub fn frames(&self) -> u32 {
        KERNEL_FRAMES - self.lent.iter().map(|bits| bits.count_ones()).sum::<u32>()
    }

    /// Returns the word of `lent` for a frame's strip, and the frame's bit in it. `None` unless the frame can be lent.
    #[inline]
    fn bit_of(&mut self, frame: u32) -> Option<(&mut u32, u32)> {
        let number = frame.checked_sub(self.start)? / FRAME_BYTES;
        let strip = number / STRIP_FRAMES;
        let position = number % STRIP_FRAMES;
        if position >= LENDABLE {
            return None;
        }
        Some((self.lent.get_mut(strip as usize)?, 1 << position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(frames: u32) -> Vec<u32> {
        (0..frames).rev().map(|n| n * FRAME_BYTES).collect()
    }

    #[test]
    fn strips_are_made_only_of_adjacent_frames() {
        assert!(Strips::take_from(&mut stack(KERNEL_FRAMES - 1)).is_none());
        let mut gapped = stack(KERNEL_FRAMES + 1);
        gapped.remove(100);
        assert!(Strips::take_from(&mut gapped).is_none());
    }

    #[test]
    fn no_window_covers_a_frame_that_is_lent_and_every_frame_finds_its_way_back() {
        const SPARE: u32 = 500;
        let mut free = stack(KERNEL_FRAMES + SPARE);
        let mut strips = Strips::take_from(&mut free).unwrap();
        let mut held = Vec::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            match rng.u8(..10) {
                0..4 => {
                    let window = strips.window(rng.u16(..4));
                    assert!(!held.iter().chain(&free).any(|frame| (window..window + LARGE_BYTES).contains(frame)));
                    if strips.lend(window) {
                        held.push(window);
                    } else if let Some(frame) = strips.spare_frame(&mut free) {
                        held.push(frame);
                    }
                }
                4 => {
                    if let Some(frame) = free.pop() {
                        held.push(frame);
                    }
                }
                5 => strips.collect(&mut free),
                _ => {
                    for _ in 0..rng.usize(..4).min(held.len()) {
                        free.push(held.swap_remove(rng.usize(..held.len())));
                    }
                }
            }
            assert_eq!(strips.frames() + (held.len() + free.len()) as u32, KERNEL_FRAMES + SPARE);
        }
        free.append(&mut held);
        for _ in 0..SPARE {
            strips.collect(&mut free);
        }
        assert_eq!(strips.frames(), KERNEL_FRAMES);
    }
}
