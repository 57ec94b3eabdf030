//! The fill ring, and which frames the kernel has through it.
//!
//! The ring must be deep for bursts, but it is first in, first out, so each packet would be copied into the coldest of
//! thousands of frames. In copy mode the kernel reads an entry only when a packet needs it. So a frame that has just
//! been used *stands in* for one near the front, and the one that it displaces goes to the back untouched.
//!
//! The kernel may be reading that entry at the same moment, and gets one frame or the other. Both therefore count as
//! the kernel's until a packet shows which it got. Packets come out in the order of their entries. If ever one did not,
//! the pairs would only stop moving: a frame is passed over only when its partner has arrived.

use std::collections::VecDeque;
use std::vec::Drain;

use net64_abi::packet::{FRAME_BYTES, Span};

use super::ring::Producer;

/// How many entries at the front get a stand-in: as many as a receive loop takes in one turn. More would be a larger
/// set of frames to keep warm.
const STAND_INS: u32 = 256;

/// The two frames of which the kernel reads one from an entry.
#[derive(Clone, Copy)]
struct Pair {
    stand_in: u32,
    displaced: u32,
}

/// A fill ring, with a record of the frames that the kernel has through it.
pub(super) struct FillRing {
    ring: Producer<u64>,
    /// The offset of the frame whose address in the kernel is zero.
    first_frame: u32,
    /// How many entries no packet has been taken for yet. While that is within one ring's length, neither this ring
    /// nor the RX ring overflows.
    entries: u32,
    /// The pairs of the oldest entries, in the ring's order.
    pairs: VecDeque<Pair>,
    /// The frames of past pairs that the kernel did not use, on their way to the back of the ring.
    passed_over: Vec<u32>,
    /// The most entries, which is no more than the ring's length.
    max_entries: u32,
    /// Stand-ins are for copy mode alone. A zero-copy driver takes its frames long before their packets come.
    uses_stand_ins: bool,
    /// By address, a bit for each frame that is held here. The kernel does not hand them back when the socket closes.
    held: Box<[u64]>,
}

#[inline]
fn toggle(held: &mut [u64], address: u32) {
    let frame = address / FRAME_BYTES;
    held[(frame / u64::BITS) as usize] ^= 1 << (frame % u64::BITS);
}

/// Moves up to `most` frames from the end of `frames` to the back of the ring, and yields them.
#[inline]
fn push<'a>(ring: &mut Producer<u64>, first_frame: u32, frames: &'a mut Vec<u32>, most: u32) -> Drain<'a, u32> {
    let offered = frames.iter().rev().take(most as usize).map(|&frame| (frame - first_frame).into());
    let given = if offered.len() > 0 { ring.push(offered) } else { 0 };
    frames.drain(frames.len() - given as usize..)
}

impl FillRing {
    /// Makes a fill ring that is given only these `frames`.
    pub(super) fn new(ring: Producer<u64>, frames: Span, max_entries: u32) -> Self {
        Self {
            ring,
            first_frame: frames.offset,
            entries: 0,
            pairs: VecDeque::with_capacity(STAND_INS as usize),
            passed_over: Vec::with_capacity(STAND_INS as usize),
            max_entries,
            uses_stand_ins: false,
            held: bytemuck::zeroed_slice_box((frames.len / FRAME_BYTES).div_ceil(u64::BITS) as usize),
        }
    }

    pub(super) fn set_uses_stand_ins(&mut self, uses_stand_ins: bool) {
        self.uses_stand_ins = uses_stand_ins;
    }

    /// Whether the kernel will ignore the ring until a system call tells it to look.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.ring.needs_wakeup()
    }

    /// Returns how many entries the kernel has not yet taken.
    pub(super) fn waiting(&self) -> u32 {
        self.ring.waiting()
    }

    /// Returns for how many packets there are frames, counting those that wait in the RX ring.
    #[inline]
    pub(super) fn entries(&self) -> u32 {
        self.entries
    }

    /// Returns how many more entries there should be.
    #[inline]
    pub(super) fn shortfall(&self) -> u32 {
        self.max_entries - self.entries
    }

    /// Records that the kernel has handed over these packets, and turns their addresses into offsets.
    #[inline]
    pub(super) fn take(&mut self, packets: &mut [Span]) {
        self.entries = self.entries.saturating_sub(packets.len() as u32);
        let (held, first_frame) = (&mut *self.held, self.first_frame);
        for packet in &mut *packets {
            toggle(held, packet.offset);
            packet.offset += first_frame;
        }

        if self.pairs.is_empty() {
            return;
        }
        for packet in packets {
            let frame = packet.offset - packet.offset % FRAME_BYTES;
            if let Some(pair) = self.pairs.pop_front_if(|pair| pair.stand_in == frame || pair.displaced == frame) {
                self.passed_over.push(if frame == pair.stand_in { pair.displaced } else { pair.stand_in });
            }
        }
    }

    /// Tops the kernel up from the end of `free`, where the warmest frames are.
    #[inline]
    pub(super) fn refill(&mut self, free: &mut Vec<u32>) {
        let wanted = self.shortfall();
        let requeued = push(&mut self.ring, self.first_frame, &mut self.passed_over, wanted).len() as u32;
        self.entries += requeued;

        let (held, first_frame) = (&mut *self.held, self.first_frame);
        let given = push(&mut self.ring, first_frame, free, wanted - requeued);
        self.entries += given.len() as u32;
        for frame in given {
            toggle(held, frame - first_frame);
        }

        if self.uses_stand_ins && self.passed_over.is_empty() {
            self.add_stand_ins(free);
        }
    }

    /// Gives a stand-in from the end of `free` to each entry near the front that has none.
    #[inline]
    fn add_stand_ins(&mut self, free: &mut Vec<u32>) {
        let paired = self.pairs.len() as u32;
        let wanted = STAND_INS.min(self.entries).saturating_sub(paired);
        for position in paired..paired + wanted {
            let Some(stand_in) = free.pop() else { break };
            let address = stand_in - self.first_frame;
            toggle(&mut self.held, address);
            let displaced = self.first_frame + self.ring.replace(self.entries - position, address.into()) as u32;
            self.pairs.push_back(Pair { stand_in, displaced });
        }
    }

    /// Returns how many frames the kernel holds, or may hold.
    #[inline]
    pub(super) fn frames(&self) -> u32 {
        self.entries + (self.pairs.len() + self.passed_over.len()) as u32
    }

    /// Returns the frames that the kernel holds, or may hold.
    pub(super) fn held_frames(&self) -> Vec<u32> {
        let mut frames = Vec::new();
        for (index, &word) in (0..).zip(self.held.iter()) {
            let mut bits = word;
            while bits != 0 {
                frames.push(self.first_frame + (index * u64::BITS + bits.trailing_zeros()) * FRAME_BYTES);
                bits &= bits - 1;
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::os::fd::AsFd;

    use rustix::net::xdp::XdpRingOffset;

    use super::super::ring::{Consumer, Ring};
    use super::*;

    const RING_ENTRIES: u32 = 4096;
    const FIRST_FRAME: u32 = 1 << 20;

    /// Returns a fill ring, the kernel's end of it, and a free list of `frames` frames.
    fn fill(limit: u32, frames: u32) -> (FillRing, Consumer<u64>, Vec<u32>) {
        let file = rustix::fs::memfd_create("ring", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 1 << 20).unwrap();
        let at = XdpRingOffset { producer: 0, consumer: 4, flags: Some(8), desc: 64 };
        let map = || Ring::map(file.as_fd(), 0, at, RING_ENTRIES).unwrap();
        let window = Span { offset: FIRST_FRAME, len: frames * FRAME_BYTES };
        let fill = FillRing { uses_stand_ins: true, ..FillRing::new(Producer::new(map()), window, limit) };
        (fill, Consumer::new(map()), (0..frames).map(|n| FIRST_FRAME + n * FRAME_BYTES).collect())
    }

    /// Takes a packet that the kernel has put in the frame at this address, and returns the frame's offset.
    fn take(fill: &mut FillRing, address: u32) -> u32 {
        let mut packets = [Span { offset: address + 256, len: 64 }];
        fill.take(&mut packets);
        packets[0].offset - 256
    }

    #[test]
    fn steady_traffic_uses_few_frames_and_leaves_the_whole_ring_for_a_burst() {
        let (mut fill, mut kernel, mut free) = fill(RING_ENTRIES, 6000);
        let mut used = BTreeSet::new();
        for _ in 0..100 {
            fill.refill(&mut free);
            assert_eq!(kernel.waiting(), RING_ENTRIES);
            kernel.pop(100, |frame| {
                used.insert(frame);
                free.push(take(&mut fill, frame as u32));
            });
        }
        assert_eq!(used.len(), STAND_INS as usize);
    }

    #[test]
    fn a_frame_has_one_owner_however_far_ahead_the_kernel_is() {
        let cases = [(RING_ENTRIES, 6000), (RING_ENTRIES, 4200), (RING_ENTRIES, 300), (3000, 3007), (100, 6000)];
        for (seed, (limit, frames)) in cases.into_iter().enumerate() {
            let (mut fill, mut kernel, mut free) = fill(limit, frames);
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let all = free.clone();
            let mut filled = VecDeque::new();
            let mut lent = Vec::new();
            let mut has_packet = BTreeSet::new();
            for _ in 0..4000 {
                let most = [4, 300, 5000][random.usize(..3)];
                let count = random.u32(..most);
                match random.u8(..4) {
                    0 => fill.refill(&mut free),
                    1 => {
                        kernel.pop(count, |frame| {
                            assert!(has_packet.insert(FIRST_FRAME + frame as u32), "a packet was overwritten");
                            filled.push_back(frame as u32);
                        });
                    }
                    2 => {
                        for frame in filled.drain(..filled.len().min(count as usize)) {
                            lent.push(take(&mut fill, frame));
                        }
                    }
                    _ => {
                        for frame in lent.drain(..lent.len().min(count as usize)) {
                            assert!(has_packet.remove(&frame));
                            free.push(frame);
                        }
                    }
                }
                assert!(fill.entries() <= limit && fill.frames() as usize + free.len() + lent.len() == all.len());
            }
            let mut found = [fill.held_frames(), free, lent].concat();
            found.sort();
            assert!(found == all);
        }
    }
}
