//! What the inbox learns from the gateway, and what it learns of keys from a router that has none.

use std::sync::atomic::Ordering::Relaxed;

use net64_abi::address::Address;
use net64_abi::gateway::{GATEWAY_HELLO, HOST_LOST, JOINED, LEFT, OWNER, RECEIPT, RELEASE};
use net64_abi::record::{EventRecord, MessageHeader};
use net64_engine::Ownership;

use super::{Relay, State};
use crate::attachment::{Attachment, NOTICE_OFFSET, split_front};
use crate::{CloseReason, Event, NodeId, Session};

impl Relay {
    /// Whether the record of a message says that it holds a notice.
    pub(crate) fn is_notice(message: &EventRecord) -> bool {
        message.detail == EventRecord::WRAPPED
    }

    /// Takes in a notice, which is the `body` of the message from `sender` at an inbox `entry`. Any events that the
    /// notice causes are added to `events`.
    ///
    /// If the notice is itself an event, this returns an entry that points at it. A notice's record and payload lie
    /// within the message as they would in a frame, so that entry is read like any other.
    pub(crate) fn take_notice(
        &self,
        attachment: &Attachment,
        entry: u32,
        sender: Address,
        body: &[u8],
        events: &mut Vec<Event<'static>>,
    ) -> Option<u32> {
        let mut state = self.lock();
        if state.gateway != Some(sender) {
            state.notice_senders.insert(sender);
        }
        let (notice, payload) = split_front::<EventRecord>(body)?;
        if usize::from(notice.len) != payload.len() {
            return None;
        }

        if notice.kind == GATEWAY_HELLO {
            state.lose_hosts(|_| true, events);
            state.gateway = Some(sender);
            state.has_had_gateway = true;
            self.must_repeat_keys.store(state.has_asked_router || !state.keys.is_empty(), Relaxed);
        }
        if state.gateway != Some(sender) || !state.apply_notice(&notice, payload, events) {
            return None;
        }

        // Only the router may speak of this host's sessions.
        let session = Address::from_bits(notice.session);
        if session.is_session() && !attachment.is_remote(session) {
            return None;
        }
        Some(entry + NOTICE_OFFSET)
    }

    /// Takes in what the router has said of a key, and returns whether that is an event.
    pub(crate) fn take_routers_notice(&self, attachment: &Attachment, notice: &Ownership) -> bool {
        let mut state = self.lock();
        let is_ours = notice.owner.is_some_and(|(node, _)| node == attachment.address());
        if is_ours && !(state.has_asked_router && state.keys.is_claimed(&notice.key)) {
            // The node has released the key. A router that has ended since may not have heard that.
            attachment.link().request(RELEASE, &notice.key);
        }
        state.has_asked_router && state.keys.set_has_owner(&notice.key, notice.owner.is_some())
    }

    /// Has the keys that the last router kept be asked of the next.
    pub(crate) fn note_new_router(&self) {
        let state = self.lock();
        self.must_repeat_keys.fetch_or(state.has_asked_router && !state.keys.is_empty(), Relaxed);
    }

    /// Takes in that a node of this host has left, and returns whether it was a gateway. If it was the present one,
    /// every other host is lost with it, and the events for that are added to `events`.
    pub(crate) fn take_departure(&self, node: Address, events: &mut Vec<Event<'static>>) -> bool {
        let mut state = self.lock();
        if state.gateway == Some(node) {
            state.gateway = None;
            state.lose_hosts(|_| true, events);
        }
        state.notice_senders.remove(&node)
    }
}

/// Whether a notice of this kind is an event of a relayed session, which the inbox handles as it does the router's.
fn is_session_event(kind: u16) -> bool {
    matches!(
        kind,
        EventRecord::PACKET
            | EventRecord::ROAMED
            | EventRecord::CLOSED
            | EventRecord::FENCED
            | EventRecord::OFFERED
            | EventRecord::HANDED_OFF
            | EventRecord::STAYED
    )
}

impl State {
    /// Applies a notice of the present gateway, and returns whether the notice is itself an event.
    fn apply_notice(&mut self, notice: &EventRecord, payload: &[u8], events: &mut Vec<Event<'static>>) -> bool {
        if is_session_event(notice.kind) {
            return true;
        }
        let Some((header, rest)) = split_front::<MessageHeader>(payload) else { return false };
        let node = Address::from_bits(header.node);
        match notice.kind {
            EventRecord::MESSAGE => {
                if let Some(sender) = self.nodes.get_mut(node) {
                    sender.watch();
                }
                return true;
            }
            OWNER => return str::from_utf8(rest).is_ok_and(|key| self.keys.set_has_owner(key, header.node != 0)),
            JOINED => {
                let name = String::from_utf8_lossy(rest).into_owned();
                self.nodes.add(node, name, notice.peer_port, header.number, self.watches_all);
                events.extend(self.watches_all.then_some(Event::NodeJoined { node: NodeId(node) }));
            }
            RECEIPT => {
                if let Some(recipient) = self.nodes.get_mut(node) {
                    recipient.count_read(header.number as usize);
                }
            }
            LEFT => self.nodes.remove(|other| other == node, events),
            HOST_LOST => self.lose_hosts(|host| u64::from(host) == header.number, events),
            _ => {}
        }
        false
    }

    /// Forgets the sessions and the nodes of every host that `is_lost` picks, and adds the events for that.
    fn lose_hosts(&mut self, is_lost: impl Fn(u16) -> bool, events: &mut Vec<Event<'static>>) {
        for (session, relayed) in self.sessions.extract_if(.., |session, _| is_lost(session.host())) {
            events.push(Event::Closed { session: Session(session), peer: relayed.peer, reason: CloseReason::HostLost });
        }
        self.nodes.remove(|node| is_lost(node.host()), events);
    }
}
