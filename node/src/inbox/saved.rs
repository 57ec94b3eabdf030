//! Copies of events that had to leave the router's frames before the node had read them.

use std::collections::VecDeque;

use crate::packet_info::OwnedPacketInfo;
use crate::{Event, PacketInfo, Session};

/// The least that a saved event counts for, so that small packets cannot make a far longer backlog than large ones.
const MIN_EVENT_BYTES: usize = 2048;

/// The saved events, oldest first.
pub(super) struct SavedEvents {
    events: VecDeque<SavedEvent>,
    bytes: usize,
    max_bytes: usize,
}

impl SavedEvents {
    /// Makes a queue that has room for `capacity` ordinary packets. It takes memory only for what it holds.
    pub(super) fn new(capacity: usize) -> Self {
        Self { events: VecDeque::new(), bytes: 0, max_bytes: capacity * MIN_EVENT_BYTES }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    /// The oldest events. Unless none is saved, there is at least one.
    #[inline]
    pub(super) fn front(&self) -> &[SavedEvent] {
        self.events.as_slices().0
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Event<'_>> {
        self.events.iter().map(SavedEvent::get)
    }

    /// Saves a copy of an event, and returns whether there was room. Only a packet is ever refused.
    pub(super) fn push(&mut self, event: Event<'_>) -> bool {
        match event {
            Event::Packet { .. } if self.is_full() => return false,
            // The hand-off is over, so the node must not be asked for the session's state.
            Event::Stayed { session, .. } => self.remove_fence(session),
            _ => {}
        }
        let saved = SavedEvent::new(event);
        self.bytes += saved.size();
        self.events.push_back(saved);
        true
    }

    fn remove_fence(&mut self, stayed: Session) {
        let is_fence = |saved: &SavedEvent| matches!(saved.event, Event::Fenced { session, .. } if session == stayed);
        if let Some(position) = self.events.iter().rposition(is_fence)
            && let Some(fence) = self.events.remove(position)
        {
            self.bytes -= fence.size();
        }
    }

    /// Forgets the oldest `count` events, which must exist.
    pub(super) fn remove_front(&mut self, count: usize) {
        for saved in self.events.drain(..count) {
            self.bytes -= saved.size();
        }
    }
}

/// An event, and what it borrowed.
pub(super) struct SavedEvent {
    event: Event<'static>,
    bytes: Box<[u8]>,
    info: OwnedPacketInfo,
}

impl SavedEvent {
    fn new(event: Event<'_>) -> Self {
        let (bytes, info) = match event {
            Event::Packet { payload, info, .. } => (payload, info),
            Event::Opened { info, .. } | Event::NewAddress { info, .. } => (&[][..], info),
            Event::Message { payload: bytes, .. } | Event::Offered { state: bytes, .. } => (bytes, PacketInfo::EMPTY),
            Event::Owner { key, .. } => (key.as_bytes(), PacketInfo::EMPTY),
            _ => (&[][..], PacketInfo::EMPTY),
        };
        Self { event: borrowing(event, &[], PacketInfo::EMPTY), bytes: bytes.into(), info: OwnedPacketInfo::new(info) }
    }

    pub(super) fn get(&self) -> Event<'_> {
        borrowing(self.event, &self.bytes, self.info.get())
    }

    fn size(&self) -> usize {
        self.bytes.len().max(MIN_EVENT_BYTES)
    }
}

/// Returns `event` with `bytes` and `info` in place of whatever it borrows.
fn borrowing<'a>(event: Event<'_>, bytes: &'a [u8], info: PacketInfo<'a>) -> Event<'a> {
    match event {
        Event::Opened { session, peer, .. } => Event::Opened { session, peer, info },
        Event::Packet { session, peer, arrived, .. } => Event::Packet { session, peer, payload: bytes, arrived, info },
        Event::NewAddress { session, peer, .. } => Event::NewAddress { session, peer, info },
        Event::Message { from, .. } => Event::Message { from, payload: bytes },
        Event::Offered { session, peer, from, .. } => Event::Offered { session, peer, from, state: bytes },
        Event::Owner { owner, fence, .. } => Event::Owner { key: str::from_utf8(bytes).unwrap_or(""), owner, fence },

        Event::Inherited { session, peer } => Event::Inherited { session, peer },
        Event::Closed { session, peer, reason } => Event::Closed { session, peer, reason },
        Event::Connected { session, peer } => Event::Connected { session, peer },
        Event::Unreachable { peer, reason } => Event::Unreachable { peer, reason },
        Event::NodeJoined { node } => Event::NodeJoined { node },
        Event::NodeLeft { node, unread } => Event::NodeLeft { node, unread },
        Event::Draining { successor } => Event::Draining { successor },
        Event::Serving {} => Event::Serving {},
        Event::Fenced { session, to } => Event::Fenced { session, to },
        Event::HandedOff { session, to } => Event::HandedOff { session, to },
        Event::Stayed { session, reason } => Event::Stayed { session, reason },
    }
}
