//! Telling the router how long packets wait for this node, which only the node can know.

use std::sync::atomic::Ordering::Relaxed;

use net64_abi::lane::{WAIT_BOUNDS, WAIT_SUM, WAITS};
use net64_abi::record::EventRecord;

use crate::attachment::Attachment;

/// One entry in this many is measured. The number is prime, so that the sample does not keep to one place in a burst.
const STRIDE: usize = 61;

/// Measures the waits of a sample of packets, and adds them to the [histogram](WAITS) that the router reads.
#[derive(Default)]
pub(super) struct WaitSampler {
    /// How many entries come before the next one that is measured.
    skip: usize,
}

impl WaitSampler {
    /// Measures those of the entries that are in the sample. They must have just been taken from their lane.
    #[inline]
    pub(super) fn sample(&mut self, entries: &[u32], attachment: &Attachment) {
        match self.skip.checked_sub(entries.len()) {
            Some(left) => self.skip = left,
            None => self.measure(entries, attachment),
        }
    }

    #[inline(never)]
    fn measure(&mut self, entries: &[u32], attachment: &Attachment) {
        let now = attachment.router_time();
        while let Some(&entry) = entries.get(self.skip) {
            self.skip += STRIDE;
            if let Some(record) = attachment.record_at(entry)
                && matches!(record.kind, EventRecord::PACKET | EventRecord::OPENED)
            {
                let wait = now.saturating_sub(record.arrived);
                let bucket = WAIT_BOUNDS.iter().take_while(|&&bound| wait > bound).count();
                add(attachment, WAITS + bucket * size_of::<u64>(), 1);
                add(attachment, WAIT_SUM, wait);
            }
        }
        self.skip -= entries.len();
    }
}

/// Adds to a word of the histogram. Only the inbox writes those, so a load and a store are enough.
fn add(attachment: &Attachment, offset: usize, amount: u64) {
    if let Some(word) = attachment.word(offset) {
        word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}
