//! Sending.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use net64_abi::lane::{self, Kept};
use net64_abi::record::SendRecord;
use rustix::net::RecvFlags;
use shm_ring::{Producer, Signal};

use crate::areas::SendArea;
use crate::attachment::{Attachment, ROUTER_CHECK};
use crate::send_frames::{LaneFrames, SendFrames};
use crate::sessions::Open;
use crate::{Error, SendError, Session};

/// A lane is flushed when it has this many entries, so that the router starts on a long run of sends before it ends.
const AUTO_FLUSH: usize = 256;

/// Sends leave a part of the ring and of the frames alone, so that a flood of them does not hold up an accept.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Send,
    Decision,
}

const RECORD_BYTES: u32 = size_of::<SendRecord>() as u32;

/// A node's replies, and its decisions about sessions.
///
/// No call blocks. Each is queued, and takes effect in order after a [`flush`](Self::flush). Dropping the outbox
/// flushes it, and what has been flushed is sent even if the process then exits.
pub struct Outbox {
    /// Before `attachment`, so that the frames are unmapped before the router hears that the node has left.
    area: SendArea,
    attachment: Arc<Attachment>,
    frames: SendFrames,
    lanes: Vec<Lane>,
    /// Accepts and closes that found even their own part of the outbox full, each with its lane. Every later call tries
    /// them first.
    deferred: VecDeque<(usize, SendRecord)>,
    next_router_check: Instant,
}

struct Lane {
    ring: Producer,
    capacity: u64,
    doorbell: Signal,
    completed_at: usize,
    frames: LaneFrames,
    /// Entries not yet pushed.
    staged: Vec<u32>,
    /// Counts of entries: all so far, and those that the router had finished with when we last looked.
    queued: u64,
    completed: u64,
}

impl Lane {
    #[inline]
    fn has_room(&self, purpose: Purpose) -> bool {
        let kept = if purpose == Purpose::Send { self.capacity / 4 } else { 0 };
        self.queued - self.completed + kept < self.capacity
    }

    /// Returns whether it is time to flush.
    #[inline]
    fn stage(&mut self, entry: u32) -> bool {
        self.queued += 1;
        self.staged.push(entry);
        self.staged.len() >= AUTO_FLUSH
    }
}

#[inline]
fn send_record(session: Session, payload: u32, len: usize, kind: u16) -> SendRecord {
    SendRecord { session: session.to_bits(), payload, len: len as u16, kind }
}

impl Outbox {
    pub(crate) fn new(attachment: Arc<Attachment>, area: SendArea) -> Result<Self, Error> {
        let frames = SendFrames::new(&attachment.welcome, area.len()).ok_or(Error::Protocol("welcome"))?;
        let lane_at = |start: usize| {
            let ring = attachment.ring(start + attachment.welcome.outbox_offset as usize)?;
            Ok(Lane {
                capacity: ring.capacity() as u64,
                ring: ring.producer().map_err(Error::ring)?,
                doorbell: attachment.signal(start + lane::DOORBELL)?,
                completed_at: start + lane::COMPLETED,
                frames: frames.new_lane(),
                staged: Vec::with_capacity(AUTO_FLUSH),
                queued: 0,
                completed: 0,
            })
        };
        let lanes = attachment.lane_starts().map(lane_at).collect::<Result<_, Error>>()?;
        Ok(Self {
            area,
            attachment,
            frames,
            lanes,
            deferred: VecDeque::with_capacity(AUTO_FLUSH),
            next_router_check: Instant::now(),
        })
    }

    /// The largest payload. Those that exceed the MTU leave through the kernel, which fragments them.
    pub fn max_payload(&self) -> usize {
        self.attachment.welcome.max_payload.into()
    }

    /// Queues a copy of `payload` for the session's client.
    #[inline]
    pub fn send(&mut self, session: Session, payload: &[u8]) -> Result<(), SendError> {
        self.send_with(session, payload.len(), |buffer| {
            buffer.copy_from_slice(payload);
            payload.len()
        })
    }

    /// Queues a payload that `write` puts straight into the frame that the NIC will read. It is given `max_len` bytes,
    /// which hold leftovers of earlier sends, and returns how many it filled. Keep `max_len` under about 1,900
    /// where you can: past that it is given a large buffer, and a short payload is then copied to a frame.
    ///
    /// ```no_run
    /// # let (_, mut out) = net64_node::Node::builder().attach()?;
    /// # let (session, positions) = (net64_node::Session::from_bits(0), [1.0_f32; 3]);
    /// out.send_with(session, 1200, |buffer| {
    ///     let fields = buffer.chunks_exact_mut(4).zip(positions);
    ///     fields.map(|(field, position)| field.copy_from_slice(&position.to_le_bytes())).count() * 4
    /// })?;
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    #[inline]
    pub fn send_with(
        &mut self,
        session: Session,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let open = self.look_up(session)?;
        let headroom = self.attachment.welcome.send_headroom;
        // The usual send is for an accepted session, and fits the lane's open frame.
        if !open.pending
            && self.deferred.is_empty()
            && !self.frames.is_nearly_full()
            && max_len <= self.attachment.welcome.max_payload.into()
            && let Some(lane) = self.lanes.get_mut(open.lane)
            && lane.has_room(Purpose::Send)
            && let Some(offset) = lane.frames.in_open_frame(headroom + max_len as u32)
            && let Some(bytes) = self.area.reserved(offset as usize, headroom as usize + max_len)
            && let Some((front, buffer)) = bytes.split_at_mut_checked(headroom as usize)
            && let Some(place) = front.first_chunk_mut::<{ RECORD_BYTES as usize }>()
        {
            let len = write(buffer);
            if len > max_len {
                return Err(SendError::TooLarge { len, max: max_len });
            }
            *place = bytemuck::cast(send_record(session, offset + headroom, len, SendRecord::SEND));
            lane.frames.advance(headroom + len as u32);
            if lane.stage(offset) {
                self.flush_lane(open.lane);
            }
            return Ok(());
        }
        self.send_otherwise(session, open, SendRecord::SEND, max_len, write)
    }

    /// Sends one reply that a pending session's allowance need not cover, because you know that its client is at that
    /// address: it has just returned a server browser's challenge, say. The session stays pending.
    ///
    /// Each port has a budget for such replies, the router's `--vouch-budget`. One that is past it is dropped and counted
    /// by the router, and is no error here.
    pub fn send_vouched(&mut self, session: Session, payload: &[u8]) -> Result<(), SendError> {
        let open = self.look_up(session)?;
        self.send_otherwise(session, open, SendRecord::VOUCH, payload.len(), |buffer| {
            buffer.copy_from_slice(payload);
            payload.len()
        })
    }

    #[inline(never)]
    fn send_otherwise(
        &mut self,
        session: Session,
        open: Open,
        kind: u16,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        if max_len > self.max_payload() {
            return Err(SendError::TooLarge { len: max_len, max: self.max_payload() });
        }
        if !self.deferred.is_empty() && !self.queue_deferred() {
            return Err(SendError::Full);
        }
        let headroom = self.attachment.welcome.send_headroom;
        let Some(mut offset) = self.reserve(open.lane, headroom + max_len as u32, Purpose::Send) else {
            return Err(self.why_full());
        };
        let len = write(self.area.reserved((offset + headroom) as usize, max_len).ok_or(SendError::Full)?);
        if len > max_len {
            return Err(SendError::TooLarge { len, max: max_len });
        }
        if open.pending && !self.attachment.sessions.charge(session.0, len as u16) && kind != SendRecord::VOUCH {
            return Err(SendError::NotAccepted);
        }
        if self.frames.is_large(headroom + max_len as u32) && !self.frames.is_large(headroom + len as u32) {
            offset = self.move_to_frame(open.lane, offset, headroom + len as u32).unwrap_or(offset);
        }
        self.queue(open.lane, offset, headroom + len as u32, send_record(session, offset + headroom, len, kind));
        Ok(())
    }

    /// Declares that the session's client is real. From now on it can be sent any amount, and it stays open until it
    /// falls silent. Accepting twice does nothing, and it never fails for lack of room or of a router.
    pub fn accept(&mut self, session: Session) -> Result<(), SendError> {
        self.follow_inbox();
        let open = self.attachment.sessions.get(session.0).ok_or(SendError::Closed)?;
        if open.pending {
            self.attachment.sessions.accept(session.0);
            self.decide(open.lane, session, SendRecord::ACCEPT);
        }
        Ok(())
    }

    /// Ends the session, after the sends that came before. The client is told nothing, and its next packet opens a new
    /// session. Closing a closed session does nothing, and it never fails for lack of room or of a router.
    pub fn close(&mut self, session: Session) {
        self.follow_inbox();
        if let Some(open) = self.attachment.sessions.get(session.0) {
            self.attachment.sessions.close(session.0);
            self.decide(open.lane, session, SendRecord::CLOSE);
        }
    }

    /// Hands all that is queued to the router. It makes a system call only if the router is asleep. Call it after each
    /// batch or tick.
    pub fn flush(&mut self) {
        self.follow_inbox();
        self.flush_here();
    }

    fn flush_here(&mut self) {
        self.queue_deferred();
        for lane in 0..self.lanes.len() {
            self.flush_lane(lane);
        }
    }

    #[inline]
    fn look_up(&mut self, session: Session) -> Result<Open, SendError> {
        if !self.follow_inbox() {
            return Err(SendError::Detached);
        }
        self.attachment.sessions.get(session.0).ok_or(SendError::Closed)
    }

    /// Moves to the router that the inbox has moved to, if it has. Returns whether there is one.
    #[inline]
    fn follow_inbox(&mut self) -> bool {
        !self.attachment.has_ended() || self.change_router()
    }

    /// A router that has been taken over still sends what it is given. The new one may not have heard of the node's last
    /// accepts and closes, so it is told again of every one that it does not know.
    #[cold]
    fn change_router(&mut self) -> bool {
        while let Some(successor) = self.attachment.take_successor() {
            self.flush_here();
            let (last, next) = (std::mem::replace(self, *successor), self.attachment.clone());
            for Kept { session, lane, accepted } in next.kept() {
                let session = Session::from_bits(session);
                match last.attachment.sessions.get(session.0) {
                    None => {
                        next.sessions.close(session.0);
                        self.decide(lane as usize, session, SendRecord::CLOSE);
                    }
                    Some(Open { pending: false, .. }) if accepted == 0 => {
                        next.sessions.accept(session.0);
                        self.decide(lane as usize, session, SendRecord::ACCEPT);
                    }
                    Some(_) => {}
                }
            }
        }
        !self.attachment.has_ended()
    }

    fn decide(&mut self, lane: usize, session: Session, kind: u16) {
        self.deferred.push_back((lane, SendRecord { session: session.to_bits(), payload: 0, len: 0, kind }));
        self.queue_deferred();
    }

    /// Returns whether they all found room.
    fn queue_deferred(&mut self) -> bool {
        while let Some(&(lane, record)) = self.deferred.front() {
            let Some(offset) = self.reserve(lane, RECORD_BYTES, Purpose::Decision) else { return false };
            self.queue(lane, offset, RECORD_BYTES, record);
            self.deferred.pop_front();
        }
        true
    }

    /// Finds an entry in the lane's ring and `len` bytes of the send area.
    #[inline]
    fn reserve(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        self.try_reserve(lane, len, purpose).or_else(|| self.reserve_after_flush(lane, len, purpose))
    }

    #[inline]
    fn try_reserve(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        let lane = &mut self.lanes[lane];
        let is_full = !lane.has_room(purpose) || (purpose == Purpose::Send && self.frames.is_nearly_full());
        if is_full { None } else { self.frames.reserve(&mut lane.frames, len, lane.queued) }
    }

    #[cold]
    fn reserve_after_flush(&mut self, lane: usize, len: u32, purpose: Purpose) -> Option<u32> {
        for lane in 0..self.lanes.len() {
            self.flush_lane(lane);
        }
        self.try_reserve(lane, len, purpose)
    }

    /// Large buffers are few, so a short payload gives its own back.
    #[cold]
    fn move_to_frame(&mut self, lane: usize, from: u32, len: u32) -> Option<u32> {
        let to = self.try_reserve(lane, len, Purpose::Send)?;
        self.area.copy(from as usize, to as usize, len as usize).map(|()| to)
    }

    /// An outbox also fills when its router has gone, which a node that never receives could not otherwise learn.
    #[cold]
    fn why_full(&mut self) -> SendError {
        let now = Instant::now();
        if now >= self.next_router_check {
            self.next_router_check = now + ROUTER_CHECK;
            // Peeking leaves the router's reason for the inbox to report.
            _ = self.attachment.check_router(RecvFlags::PEEK);
        }
        if self.attachment.has_ended() { SendError::Detached } else { SendError::Full }
    }

    /// Writes the record at the start of the reservation, and stages it.
    #[inline]
    fn queue(&mut self, number: usize, offset: u32, len: u32, record: SendRecord) {
        if let Some(place) = self.area.reserved(offset as usize, RECORD_BYTES as usize) {
            place.copy_from_slice(bytemuck::bytes_of(&record));
        }
        let lane = &mut self.lanes[number];
        self.frames.commit(&mut lane.frames, offset, len, lane.queued);
        if lane.stage(offset) {
            self.flush_lane(number);
        }
    }

    fn flush_lane(&mut self, number: usize) {
        let lane = &mut self.lanes[number];
        if lane.completed == lane.queued {
            return;
        }
        // Before the push: afterwards the router is about to write this count, and would take the line away again.
        if let Some(count) = self.attachment.count(lane.completed_at) {
            lane.completed = count.load(Ordering::Acquire).clamp(lane.completed, lane.queued);
            self.frames.reclaim(&mut lane.frames, lane.completed);
        }
        if !lane.staged.is_empty() {
            // `try_reserve` saw to it that there is room. If the ring is corrupt the router detaches this node.
            let pushed = lane.ring.push_batch_quietly(&lane.staged).unwrap_or(lane.staged.len());
            lane.staged.drain(..pushed);
            lane.doorbell
                .notify_with(|| _ = rustix::io::write(&self.attachment.doorbells[number], &1_u64.to_ne_bytes()));
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.flush();
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("port", &self.attachment.welcome.port).finish_non_exhaustive()
    }
}
