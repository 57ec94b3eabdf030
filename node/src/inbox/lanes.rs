//! The receiving ends of one router's lanes, and the entries that the node holds from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;
use net64_abi::{cookie, lane};
use shm_ring::{Consumer, Signal};

use super::overload::Backlog;
use super::parts::Joiner;
use super::peers::{LaneProgress, Peers};
use super::staleness::{GROUP_LEN, Staleness};
use super::updates::Updates;
use super::wait_times::WaitSampler;
use crate::attachment::Attachment;
use crate::phase::Phase;
use crate::relay::Relay;
use crate::{Error, Event, losses};

/// How many records are asked for ahead of the one being read: about as many cache misses as a core can have under way.
const PREFETCH_DISTANCE: usize = 16;

/// Takes the place of an entry that is not an event, until the batch is compacted.
const HIDDEN: u32 = u32::MAX;

/// An inbox ring from each of the router's receive loops, and the batch that has been taken from them.
pub(crate) struct ReceiveLanes {
    attachment: Arc<Attachment>,
    /// The wake word on which the node sleeps.
    signal: Signal,
    lanes: Vec<Lane>,
    /// The lane that the next batch reads first. It moves on after a full batch, so that no lane is always last.
    first_lane: usize,
    max_batch: usize,
    /// The length of an answer to a challenge if the node asks for cookies, and otherwise one that no payload has.
    answer_len: u16,
    /// Room for a batch. The node holds the frames of the first `held` entries.
    entries: Box<[u32]>,
    held: usize,
    joiner: Joiner,
    updates: Updates,
    staleness: Staleness,
    wait_sampler: WaitSampler,
}

struct Lane {
    ring: Consumer,
    capacity: usize,
    /// Where the lane starts in the segment.
    start: usize,
    /// How many entries have been popped, and how many of those have been given back.
    taken: u64,
    released: u64,
}

impl ReceiveLanes {
    pub(crate) fn new(
        attachment: Arc<Attachment>,
        relay: Arc<Relay>,
        max_batch: usize,
        has_cookies: bool,
    ) -> Result<Self, Error> {
        let mut lanes = Vec::new();
        let mut capacity = 0;
        for start in attachment.lane_starts() {
            let ring = attachment.ring(start + lane::INBOX)?;
            capacity += ring.capacity();
            let consumer = ring.consumer().map_err(Error::ring)?;
            lanes.push(Lane { ring: consumer, capacity: ring.capacity(), start, taken: 0, released: 0 });
        }

        let capacity = capacity.min(max_batch);
        Ok(Self {
            signal: attachment.signal(lane::NODE_SIGNAL)?,
            lanes,
            first_lane: 0,
            max_batch,
            answer_len: if has_cookies { cookie::LEN as u16 } else { u16::MAX },
            entries: vec![0; capacity].into(),
            held: 0,
            joiner: Joiner::new(&attachment),
            updates: Updates::new(relay, capacity),
            staleness: Staleness::new(attachment.welcome(), capacity),
            wait_sampler: WaitSampler::default(),
            attachment,
        })
    }

    /// Opens the lanes of the router that replaces this one.
    pub(super) fn for_next_router(&self, attachment: Arc<Attachment>) -> Result<Self, Error> {
        Self::new(attachment, self.relay().clone(), self.max_batch, self.answer_len != u16::MAX)
    }

    /// Carries the sessions of the `last` router over to this one, with an event for each that is not as it was.
    pub(super) fn restore_sessions(&mut self, last: &Attachment, events: &mut Vec<Event<'static>>) {
        self.updates.restore_sessions(&self.attachment, last.sessions(), events);
    }

    #[inline]
    pub(super) fn attachment(&self) -> &Attachment {
        &self.attachment
    }

    #[inline]
    pub(super) fn relay(&self) -> &Arc<Relay> {
        self.updates.relay()
    }

    #[inline]
    pub(super) fn signal(&self) -> &Signal {
        &self.signal
    }

    /// Whether no lane has an entry waiting.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.iter().all(|lane| lane.ring.is_empty())
    }

    /// The most packets in a batch.
    pub(super) fn max_batch(&self) -> usize {
        self.entries.len()
    }

    /// How many entries the lanes can hold.
    pub(super) fn capacity(&self) -> usize {
        self.lanes.iter().map(|lane| lane.capacity).sum()
    }

    /// Whether unread entries take up more than an eighth of any lane.
    pub(super) fn is_filling_up(&self) -> bool {
        self.lanes.iter().any(|lane| lane.ring.len() + (lane.taken - lane.released) as usize > lane.capacity / 8)
    }

    /// How long the router now lets a packet wait for the node.
    pub(super) fn stale_after(&self) -> Duration {
        match self.attachment.word(lane::STALE_AFTER).map(|word| word.load(Ordering::Relaxed)) {
            None | Some(u64::MAX) => Duration::MAX,
            Some(limit_ns) => Duration::from_nanos(limit_ns),
        }
    }

    /// Counts a packet that has left its lane, and that the node will never read, as a stale one.
    pub(super) fn count_skipped_packet(&self) {
        if let Some(counter) = self.attachment.word(lane::FIRST_LANE + lane::STALE) {
            counter.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Opens the sessions whose ends are among these saved events, until the next release.
    pub(super) fn reopen_ended<'a>(&mut self, saved: impl Iterator<Item = Event<'a>>) {
        self.updates.reopen_ended(&self.attachment, saved);
    }

    /// The entries of the batch.
    #[inline]
    pub(super) fn held(&self) -> &[u32] {
        &self.entries[..self.held]
    }

    /// How far the node has read the lane by which its messages come.
    pub(super) fn message_progress(&self) -> LaneProgress {
        let lane = &self.lanes[self.attachment.address().index() as usize % self.lanes.len()];
        LaneProgress { taken: lane.taken, waiting: lane.ring.len() as u64 }
    }

    /// Pops a batch, applies what it says of sessions and nodes, and returns whether it has any event.
    #[inline]
    pub(super) fn take_batch(
        &mut self,
        peers: &mut Peers,
        own_events: &mut Vec<Event<'static>>,
    ) -> Result<bool, Error> {
        loop {
            let has_hidden = self.pop(peers, own_events)?;
            if has_hidden {
                self.remove_hidden();
            }
            // Hidden entries that have caused events are not released yet. Their sender takes a release to mean that the
            // node has seen those events.
            let has_events = self.held > 0 || !own_events.is_empty();
            if has_events || !has_hidden {
                return Ok(has_events);
            }
            self.release();
        }
    }

    /// Fills the batch from the lanes, and returns whether any of its entries is hidden.
    fn pop(&mut self, peers: &mut Peers, own_events: &mut Vec<Event<'static>>) -> Result<bool, Error> {
        let attachment = &*self.attachment;
        let sessions = attachment.sessions();
        let limit_at = |offset| attachment.word(offset).map_or(u64::MAX, |word| word.load(Ordering::Relaxed));
        self.staleness.start_batch(limit_at(lane::STALE_AFTER), limit_at(lane::STALE_IN_OVERLOAD));

        let mut has_hidden = false;
        for number in (self.first_lane..self.lanes.len()).chain(0..self.first_lane) {
            let lane = &mut self.lanes[number];
            let room = &mut self.entries[self.held..];
            let count = lane.ring.pop_batch(room).map_err(|_| Error::Protocol("inbox"))?;
            lane.taken += count as u64;
            self.held += count;
            let entries = &mut room[..count];

            // Records that have waited for a tick are not in cache. Asking for them ahead lets the misses overlap.
            for &entry in entries.iter().take(PREFETCH_DISTANCE) {
                attachment.prefetch(entry);
            }
            for position in 0..entries.len() {
                if let Some(&ahead) = entries.get(position + PREFETCH_DISTANCE) {
                    attachment.prefetch(ahead);
                }
                let entry = &mut entries[position];
                let Some(record) = attachment.record_at(*entry) else { return Err(Error::Protocol("inbox")) };
                let session = Address::from_bits(record.session);
                if record.kind != EventRecord::PACKET {
                    let whole = match record.kind {
                        EventRecord::PART => self.joiner.add_part(attachment, number, *entry)?,
                        _ => Some(*entry),
                    };
                    let shown =
                        whole.and_then(|whole| self.updates.apply(attachment, number, whole, peers, own_events));
                    *entry = shown.unwrap_or(HIDDEN);
                    has_hidden |= *entry == HIDDEN;
                } else if record.len == self.answer_len && is_answer(attachment, *entry, &record) {
                    *entry = HIDDEN;
                    has_hidden = true;
                } else if sessions.get(session).is_some_and(|status| status.is(Phase::Pending)) {
                    sessions.credit(session, record.len);
                }
            }

            let shown = || entries.iter().filter(|&&entry| entry != HIDDEN);
            if let (Some(&first), Some(&last)) = (shown().next(), shown().next_back()) {
                for entry in [first, last] {
                    if let Some(record) = attachment.record_at(entry) {
                        self.staleness.note_arrival(record.arrived);
                    }
                }
            }
            self.wait_sampler.sample(entries, attachment);
        }

        if self.held == self.entries.len() {
            self.first_lane = (self.first_lane + 1) % self.lanes.len();
        }
        Ok(has_hidden)
    }

    #[cold]
    fn remove_hidden(&mut self) {
        let mut kept = 0;
        for position in 0..self.held {
            if self.entries[position] != HIDDEN {
                self.entries[kept] = self.entries[position];
                kept += 1;
            }
        }
        self.held = kept;
    }

    /// Whether a session is of another host, which relays it to this node.
    #[cold]
    #[inline(never)]
    pub(super) fn is_relayed(&self, session: Address) -> bool {
        self.attachment.is_remote(session) && self.relay().phase_of(session).is_some()
    }

    /// Returns a bit for each stale packet in one group of the batch's entries. The first call for a group counts those
    /// packets for the router.
    #[inline(never)]
    pub(super) fn stale_in_group(&self, group: usize) -> u16 {
        self.staleness.stale_in_group(group, || self.backlog_at(group), |is_stale| self.count_stale(group, is_stale))
    }

    /// How far behind the node is, as it comes to this group of the batch.
    #[cold]
    fn backlog_at(&self, group: usize) -> Backlog {
        let in_batch = self.held.saturating_sub(group * GROUP_LEN);
        let in_rings: usize = self.lanes.iter().map(|lane| lane.ring.len()).sum();
        Backlog { waiting: (in_batch + in_rings) as u64, lost: losses::lost_to_backlog(&self.attachment) }
    }

    #[cold]
    fn count_stale(&self, group: usize, is_stale: &dyn Fn(u64) -> bool) -> u16 {
        let mut stale = 0;
        for (bit, &entry) in self.held().iter().skip(group * GROUP_LEN).take(GROUP_LEN).enumerate() {
            if let Some(record) = self.attachment.record_at(entry)
                && can_go_stale(&record)
                && is_stale(record.arrived)
                && let Some(counter) = self.stale_counter(Address::from_bits(record.session))
            {
                counter.fetch_add(1, Ordering::Relaxed);
                stale |= 1 << bit;
            }
        }
        stale
    }

    /// The word that counts a session's stale packets, or `None` if the session has closed.
    fn stale_counter(&self, session: Address) -> Option<&AtomicU64> {
        let lane = match self.attachment.sessions().get(session) {
            Some(status) => status.lane(),
            None if self.is_relayed(session) => 0,
            None => return None,
        };
        self.attachment.word(self.lanes.get(lane)?.start + lane::STALE)
    }

    /// Ends the batch, and gives back every frame that the node holds.
    pub(super) fn release(&mut self) {
        self.updates.finish_batch(&self.attachment);
        self.joiner.release();
        self.held = 0;
        for lane in self.lanes.iter_mut().filter(|lane| lane.released != lane.taken) {
            lane.released = lane.taken;
            if let Some(released) = self.attachment.word(lane.start + lane::RELEASED) {
                released.store(lane.released, Ordering::Release);
            }
        }
    }
}

/// Whether a packet answers a challenge. A client that was challenged several times answers each, though one opens its session.
#[cold]
fn is_answer(attachment: &Attachment, entry: u32, record: &EventRecord) -> bool {
    attachment.payload_at(entry, record).is_some_and(|payload| payload.starts_with(&cookie::ANSWER))
}

/// Whether a record has a client's datagram, other than one that waited for a hand-off.
fn can_go_stale(record: &EventRecord) -> bool {
    matches!(record.kind, EventRecord::PACKET | EventRecord::OPENED | EventRecord::ROAMED)
        && !matches!(record.detail, EventRecord::HELD | EventRecord::BY_COOKIE)
}
