//! A node that accepts every session, and the router that it is attached to.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use net64_node::{Event, Inbox, Outbox, Session};
use net64_router::status::Status;
use net64_testbed::Process;

use super::endpoint::Endpoint;
use super::seen::{Heard, Payload};
use super::{Lab, PORT};

/// These keep a router small, since dozens run at once.
const SIZES: &str = "--max-nodes 1 --node-frames 1024 --max-sessions 2048 --tx-worker inline";

/// A node reads only when its scenario asks, and on a busy machine that may be seconds later.
const PATIENCE: &str = "--stale-after off --stall-timeout off";

pub struct Node {
    inbox: Inbox,
    out: Outbox,
    /// Packets that have been read from the inbox, and that the scenario has yet to ask for.
    unread: VecDeque<Heard>,
    /// The session of each flow, by the flow's peer and local address.
    sessions: HashMap<(SocketAddr, SocketAddr), Session>,
    control: PathBuf,
    _router: Process,
}

impl Node {
    /// Starts a router, checks that it has this backend, and attaches to it.
    pub fn start(lab: &Lab, backend: &str, flags: &str) -> Self {
        let choice = if lab.kind.has_fast_path() { "xdp" } else { backend };
        let iface = lab.iface();
        let loops = lab.queues();
        let serving = format!("--port {PORT} --iface {iface} --backend {choice} --loops {loops}");
        let line = format!("router {serving} {SIZES} {PATIENCE} {flags}");
        let router = Process::spawn(lab.sandbox.net64(line.split_whitespace())).unwrap();
        router.wait_for_output("serving").unwrap();

        let (inbox, out) = lab.sandbox.node().attach().unwrap();
        let control = lab.sandbox.control.clone();
        let status = Status::fetch(Some(&control)).unwrap();
        assert_eq!(status.backend.to_string(), backend, "{}", status.backend_reason);
        Self { inbox, out, unread: VecDeque::new(), sessions: HashMap::new(), control, _router: router }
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
        Some(Status::fetch(Some(&self.control)).unwrap())
    }
}
