//! What became of each port's packets.

use bytemuck::{Pod, Zeroable};

/// One thread's counts for one port and one direction, or the sum of several threads'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PortCount {
    /// The packets that were given to a node, or taken from one to be sent.
    pub packets: u64,
    /// The bytes of those packets' payloads.
    pub bytes: u64,
    /// The packets that were dropped.
    pub dropped: u64,
}

impl PortCount {
    /// Adds another count to this one.
    pub fn add(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.dropped += other.dropped;
    }
}

/// A count for every port. It takes memory only around the ports that have been used.
pub(crate) struct PortCounts(Box<[PortCount; 1 << u16::BITS]>);

impl PortCounts {
    pub(crate) fn new() -> Self {
        Self(bytemuck::zeroed_box())
    }

    #[inline(always)]
    pub(crate) fn count_packet(&mut self, port: u16, payload_len: u16) {
        let count = &mut self.0[usize::from(port)];
        count.packets += 1;
        count.bytes += u64::from(payload_len);
    }

    pub(crate) fn count_drops(&mut self, port: u16, packets: u64) {
        self.0[usize::from(port)].dropped += packets;
    }

    pub(crate) fn of(&self, port: u16) -> PortCount {
        self.0[usize::from(port)]
    }
}
