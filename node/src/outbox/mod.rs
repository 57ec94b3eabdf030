//! Sending.

mod addresses;
mod broadcast;
mod hand_off;
mod keys;
mod messages;
mod requests;
mod rings;
mod send_frames;

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytemuck::Zeroable;
use messages::Mail;
use net64_abi::command::Command;
use net64_abi::lane::RestoredSession;
use net64_abi::record::SendRecord;
pub(crate) use rings::Rings;
use rings::{Purpose, RECORD_BYTES, send_record};
use rustix::net::RecvFlags;

use crate::acquaintances::Account;
use crate::attachment::{FLUSH_AGAIN, ROUTER_CHECK};
use crate::sessions::{Open, Phase};
use crate::{SendError, Session};

/// A node's replies, its decisions about sessions, and its messages to other nodes.
///
/// No call blocks. Each is queued, and takes effect after a [`flush`](Self::flush), in order for each session. Dropping the
/// outbox flushes it, and what has been flushed is sent even if the process then exits.
pub struct Outbox {
    pub(crate) rings: Rings,
    pub(crate) mail: Mail,
    /// Where a reply to a relayed session is written.
    scratch: Vec<u8>,
    next_router_check: Instant,
    /// If there are several lanes: the peers of the last sessions that were closed, each with its lane.
    closed_lately: VecDeque<(SocketAddr, usize)>,
}

/// A command of this kind about a session.
pub(crate) fn command(kind: u16, session: Session) -> Command {
    Command { kind, session: session.to_bits(), ..Command::zeroed() }
}

impl Outbox {
    pub(crate) fn new(rings: Rings, new_accounts: mpsc::Sender<Arc<Account>>) -> Self {
        Self {
            rings,
            mail: Mail::new(new_accounts),
            scratch: Vec::new(),
            next_router_check: Instant::now(),
            closed_lately: VecDeque::with_capacity(64),
        }
    }

    /// The largest payload. Those that exceed the MTU leave through the kernel, which fragments them.
    pub fn max_payload(&self) -> usize {
        self.rings.attachment.welcome.max_payload.into()
    }

    /// Whether its pool routes by token.
    pub(crate) fn has_tokens(&self) -> bool {
        self.rings.attachment.welcome.token_bytes > 0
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
        let Rings { area, attachment, frames, lanes, deferred, .. } = &mut self.rings;
        let headroom = attachment.welcome.send_headroom;
        // The usual send is for an accepted session, and fits the lane's open frame.
        if open.is(Phase::Accepted)
            && deferred.is_empty()
            && !frames.is_nearly_full()
            && max_len <= attachment.welcome.max_payload.into()
            && let Some(lane) = lanes.get_mut(open.lane())
            && lane.has_room(Purpose::Send)
            && let Some(offset) = lane.frames.in_open_frame(headroom + max_len as u32)
            && let Some(bytes) = area.reserved(offset as usize, headroom as usize + max_len)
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
                self.rings.flush_lane(open.lane());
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
        self.check_length(max_len)?;
        if matches!(open.phase(), Phase::Offered | Phase::Given) {
            return Err(SendError::InHandOff);
        }
        if open.is_relayed() {
            return self.send_relayed(session, max_len, write);
        }
        let rings = &mut self.rings;
        if !rings.deferred.is_empty() && !rings.queue_deferred() {
            return Err(SendError::Full);
        }
        let headroom = rings.attachment.welcome.send_headroom;
        let Some(mut offset) = rings.reserve(open.lane(), headroom + max_len as u32, Purpose::Send) else {
            return Err(self.why_full());
        };
        let len = write(rings.area.reserved((offset + headroom) as usize, max_len).ok_or(SendError::Full)?);
        if len > max_len {
            return Err(SendError::TooLarge { len, max: max_len });
        }
        if open.is(Phase::Pending)
            && !rings.attachment.sessions.charge(session.0, len as u16)
            && kind != SendRecord::VOUCH
        {
            return Err(SendError::NotAccepted);
        }
        // Large buffers are few, so a short payload gives its own back.
        let used = headroom + len as u32;
        if rings.frames.is_large(headroom + max_len as u32)
            && !rings.frames.is_large(used)
            && let Some(frame) = rings.try_reserve(open.lane(), used, Purpose::Send)
            && rings.area.copy(offset as usize, frame as usize, used as usize).is_some()
        {
            offset = frame;
        }
        rings.queue(
            open.lane(),
            offset,
            used,
            &[bytemuck::bytes_of(&send_record(session, offset + headroom, len, kind))],
        );
        Ok(())
    }

    /// Declares that a pending session's client is real, or takes a session that has been [offered](crate::Event::Offered).
    /// From now on it can be sent any amount, and it stays open until it falls silent. Accepting twice does nothing, and it
    /// never fails for lack of room or of a router.
    pub fn accept(&mut self, session: Session) -> Result<(), SendError> {
        self.follow_inbox();
        let sessions = &self.rings.attachment.sessions;
        let is_undecided = |phase| matches!(phase, Phase::Pending | Phase::Offered);
        let was = sessions.advance(session.0, is_undecided, Phase::Accepted).ok_or(SendError::Closed)?;
        match was.phase() {
            Phase::Pending => self.rings.decide(was.lane(), session, SendRecord::ACCEPT),
            Phase::Offered => self.answer_offer(was, command(Command::TAKE, session)),
            _ => {}
        }
        Ok(())
    }

    /// Ends the session, after the sends that came before. The client is told nothing, and its next packet opens a new
    /// session. Closing a closed session does nothing, and it never fails for lack of room or of a router.
    ///
    /// A session that has only been offered to this node is not its own to end, and is [refused](Self::refuse).
    pub fn close(&mut self, session: Session) {
        self.follow_inbox();
        let Some(open) = self.rings.attachment.sessions.get(session.0) else { return };
        match open.phase() {
            Phase::Offered => self.answer_offer(open, command(Command::REFUSE, session)),
            phase if phase.is_leaving() || open.is_relayed() => {
                self.after_replies(open, command(Command::CLOSE, session), [&[], &[]])
            }
            _ => self.rings.decide(open.lane(), session, SendRecord::CLOSE),
        }
        if self.rings.lane_count() > 1 && !open.is_relayed() {
            self.closed_lately.truncate(self.closed_lately.capacity() - 1);
            self.closed_lately.push_front((self.rings.attachment.sessions.peer(session.0), open.lane()));
        }
        self.rings.attachment.sessions.close(session.0);
    }

    /// Hands all that is queued to the router. It makes a system call only if the router is asleep. Call it after each
    /// batch or tick.
    pub fn flush(&mut self) {
        self.follow_inbox();
        if self.rings.attachment.remote.owes_keys() {
            self.tell_keys();
        }
        self.flush_queued();
    }

    #[inline]
    fn flush_queued(&mut self) {
        if self.mail.has_unposted {
            self.mail.post_all(&mut self.rings);
        }
        self.rings.flush();
        // Looking first keeps the line shared with the inbox.
        let (has_backlog, flag) = (self.has_backlog(), &self.rings.attachment.wants_flush);
        if flag.load(Relaxed) != has_backlog {
            flag.store(has_backlog, Relaxed);
        }
    }

    /// Whether anything that cannot fail for lack of room is still waiting for some.
    #[inline]
    fn has_backlog(&self) -> bool {
        self.mail.has_unposted || self.rings.has_deferred()
    }

    #[inline]
    fn look_up(&mut self, session: Session) -> Result<Open, SendError> {
        self.check_attached()?;
        self.rings.attachment.sessions.get(session.0).ok_or(SendError::Closed)
    }

    #[inline]
    fn check_attached(&mut self) -> Result<(), SendError> {
        if self.follow_inbox() { Ok(()) } else { Err(SendError::Detached) }
    }

    #[inline]
    fn check_length(&self, len: usize) -> Result<(), SendError> {
        if len > self.max_payload() { Err(SendError::TooLarge { len, max: self.max_payload() }) } else { Ok(()) }
    }

    /// Moves to the router that the inbox has moved to, if it has. Returns whether there is one.
    #[inline]
    pub(crate) fn follow_inbox(&mut self) -> bool {
        !self.rings.attachment.has_ended() || self.change_router()
    }

    /// A router that has been taken over still sends what it is given. The new one may not have heard of the node's last
    /// accepts and closes, so it is told again of every one that it does not know.
    #[cold]
    fn change_router(&mut self) -> bool {
        while let Some(successor) = self.rings.attachment.take_successor() {
            self.rings.flush();
            self.mail.start_over(&self.rings);
            self.closed_lately.clear();
            let (last, next) = (std::mem::replace(&mut self.rings, *successor), self.rings.attachment.clone());
            for RestoredSession { session, lane, accepted } in next.kept() {
                let session = Session::from_bits(session);
                match last.attachment.sessions.get(session.0) {
                    None => {
                        next.sessions.close(session.0);
                        self.rings.decide(lane as usize, session, SendRecord::CLOSE);
                    }
                    Some(open) if accepted == 0 && !open.is(Phase::Pending) => {
                        next.sessions.advance(session.0, |_| true, Phase::Accepted);
                        self.rings.decide(lane as usize, session, SendRecord::ACCEPT);
                    }
                    Some(_) => {}
                }
            }
        }
        !self.rings.attachment.has_ended()
    }

    /// An outbox also fills when its router has gone, which a node that never receives could not otherwise learn.
    #[cold]
    fn why_full(&mut self) -> SendError {
        let now = Instant::now();
        if now >= self.next_router_check {
            self.next_router_check = now + ROUTER_CHECK;
            // Peeking leaves the router's reason for the inbox to report.
            _ = self.rings.attachment.check_router(RecvFlags::PEEK);
        }
        if self.rings.attachment.has_ended() { SendError::Detached } else { SendError::Full }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let deadline = Instant::now() + ROUTER_CHECK;
        self.flush();
        while self.has_backlog() && Instant::now() < deadline {
            std::thread::sleep(FLUSH_AGAIN);
            self.flush();
        }
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("port", &self.rings.attachment.welcome.port).finish_non_exhaustive()
    }
}
