//! The router's end of a node's inbox: whether there is room, lending, and taking back.

use std::hint::cold_path;

use net64_abi::memory::Memory;
use shm_ring::Producer;

use super::ledger::Ledger;
use super::overload::{Overload, Progress};
use super::own_area::OwnArea;
use super::parts::{MAX_PARTS, is_early_part, lend_in_parts};
use super::quota::{Quota, Reservation};
use crate::counters::DropReason;
use crate::ingress::frame_pool::{Buffer, BufferSize, FramePool};
use crate::layout::{Layout, NodeSlot};
use crate::loss_table::LossTable;
use crate::policy::{Limit, PoolPolicy};
use crate::shared_words::{Corrupt, LaneWord};
use crate::time::{Nanos, SECOND, has_timed_out, timeout_ns};
use crate::waker::Waker;

/// For how long after a player's packet has found no room the quota counts as contended.
const CONTENTION_TIME: Nanos = 60 * SECOND;

/// The parts of a node's segment that make up one inbox.
pub(crate) struct InboxParts {
    pub(crate) ring: Producer,
    /// The node's count of the entries that it has released.
    pub(crate) released: LaneWord,
    /// The node's count of the packets that it has skipped as stale.
    pub(crate) stale: LaneWord,
    /// For how long the node lets its packets collect, in nanoseconds.
    pub(crate) max_batch_delay: LaneWord,
    /// Whether the node can join the parts of a packet.
    pub(crate) joins_parts: LaneWord,
    pub(crate) losses: LossTable,
    pub(crate) waker: Waker,
    /// Where the node reads its events, if it is isolated.
    pub(crate) own_area: Option<Box<OwnArea>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LaneState {
    Serving,
    /// The lane was found corrupt, and the daemon has yet to be told.
    Corrupt,
    /// The node gets no new sessions and no more packets. The buffers that it holds are still its own.
    Withdrawn,
}

pub(crate) struct InboxWriter {
    state: LaneState,
    ledger: Ledger,
    quota: Quota,
    overload: Overload,
    shared: InboxParts,
    /// How much of the node's count of stale packets has been added to the loop's counters.
    stale_counted: u64,
    /// Since when the node has held buffers and released none, as far as [`review`](Self::review) has seen.
    holding_since: Option<Nanos>,
    /// When [`review`](Self::review) last found the node stalled.
    last_stalled: Nanos,
    /// Until when the node's players are kept all of their part of the quota.
    contended_until: Nanos,
    /// How many established sessions the lane had when they were last counted.
    established_sessions: u32,
    /// The backlog from which [`Room::is_short`].
    short_backlog: u32,
}

/// Proof that an inbox has room for one more buffer. Dropping it changes nothing.
pub(crate) struct Room<'a>(&'a mut InboxWriter);

impl Room<'_> {
    /// Whether the node is overloaded, or has only the part of its quota left that is kept for established sessions.
    #[inline(always)]
    pub(crate) fn is_short(&self) -> bool {
        self.0.ledger.backlog() >= self.0.short_backlog
    }

    pub(crate) fn established_sessions(&self) -> u32 {
        self.0.established_sessions
    }

    /// Checks that the room is not kept for established sessions.
    pub(crate) fn check_spare(&mut self) -> Result<(), DropReason> {
        if self.0.established_sessions == 0 || self.0.quota.has_room_for_pending(&self.0.ledger) {
            return Ok(());
        }
        self.0.overload.note_refusal();
        Err(DropReason::NodeFull)
    }

    /// Whether the node is so overloaded that each session must keep to its share.
    #[inline(always)]
    pub(crate) fn is_rationed(&self) -> bool {
        self.0.overload.shares_apply(self.0.ledger.backlog())
    }

    /// Charges one of `sessions` accepted sessions for a packet, while the room [is rationed](Self::is_rationed).
    /// Returns the session's new `next_allowed_ns`, or `None` if it has had its share.
    #[inline(always)]
    pub(crate) fn charge_share(&mut self, next_allowed_ns: Nanos, sessions: u32, now: Nanos) -> Option<Nanos> {
        self.0.overload.charge_accepted(next_allowed_ns, sessions, self.0.ledger.backlog(), now)
    }

    /// Lends a client's packet, whose record has been written.
    #[inline(always)]
    pub(crate) fn lend_packet(self, frame_pool: &mut FramePool<'_>, buffer: Buffer) {
        match buffer.size() {
            BufferSize::Frame => self.0.ledger.add_packet(buffer),
            BufferSize::Large => self.0.lend_large_packet(frame_pool, buffer),
        }
    }

    /// Lends any other event, and returns its number in the inbox.
    pub(crate) fn lend_event(self, buffer: Buffer) -> u64 {
        self.0.ledger.add_event(buffer)
    }

    /// Keeps the room for a buffer that will be lent later.
    pub(super) fn reserve(self, buffer: Buffer) -> Reservation {
        self.0.quota.reserve(buffer)
    }
}

/// Proof that an inbox has room for one more notice of a closed session. Notices have a quota of their own.
pub(crate) struct NoticeRoom<'a>(&'a mut Ledger);

impl NoticeRoom<'_> {
    /// Lends the notice that the session with this index has closed.
    pub(crate) fn lend(self, buffer: Buffer, session: u32) {
        self.0.add_notice(buffer, session);
    }
}

impl InboxWriter {
    pub(super) fn new(layout: &Layout, node: NodeSlot, shared: InboxParts) -> Self {
        Self {
            state: LaneState::Serving,
            ledger: Ledger::new(layout),
            quota: Quota::new(layout, node),
            overload: Overload::default(),
            shared,
            stale_counted: 0,
            holding_since: None,
            last_stalled: 0,
            contended_until: 0,
            established_sessions: 0,
            short_backlog: u32::MAX,
        }
    }

    /// Whether the node is neither leaving nor corrupt.
    #[inline(always)]
    pub(crate) fn is_serving(&self) -> bool {
        self.state == LaneState::Serving
    }

    /// Lends the node nothing more.
    pub(crate) fn withdraw(&mut self) {
        self.state = LaneState::Withdrawn;
    }

    /// Lends the node nothing more, and has the next [`publish`](Self::publish) report it.
    pub(crate) fn mark_corrupt(&mut self) {
        self.state = LaneState::Corrupt;
    }

    /// Checks that the node can take a buffer now.
    #[inline(always)]
    pub(crate) fn check_room(&self, size: BufferSize) -> Result<(), DropReason> {
        if !self.is_serving() {
            return Err(DropReason::NodeLeft);
        }
        self.quota.check(&self.ledger, size)
    }

    /// Checks that the node can take a packet now, whole or in parts.
    #[inline(always)]
    fn check_room_for_packet(&self, size: BufferSize) -> Result<(), DropReason> {
        match self.check_room(size) {
            Err(DropReason::NoLargeBuffer) => self.check_room_for_parts(),
            outcome => outcome,
        }
    }

    #[cold]
    fn check_room_for_parts(&self) -> Result<(), DropReason> {
        if self.shared.joins_parts.load() == 0 {
            return Err(DropReason::NoLargeBuffer);
        }
        if self.quota.has_room_for_frames(&self.ledger, MAX_PARTS) { Ok(()) } else { Err(DropReason::NodeFull) }
    }

    /// Lends a large packet in its own buffer if the quota allows that, and otherwise in parts.
    #[inline(never)]
    fn lend_large_packet(&mut self, frame_pool: &mut FramePool<'_>, buffer: Buffer) {
        // The pool lacks frames for its nodes' quotas only while it waits for those of a device that has gone.
        if self.quota.check(&self.ledger, BufferSize::Large).is_ok() || !frame_pool.has_free_frames(MAX_PARTS) {
            self.ledger.add_packet(buffer);
        } else {
            lend_in_parts(&mut self.ledger, frame_pool, buffer);
        }
    }

    /// Checks that the node can take a packet of a session that is not accepted.
    pub(crate) fn check_room_for_pending(&self, size: BufferSize) -> Result<(), DropReason> {
        self.check_room_for_packet(size)?;
        if self.quota.has_room_for_pending(&self.ledger) { Ok(()) } else { Err(DropReason::NodeFull) }
    }

    /// Checks that the node can take an event from an untrusted node.
    pub(crate) fn check_room_for_untrusted(&self, size: BufferSize) -> Result<(), DropReason> {
        self.check_room(size)?;
        if !self.quota.has_room_for_untrusted(&self.ledger) {
            return Err(DropReason::NodeFull);
        }
        let has_room = size == BufferSize::Frame || self.quota.has_large_room_for_untrusted(&self.ledger);
        if has_room { Ok(()) } else { Err(DropReason::NoLargeBuffer) }
    }

    /// Finds room for an event that is not a packet.
    pub(crate) fn room(&mut self, size: BufferSize) -> Result<Room<'_>, DropReason> {
        self.check_room(size)?;
        Ok(Room(self))
    }

    /// Finds room for a packet of an accepted session. A full inbox counts towards an overload.
    #[inline(always)]
    pub(crate) fn room_for_accepted(&mut self, size: BufferSize) -> Result<Room<'_>, DropReason> {
        if let Err(reason) = self.check_room_for_packet(size) {
            cold_path();
            if reason == DropReason::NodeFull {
                self.overload.note_refusal();
            }
            return Err(reason);
        }
        Ok(Room(self))
    }

    /// Whether the node can take a packet that is over its session's soft rate. Such packets leave half of the quota to
    /// the rest, and a refusal counts towards an overload.
    pub(crate) fn has_room_over_rate(&mut self) -> bool {
        let backlog = self.ledger.backlog();
        let has_room = backlog < self.quota.max_buffers() / 2 && !self.overload.shares_apply(backlog);
        if !has_room {
            self.overload.note_refusal();
        }
        has_room
    }

    pub(crate) fn set_established_sessions(&mut self, sessions: u32) {
        self.established_sessions = sessions;
    }

    pub(crate) fn add_established_session(&mut self) {
        self.established_sessions += 1;
    }

    /// When the node was last found stalled, or zero.
    pub(crate) fn last_stalled(&self) -> Nanos {
        self.last_stalled
    }

    /// Finds room for a packet of a session that is not accepted. During an overload that uses up some of their share.
    pub(crate) fn room_for_pending(&mut self, size: BufferSize, now: Nanos) -> Result<Room<'_>, DropReason> {
        self.check_room_for_pending(size)?;
        if self.overload.shares_apply(self.ledger.backlog()) && !self.overload.charge_pending(now) {
            return Err(DropReason::OverShare);
        }
        Ok(Room(self))
    }

    pub(crate) fn room_for_notice(&mut self) -> Option<NoticeRoom<'_>> {
        let has_room = self.is_serving() && self.quota.has_room_for_notice(&self.ledger);
        has_room.then_some(NoticeRoom(&mut self.ledger))
    }

    /// Whether another message from this node may wait for a recipient that has no room.
    pub(crate) fn lets_message_wait(&self, size: BufferSize) -> bool {
        self.quota.lets_message_wait(size)
    }

    /// Whether another packet of a session that this node is handing off may wait.
    pub(crate) fn lets_packet_wait(&self, size: BufferSize) -> bool {
        self.quota.lets_packet_wait(&self.ledger, size)
    }

    /// Whether the node can take so many buffers now, of which `large` are large.
    pub(crate) fn has_room_for(&self, buffers: u32, large: u32) -> bool {
        self.quota.has_room_for(&self.ledger, buffers, large)
    }

    /// Whether another offer from this node may wait for its recipient.
    pub(crate) fn lets_offer_wait(&self, size: BufferSize) -> bool {
        self.quota.lets_offer_wait(size)
    }

    /// Counts a buffer against the quota, even if the node is leaving, or gives it back if there is no room.
    pub(super) fn reserve(&mut self, buffer: Buffer) -> Result<Reservation, Buffer> {
        match self.quota.check(&self.ledger, buffer.size()) {
            Ok(()) => Ok(self.quota.reserve(buffer)),
            Err(_) => Err(buffer),
        }
    }

    pub(super) fn release(&mut self, reservation: Reservation) -> Buffer {
        self.quota.release(reservation)
    }

    /// Lends an event in the room that was reserved for it, and returns its number. If the node is no longer served,
    /// the buffer is given back instead.
    pub(super) fn lend_reserved(&mut self, reservation: Reservation) -> Result<u64, Buffer> {
        let buffer = self.quota.release(reservation);
        if self.is_serving() { Ok(self.ledger.add_event(buffer)) } else { Err(buffer) }
    }

    /// Shows the node what has been lent since the last call, and returns whether there was anything.
    ///
    /// A corrupt lane is reported once, and is withdrawn from then on.
    #[inline]
    pub(crate) fn publish(&mut self, frames: Memory<'_>) -> Result<bool, Corrupt> {
        let outcome = match self.state {
            LaneState::Serving => match &mut self.shared.own_area {
                None => self.ledger.publish(&mut self.shared.ring),
                Some(area) => self.ledger.publish_copies(&mut self.shared.ring, frames, area),
            },
            LaneState::Corrupt => Err(Corrupt),
            LaneState::Withdrawn => Ok(false),
        };
        if outcome.is_err() {
            self.withdraw();
        }
        outcome
    }

    pub(crate) fn losses(&self) -> &LossTable {
        &self.shared.losses
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.shared.waker
    }

    /// How long the loop may let this node's packets collect before it delivers them.
    ///
    /// A node that is behind would not read them any sooner, and may need the loop's core, so it has no limit.
    #[inline]
    pub(crate) fn max_batch_delay(&self) -> Nanos {
        if self.overload.is_behind() { Nanos::MAX } else { self.shared.max_batch_delay.load() }
    }

    /// Takes back what the node has released. `on_closed` gets the index of each session that it now knows to be closed.
    #[inline]
    pub(super) fn reclaim(
        &mut self,
        frame_pool: &mut FramePool<'_>,
        on_closed: impl FnMut(u32),
    ) -> Result<(), Corrupt> {
        if !self.ledger.awaits_release() {
            return Ok(());
        }
        let before = self.ledger.released();
        self.ledger.take_back(self.shared.released.load(), frame_pool, on_closed)?;
        let released = self.ledger.released() - before;
        if released > 0 {
            self.holding_since = None;
        }
        self.overload.note_release(released, self.ledger.held().into());
        Ok(())
    }

    /// Takes back everything, from a node that can no longer read it. Returns how many events it had not read.
    pub(super) fn reclaim_all(&mut self, frame_pool: &mut FramePool<'_>, on_closed: impl FnMut(u32)) -> u32 {
        let early_parts = self.ledger.held_records().filter(|&record| is_early_part(&frame_pool.read(record))).count();
        let unread = self.ledger.backlog() - early_parts as u32;
        self.ledger.take_back_all(frame_pool, on_closed);
        unread
    }

    /// Judges how the node is keeping up, and returns whether it has stalled.
    ///
    /// The clock for a stall starts when the node is seen to hold buffers, and releasing any stops it.
    pub(super) fn review(&mut self, policy: &PoolPolicy, now: Nanos) -> bool {
        let held = self.ledger.held();
        if held > 0 && self.holding_since.is_none() {
            self.holding_since = Some(now);
        }
        let progress = Progress { time: now, released: self.ledger.released(), stale: self.stale_counted, held };
        // A packet waits for the batch in hand and then for its own, so this leaves it half of its time to spare.
        let max_delay = timeout_ns(policy.stale_after.map(Limit::value)) / 4;
        let max_backlog = self.quota.max_buffers() * 3 / 4;
        if self.overload.has_refused() {
            self.contended_until = now + CONTENTION_TIME;
        }
        self.quota.set_contended(now < self.contended_until);
        self.overload.review(progress, max_delay, max_backlog);
        self.short_backlog = self.overload.open_backlog().unwrap_or(max_backlog);

        let stall_timeout = policy.stall_timeout.map(Limit::value);
        let is_stalled = self.holding_since.is_some_and(|since| has_timed_out(stall_timeout, since, now));
        if is_stalled {
            self.last_stalled = now;
        }
        is_stalled
    }

    /// Whether the node has released anything since it was last seen to hold buffers.
    pub(super) fn is_reading(&self) -> bool {
        self.holding_since.is_none()
    }

    /// How many packets the node has skipped as stale since the last call. It cannot claim more than it has released.
    pub(super) fn take_stale(&mut self) -> u64 {
        let claimed = self.shared.stale.load().min(self.ledger.released());
        let new = claimed.saturating_sub(self.stale_counted);
        self.stale_counted += new;
        new
    }

    /// Whether the node has released the event with this number.
    pub(crate) fn has_released(&self, number: u64) -> bool {
        number < self.ledger.released()
    }

    /// How many buffers are lent to the node.
    pub(crate) fn held(&self) -> u32 {
        self.ledger.held()
    }

    /// How many buffers are reserved on the node's behalf.
    pub(crate) fn reserved(&self) -> u32 {
        self.quota.reserved()
    }

    /// How many of its clients' packets the node has been lent in all.
    pub(crate) fn packets_lent(&self) -> u64 {
        self.ledger.packets_lent()
    }
}
