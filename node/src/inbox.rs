//! Receiving.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use net64_abi::lane;
use shm_ring::Waiter;

use crate::acquaintances::Acquaintances;
use crate::attachment::{Attachment, FLUSH_AGAIN};
use crate::descriptor::Descriptor;
use crate::handshake::Admission;
use crate::lanes::Lanes;
use crate::outbox::Rings;
use crate::patience::Patience;
use crate::tie::Tie;
use crate::{Batch, Error, Event, WaitStrategy};

/// A node's events.
///
/// Each call returns one bounded [`Batch`] as soon as there is anything in it, so no flood can keep a node from its
/// tick. While there is no router the calls look for the next, and otherwise act as if nothing had come. They fail once a
/// router has refused or detached this node, and the events before that are read.
pub struct Inbox {
    pub(crate) lanes: Lanes,
    /// Those that the SDK makes itself. They are a batch of their own, or end one.
    pub(crate) own_events: Vec<Event<'static>>,
    acquaintances: Acquaintances,
    descriptor: Option<Descriptor>,
    tie: Tie,
    /// The next router's welcome, kept while the last one's events are read.
    next: Option<Admission>,
    max_batch: usize,
    waiter: Waiter,
    patience: Patience,
}

impl Inbox {
    pub(crate) fn new(
        attachment: Arc<Attachment>,
        tie: Tie,
        acquaintances: Acquaintances,
        wait: WaitStrategy,
        max_batch: usize,
    ) -> Result<Self, Error> {
        let (lanes, waiter) = (Lanes::new(attachment, max_batch)?, Waiter::new(wait));
        Ok(Self {
            lanes,
            own_events: Vec::new(),
            acquaintances,
            descriptor: None,
            tie,
            next: None,
            max_batch,
            waiter,
            patience: Patience::new(),
        })
    }

    /// The port that this node serves.
    pub fn port(&self) -> u16 {
        self.lanes.attachment.welcome.port
    }

    /// Whether the node had a router when it last looked, which an empty inbox does ten times a second.
    pub fn is_attached(&self) -> bool {
        self.tie.is_attached()
    }

    /// A descriptor for `poll`, `epoll` or an async runtime. It is readable when [`try_recv`](Self::try_recv) should be called,
    /// and stays so until that returns an empty batch. It outlasts the router. Never read from it.
    ///
    /// About ten times a second it is readable though there are no events, so that the node can see to its router.
    pub fn descriptor(&mut self) -> Result<OwnedFd, Error> {
        let descriptor = self.descriptor.take().map_or_else(|| Descriptor::new(&self.lanes.attachment), Ok)?;
        self.descriptor
            .insert(descriptor)
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::system("make a descriptor to poll"))
    }

    /// Waits for events. The batch is empty only if the outbox needs a flush: because the node has just moved to another
    /// router or found `net64-cluster`, or because the last flush found no room for all.
    pub fn recv(&mut self) -> Result<Batch<'_>, Error> {
        self.wait(None).map(|()| Batch { inbox: self })
    }

    /// Waits for events until `deadline`, and returns an empty batch if none came or the outbox needs a flush. Events that are already there are
    /// returned even after the deadline.
    pub fn recv_until(&mut self, deadline: Instant) -> Result<Batch<'_>, Error> {
        self.wait(Some(deadline)).map(|()| Batch { inbox: self })
    }

    /// Returns the events that are already there, if any.
    ///
    /// Sleeping until the tick and then calling this is the cheapest way to run. The router notices, and under heavy
    /// traffic sleeps too, which can hold a packet back for a 32nd of the tick and by default at most half a
    /// millisecond.
    pub fn try_recv(&mut self) -> Result<Batch<'_>, Error> {
        self.look().map(|()| Batch { inbox: self })
    }

    /// These two take a batch, which the caller must release.
    pub(crate) fn wait(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        let offer = self.patience.wait();
        self.receive(offer, deadline)
    }

    pub(crate) fn look(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        let offer = if self.descriptor.is_some() { self.patience.wait() } else { self.patience.look(now) };
        self.receive(offer, Some(now))
    }

    fn receive(&mut self, new_patience: Option<Duration>, mut deadline: Option<Instant>) -> Result<(), Error> {
        if let Some(patience) = new_patience {
            self.tell(lane::MAX_BATCH_DELAY, patience.as_nanos() as u64);
        }
        // In case the last batch was leaked.
        self.release();
        while !self.take()? {
            if let Some(admission) = self.next.take() {
                self.change_router(admission)?;
                // Even an empty batch is followed by a flush, at which the outbox lets go of the last router's frames.
                return self.take().map(drop);
            }
            let now = Instant::now();
            if now >= self.tie.due || self.lanes.attachment.is_summoned() {
                self.tell(lane::CHECK_CONNECTION, 0);
                self.next = self.tie.check(&self.lanes.attachment, now)?;
                // The last router may have published more since we looked.
                continue;
            }
            let Self { lanes, acquaintances, tie, .. } = self;
            let has_news =
                || !lanes.is_empty() || lanes.attachment.is_summoned() || acquaintances.has_news(&lanes.attachment);
            let mut due = tie.due;
            if lanes.attachment.wants_flush.load(Ordering::Relaxed) || lanes.attachment.remote.owes_keys() {
                due = due.min(now + FLUSH_AGAIN);
                deadline = Some(deadline.map_or(due, |deadline| deadline.min(due)));
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                let Some(descriptor) = &mut self.descriptor else { break };
                descriptor.rest(&lanes.attachment, due);
                if !has_news() {
                    break;
                }
                Descriptor::ring(&lanes.attachment);
                continue;
            }
            self.waiter.wait(&lanes.signal, deadline.map_or(due, |deadline| deadline.min(due)), has_news);
        }
        Ok(())
    }

    /// Returns whether there is a batch.
    #[inline]
    fn take(&mut self) -> Result<bool, Error> {
        let Self { lanes, acquaintances, own_events, .. } = self;
        if acquaintances.has_news(&lanes.attachment) {
            acquaintances.review(&lanes.attachment, || lanes.mail_progress(), own_events);
        }
        Ok(!own_events.is_empty() || lanes.take(acquaintances, own_events)?)
    }

    #[inline]
    fn tell(&self, word: usize, value: u64) {
        if let Some(word) = self.lanes.attachment.count(word) {
            word.store(value, Ordering::Relaxed);
        }
    }

    /// The outbox follows at its next call, on whichever thread it is.
    #[cold]
    fn change_router(&mut self, admission: Admission) -> Result<(), Error> {
        let (attachment, send_area) = Attachment::new(admission, self.lanes.attachment.remote.clone())?;
        let mut lanes = Lanes::new(attachment.clone(), self.max_batch)?;
        let rings = Rings::new(attachment, send_area)?;
        self.descriptor.iter_mut().try_for_each(|it| it.change_router(&self.lanes.attachment, &lanes.attachment))?;
        self.acquaintances.leave(&self.lanes.attachment);
        lanes.succeed(&self.lanes, &mut self.own_events);
        std::mem::replace(&mut self.lanes, lanes).attachment.end_with(rings);
        self.patience = Patience::new();
        Ok(())
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        self.own_events.clear();
        self.lanes.release();
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("port", &self.port()).finish_non_exhaustive()
    }
}
