//! How many buffers a node may use on one lane.

use super::ledger::Ledger;
use crate::counters::DropReason;
use crate::ingress::frame_pool::{Buffer, BufferSize};
use crate::layout::{Layout, NodeSlot};

/// The limits, and the count of reserved buffers. What is lent is read from the ledger, and not counted again here.
pub(super) struct Quota {
    node: NodeSlot,
    max_buffers: u32,
    /// How many of `max_buffers` are open to sessions that are not established.
    max_for_pending: u32,
    /// What `max_for_pending` is while the node's players have had room.
    max_for_pending_in_calm: u32,
    /// How many of `max_buffers` may be large.
    max_large: u32,
    /// How many notices of closed sessions the node may hold besides, so that a flood of packets cannot keep them out.
    max_notices: u32,
    reserved: u32,
    large_reserved: u32,
}

/// A buffer that counts against a node's quota, though it is not lent.
///
/// Only [`Quota::reserve`] raises the count and only [`Quota::release`] lowers it, so the count is always the number of
/// these that exist.
#[must_use = "a reservation that is neither lent nor released uses its node's quota for ever"]
pub(crate) struct Reservation {
    buffer: Buffer,
    payer: NodeSlot,
}

impl Reservation {
    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The node whose quota the buffer uses.
    pub(crate) fn payer(&self) -> NodeSlot {
        self.payer
    }

    /// Makes a reservation again, for a queue that consumed it and kept its two parts.
    pub(super) fn from_parts(buffer: Buffer, payer: NodeSlot) -> Self {
        Self { buffer, payer }
    }

    /// Gives up the buffer of a node that has been detached, and so has no quota any more.
    pub(super) fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

impl Quota {
    pub(super) fn new(layout: &Layout, node: NodeSlot) -> Self {
        Self {
            node,
            max_buffers: layout.lane_packets,
            max_for_pending: layout.lane_pending_packets,
            max_for_pending_in_calm: layout.lane_pending_packets,
            max_large: layout.lane_large_buffers,
            max_notices: layout.lane_notices,
            reserved: 0,
            large_reserved: 0,
        }
    }

    pub(super) fn max_buffers(&self) -> u32 {
        self.max_buffers
    }

    pub(super) fn reserved(&self) -> u32 {
        self.reserved
    }

    /// Checks that the node may use one more buffer of this size.
    #[inline(always)]
    pub(super) fn check(&self, ledger: &Ledger, size: BufferSize) -> Result<(), DropReason> {
        if self.used(ledger) >= self.max_buffers {
            return Err(DropReason::NodeFull);
        }
        if size == BufferSize::Large && ledger.large_held() + self.large_reserved >= self.max_large {
            return Err(DropReason::NoLargeBuffer);
        }
        Ok(())
    }

    /// Whether the node may use this many more frames.
    pub(super) fn has_room_for_frames(&self, ledger: &Ledger, frames: u32) -> bool {
        self.used(ledger) + frames <= self.max_buffers
    }

    /// Whether a session that is not established may use a buffer. The rest of the quota is kept for players.
    pub(super) fn has_room_for_pending(&self, ledger: &Ledger) -> bool {
        self.used(ledger) < self.max_for_pending
    }

    /// Says whether players have lately found no room. If so, a whole quarter of even a small quota is kept for them.
    pub(super) fn set_contended(&mut self, is_contended: bool) {
        self.max_for_pending = if is_contended { self.all_but_a_quarter() } else { self.max_for_pending_in_calm };
    }

    /// Whether an untrusted node's event may use a buffer. The last quarter of the quota is always kept from those.
    pub(super) fn has_room_for_untrusted(&self, ledger: &Ledger) -> bool {
        self.used(ledger) < self.all_but_a_quarter()
    }

    /// Whether an untrusted node's event may use a large buffer. The last quarter of those is kept for players too.
    pub(super) fn has_large_room_for_untrusted(&self, ledger: &Ledger) -> bool {
        ledger.large_held() + self.large_reserved + self.max_large / 4 < self.max_large
    }

    pub(super) fn has_room_for_notice(&self, ledger: &Ledger) -> bool {
        ledger.notices_held() < self.max_notices
    }

    /// Whether another message of this node's may wait for its recipient. Those may take half of the quota.
    pub(super) fn lets_message_wait(&self, size: BufferSize) -> bool {
        self.reserved < self.max_buffers / 2 && self.lets_offer_wait(size)
    }

    /// Whether another packet may be held for a hand-off. Half of the quota is left for the node's other players.
    pub(super) fn lets_packet_wait(&self, ledger: &Ledger, size: BufferSize) -> bool {
        self.reserved < self.max_buffers / 2 && self.check(ledger, size) != Err(DropReason::NoLargeBuffer)
    }

    /// Whether the node may use so many more buffers, of which `large` are large.
    pub(super) fn has_room_for(&self, ledger: &Ledger, buffers: u32, large: u32) -> bool {
        self.used(ledger) + buffers <= self.max_buffers
            && ledger.large_held() + self.large_reserved + large <= self.max_large
    }

    /// Whether another offer of a session may wait. Offers may take more than half of the frames, because an offer
    /// frees the packets that are held for it. They may take only half of the large buffers.
    pub(super) fn lets_offer_wait(&self, size: BufferSize) -> bool {
        size == BufferSize::Frame || self.large_reserved < self.max_large / 2
    }

    /// Counts a buffer against the quota, after [`check`](Self::check).
    pub(super) fn reserve(&mut self, buffer: Buffer) -> Reservation {
        self.reserved += 1;
        self.large_reserved += u32::from(buffer.size() == BufferSize::Large);
        Reservation { buffer, payer: self.node }
    }

    pub(super) fn release(&mut self, reservation: Reservation) -> Buffer {
        debug_assert_eq!(reservation.payer, self.node);
        self.reserved -= 1;
        self.large_reserved -= u32::from(reservation.buffer.size() == BufferSize::Large);
        reservation.buffer
    }

    fn all_but_a_quarter(&self) -> u32 {
        self.max_buffers - self.max_buffers / 4
    }

    #[inline(always)]
    fn used(&self, ledger: &Ledger) -> u32 {
        ledger.backlog() + self.reserved
    }
}
