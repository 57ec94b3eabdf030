//! An isolated node's own receive area, into which its events are copied as they are published.
//!
//! Each lane has a part of the area, divided into *blocks*. Events are packed into one block until the next does not
//! fit. A block is free again once the node has released its last event, and the block that was freed last is used
//! first, so a node that keeps up uses only a few blocks, which stay in cache.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;

use net64_abi::memory::Memory;
use net64_abi::packet::LARGE_BYTES;
use net64_abi::record::{EventRecord, PacketInfo};
use shm_ring::Segment;

use crate::layout::Layout;

const BLOCK_BYTES: u32 = LARGE_BYTES;
const INFO_BYTES: u32 = size_of::<PacketInfo>() as u32;
const RECORD_BYTES: u32 = size_of::<EventRecord>() as u32;

/// Each event starts a cache line, so that the router never writes a line that the node is reading.
const EVENT_ALIGN: u32 = 64;

/// One lane's part of an isolated node's receive area.
pub(crate) struct OwnArea {
    /// The whole area. The router only writes to it.
    segment: Segment,
    /// Where the block that is being filled starts, and how much of it is used.
    block: u32,
    used: u32,
    /// The blocks that have been filled and not yet released, oldest first. It never grows.
    filled: VecDeque<FilledBlock>,
    /// The starts of the free blocks. It never grows.
    free: Vec<u32>,
}

struct FilledBlock {
    start: u32,
    /// The number of the first event that is in a later block.
    next_event: u64,
}

impl OwnArea {
    pub(crate) fn new(segment: &Segment, layout: &Layout, lane: u32) -> Self {
        let blocks = layout.own_area_blocks();
        let first = lane * blocks * BLOCK_BYTES;
        let mut free = Vec::with_capacity(blocks as usize);
        free.extend((1..blocks).rev().map(|number| first + number * BLOCK_BYTES));
        Self { segment: segment.clone(), block: first, used: 0, filled: VecDeque::with_capacity(blocks as usize), free }
    }

    /// Frees the blocks that hold only events with numbers below `released`.
    pub(super) fn release_below(&mut self, released: u64) {
        while let Some(block) = self.filled.pop_front_if(|block| block.next_event <= released) {
            self.free.push(block.start);
        }
    }

    /// Copies the event whose record is at `record` in `frames`, and returns where its record is in this area. `number`
    /// is its number in the inbox.
    ///
    /// Only the event's own bytes are copied: its [`PacketInfo`], its record and its payload. The area has room for the
    /// node's whole quota, so this never returns `None` for an event that was lent.
    #[inline]
    pub(super) fn copy_event(&mut self, frames: Memory<'_>, record: u32, number: u64) -> Option<u32> {
        let EventRecord { len, .. } = frames.read(record)?;
        let event = frames.slice(record.checked_sub(INFO_BYTES)?, INFO_BYTES + RECORD_BYTES + u32::from(len))?;
        let start = self.allocate(event.len(), number)?;
        self.memory()?.write_memory(start, event)?;
        Some(start + INFO_BYTES)
    }

    /// Returns the start of `len` free bytes, for the event with this number.
    #[inline]
    fn allocate(&mut self, len: u32, number: u64) -> Option<u32> {
        if self.used + len > BLOCK_BYTES {
            let next = self.free.pop()?;
            self.filled.push_back(FilledBlock { start: self.block, next_event: number });
            self.block = next;
            self.used = 0;
        }
        let start = self.block + self.used;
        self.used += len.next_multiple_of(EVENT_ALIGN);
        Some(start)
    }

    #[inline]
    fn memory(&self) -> Option<Memory<'_>> {
        let start = NonNull::new(self.segment.as_ptr())?;
        let len = self.segment.len().try_into().ok()?;
        // SAFETY: the segment is mapped writable for as long as `self` lives, and nothing makes a reference into it.
        // Each lane writes only its own blocks, so no two threads touch the same bytes.
        Some(unsafe { Memory::from_raw(start, len) })
    }
}
