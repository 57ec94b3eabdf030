//! Lends a large packet in several frames, which its node joins again.
//!
//! A lane has few large buffers, because each costs 16 KiB for every node and every loop. Its frames hold more bytes than a
//! kernel socket does, so with this a backlog of large packets needs no memory of its own.

use bytemuck::Zeroable;
use net64_abi::packet::{FRAME_BYTES, MAX_PAYLOAD, Span};
use net64_abi::record::{EventRecord, PacketInfo};

use super::ledger::Ledger;
use crate::ingress::frame_pool::{Buffer, BufferSize, EVENT_HEADROOM, FramePool};

/// How many of a packet's bytes go in each frame.
const PART_BYTES: u32 = FRAME_BYTES - EVENT_HEADROOM;

/// What lies before a packet's payload, and is joined with it.
const HEAD_BYTES: u32 = (size_of::<PacketInfo>() + size_of::<EventRecord>()) as u32;

/// How many frames the largest packet takes.
pub(super) const MAX_PARTS: u32 = (HEAD_BYTES + MAX_PAYLOAD as u32).div_ceil(PART_BYTES);

/// Copies a packet, whose info and record have been written, to frames, and lends those. It frees the packet's buffer.
///
/// The pool must have [`MAX_PARTS`] free frames.
pub(super) fn lend_in_parts(ledger: &mut Ledger, frame_pool: &mut FramePool<'_>, packet: Buffer) {
    let record: EventRecord = frame_pool.read(packet.record());
    let mut offset = packet.packet_info();
    let end = packet.payload() + u32::from(record.len);
    while offset < end
        && let Some(frame) = frame_pool.take(BufferSize::Frame)
    {
        let len = PART_BYTES.min(end - offset);
        frame_pool.copy(Span { offset, len }, frame.payload());
        offset += len;

        let part = EventRecord { kind: EventRecord::PART, len: len as u16, ..Zeroable::zeroed() };
        // Only the last part counts as one of the node's packets.
        if offset < end {
            frame_pool.write(frame.record(), part);
            ledger.add_event(frame);
        } else {
            frame_pool.write(frame.record(), EventRecord { detail: EventRecord::LAST_PART, ..part });
            ledger.add_packet(frame);
        }
    }
    frame_pool.put(packet);
}

/// Whether a record is a part that another part follows, and so is not to be counted as a packet.
pub(super) fn is_early_part(record: &EventRecord) -> bool {
    record.kind == EventRecord::PART && record.detail != EventRecord::LAST_PART
}
