//! Taking batches from the router, and moving to the next router. An inbox and a socket each have one [`Receiver`].

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use net64_abi::lane;
use shm_ring::{Interruption, Signal, Waiter};

use super::batch_delay::BatchDelay;
use super::connection::Connection;
use super::descriptor::Descriptor;
use super::events::{Cursor, EventReader};
use super::lanes::ReceiveLanes;
use super::peers::Peers;
use super::saved::{SavedEvent, SavedEvents};
use crate::attachment::{Attachment, FLUSH_RETRY_INTERVAL};
use crate::link::Grant;
use crate::send::SendLanes;
use crate::{Error, Event, NodeId, OwnedDescriptor, WaitStrategy};

/// Sees each event that is about to be saved, and returns whether anybody will want to read it.
pub(crate) type Filter<'a> = dyn FnMut(Event<'_>) -> bool + 'a;

/// A node's events, and its connection to whichever router is running.
///
/// It holds at most one batch. That is either the oldest of the saved events or, if there are none, what it has taken
/// from the lanes and the events that the SDK has made.
pub(crate) struct Receiver {
    lanes: ReceiveLanes,
    /// The events that the SDK makes itself. They come after a batch's other events, or are a batch of their own.
    own_events: Vec<Event<'static>>,
    saved: SavedEvents,
    /// How many of the saved events are in the batch.
    saved_in_batch: usize,
    /// Where the unread part of the batch starts, if there is a batch.
    unread: Option<Cursor>,
    peers: Peers,
    descriptor: Option<Descriptor>,
    connection: Connection,
    /// The next router's reply, kept while the last router's events are read.
    next_router: Option<Grant>,
    /// A failure that the outbox has met, kept for a receive call.
    failure: Option<Error>,
    /// Passes each new router's lanes to the outbox.
    to_outbox: mpsc::Sender<SendLanes>,
    waiter: Waiter,
    batch_delay: BatchDelay,
    /// The node's [standing](lane::STANDING), as far as its events have told of it.
    standing: u64,
}

// The error that a receiver keeps for later is only ever moved, so no panic can leave it half changed.
impl UnwindSafe for Receiver {}
impl RefUnwindSafe for Receiver {}

/// Taking a batch.
impl Receiver {
    pub(crate) fn new(
        lanes: ReceiveLanes,
        connection: Connection,
        peers: Peers,
        to_outbox: mpsc::Sender<SendLanes>,
        wait: WaitStrategy,
    ) -> Self {
        Self {
            saved: SavedEvents::new(lanes.capacity()),
            standing: lanes.attachment().standing(),
            lanes,
            own_events: Vec::new(),
            saved_in_batch: 0,
            unread: None,
            peers,
            descriptor: None,
            connection,
            next_router: None,
            failure: None,
            to_outbox,
            waiter: Waiter::new(wait),
            batch_delay: BatchDelay::new(),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.lanes.attachment().welcome().port
    }

    #[inline]
    #[cfg(target_os = "linux")]
    pub(crate) fn attachment(&self) -> &Attachment {
        self.lanes.attachment()
    }

    /// Counts a packet that the node has taken, and will never read, as a stale one.
    #[cfg(target_os = "linux")]
    pub(crate) fn count_skipped_packet(&self) {
        self.lanes.count_skipped_packet();
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.connection.is_attached()
    }

    pub(crate) fn descriptor(&mut self) -> Result<OwnedDescriptor, Error> {
        let descriptor = match &self.descriptor {
            Some(descriptor) => descriptor,
            None => self.descriptor.insert(Descriptor::new(self.lanes.attachment())?),
        };
        descriptor.share(self.lanes.attachment()).map_err(Error::system("make a descriptor to poll"))
    }

    /// Takes a batch, waiting for one until `deadline` or a signal.
    pub(super) fn wait_for_batch(&mut self, mut deadline: Option<Instant>) -> Result<(), Error> {
        self.note_wait();
        while let Some(wake_at) = self.look(&mut deadline)? {
            let Self { lanes, peers, waiter, .. } = self;
            let has_news = || router_has_news(lanes, peers);
            if waiter.wait_interruptibly(lanes.signal(), wake_at, Interruption::Always, has_news).is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Takes a batch if there is one, without waiting.
    pub(crate) fn poll_for_batch(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        // A node that has a descriptor waits on that, so it too wants each packet at once.
        let new_delay = match self.descriptor {
            Some(_) => self.batch_delay.on_wait(),
            None => self.batch_delay.on_poll(now),
        };
        self.publish_batch_delay(new_delay);
        self.look(&mut Some(now))?;
        Ok(())
    }

    /// Records a receive call that may wait, and so wants the next packet at once.
    pub(crate) fn note_wait(&mut self) {
        let new_delay = self.batch_delay.on_wait();
        self.publish_batch_delay(new_delay);
    }

    #[inline]
    fn publish_batch_delay(&self, new_delay: Option<Duration>) {
        if let Some(delay) = new_delay {
            self.tell_router(lane::MAX_BATCH_DELAY, delay.as_nanos() as u64);
        }
    }

    /// Takes a batch if there is one, and never waits. If the caller should wait for [news](Self::has_news) and then
    /// look again, this returns the time until which it may wait.
    ///
    /// It returns `None` without a batch if it is `deadline`, or if the outbox needs a flush now. It brings the deadline
    /// forward if the outbox will need one soon.
    pub(crate) fn look(&mut self, deadline: &mut Option<Instant>) -> Result<Option<Instant>, Error> {
        if self.has_unread() {
            self.follow_router_if_due(&mut |_| true);
        }
        while !self.take_batch()? {
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            if let Some(reply) = self.next_router.take() {
                self.change_router(reply)?;
                // Return even an empty batch. At the flush that follows, the outbox lets go of the last router's frames.
                self.take_batch()?;
                break;
            }

            let now = Instant::now();
            if self.is_check_due(now) {
                self.check_router(now)?;
                // The last router may have published more since the lanes were found empty.
                continue;
            }

            let attachment = self.lanes.attachment();
            let mut wake_at = self.connection.next_check();
            if attachment.outbox_has_backlog() || self.lanes.relay().must_repeat_keys() {
                // Return soon, so that the caller flushes.
                wake_at = wake_at.min(now + FLUSH_RETRY_INTERVAL);
                *deadline = Some(earlier(*deadline, wake_at));
            }
            if deadline.is_none_or(|deadline| now < deadline) {
                return Ok(Some(earlier(*deadline, wake_at)));
            }

            let Some(descriptor) = &mut self.descriptor else { break };
            descriptor.arm(attachment, wake_at);
            if !router_has_news(&self.lanes, &self.peers) {
                break;
            }
            Descriptor::make_readable(attachment);
        }
        Ok(None)
    }

    /// Whether [`look`](Self::look) may find anything.
    pub(crate) fn has_news(&self) -> bool {
        self.has_unread() || router_has_news(&self.lanes, &self.peers)
    }

    /// The wake word by which the router announces news.
    pub(crate) fn signal(&self) -> &Signal {
        self.lanes.signal()
    }

    pub(crate) fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    /// Takes a batch unless one is held already, and returns whether there is one.
    #[inline]
    fn take_batch(&mut self) -> Result<bool, Error> {
        if self.unread.is_some() {
            return Ok(true);
        }
        if !self.saved.is_empty() && self.take_saved_batch() {
            return Ok(true);
        }
        // Looking for a fresh batch may save notices.
        Ok(self.take_fresh_batch()? || (!self.saved.is_empty() && self.take_saved_batch()))
    }

    /// Takes a batch of events that have not been saved, and returns whether there were any.
    #[inline]
    fn take_fresh_batch(&mut self) -> Result<bool, Error> {
        if self.peers.need_review(self.lanes.attachment()) {
            if self.lanes.attachment().link().is_held_back() {
                return Ok(false);
            }
            self.report_peers();
            self.report_standing();
            self.save_notices();
        }
        let has_batch = !self.own_events.is_empty() || self.lanes.take_batch(&mut self.peers, &mut self.own_events)?;
        self.unread = has_batch.then(Cursor::default);
        Ok(has_batch)
    }

    /// Takes a batch of saved events, and returns whether there were any besides stale packets.
    #[cold]
    fn take_saved_batch(&mut self) -> bool {
        self.skip_stale_saved();
        self.saved_in_batch = self.saved.front().len().min(self.lanes.max_batch());
        self.lanes.reopen_ended(self.saved.iter());
        self.unread = (self.saved_in_batch > 0).then(Cursor::default);
        self.has_batch()
    }

    /// Adds an event for each watched peer that has come, and for each that has left once all its messages have been taken.
    #[cold]
    fn report_peers(&mut self) {
        let Self { lanes, peers, own_events, .. } = self;
        peers.review(
            lanes.attachment(),
            || lanes.message_progress(),
            |node, unread| {
                let was_gateway = lanes.relay().take_departure(node, own_events);
                if !was_gateway {
                    own_events.push(Event::NodeLeft { node: NodeId(node), unread });
                }
            },
        );
        own_events.extend(peers.find_new(lanes.attachment()).into_iter().map(|node| Event::NodeJoined { node }));
    }

    /// Saves an event for each thing that the router has said of a key.
    #[cold]
    fn save_notices(&mut self) {
        let attachment = self.lanes.attachment();
        for notice in attachment.link().take_notices() {
            if self.lanes.relay().take_routers_notice(attachment, &notice) {
                let (owner, fence) = notice.owner.map_or((None, 0), |(node, fence)| (Some(NodeId(node)), fence));
                self.saved.push(Event::Owner { key: &notice.key, owner, fence });
            }
        }
    }

    /// Adds an event if the node has begun or ceased to drain, or has another successor.
    #[cold]
    fn report_standing(&mut self) {
        let standing = self.lanes.attachment().standing();
        if std::mem::replace(&mut self.standing, standing) != standing {
            self.own_events.push(match standing {
                0 => Event::Serving {},
                lane::DRAINING | lane::REPLACED => Event::Draining { successor: None },
                successor => Event::Draining { successor: Some(NodeId::from_bits(successor)) },
            });
        }
    }

    #[inline]
    fn tell_router(&self, offset: usize, value: u64) {
        if let Some(word) = self.lanes.attachment().word(offset) {
            word.store(value, Ordering::Relaxed);
        }
    }
}

/// Reading a batch.
impl Receiver {
    #[inline]
    pub(crate) fn has_batch(&self) -> bool {
        self.unread.is_some()
    }

    /// Whether any events have been taken from the router and not read.
    #[inline]
    pub(crate) fn has_unread(&self) -> bool {
        self.has_batch() || !self.saved.is_empty()
    }

    /// The unread events of the batch.
    #[inline]
    pub(crate) fn events(&self) -> EventReader<'_> {
        let saved = &self.saved.front()[..self.saved_in_batch];
        EventReader::new(&self.lanes, &self.own_events, saved, self.unread.unwrap_or_default())
    }

    /// Marks the batch as read up to `cursor`. If that is its end, the batch is released.
    #[inline]
    pub(crate) fn read_to(&mut self, cursor: Cursor) {
        if cursor.position() < self.lanes.held().len() + self.own_events.len() + self.saved_in_batch {
            self.unread = Some(cursor);
        } else {
            self.release();
        }
    }

    /// Ends the batch, and gives its frames back to the router.
    #[inline]
    pub(super) fn release(&mut self) {
        self.unread = None;
        self.own_events.clear();
        if self.saved_in_batch > 0 {
            self.saved.remove_front(std::mem::take(&mut self.saved_in_batch));
        }
        self.lanes.release();
    }
}

/// Saving events.
impl Receiver {
    /// Saves the events that wait, as far as `filter` wants them, and gives their frames back to the router.
    pub(crate) fn save_events(&mut self, filter: &mut Filter<'_>) -> Result<(), Error> {
        self.save_batch(filter);
        // The limit keeps a flood from holding the caller up. A router that has been replaced adds nothing.
        let mut entries_left = self.lanes.capacity();
        while (entries_left > 0 || self.next_router.is_some()) && self.take_fresh_batch()? {
            entries_left = entries_left.saturating_sub(self.lanes.held().len());
            self.save_batch(filter);
        }
        Ok(())
    }

    /// Saves the unread events of the batch, if there is one, and releases it.
    fn save_batch(&mut self, filter: &mut Filter<'_>) {
        let cursor = self.unread.unwrap_or_default();
        if self.saved_in_batch > 0 {
            self.saved_in_batch = cursor.position();
        } else {
            for event in EventReader::new(&self.lanes, &self.own_events, &[], cursor) {
                if filter(event) && !self.saved.push(event) {
                    self.lanes.count_skipped_packet();
                }
            }
        }
        self.release();
    }

    /// Gives the oldest saved event to `read`, and forgets it. It is for a caller that never takes them as a batch.
    #[inline]
    pub(crate) fn pop_saved<T>(&mut self, read: impl FnOnce(Event<'_>) -> T) -> Option<T> {
        if !self.saved.is_empty() {
            self.skip_stale_saved();
        }
        let outcome = read(self.saved.front().first()?.get());
        self.saved.remove_front(1);
        Some(outcome)
    }

    /// Whether unread events are using up the node's quota, and there is room to save them.
    pub(super) fn should_make_room(&self) -> bool {
        self.lanes.is_filling_up() && !self.saved.is_full()
    }

    /// Forgets the stale packets at the front of the saved events.
    #[cold]
    fn skip_stale_saved(&mut self) {
        while let Some(Event::Packet { arrived, .. }) = self.saved.front().first().map(SavedEvent::get)
            && arrived.elapsed() > self.lanes.stale_after()
        {
            self.saved.remove_front(1);
            self.lanes.count_skipped_packet();
        }
    }
}

/// Moving to the next router.
impl Receiver {
    fn is_check_due(&self, now: Instant) -> bool {
        now >= self.connection.next_check() || self.lanes.attachment().is_check_requested()
    }

    fn check_router(&mut self, now: Instant) -> Result<(), Error> {
        self.tell_router(lane::RECEIVES, 1);
        self.tell_router(lane::CHECK_CONNECTION, 0);
        self.next_router = self.connection.check(self.lanes.attachment(), now)?;
        Ok(())
    }

    /// Moves to the next router, if a check is due and finds one. This is for a node that is behind with its reading,
    /// and would otherwise go on sending to the last router until it had caught up.
    pub(crate) fn follow_router_if_due(&mut self, filter: &mut Filter<'_>) {
        let now = Instant::now();
        let should_check = self.next_router.is_none() && self.failure.is_none() && self.is_check_due(now);
        let checked = if should_check { self.check_router(now) } else { Ok(()) };
        if let Err(error) = checked.and_then(|()| self.save_and_change_router(filter)) {
            self.fail_later(error);
        }
    }

    /// Checks on the router now, and moves on to the latest. If one has just started, this waits a moment for its answer.
    pub(crate) fn follow_router_now(&mut self, filter: &mut Filter<'_>) -> Result<(), Error> {
        loop {
            if self.next_router.is_none() {
                self.tell_router(lane::CHECK_CONNECTION, 0);
                self.next_router = self.connection.check_and_await_reply(self.lanes.attachment())?;
            }
            if !self.save_and_change_router(filter)? {
                return Ok(());
            }
        }
    }

    /// Has a receive call return `error`, once it has returned the events from before.
    pub(super) fn fail_later(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Saves the last router's events and moves to the next router, if that has replied. Returns whether it has.
    fn save_and_change_router(&mut self, filter: &mut Filter<'_>) -> Result<bool, Error> {
        if self.next_router.is_some() {
            self.save_events(filter)?;
        }
        let Some(reply) = self.next_router.take() else { return Ok(false) };
        self.change_router(reply)?;
        self.save_batch(filter);
        Ok(true)
    }

    /// Moves to another router. The outbox follows at its next call, on whichever thread it is.
    #[cold]
    fn change_router(&mut self, reply: Grant) -> Result<(), Error> {
        let last = self.lanes.attachment();
        let open_lanes = || {
            let (attachment, send_area) = Attachment::new(reply);
            Ok::<_, Error>((self.lanes.for_next_router(attachment.clone())?, SendLanes::new(attachment, send_area)?))
        };
        // Even if the node cannot use the next router, the last one no longer sends for it.
        let (mut lanes, send_lanes) = open_lanes().inspect_err(|_| last.end())?;

        if let Some(descriptor) = &mut self.descriptor {
            descriptor.change_router(last, lanes.attachment())?;
        }
        self.peers.leave_router(last);
        lanes.relay().note_new_router();
        lanes.restore_sessions(last, &mut self.own_events);
        self.batch_delay = BatchDelay::new();

        // The lanes go first, so that an outbox that sees the end finds them. The send fails only if there is no outbox.
        _ = self.to_outbox.send(send_lanes);
        last.end();
        // Other threads of a socket may be asleep on the last router's wake word.
        self.lanes.signal().notify();
        self.lanes = lanes;
        Ok(())
    }
}

#[inline]
fn router_has_news(lanes: &ReceiveLanes, peers: &Peers) -> bool {
    let attachment = lanes.attachment();
    !lanes.is_empty() || attachment.is_check_requested() || peers.need_review(attachment)
}

/// The earlier of two times, of which the first may be never.
#[inline]
fn earlier(deadline: Option<Instant>, time: Instant) -> Instant {
    deadline.map_or(time, |deadline| deadline.min(time))
}
