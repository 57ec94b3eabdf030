//! What becomes of an entry of a node's outbox, from top to bottom.
//!
//! A new rule for replies goes in [`prepare_reply`](SendPath::prepare_reply), which every reply in an outbox passes exactly
//! once. A node's first datagram to a peer and its challenges are commands, which the receive loop sends.

use std::sync::atomic::Ordering;

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, MAX_PAYLOAD, Span};
use net64_abi::record::SendRecord;

use super::copies::Copies;
use super::in_flight::InFlight;
use super::outbox::{OutboxReader, is_send, read_record};
use super::wires::{Wires, on_wire};
use crate::counters::{Counters, DropReason};
use crate::port_counts::PortCounts;
use crate::sessions::{Entries, Session, SessionTable, State, StateWord, Terms};
use crate::shared_state::SharedState;
use crate::shared_words::Corrupt;
use crate::wire::{ECN_MASK, Endpoints, Framer, LONG_PAYLOAD, SEND_HEADROOM, Shape};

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
    pub(super) wires: Wires,
    pub(super) outbox: &'p mut OutboxReader,
    /// A copy, so that the compiler knows that no write to a frame changes it.
    pub(super) framer: Framer,
    pub(super) in_flight: &'p mut InFlight,
    pub(super) copies: &'p mut Copies,
    pub(super) counters: &'p mut Counters,
    pub(super) sent: &'p mut PortCounts,
}

/// How far a batch got.
#[derive(Default)]
pub(super) struct Served {
    /// How many entries were served. If those are not all, one of the rest is corrupt.
    pub(super) entries: usize,
    /// How many Ethernet frames those made.
    pub(super) frames: usize,
}

/// Where a session's replies go, as its entry said at one moment.
#[derive(Clone, Copy)]
struct Destination<'a> {
    session: Session<'a>,
    endpoints: Endpoints,
    scope: u32,
    lease: Terms,
}

impl<'a> Destination<'a> {
    /// Returns `None` if the session changed while it was being read, and so must be looked up again.
    #[inline(always)]
    fn of(session: Session<'a>) -> Option<Self> {
        let destination =
            Self { session, endpoints: session.endpoints(), scope: session.scope(), lease: session.lease().terms() };
        session.confirm().then_some(destination)
    }
}

/// Why a reply did not become an Ethernet frame.
#[derive(Clone, Copy)]
enum NoFrame {
    /// Only the kernel can send it: its session's lease does not cover it.
    ForKernel,
    Dropped(DropReason),
}

/// How far the shortcut got.
#[derive(Default)]
struct Run {
    framed: usize,
    /// What `prepare_reply` made of the next entry, if that ended the run. Acting on it within the loop would slow every
    /// round.
    next: Option<NoFrame>,
}

impl<'a> SendPath<'_, 'a> {
    /// Serves entries in order, and stops at or soon before one that is corrupt. `frames` must have room for one from each entry.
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
                let run = self.take_shortcuts(records, &mut frames[served.frames..]);
                served.entries += run.framed;
                served.frames += run.framed;
                records = &records[run.framed..];

                let Some(record) = records.split_off_first() else { break };
                let Ok(frame) = self.serve(record, run.next) else { return served };
                served.entries += 1;
                if let Some(frame) = frame {
                    frames[served.frames] = frame;
                    served.frames += 1;
                }
            }
        }
        served
    }

    /// Does what any entry asks, and returns the Ethernet frame if it makes one. `decided` is what the shortcut has already
    /// made of the entry, if anything.
    #[inline(never)]
    fn serve(&mut self, record: &SendRecord, decided: Option<NoFrame>) -> Result<Option<Span>, Corrupt> {
        let address = Address::from_bits(record.session);
        match record.kind {
            _ if is_send(record) && self.lies_in_area(record) => match self.send(address, record, decided) {
                Ok(frame) => return Ok(frame),
                Err(reason) => self.outbox.count_losses(self.counters, self.sent, reason, 1),
            },
            SendRecord::ACCEPT => self.accept(address, |sessions, session| sessions.accept_by_hand(session)),
            SendRecord::ADMIT => self.accept(address, |sessions, session| sessions.advance(session, State::Accepted)),
            SendRecord::CLOSE => self.close(address),
            SendRecord::BARRIER => self.outbox.add_barrier(),
            _ => return Err(Corrupt),
        }
        Ok(None)
    }

    /// Whether a record's payload, and the headroom that it needs, lie in the node's own send area.
    #[inline(always)]
    fn lies_in_area(&self, record: &SendRecord) -> bool {
        let has_headroom = record.payload >= SEND_HEADROOM || record.request() == SendRecord::SHARE;
        has_headroom && record.len <= MAX_PAYLOAD && self.area.slice(record.payload, record.len.into()).is_some()
    }

    /// Where the payload is of a record that [lies in the area](Self::lies_in_area).
    #[inline(always)]
    fn payload_of(&self, record: &SendRecord) -> Span {
        Span { offset: self.area_offset + record.payload, len: record.len.into() }
    }

    /// Returns a reply's Ethernet frame, or else queues the reply for a kernel socket.
    #[inline(always)]
    fn send(
        &mut self,
        address: Address,
        record: &SendRecord,
        decided: Option<NoFrame>,
    ) -> Result<Option<Span>, DropReason> {
        let to = loop {
            if let Some(destination) = Destination::of(self.own_session(address)?) {
                break destination;
            }
        };
        if to.session.word().is_shared() {
            self.shared.outbound.ask(address, self.shared.coarse_time.load(Ordering::Relaxed));
        }
        let outcome = match decided {
            Some(no_frame) => Err(no_frame),
            None => self.prepare_reply(Shape::Any, to, record),
        };
        match outcome {
            Ok(frame) => Ok(Some(frame)),
            Err(NoFrame::Dropped(reason)) => Err(reason),
            Err(NoFrame::ForKernel) => {
                self.queue_for_kernel(to, record);
                Ok(None)
            }
        }
    }

    /// Queues a reply for a kernel socket, and has it ask for its frame if that could earn its session a lease.
    fn queue_for_kernel(&mut self, to: Destination<'_>, record: &SendRecord) {
        self.shared.sessions.standing(to.session).note_reply();
        let is_v6 = to.session.word().is_v6();
        // A flood must not cost more than it has to, so a pending session gets no lease.
        let wants_frame = self.wires.are_any()
            && to.session.state() != State::Pending
            && self.framer.could_wrap(record.len, is_v6)
            && to.session.lease().ask(record, is_v6);
        let datagram = Datagram {
            scope: to.scope,
            options: record.options(),
            wants_frame,
            ..Datagram::new(to.endpoints.flow(), self.payload_of(record))
        };
        self.outbox.queue_datagram(to.session.index(), datagram);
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
    fn prepare_reply(&mut self, shape: Shape, to: Destination<'_>, record: &SendRecord) -> Result<Span, NoFrame> {
        if to.session.state() == State::Pending {
            self.charge_pending(to.session, record).map_err(NoFrame::Dropped)?;
        }
        self.sent.count_packet(to.endpoints.flow().local_port, record.len);

        let wire = to.lease.wire();
        if !self.wires.has(wire) || !to.lease.cover(record) || self.outbox.has_queued_for(to.session.index()) {
            return Err(NoFrame::ForKernel);
        }

        self.in_flight.note_session(to.session.index());
        let headers = to.lease.headers();
        let ecn = record.options().tos & ECN_MASK;
        if record.request() == SendRecord::SHARE || self.outbox.is_isolated() {
            let payload = self.area.slice(record.payload, record.len.into()).ok_or(NoFrame::ForKernel)?;
            let copy = self.copies.copy(self.memory, payload).ok_or(NoFrame::ForKernel)?;
            let frame =
                self.framer.wrap(shape, self.memory, copy, to.endpoints, headers, ecn).ok_or(NoFrame::ForKernel)?;
            self.copies.keep();
            return Ok(on_wire(frame, wire));
        }
        let in_area = Span { offset: record.payload, len: record.len.into() };
        let frame =
            self.framer.wrap(shape, self.area, in_area, to.endpoints, headers, ecn).ok_or(NoFrame::ForKernel)?;
        Ok(on_wire(Span { offset: self.area_offset + frame.offset, ..frame }, wire))
    }

    /// Charges a reply to a pending session's allowance or, if the node vouches for it, to its port's budget.
    fn charge_pending(&self, session: Session<'_>, record: &SendRecord) -> Result<(), DropReason> {
        if self.shared.sessions.charge_allowance(session.index(), record.len) {
            return Ok(());
        }
        if record.request() != SendRecord::VOUCH {
            return Err(DropReason::Allowance);
        }
        let now = self.shared.coarse_time.load(Ordering::Relaxed);
        if self.outbox.vouch(record.len.into(), now) { Ok(()) } else { Err(DropReason::VouchBudget) }
    }

    /// A session that has just expired stays closed, and the notice of that is on its way to the node.
    fn accept(&self, address: Address, accept: impl Fn(&SessionTable, Session<'_>) -> bool) {
        while let Ok(session) = self.own_session(address) {
            if session.state() != State::Pending || accept(&self.shared.sessions, session) {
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

    /// Serves the plain replies at the front of `records`: first the short IPv4 ones, and then any.
    #[inline]
    fn take_shortcuts(&mut self, records: &[SendRecord], frames: &mut [Span]) -> Run {
        if !self.takes_shortcuts {
            return Run::default();
        }
        let short = self.frame_plain_replies::<true>(records, frames);
        if short.framed == records.len() || short.next.is_some() {
            return short;
        }
        let any = self.frame_plain_replies::<false>(&records[short.framed..], &mut frames[short.framed..]);
        Run { framed: short.framed + any.framed, ..any }
    }

    /// The shortcut: serves entries for as long as each is a plain reply to an accepted session, as nearly all are. It
    /// skips only the general check of whose the session is.
    #[inline(never)]
    fn frame_plain_replies<const SHORT_IPV4: bool>(&mut self, records: &[SendRecord], frames: &mut [Span]) -> Run {
        let shape = if SHORT_IPV4 { Shape::ShortIpv4 } else { Shape::Any };
        let sessions = self.shared.sessions.entries();
        let lane_word = StateWord::new(State::Accepted, self.loop_index, self.outbox.node());
        let mut framed = 0;
        for (record, slot) in records.iter().zip(frames) {
            // The framer makes no frame outside the send area, so only the headroom needs a check here.
            if record.request() != SendRecord::SEND
                || record.payload < SEND_HEADROOM
                || (SHORT_IPV4 && u32::from(record.len) >= LONG_PAYLOAD)
            {
                break;
            }
            let address = Address::from_bits(record.session);
            let accepted = |is_v6| lane_word.of_session(address.generation(), is_v6);
            let Some(session) = sessions.at_address(address) else { break };
            let outcome = if let Some(session) = session.if_word_is(accepted(false)) {
                self.prepare_if_settled(shape, session, record)
            } else if !SHORT_IPV4 && let Some(session) = session.if_word_is(accepted(true)) {
                self.prepare_if_settled(shape, session, record)
            } else {
                None
            };
            match outcome {
                Some(Ok(frame)) => *slot = frame,
                Some(Err(no_frame)) => return Run { framed, next: Some(no_frame) },
                None => break,
            }
            framed += 1;
        }
        Run { framed, next: None }
    }

    /// Prepares a reply, unless its session is changing.
    #[inline(always)]
    fn prepare_if_settled(
        &mut self,
        shape: Shape,
        session: Session<'_>,
        record: &SendRecord,
    ) -> Option<Result<Span, NoFrame>> {
        let to = Destination::of(session)?;
        Some(self.prepare_reply(shape, to, record))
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
