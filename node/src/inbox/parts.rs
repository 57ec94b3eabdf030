//! Joins the large packets that the router lends [in parts](EventRecord::PART).

use std::sync::atomic::Ordering;

use net64_abi::lane;
use net64_abi::packet::LARGE_BYTES;
use net64_abi::record::{EventRecord, PacketInfo};

use crate::Error;
use crate::attachment::Attachment;

pub(super) struct Joiner {
    /// For each lane, the parts so far of its next packet. They may be of an earlier batch, whose frames have gone back.
    unfinished: Vec<Vec<u8>>,
    /// How much of the join area the packets of this batch take.
    used: usize,
}

impl Joiner {
    /// Makes a joiner, and tells the router that there is one.
    pub(super) fn new(attachment: &Attachment) -> Self {
        if let Some(word) = attachment.word(lane::JOINS_PARTS) {
            word.store(1, Ordering::Relaxed);
        }
        Self {
            unfinished: attachment.lane_starts().map(|_| Vec::with_capacity(LARGE_BYTES as usize)).collect(),
            used: 0,
        }
    }

    /// Takes an entry that is a part. If that is its packet's last, this returns an entry for the whole packet.
    #[cold]
    pub(super) fn add_part(&mut self, attachment: &Attachment, lane: usize, entry: u32) -> Result<Option<u32>, Error> {
        let broken = || Error::Protocol("inbox");
        let record = attachment.record_at(entry).ok_or_else(broken)?;
        let packet = &mut self.unfinished[lane];
        packet.extend_from_slice(attachment.payload_at(entry, &record).ok_or_else(broken)?);
        if record.detail != EventRecord::LAST_PART {
            return Ok(None);
        }

        let start = attachment.receive_area().write_joined(self.used, packet).ok_or_else(broken)?;
        self.used += packet.len();
        packet.clear();
        u32::try_from(start + size_of::<PacketInfo>()).map(Some).map_err(|_| broken())
    }

    /// Frees the packets of the batch that has ended.
    #[inline]
    pub(super) fn release(&mut self) {
        self.used = 0;
    }
}
