//! Reading a known number of session events from a node's inbox.

use std::net::SocketAddr;
use std::time::Instant;

use net64_node::{CloseReason, Event, Inbox, Session};

use crate::{Client, TEST_TIMEOUT};

/// An [`Event`] of a session, which owns its payload. Each has the session and the client's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SessionEvent {
    /// A client opened the session.
    Opened(Session, SocketAddr),
    /// The session came from a node that has gone.
    Inherited(Session, SocketAddr),
    /// The client sent this payload.
    Packet(Session, SocketAddr, Vec<u8>),
    /// The session ended.
    Closed(Session, SocketAddr, CloseReason),
}

impl SessionEvent {
    /// Returns the session that the event is about.
    pub fn session(&self) -> Session {
        let (Self::Opened(session, ..)
        | Self::Inherited(session, ..)
        | Self::Packet(session, ..)
        | Self::Closed(session, ..)) = self;
        *session
    }
}

/// Reads until there are `count` events, and fails if there are more.
#[track_caller]
pub fn events(inbox: &mut Inbox, count: usize) -> Vec<SessionEvent> {
    let deadline = Instant::now() + TEST_TIMEOUT;
    let mut seen = Vec::new();
    while seen.len() < count && Instant::now() < deadline {
        for event in &inbox.recv_until(deadline).unwrap() {
            seen.push(match event {
                Event::Opened { session, peer, .. } => SessionEvent::Opened(session, peer),
                Event::Inherited { session, peer, .. } => SessionEvent::Inherited(session, peer),
                Event::Packet { session, peer, payload, .. } => SessionEvent::Packet(session, peer, payload.to_vec()),
                Event::Closed { session, peer, reason, .. } => SessionEvent::Closed(session, peer, reason),
                other => panic!("unexpected {other:?}"),
            });
        }
    }
    assert_eq!(seen.len(), count, "{seen:?}");
    seen
}

/// Has the client open a session, which stays pending.
#[track_caller]
pub fn open_session(client: &Client, inbox: &mut Inbox, payload: &[u8]) -> Session {
    client.send(payload);
    let seen = events(inbox, 2);
    let session = seen[0].session();
    let peer = client.address();
    assert_eq!(seen, [SessionEvent::Opened(session, peer), SessionEvent::Packet(session, peer, payload.to_vec())]);
    session
}
