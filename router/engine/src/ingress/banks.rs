//! The empty [queue frames](crate::QueueFrames) of one loop, by the queue that may be given them.

use net64_abi::packet::Span;

use crate::layout::Layout;

pub(super) struct Banks {
    /// The loop's queue frames.
    area: Span,
    chunk_bytes: u32,
    bank_bytes: u32,
    /// The empty frames of each bank. Each is a stack, so that the next frame to be used is the likeliest to be in cache.
    /// After the banks comes one more list, for the frames that dividing has left over.
    free: Vec<Vec<u32>>,
}

impl Banks {
    /// Puts all of a loop's queue frames in one bank.
    pub(super) fn new(layout: &Layout, loop_index: u8) -> Self {
        let area = layout.queue_area(loop_index);
        let chunk_bytes = layout.queue_frames.chunk_bytes;
        let all = (area.offset..area.offset + area.len).step_by(chunk_bytes as usize).rev().collect();
        let mut banks = Self { area, chunk_bytes, bank_bytes: 1, free: vec![all] };
        banks.divide(layout, 1);
        banks
    }

    /// Divides the frames anew, among `count` banks. A frame that is in use goes to its new bank when it comes back.
    pub(super) fn divide(&mut self, layout: &Layout, count: u32) {
        self.bank_bytes = layout.bank_bytes(count).max(1);
        let bank_frames = self.bank_bytes / self.chunk_bytes;
        let left_over = self.area.len / self.chunk_bytes - count * bank_frames;
        let lists = (0..count).map(|_| bank_frames).chain([left_over]).map(|len| Vec::with_capacity(len as usize));
        for frame in std::mem::replace(&mut self.free, lists.collect()).into_iter().flatten() {
            self.put(frame);
        }
    }

    #[inline]
    pub(super) fn free(&mut self, bank: usize) -> &mut Vec<u32> {
        &mut self.free[bank]
    }

    /// Takes back the frame that starts at this offset.
    #[inline]
    pub(super) fn put(&mut self, frame: u32) {
        let bank = ((frame - self.area.offset) / self.bank_bytes) as usize;
        let last = self.free.len() - 1;
        self.free[bank.min(last)].push(frame);
    }

    /// The list of the one bank that holds all of these offsets, if there is such a bank.
    #[inline]
    pub(super) fn holding_all(&mut self, offsets: &[u32]) -> Option<&mut Vec<u32>> {
        let bank = offsets.first()?.wrapping_sub(self.area.offset) / self.bank_bytes;
        let (_, banks) = self.free.split_last_mut()?;
        let list = banks.get_mut(bank as usize)?;
        let start = self.area.offset + bank * self.bank_bytes;
        // Without an early exit, the compiler checks several at a time.
        offsets.iter().fold(true, |all, offset| all & (offset.wrapping_sub(start) < self.bank_bytes)).then_some(list)
    }

    /// How many frames are empty.
    pub(super) fn unused(&self) -> usize {
        self.free.iter().map(Vec::len).sum()
    }
}
