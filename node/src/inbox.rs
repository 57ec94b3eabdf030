//! Receiving.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use net64_abi::address::Address;
use net64_abi::lane;
use net64_abi::packet::Ip;
use net64_abi::record::EventRecord;
use rustix::net::RecvFlags;
use shm_ring::{Consumer, Signal, Waiter};

use crate::attachment::{Attachment, ROUTER_CHECK};
use crate::patience::Patience;
use crate::{CloseReason, Error, Event, Session, WaitStrategy};

/// About as many cache misses as a core can have under way.
const FETCH_AHEAD: usize = 16;

/// A node's events.
///
/// Each call returns one bounded [`Batch`] as soon as there is anything in it, so no flood can keep a node from its
/// tick. Every call fails once the router has gone or has detached this node, and the events before that are read.
pub struct Inbox {
    attachment: Arc<Attachment>,
    lanes: Vec<Lane>,
    /// Read first in the next batch, so that no lane is always last.
    first_lane: usize,
    signal: Signal,
    waiter: Waiter,
    patience: Patience,
    next_router_check: Instant,
    /// Room for a batch, of which the first `held` are the entries whose frames we hold.
    entries: Box<[u32]>,
    held: usize,
    holds_closed: bool,
}

struct Lane {
    ring: Consumer,
    released_at: usize,
    taken: u64,
    released: u64,
}

impl Inbox {
    pub(crate) fn new(attachment: Arc<Attachment>, wait: WaitStrategy, max_batch: usize) -> Result<Self, Error> {
        let (mut lanes, mut capacity) = (Vec::new(), 0);
        for start in attachment.lane_starts() {
            let ring = attachment.ring(start + lane::INBOX)?;
            capacity += ring.capacity();
            let ring = ring.consumer().map_err(Error::ring)?;
            lanes.push(Lane { ring, released_at: start + lane::RELEASED, taken: 0, released: 0 });
        }
        Ok(Self {
            signal: attachment.signal(lane::NODE_SIGNAL)?,
            attachment,
            lanes,
            first_lane: 0,
            waiter: Waiter::new(wait),
            patience: Patience::new(),
            next_router_check: Instant::now(),
            entries: vec![0; capacity.min(max_batch)].into(),
            held: 0,
            holds_closed: false,
        })
    }

    /// The port that this node serves.
    pub fn port(&self) -> u16 {
        self.attachment.welcome.port
    }

    /// Waits for events.
    pub fn recv(&mut self) -> Result<Batch<'_>, Error> {
        let offer = self.patience.wait();
        self.receive(offer, None)
    }

    /// Waits for events until `deadline`, and returns an empty batch if none came. Events that are already there are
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
        if let Some(patience) = new_patience
            && let Some(word) = self.attachment.count(lane::PATIENCE)
        {
            word.store(patience.as_nanos() as u64, Ordering::Relaxed);
        }
        // In case the last batch was leaked.
        self.release();
        while !self.take()? {
            let now = Instant::now();
            if now >= self.next_router_check {
                self.attachment.check_router(RecvFlags::empty())?;
                self.next_router_check = now + ROUTER_CHECK;
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            let until = deadline.map_or(self.next_router_check, |deadline| deadline.min(self.next_router_check));
            self.waiter.wait(&self.signal, until, || self.lanes.iter().any(|lane| !lane.ring.is_empty()));
        }
        Ok(Batch { inbox: self })
    }

    /// Pops a batch, notes what it says of sessions, and returns whether there was anything.
    fn take(&mut self) -> Result<bool, Error> {
        let Attachment { sessions, .. } = &*self.attachment;
        for number in (self.first_lane..self.lanes.len()).chain(0..self.first_lane) {
            let (lane, room) = (&mut self.lanes[number], &mut self.entries[self.held..]);
            let count = lane.ring.pop_batch(room).map_err(|_| Error::Protocol("inbox"))?;
            lane.taken += count as u64;
            self.held += count;
            // A tick's records are cold. Asking for them ahead lets their cache misses overlap.
            let (entries, area) = (&room[..count], &self.attachment.receive_area);
            let fetch = |&entry: &u32| area.prefetch(entry);
            entries.iter().take(FETCH_AHEAD).for_each(fetch);
            for (at, &entry) in entries.iter().enumerate() {
                entries.get(at + FETCH_AHEAD).into_iter().for_each(fetch);
                let record = record_at(&self.attachment, entry).ok_or(Error::Protocol("inbox"))?;
                let session = Address::from_bits(record.session);
                match record.kind {
                    EventRecord::PACKET => {}
                    EventRecord::OPENED => sessions.open(session, number),
                    kind => {
                        self.holds_closed |= kind == EventRecord::CLOSED;
                        continue;
                    }
                }
                if sessions.get(session).is_some_and(|open| open.pending) {
                    sessions.credit(session, record.len);
                }
            }
        }
        if self.held == self.entries.len() {
            self.first_lane = (self.first_lane + 1) % self.lanes.len();
        }
        Ok(self.held > 0)
    }

    /// Gives back every frame that we hold.
    fn release(&mut self) {
        // Only now are sessions marked closed, so that answering an earlier packet of the batch was no error.
        if std::mem::take(&mut self.holds_closed) {
            let records = self.entries[..self.held].iter().filter_map(|&entry| record_at(&self.attachment, entry));
            for record in records.filter(|record| record.kind == EventRecord::CLOSED) {
                self.attachment.sessions.close(Address::from_bits(record.session));
            }
        }
        self.held = 0;
        for lane in self.lanes.iter_mut().filter(|lane| lane.released != lane.taken) {
            lane.released = lane.taken;
            if let Some(count) = self.attachment.count(lane.released_at) {
                count.store(lane.released, Ordering::Release);
            }
        }
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("port", &self.port()).finish_non_exhaustive()
    }
}

#[inline]
fn record_at(attachment: &Attachment, entry: u32) -> Option<EventRecord> {
    attachment.receive_area.lent(entry as usize, size_of::<EventRecord>()).map(bytemuck::pod_read_unaligned)
}

/// Some events, with the frames that hold their payloads. Dropping it gives the frames back to the router.
///
/// A payload cannot outlive its batch:
///
/// ```compile_fail,E0505
/// # use net64_node::{Event, Node};
/// # let (mut inbox, _) = Node::builder().attach().unwrap();
/// let batch = inbox.recv().unwrap();
/// let Some(Event::Packet { payload, .. }) = batch.iter().next() else { return };
/// drop(batch);
/// println!("{payload:?}");
/// ```
#[derive(Debug)]
#[must_use = "dropping a batch discards its events"]
pub struct Batch<'a> {
    inbox: &'a mut Inbox,
}

impl Batch<'_> {
    /// The events, in order. Those of a session that the node has [closed](crate::Outbox::close) are left out, even if
    /// it does so half-way through.
    #[inline]
    pub fn iter(&self) -> Events<'_> {
        let Inbox { attachment, entries, held, .. } = &*self.inbox;
        Events { attachment, entries: &entries[..*held], opened: false }
    }

    /// Whether the wait ended with nothing received.
    pub fn is_empty(&self) -> bool {
        self.inbox.held == 0
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.inbox.release();
    }
}

impl<'b> IntoIterator for &'b Batch<'_> {
    type Item = Event<'b>;
    type IntoIter = Events<'b>;

    #[inline]
    fn into_iter(self) -> Events<'b> {
        self.iter()
    }
}

/// The iterator over a [`Batch`].
#[derive(Clone)]
pub struct Events<'b> {
    attachment: &'b Attachment,
    entries: &'b [u32],
    /// The first entry is two events, and its `Opened` has been given.
    opened: bool,
}

impl<'b> Iterator for Events<'b> {
    type Item = Event<'b>;

    #[inline]
    fn next(&mut self) -> Option<Event<'b>> {
        loop {
            let (&entry, rest) = self.entries.split_first()?;
            let record = record_at(self.attachment, entry)?;
            let session = Session::from_bits(record.session);
            let peer = SocketAddr::new(Ip(record.peer_ip).into(), record.peer_port);
            let is_open = self.attachment.sessions.get(session.0).is_some();
            self.opened = is_open && record.kind == EventRecord::OPENED && !self.opened;
            if self.opened {
                return Some(Event::Opened { session, peer });
            }
            self.entries = rest;
            match record.kind {
                EventRecord::PACKET | EventRecord::OPENED if is_open => {
                    let start = entry as usize + size_of::<EventRecord>();
                    let payload = self.attachment.receive_area.lent(start, record.len.into())?;
                    return Some(Event::Packet { session, peer, payload });
                }
                EventRecord::CLOSED if is_open => {
                    let reason = match record.detail {
                        EventRecord::IDLE => CloseReason::Idle,
                        EventRecord::NOT_ACCEPTED => CloseReason::NotAccepted,
                        _ => CloseReason::Other,
                    };
                    return Some(Event::Closed { session, peer, reason });
                }
                _ => {}
            }
        }
    }
}

impl fmt::Debug for Events<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
