//! Passing a live session from one node to another.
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
//! The held packets use the giver's quota. The frames for the last words to both nodes are put by beforehand, so a hand-off
//! can end at any moment.

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::packet::Span;
use net64_abi::record::{EventRecord, MessageHeader};

use super::chain::Chain;
use super::commands::Wait;
use super::inbox::Corrupt;
use super::mail::{RECORD_AT, is_large};
use super::{Ingress, record_of};
use crate::policy::is_over;
use crate::sessions::State;
use crate::wire::Packet;
use crate::{DropReason, Layout, Nanos, NodeSlot};

struct HandOff {
    /// An event of the session, of which the others are made. Its entry may have gone to another by then.
    event: EventRecord,
    giver: NodeSlot,
    taker: Address,
    /// Whom the giver's records name: the taker, or the node on another host that it stands in for.
    named: u64,
    step: Step,
    /// When this step began.
    since: Nanos,
    number: u64,
    held: Chain,
    /// Where the giver will be told of the outcome.
    outcome: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Fenced,
    /// The offer waits for room.
    Posted,
    /// The taker has the offer, and may send. If it is recalled, it is told in this record.
    Offered {
        recall: u32,
    },
}

/// One loop's hand-offs that are under way.
pub(super) struct HandOffs {
    /// It never grows.
    all: Vec<HandOff>,
    /// By session index: the position in `all` of the last there.
    positions: Box<[u16]>,
    next_number: u64,
}

impl HandOffs {
    pub(super) fn new(layout: &Layout) -> Self {
        let all = Vec::with_capacity(usize::from(layout.max_nodes) * layout.lane_hand_offs() as usize);
        Self { all, positions: bytemuck::zeroed_slice_box(layout.session_indices() as usize), next_number: 0 }
    }

    fn position(&self, session: Address) -> Option<usize> {
        let position = usize::from(*self.positions.get(session.index() as usize)?);
        (self.all.get(position)?.event.session == session.to_bits()).then_some(position)
    }

    fn insert(&mut self, hand_off: HandOff) {
        self.positions[hand_off.session().index() as usize] = self.all.len() as u16;
        self.all.push(hand_off);
    }

    fn remove(&mut self, position: usize) -> HandOff {
        let removed = self.all.swap_remove(position);
        if let Some(moved) = self.all.get(position) {
            // Unless its session has closed, and the index has a later hand-off.
            let noted = &mut self.positions[moved.session().index() as usize];
            *noted = if usize::from(*noted) == self.all.len() { position as u16 } else { *noted };
        }
        removed
    }
}

impl HandOff {
    fn session(&self) -> Address {
        Address::from_bits(self.event.session)
    }

    fn taker_slot(&self) -> NodeSlot {
        self.taker.index() as NodeSlot
    }
}

/// The taker has taken it, or else why not, as the detail of a [`EventRecord::STAYED`].
type Outcome = Result<(), u16>;

impl Ingress<'_> {
    pub(super) fn fence(&mut self, node: NodeSlot, command: &Command, now: Nanos) -> Result<Result<(), Wait>, Corrupt> {
        let (session, taker) = (Address::from_bits(command.session), Address::from_bits(command.node));
        let (sessions, most, frames) =
            (self.sessions, self.engine.layout.lane_hand_offs(), self.stock.frames.free.len());
        let giver = self.inbox(node).filter(|inbox| inbox.hand_offs < most).ok_or(Corrupt)?;
        if giver.is_leaving {
            return Ok(Ok(()));
        }
        if !giver.has_room_for(2, false) || frames < 2 {
            return Ok(Err(Wait));
        }
        giver.withhold(false);
        giver.hand_offs += 1;
        let port = giver.port;
        let [outcome, fence] = [(); 2].map(|()| self.stock.take(false).unwrap_or_default() + RECORD_AT);
        let mut event = EventRecord { session: command.session, arrived: now, ..bytemuck::Zeroable::zeroed() };
        let has_taker =
            self.listed(taker).is_some_and(|inbox| inbox.port == port && (inbox.node != node || command.number != 0));
        let refusal = match self.own_session(node, session).filter(|(_, it)| it.state() == State::Accepted) {
            Some((entry, identity)) => {
                event = sessions.notice(session.index(), entry, 0, now);
                let is_held = has_taker && sessions.assign(session.index(), entry, identity, node, State::Held);
                (!is_held).then_some(if has_taker { EventRecord::GONE } else { EventRecord::TARGET_LEFT })
            }
            None => Some(EventRecord::GONE),
        };
        self.hand_offs.next_number += 1;
        let (number, held) = (self.hand_offs.next_number, Chain::default());
        let named = if command.number == 0 { command.node } else { command.number };
        let hand_off =
            HandOff { event, giver: node, taker, named, step: Step::Fenced, since: now, number, held, outcome };
        if let Some(reason) = refusal {
            self.stock.put(fence);
            self.tell_giver(&hand_off, Err(reason), now);
            return Ok(Ok(()));
        }
        let note = MessageHeader { node: named, number };
        self.write_letter(fence, EventRecord { kind: EventRecord::FENCED, ..event }, note, Span::default());
        self.inbox(node).into_iter().for_each(|inbox| inbox.lend_other(fence, false));
        self.hand_offs.insert(hand_off);
        Ok(Ok(()))
    }

    /// Keeps a packet until the hand-off ends.
    pub(super) fn hold(&mut self, packet: &Packet, session: Address, now: Nanos) -> Result<(), DropReason> {
        let position = self.hand_offs.position(session).ok_or(DropReason::SessionClosed)?;
        let (giver, large) = (self.hand_offs.all[position].giver, self.stock.is_large(packet.payload.offset));
        self.inbox(giver).filter(|inbox| inbox.has_room_for(1, large)).ok_or(DropReason::NodeFull)?.withhold(large);
        let event = packet.key.event(session, EventRecord::PACKET, packet.payload.len as u16, now);
        self.memory.write(record_of(packet), EventRecord { detail: EventRecord::HELD, ..event });
        self.hand_offs.all[position].held.push(self.memory, record_of(packet), giver);
        Ok(())
    }

    /// State for a hand-off that has ended meanwhile is not needed.
    pub(super) fn offer(&mut self, node: NodeSlot, command: &Command, state: Span, now: Nanos) -> Result<(), Wait> {
        let position = self.hand_offs.position(Address::from_bits(command.session));
        let is_awaited = |hand_off: &HandOff| {
            hand_off.giver == node && hand_off.taker_slot() != node && hand_off.step == Step::Fenced
        };
        let Some(position) = position.filter(|&position| is_awaited(&self.hand_offs.all[position])) else {
            return Ok(());
        };
        let giver = self.inbox(node).filter(|inbox| inbox.can_withhold_offer(is_large(state))).ok_or(Wait)?.address;
        let record = self.stock.take(is_large(state)).ok_or(Wait)? + RECORD_AT;
        let hand_off = &mut self.hand_offs.all[position];
        (hand_off.step, hand_off.since) = (Step::Posted, now);
        let event = EventRecord { kind: EventRecord::OFFERED, arrived: now, ..hand_off.event };
        let giver = if command.node == 0 { giver.to_bits() } else { command.node };
        let (note, taker) = (MessageHeader { node: giver, number: hand_off.number }, hand_off.taker_slot());
        self.write_letter(record, event, note, state);
        self.post(node, taker, record);
        self.move_mail(taker, now);
        Ok(())
    }

    /// The taker has room for the offer and for one more frame.
    pub(super) fn lend_offer(&mut self, record: u32, session: Address, note: MessageHeader, now: Nanos) {
        let position = self.hand_offs.position(session).filter(|&at| self.hand_offs.all[at].number == note.number);
        let Some(position) = position else { return self.stock.put(record) };
        let (sessions, taker) = (self.sessions, self.hand_offs.all[position].taker_slot());
        let assign = |(entry, identity)| sessions.assign(session.index(), entry, identity, taker, State::Held);
        if !sessions.find(session).is_some_and(assign) {
            self.stock.put(record);
            return self.conclude(position, Err(EventRecord::GONE), now);
        }
        let (recall, large) = (self.stock.take(false).unwrap_or_default() + RECORD_AT, self.stock.is_large(record));
        self.hand_offs.all[position].step = Step::Offered { recall };
        if let Some(inbox) = self.inbox(taker) {
            inbox.lend_other(record, large);
            inbox.withhold(false);
        }
    }

    /// The answer to an offer that has been recalled changes nothing. Nor does that of a node that is leaving.
    pub(super) fn answer_offer(&mut self, node: NodeSlot, command: &Command, now: Nanos) {
        if let Some(position) = self.hand_offs.position(Address::from_bits(command.session))
            && let hand_off @ HandOff { step: Step::Offered { .. }, .. } = &self.hand_offs.all[position]
            && (hand_off.taker_slot(), hand_off.number) == (node, command.number)
            && self.inbox(node).is_some_and(|inbox| !inbox.is_leaving)
        {
            let outcome = match (command.kind, command.detail) {
                (Command::TAKE, _) => Ok(()),
                (_, reason @ (EventRecord::TARGET_LEFT | EventRecord::TIMED_OUT)) => Err(reason),
                _ => Err(EventRecord::REFUSED),
            };
            self.conclude(position, outcome, now);
        }
    }

    pub(super) fn resume(&mut self, node: NodeSlot, command: &Command, now: Nanos) {
        let position = self.hand_offs.position(Address::from_bits(command.session));
        if let Some(position) = position.filter(|&at| self.hand_offs.all[at].giver == node) {
            self.conclude(position, Err(EventRecord::INTERRUPTED), now);
        }
    }

    /// The giver cannot know whose the session is by now, so this close does not go by its outbox.
    pub(super) fn close_leaving_session(&mut self, node: NodeSlot, command: &Command, now: Nanos) {
        let session = Address::from_bits(command.session);
        if let Some(position) = self.hand_offs.position(session).filter(|&at| self.hand_offs.all[at].giver == node) {
            self.conclude(position, Err(EventRecord::GONE), now);
        } else if self.hand_offs.position(session).is_none() && self.own_session(node, session).is_some() {
            self.close_and_forget(session);
        }
    }

    /// Ends the hand-offs at which a node has been for longer than its pool lets it stall.
    pub(super) fn expire_hand_offs(&mut self, now: Nanos) {
        self.conclude_each(now, |this, hand_off| {
            let limit = this.inboxes[usize::from(hand_off.giver)].as_ref()?.pool.stall_timeout;
            is_over(limit, hand_off.since, now).then_some(EventRecord::TIMED_OUT)
        });
    }

    /// Ends a session's hand-off as if it had taken too long. False if it has none.
    pub(super) fn time_out_hand_off(&mut self, session: Address, now: Nanos) -> bool {
        let position = self.hand_offs.position(session);
        position.inspect(|&position| self.conclude(position, Err(EventRecord::TIMED_OUT), now)).is_some()
    }

    /// For a node that has been withdrawn. An offer of its that a taker already has still stands.
    pub(super) fn end_hand_offs_of(&mut self, node: NodeSlot, now: Nanos) {
        self.conclude_each(now, |_, hand_off| {
            let is_offered = matches!(hand_off.step, Step::Offered { .. });
            (hand_off.taker_slot() == node || (hand_off.giver == node && !is_offered))
                .then_some(EventRecord::TARGET_LEFT)
        });
    }

    /// Gives every session and its packets back to its giver, because the next router will know of no hand-off.
    pub fn interrupt_hand_offs(&mut self, now: Nanos) {
        self.conclude_each(now, |_, _| Some(EventRecord::INTERRUPTED));
    }

    fn conclude_each(&mut self, now: Nanos, reason: impl Fn(&Self, &HandOff) -> Option<u16>) {
        for position in (0..self.hand_offs.all.len()).rev() {
            if let Some(reason) = reason(self, &self.hand_offs.all[position]) {
                self.conclude(position, Err(reason), now);
            }
        }
    }

    fn conclude(&mut self, position: usize, mut outcome: Outcome, now: Nanos) {
        let mut hand_off = self.hand_offs.remove(position);
        let (sessions, session, memory) = (self.sessions, hand_off.session(), self.memory);
        let keeper = if outcome.is_ok() { hand_off.taker_slot() } else { hand_off.giver };
        if let Step::Offered { recall } = hand_off.step {
            let event = EventRecord {
                kind: EventRecord::CLOSED,
                detail: EventRecord::RECALLED,
                arrived: now,
                ..hand_off.event
            };
            memory.write(recall, event);
            self.last_word(hand_off.taker_slot(), recall, !matches!(outcome, Ok(()) | Err(EventRecord::REFUSED)));
            // The sessions of a giver that has left have been seen to, and this one was not among them.
            outcome = outcome.map_err(|reason| if self.serving(keeper).is_some() { reason } else { EventRecord::GONE });
        }
        let assign = |(entry, identity)| sessions.assign(session.index(), entry, identity, keeper, State::Accepted);
        let is_open = outcome != Err(EventRecord::GONE) && sessions.find(session).is_some_and(assign);
        if !is_open {
            self.close_and_forget(session);
            outcome = outcome.map_err(|_| EventRecord::GONE);
        }
        self.tell_giver(&hand_off, outcome, now);
        while let Some(packet) = hand_off.held.pop(memory) {
            self.refund(packet);
            let large = self.stock.is_large(packet.record);
            let inbox = self.inbox(keeper).filter(|_| is_open).ok_or(DropReason::SessionClosed);
            let lent =
                inbox.and_then(|inbox| inbox.check_room(large).map(|()| inbox.lend_packet(packet.record, large)));
            lent.unwrap_or_else(|reason| self.discard(packet.record, reason));
        }
    }

    fn tell_giver(&mut self, hand_off: &HandOff, outcome: Outcome, now: Nanos) {
        let (kind, detail) =
            outcome.map_or_else(|reason| (EventRecord::STAYED, reason), |()| (EventRecord::HANDED_OFF, 0));
        let note = MessageHeader { node: hand_off.named, number: hand_off.number };
        self.write_letter(
            hand_off.outcome,
            EventRecord { kind, detail, arrived: now, ..hand_off.event },
            note,
            Span::default(),
        );
        self.inbox(hand_off.giver).into_iter().for_each(|inbox| inbox.hand_offs -= 1);
        self.last_word(hand_off.giver, hand_off.outcome, true);
    }

    /// Lends a node a record whose frame has been withheld for it, or frees the frame.
    fn last_word(&mut self, node: NodeSlot, record: u32, is_needed: bool) {
        self.inbox(node).into_iter().for_each(|inbox| inbox.refund(false));
        match self.serving(node).filter(|_| is_needed) {
            Some(inbox) => inbox.lend_other(record, false),
            None => self.stock.put(record),
        }
    }
}
