//! The sending ends of one router's lanes, and the send area behind them.
//!
//! Whatever is sent takes the same steps: *reserve* an entry in a ring and some bytes of the send area, write the
//! bytes, *stage* the entry, and later *flush* the staged entries to the router. This file has those steps, and uses
//! them for decisions and commands. [`datagrams`] uses them for replies to clients, and [`waiting`] has what those do
//! when they find no room.

mod datagrams;
mod frames;
mod ring;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::bytes_of;
use frames::SendFrames;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::lane;
use net64_abi::record::{IpOptions, SendRecord};
use ring::{AUTO_FLUSH_ENTRIES, Purpose, RingOffsets, SendRing};

use crate::areas::SendArea;
use crate::attachment::Attachment;
use crate::{Error, Losses, SendError};

const RECORD_BYTES: u32 = size_of::<SendRecord>() as u32;
const COMMAND_BYTES: u32 = size_of::<Command>() as u32;

/// The payload of a command, in two parts so that a header can go before it without a copy.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    front: &'a [u8],
    back: &'a [u8],
}

impl<'a> Payload<'a> {
    pub(crate) const EMPTY: Self = Self::new(&[]);

    pub(crate) const fn new(bytes: &'a [u8]) -> Self {
        Self::joined(bytes, &[])
    }

    pub(crate) const fn joined(front: &'a [u8], back: &'a [u8]) -> Self {
        Self { front, back }
    }

    pub(crate) fn len(self) -> usize {
        self.front.len() + self.back.len()
    }

    pub(crate) fn parts(self) -> [&'a [u8]; 2] {
        [self.front, self.back]
    }
}

/// The way to one router: an outbox and a ring of commands for each of its receive loops.
pub(crate) struct SendLanes {
    /// This comes before `attachment`, so that the frames are unmapped before the router hears that the node has left.
    area: SendArea,
    attachment: Arc<Attachment>,
    frames: SendFrames,
    /// Each lane's outbox, and then each lane's ring of commands.
    rings: Vec<SendRing>,
    /// For each lane, the barriers in its outbox.
    barriers: Vec<Barriers>,
    /// Records that found even the part of the outbox that is kept for them full. Every later send tries them first.
    deferred_records: VecDeque<DeferredRecord>,
    /// Commands that found their ring full and may not fail. Every later command tries them first.
    deferred_commands: VecDeque<DeferredCommand>,
    /// The [bits](IpOptions::to_bits) of the options that each datagram gets, ready to be joined to a record's kind.
    option_bits: u16,
    next_router_check: Instant,
    /// When another router was first seen to have taken over.
    replaced_at: Option<Instant>,
    /// What the node lost under earlier routers.
    earlier_losses: Box<Losses>,
}

#[derive(Clone, Copy, Default)]
struct Barriers {
    count: u64,
    /// How many entries the outbox had had when the last barrier was added, the barrier included.
    entries_at_last: u64,
}

#[derive(Clone, Copy)]
struct DeferredRecord {
    lane: usize,
    record: SendRecord,
}

struct DeferredCommand {
    lane: usize,
    command: Command,
    payload: Vec<u8>,
}

#[inline]
fn send_record(kind: u16, session: Address, payload_offset: u32, len: usize) -> SendRecord {
    SendRecord { session: session.to_bits(), payload: payload_offset, len: len as u16, kind }
}

impl SendLanes {
    pub(crate) fn new(attachment: Arc<Attachment>, area: SendArea) -> Result<Self, Error> {
        let welcome = attachment.welcome();
        let frames = SendFrames::new(welcome, area.len()).ok_or(Error::Protocol("welcome"))?;
        let outbox =
            RingOffsets { ring: welcome.outbox_offset as usize, doorbell: lane::DOORBELL, completed: lane::COMPLETED };
        let commands = RingOffsets {
            ring: welcome.commands_offset as usize,
            doorbell: lane::COMMAND_BELL,
            completed: lane::COMMANDS_COMPLETED,
        };

        let mut rings = Vec::new();
        for offsets in [outbox, commands] {
            for lane_start in attachment.lane_starts() {
                rings.push(SendRing::open(&attachment, rings.len(), lane_start, offsets, frames.for_new_ring())?);
            }
        }
        Ok(Self {
            area,
            frames,
            rings,
            barriers: vec![Barriers::default(); welcome.lanes as usize],
            deferred_records: VecDeque::with_capacity(AUTO_FLUSH_ENTRIES),
            deferred_commands: VecDeque::new(),
            option_bits: IpOptions::default().to_bits(),
            next_router_check: Instant::now(),
            replaced_at: None,
            earlier_losses: Box::default(),
            attachment,
        })
    }

    #[inline]
    pub(crate) fn attachment(&self) -> &Attachment {
        &self.attachment
    }

    /// The options that a datagram gets if it is queued now.
    #[inline]
    pub(crate) fn options(&self) -> IpOptions {
        IpOptions::from_bits(self.option_bits)
    }

    #[inline]
    pub(crate) fn set_options(&mut self, options: IpOptions) {
        self.option_bits = options.to_bits();
    }

    /// Goes on with the options and the counts of the lanes to the last router.
    pub(crate) fn continue_from(&mut self, last: &Self) {
        self.option_bits = last.option_bits;
        *self.earlier_losses = last.losses();
    }

    pub(crate) fn losses(&self) -> Losses {
        let mut losses = Losses::clone(&self.earlier_losses);
        losses.add_those_of(&self.attachment);
        losses
    }

    pub(crate) fn lane_count(&self) -> usize {
        self.rings.len() / 2
    }

    /// The number of a lane's ring of commands. The number of its outbox is that of the lane.
    fn command_ring(&self, lane: usize) -> usize {
        self.lane_count() + lane
    }

    #[inline]
    pub(crate) fn max_payload(&self) -> usize {
        self.attachment.welcome().max_payload.into()
    }

    #[inline]
    pub(crate) fn check_length(&self, len: usize) -> Result<(), SendError> {
        SendError::check_length(len, self.max_payload())
    }

    /// Queues a [`SendRecord`] of a kind that has no payload. If there is no room, it is deferred.
    pub(crate) fn queue_record(&mut self, lane: usize, kind: u16, session: Address) {
        self.deferred_records.push_back(DeferredRecord { lane, record: send_record(kind, session, 0, 0) });
        self.retry_deferred_records();
    }

    /// Queues the deferred records, and returns whether they all found room.
    pub(crate) fn retry_deferred_records(&mut self) -> bool {
        while let Some(&DeferredRecord { lane, record }) = self.deferred_records.front() {
            let Some(offset) = self.reserve(lane, RECORD_BYTES, Purpose::Decision) else { return false };
            self.write_and_stage(lane, offset, RECORD_BYTES, &[bytes_of(&record)]);
            self.deferred_records.pop_front();
        }
        true
    }

    /// Returns `command`, changed so that the router runs it only after all that the lane's outbox has been given.
    pub(crate) fn after_replies(&mut self, lane: usize, command: Command) -> Command {
        let Barriers { count, entries_at_last } = self.barriers[lane];
        if entries_at_last != self.rings[lane].queued() || !self.deferred_records.is_empty() {
            self.queue_record(lane, SendRecord::BARRIER, Address::from_bits(0));
            self.barriers[lane] = Barriers { count: count + 1, entries_at_last: self.rings[lane].queued() };
        }
        Command { barriers: self.barriers[lane].count, ..command }
    }

    /// Queues a command if there is room, and returns whether there was.
    pub(crate) fn try_queue_command(&mut self, lane: usize, command: Command, payload: Payload<'_>) -> bool {
        self.retry_deferred_commands() && self.stage_command(lane, command, payload, Purpose::Send)
    }

    /// Whether [`try_queue_command`](Self::try_queue_command) will find room for a payload of this length.
    pub(crate) fn has_room_for_command(&mut self, lane: usize, len: usize) -> bool {
        self.retry_deferred_commands()
            && self.reserve(self.command_ring(lane), COMMAND_BYTES + len as u32, Purpose::Send).is_some()
    }

    /// Queues a command. If there is no room, it is deferred.
    pub(crate) fn queue_command(&mut self, lane: usize, command: Command, payload: Payload<'_>) {
        let is_staged = self.retry_deferred_commands() && self.stage_command(lane, command, payload, Purpose::Decision);
        if !is_staged {
            self.deferred_commands.push_back(DeferredCommand { lane, command, payload: payload.parts().concat() });
        }
    }

    /// Queues a command that must follow all that the lane's outbox has been given. If there is no room, it is deferred.
    pub(crate) fn queue_command_after_replies(&mut self, lane: usize, command: Command, payload: Payload<'_>) {
        let command = self.after_replies(lane, command);
        self.queue_command(lane, command, payload);
    }

    /// Queues the deferred commands, and returns whether they all found room.
    fn retry_deferred_commands(&mut self) -> bool {
        while let Some(deferred) = self.deferred_commands.pop_front() {
            let payload = Payload::new(&deferred.payload);
            if !self.stage_command(deferred.lane, deferred.command, payload, Purpose::Decision) {
                self.deferred_commands.push_front(deferred);
                return false;
            }
        }
        true
    }

    fn stage_command(&mut self, lane: usize, command: Command, payload: Payload<'_>, purpose: Purpose) -> bool {
        let ring = self.command_ring(lane);
        let command = Command { len: payload.len() as u16, ..command };
        let len = COMMAND_BYTES + u32::from(command.len);
        let Some(offset) = self.reserve(ring, len, purpose) else { return false };
        self.write_and_stage(ring, offset, len, &[bytes_of(&command), payload.front, payload.back]);
        true
    }

    /// Whether the router has yet to finish with any command.
    pub(crate) fn has_unfinished_commands(&self) -> bool {
        self.rings[self.lane_count()..].iter().any(|ring| !ring.is_finished(&self.attachment))
    }

    /// Wakes each of the router's threads that has yet to finish with an entry, and returns whether there was any.
    #[cfg(target_os = "linux")]
    pub(crate) fn hurry_router(&self) -> bool {
        let unfinished = self.rings.iter().filter(|ring| !ring.is_finished(&self.attachment));
        unfinished.inspect(|ring| ring.ring_doorbell(&self.attachment)).count() > 0
    }

    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred_records.is_empty() || !self.deferred_commands.is_empty()
    }

    /// Finds an entry in a ring and `len` bytes of the send area, and returns their offset. It flushes if it must.
    #[inline]
    fn reserve(&mut self, ring: usize, len: u32, purpose: Purpose) -> Option<u32> {
        self.try_reserve(ring, len, purpose).or_else(|| self.reserve_after_flush(ring, len, purpose))
    }

    /// Finds an entry in a ring and `len` bytes of the send area without flushing, and returns their offset.
    #[inline]
    fn try_reserve(&mut self, ring: usize, len: u32, purpose: Purpose) -> Option<u32> {
        let ring = &mut self.rings[ring];
        if !ring.has_room(purpose) || (purpose == Purpose::Send && self.frames.is_nearly_full()) {
            return None;
        }
        ring.reserve(&mut self.frames, len)
    }

    #[cold]
    fn reserve_after_flush(&mut self, ring: usize, len: u32, purpose: Purpose) -> Option<u32> {
        self.flush_rings();
        self.try_reserve(ring, len, purpose)
    }

    /// Writes `parts` at the start of the last reservation, and stages an entry that uses `len` bytes of it.
    #[inline]
    fn write_and_stage(&mut self, ring: usize, offset: u32, len: u32, parts: &[&[u8]]) {
        let mut position = offset as usize;
        for part in parts {
            if let Some(bytes) = self.area.reserved(position, part.len()) {
                bytes.copy_from_slice(part);
            }
            position += part.len();
        }

        let ring = &mut self.rings[ring];
        ring.commit(&mut self.frames, offset, len);
        if ring.stage(offset) {
            ring.flush(&self.attachment, &mut self.frames);
        }
    }

    /// Hands all that is staged to the router, with as much of what was deferred as finds room.
    pub(crate) fn flush(&mut self) {
        if self.has_deferred() {
            self.retry_deferred_records();
            self.retry_deferred_commands();
        }
        self.flush_rings();
    }

    /// The rings of commands go first, so that a reply is likely to follow the address that was confirmed before it.
    #[inline]
    fn flush_rings(&mut self) {
        for ring in self.rings.iter_mut().rev() {
            if !ring.is_idle() {
                ring.flush(&self.attachment, &mut self.frames);
            }
        }
    }

    /// Wakes the receive loop that runs a lane's commands, if it is asleep.
    pub(crate) fn wake_receive_loop(&self, lane: usize) {
        self.rings[self.command_ring(lane)].wake_reader(&self.attachment);
    }
}
