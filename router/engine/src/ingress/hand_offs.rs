//! Passing a live session from one node, the *giver*, to another, the *taker*.
//!
//! ```text
//! giver                       loop                                    taker
//!   FENCE ------------------> holds the session's packets
//!   FENCED <----------------  after every earlier packet
//!   OFFER, with the state --> after the giver's last reply --------->  OFFERED
//!                                                                      TAKE or REFUSE
//!   HANDED_OFF or STAYED <--  the held packets go to whoever has it
//! ```
//!
//! The held packets count against the giver's quota. The buffers in which the two nodes learn the outcome are reserved
//! beforehand, so a hand-off can end at any moment.
//!
//! No held packet is lost for lack of room. A hand-off ends early if the giver could hold no more, and a `TAKE` waits until
//! the taker has room for them all.

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::drops::Loss;
use net64_abi::packet::Span;
use net64_abi::record::{EventRecord, MessageHeader, PacketInfo};

use super::command_reader::{Attempt, Request};
use super::frame_pool::{BufferSize, Claimed};
use super::messages::{Messages, size_with_header, write_with_header};
use super::nodes::{Node, Reservation, ReservationQueue};
use super::tables::{Tables, info_of, lend_packet};
use crate::counters::DropReason;
use crate::layout::{Layout, NodeSlot};
use crate::policy::Limit;
use crate::sessions::State;
use crate::shared_words::Corrupt;
use crate::time::{Nanos, has_timed_out};

/// How a hand-off ends.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Taken,
    /// The session was not handed off. This is the reason that the giver's [`EventRecord::STAYED`] gives.
    Stayed(u16),
}

/// The session has closed, so it is neither the giver's nor the taker's.
const GONE: Outcome = Outcome::Stayed(EventRecord::GONE);

enum Step {
    /// The giver has been told to send the session's state.
    Fenced,
    /// The offer waits for room in the taker's inbox.
    Queued,
    /// The taker has the offer, and may send to the session. If the offer is recalled, it is told in this buffer.
    Offered { recall: Reservation },
}

struct HandOff {
    /// The record that all events of this hand-off are made from. The session's entry may be another's by then.
    event: EventRecord,
    info: PacketInfo,
    giver: NodeSlot,
    taker: NodeSlot,
    /// The header of the giver's events. It names the taker, or the node on another host that the taker stands in for.
    header: MessageHeader,
    step: Step,
    step_began: Nanos,
    held_packets: ReservationQueue,
    /// How many packets are held, and how many of those are large.
    held: u32,
    held_large: u32,
    /// The buffer in which the giver will be told of the outcome.
    outcome: Reservation,
}

impl HandOff {
    fn session(&self) -> Address {
        Address::from_bits(self.event.session)
    }

    fn is_offered(&self) -> bool {
        matches!(self.step, Step::Offered { .. })
    }

    /// Gives the session to the taker or back to the giver, tells them, and lets the held packets go.
    fn end(mut self, tables: &mut Tables<'_>, mut outcome: Outcome, now: Nanos) {
        let address = self.session();
        let owner = if outcome == Outcome::Taken { self.taker } else { self.giver };

        if let Step::Offered { recall } = self.step {
            let has_answered = matches!(outcome, Outcome::Taken | Outcome::Stayed(EventRecord::REFUSED));
            if has_answered {
                tables.cancel(recall);
            } else {
                let kind = EventRecord::CLOSED;
                let event = EventRecord { kind, detail: EventRecord::RECALLED, arrived: now, ..self.event };
                tables.frame_pool.write(recall.buffer().packet_info(), self.info);
                tables.frame_pool.write(recall.buffer().record(), event);
                tables.lend_reserved(recall);
            }
            // A giver that has left had its sessions dealt with while this one counted as the taker's.
            if outcome != Outcome::Taken && tables.nodes.serving(self.giver).is_none() {
                outcome = GONE;
            }
        }

        let sessions = tables.sessions;
        let is_open = outcome != GONE
            && sessions.find(address).is_some_and(|session| sessions.assign(session, owner, State::Accepted));
        if !is_open {
            tables.flows.close_silently(address);
            if outcome != Outcome::Taken {
                outcome = GONE;
            }
        }

        let (kind, detail) = match outcome {
            Outcome::Taken => (EventRecord::HANDED_OFF, 0),
            Outcome::Stayed(reason) => (EventRecord::STAYED, reason),
        };
        let event = EventRecord { kind, detail, arrived: now, ..self.event };
        tell_giver(tables, self.outcome, event, self.header);

        while let Some(packet) = self.held_packets.pop_front(&tables.frame_pool) {
            let buffer = tables.nodes.release(packet);
            match tables.nodes.inbox(owner) {
                Ok(inbox) if is_open => match inbox.room_for_accepted(buffer.size()) {
                    Ok(room) => room.lend_packet(&mut tables.frame_pool, buffer),
                    Err(reason) => tables.discard_for(owner, Loss::Received, buffer, reason),
                },
                _ => tables.discard(buffer, DropReason::SessionClosed),
            }
        }
    }
}

fn tell_giver(tables: &mut Tables<'_>, reservation: Reservation, event: EventRecord, header: MessageHeader) {
    write_with_header(&tables.frame_pool, reservation.buffer(), event, header, Span::default());
    tables.lend_reserved(reservation);
}

/// One loop's hand-offs that are under way.
pub(super) struct HandOffs {
    /// It never grows.
    active: Vec<HandOff>,
    /// By session index: the position in `active` of the last hand-off that began there.
    positions: Box<[u16]>,
    /// By node slot: how many of `active` have that node as their giver.
    begun_by: Box<[u32]>,
    max_for_each_giver: u32,
    last_number: u64,
}

impl HandOffs {
    pub(super) fn new(layout: &Layout) -> Self {
        Self {
            active: Vec::with_capacity(usize::from(layout.max_nodes) * layout.lane_hand_offs() as usize),
            positions: bytemuck::zeroed_slice_box(layout.session_indices() as usize),
            begun_by: bytemuck::zeroed_slice_box(layout.max_nodes.into()),
            max_for_each_giver: layout.lane_hand_offs(),
            last_number: 0,
        }
    }

    /// Begins a hand-off: holds the session's packets from now on, and tells the giver so.
    pub(super) fn fence(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) -> Result<Attempt, Corrupt> {
        let giver = request.node;
        if self.begun_by[usize::from(giver)] >= self.max_for_each_giver {
            return Err(Corrupt);
        }
        if request.is_leaving {
            return Ok(Attempt::Done);
        }
        let Some(outcome) = tables.reserve(giver, BufferSize::Frame) else { return Ok(Attempt::NoRoom) };
        let Some(fenced) = tables.reserve(giver, BufferSize::Frame) else {
            tables.cancel(outcome);
            return Ok(Attempt::NoRoom);
        };

        self.last_number += 1;
        // A command with a number names a node on another host, for which the taker stands in.
        let named_taker = if request.command.number == 0 { request.command.node } else { request.command.number };
        let header = MessageHeader { node: named_taker, number: self.last_number };
        let (event, refusal) = hold_session(tables, request, now);
        if let Some(reason) = refusal {
            tables.cancel(fenced);
            tell_giver(tables, outcome, EventRecord { kind: EventRecord::STAYED, detail: reason, ..event }, header);
            return Ok(Attempt::Done);
        }

        tell_giver(tables, fenced, EventRecord { kind: EventRecord::FENCED, ..event }, header);
        self.insert(HandOff {
            event,
            info: tables.sessions.find(request.session()).map_or(PacketInfo::zeroed(), info_of),
            giver,
            taker: request.other_node().index() as NodeSlot,
            header,
            step: Step::Fenced,
            step_began: now,
            held_packets: ReservationQueue::default(),
            held: 0,
            held_large: 0,
            outcome,
        });
        Ok(Attempt::Done)
    }

    /// Keeps a packet of a fenced session until its hand-off ends. If the giver can hold no more, that is now.
    #[inline(never)]
    pub(super) fn hold(
        &mut self,
        tables: &mut Tables<'_>,
        payload: Span,
        info: PacketInfo,
        record: EventRecord,
    ) -> Result<Claimed, DropReason> {
        let position = self.position(Address::from_bits(record.session)).ok_or(DropReason::SessionClosed)?;
        let giver = self.active[position].giver;
        let size = tables.frame_pool.size_at(payload.offset);
        if tables.nodes.inbox(giver).is_ok_and(|giver| giver.is_serving() && !giver.lets_packet_wait(size)) {
            self.remove(position).end(tables, Outcome::Stayed(EventRecord::TIMED_OUT), record.arrived);
            let room = tables.nodes.inbox(giver)?.room_for_accepted(size)?;
            return Ok(lend_packet(&mut tables.frame_pool, &mut tables.received, room, payload, info, record));
        }

        let hand_off = &mut self.active[position];
        let (buffer, claimed) = tables.frame_pool.claim(payload);
        match tables.nodes.reserve(hand_off.giver, buffer) {
            Ok(packet) => {
                tables.frame_pool.write(packet.buffer().packet_info(), info);
                tables.frame_pool.write(packet.buffer().record(), EventRecord { detail: EventRecord::HELD, ..record });
                hand_off.held_packets.push_back(&tables.frame_pool, packet);
                hand_off.held += 1;
                hand_off.held_large += u32::from(size == BufferSize::Large);
            }
            Err(buffer) => tables.discard_for(hand_off.giver, Loss::Received, buffer, DropReason::NodeFull),
        }
        Ok(claimed)
    }

    /// Queues a fenced session's state for the taker. State for a hand-off that has ended meanwhile is not needed.
    pub(super) fn offer(
        &mut self,
        tables: &mut Tables<'_>,
        messages: &mut Messages,
        request: &Request,
        now: Nanos,
    ) -> Attempt {
        let Some(position) = self.position_for_giver(request) else { return Attempt::Done };
        let hand_off = &mut self.active[position];
        if hand_off.taker == hand_off.giver || !matches!(hand_off.step, Step::Fenced) {
            return Attempt::Done;
        }
        let size = size_with_header(request.payload);
        if !tables.nodes.inbox(hand_off.giver).is_ok_and(|giver| giver.lets_offer_wait(size)) {
            return Attempt::NoRoom;
        }
        let Some(offer) = tables.reserve(hand_off.giver, size) else { return Attempt::NoRoom };

        // A command with a node names a giver on another host, for which its sender stands in.
        let stands_in = request.command.node != 0 && !tables.nodes.is_untrusted_by(hand_off.giver, hand_off.taker);
        let named_giver = if stands_in { request.command.node } else { request.sender.to_bits() };
        let header = MessageHeader { node: named_giver, number: hand_off.header.number };
        let event = EventRecord { kind: EventRecord::OFFERED, arrived: now, ..hand_off.event };
        tables.frame_pool.write(offer.buffer().packet_info(), hand_off.info);
        write_with_header(&tables.frame_pool, offer.buffer(), event, header, request.payload);
        hand_off.step = Step::Queued;
        hand_off.step_began = now;

        let taker = hand_off.taker;
        messages.enqueue_offer(tables, taker, offer);
        self.deliver_waiting(tables, messages, taker, now);
        Attempt::Done
    }

    /// Lends a node the messages and offers that wait for it, as far as it has room. Returns whether there were any.
    pub(super) fn deliver_waiting(
        &mut self,
        tables: &mut Tables<'_>,
        messages: &mut Messages,
        recipient: NodeSlot,
        now: Nanos,
    ) -> bool {
        messages.deliver_waiting(tables, recipient, |tables, offer| self.lend_offer(tables, recipient, offer, now))
    }

    /// Ends a hand-off as its taker says. The answer to an offer that has been recalled changes nothing, and nor does
    /// that of a node that is leaving.
    pub(super) fn answer(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) -> Attempt {
        let Some(position) = self.position(request.session()) else { return Attempt::Done };
        let hand_off = &self.active[position];
        let is_awaited =
            hand_off.is_offered() && hand_off.taker == request.node && hand_off.header.number == request.command.number;
        if !is_awaited || request.is_leaving {
            return Attempt::Done;
        }
        let has_room =
            |taker: &Node| hand_off.held == 0 || taker.inbox.has_room_for(hand_off.held, hand_off.held_large);
        if request.command.kind == Command::TAKE && !tables.nodes.get(hand_off.taker).is_some_and(has_room) {
            return Attempt::NoRoom;
        }
        let outcome = match (request.command.kind, request.command.detail) {
            (Command::TAKE, _) => Outcome::Taken,
            (_, reason @ (EventRecord::TARGET_LEFT | EventRecord::TIMED_OUT)) => Outcome::Stayed(reason),
            _ => Outcome::Stayed(EventRecord::REFUSED),
        };
        self.remove(position).end(tables, outcome, now);
        Attempt::Done
    }

    /// Ends a hand-off because its giver wants the session back.
    pub(super) fn call_off(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) {
        if let Some(position) = self.position_for_giver(request) {
            self.remove(position).end(tables, Outcome::Stayed(EventRecord::INTERRUPTED), now);
        }
    }

    /// Closes a session for a node that has begun to hand it off. The node cannot know whose the session is by now, so
    /// this close does not go by its outbox.
    pub(super) fn close(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) {
        let session = request.session();
        if let Some(position) = self.position_for_giver(request) {
            self.remove(position).end(tables, GONE, now);
        } else if self.position(session).is_none() && tables.flows.find_owned(session, request.node).is_some() {
            tables.flows.close_silently(session);
        }
    }

    /// Ends a session's hand-off as if it had taken too long. Returns false if the session has none.
    pub(super) fn time_out(&mut self, tables: &mut Tables<'_>, session: Address, now: Nanos) -> bool {
        let Some(position) = self.position(session) else { return false };
        self.remove(position).end(tables, Outcome::Stayed(EventRecord::TIMED_OUT), now);
        true
    }

    /// Ends the hand-offs that have been at one step for longer than the giver's pool lets a node stall.
    pub(super) fn expire(&mut self, tables: &mut Tables<'_>, now: Nanos) {
        self.end_where(tables, EventRecord::TIMED_OUT, now, |tables, hand_off| {
            let giver = tables.nodes.get(hand_off.giver);
            giver.is_some_and(|giver| {
                has_timed_out(giver.policy().stall_timeout.map(Limit::value), hand_off.step_began, now)
            })
        });
    }

    /// Ends the hand-offs of a node that has been withdrawn. An offer of its that the taker already has still stands.
    pub(super) fn end_all_of(&mut self, tables: &mut Tables<'_>, node: NodeSlot, now: Nanos) {
        self.end_where(tables, EventRecord::TARGET_LEFT, now, |_, hand_off| {
            hand_off.taker == node || (hand_off.giver == node && !hand_off.is_offered())
        });
    }

    /// Gives every session and its packets back to its giver.
    pub(super) fn interrupt_all(&mut self, tables: &mut Tables<'_>, now: Nanos) {
        self.end_where(tables, EventRecord::INTERRUPTED, now, |_, _| true);
    }

    /// Lends a taker an offer that has come to the front of its queue, or gives the offer back if it has no room.
    fn lend_offer(
        &mut self,
        tables: &mut Tables<'_>,
        taker: NodeSlot,
        offer: Reservation,
        now: Nanos,
    ) -> Result<(), Reservation> {
        if tables.nodes.check_room_from(offer.payer(), taker, offer.buffer().size()).is_err() {
            return Err(offer);
        }
        // The taker needs room for the offer, and for a second event in case the offer is recalled.
        let Some(recall) = tables.reserve(taker, BufferSize::Frame) else { return Err(offer) };
        let offer = match tables.nodes.transfer(offer, taker) {
            Ok(offer) => offer,
            Err(offer) => {
                tables.cancel(recall);
                return Err(offer);
            }
        };

        let event: EventRecord = tables.frame_pool.read(offer.buffer().record());
        let header: MessageHeader = tables.frame_pool.read(offer.buffer().payload());
        let address = Address::from_bits(event.session);
        // The hand-off may have ended while its offer waited.
        let position = self.position(address).filter(|&position| self.active[position].header.number == header.number);
        if let Some(position) = position
            && let Some(session) = tables.sessions.find(address)
            && tables.sessions.assign(session, taker, State::Held)
        {
            self.active[position].step = Step::Offered { recall };
            tables.lend_reserved(offer);
            return Ok(());
        }

        tables.cancel(recall);
        tables.cancel(offer);
        if let Some(position) = position {
            self.remove(position).end(tables, GONE, now);
        }
        Ok(())
    }

    fn end_where(
        &mut self,
        tables: &mut Tables<'_>,
        reason: u16,
        now: Nanos,
        should_end: impl Fn(&Tables<'_>, &HandOff) -> bool,
    ) {
        // Going backwards, a removal moves only a hand-off that has been looked at.
        for position in (0..self.active.len()).rev() {
            if should_end(tables, &self.active[position]) {
                self.remove(position).end(tables, Outcome::Stayed(reason), now);
            }
        }
    }

    fn position(&self, session: Address) -> Option<usize> {
        let position = usize::from(*self.positions.get(session.index() as usize)?);
        (self.active.get(position)?.session() == session).then_some(position)
    }

    /// The position of the hand-off that a command names, provided that its sender began it.
    fn position_for_giver(&self, request: &Request) -> Option<usize> {
        self.position(request.session()).filter(|&position| self.active[position].giver == request.node)
    }

    fn insert(&mut self, hand_off: HandOff) {
        self.positions[hand_off.session().index() as usize] = self.active.len() as u16;
        self.begun_by[usize::from(hand_off.giver)] += 1;
        self.active.push(hand_off);
    }

    fn remove(&mut self, position: usize) -> HandOff {
        let removed = self.active.swap_remove(position);
        self.begun_by[usize::from(removed.giver)] -= 1;
        if let Some(moved) = self.active.get(position) {
            // If the moved hand-off's session has closed, its index may have a later hand-off, whose position stays.
            let noted = &mut self.positions[moved.session().index() as usize];
            if usize::from(*noted) == self.active.len() {
                *noted = position as u16;
            }
        }
        removed
    }
}

/// Puts the session that a `FENCE` names in the state [`State::Held`].
///
/// Returns the record that the hand-off's events are made from, and the reason if the hand-off cannot begin.
fn hold_session(tables: &Tables<'_>, request: &Request, now: Nanos) -> (EventRecord, Option<u16>) {
    let session = tables.flows.find_owned(request.session(), request.node);
    let Some(session) = session.filter(|session| session.state() == State::Accepted) else {
        let event = EventRecord { session: request.command.session, arrived: now, ..Zeroable::zeroed() };
        return (event, Some(EventRecord::GONE));
    };
    let event = tables.sessions.event(session, 0, now);

    // A node may name itself as the taker only when it stands in for one on another host.
    let port = tables.nodes.get(request.node).map(|giver| giver.port());
    let has_taker = tables.nodes.serving_at(request.other_node()).is_some_and(|taker| {
        Some(taker.port()) == port
            && taker.ports().contains(&session.key().flow().local_port)
            && (taker.slot() != request.node || request.command.number != 0)
    });
    if !has_taker {
        return (event, Some(EventRecord::TARGET_LEFT));
    }
    let taker = request.other_node().index() as NodeSlot;
    if taker != request.node && tables.nodes.is_stalled(taker) {
        return (event, Some(EventRecord::TIMED_OUT));
    }
    if !tables.sessions.assign(session, request.node, State::Held) {
        return (event, Some(EventRecord::GONE));
    }
    (event, None)
}
