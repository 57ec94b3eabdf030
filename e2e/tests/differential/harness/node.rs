//! A node that accepts every session, and the router that it is attached to.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use net64_node::{Event, Inbox, Outbox, Session};
use net64_router::status::Status;

use super::endpoint::Endpoint;
use super::router::Router;
use super::seen::{Heard, Payload};

pub struct Node {
    inbox: Inbox,
    out: Outbox,
    /// Packets that have been read from the inbox, and that the scenario has yet to ask for.
    unread: VecDeque<Heard>,
    /// The session of each flow, by the flow's peer and local address.
    sessions: HashMap<(SocketAddr, SocketAddr), Session>,
    router: Router,
}

impl Node {
    pub fn attach(router: Router) -> Self {
        let (inbox, out) = router.node().attach().unwrap();
        Self { inbox, out, unread: VecDeque::new(), sessions: HashMap::new(), router }
    }
}

impl Endpoint for Node {
    fn recv(&mut self, timeout: Duration) -> Option<Heard> {
        let deadline = Instant::now() + timeout;
        while self.unread.is_empty() && Instant::now() < deadline {
            for event in &self.inbox.recv_until(deadline).unwrap() {
                match event {
                    Event::Opened { session, .. } => self.out.accept(session).unwrap(),
                    Event::Packet { session, peer, payload, info, .. } => {
                        let local = info.local_addr();
                        self.sessions.insert((peer, local), session);
                        self.unread.push_back(Heard {
                            peer,
                            local,
                            tos: info.tos(),
                            payload: Payload(payload.to_vec()),
                        });
                    }
                    _ => {}
                }
            }
            self.out.flush();
        }
        self.unread.pop_front()
    }

    fn reply(&mut self, request: &Heard, payload: &[u8], tos: u8) {
        self.out.set_tos(tos);
        _ = self.out.send(self.sessions[&(request.peer, request.local)], payload);
        self.out.flush();
    }

    fn send_to(&mut self, peer: SocketAddr, payload: &[u8]) {
        self.out.set_tos(0);
        _ = self.out.send_first(peer, payload);
        self.out.flush();
    }

    fn status(&self) -> Option<Status> {
        Some(self.router.status())
    }

    fn while_frozen(&self, action: &mut dyn FnMut()) {
        self.router.while_frozen(action);
    }
}
