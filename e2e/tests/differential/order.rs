//! A flow's packets keep their order as it changes ways, and flows spread over the receive loops.

use net64_e2e::{TEST_TIMEOUT, until};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::harness::{Client, Family, Lab, Server, compare, compare_over};

/// How many packets of a stream are under way at once.
const WINDOW: u32 = 32;

/// A numbered stream of requests and their echoes, which must all arrive in order.
struct Stream {
    client: Client,
    sent: u32,
    heard: u32,
}

impl Stream {
    /// Starts a stream, and keeps this thread on one core. veth keeps packets in order only within a core.
    fn new(client: Client) -> Self {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        Self { client, sent: 0, heard: 0 }
    }

    /// Echoes `count` requests, each of the length that `len` gives, with a window of them under way.
    #[track_caller]
    fn run(&mut self, server: &mut Server, count: u32, mut len: impl FnMut() -> usize) {
        let first = self.sent;
        while self.heard < first + count {
            while self.sent < (first + count).min(self.heard + WINDOW) {
                self.client.request_len = len();
                self.client.send(self.sent);
                self.sent += 1;
            }
            let request = server.endpoint.recv(TEST_TIMEOUT / 10);
            let request = request.unwrap_or_else(|| panic!("request {} was lost: {}", self.heard, server.counters()));
            assert_eq!(request.payload.number(), self.heard, "a request is out of order");
            server.endpoint.reply(&request, &request.payload.0, 0);
            self.heard += 1;
        }
        for number in first..first + count {
            let echo = self.client.recv(TEST_TIMEOUT / 10);
            let echo = echo.unwrap_or_else(|| panic!("echo {number} was lost: {}", server.counters()));
            assert_eq!(echo.payload.number(), number, "an echo is out of order");
        }
    }
}

/// Returns how many packets the router has received through the kernel, and how many it has sent that way.
fn through_kernel(server: &Server) -> Option<[u64; 2]> {
    server.status().map(|status| [status.packets.received_by.socket, status.packets.sent_by.socket])
}

/// Streams from a flow's first packet on, while changes to nftables end its leases three times.
fn stream_through_changes(lab: &Lab) {
    let mut server = lab.serve();
    let mut stream = Stream::new(lab.client());
    stream.run(&mut server, 200, || 100);

    for change in 0..3 {
        server.join(&stream.client);
        let before = through_kernel(&server);
        lab.on_server(&format!("nft add table inet change{change}"));
        until("the flow to pass through the kernel both ways", || {
            stream.run(&mut server, 200, || 100);
            let counts = before.zip(through_kernel(&server));
            counts.is_none_or(|(before, now)| now[0] > before[0] && now[1] > before[1])
        });
        stream.run(&mut server, 200, || 100);
    }
    server.join(&stream.client);
}

#[test]
pub fn a_stream_keeps_its_order_while_its_leases_end_and_begin() {
    compare(stream_through_changes);
}

#[test]
fn a_stream_keeps_its_order_with_several_queues_and_loops() {
    compare(|lab| {
        lab.set_queues(4);
        stream_through_changes(lab);
    });
}

#[test]
fn short_and_fragmented_datagrams_keep_their_order() {
    compare(|lab| {
        let mut server = lab.serve();
        let mut stream = Stream::new(server.player());
        let mut lengths = fastrand::Rng::with_seed(64);
        for _ in 0..5 {
            stream.run(&mut server, 100, || if lengths.u8(..8) == 0 { 1600 } else { 100 });
        }
    });
}

#[test]
fn a_fragmented_datagram_keeps_its_place_while_another_flows_lease_begins() {
    compare_over(&[Family::Ipv4], |lab| {
        let mut server = lab.serve();
        let mut player = Stream::new(lab.client()).client;
        for _ in 0..10 {
            player.request_len = 100;
            server.join(&player);

            // A newcomer's lease begins a millisecond after its first packet as an accepted session.
            let newcomer = lab.client();
            for _ in 0..2 {
                newcomer.send(0);
                server.endpoint.recv(TEST_TIMEOUT).unwrap();
            }
            server.endpoint.while_frozen(&mut || {
                for (number, len) in (0..).zip([100; 100].into_iter().chain([1600, 100])) {
                    player.request_len = len;
                    player.send(number);
                }
            });
            for number in 0..102 {
                assert_eq!(server.endpoint.recv(TEST_TIMEOUT).unwrap().payload.number(), number);
            }
        }
    });
}

#[test]
fn sessions_live_on_the_loops_whose_queues_they_arrive_on() {
    /// The chance that this many flows leave one of four queues empty is under one in ten million.
    const FLOWS: usize = 64;

    compare(|lab| {
        lab.set_queues(4);
        let mut server = lab.serve();
        let players = [(); FLOWS].map(|()| lab.client());
        server.join_all(&players);

        let before = server.status();
        let heard = players.each_ref().map(|player| {
            player.send(0);
            server.endpoint.recv(TEST_TIMEOUT).unwrap()
        });
        if let (true, Some(before), Some(after)) = (lab.kind.is_on_native_xdp(), before, server.status()) {
            assert_eq!(after.loops, 4);
            assert!(after.queues.iter().all(|queue| queue.received > 0), "{:?}", after.queues);
            // Flows whose hashes share a bucket share a loop too, so the odd one is forwarded. Were sessions placed
            // without regard to their queues, three in four would be.
            let forwarded = after.packets.forwarded - before.packets.forwarded;
            assert!(forwarded <= FLOWS as u64 / 8, "{forwarded} packets had to change loops");
        }
        heard
    });
}
