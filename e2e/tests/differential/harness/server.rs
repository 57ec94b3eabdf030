//! The server of a scenario, and the ways to watch it.
//!
//! The server has no thread of its own. It reads and answers only within these calls.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use net64_e2e::{TEST_TIMEOUT, drops};
use net64_router::status::{ByWay, Status};

use super::endpoint::Endpoint;
use super::lab::WITNESS;
use super::seen::{Heard, Payload};
use super::{Client, Lab, Seen};

/// How many exchanges in a row must be alike. A flow that can earn a lease has one well before the last of them.
const STEADY_EXCHANGES: usize = 10;
/// The pause after an exchange that did not go as expected. Time limits count these pauses and not the clock, so they
/// stretch on a busy machine.
const PAUSE: Duration = Duration::from_millis(40);
/// How long a change that the kernel announces may take to reach a flow.
const ANNOUNCED_CHANGE: Duration = Duration::from_secs(2);
/// How long any other change may take: a lease, and a little more.
const LEASE: Duration = Duration::from_secs(11);
/// After this long a datagram that may have been lost is sent again.
const RESEND_AFTER: Duration = Duration::from_millis(250);

/// The length of a marker that can take the fast path.
const SHORT_MARKER: usize = 8;
/// The length of a marker that is too long for the fast path, both ways.
const LONG_MARKER: usize = 2100;

pub struct Server<'a> {
    lab: &'a Lab,
    /// Reads and sends for a scenario that needs more than an echo.
    pub endpoint: Box<dyn Endpoint>,
    /// Whether the server echoes what it hears.
    pub echoes: bool,
    /// The TOS or traffic class of the echoes.
    pub tos: u8,
    /// The client that sends the markers.
    witness: Client,
    markers_sent: u32,
}

impl<'a> Server<'a> {
    pub(super) fn new(lab: &'a Lab, endpoint: Box<dyn Endpoint>) -> Self {
        let witness = lab.client_on(&lab.clients().namespace, lab.near(WITNESS));
        let mut server = Self { lab, endpoint, echoes: true, tos: 0, witness, markers_sent: 0 };
        server.settle();
        server
    }

    /// Opens a client on the link, and has it [join](Self::join).
    #[track_caller]
    pub fn player(&mut self) -> Client {
        let client = self.lab.client();
        self.join(&client);
        client
    }

    /// Echoes a client's requests until they take the fast path both ways, if this kind of server has one.
    #[track_caller]
    pub fn join(&mut self, client: &Client) {
        self.join_all(std::slice::from_ref(client));
    }

    /// Echoes these clients' requests until all take the fast path both ways, if this kind of server has one.
    #[track_caller]
    pub fn join_all(&mut self, clients: &[Client]) {
        let mut waited = Duration::ZERO;
        // The first round opens the sessions, and the second earns their leases.
        for round in 0.. {
            if self.round_is_fast(clients) {
                break;
            }
            assert!(waited < ANNOUNCED_CHANGE, "not on the fast path: {}", self.counters());
            if round >= 2 {
                thread::sleep(PAUSE);
                waited += PAUSE;
            }
        }
        self.settle();
        for client in clients {
            client.take_replies();
        }
    }

    /// Echoes two requests of each client. Returns whether all were heard and, with XDP, none went through the kernel.
    fn round_is_fast(&mut self, clients: &[Client]) -> bool {
        let has_fast_path = self.lab.kind.has_fast_path();
        let before = self.status();
        for client in clients.iter().chain(clients) {
            client.send(0);
            let Some(request) = self.endpoint.recv(RESEND_AFTER) else { return false };
            self.endpoint.reply(&request, &request.payload.0, self.tos);
        }
        let Some(before) = before.filter(|_| has_fast_path).map(|status| status.packets) else { return true };

        // The router answers a first request for its status between two batches, so the second has the last echo.
        self.status();
        let after = self.status().unwrap().packets;
        let count = 2 * clients.len() as u64;
        let by_xdp = |before: &ByWay, after: &ByWay| after.xdp >= before.xdp + count && after.socket == before.socket;
        by_xdp(&before.received_by, &after.received_by) && by_xdp(&before.sent_by, &after.sent_by)
    }

    /// Checks that a client's exchanges are all alike from now on and meet a condition, and returns one.
    #[track_caller]
    pub fn always(&mut self, client: &Client, holds: impl Fn(&Seen) -> bool) -> Seen {
        self.within(Duration::ZERO, client, holds)
    }

    /// Waits for a change that the kernel announces, until a client's exchanges are all alike and meet a condition.
    /// Returns one of them.
    #[track_caller]
    pub fn soon(&mut self, client: &Client, holds: impl Fn(&Seen) -> bool) -> Seen {
        self.within(ANNOUNCED_CHANGE, client, holds)
    }

    /// Waits for any change, until a client's exchanges are all alike and meet a condition. Returns one of them.
    #[track_caller]
    pub fn within_a_lease(&mut self, client: &Client, holds: impl Fn(&Seen) -> bool) -> Seen {
        self.within(LEASE, client, holds)
    }

    #[track_caller]
    fn within(&mut self, limit: Duration, client: &Client, holds: impl Fn(&Seen) -> bool) -> Seen {
        let mut waited = Duration::ZERO;
        loop {
            let first = self.exchange(client);
            let fault = if holds(&first) {
                let mut later = (1..STEADY_EXCHANGES).map(|_| self.exchange(client));
                let Some(other) = later.find(|seen| *seen != first) else { return first };
                format!("an exchange differs from the one before.\nbefore: {first:?}\nafter:  {other:?}")
            } else {
                format!("an exchange is not as expected: {first:?}")
            };
            assert!(waited < limit, "after {waited:?}, {fault}");
            thread::sleep(PAUSE);
            waited += PAUSE;
        }
    }

    /// Has a client send one request, and returns all that comes of it.
    pub fn exchange(&mut self, client: &Client) -> Seen {
        self.observe(client, |_| client.send(0))
    }

    /// Has the server send first, to an address at which a client listens, and returns all that comes of it.
    #[track_caller]
    pub fn send_first(&mut self, target: SocketAddr, listener: &Client) -> Seen {
        let seen = self.observe(listener, |server| {
            server.send_to(target, b"hello");
            // A node's first datagram is a command, which markers can overtake.
            listener.wait_for_reply(TEST_TIMEOUT);
        });
        assert_eq!(seen.replies.len(), 1, "to {target}: {seen:?}, {}", self.counters());
        seen
    }

    /// Does something, and returns all that comes of it at the server, on the wire and at one client.
    pub fn observe(&mut self, client: &Client, action: impl FnOnce(&mut dyn Endpoint)) -> Seen {
        self.lab.wire.take_frames();
        action(&mut *self.endpoint);
        let heard = self.settle();
        let mut frames = self.lab.wire.take_frames();
        frames.retain(|frame| frame.destination != self.witness.address().ip());
        Seen { heard, frames, replies: client.take_replies() }
    }

    /// Returns the router's status, if there is a router.
    pub fn status(&self) -> Option<Status> {
        self.endpoint.status()
    }

    /// Returns the router's counts of packets and drops, for the message of a failure.
    pub fn counters(&self) -> String {
        let Some(status) = self.status() else { return "there is no router".to_owned() };
        format!("{:?}, drops {:?}", status.packets, drops(&status))
    }

    /// Serves until all that was sent has had its effect, and returns what the server heard meanwhile.
    ///
    /// Markers prove that: they follow by each way, in and out. Each is sent once the one before is back, so it cannot
    /// share a batch with what came before that. With several receive loops a marker may still overtake.
    fn settle(&mut self) -> Vec<Heard> {
        let mut heard = Vec::new();
        let deadline = Instant::now() + TEST_TIMEOUT;
        let mut is_settled = false;
        while !is_settled {
            assert!(Instant::now() < deadline, "a datagram stays unread: {}", self.counters());
            is_settled = !self.endpoint.has_bypassed_datagram();
            for len in [LONG_MARKER, SHORT_MARKER, LONG_MARKER] {
                while !self.echo_marker(len, &mut heard) {
                    assert!(Instant::now() < deadline, "no marker of {len} bytes came back: {}", self.counters());
                }
            }
        }
        heard
    }

    /// Sends a marker, serves until that arrives, and returns whether its echo reached the witness.
    fn echo_marker(&mut self, len: usize, heard: &mut Vec<Heard>) -> bool {
        self.markers_sent += 1;
        let number = self.markers_sent;
        self.witness.request_len = len;
        self.witness.send(number);

        while let Some(request) = self.endpoint.recv(RESEND_AFTER) {
            let Payload(bytes) = &request.payload;
            if request.peer != self.witness.address() {
                if self.echoes {
                    self.endpoint.reply(&request, bytes, self.tos);
                }
                heard.push(request);
            } else if request.payload.number() == number {
                self.endpoint.reply(&request, bytes, 0);
                let mut echoes = std::iter::from_fn(|| self.witness.recv(RESEND_AFTER));
                return echoes.any(|echo| echo.payload.number() == number);
            }
        }
        false
    }
}
