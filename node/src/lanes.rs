//! The receiving ends of one router's lanes, and the entries that the node holds from them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use net64_abi::address::Address;
use net64_abi::control::Welcome;
use net64_abi::lane;
use net64_abi::record::{EventRecord, MessageHeader};
use shm_ring::{Consumer, Signal};

use crate::acquaintances::Acquaintances;
use crate::attachment::{Attachment, peer_of};
use crate::sessions::{Open, Phase};
use crate::staleness::{GROUP, Staleness};
use crate::waits::Sampler;
use crate::{CloseReason, Error, Event, Session, StayReason};

/// About as many cache misses as a core can have under way.
const FETCH_AHEAD: usize = 16;

/// In place of an entry that is no event.
const HIDDEN: u32 = u32::MAX;

pub(crate) struct Lanes {
    pub(crate) attachment: Arc<Attachment>,
    pub(crate) signal: Signal,
    lanes: Vec<Lane>,
    /// Read first in the next batch, so that no lane is always last.
    first_lane: usize,
    /// Room for a batch, of which the first `held` are the entries whose frames we hold.
    entries: Box<[u32]>,
    held: usize,
    /// What becomes of sessions when the batch is released: closed, or else plainly accepted.
    on_release: Vec<(Address, bool)>,
    staleness: Staleness,
    sampler: Sampler,
}

struct Lane {
    ring: Consumer,
    start: usize,
    taken: u64,
    released: u64,
}

impl Lanes {
    pub(crate) fn new(attachment: Arc<Attachment>, max_batch: usize) -> Result<Self, Error> {
        let (mut lanes, mut capacity) = (Vec::new(), 0);
        for start in attachment.lane_starts() {
            let ring = attachment.ring(start + lane::INBOX)?;
            capacity += ring.capacity();
            lanes.push(Lane { ring: ring.consumer().map_err(Error::ring)?, start, taken: 0, released: 0 });
        }
        let capacity = capacity.min(max_batch);
        Ok(Self {
            signal: attachment.signal(lane::NODE_SIGNAL)?,
            lanes,
            first_lane: 0,
            entries: vec![0; capacity].into(),
            held: 0,
            on_release: Vec::with_capacity(capacity),
            staleness: Staleness::new(&attachment.welcome, capacity),
            sampler: Sampler::default(),
            attachment,
        })
    }

    /// Goes on with the sessions that both this router and the `last` lanes have, and adds an event for each that is not as it
    /// was. No hand-off outlasts its router.
    pub(crate) fn succeed(&mut self, last: &Self, events: &mut Vec<Event<'static>>) {
        let (sessions, earlier) = (&self.attachment.sessions, &last.attachment.sessions);
        for kept in self.attachment.kept() {
            let session = Address::from_bits(kept.session);
            let Some(was) = earlier.get(session) else { continue };
            let phase = match was.phase() {
                _ if kept.accepted == 0 => Phase::Pending,
                phase if phase.is_leaving() => Phase::Stayed,
                _ => Phase::Accepted,
            };
            sessions.open(session, Open::new(kept.lane as usize, phase), earlier.peer(session), 0);
            if was.phase().is_leaving() {
                self.on_release.push((session, false));
                events.push(Event::Stayed { session: Session(session), reason: StayReason::RouterGone });
            }
        }
        let closed = |session| Event::Closed {
            session: Session(session),
            peer: earlier.peer(session),
            reason: CloseReason::RouterGone,
        };
        events.extend(earlier.all().filter(|&session| sessions.get(session).is_none()).map(closed));
    }

    /// Of the lane by which messages come: how many entries have been taken, and how many are waiting.
    pub(crate) fn mail_progress(&self) -> (u64, u64) {
        let Welcome { address, .. } = self.attachment.welcome;
        let lane = &self.lanes[Address::from_bits(address).index() as usize % self.lanes.len()];
        (lane.taken, lane.ring.len() as u64)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.iter().all(|lane| lane.ring.is_empty())
    }

    #[inline]
    pub(crate) fn held(&self) -> &[u32] {
        &self.entries[..self.held]
    }

    /// Pops a batch, notes what it says of sessions, and returns whether there was anything.
    #[inline]
    pub(crate) fn take(
        &mut self,
        acquaintances: &mut Acquaintances,
        own_events: &mut Vec<Event<'static>>,
    ) -> Result<bool, Error> {
        // The gateway takes a release to mean that the node has seen the events that its notices caused.
        while self.pop(acquaintances, own_events)? && !self.keep_events() && own_events.is_empty() {
            self.release();
        }
        Ok(self.held > 0 || !own_events.is_empty())
    }

    /// Returns whether any entry is hidden.
    fn pop(&mut self, acquaintances: &mut Acquaintances, own_events: &mut Vec<Event<'static>>) -> Result<bool, Error> {
        let Attachment { sessions, receive_area, .. } = &*self.attachment;
        let mut hides_any = false;
        let stale_after = self.attachment.count(lane::STALE_AFTER).map(|word| word.load(Ordering::Relaxed));
        self.staleness.start_batch(stale_after.unwrap_or(u64::MAX));
        for number in (self.first_lane..self.lanes.len()).chain(0..self.first_lane) {
            let (lane, room) = (&mut self.lanes[number], &mut self.entries[self.held..]);
            let count = lane.ring.pop_batch(room).map_err(|_| Error::Protocol("inbox"))?;
            lane.taken += count as u64;
            self.held += count;
            // A tick's records are cold. Asking for them ahead lets their cache misses overlap.
            let (entries, fetch) = (&mut room[..count], |&entry: &u32| receive_area.prefetch(entry));
            entries.iter().take(FETCH_AHEAD).for_each(fetch);
            for at in 0..entries.len() {
                entries.get(at + FETCH_AHEAD).into_iter().for_each(fetch);
                let record = self.attachment.record_at(entries[at]).ok_or(Error::Protocol("inbox"))?;
                let session = Address::from_bits(record.session);
                if record.kind != EventRecord::PACKET {
                    let effects = Effects { on_release: &mut self.on_release, acquaintances, own_events };
                    entries[at] = note(&self.attachment, number, entries[at], effects).unwrap_or(HIDDEN);
                    hides_any |= entries[at] == HIDDEN;
                } else if sessions.get(session).is_some_and(|open| open.is(Phase::Pending)) {
                    sessions.credit(session, record.len);
                }
            }
            let ends = entries.first().into_iter().chain(entries.last());
            ends.filter_map(|&entry| self.attachment.record_at(entry)).for_each(|end| self.staleness.note(end.arrived));
            self.sampler.pass(entries, &self.attachment);
        }
        if self.held == self.entries.len() {
            self.first_lane = (self.first_lane + 1) % self.lanes.len();
        }
        Ok(hides_any)
    }

    /// Leaves the hidden entries out, and returns whether any other is left.
    #[cold]
    fn keep_events(&mut self) -> bool {
        let all = std::mem::take(&mut self.held);
        for at in 0..all {
            self.entries[self.held] = self.entries[at];
            self.held += usize::from(self.entries[at] != HIDDEN);
        }
        self.held > 0
    }

    /// A bit for each stale packet among a group of the entries held. The router is told of them the first time.
    #[inline(never)]
    pub(crate) fn judge(&self, group: usize) -> u16 {
        self.staleness.judge(group, |is_stale| self.skip(group, is_stale))
    }

    #[cold]
    fn skip(&self, group: usize, is_stale: &dyn Fn(u64) -> bool) -> u16 {
        let counter_of = |&entry: &u32| {
            let record = self.attachment.record_at(entry)?;
            let is_packet = matches!(record.kind, EventRecord::PACKET | EventRecord::OPENED | EventRecord::ROAMED)
                && record.detail != EventRecord::HELD;
            let open = self.attachment.sessions.get(Address::from_bits(record.session))?;
            self.attachment
                .count(self.lanes.get(open.lane()).unwrap_or(&self.lanes[0]).start + lane::STALE)
                .filter(|_| is_packet && is_stale(record.arrived))
        };
        let mut verdict = 0;
        for (bit, counter) in self.held().iter().skip(group * GROUP).take(GROUP).map(counter_of).enumerate() {
            if let Some(counter) = counter {
                counter.fetch_add(1, Ordering::Relaxed);
                verdict |= 1 << bit;
            }
        }
        verdict
    }

    /// Gives back every frame that we hold.
    pub(crate) fn release(&mut self) {
        // Only now are sessions marked closed, so that answering an earlier packet of the batch was no error.
        while let Some((session, closes)) = self.on_release.pop() {
            match closes {
                true => self.attachment.sessions.close(session),
                false => _ = self.attachment.sessions.advance(session, |phase| phase == Phase::Stayed, Phase::Accepted),
            }
        }
        self.held = 0;
        for lane in self.lanes.iter_mut().filter(|lane| lane.released != lane.taken) {
            lane.released = lane.taken;
            if let Some(count) = self.attachment.count(lane.start + lane::RELEASED) {
                count.store(lane.released, Ordering::Release);
            }
        }
    }
}

/// What an entry can change besides the sessions.
struct Effects<'a> {
    on_release: &'a mut Vec<(Address, bool)>,
    acquaintances: &'a mut Acquaintances,
    own_events: &'a mut Vec<Event<'static>>,
}

/// Notes what an entry other than a packet says of sessions and nodes. Returns the entry of its event, if it has one.
#[inline(never)]
fn note(attachment: &Attachment, lane: usize, entry: u32, effects: Effects<'_>) -> Option<u32> {
    let record = attachment.record_at(entry)?;
    if matches!(record.kind, EventRecord::HANDED_OFF | EventRecord::STAYED) {
        attachment.hand_offs[lane].fetch_sub(1, Ordering::Relaxed);
    }
    if record.kind != EventRecord::MESSAGE {
        return note_session(attachment, lane, entry, effects.on_release);
    }
    let ((note, wrapped), is_notice) = (attachment.letter_at(entry, &record)?, record.detail == EventRecord::WRAPPED);
    let from = Address::from_bits(note.node);
    effects.acquaintances.hear(from, note.number, is_notice).then_some(())?;
    if !is_notice {
        return Some(entry);
    }
    // A record and its payload lie within the message as they would in a frame, so from here on they are read like any other.
    let (notice, payload) = wrapped.split_at_checked(size_of::<EventRecord>())?;
    let notice =
        Some(bytemuck::pod_read_unaligned::<EventRecord>(notice)).filter(|it| usize::from(it.len) == payload.len())?;
    let inner = entry + (size_of::<EventRecord>() + size_of::<MessageHeader>()) as u32;
    attachment.remote.hear(from, &notice, payload, effects.own_events).then_some(())?;
    match Address::from_bits(notice.session) {
        session if !session.is_session() => Some(inner),
        session if attachment.is_remote(session) => note_session(attachment, lane, inner, effects.on_release),
        _ => None,
    }
}

fn note_session(
    attachment: &Attachment,
    lane: usize,
    entry: u32,
    on_release: &mut Vec<(Address, bool)>,
) -> Option<u32> {
    let (sessions, record) = (&attachment.sessions, attachment.record_at(entry)?);
    let session = Address::from_bits(record.session);
    let open = |phase, offer| sessions.open(session, Open::new(lane, phase), peer_of(&record), offer);
    match record.kind {
        EventRecord::OPENED => {
            open(Phase::Pending, 0);
            sessions.get(session).inspect(|_| sessions.credit(session, record.len));
        }
        // The node may have closed it since.
        EventRecord::CONNECTED if record.detail == EventRecord::WAS_PENDING => {
            sessions.advance(session, |phase| phase == Phase::Pending, Phase::Accepted);
        }
        EventRecord::INHERITED | EventRecord::CONNECTED => open(Phase::Accepted, 0),
        EventRecord::OFFERED => {
            // It may have left earlier in this very batch.
            on_release.retain(|&(other, _)| other != session);
            open(Phase::Offered, attachment.letter_at(entry, &record)?.0.number);
        }
        EventRecord::CLOSED | EventRecord::HANDED_OFF => on_release.push((session, true)),
        EventRecord::FENCED => _ = sessions.advance(session, |phase| phase == Phase::Leaving, Phase::Fenced),
        EventRecord::STAYED if record.detail == EventRecord::GONE => return None,
        EventRecord::STAYED => {
            sessions.advance(session, Phase::is_leaving, Phase::Stayed);
            on_release.push((session, false));
        }
        _ => {}
    }
    Some(entry)
}
