//! The receiving ends of one router's lanes, and the entries that the node holds from them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use net64_abi::address::Address;
use net64_abi::lane;
use net64_abi::packet::Ip;
use net64_abi::record::EventRecord;
use shm_ring::{Consumer, Signal};

use crate::attachment::Attachment;
use crate::sessions::Open;
use crate::staleness::{GROUP, Staleness};
use crate::{Error, Session};

/// About as many cache misses as a core can have under way.
const FETCH_AHEAD: usize = 16;

pub(crate) struct Lanes {
    pub(crate) attachment: Arc<Attachment>,
    pub(crate) signal: Signal,
    lanes: Vec<Lane>,
    /// Read first in the next batch, so that no lane is always last.
    first_lane: usize,
    /// Room for a batch, of which the first `held` are the entries whose frames we hold.
    entries: Box<[u32]>,
    held: usize,
    holds_closed: bool,
    staleness: Staleness,
    /// By session index, for the events that the SDK makes itself.
    peers: Box<[([u8; 16], u16)]>,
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
            holds_closed: false,
            staleness: Staleness::new(&attachment.welcome, capacity),
            peers: bytemuck::zeroed_slice_box(attachment.welcome.session_indices.min(Address::INDICES) as usize),
            attachment,
        })
    }

    /// Goes on with the sessions that both this router and the `last` lanes have, and returns the others of those.
    pub(crate) fn succeed(&mut self, last: &Self) -> Vec<(Session, SocketAddr)> {
        let (sessions, earlier) = (&self.attachment.sessions, &last.attachment.sessions);
        for kept in self.attachment.kept() {
            let session = Address::from_bits(kept.session);
            if let (Some(_), Some(peer)) = (earlier.get(session), self.peers.get_mut(session.index() as usize)) {
                *peer = last.peers[session.index() as usize];
                sessions.open(session, Open { lane: kept.lane as usize, pending: kept.accepted == 0 });
            }
        }
        let with_peer = |session: Address| {
            let (ip, port) = last.peers[session.index() as usize];
            (Session(session), SocketAddr::new(Ip(ip).into(), port))
        };
        earlier.all().filter(|&session| sessions.get(session).is_none()).map(with_peer).collect()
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
    pub(crate) fn take(&mut self) -> Result<bool, Error> {
        let Attachment { sessions, receive_area, .. } = &*self.attachment;
        self.staleness.start_batch();
        for number in (self.first_lane..self.lanes.len()).chain(0..self.first_lane) {
            let (lane, room) = (&mut self.lanes[number], &mut self.entries[self.held..]);
            let count = lane.ring.pop_batch(room).map_err(|_| Error::Protocol("inbox"))?;
            lane.taken += count as u64;
            self.held += count;
            // A tick's records are cold. Asking for them ahead lets their cache misses overlap.
            let (entries, fetch) = (&room[..count], |&entry: &u32| receive_area.prefetch(entry));
            entries.iter().take(FETCH_AHEAD).for_each(fetch);
            for (at, &entry) in entries.iter().enumerate() {
                entries.get(at + FETCH_AHEAD).into_iter().for_each(fetch);
                let record = self.attachment.record_at(entry).ok_or(Error::Protocol("inbox"))?;
                let session = Address::from_bits(record.session);
                if record.kind != EventRecord::PACKET {
                    self.holds_closed |= record.kind == EventRecord::CLOSED;
                    if !matches!(record.kind, EventRecord::OPENED | EventRecord::INHERITED) {
                        continue;
                    }
                    sessions.open(session, Open { lane: number, pending: record.kind == EventRecord::OPENED });
                    if let Some(peer) = self.peers.get_mut(session.index() as usize) {
                        *peer = (record.peer_ip, record.peer_port);
                    }
                }
                if sessions.get(session).is_some_and(|open| open.pending) {
                    sessions.credit(session, record.len);
                }
            }
            let ends = entries.first().into_iter().chain(entries.last());
            ends.filter_map(|&entry| self.attachment.record_at(entry)).for_each(|end| self.staleness.note(end.arrived));
        }
        if self.held == self.entries.len() {
            self.first_lane = (self.first_lane + 1) % self.lanes.len();
        }
        Ok(self.held > 0)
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
            let is_packet = matches!(record.kind, EventRecord::PACKET | EventRecord::OPENED);
            let open = self.attachment.sessions.get(Address::from_bits(record.session))?;
            self.attachment
                .count(self.lanes[open.lane].start + lane::STALE)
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
        if std::mem::take(&mut self.holds_closed) {
            let records = self.held().iter().filter_map(|&entry| self.attachment.record_at(entry));
            for record in records.filter(|record| record.kind == EventRecord::CLOSED) {
                self.attachment.sessions.close(Address::from_bits(record.session));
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
