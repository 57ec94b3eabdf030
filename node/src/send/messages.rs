//! Messages to the other nodes of this host.
//!
//! Each message is kept until its recipient's receipt comes. That bounds how many are under way, and lets the next
//! router be given all that the last one may not have delivered. To *post* a message is to give it to the router.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::control::Welcome;
use net64_abi::lane;

use super::{Payload, SendLanes};
use crate::attachment::Attachment;
use crate::peer_counters::PeerCounters;
use crate::{SendError, commands};

/// The most bytes that the router puts before a message in its frame.
const FRAME_OVERHEAD: usize = 112;

/// A receipt is read at least once in this many messages. That is often enough that a recipient who keeps up costs
/// little memory, and seldom enough to leave the receipt's cache line with the router.
const RECEIPT_INTERVAL: usize = 64;

/// The messages that this node has sent and that have not been read.
pub(crate) struct Messages {
    /// The queues, by the recipient's index.
    queues: Vec<Option<Queue>>,
    /// Tells the inbox of each new recipient, so that it reports when that node leaves.
    new_peers: mpsc::Sender<Arc<PeerCounters>>,
    has_unposted: bool,
    /// The detail that the record of each message gets.
    detail: u16,
}

impl Messages {
    pub(crate) fn new(new_peers: mpsc::Sender<Arc<PeerCounters>>) -> Self {
        Self { queues: Vec::new(), new_peers, has_unposted: false, detail: 0 }
    }

    /// Sets the detail that the record of every later message gets. It starts as zero.
    pub(crate) fn set_detail(&mut self, detail: u16) {
        self.detail = detail;
    }

    /// Whether a message of `len` bytes needs one of its recipient's large buffers.
    pub(crate) fn is_large(len: usize, welcome: &Welcome) -> bool {
        FRAME_OVERHEAD + len > welcome.frame_bytes as usize
    }

    /// Whether any message has yet to find room in a ring of commands.
    #[inline]
    pub(crate) fn has_unposted(&self) -> bool {
        self.has_unposted
    }

    /// Has the inbox report when `node` leaves.
    pub(crate) fn watch(&mut self, attachment: &Attachment, node: Address) -> Result<(), SendError> {
        self.queue_for(attachment, node)?;
        Ok(())
    }

    /// Queues a message, unless the recipient has too many unread or the router is behind.
    pub(crate) fn try_send(
        &mut self,
        lanes: &mut SendLanes,
        to: Address,
        payload: Payload<'_>,
    ) -> Result<(), SendError> {
        let detail = self.detail;
        let queue = self.queue_for(lanes.attachment(), to)?;
        if !queue.has_room(payload.len(), lanes.attachment().welcome()) {
            queue.forget_read(lanes.attachment());
        }
        let has_room = queue.has_room(payload.len(), lanes.attachment().welcome())
            && queue.post(lanes, detail)
            && lanes.has_room_for_command(lane_to(to, lanes), payload.len());
        if !has_room {
            super::flush(lanes, self);
            self.ask_for_receipts(lanes, to);
            return Err(SendError::Full);
        }
        self.send(lanes, to, payload)
    }

    /// Queues a message, however many the recipient has unread.
    pub(crate) fn send(&mut self, lanes: &mut SendLanes, to: Address, payload: Payload<'_>) -> Result<(), SendError> {
        let detail = self.detail;
        let queue = self.queue_for(lanes.attachment(), to)?;
        queue.push(lanes.attachment(), payload)?;
        if !queue.post(lanes, detail) {
            self.has_unposted = true;
        }
        Ok(())
    }

    /// Queues the command for a message that is not kept, and so may be lost. It does not overtake the messages before
    /// it.
    pub(crate) fn send_unreliable(
        &mut self,
        lanes: &mut SendLanes,
        command: Command,
        payload: Payload<'_>,
    ) -> Result<(), SendError> {
        let to = Address::from_bits(command.node);
        let detail = self.detail;
        let is_posted = self.queue_for(lanes.attachment(), to)?.post(lanes, detail)
            && lanes.try_queue_command(lane_to(to, lanes), command, payload);
        if is_posted { Ok(()) } else { Err(lanes.refuse_datagram()) }
    }

    /// How many of this node's messages `node` had read at the router's last receipt, or `None` if it has left.
    pub(crate) fn read_by(&mut self, attachment: &Attachment, node: Address) -> Option<u64> {
        let queue = self.queue_for(attachment, node).ok()?;
        queue.forget_read(attachment);
        Some(queue.read)
    }

    /// Wakes the router, so that it writes the receipts of `node`. A recipient that has read a message does not wake it.
    pub(crate) fn ask_for_receipts(&self, lanes: &SendLanes, node: Address) {
        lanes.wake_receive_loop(lane_to(node, lanes));
    }

    /// Posts every message that is waiting for room, and forgets those whose recipients have left.
    #[cold]
    pub(crate) fn post_all(&mut self, lanes: &mut SendLanes) {
        self.has_unposted = false;
        for slot in &mut self.queues {
            let Some(queue) = slot else { continue };
            if !lanes.attachment().roster().has(queue.recipient()) {
                *slot = None;
            } else if !queue.post(lanes, self.detail) {
                self.has_unposted = true;
            }
        }
    }

    /// Marks every message for which the `last` router gave no receipt as unposted, so that the next router gets it.
    pub(crate) fn leave_router(&mut self, last: &Attachment) {
        for queue in self.queues.iter_mut().flatten() {
            queue.forget_read(last);
            queue.posted = Posted::default();
            self.has_unposted = true;
        }
    }

    /// The queue for `node`, which is made if there is none.
    fn queue_for(&mut self, attachment: &Attachment, node: Address) -> Result<&mut Queue, SendError> {
        let roster = attachment.roster();
        if !roster.has(node) {
            return Err(SendError::NoSuchNode);
        }
        let index = node.index() as usize;
        if self.queues.len() <= index {
            self.queues.resize_with(index + 1, || None);
        }

        let slot = &mut self.queues[index];
        if let Some(earlier) = slot.take_if(|queue| queue.recipient() != node) {
            // The new node's first receipt will overwrite the last one of the node that had its index.
            earlier.counters.update_read(roster);
        }
        Ok(slot.get_or_insert_with(|| {
            let counters = Arc::new(PeerCounters::new(node));
            _ = self.new_peers.send(counters.clone());
            // The node may have left since the check above, and the inbox may have looked already. Make it look again.
            if let Some(departures) = attachment.word(lane::DEPARTURES) {
                departures.fetch_add(1, Ordering::Release);
            }
            Queue::new(counters)
        }))
    }
}

/// The lane that carries all messages to `recipient`.
fn lane_to(recipient: Address, lanes: &SendLanes) -> usize {
    recipient.index() as usize % lanes.lane_count()
}

/// The unread messages to one node, oldest first.
struct Queue {
    counters: Arc<PeerCounters>,
    /// How many messages have been read, and so are no longer in the queue.
    read: u64,
    lengths: VecDeque<u16>,
    /// The payloads, one after another.
    bytes: VecDeque<u8>,
    /// How many of the messages need a large buffer.
    large: u32,
    posted: Posted,
}

/// How much of the front of a queue the present router has been given.
#[derive(Clone, Copy, Default)]
struct Posted {
    messages: usize,
    bytes: usize,
}

impl Queue {
    fn new(counters: Arc<PeerCounters>) -> Self {
        Self {
            counters,
            read: 0,
            lengths: VecDeque::new(),
            bytes: VecDeque::new(),
            large: 0,
            posted: Posted::default(),
        }
    }

    fn recipient(&self) -> Address {
        self.counters.node()
    }

    /// Whether the recipient's window has room for a message of `len` bytes.
    fn has_room(&self, len: usize, welcome: &Welcome) -> bool {
        self.lengths.len() < welcome.message_window as usize
            && (!Messages::is_large(len, welcome) || self.large < welcome.large_message_window)
    }

    fn push(&mut self, attachment: &Attachment, payload: Payload<'_>) -> Result<(), SendError> {
        if (self.lengths.len() + 1).is_multiple_of(RECEIPT_INTERVAL) {
            self.forget_read(attachment);
        }
        if !self.counters.count_sent() {
            return Err(SendError::NoSuchNode);
        }
        self.lengths.push_back(payload.len() as u16);
        for part in payload.parts() {
            self.bytes.extend(part);
        }
        self.large += u32::from(Messages::is_large(payload.len(), attachment.welcome()));
        Ok(())
    }

    /// Removes the messages that the recipient's latest receipt covers.
    fn forget_read(&mut self, attachment: &Attachment) {
        let newly_read = self.counters.update_read(attachment.roster()) - self.read;
        let messages = newly_read.min(self.lengths.len() as u64) as usize;
        let mut bytes = 0;
        for len in self.lengths.drain(..messages).map(usize::from) {
            self.large -= u32::from(Messages::is_large(len, attachment.welcome()));
            bytes += len;
        }
        self.bytes.drain(..bytes);

        self.read += messages as u64;
        self.posted.messages = self.posted.messages.saturating_sub(messages);
        self.posted.bytes = self.posted.bytes.saturating_sub(bytes);
    }

    /// Posts the messages that have not been posted, and returns whether they all found room.
    fn post(&mut self, lanes: &mut SendLanes, detail: u16) -> bool {
        let lane = lane_to(self.recipient(), lanes);
        while let Some(&len) = self.lengths.get(self.posted.messages) {
            let end = self.posted.bytes + usize::from(len);
            let number = self.read + self.posted.messages as u64 + 1;
            let command = commands::message(self.recipient(), number, detail);
            if !lanes.try_queue_command(lane, command, self.bytes_between(self.posted.bytes, end)) {
                return false;
            }
            self.posted = Posted { messages: self.posted.messages + 1, bytes: end };
        }
        true
    }

    /// A range of the queue's bytes, which is in two parts if it crosses the point at which the deque wraps.
    fn bytes_between(&self, start: usize, end: usize) -> Payload<'_> {
        let (front, back) = self.bytes.as_slices();
        let wrap = front.len();
        Payload::joined(
            &front[start.min(wrap)..end.min(wrap)],
            &back[start.saturating_sub(wrap)..end.saturating_sub(wrap)],
        )
    }
}
