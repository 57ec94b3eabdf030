//! A reply's way from the node into an outbox: for one session, and shared among many.

use bytemuck::bytes_of;
use net64_abi::address::Address;
use net64_abi::control::MAX_LANES;
use net64_abi::memory::prefetch_for_write;
use net64_abi::record::SendRecord;

use super::ring::Purpose;
use super::{RECORD_BYTES, SendLanes, send_record};
use crate::phase::Phase;
use crate::sessions::Status;
use crate::{SendError, Session};

const CACHE_LINE_BYTES: usize = 64;

/// One lane's copy of a payload that is being broadcast.
#[derive(Clone, Copy)]
struct SharedPayload {
    offset: u32,
    len: usize,
    /// How many of the lane's buffers were full before the copy was made.
    full_buffers_before: usize,
}

impl SendLanes {
    /// Queues the datagram that `write` makes, for an open session.
    ///
    /// The usual send is for an accepted session and fits in a frame. That case is handled here, inlined
    /// into the caller. [`send_in_general`](Self::send_in_general) handles every case.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        session: Address,
        status: Status,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let Self { area, attachment, frames, rings, deferred_records, option_bits, .. } = self;
        let headroom = attachment.welcome().send_headroom;
        if status.is(Phase::Accepted)
            && deferred_records.is_empty()
            && !frames.is_nearly_full()
            && max_len <= attachment.welcome().max_payload.into()
            && let Some(ring) = rings.get_mut(status.lane())
            && ring.has_room(Purpose::Send)
            && let Some(offset) = ring.reserve_in_frame(frames, headroom + max_len as u32)
            && let Some(bytes) = area.reserved(offset as usize, headroom as usize + max_len)
            && let Some((headroom_bytes, buffer)) = bytes.split_at_mut_checked(headroom as usize)
            && let Some(record) = headroom_bytes.first_chunk_mut::<{ RECORD_BYTES as usize }>()
        {
            let len = write(buffer);
            SendError::check_length(len, max_len)?;

            *record = bytemuck::cast(send_record(SendRecord::SEND | *option_bits, session, offset + headroom, len));
            ring.frames().advance(headroom + len as u32);
            if ring.stage(offset) {
                ring.flush(attachment, frames);
            }
            return Ok(());
        }
        self.send_in_general(SendRecord::SEND, session, status, max_len, write)
    }

    /// Queues the datagram that `write` makes, in a record of `kind`: [`SendRecord::SEND`] or [`SendRecord::VOUCH`].
    #[inline(never)]
    pub(crate) fn send_in_general(
        &mut self,
        kind: u16,
        session: Address,
        status: Status,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        self.check_length(max_len)?;
        status.phase().check_can_send()?;

        let lane = status.lane();
        let headroom = self.attachment.welcome().send_headroom;
        let reserved = headroom + max_len as u32;
        let mut offset = self.with_room(lane, |lanes| {
            // The datagram must not overtake a decision.
            let is_next = lanes.deferred_records.is_empty() || lanes.retry_deferred_records();
            if is_next { lanes.reserve(lane, reserved, Purpose::Send) } else { None }
        })?;
        let len = write(self.area.reserved((offset + headroom) as usize, max_len).ok_or(SendError::Full)?);
        SendError::check_length(len, max_len)?;

        if status.is(Phase::Pending) {
            let is_covered = self.attachment.sessions().charge(session, len as u16);
            if !is_covered && kind != SendRecord::VOUCH {
                return Err(SendError::NotAccepted);
            }
        }

        // Large buffers are few, so a payload that turned out to be short moves to a frame.
        let used = headroom + len as u32;
        if self.frames.is_large(reserved)
            && !self.frames.is_large(used)
            && let Some(in_frame) = self.try_reserve(lane, used, Purpose::Send)
            && self.area.copy(offset as usize, in_frame as usize, used as usize).is_some()
        {
            offset = in_frame;
        }

        let record = send_record(kind | self.option_bits, session, offset + headroom, len);
        self.write_and_stage(lane, offset, used, &[bytes_of(&record)]);
        Ok(())
    }

    /// Queues one copy of `payload` on each lane, for the sessions at the front of the slice. It removes those sessions,
    /// and returns how many it queued the payload for.
    ///
    /// Closed sessions are skipped. It stops at a session that needs an ordinary send: one that is not simply accepted,
    /// finds no room, or is open but not on any lane, which `is_relayed` says.
    pub(crate) fn share(
        &mut self,
        sessions: &mut &[Session],
        payload: &[u8],
        is_relayed: impl Fn(Session) -> bool,
    ) -> usize {
        let mut copies = [None::<SharedPayload>; MAX_LANES];
        let copies = &mut copies[..self.lane_count().min(MAX_LANES)];
        let mut queued = 0;
        while let Some(first) = sessions.first() {
            let status = match self.attachment.sessions().get(first.0) {
                Some(status) if status.is(Phase::Accepted) => status,
                None if !is_relayed(*first) => {
                    *sessions = &sessions[1..];
                    continue;
                }
                _ => break,
            };
            let Some(copy) = copies.get_mut(status.lane()) else { break };
            if copy.is_none() {
                *copy = self.copy_for_lane(status.lane(), payload);
            }
            let Some(count) = copy.and_then(|copy| self.share_run(sessions, status, copy)) else { break };
            *sessions = &sessions[count..];
            queued += count;
        }

        // A copy must last until the router has finished with the last record that names it.
        for (ring, copy) in self.rings.iter_mut().zip(copies) {
            if let Some(copy) = copy {
                let entries = ring.queued();
                ring.frames().keep_until(copy.full_buffers_before, entries);
            }
        }
        queued
    }

    fn copy_for_lane(&mut self, lane: usize, payload: &[u8]) -> Option<SharedPayload> {
        let full_buffers_before = self.rings[lane].frames().full_buffers();
        let reserved = (payload.len() as u32).max(1);
        let offset = self.try_reserve(lane, reserved, Purpose::Send)?;
        self.area.reserved(offset as usize, payload.len())?.copy_from_slice(payload);
        self.rings[lane].commit(&mut self.frames, offset, reserved);
        Some(SharedPayload { offset, len: payload.len(), full_buffers_before })
    }

    /// Stages a record for each session at the front that has this status, as far as the lane's open frame has room.
    /// Returns how many that was, or `None` if the lane is full.
    #[inline]
    fn share_run(&mut self, sessions: &[Session], status: Status, payload: SharedPayload) -> Option<usize> {
        let start = self.try_reserve(status.lane(), RECORD_BYTES, Purpose::Send)?;
        let ring = &mut self.rings[status.lane()];
        let most = ring.room_for_sends().min((ring.frames().left_in_open_frame() / RECORD_BYTES) as usize);
        let room = self.area.reserved(start as usize, most * RECORD_BYTES as usize)?;

        // The router read these cache lines last, and the stores below would fetch them one after another. Only with a
        // single lane is it known how many the run will need.
        if self.attachment.welcome().lanes == 1 {
            let lines = sessions.len().div_ceil(CACHE_LINE_BYTES / RECORD_BYTES as usize);
            for line in room.chunks(CACHE_LINE_BYTES).take(lines) {
                prefetch_for_write(line.as_ptr());
            }
        }

        let (records, _) = room.as_chunks_mut::<{ RECORD_BYTES as usize }>();
        let kind = SendRecord::SHARE | self.option_bits;
        let mut count = 0;
        for (record, session) in records.iter_mut().zip(sessions) {
            if !self.attachment.sessions().has_status(session.0, status) {
                break;
            }
            *record = bytemuck::cast(send_record(kind, session.0, payload.offset, payload.len));
            count += 1;
        }
        ring.frames().advance(count * RECORD_BYTES);
        ring.stage_all((0..count).map(|number| start + number * RECORD_BYTES));
        Some(count as usize)
    }
}
