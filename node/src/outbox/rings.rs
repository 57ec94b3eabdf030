//! The sending ends of one router's lanes, and the send area behind them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use net64_abi::command::Command;
use net64_abi::lane;
use net64_abi::record::SendRecord;
use shm_ring::{Producer, Signal};

use super::send_frames::{LaneFrames, SendFrames};
use crate::areas::SendArea;
use crate::attachment::Attachment;
use crate::{Error, Session};

/// A lane is flushed when it has this many entries, so that the router starts on a long run of sends before it ends.
const AUTO_FLUSH: usize = 256;

pub(super) const RECORD_BYTES: u32 = size_of::<SendRecord>() as u32;
const COMMAND_BYTES: u32 = size_of::<Command>() as u32;

/// Sends leave a part of the ring and of the frames alone, so that a flood of them does not hold up an accept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Send,
    Decision,
}

pub(crate) struct Rings {
    /// Before `attachment`, so that the frames are unmapped before the router hears that the node has left.
    pub(super) area: SendArea,
    pub(crate) attachment: Arc<Attachment>,
    pub(super) frames: SendFrames,
    /// Each lane's outbox, and then each lane's ring of commands.
    pub(super) lanes: Vec<Lane>,
    /// Decisions that found even their own part of the outbox full, each with its lane. Every later call tries them first.
    pub(super) deferred: VecDeque<(usize, SendRecord)>,
    /// The same for commands, with their payloads.
    deferred_commands: VecDeque<(usize, Command, Vec<u8>)>,
}

pub(super) struct Lane {
    ring: Producer,
    capacity: u64,
    doorbell: Signal,
    completed_at: usize,
    pub(super) frames: LaneFrames,
    /// Entries not yet pushed.
    staged: Vec<u32>,
    /// Counts of entries: all so far, and those that the router had finished with when we last looked.
    pub(super) queued: u64,
    completed: u64,
    /// How many barriers there have been, and how many entries as of the last.
    barriers: (u64, u64),
}

impl Lane {
    #[inline]
    pub(super) fn has_room(&self, purpose: Purpose) -> bool {
        let kept = if purpose == Purpose::Send { self.capacity / 4 } else { 0 };
        self.queued - self.completed + kept < self.capacity
    }

    pub(super) fn room_for_sends(&self) -> usize {
        (self.capacity - self.capacity / 4).saturating_sub(self.queued - self.completed) as usize
    }

    #[inline]
    pub(super) fn stage_all(&mut self, entries: impl ExactSizeIterator<Item = u32>) {
        self.queued += entries.len() as u64;
        self.staged.extend(entries);
    }

    /// Returns whether it is time to flush.
    #[inline]
    pub(super) fn stage(&mut self, entry: u32) -> bool {
        self.queued += 1;
        self.staged.push(entry);
        self.staged.len() >= AUTO_FLUSH
    }
}

#[inline]
pub(super) fn send_record(session: Session, payload: u32, len: usize, kind: u16) -> SendRecord {
    SendRecord { session: session.to_bits(), payload, len: len as u16, kind }
}

impl Rings {
    pub(crate) fn new(attachment: Arc<Attachment>, area: SendArea) -> Result<Self, Error> {
        let welcome = &attachment.welcome;
        let frames = SendFrames::new(welcome, area.len()).ok_or(Error::Protocol("welcome"))?;
        let lane_at = |start: usize, [ring, doorbell, completed]: [usize; 3]| {
            let ring = attachment.ring(start + ring)?;
            Ok(Lane {
                capacity: ring.capacity() as u64,
                ring: ring.producer().map_err(Error::ring)?,
                doorbell: attachment.signal(start + doorbell)?,
                completed_at: start + completed,
                frames: frames.new_lane(),
                staged: Vec::with_capacity(ring.capacity()),
                queued: 0,
                completed: 0,
                barriers: (0, 0),
            })
        };
        let outboxes = [welcome.outbox_offset as usize, lane::DOORBELL, lane::COMPLETED];
        let commands = [welcome.commands_offset as usize, lane::COMMAND_BELL, lane::COMMANDS_COMPLETED];
        let all =
            [outboxes, commands].into_iter().flat_map(|it| attachment.lane_starts().map(move |start| (start, it)));
        let lanes = all.map(|(start, offsets)| lane_at(start, offsets)).collect::<Result<_, Error>>()?;
        let deferred = VecDeque::with_capacity(AUTO_FLUSH);
        Ok(Self { area, attachment, frames, lanes, deferred, deferred_commands: VecDeque::new() })
    }

    pub(super) fn lane_count(&self) -> usize {
        self.lanes.len() / 2
    }

    /// Queues a record that has no payload, now or later.
    pub(super) fn decide(&mut self, lane: usize, session: Session, kind: u16) {
        self.deferred.push_back((lane, send_record(session, 0, 0, kind)));
        self.queue_deferred();
    }

    /// Returns whether they all found room.
    pub(super) fn queue_deferred(&mut self) -> bool {
        while let Some(&(lane, record)) = self.deferred.front() {
            let Some(offset) = self.reserve(lane, RECORD_BYTES, Purpose::Decision) else { return false };
            self.queue(lane, offset, RECORD_BYTES, &[bytemuck::bytes_of(&record)]);
            self.deferred.pop_front();
        }
        true
    }

    /// What a command must wait for in order to follow all that the lane's outbox has been given.
    pub(super) fn barrier(&mut self, lane: usize) -> u64 {
        let (count, entries) = self.lanes[lane].barriers;
        if entries != self.lanes[lane].queued || !self.deferred.is_empty() {
            self.decide(lane, Session::from_bits(0), SendRecord::BARRIER);
            self.lanes[lane].barriers = (count + 1, self.lanes[lane].queued);
        }
        self.lanes[lane].barriers.0
    }

    /// Queues a command if there is room, and returns whether there was.
    pub(super) fn try_command(&mut self, lane: usize, command: Command, payload: &[&[u8]; 2]) -> bool {
        self.queue_deferred_commands() && self.place_command(lane, command, payload, Purpose::Send)
    }

    /// Whether [`try_command`](Self::try_command) will find room for a payload of this length.
    pub(super) fn has_room_for_command(&mut self, lane: usize, len: usize) -> bool {
        self.queue_deferred_commands()
            && self.reserve(self.lane_count() + lane, COMMAND_BYTES + len as u32, Purpose::Send).is_some()
    }

    #[inline]
    pub(super) fn has_deferred(&self) -> bool {
        !(self.deferred.is_empty() && self.deferred_commands.is_empty())
    }

    /// Queues a command, now or later.
    pub(super) fn command(&mut self, lane: usize, command: Command, payload: &[&[u8]; 2]) {
        if !(self.queue_deferred_commands() && self.place_command(lane, command, payload, Purpose::Decision)) {
            self.deferred_commands.push_back((lane, command, payload.concat()));
        }
    }

    fn queue_deferred_commands(&mut self) -> bool {
        while let Some((lane, command, payload)) = self.deferred_commands.pop_front() {
            if !self.place_command(lane, command, &[&payload, &[]], Purpose::Decision) {
                self.deferred_commands.push_front((lane, command, payload));
                return false;
            }
        }
        true
    }

    fn place_command(&mut self, lane: usize, command: Command, [front, back]: &[&[u8]; 2], purpose: Purpose) -> bool {
        let (ring, len) = (self.lane_count() + lane, (front.len() + back.len()) as u16);
        let (command, bytes) = (Command { len, ..command }, COMMAND_BYTES + u32::from(len));
        let offset = self.reserve(ring, bytes, purpose);
        offset
            .inspect(|&offset| self.queue(ring, offset, bytes, &[bytemuck::bytes_of(&command), front, back]))
            .is_some()
    }

    /// Finds an entry in a ring and `len` bytes of the send area.
    #[inline]
    pub(super) fn reserve(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        self.try_reserve(lane, len, purpose).or_else(|| self.reserve_after_flush(lane, len, purpose))
    }

    #[inline]
    pub(super) fn try_reserve(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        let lane = &mut self.lanes[lane];
        let is_full = !lane.has_room(purpose) || (purpose == Purpose::Send && self.frames.is_nearly_full());
        if is_full { None } else { self.frames.reserve(&mut lane.frames, len, lane.queued) }
    }

    #[cold]
    fn reserve_after_flush(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        self.flush_lanes();
        self.try_reserve(lane, len, purpose)
    }

    /// Writes `parts` at the start of the reservation, and stages it.
    #[inline]
    pub(super) fn queue(&mut self, number: usize, offset: u32, len: u32, parts: &[&[u8]]) {
        let mut at = offset as usize;
        for part in parts {
            self.area.reserved(at, part.len()).into_iter().for_each(|place| place.copy_from_slice(part));
            at += part.len();
        }
        let lane = &mut self.lanes[number];
        self.frames.commit(&mut lane.frames, offset, len, lane.queued);
        if lane.stage(offset) {
            self.flush_lane(number);
        }
    }

    pub(super) fn flush(&mut self) {
        if self.has_deferred() {
            self.queue_deferred();
            self.queue_deferred_commands();
        }
        self.flush_lanes();
    }

    /// Commands first, so that a reply is likely to follow the address that was confirmed before it.
    #[inline]
    pub(super) fn flush_lanes(&mut self) {
        for number in (0..self.lanes.len()).rev() {
            if self.lanes[number].completed != self.lanes[number].queued {
                self.flush_lane(number);
            }
        }
    }

    pub(super) fn flush_lane(&mut self, number: usize) {
        let lane = &mut self.lanes[number];
        // Before the push: afterwards the router is about to write this count, and would take the line away again.
        if let Some(count) = self.attachment.count(lane.completed_at) {
            lane.completed = count.load(Ordering::Acquire).clamp(lane.completed, lane.queued);
            self.frames.reclaim(&mut lane.frames, lane.completed);
        }
        if !lane.staged.is_empty() {
            // `try_reserve` saw to it that there is room. If the ring is corrupt the router detaches this node.
            let pushed = lane.ring.push_batch_quietly(&lane.staged).unwrap_or(lane.staged.len());
            lane.staged.drain(..pushed);
            self.ring_doorbell(number);
        }
    }

    #[inline]
    pub(super) fn ring_doorbell(&self, number: usize) {
        let write = || _ = rustix::io::write(&self.attachment.doorbells[number], &1_u64.to_ne_bytes());
        self.lanes[number].doorbell.notify_with(write);
    }
}
