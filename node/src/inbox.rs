//! Receiving.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use net64_abi::lane;
use shm_ring::Waiter;

use crate::attachment::Attachment;
use crate::handshake::Admission;
use crate::lanes::Lanes;
use crate::patience::Patience;
use crate::tie::Tie;
use crate::{Batch, Error, Outbox, Session, WaitStrategy};

/// A node's events.
///
/// Each call returns one bounded [`Batch`] as soon as there is anything in it, so no flood can keep a node from its
/// tick. While there is no router the calls look for the next, and otherwise act as if nothing had come. They fail once a
/// router has refused or detached this node, and the events before that are read.
pub struct Inbox {
    pub(crate) lanes: Lanes,
    /// Sessions that the new router does not have. They are a batch of their own.
    pub(crate) lost: Vec<(Session, SocketAddr)>,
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
        wait: WaitStrategy,
        max_batch: usize,
    ) -> Result<Self, Error> {
        let (lanes, waiter) = (Lanes::new(attachment, max_batch)?, Waiter::new(wait));
        Ok(Self { lanes, lost: Vec::new(), tie, next: None, max_batch, waiter, patience: Patience::new() })
    }

    /// The port that this node serves.
    pub fn port(&self) -> u16 {
        self.lanes.attachment.welcome.port
    }

    /// Whether the node had a router when it last looked, which an empty inbox does ten times a second.
    pub fn is_attached(&self) -> bool {
        self.tie.is_attached()
    }

    /// Waits for events. The batch is empty only if the node has just moved to another router.
    pub fn recv(&mut self) -> Result<Batch<'_>, Error> {
        let offer = self.patience.wait();
        self.receive(offer, None)
    }

    /// Waits for events until `deadline`, and returns an empty batch if none came or the router has changed. Events that are already there are
    /// returned even after the deadline.
    pub fn recv_until(&mut self, deadline: Instant) -> Result<Batch<'_>, Error> {
        let offer = self.patience.wait();
        self.receive(offer, Some(deadline))
    }

    /// Returns the events that are already there, if any.
    ///
    /// Sleeping until the tick and then calling this is the cheapest way to run. The router notices, and under heavy
    /// traffic sleeps too, which can hold a packet back for a 32nd of the tick and by default at most half a
    /// millisecond.
    pub fn try_recv(&mut self) -> Result<Batch<'_>, Error> {
        let now = Instant::now();
        let offer = self.patience.look(now);
        self.receive(offer, Some(now))
    }

    fn receive(&mut self, new_patience: Option<Duration>, deadline: Option<Instant>) -> Result<Batch<'_>, Error> {
        if let Some(patience) = new_patience {
            self.tell(lane::PATIENCE, patience.as_nanos() as u64);
        }
        // In case the last batch was leaked.
        self.release();
        while self.lost.is_empty() && !self.lanes.take()? {
            if let Some(admission) = self.next.take() {
                self.change_router(admission)?;
                // Even an empty batch is followed by a flush, at which the outbox lets go of the last router's frames.
                if self.lost.is_empty() {
                    self.lanes.take()?;
                }
                break;
            }
            let now = Instant::now();
            if now >= self.tie.due || self.lanes.attachment.is_summoned() {
                self.tell(lane::SUMMONS, 0);
                self.next = self.tie.check(&self.lanes.attachment, now)?;
                // The last router may have published more since we looked.
                if self.next.is_some() {
                    continue;
                }
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            let (lanes, until) = (&self.lanes, deadline.map_or(self.tie.due, |deadline| deadline.min(self.tie.due)));
            self.waiter.wait(&lanes.signal, until, || !lanes.is_empty() || lanes.attachment.is_summoned());
        }
        Ok(Batch { inbox: self })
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
        let (attachment, send_area) = Attachment::new(admission)?;
        let mut lanes = Lanes::new(attachment.clone(), self.max_batch)?;
        let outbox = Outbox::new(attachment, send_area)?;
        self.lost = lanes.succeed(&self.lanes);
        std::mem::replace(&mut self.lanes, lanes).attachment.end_with(outbox);
        self.patience = Patience::new();
        Ok(())
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        self.lost.clear();
        self.lanes.release();
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("port", &self.port()).finish_non_exhaustive()
    }
}
