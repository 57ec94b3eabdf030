//! Turning the entries of a batch into events.

use net64_abi::gateway;
use net64_abi::record::EventRecord;

use super::lanes::ReceiveLanes;
use super::saved::SavedEvent;
use super::staleness::GROUP_LEN;
use crate::attachment::Attachment;
use crate::{Arrival, CloseReason, Event, NodeId, Session, StayReason, UnreachableReason};

/// How far a batch has been read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// Counts through the entries, and then on through the events that the SDK has made or saved.
    position: usize,
    /// Some entries are two events: an announcement, and then a packet. This is set between the two.
    is_announced: bool,
}

impl Cursor {
    #[inline]
    pub(super) fn position(self) -> usize {
        self.position
    }

    /// The cursor as a number, which is higher for one that has gone further.
    #[inline(always)]
    pub(super) fn to_rank(self) -> usize {
        self.position * 2 + usize::from(self.is_announced)
    }

    #[inline]
    pub(super) fn from_rank(rank: usize) -> Self {
        Self { position: rank / 2, is_announced: rank % 2 == 1 }
    }
}

/// Reads the events of a batch.
#[derive(Clone)]
pub(crate) struct EventReader<'b> {
    lanes: &'b ReceiveLanes,
    /// `attachment` and `entries` can be had from `lanes`. They are here so that a loop can keep them in registers.
    attachment: &'b Attachment,
    entries: &'b [u32],
    cursor: Cursor,
    /// A bit for each stale packet in the cursor's group of entries.
    stale: u16,
    own_events: &'b [Event<'static>],
    /// A batch that has saved events has no others.
    saved: &'b [SavedEvent],
}

impl<'b> EventReader<'b> {
    #[inline]
    pub(super) fn new(
        lanes: &'b ReceiveLanes,
        own_events: &'b [Event<'static>],
        saved: &'b [SavedEvent],
        cursor: Cursor,
    ) -> Self {
        let entries = lanes.held();
        let is_within_group = cursor.position < entries.len() && !cursor.position.is_multiple_of(GROUP_LEN);
        let stale = if is_within_group { lanes.stale_in_group(cursor.position / GROUP_LEN) } else { 0 };
        Self { lanes, attachment: lanes.attachment(), entries, cursor, stale, own_events, saved }
    }

    /// Where a later reader should go on from.
    #[inline(always)]
    pub(crate) fn cursor(&self) -> Cursor {
        self.cursor
    }
}

impl<'b> Iterator for EventReader<'b> {
    type Item = Event<'b>;

    // As a call this costs a hundred instructions more, most of them for fields that the caller never looks at.
    #[inline(always)]
    fn next(&mut self) -> Option<Event<'b>> {
        let Cursor { position, is_announced } = &mut self.cursor;
        let stale = &mut self.stale;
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
                *is_announced = (record.kind == EventRecord::OPENED && record.detail != EventRecord::BY_COOKIE)
                    || (record.kind == EventRecord::ROAMED && is_fresh);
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

        while let Some(saved) = self.saved.get(*position) {
            *position += 1;
            if !is_left_out(self.lanes, saved) {
                return Some(saved.get());
            }
        }

        let event = self.own_events.get(position.checked_sub(self.entries.len())?)?;
        *position += 1;
        Some(*event)
    }
}

/// Whether a saved event is about a session that is no longer open, and is not that session's end.
#[cold]
fn is_left_out(lanes: &ReceiveLanes, saved: &SavedEvent) -> bool {
    match saved.get() {
        Event::Opened { session, .. }
        | Event::Inherited { session, .. }
        | Event::Connected { session, .. }
        | Event::NewAddress { session, .. }
        | Event::Packet { session, .. }
        | Event::Fenced { session, .. }
        | Event::Offered { session, .. }
        | Event::Stayed { session, .. } => {
            lanes.attachment().sessions().get(session.0).is_none() && !lanes.is_relayed(session.0)
        }
        _ => false,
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
