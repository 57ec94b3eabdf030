//! The empty buffers that one loop has in hand, and the handle to a buffer that is in use.
//!
//! A *buffer* is a 2 KiB frame or a 16 KiB large buffer of the receive area.

use bytemuck::{Pod, Zeroable};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES, Span};
use net64_abi::record::{EventRecord, PacketInfo};
use shm_ring::{Consumer, Producer, Ring};

use super::banks::Banks;
use crate::layout::{FORWARDED_FRAMES, FORWARDED_LARGE_BUFFERS};
use crate::shared_state::SharedState;

const RECORD_BYTES: u32 = size_of::<EventRecord>() as u32;

/// Where the payload starts in a buffer that the router fills itself. Nodes know from this which messages fit a frame.
pub(crate) const EVENT_HEADROOM: u32 = 96;

/// Every offset that is written comes from this pool or from a backend that it supplied, and never from a client or a
/// node. A write that fails is therefore a bug in the router, and going on would show a node some older event.
const OUTSIDE_MEMORY: &str = "a buffer lies within the frame memory";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BufferSize {
    Frame,
    Large,
}

impl BufferSize {
    /// The size that the router needs for a payload that it writes itself.
    pub(crate) fn for_payload(len: u32) -> Self {
        if EVENT_HEADROOM + len > FRAME_BYTES { Self::Large } else { Self::Frame }
    }
}

/// The one handle to a buffer that is neither free nor lent. Whatever takes the buffer consumes the handle.
#[must_use = "a buffer that is neither lent, queued nor put back is lost"]
pub(crate) struct Buffer {
    /// Where the buffer's [`EventRecord`] goes. The payload follows that directly.
    record: u32,
    size: BufferSize,
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn record(&self) -> u32 {
        self.record
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> BufferSize {
        self.size
    }

    /// Where a packet's [`PacketInfo`] goes.
    #[inline(always)]
    pub(crate) fn packet_info(&self) -> u32 {
        self.record - size_of::<PacketInfo>() as u32
    }

    /// Where the payload starts.
    pub(crate) fn payload(&self) -> u32 {
        self.record + RECORD_BYTES
    }

    /// Where the buffer starts. The bytes from here up to the record are free for the router's own use.
    pub(crate) fn start(&self) -> u32 {
        start_of(self.record)
    }
}

/// Proof that a received packet's buffer has been [claimed](FramePool::claim).
///
/// Claiming is the last thing that is done with a packet. Whoever claims one consumes its handle and returns this, and
/// never an error, because an error has the packet's buffer put back.
pub(crate) struct Claimed(());

/// The offsets of a loop's empty buffers. A backend takes from the ends of these lists.
pub struct FreeBuffers<'a> {
    /// The 2 KiB frames.
    pub frames: &'a mut Vec<u32>,
    /// The 16 KiB buffers, for datagrams that do not fit a frame.
    pub large: &'a mut Vec<u32>,
}

pub(crate) struct FramePool<'a> {
    memory: Memory<'a>,
    frames: FreeList,
    large: FreeList,
    banks: Banks,
    /// Where the queue frames end, and the other frames start.
    first_frame: u32,
    first_large_buffer: u32,
}

impl<'a> FramePool<'a> {
    /// A pool that has the whole share of one loop.
    pub(crate) fn new(shared: &SharedState, loop_index: u8, memory: Memory<'a>) -> Result<Self, shm_ring::Error> {
        let SharedState { layout, loop_links, .. } = shared;
        assert!(memory.len() >= layout.frame_memory_bytes(), "the frame memory is smaller than its layout");
        let first_large_buffer = layout.first_large_buffer();
        let share = |first: u32, count: u32, bytes: u32| {
            (0..count).map(move |number| first + (u32::from(loop_index) * count + number) * bytes)
        };
        let frames = share(layout.first_frame(), layout.loop_frames, FRAME_BYTES);
        let large = share(first_large_buffer, layout.loop_large_buffers, LARGE_BYTES);
        Ok(Self {
            memory,
            frames: FreeList::new(frames, FORWARDED_FRAMES, layout.loops, loop_links.spare_frames())?,
            large: FreeList::new(large, FORWARDED_LARGE_BUFFERS, layout.loops, loop_links.spare_large_buffers())?,
            banks: Banks::new(layout, loop_index),
            first_frame: layout.first_frame(),
            first_large_buffer,
        })
    }

    #[inline(always)]
    pub(crate) fn memory(&self) -> Memory<'a> {
        self.memory
    }

    #[inline]
    pub(crate) fn free_buffers(&mut self) -> FreeBuffers<'_> {
        FreeBuffers { frames: &mut self.frames.free, large: &mut self.large.free }
    }

    #[inline]
    pub(super) fn banks(&mut self) -> &mut Banks {
        &mut self.banks
    }

    /// Copies some bytes of a queue frame to the same place in a frame that is no queue's, and frees the queue frame. Bytes
    /// that are in any other buffer stay where they are, and so do all if no frame is free.
    #[cold]
    pub(crate) fn move_out_of_bank(&mut self, bytes: &mut Span) {
        if self.is_in_bank(bytes.offset)
            && let Some(frame) = self.frames.free.pop()
        {
            let offset = frame + bytes.offset % FRAME_BYTES;
            self.copy(*bytes, offset);
            self.banks.put(start_of(std::mem::replace(&mut bytes.offset, offset)));
        }
    }

    /// Whether this offset is in a queue frame.
    #[inline(always)]
    pub(crate) fn is_in_bank(&self, offset: u32) -> bool {
        offset < self.first_frame
    }

    /// The size of the buffer that holds this offset.
    #[inline(always)]
    pub(crate) fn size_at(&self, offset: u32) -> BufferSize {
        if offset >= self.first_large_buffer { BufferSize::Large } else { BufferSize::Frame }
    }

    pub(crate) fn has_free_frames(&self, count: u32) -> bool {
        self.frames.free.len() >= count as usize
    }

    /// Takes an empty buffer, for an event that the router writes itself.
    ///
    /// Its [`PacketInfo`] is cleared, because that is copied to an isolated node whether or not the event has one.
    pub(crate) fn take(&mut self, size: BufferSize) -> Option<Buffer> {
        let start = self.list(size).free.pop()?;
        let buffer = Buffer { record: start + EVENT_HEADROOM - RECORD_BYTES, size };
        self.write(buffer.packet_info(), PacketInfo::zeroed());
        Some(buffer)
    }

    /// Makes the handle to the buffer of a received payload. Every backend leaves room for a record before the payload,
    /// in headers that have been read or in headroom.
    #[inline(always)]
    pub(crate) fn claim(&self, payload: Span) -> (Buffer, Claimed) {
        (Buffer { record: payload.offset - RECORD_BYTES, size: self.size_at(payload.offset) }, Claimed(()))
    }

    /// Makes the handle to a buffer that has none: one that a ledger or a queue kept by the offset of its record, or a
    /// frame that holds no sound packet.
    pub(crate) fn buffer_at(&self, record: u32) -> Buffer {
        Buffer { record, size: self.size_at(record) }
    }

    #[inline]
    pub(crate) fn put(&mut self, buffer: Buffer) {
        if self.is_in_bank(buffer.record) {
            self.banks.put(buffer.start());
        } else {
            self.list(buffer.size).free.push(buffer.start());
        }
    }

    /// Takes back many buffers by the offsets of their records. None of them may be large.
    #[inline]
    pub(crate) fn put_frames(&mut self, records: &[u32]) {
        if let Some(bank) = self.banks.holding_all(records) {
            bank.extend(records.iter().copied().map(start_of));
        } else {
            for &record in records {
                self.put(Buffer { record, size: BufferSize::Frame });
            }
        }
    }

    /// Writes a value into one of this pool's buffers.
    #[inline(always)]
    pub(crate) fn write<T: Pod>(&self, offset: u32, value: T) {
        self.memory.write(offset, value).expect(OUTSIDE_MEMORY);
    }

    /// Reads back a value that was [written](Self::write).
    pub(crate) fn read<T: Pod>(&self, offset: u32) -> T {
        self.memory.read(offset).expect(OUTSIDE_MEMORY)
    }

    /// Copies bytes of a buffer, or of a node's send area whose bounds have been checked, into one of this pool's buffers.
    pub(crate) fn copy(&self, from: Span, to: u32) {
        self.memory.copy(from.offset, to, from.len).expect(OUTSIDE_MEMORY);
    }

    /// Whether this loop may pass one more buffer to another loop before it has been paid back.
    pub(crate) fn can_give(&self, size: BufferSize) -> bool {
        let list = if size == BufferSize::Large { &self.large } else { &self.frames };
        list.surplus > -list.max_debt
    }

    /// Notes that a buffer has gone to another loop, which now owes an empty one.
    pub(crate) fn given(&mut self, buffer: Buffer) {
        self.list(buffer.size).surplus -= 1;
    }

    /// Notes that the buffer at this offset has come from another loop, which is now owed an empty one.
    pub(crate) fn received(&mut self, offset: u32) {
        self.list(self.size_at(offset)).surplus += 1;
    }

    /// Pays the other loops the empty buffers that this one owes, and collects those that it is owed.
    #[inline]
    pub(crate) fn rebalance(&mut self) {
        self.frames.rebalance();
        self.large.rebalance();
    }

    /// How many buffers of this loop's share it has in hand, or is owed. It is negative while it owes more than it has.
    pub(crate) fn unused(&self) -> i64 {
        self.frames.unused() + self.large.unused() + self.banks.unused() as i64
    }

    #[inline(always)]
    fn list(&mut self, size: BufferSize) -> &mut FreeList {
        match size {
            BufferSize::Frame => &mut self.frames,
            BufferSize::Large => &mut self.large,
        }
    }
}

/// The start of the buffer whose first 2 KiB hold this offset.
#[inline(always)]
fn start_of(offset: u32) -> u32 {
    offset & !(FRAME_BYTES - 1)
}

/// The empty buffers of one size.
struct FreeList {
    /// A stack, so that the next buffer to be used is the likeliest to be in cache.
    free: Vec<u32>,
    /// How many more than its share this loop has, through packets forwarded between loops.
    surplus: i32,
    /// How far below its share this loop may go.
    max_debt: i32,
    give_spare: Producer,
    take_spare: Consumer,
}

impl FreeList {
    fn new(
        share: impl DoubleEndedIterator<Item = u32> + ExactSizeIterator,
        max_debt: u32,
        loops: u32,
        spares: &Ring,
    ) -> Result<Self, shm_ring::Error> {
        // A loop can briefly hold, besides its own share, all that the others have forwarded to it.
        let mut free = Vec::with_capacity(share.len() + (loops * max_debt) as usize);
        free.extend(share.rev());
        Ok(Self {
            free,
            surplus: 0,
            max_debt: max_debt as i32,
            give_spare: spares.producer()?,
            take_spare: spares.consumer()?,
        })
    }

    #[inline]
    fn rebalance(&mut self) {
        while self.surplus > 0
            && let Some(&start) = self.free.last()
            && self.give_spare.push_batch_quietly(&[start]) == Ok(1)
        {
            self.free.pop();
            self.surplus -= 1;
        }
        while self.surplus < 0
            && let Ok(Some(start)) = self.take_spare.pop()
        {
            self.free.push(start);
            self.surplus += 1;
        }
    }

    fn unused(&self) -> i64 {
        self.free.len() as i64 - i64::from(self.surplus)
    }
}
