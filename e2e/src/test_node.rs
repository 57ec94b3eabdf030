//! A node in the test's own process.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use net64_node::{Builder, Event, Inbox, NodeId, Outbox, Session};

use crate::{Client, Sandbox, TEST_TIMEOUT};

/// A node whose events a test looks at one by one.
pub struct TestNode {
    /// The node's inbox.
    pub inbox: Inbox,
    /// The node's outbox.
    pub out: Outbox,
    /// Events that have been read from the inbox, and that the test has yet to look at.
    events: VecDeque<NodeEvent>,
}

/// An [`Event`] that owns its payload.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeEvent {
    /// A client sent this payload.
    Packet(Session, SocketAddr, Vec<u8>),
    /// Another node sent this message.
    Message(NodeId, Vec<u8>),
    /// Another node offers a session, with this state.
    Offered(Session, NodeId, Vec<u8>),
    /// Any event that borrows nothing, as `Debug` shows it.
    Other(String),
}

impl TestNode {
    /// Attaches a node with these settings.
    pub fn new(builder: Builder) -> Self {
        let (inbox, out) = builder.attach().unwrap();
        Self { inbox, out, events: VecDeque::new() }
    }

    /// Attaches a node with this name to the default pool.
    pub fn named(sandbox: &Sandbox, name: &str) -> Self {
        Self::new(sandbox.node().name(name))
    }

    /// Flushes the outbox, and waits for at most `timeout` for the next event.
    pub fn poll(&mut self, timeout: Duration) -> Option<NodeEvent> {
        self.out.flush();
        if self.events.is_empty() {
            for event in &self.inbox.recv_until(Instant::now() + timeout).unwrap() {
                self.events.push_back(match event {
                    Event::Packet { session, peer, payload, .. } => NodeEvent::Packet(session, peer, payload.to_vec()),
                    Event::Message { from, payload, .. } => NodeEvent::Message(from, payload.to_vec()),
                    Event::Offered { session, from, state, .. } => NodeEvent::Offered(session, from, state.to_vec()),
                    other => NodeEvent::Other(format!("{other:?}")),
                });
            }
        }
        self.events.pop_front()
    }

    /// Waits for the next event, flushing the outbox meanwhile.
    #[track_caller]
    pub fn next_event(&mut self) -> NodeEvent {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while Instant::now() < deadline {
            if let Some(event) = self.poll(Duration::from_millis(50)) {
                return event;
            }
        }
        panic!("no event");
    }

    /// Checks that the next event's `Debug` text has all of these words.
    #[track_caller]
    pub fn expect(&mut self, words: &[&str]) {
        match self.next_event() {
            NodeEvent::Other(text) if words.iter().all(|word| text.contains(word)) => {}
            other => panic!("expected {words:?}: {other:?}"),
        }
    }

    /// Checks that the next event is a packet with this payload, and returns its session and its source.
    #[track_caller]
    pub fn expect_packet(&mut self, payload: &[u8]) -> (Session, SocketAddr) {
        match self.next_event() {
            NodeEvent::Packet(session, peer, found) if found == payload => (session, peer),
            other => panic!("expected {payload:?}: {other:?}"),
        }
    }

    /// Has a client open a session with a packet that ends in `token`, and accepts the session.
    #[track_caller]
    pub fn admit(&mut self, client: &Client, token: &[u8]) -> Session {
        client.send(&[b"hello", token].concat());
        self.expect(&["Opened"]);
        let (session, _) = self.expect_packet(b"hello");

        self.out.accept(session).unwrap();
        self.reply(session, b"welcome");
        assert_eq!(client.recv(), b"welcome");
        session
    }

    /// Sends a payload to a session's client at once.
    pub fn reply(&mut self, session: Session, payload: &[u8]) {
        self.out.send(session, payload).unwrap();
        self.out.flush();
    }
}
