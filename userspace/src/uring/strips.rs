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
//! | out | out | window: 8 frames |  ...  | the last 8, which never leave |
//! ```
//!
//! A datagram that fits the window's first frame stays where it is. That frame goes out, and the window moves on by
//! one. A longer datagram runs on into frames that nobody else has, and is copied to a large buffer. The window always
//! starts just past the last frame that is out, so it slides back as they return.
//!
//! At the end of its strip a window has no frame to spare, and its datagram is copied to a free one. That is one
//! datagram in 25 while nodes keep up. A stalled node causes more copies, but cannot take a window from the kernel.

use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES};

/// How many datagrams the kernel can deliver between two turns. With fewer, a backlog takes more system calls; each
/// costs 64 KiB.
pub const STRIPS: u16 = 128;

const STRIP_FRAMES: u32 = 32;
/// The frames of a strip that may go out.
const LENDABLE: u32 = STRIP_FRAMES - LARGE_BYTES / FRAME_BYTES;

/// The most frames that a [`Receiver`](super::Receiver) holds.
pub const KERNEL_FRAMES: u32 = STRIPS as u32 * STRIP_FRAMES;

/// How many old entries of the free list each collection looks at again.
const SECOND_LOOKS: usize = 16;

pub struct Strips {
    /// The first frame of the first strip.
    start: u32,
    /// For each strip, a bit for each frame that is out.
    out: [u32; STRIPS as usize],
    /// How much of the free list has been searched.
    searched: usize,
    second_look: usize,
}

impl Strips {
    /// Takes the last [`KERNEL_FRAMES`] of `free`, if they are adjacent and the lowest is last.
    pub fn take_from(free: &mut Vec<u32>) -> Option<Self> {
        let (&start, rest) = (free.last()?, free.len().checked_sub(KERNEL_FRAMES as usize)?);
        let adjacent = (start..=u32::MAX).step_by(FRAME_BYTES as usize).take(KERNEL_FRAMES as usize);
        if !adjacent.eq(free[rest..].iter().rev().copied()) {
            return None;
        }
        free.truncate(rest);
        Some(Self { start, out: [0; _], searched: rest, second_look: 0 })
    }

    /// The first frame of the window that this strip can offer now.
    #[inline]
    pub fn window(&self, strip: u16) -> u32 {
        let position = u32::BITS - self.out[usize::from(strip)].leading_zeros();
        self.start + (u32::from(strip) * STRIP_FRAMES + position) * FRAME_BYTES
    }

    /// Lets the first frame of a window go out, unless that is the last window of its strip.
    #[inline]
    pub fn lend(&mut self, frame: u32) -> bool {
        self.bit_of(frame).map(|(out, bit)| *out |= bit).is_some()
    }

    /// Takes the strips' frames back out of `free`, which is a stack that others use too.
    ///
    /// Returned frames are nearly always above where the last search ended. One can slip below if others pop and push
    /// in between, so a slow sweep goes over the rest. Until it is found, it is a free frame like any other.
    #[inline]
    pub fn collect(&mut self, free: &mut Vec<u32>) {
        let old = self.searched.min(free.len());
        let sweep = if self.second_look < old { self.second_look } else { 0 };
        self.second_look = old.min(sweep + SECOND_LOOKS);
        for at in (sweep..self.second_look).chain(old..free.len()).rev() {
            if let Some((out, bit)) = self.bit_of(free[at]) {
                *out &= !bit;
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

    /// How many frames are not out.
    pub fn frames(&self) -> u32 {
        KERNEL_FRAMES - self.out.iter().map(|out| out.count_ones()).sum::<u32>()
    }

    #[inline]
    fn bit_of(&mut self, frame: u32) -> Option<(&mut u32, u32)> {
        let number = frame.checked_sub(self.start)? / FRAME_BYTES;
        let (strip, position) = (number / STRIP_FRAMES, number % STRIP_FRAMES);
        self.out.get_mut(strip as usize).filter(|_| position < LENDABLE).map(|out| (out, 1 << position))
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
    fn no_window_covers_a_frame_that_is_out_and_every_frame_finds_its_way_back() {
        const SPARE: u32 = 500;
        let mut free = stack(KERNEL_FRAMES + SPARE);
        let mut strips = Strips::take_from(&mut free).unwrap();
        let (mut held, mut rng) = (Vec::new(), fastrand::Rng::with_seed(1));
        for _ in 0..50_000 {
            match rng.u8(..10) {
                0..4 => {
                    let window = strips.window(rng.u16(..4));
                    assert!(!held.iter().chain(&free).any(|frame| (window..window + LARGE_BYTES).contains(frame)));
                    held.extend(if strips.lend(window) { Some(window) } else { strips.spare_frame(&mut free) });
                }
                4 => held.extend(free.pop()),
                5 => strips.collect(&mut free),
                _ => (0..rng.usize(..4).min(held.len())).for_each(|_| {
                    free.push(held.swap_remove(rng.usize(..held.len())));
                }),
            }
            assert_eq!(strips.frames() + (held.len() + free.len()) as u32, KERNEL_FRAMES + SPARE);
        }
        free.append(&mut held);
        (0..SPARE).for_each(|_| strips.collect(&mut free));
        assert_eq!(strips.frames(), KERNEL_FRAMES);
    }
}
