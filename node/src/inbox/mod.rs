//! The [`Inbox`]: waiting for events, and moving to the next router.
//!
//! A packet's way through the node starts at [`Inbox::receive`]. [`lanes`] pops its entry from a ring, and [`batch`]
//! turns the entry into an [`Event`]. Dropping the batch gives the frame back.

mod batch;
mod batch_delay;
mod connection;
mod descriptor;
mod lanes;
mod peers;
mod staleness;
mod updates;
mod wait_times;

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

pub(crate) use batch::Cursor;
pub use batch::{Batch, Events};
use batch_delay::BatchDelay;
pub(crate) use connection::Connection;
use descriptor::Descriptor;
pub(crate) use lanes::ReceiveLanes;
use net64_abi::lane;
pub(crate) use peers::Peers;
use shm_ring::Waiter;

use crate::attachment::{Attachment, FLUSH_RETRY_INTERVAL};
use crate::handshake::AttachReply;
use crate::send::SendLanes;
use crate::{Error, Event, NodeId, Session, WaitStrategy};

/// The receiving half of a node.
///
/// Each receive call returns one [`Batch`] of events, as soon as there is anything to put in it. A batch has a bounded
/// size, so no flood can keep a node from its tick.
///
/// While there is no router, the calls look for the next one, and otherwise act as if nothing had come. If a router
/// refuses or detaches this node, they first return the events from before that, and then fail.
pub struct Inbox {
    lanes: ReceiveLanes,
    /// The events that the SDK makes itself. They come after a batch's other events, or are a batch of their own.
    own_events: Vec<Event<'static>>,
    peers: Peers,
    descriptor: Option<Descriptor>,
    connection: Connection,
    /// The next router's reply, kept while the last router's events are read.
    next_router: Option<AttachReply>,
    /// Passes each new router's lanes to the outbox.
    to_outbox: mpsc::Sender<SendLanes>,
    waiter: Waiter,
    batch_delay: BatchDelay,
}

impl Inbox {
    pub(crate) fn new(
        lanes: ReceiveLanes,
        connection: Connection,
        peers: Peers,
        to_outbox: mpsc::Sender<SendLanes>,
        wait: WaitStrategy,
    ) -> Self {
        Self {
            lanes,
            own_events: Vec::new(),
            peers,
            descriptor: None,
            connection,
            next_router: None,
            to_outbox,
            waiter: Waiter::new(wait),
            batch_delay: BatchDelay::new(),
        }
    }

    /// The port that this node serves.
    pub fn port(&self) -> u16 {
        self.lanes.attachment().welcome().port
    }

    /// Whether the node had a router when it last checked. The receive calls check ten times a second, whenever they
    /// find the inbox empty.
    pub fn is_attached(&self) -> bool {
        self.connection.is_attached()
    }

    /// Returns a file descriptor for `poll`, `epoll` or an async runtime, so that you can wait for other things too.
    ///
    /// When the descriptor is readable, call [`try_recv`](Self::try_recv). It stays readable until that returns an empty
    /// batch. Never read from the descriptor itself. It remains valid when the router is replaced.
    ///
    /// About ten times a second it is readable though there are no events, so that the node can check on its router.
    pub fn descriptor(&mut self) -> Result<OwnedFd, Error> {
        let descriptor = match &self.descriptor {
            Some(descriptor) => descriptor,
            None => self.descriptor.insert(Descriptor::new(self.lanes.attachment())?),
        };
        descriptor.as_fd().try_clone_to_owned().map_err(Error::system("make a descriptor to poll"))
    }

    /// Waits until there are events, and returns them. Flush the outbox after each batch, even an empty one.
    ///
    /// The batch is empty only if the outbox needs a flush. That is so when the node has just moved to another router
    /// or found `net64-cluster`, or when the last flush did not find room for everything.
    pub fn recv(&mut self) -> Result<Batch<'_>, Error> {
        self.wait_for_batch(None)?;
        Ok(Batch::new(self))
    }

    /// Waits until there are events or it is `deadline`. Events that are already there are returned even after the
    /// deadline.
    ///
    /// The batch is empty if nothing came in time, or if the outbox needs a flush, as with [`recv`](Self::recv).
    pub fn recv_until(&mut self, deadline: Instant) -> Result<Batch<'_>, Error> {
        self.wait_for_batch(Some(deadline))?;
        Ok(Batch::new(self))
    }

    /// Returns the events that are already there, without waiting. The batch may be empty.
    ///
    /// The cheapest way to run a node is to sleep until each tick and then call this. The router notices that rhythm,
    /// and under heavy traffic it sleeps too while packets collect. That can delay a packet by a 32nd of the tick, and
    /// by default by at most half a millisecond.
    pub fn try_recv(&mut self) -> Result<Batch<'_>, Error> {
        self.poll_for_batch()?;
        Ok(Batch::new(self))
    }

    /// Takes a batch, waiting for one until `deadline`. The caller must [release](Self::release) it.
    pub(crate) fn wait_for_batch(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        let new_delay = self.batch_delay.on_wait();
        self.receive(new_delay, deadline)
    }

    /// Takes a batch without waiting. The caller must [release](Self::release) it.
    pub(crate) fn poll_for_batch(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        // A node that has a descriptor waits on that, so it too wants each packet at once.
        let new_delay = match self.descriptor {
            Some(_) => self.batch_delay.on_wait(),
            None => self.batch_delay.on_poll(now),
        };
        self.receive(new_delay, Some(now))
    }

    fn receive(&mut self, new_batch_delay: Option<Duration>, mut deadline: Option<Instant>) -> Result<(), Error> {
        if let Some(delay) = new_batch_delay {
            self.tell_router(lane::MAX_BATCH_DELAY, delay.as_nanos() as u64);
        }
        // The last batch may have been leaked instead of dropped.
        self.release();

        while !self.take_batch()? {
            if let Some(reply) = self.next_router.take() {
                self.change_router(reply)?;
                // Return even an empty batch. At the flush that follows, the outbox lets go of the last router's frames.
                self.take_batch()?;
                return Ok(());
            }

            let now = Instant::now();
            if now >= self.connection.next_check() || self.lanes.attachment().is_check_requested() {
                self.tell_router(lane::CHECK_CONNECTION, 0);
                self.next_router = self.connection.check(self.lanes.attachment(), now)?;
                // The last router may have published more since the lanes were found empty.
                continue;
            }

            let Self { lanes, peers, connection, .. } = self;
            let attachment = lanes.attachment();
            let mut wake_at = connection.next_check();
            if attachment.outbox_has_backlog() || lanes.relay().must_repeat_keys() {
                // Return soon, so that the caller flushes.
                wake_at = wake_at.min(now + FLUSH_RETRY_INTERVAL);
                deadline = Some(earlier(deadline, wake_at));
            }

            let has_news = || !lanes.is_empty() || attachment.is_check_requested() || peers.need_review(attachment);
            if deadline.is_some_and(|deadline| now >= deadline) {
                let Some(descriptor) = &mut self.descriptor else { break };
                descriptor.arm(attachment, wake_at);
                if !has_news() {
                    break;
                }
                Descriptor::make_readable(attachment);
                continue;
            }
            self.waiter.wait(lanes.signal(), earlier(deadline, wake_at), has_news);
        }
        Ok(())
    }

    /// Takes a batch if there is anything to put in it, and returns whether there was.
    #[inline]
    fn take_batch(&mut self) -> Result<bool, Error> {
        if self.peers.need_review(self.lanes.attachment()) {
            self.report_departures();
        }
        Ok(!self.own_events.is_empty() || self.lanes.take_batch(&mut self.peers, &mut self.own_events)?)
    }

    /// Adds an event for each peer that has left, once all its messages have been taken.
    #[cold]
    fn report_departures(&mut self) {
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
    }

    #[inline]
    fn tell_router(&self, offset: usize, value: u64) {
        if let Some(word) = self.lanes.attachment().word(offset) {
            word.store(value, Ordering::Relaxed);
        }
    }

    /// Moves the inbox to another router. The outbox follows at its next call, on whichever thread it is.
    #[cold]
    fn change_router(&mut self, reply: AttachReply) -> Result<(), Error> {
        let (attachment, send_area) = Attachment::new(reply)?;
        let mut lanes = self.lanes.for_next_router(attachment.clone())?;
        let send_lanes = SendLanes::new(attachment, send_area)?;

        let last = self.lanes.attachment();
        if let Some(descriptor) = &mut self.descriptor {
            descriptor.change_router(last, lanes.attachment())?;
        }
        self.peers.leave_router(last);
        lanes.restore_sessions(last, &mut self.own_events);
        self.batch_delay = BatchDelay::new();

        // The lanes go first, so that an outbox that sees the end finds them. The send fails only if there is no outbox.
        _ = self.to_outbox.send(send_lanes);
        last.end();
        self.lanes = lanes;
        Ok(())
    }

    /// Whether the batch that was last taken has nothing in it.
    pub(crate) fn is_batch_empty(&self) -> bool {
        self.lanes.held().is_empty() && self.own_events.is_empty()
    }

    /// The events of the batch that was last taken, from `cursor` on.
    #[inline]
    pub(crate) fn events(&self, cursor: Cursor) -> Events<'_> {
        Events::new(&self.lanes, &self.own_events, cursor)
    }

    /// Ends the batch that was last taken, and gives its frames back to the router.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.own_events.clear();
        self.lanes.release();
    }

    /// Whether a session is pending, and has been sent anything.
    #[inline]
    pub(crate) fn is_pending_and_answered(&self, session: Session) -> bool {
        self.lanes.attachment().sessions().is_pending_and_answered(session.0)
    }
}

/// The earlier of two times, of which the first may be never.
#[inline]
fn earlier(deadline: Option<Instant>, time: Instant) -> Instant {
    deadline.map_or(time, |deadline| deadline.min(time))
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("port", &self.port()).finish_non_exhaustive()
    }
}
