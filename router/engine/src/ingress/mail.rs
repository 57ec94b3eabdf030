//! Letters from node to node: messages, and the offers of sessions.
//!
//! A letter is copied to a frame at once. If its inbox has no room, it waits in line at the cost of its sender's quota, so a
//! slow reader holds up nobody's letters to anybody else. When the reader releases a message, its sender gets a receipt.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::packet::{FRAME_BYTES, SOCKET_HEADROOM, Span};
use net64_abi::record::{EventRecord, MessageHeader};
use net64_abi::roster::{ENTRY_WORDS, RECEIPT, Receipt};
use shm_ring::Segment;

use super::Ingress;
use super::chain::{Chain, Waiting};
use super::commands::Wait;
use crate::{DropReason, Layout, Nanos, NodeSlot};

/// Where the router puts a record of its own making, so that the payload lies as it does for a socket.
pub(super) const RECORD_AT: u32 = SOCKET_HEADROOM - size_of::<EventRecord>() as u32;

const NOTE_BYTES: u32 = size_of::<MessageHeader>() as u32;

/// What a lane has to do with letters.
pub(crate) struct Mail {
    /// For this node.
    letters: Chain,
    /// The messages that it has been lent, each with its number in the ledger. They may take half of its quota.
    unread: VecDeque<(u64, MessageHeader)>,
    most_unread: usize,
    /// Its roster, for the receipts of the messages that it sends.
    segment: Segment,
    roster_offset: usize,
}

impl Mail {
    pub(crate) fn new(layout: &Layout, segment: Segment, roster_offset: usize) -> Self {
        let most_unread = layout.lane_packets as usize / 2;
        Self {
            letters: Chain::default(),
            unread: VecDeque::with_capacity(most_unread),
            most_unread,
            segment,
            roster_offset,
        }
    }

    pub(super) fn has_letters(&self) -> bool {
        self.letters.first().is_some()
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.has_letters() || !self.unread.is_empty()
    }

    fn give_receipt(&self, reader: Address, number: u64) {
        let at = self.roster_offset + (reader.index() as usize * ENTRY_WORDS + RECEIPT) * size_of::<u64>();
        _ = self.segment.atomic_u64(at).map(|word| word.store(Receipt::new(reader, number).0, Ordering::Release));
    }
}

/// Whether a payload needs a large buffer, once it has a note before it.
pub(super) fn is_large(payload: Span) -> bool {
    SOCKET_HEADROOM + NOTE_BYTES + payload.len > FRAME_BYTES
}

fn message_event(command: &Command, now: Nanos) -> EventRecord {
    EventRecord { kind: EventRecord::MESSAGE, detail: command.detail, arrived: now, ..Zeroable::zeroed() }
}

impl Ingress<'_> {
    /// Writes an event at `record`, with a note and a copy of `payload`.
    pub(super) fn write_letter(&self, record: u32, event: EventRecord, note: MessageHeader, payload: Span) {
        let note_at = record + size_of::<EventRecord>() as u32;
        self.memory.write(record, EventRecord { len: (NOTE_BYTES + payload.len) as u16, ..event });
        self.memory.write(note_at, note);
        self.memory.copy(payload.offset, note_at + NOTE_BYTES, payload.len);
    }

    /// A message to a node that has left is dropped. Its sender hears of that from its roster.
    pub(super) fn pass_message(
        &mut self,
        node: NodeSlot,
        command: &Command,
        payload: Span,
        now: Nanos,
    ) -> Result<(), Wait> {
        let large = is_large(payload);
        let sender = self.inbox(node).ok_or(Wait)?;
        let (note, can_pay) = (
            MessageHeader { node: sender.address.to_bits(), number: command.number },
            sender.can_withhold_letter(large),
        );
        let Some(reader) = self.listed(Address::from_bits(command.node)) else {
            self.counters.count_drops(DropReason::NodeLeft, 1);
            return Ok(());
        };
        let (reader, goes_at_once) = (reader.node, !reader.mail.has_letters() && reader.has_room_for_message(large));
        let record = (goes_at_once || can_pay).then(|| self.stock.take(large)).flatten().ok_or(Wait)? + RECORD_AT;
        self.write_letter(record, message_event(command, now), note, payload);
        if goes_at_once {
            self.lend_message(reader, record, note)
        } else {
            self.post(node, reader, record)
        }
        Ok(())
    }

    pub(super) fn pass_postcard(
        &mut self,
        node: NodeSlot,
        command: &Command,
        payload: Span,
        now: Nanos,
    ) -> Result<(), DropReason> {
        let note = MessageHeader { node: self.inbox(node).ok_or(DropReason::NodeLeft)?.address.to_bits(), number: 0 };
        let (large, reader) =
            (is_large(payload), self.listed(Address::from_bits(command.node)).ok_or(DropReason::NodeLeft)?);
        reader.check_room(large)?;
        let reader = Some(reader.node).filter(|_| !reader.mail.has_letters()).ok_or(DropReason::NodeFull)?;
        let record = self.stock.take(large).ok_or(DropReason::NodeFull)? + RECORD_AT;
        self.write_letter(record, message_event(command, now), note, payload);
        self.inbox(reader).into_iter().for_each(|inbox| inbox.lend_other(record, large));
        Ok(())
    }

    /// Puts a letter in line.
    pub(super) fn post(&mut self, sender: NodeSlot, reader: NodeSlot, record: u32) {
        let (memory, large) = (self.memory, self.stock.is_large(record));
        self.inbox(sender).into_iter().for_each(|inbox| inbox.withhold(large));
        self.inbox(reader).into_iter().for_each(|inbox| inbox.mail.letters.push(memory, record, sender));
    }

    fn lend_message(&mut self, reader: NodeSlot, record: u32, note: MessageHeader) {
        let large = self.stock.is_large(record);
        if let Some(inbox) = self.inbox(reader) {
            inbox.mail.unread.push_back((inbox.counts().1, note));
            inbox.lend_other(record, large);
        }
    }

    /// Gives receipts for what a node has read, and lends it the letters that now fit. Returns whether there were any.
    pub(super) fn move_mail(&mut self, node: NodeSlot, now: Nanos) -> bool {
        self.give_receipts(node);
        let (memory, mut moved) = (self.memory, false);
        while let Some(letter) = self.inbox(node).and_then(|inbox| inbox.mail.letters.first()) {
            let (large, note_at) =
                (self.stock.is_large(letter.record), letter.record + size_of::<EventRecord>() as u32);
            let (Some(event), Some(note)) = (memory.read::<EventRecord>(letter.record), memory.read(note_at)) else {
                break;
            };
            // An offer takes a second frame, in case it has to be recalled.
            let (is_offer, has_frame) = (event.kind == EventRecord::OFFERED, !self.stock.frames.free.is_empty());
            let Some(inbox) = self.serving(node) else { break };
            if !(if is_offer { has_frame && inbox.has_room_for(2, large) } else { inbox.has_room_for_message(large) }) {
                break;
            }
            inbox.mail.letters.pop(memory);
            self.refund(letter);
            match is_offer {
                true => self.lend_offer(letter.record, Address::from_bits(event.session), note, now),
                false => self.lend_message(node, letter.record, note),
            }
            moved = true;
        }
        moved
    }

    fn give_receipts(&mut self, node: NodeSlot) {
        while let Some(inbox) = self.inbox(node)
            && let (reader, (released, _)) = (inbox.address, inbox.counts())
            && let Some((_, note)) = inbox.mail.unread.pop_front_if(|(number, _)| *number < released)
        {
            self.listed(Address::from_bits(note.node)).inspect(|sender| sender.mail.give_receipt(reader, note.number));
        }
    }

    /// The frame no longer uses its payer's quota.
    pub(super) fn refund(&mut self, Waiting { record, payer, .. }: Waiting) {
        let large = self.stock.is_large(record);
        self.inbox(payer).into_iter().for_each(|inbox| inbox.refund(large));
    }

    /// Drops the letters for `reader` that `is_dropped` picks by their sender.
    pub(super) fn drop_letters(&mut self, reader: NodeSlot, is_dropped: impl Fn(NodeSlot) -> bool) {
        let (memory, mut kept) = (self.memory, Chain::default());
        while let Some(letter) = self.inbox(reader).and_then(|inbox| inbox.mail.letters.pop(memory)) {
            if is_dropped(letter.payer) {
                self.refund(letter);
                self.discard(letter.record, DropReason::NodeLeft);
            } else {
                kept.push(memory, letter.record, letter.payer);
            }
        }
        self.inbox(reader).into_iter().for_each(|inbox| inbox.mail.letters = std::mem::take(&mut kept));
    }

    /// For a node that is leaving, after its last release has been seen.
    pub(super) fn close_mail(&mut self, node: NodeSlot) {
        self.give_receipts(node);
        self.drop_letters(node, |_| true);
        self.inbox(node).into_iter().for_each(|inbox| inbox.mail.unread.clear());
    }
}

impl super::InboxWriter {
    fn has_room_for_message(&self, large: bool) -> bool {
        self.mail.unread.len() < self.mail.most_unread && self.check_room(large).is_ok()
    }
}
