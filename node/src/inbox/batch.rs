//! Turning the entries of a batch into events.

use std::fmt;

use net64_abi::gateway;
use net64_abi::record::EventRecord;

use super::Inbox;
use super::lanes::ReceiveLanes;
use super::staleness::GROUP_LEN;
use crate::attachment::Attachment;
use crate::{Arrival, CloseReason, Event, NodeId, Session, StayReason, UnreachableReason};

/// The events from one receive call. Iterate over a reference to it: `for event in &batch`.
///
/// The events' payloads are borrowed from the router's frames, and dropping the batch gives those frames back. So copy
/// any payload that you need for longer. The compiler enforces this:
///
/// ```compile_fail,E0505
/// # use net64_node::{Event, Node};
/// # let (mut inbox, _) = Node::builder().attach().unwrap();
/// let batch = inbox.recv().unwrap();
/// let Some(Event::Packet { payload, .. }) = batch.iter().next() else { return };
/// drop(batch);
/// println!("{payload:?}");
/// ```
#[derive(Debug)]
#[must_use = "dropping a batch discards its events"]
pub struct Batch<'a> {
    inbox: &'a mut Inbox,
}

impl<'a> Batch<'a> {
    /// Wraps the batch that `inbox` has just taken.
    #[inline]
    pub(super) fn new(inbox: &'a mut Inbox) -> Self {
        Self { inbox }
    }
}

impl Batch<'_> {
    /// Iterates over the events, in order. Only two kinds of event are ever left out:
    ///
    /// - those of a session that the node has [closed](crate::Outbox::close), even if it did so earlier in this batch;
    /// - a packet that has waited for longer than the router's `--stale-after` by the time that the iterator reaches it.
    #[inline]
    pub fn iter(&self) -> Events<'_> {
        self.inbox.events(Cursor::default())
    }

    /// Whether the receive call returned without having received anything.
    pub fn is_empty(&self) -> bool {
        self.inbox.is_batch_empty()
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.inbox.release();
    }
}

impl<'b> IntoIterator for &'b Batch<'_> {
    type Item = Event<'b>;
    type IntoIter = Events<'b>;

    #[inline]
    fn into_iter(self) -> Events<'b> {
        self.iter()
    }
}

/// How far a batch has been read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// Counts through the entries, and then on through the events that the SDK has made.
    position: usize,
    /// A bit for each stale packet in the position's group of entries.
    stale: u16,
    /// Some entries are two events: an announcement, and then a packet. This is set between the two.
    is_announced: bool,
}

/// The iterator over the events of a [`Batch`].
#[derive(Clone)]
pub struct Events<'b> {
    lanes: &'b ReceiveLanes,
    /// `attachment` and `entries` can be had from `lanes`. They are here so that a loop can keep them in registers.
    attachment: &'b Attachment,
    entries: &'b [u32],
    cursor: Cursor,
    own_events: &'b [Event<'static>],
}

impl<'b> Events<'b> {
    #[inline]
    pub(super) fn new(lanes: &'b ReceiveLanes, own_events: &'b [Event<'static>], cursor: Cursor) -> Self {
        Self { lanes, attachment: lanes.attachment(), entries: lanes.held(), cursor, own_events }
    }

    /// Where a later iterator should go on from, or `None` if there is certainly nothing more.
    #[inline]
    pub(crate) fn rest(&self) -> Option<Cursor> {
        (self.cursor.position < self.entries.len() + self.own_events.len()).then_some(self.cursor)
    }
}

impl<'b> Iterator for Events<'b> {
    type Item = Event<'b>;

    // As a call this costs a hundred instructions more, most of them for fields that the caller never looks at.
    #[inline(always)]
    fn next(&mut self) -> Option<Event<'b>> {
        let Cursor { position, stale, is_announced } = &mut self.cursor;
        while let Some(&entry) = self.entries.get(*position) {
            if position.is_multiple_of(GROUP_LEN) {
                *stale = self.lanes.stale_in_group(*position / GROUP_LEN);
            }
            let record = self.attachment.record_at(entry)?;
            let session = Session::from_bits(record.session);
            let is_open = self.attachment.sessions().get(session.0).is_some() || self.lanes.is_relayed(session.0);
            let is_fresh = *stale >> (*position % GROUP_LEN) & 1 == 0;

            if record.kind != EventRecord::PACKET && !std::mem::take(is_announced) {
                std::hint::cold_path();
                // If a packet follows the announcement, the cursor stays at this entry for it.
                *is_announced = record.kind == EventRecord::OPENED || (record.kind == EventRecord::ROAMED && is_fresh);
                *position += usize::from(!*is_announced);
                match other_event(self.attachment, entry, is_open, is_fresh) {
                    None => continue,
                    event => return event,
                }
            }

            *position += 1;
            if is_open && is_fresh {
                let arrived = Arrival(self.attachment.local_time(record.arrived));
                let payload = self.attachment.payload_at(entry, &record)?;
                let peer = self.attachment.peer_at(entry, &record);
                let info = self.attachment.info_at(entry, &record);
                return Some(Event::Packet { session, peer, payload, arrived, info });
            }
        }

        let event = self.own_events.get(position.checked_sub(self.entries.len())?)?;
        *position += 1;
        Some(*event)
    }
}

/// The event of an entry that is not a plain packet. For an entry that is two events, this is the announcement.
// As a call this would have every event built in memory, a packet's too.
#[inline(always)]
fn other_event(attachment: &Attachment, entry: u32, is_open: bool, is_fresh: bool) -> Option<Event<'_>> {
    let record = attachment.record_at(entry)?;
    let session = Session::from_bits(record.session);
    let peer = attachment.peer_at(entry, &record);
    let info = attachment.info_at(entry, &record);
    let node_and_body = || {
        let (header, body) = attachment.message_at(entry, &record)?;
        Some((NodeId::from_bits(header.node), body))
    };
    match record.kind {
        EventRecord::MESSAGE => node_and_body().map(|(from, payload)| Event::Message { from, payload }),
        EventRecord::UNREACHABLE => {
            Some(Event::Unreachable { peer, reason: UnreachableReason::from_detail(record.detail) })
        }
        EventRecord::HANDED_OFF => node_and_body().map(|(to, _)| Event::HandedOff { session, to }),
        gateway::OWNER => {
            let (header, key) = attachment.message_at(entry, &record)?;
            let owner = (header.node != 0).then_some(NodeId::from_bits(header.node));
            Some(Event::Owner { key: str::from_utf8(key).ok()?, owner, fence: header.number })
        }

        // The kinds below are left out once the node has closed their session.
        _ if !is_open => None,
        EventRecord::OPENED => Some(Event::Opened { session, peer, info }),
        EventRecord::INHERITED => Some(Event::Inherited { session, peer }),
        EventRecord::CONNECTED => Some(Event::Connected { session, peer }),
        EventRecord::ROAMED if is_fresh => Some(Event::NewAddress { session, peer, info }),
        EventRecord::CLOSED => Some(Event::Closed { session, peer, reason: CloseReason::from_detail(record.detail) }),
        EventRecord::FENCED => node_and_body().map(|(to, _)| Event::Fenced { session, to }),
        EventRecord::OFFERED => node_and_body().map(|(from, state)| Event::Offered { session, peer, from, state }),
        EventRecord::STAYED => Some(Event::Stayed { session, reason: StayReason::from_detail(record.detail) }),
        _ => None,
    }
}

impl fmt::Debug for Events<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
