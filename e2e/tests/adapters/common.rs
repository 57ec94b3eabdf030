//! What the tests of all three adapters share.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use net64_e2e::{Client, TestRouter, random_bytes, until};

/// The router's flags for a test that counts pending sessions, however slow the machine.
pub const KEEP_PENDING: &str = "--pending-timeout off";
/// The router's flags for a test that waits for a silent session to be closed.
pub const SHORT_IDLE: &str = "--idle-timeout 1s";

/// A game server's loop, on a thread that ends when this is dropped. A panic of that thread fails the test.
pub struct Ticker {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Ticker {
    pub fn start(mut tick: impl FnMut() + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        _ = self.stop.send(());
        let outcome = self.thread.take().unwrap().join();
        assert!(outcome.is_ok() || thread::panicking(), "the server panicked");
    }
}

/// Returns how many sessions are pending, and how many are accepted.
pub fn session_counts(router: &TestRouter) -> (u32, u32) {
    let sessions = router.status().sessions;
    (sessions.pending, sessions.accepted)
}

pub fn wait_for_accepted(router: &TestRouter, count: u32) {
    router.wait_for(&format!("{count} accepted sessions"), |status| status.sessions.accepted == count);
}

/// Waits for the server's answer to a first packet, and checks that the one session is still pending.
pub fn assert_answered_and_pending(router: &TestRouter) {
    router.wait_for("the server's answer", |status| status.packets.sent > 0);
    assert_eq!(session_counts(router), (1, 0));
}

/// How many packets an exchange has moved in one direction.
#[derive(Debug)]
pub struct Carried {
    /// By XDP on a veth pair, and by socket on loopback.
    pub usual_way: u64,
    pub other_way: u64,
}

/// Runs `exchange`, and returns what the router has received and sent meanwhile.
pub fn carried(router: &TestRouter, exchange: impl FnOnce()) -> [Carried; 2] {
    let before = router.status().packets;
    exchange();
    let after = router.status().packets;

    [(before.received_by, after.received_by), (before.sent_by, after.sent_by)].map(|(before, after)| {
        let xdp = after.xdp - before.xdp;
        let socket = after.socket - before.socket;
        let (usual_way, other_way) = if router.network.is_some() { (xdp, socket) } else { (socket, xdp) };
        Carried { usual_way, other_way }
    })
}

/// Checks that `exchange` moves at least this many packets each way, and on a veth pair all of them by XDP. It is
/// repeated if any went through the kernel, as they do while a lease is earned or renewed.
pub fn assert_carries(router: &TestRouter, packets: u64, mut exchange: impl FnMut()) {
    until("an exchange that goes wholly the usual way", || {
        let ways = carried(router, &mut exchange);
        assert!(ways.iter().all(|way| way.usual_way + way.other_way >= packets), "{ways:?}");
        ways.iter().all(|way| way.other_way == 0)
    });
}

/// Sends datagrams in steps small enough for any buffer, and waits until the router has received them all.
pub fn deliver_all(router: &TestRouter, client: &Client, datagrams: impl IntoIterator<Item = Vec<u8>>) {
    for step in Vec::from_iter(datagrams).chunks(32) {
        let expected = router.status().packets.received + step.len() as u64;
        for datagram in step {
            client.send(datagram);
        }
        router.wait_for("datagrams to arrive", |status| status.packets.received >= expected);
    }
}

/// Returns datagrams with every first byte, around the sizes of the protocols' headers, and some of extreme sizes.
pub fn junk() -> impl Iterator<Item = Vec<u8>> {
    let starting_with = |first| {
        let rests = [1, 2, 17, 24, 60, 1250].map(random_bytes).into_iter().chain([vec![0xff; 2], vec![0xff; 40]]);
        rests.map(move |rest| [vec![first], rest].concat())
    };
    (0..=u8::MAX).flat_map(starting_with).chain([0, 1, 1401, 4097, 16_000].map(random_bytes))
}
