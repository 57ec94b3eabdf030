//! Messages from node to node.
//!
//! A message is copied to a buffer at once. If its recipient's inbox is full, it waits in that buffer, which counts
//! against its sender's quota. So a slow recipient holds up nobody's messages to anybody else. When the recipient
//! releases a message, its sender gets a receipt.
//!
//! The offer of a session waits in the same queue, so that it keeps its order among the messages.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::drops::Loss;
use net64_abi::packet::Span;
use net64_abi::record::{EventRecord, IpOptions, MessageHeader, PacketInfo};
use net64_abi::roster::{ENTRY_WORDS, RECEIPT, Receipt, STALLED};
use shm_ring::Segment;

use super::command_reader::{Attempt, Request};
use super::frame_pool::{Buffer, BufferSize, FramePool};
use super::nodes::{NodeTable, Reservation, ReservationQueue};
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::{Layout, NodeSlot};
use crate::time::Nanos;

const HEADER_BYTES: u32 = size_of::<MessageHeader>() as u32;

/// The size of buffer that a payload needs, with a [`MessageHeader`] before it.
pub(super) fn size_with_header(payload: Span) -> BufferSize {
    BufferSize::for_payload(HEADER_BYTES + payload.len)
}

/// Writes an event whose payload is a [`MessageHeader`] and a copy of `payload`.
pub(super) fn write_with_header(
    frame_pool: &FramePool<'_>,
    buffer: &Buffer,
    event: EventRecord,
    header: MessageHeader,
    payload: Span,
) {
    frame_pool.write(buffer.record(), EventRecord { len: (HEADER_BYTES + payload.len) as u16, ..event });
    frame_pool.write(buffer.payload(), header);
    frame_pool.copy(payload, buffer.payload() + HEADER_BYTES);
}

/// Where a node reads how far each recipient has got with its messages, and which have stalled: in its own copy of the roster.
pub(crate) struct Receipts {
    segment: Segment,
    roster_offset: usize,
}

impl Receipts {
    pub(crate) fn new(segment: Segment, roster_offset: usize) -> Self {
        Self { segment, roster_offset }
    }

    fn write(&self, recipient: Address, message_number: u64) {
        if let Some(receipt) = self.word(recipient.index() as usize, RECEIPT) {
            receipt.store(Receipt::new(recipient, message_number).0, Ordering::Release);
        }
    }

    fn set_stalled(&self, node: NodeSlot, loop_index: u8, is_stalled: bool) {
        let Some(bits) = self.word(node.into(), STALLED) else { return };
        if is_stalled {
            bits.fetch_or(1 << loop_index, Ordering::Relaxed);
        } else {
            bits.fetch_and(!(1 << loop_index), Ordering::Relaxed);
        }
    }

    fn word(&self, entry: usize, word: usize) -> Option<&AtomicU64> {
        self.segment.atomic_u64(self.roster_offset + (entry * ENTRY_WORDS + word) * size_of::<u64>()).ok()
    }
}

/// One node's messages on one lane.
pub(super) struct Mailbox {
    /// The messages and offers for this node that wait for room in its inbox.
    waiting: ReservationQueue,
    /// The messages that this node has been lent and has not released, oldest first. It never grows.
    unread: VecDeque<Unread>,
    max_unread: usize,
    /// The receipts for the messages that this node sends.
    receipts: Receipts,
}

struct Unread {
    /// The message's number among all events of the recipient's inbox.
    event_number: u64,
    header: MessageHeader,
}

impl Mailbox {
    pub(super) fn new(layout: &Layout, receipts: Receipts) -> Self {
        // Messages may take half of their recipient's quota.
        let max_unread = layout.lane_packets as usize / 2;
        Self { waiting: ReservationQueue::default(), unread: VecDeque::with_capacity(max_unread), max_unread, receipts }
    }

    /// Whether this mailbox's node can be lent one more message of `sender` now.
    fn has_room(&self, tables: &Tables<'_>, sender: NodeSlot, node: NodeSlot, size: BufferSize) -> bool {
        self.unread.len() < self.max_unread && tables.nodes.check_room_from(sender, node, size).is_ok()
    }

    /// Lends this mailbox's node a message, after [`has_room`](Self::has_room).
    fn lend(&mut self, tables: &mut Tables<'_>, node: NodeSlot, buffer: Buffer) {
        let header = tables.frame_pool.read(buffer.payload());
        match tables.nodes.inbox(node).and_then(|inbox| inbox.room(buffer.size())) {
            Ok(room) => self.unread.push_back(Unread { event_number: room.lend_event(buffer), header }),
            Err(reason) => tables.discard(buffer, reason),
        }
    }
}

/// The mailboxes of one loop's nodes.
pub(super) struct Messages {
    /// By node slot.
    mailboxes: Box<[Option<Mailbox>]>,
    /// By node slot: whether that node's pool has been told that this loop finds it stalled.
    shown_stalled: Box<[bool]>,
}

impl Messages {
    pub(super) fn new(max_nodes: u16) -> Self {
        Self { mailboxes: (0..max_nodes).map(|_| None).collect(), shown_stalled: vec![false; max_nodes.into()].into() }
    }

    pub(super) fn attach(&mut self, node: NodeSlot, mailbox: Mailbox) {
        self.mailboxes[usize::from(node)] = Some(mailbox);
    }

    pub(super) fn detach(&mut self, node: NodeSlot) -> Option<Mailbox> {
        self.mailboxes[usize::from(node)].take()
    }

    /// Tells each node which others of its pool the review at `now` has found stalled, so that it hands them no session.
    pub(super) fn show_stalls(&mut self, nodes: &NodeTable<'_>, loop_index: u8, now: Nanos) {
        for (slot, was_shown) in nodes.slots().zip(&mut self.shown_stalled) {
            let stalled = nodes.get(slot).filter(|node| now > 0 && node.inbox.last_stalled() == now);
            if !std::mem::replace(was_shown, stalled.is_some()) && stalled.is_none() {
                continue;
            }
            for reader in nodes.iter() {
                if let Some(mailbox) = &self.mailboxes[usize::from(reader.slot())] {
                    let is_stalled = stalled.is_some_and(|stalled| stalled.port() == reader.port());
                    mailbox.receipts.set_stalled(slot, loop_index, is_stalled);
                }
            }
        }
    }

    /// Whether a message or an offer waits for room in this node's inbox.
    pub(super) fn has_any_waiting_for(&self, recipient: NodeSlot) -> bool {
        self.mailbox(recipient).is_some_and(|mailbox| !mailbox.waiting.is_empty())
    }

    /// Whether anything waits for this node, or it has a message whose sender is still owed a receipt.
    pub(super) fn has_any_in_transit_to(&self, recipient: NodeSlot) -> bool {
        self.mailbox(recipient).is_some_and(|mailbox| !mailbox.waiting.is_empty() || !mailbox.unread.is_empty())
    }

    /// Passes on a reliable message. One for a node that has left is dropped, and its sender learns that from its roster.
    pub(super) fn send(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) -> Attempt {
        let (recipient, mailbox) = match self.recipient_of(tables, request) {
            Ok(found) => found,
            Err(reason) => {
                tables.count_loss(request.node, Loss::Sent, reason);
                return Attempt::Done;
            }
        };
        let size = size_with_header(request.payload);
        if mailbox.waiting.is_empty() && mailbox.has_room(tables, request.node, recipient, size) {
            let Some(buffer) = tables.frame_pool.take(size) else { return Attempt::NoRoom };
            write_message(tables, &buffer, request, now);
            mailbox.lend(tables, recipient, buffer);
            return Attempt::Done;
        }

        if !tables.nodes.inbox(request.node).is_ok_and(|sender| sender.lets_message_wait(size)) {
            return Attempt::NoRoom;
        }
        let Some(reservation) = tables.reserve(request.node, size) else { return Attempt::NoRoom };
        write_message(tables, reservation.buffer(), request, now);
        mailbox.waiting.push_back(&tables.frame_pool, reservation);
        Attempt::Done
    }

    /// Passes on a message that gets no receipt, or drops it if it would have to wait.
    pub(super) fn send_unreliable(&mut self, tables: &mut Tables<'_>, request: &Request, now: Nanos) {
        if let Err(reason) = self.try_send_unreliable(tables, request, now) {
            tables.count_loss(request.node, Loss::Sent, reason);
        }
    }

    /// Puts the offer of a session behind whatever waits for its recipient.
    pub(super) fn enqueue_offer(&mut self, tables: &mut Tables<'_>, recipient: NodeSlot, offer: Reservation) {
        match &mut self.mailboxes[usize::from(recipient)] {
            Some(mailbox) => mailbox.waiting.push_back(&tables.frame_pool, offer),
            None => tables.cancel(offer),
        }
    }

    /// Gives receipts for what a node has read, and lends it what now fits of its queue. Returns whether anything did.
    ///
    /// Offers are passed to `lend_offer`, which gives back one that must go on waiting.
    pub(super) fn deliver_waiting(
        &mut self,
        tables: &mut Tables<'_>,
        recipient: NodeSlot,
        mut lend_offer: impl FnMut(&mut Tables<'_>, Reservation) -> Result<(), Reservation>,
    ) -> bool {
        self.give_receipts(tables, recipient);
        let Some(mailbox) = &mut self.mailboxes[usize::from(recipient)] else { return false };
        let mut has_delivered = false;
        while let Some(next) = mailbox.waiting.pop_front(&tables.frame_pool) {
            let event: EventRecord = tables.frame_pool.read(next.buffer().record());
            let outcome = if event.kind == EventRecord::OFFERED {
                lend_offer(tables, next)
            } else if mailbox.has_room(tables, next.payer(), recipient, next.buffer().size()) {
                let buffer = tables.nodes.release(next);
                mailbox.lend(tables, recipient, buffer);
                Ok(())
            } else {
                Err(next)
            };
            if let Err(next) = outcome {
                mailbox.waiting.push_front(&tables.frame_pool, next);
                break;
            }
            has_delivered = true;
        }
        has_delivered
    }

    /// Drops what waits for `recipient` from each sender for which `is_dropped` is true.
    pub(super) fn drop_waiting(
        &mut self,
        tables: &mut Tables<'_>,
        recipient: NodeSlot,
        is_dropped: impl Fn(NodeSlot) -> bool,
    ) {
        let Some(mailbox) = &mut self.mailboxes[usize::from(recipient)] else { return };
        let mut all = std::mem::take(&mut mailbox.waiting);
        while let Some(next) = all.pop_front(&tables.frame_pool) {
            if is_dropped(next.payer()) {
                let buffer = tables.nodes.release(next);
                tables.discard(buffer, DropReason::NodeLeft);
            } else {
                mailbox.waiting.push_back(&tables.frame_pool, next);
            }
        }
    }

    /// Gives the last receipts for a node that is leaving, and drops all that it has not read.
    pub(super) fn close(&mut self, tables: &mut Tables<'_>, node: NodeSlot) {
        self.give_receipts(tables, node);
        self.drop_waiting(tables, node, |_| true);
        if let Some(mailbox) = &mut self.mailboxes[usize::from(node)] {
            mailbox.unread.clear();
        }
    }

    fn try_send_unreliable(
        &mut self,
        tables: &mut Tables<'_>,
        request: &Request,
        now: Nanos,
    ) -> Result<(), DropReason> {
        let (recipient, mailbox) = self.recipient_of(tables, request)?;
        let size = size_with_header(request.payload);
        let header = MessageHeader { node: request.sender.to_bits(), number: 0 };
        tables.nodes.check_room_from(request.node, recipient, size)?;
        let room = tables.nodes.inbox(recipient)?.room(size)?;
        // It may not overtake the reliable messages that are waiting.
        if !mailbox.waiting.is_empty() {
            return Err(DropReason::NodeFull);
        }
        let buffer = tables.frame_pool.take(size).ok_or(DropReason::NodeFull)?;
        let tos = IpOptions::from_bits(request.command.options).tos;
        let info = PacketInfo { local_ip: request.command.peer_ip, tos, ..Zeroable::zeroed() };
        tables.frame_pool.write(buffer.packet_info(), info);
        write_with_header(&tables.frame_pool, &buffer, message_event(request, now), header, request.payload);
        room.lend_event(buffer);
        Ok(())
    }

    /// Tells the senders of the messages that `recipient` has released.
    fn give_receipts(&mut self, tables: &Tables<'_>, recipient: NodeSlot) {
        let Some(reader) = tables.nodes.get(recipient) else { return };
        while let Some(mailbox) = &mut self.mailboxes[usize::from(recipient)]
            && let Some(read) = mailbox.unread.pop_front_if(|message| reader.inbox.has_released(message.event_number))
        {
            if let Some(sender) = tables.nodes.serving_at(Address::from_bits(read.header.node))
                && let Some(senders_mailbox) = self.mailbox(sender.slot())
            {
                senders_mailbox.receipts.write(reader.address(), read.header.number);
            }
        }
    }

    fn mailbox(&self, node: NodeSlot) -> Option<&Mailbox> {
        self.mailboxes[usize::from(node)].as_ref()
    }

    /// The node that a message is for and its mailbox, or the reason to drop the message.
    fn recipient_of(&mut self, tables: &Tables<'_>, request: &Request) -> Result<(NodeSlot, &mut Mailbox), DropReason> {
        let recipient = tables.nodes.serving_at(request.other_node()).ok_or(DropReason::NodeLeft)?;
        let slot = recipient.slot();

        let is_in_reach =
            tables.nodes.get(request.node).is_some_and(|sender| sender.reach().includes(recipient.reach()));
        // The recipient would believe what a gateway's notice says of other nodes and their sessions.
        let is_notice = request.command.detail == EventRecord::WRAPPED;
        if !is_in_reach || (is_notice && tables.nodes.is_untrusted_by(request.node, slot)) {
            return Err(DropReason::NotAllowed);
        }
        Ok((slot, self.mailboxes[usize::from(slot)].as_mut().ok_or(DropReason::NodeLeft)?))
    }
}

fn write_message(tables: &Tables<'_>, buffer: &Buffer, request: &Request, now: Nanos) {
    let header = MessageHeader { node: request.sender.to_bits(), number: request.command.number };
    write_with_header(&tables.frame_pool, buffer, message_event(request, now), header, request.payload);
}

fn message_event(request: &Request, now: Nanos) -> EventRecord {
    EventRecord { kind: EventRecord::MESSAGE, detail: request.command.detail, arrived: now, ..Zeroable::zeroed() }
}
