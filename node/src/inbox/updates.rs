//! What the inbox's entries change in the node's view of its sessions and its peers.
//!
//! Entries are applied when their batch is taken, before the node sees any of its events. The end of a session is the
//! exception. It waits until the batch is released, so that answering an earlier packet of that batch is no error.

use std::sync::Arc;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use super::peers::Peers;
use crate::attachment::Attachment;
use crate::phase::{Phase, Step};
use crate::relay::Relay;
use crate::sessions::{SessionTable, Status};
use crate::{CloseReason, Event, Session, StayReason};

pub(super) struct Updates {
    relay: Arc<Relay>,
    at_release: Vec<(Address, AtRelease)>,
}

/// What becomes of a session when the batch is released.
#[derive(Clone, Copy)]
enum AtRelease {
    Close,
    /// The session's hand-off has failed, and it is simply accepted again.
    Resume,
}

impl Updates {
    pub(super) fn new(relay: Arc<Relay>, max_batch: usize) -> Self {
        Self { relay, at_release: Vec::with_capacity(max_batch) }
    }

    #[inline]
    pub(super) fn relay(&self) -> &Arc<Relay> {
        &self.relay
    }

    /// Applies an entry that did not come as a plain packet. Returns the entry that the batch should show for it, or `None` if it
    /// is not an event.
    #[inline(never)]
    pub(super) fn apply(
        &mut self,
        attachment: &Attachment,
        lane: usize,
        entry: u32,
        peers: &mut Peers,
        own_events: &mut Vec<Event<'static>>,
    ) -> Option<u32> {
        let record = attachment.record_at(entry)?;
        if matches!(record.kind, EventRecord::HANDED_OFF | EventRecord::STAYED) {
            attachment.end_hand_off(lane);
        }
        if record.kind != EventRecord::MESSAGE {
            return self.apply_to_session(attachment, lane, entry);
        }

        let (header, body) = attachment.message_at(entry, &record)?;
        let sender = Address::from_bits(header.node);
        if !peers.take_message(sender, header.number) {
            return None;
        }
        if Relay::is_notice(&record) {
            let notice = self.relay.take_notice(attachment, entry, sender, body, own_events)?;
            return self.apply_to_session(attachment, lane, notice);
        }
        Some(entry)
    }

    /// Applies an entry to the session that it names, if it names one. Returns the entry, unless it is not an event.
    fn apply_to_session(&mut self, attachment: &Attachment, lane: usize, entry: u32) -> Option<u32> {
        let record = attachment.record_at(entry)?;
        let session = Address::from_bits(record.session);
        if !session.is_session() {
            return Some(entry);
        }

        let sessions = attachment.sessions();
        let peer = attachment.peer_at(entry, &record);
        match record.kind {
            EventRecord::OPENED => {
                sessions.open(session, Status::new(lane, Phase::Pending), peer);
                if sessions.get(session).is_some() {
                    sessions.credit(session, record.len);
                }
            }
            EventRecord::PACKET if sessions.get(session).is_some_and(|status| status.is(Phase::Pending)) => {
                sessions.credit(session, record.len);
            }
            // This must not open the session, because the node may have closed it since.
            EventRecord::CONNECTED if record.detail == EventRecord::WAS_PENDING => {
                sessions.advance(session, Step::AcceptPending);
            }
            EventRecord::INHERITED | EventRecord::CONNECTED => {
                sessions.open(session, Status::new(lane, Phase::Accepted), peer);
            }
            EventRecord::OFFERED => {
                // The session may have been handed off earlier in this very batch.
                self.at_release.retain(|&(other, _)| other != session);
                let (header, _) = attachment.message_at(entry, &record)?;
                if attachment.is_remote(session) {
                    self.relay.open_offered(session, peer, header.number);
                } else {
                    sessions.open_offered(session, lane, peer, header.number);
                }
            }
            EventRecord::CLOSED | EventRecord::HANDED_OFF => self.at_release.push((session, AtRelease::Close)),
            EventRecord::FENCED => self.advance(attachment, session, Step::Fence),
            EventRecord::STAYED if record.detail == EventRecord::GONE => return None,
            EventRecord::STAYED => {
                self.advance(attachment, session, Step::Stay);
                self.at_release.push((session, AtRelease::Resume));
            }
            _ => {}
        }
        Some(entry)
    }

    /// Opens the sessions whose ends are among these saved events, until the batch is released. They were closed when
    /// the events were saved, but answering an earlier event must be no error. The router drops such answers.
    pub(super) fn reopen_ended<'a>(&mut self, attachment: &Attachment, saved: impl Iterator<Item = Event<'a>>) {
        let sessions = attachment.sessions();
        for event in saved {
            if let Event::Closed { session, .. } | Event::HandedOff { session, .. } = event
                && !attachment.is_remote(session.0)
                && sessions.is_vacant(session.0)
            {
                sessions.open(session.0, Status::new(0, Phase::Accepted), sessions.peer(session.0));
                self.at_release.push((session.0, AtRelease::Close));
            }
        }
    }

    /// Makes the changes that waited for the release of the batch.
    #[inline]
    pub(super) fn finish_batch(&mut self, attachment: &Attachment) {
        while let Some((session, change)) = self.at_release.pop() {
            match change {
                AtRelease::Close => self.close(attachment, session),
                AtRelease::Resume => self.advance(attachment, session, Step::Resume),
            }
        }
    }

    fn advance(&self, attachment: &Attachment, session: Address, step: Step) {
        if attachment.is_remote(session) {
            self.relay.advance(session, step);
        } else {
            attachment.sessions().advance(session, step);
        }
    }

    fn close(&self, attachment: &Attachment, session: Address) {
        if attachment.is_remote(session) {
            self.relay.close(session);
        } else {
            attachment.sessions().close(session);
        }
    }

    /// Opens the sessions that a new router has restored and that are still open in `last`. Adds an event for each
    /// session that is not as it was: one that the new router lacks has closed, and no hand-off outlasts its router.
    pub(super) fn restore_sessions(
        &mut self,
        attachment: &Attachment,
        last: &SessionTable,
        events: &mut Vec<Event<'static>>,
    ) {
        let sessions = attachment.sessions();
        for restored in attachment.restored_sessions() {
            let session = Address::from_bits(restored.session);
            let Some(before) = last.get(session) else { continue };
            let was_leaving = before.phase().is_leaving();
            let phase = if restored.accepted == 0 {
                Phase::Pending
            } else if was_leaving {
                Phase::Stayed
            } else {
                Phase::Accepted
            };
            sessions.open(session, Status::new(restored.lane as usize, phase), last.peer(session));
            if was_leaving {
                self.at_release.push((session, AtRelease::Resume));
                events.push(Event::Stayed { session: Session(session), reason: StayReason::RouterGone });
            }
        }

        for session in last.all().filter(|&session| sessions.get(session).is_none()) {
            let peer = last.peer(session);
            events.push(Event::Closed { session: Session(session), peer, reason: CloseReason::RouterGone });
        }
    }
}
