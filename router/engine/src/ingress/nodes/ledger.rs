//! The router's own record of the buffers that it has lent to a node, which the node cannot touch.

use std::collections::VecDeque;

use net64_abi::memory::Memory;
use shm_ring::Producer;

use super::own_area::OwnArea;
use crate::ingress::frame_pool::{Buffer, BufferSize, FramePool};
use crate::layout::Layout;
use crate::shared_words::Corrupt;

/// How many of an isolated node's events are copied before they are pushed to its ring.
const COPY_BATCH: usize = 64;

/// Entries are numbered from zero in the order in which they are lent, and come back in that order.
pub(super) struct Ledger {
    /// The offset of each lent entry's record, by its number modulo the length, which is a power of two.
    records: Box<[u32]>,
    mask: u64,
    /// The running counts of entries. Always `released <= published <= lent`.
    released: u64,
    published: u64,
    lent: u64,
    /// How many of the `lent` entries were not clients' packets.
    events_lent: u64,
    /// How many of the held entries are not notices of closed sessions.
    backlog: u32,
    large_held: u32,
    /// The notices of closed sessions that the node holds, oldest first. It never grows.
    notices: VecDeque<Notice>,
}

struct Notice {
    number: u64,
    /// The index of the closed session, which is free again once the node has released the notice.
    session: u32,
}

impl Ledger {
    pub(super) fn new(layout: &Layout) -> Self {
        Self {
            records: vec![0; layout.inbox_entries() as usize].into(),
            mask: u64::from(layout.inbox_entries()) - 1,
            released: 0,
            published: 0,
            lent: 0,
            events_lent: 0,
            backlog: 0,
            large_held: 0,
            notices: VecDeque::with_capacity(layout.lane_notices as usize),
        }
    }

    /// How many entries the node has released, which is the number of the oldest that it holds.
    pub(super) fn released(&self) -> u64 {
        self.released
    }

    /// How many of its clients' packets the node has been lent in all.
    pub(super) fn packets_lent(&self) -> u64 {
        self.lent - self.events_lent
    }

    /// How many buffers the node holds.
    #[inline(always)]
    pub(super) fn held(&self) -> u32 {
        (self.lent - self.released) as u32
    }

    /// How many of the held buffers are large.
    #[inline(always)]
    pub(super) fn large_held(&self) -> u32 {
        self.large_held
    }

    /// How many of the held buffers are notices of closed sessions.
    #[inline(always)]
    pub(super) fn notices_held(&self) -> u32 {
        self.notices.len() as u32
    }

    /// How many of the held buffers are not such notices.
    #[inline(always)]
    pub(super) fn backlog(&self) -> u32 {
        self.backlog
    }

    /// The offsets of the records of the entries that the node holds.
    pub(super) fn held_records(&self) -> impl Iterator<Item = u32> {
        (self.released..self.lent).map(|number| self.records[(number & self.mask) as usize])
    }

    /// Whether the node can see any entry that it has not released.
    #[inline]
    pub(super) fn awaits_release(&self) -> bool {
        self.released != self.published
    }

    #[inline(always)]
    pub(super) fn add_packet(&mut self, buffer: Buffer) {
        self.backlog += 1;
        self.append(buffer);
    }

    /// Adds an event that is not a client's packet, and returns its number.
    pub(super) fn add_event(&mut self, buffer: Buffer) -> u64 {
        let number = self.lent;
        self.events_lent += 1;
        self.add_packet(buffer);
        number
    }

    /// Adds the notice that the session with this index has closed.
    pub(super) fn add_notice(&mut self, buffer: Buffer, session: u32) {
        self.notices.push_back(Notice { number: self.lent, session });
        self.events_lent += 1;
        self.append(buffer);
    }

    /// Pushes the entries that are new since the last call to the node's ring. Returns whether there were any.
    #[inline]
    pub(super) fn publish(&mut self, ring: &mut Producer) -> Result<bool, Corrupt> {
        let has_new = self.published < self.lent;
        while self.published < self.lent {
            let run = run_of(&self.records, self.published, self.lent);
            push_all(ring, run)?;
            self.published += run.len() as u64;
        }
        Ok(has_new)
    }

    /// Copies the events that are new since the last call from `frames` to an isolated node's area, and pushes the copies
    /// to its ring. Returns whether there were any.
    #[inline]
    pub(super) fn publish_copies(
        &mut self,
        ring: &mut Producer,
        frames: Memory<'_>,
        area: &mut OwnArea,
    ) -> Result<bool, Corrupt> {
        let has_new = self.published < self.lent;
        while self.published < self.lent {
            self.publish_batch_of_copies(ring, frames, area)?;
        }
        Ok(has_new)
    }

    #[inline(never)]
    fn publish_batch_of_copies(
        &mut self,
        ring: &mut Producer,
        frames: Memory<'_>,
        area: &mut OwnArea,
    ) -> Result<(), Corrupt> {
        area.release_below(self.released);
        let run = run_of(&self.records, self.published, self.lent.min(self.published + COPY_BATCH as u64));
        let mut copies = [0; COPY_BATCH];
        for ((copy, &record), number) in copies.iter_mut().zip(run).zip(self.published..) {
            *copy = area.copy_event(frames, record, number).ok_or(Corrupt)?;
        }
        push_all(ring, &copies[..run.len()])?;
        self.published += run.len() as u64;
        Ok(())
    }

    /// Takes back the entries below `released`, which is the node's own count and so is checked.
    ///
    /// `on_closed` gets the index of each session that the node now knows to be closed.
    #[inline]
    pub(super) fn take_back(
        &mut self,
        released: u64,
        frame_pool: &mut FramePool<'_>,
        on_closed: impl FnMut(u32),
    ) -> Result<(), Corrupt> {
        if !(self.released..=self.published).contains(&released) {
            return Err(Corrupt);
        }
        self.take_back_below(released, frame_pool, on_closed);
        Ok(())
    }

    /// Takes back every entry, from a node that can no longer read any.
    pub(super) fn take_back_all(&mut self, frame_pool: &mut FramePool<'_>, on_closed: impl FnMut(u32)) {
        self.take_back_below(self.lent, frame_pool, on_closed);
    }

    #[inline(always)]
    fn append(&mut self, buffer: Buffer) {
        if buffer.size() == BufferSize::Large {
            self.large_held += 1;
        }
        self.records[(self.lent & self.mask) as usize] = buffer.record();
        self.lent += 1;
    }

    #[inline]
    fn take_back_below(&mut self, end: u64, frame_pool: &mut FramePool<'_>, mut on_closed: impl FnMut(u32)) {
        while self.released < end {
            let run = run_of(&self.records, self.released, end);
            self.released += run.len() as u64;
            if self.large_held == 0 {
                frame_pool.put_frames(run);
                continue;
            }
            for &record in run {
                let buffer = frame_pool.buffer_at(record);
                if buffer.size() == BufferSize::Large {
                    self.large_held -= 1;
                }
                frame_pool.put(buffer);
            }
        }
        while let Some(notice) = self.notices.pop_front_if(|notice| notice.number < end) {
            on_closed(notice.session);
        }
        self.backlog = self.held() - self.notices_held();
    }
}

#[inline]
fn push_all(ring: &mut Producer, mut entries: &[u32]) -> Result<(), Corrupt> {
    while !entries.is_empty() {
        match ring.push_batch_quietly(entries) {
            // The ring has room for all that can be lent, and a correct node releases only what it has popped.
            Ok(0) | Err(_) => return Err(Corrupt),
            Ok(pushed) => entries = &entries[pushed..],
        }
    }
    Ok(())
}

/// The records from number `from` up to `to`, or as many of them as come before the ledger wraps.
#[inline]
fn run_of(records: &[u32], from: u64, to: u64) -> &[u32] {
    let rest = &records[from as usize & (records.len() - 1)..];
    &rest[..rest.len().min((to - from) as usize)]
}
