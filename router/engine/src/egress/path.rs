//! What becomes of an entry of a node's outbox, from top to bottom.
//!
//! A new rule for replies goes in [`prepare_reply`](SendPath::prepare_reply), which every reply passes.

use std::sync::atomic::Ordering;

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, MAX_PAYLOAD, Span};
use net64_abi::record::SendRecord;

use super::copies::Copies;
use super::outbox::{OutboxReader, is_send, read_record};
use crate::counters::{Counters, DropReason};
use crate::routes::RoutesView;
use crate::sessions::{Entries, Session, State, StateWord};
use crate::shared_state::SharedState;
use crate::shared_words::Corrupt;
use crate::wire::{Framer, LONG_PAYLOAD, SEND_HEADROOM, Shape};

/// How many entries go through each pass before the next begins, so that their cache misses overlap.
pub(super) const STAGE: usize = 64;

/// The parts of a TX worker that an entry can touch, borrowed for one batch of one node.
pub(super) struct SendPath<'p, 'a> {
    pub(super) shared: &'a SharedState,
    pub(super) memory: Memory<'a>,
    /// The node's send area, outside which no frame of its can be made.
    pub(super) area: Memory<'a>,
    /// Where `area` starts in `memory`.
    pub(super) area_offset: u32,
    pub(super) loop_index: u8,
    pub(super) takes_shortcuts: bool,
    pub(super) outbox: &'p mut OutboxReader,
    pub(super) routes: RoutesView<'p>,
    /// A copy, so that the compiler knows that no write to a frame changes it.
    pub(super) framer: Framer,
    pub(super) copies: &'p mut Copies,
    pub(super) counters: &'p mut Counters,
}

/// How far a batch got.
#[derive(Default)]
pub(super) struct Served {
    /// How many entries were served. The one after them, if there is one, is corrupt.
    pub(super) entries: usize,
    /// How many Ethernet frames those made.
    pub(super) frames: usize,
}

/// How a reply is to leave.
enum Prepared {
    /// Its headers have been written, for AF_XDP.
    Frame(Span),
    /// Only the kernel can send it: it has no known route, or is too long.
    ForKernel {
        flow: Flow,
        scope: u32,
    },
    Dropped(DropReason),
    /// Its session changed while it was being read, and must be looked up again.
    Raced,
}

impl<'a> SendPath<'_, 'a> {
    /// Serves entries in order, up to the first that is corrupt. `frames` must have room for one from each entry.
    pub(super) fn serve_batch(
        &mut self,
        entries: &[u32],
        records: &mut [SendRecord; STAGE],
        frames: &mut [Span],
    ) -> Served {
        let mut served = Served::default();
        for entries in entries.chunks(STAGE) {
            let sessions = self.shared.sessions.entries();
            let Some(mut records) = read_records(self.area, sessions, entries, records) else { break };
            loop {
                if self.takes_shortcuts {
                    let framed = self.take_shortcuts(records, &mut frames[served.frames..]);
                    served.entries += framed;
                    served.frames += framed;
                    records = &records[framed..];
                }
                let Some(record) = records.split_off_first() else { break };
                let Ok(frame) = self.serve(record) else { return served };
                served.entries += 1;
                if let Some(frame) = frame {
                    frames[served.frames] = frame;
                    served.frames += 1;
                }
            }
        }
        served
    }

    /// Does what any entry asks, and returns the Ethernet frame if it makes one.
    #[inline(never)]
    fn serve(&mut self, record: &SendRecord) -> Result<Option<Span>, Corrupt> {
        let address = Address::from_bits(record.session);
        match record.kind {
            _ if is_send(record) && self.lies_in_area(record) => match self.send(address, record) {
                Ok(frame) => return Ok(frame),
                Err(reason) => self.counters.count_drops(reason, 1),
            },
            SendRecord::ACCEPT => self.accept(address),
            SendRecord::CLOSE => self.close(address),
            SendRecord::BARRIER => self.outbox.add_barrier(),
            _ => return Err(Corrupt),
        }
        Ok(None)
    }

    /// Whether a record's payload, and the headroom that it needs, lie in the node's own send area.
    #[inline(always)]
    fn lies_in_area(&self, record: &SendRecord) -> bool {
        let has_headroom = record.payload >= SEND_HEADROOM || record.kind == SendRecord::SHARE;
        has_headroom && record.len <= MAX_PAYLOAD && self.area.slice(record.payload, record.len.into()).is_some()
    }

    /// Where the payload is of a record that [lies in the area](Self::lies_in_area).
    #[inline(always)]
    fn payload_of(&self, record: &SendRecord) -> Span {
        Span { offset: self.area_offset + record.payload, len: record.len.into() }
    }

    /// Returns a reply's Ethernet frame, or else queues the reply for a kernel socket.
    #[inline(always)]
    fn send(&mut self, address: Address, record: &SendRecord) -> Result<Option<Span>, DropReason> {
        loop {
            let session = self.own_session(address)?;
            self.routes.update_hint(session.endpoints().addresses, session.route_hint());
            match self.prepare_reply(Shape::Any, session, record) {
                Prepared::Frame(frame) => return Ok(Some(frame)),
                Prepared::ForKernel { flow, scope } => {
                    self.outbox.queue_datagram(Datagram { flow, scope, payload: self.payload_of(record) });
                    return Ok(None);
                }
                Prepared::Dropped(reason) => return Err(reason),
                Prepared::Raced => {}
            }
        }
    }

    /// The session with this address, provided that it is open and that the entry came by its own node's own lane.
    #[inline(always)]
    fn own_session(&self, address: Address) -> Result<Session<'a>, DropReason> {
        let session = self.shared.sessions.find(address).ok_or(DropReason::SessionClosed)?;
        let is_own = session.node() == self.outbox.node() && session.home() == self.loop_index;
        if !is_own || session.state() == State::Inherited {
            return Err(DropReason::ForeignSession);
        }
        Ok(session)
    }

    /// Applies a session's limits to a reply, and writes its headers if AF_XDP can send it.
    #[inline(always)]
    fn prepare_reply(&mut self, shape: Shape, session: Session<'_>, record: &SendRecord) -> Prepared {
        let endpoints = session.endpoints();
        let origin = session.origin();
        if !session.confirm() {
            return Prepared::Raced;
        }

        if session.state() == State::Pending
            && let Err(reason) = self.charge_pending(session, record)
        {
            return Prepared::Dropped(reason);
        }

        if let Some(next_hop) = self.routes.follow(endpoints.addresses, session.route_hint(), origin) {
            if record.kind != SendRecord::SHARE {
                let in_area = Span { offset: record.payload, len: record.len.into() };
                if let Some(frame) = self.framer.wrap(shape, self.area, in_area, endpoints, next_hop) {
                    return Prepared::Frame(Span { offset: self.area_offset + frame.offset, ..frame });
                }
            } else if let Some(copy) = self.copies.copy(self.memory, self.payload_of(record))
                && let Some(frame) = self.framer.wrap(shape, self.memory, copy, endpoints, next_hop)
            {
                self.copies.keep();
                return Prepared::Frame(frame);
            }
        }
        Prepared::ForKernel { flow: endpoints.flow(), scope: origin.scope() }
    }

    /// Charges a reply to a pending session's allowance or, if the node vouches for it, to its port's budget.
    fn charge_pending(&self, session: Session<'_>, record: &SendRecord) -> Result<(), DropReason> {
        if self.shared.sessions.charge_allowance(session.index(), record.len) {
            return Ok(());
        }
        if record.kind != SendRecord::VOUCH {
            return Err(DropReason::Allowance);
        }
        let now = self.shared.coarse_time.load(Ordering::Relaxed);
        if self.outbox.vouch(record.len.into(), now) { Ok(()) } else { Err(DropReason::VouchBudget) }
    }

    /// A session that has just expired stays closed, and the notice of that is on its way to the node.
    fn accept(&self, address: Address) {
        while let Ok(session) = self.own_session(address) {
            if session.state() != State::Pending || self.shared.sessions.advance(session, State::Accepted) {
                break;
            }
        }
    }

    fn close(&self, address: Address) {
        while let Ok(session) = self.own_session(address) {
            if self.shared.sessions.advance(session, State::Closed) {
                break;
            }
        }
    }

    /// Serves the plain replies at the front of `records`, short IPv4 ones first, and returns how many there were.
    #[inline]
    fn take_shortcuts(&mut self, records: &[SendRecord], frames: &mut [Span]) -> usize {
        let short = self.frame_plain_replies::<true>(records, frames);
        if short == records.len() {
            return short;
        }
        short + self.frame_plain_replies::<false>(&records[short..], &mut frames[short..])
    }

    /// The shortcut: serves entries for as long as each is a plain reply to an accepted session and becomes a frame, as
    /// nearly all do. It skips only the general check of whose the session is, and the search for its route.
    ///
    /// The entry at which it stops is served again the general way, so `prepare_reply` must have charged it nothing.
    #[inline(never)]
    fn frame_plain_replies<const SHORT_IPV4: bool>(&mut self, records: &[SendRecord], frames: &mut [Span]) -> usize {
        let shape = if SHORT_IPV4 { Shape::ShortIpv4 } else { Shape::Any };
        let sessions = self.shared.sessions.entries();
        let lane_word = StateWord::new(State::Accepted, self.loop_index, self.outbox.node());
        let mut count = 0;
        for (record, slot) in records.iter().zip(frames) {
            let address = Address::from_bits(record.session);
            let accepted = |is_v6| lane_word.of_session(address.generation(), is_v6);
            // The framer makes no frame outside the send area, so only the headroom needs a check here.
            if record.kind != SendRecord::SEND
                || record.payload < SEND_HEADROOM
                || (SHORT_IPV4 && u32::from(record.len) >= LONG_PAYLOAD)
            {
                break;
            }
            let Some(session) = sessions.at_address(address) else { break };
            let prepared = if let Some(session) = session.if_word_is(accepted(false)) {
                self.prepare_reply(shape, session, record)
            } else if !SHORT_IPV4 && let Some(session) = session.if_word_is(accepted(true)) {
                self.prepare_reply(shape, session, record)
            } else {
                break;
            };
            let Prepared::Frame(frame) = prepared else { break };
            *slot = frame;
            count += 1;
        }
        count
    }
}

/// Copies out the records that entries point at, and starts fetching their sessions. Returns `None` if one points outside
/// the node's send area.
#[inline(never)]
fn read_records<'r>(
    area: Memory<'_>,
    sessions: Entries<'_>,
    entries: &[u32],
    records: &'r mut [SendRecord],
) -> Option<&'r [SendRecord]> {
    for &entry in entries {
        // The SDK puts a record in its payload's headroom, so this fetches the start of the payload too.
        area.prefetch_lines(entry, 3);
    }
    for (record, &entry) in records.iter_mut().zip(entries) {
        *record = read_record(area, entry)?;
        sessions.prefetch_address(Address::from_bits(record.session));
    }
    records.get(..entries.len())
}
