//! When the leases of many sessions end.

use std::ops::RangeInclusive;
use std::time::Duration;

use net64_engine::{Affected, Ingress, Nanos};

use crate::harness::{Client, Node, Router, TICK, for_seeds};

const SECOND: Duration = Duration::from_secs(1);

/// A router whose clients all got their leases at the same moment, and renew them as soon as they end.
struct Crowd {
    router: Router,
    node: Node,
    clients: Vec<Client>,
}

impl Crowd {
    /// Every third client has IPv6, and the clients take turns at the loops. Only their own packets have leases yet.
    fn new(count: u32, loops: u32) -> Self {
        let mut router = Router::with(|settings| {
            settings.sizes.max_sessions = count.max(512);
            settings.sizes.loops = loops;
            settings.pool.idle_timeout = None;
        });
        let mut node = router.attach(0);
        let clients: Vec<_> = (0..count).map(|n| if n % 3 == 0 { Client::v6(n) } else { Client::v4(n) }).collect();
        for (&client, home) in clients.iter().zip((0..loops as usize).cycle()) {
            router.loops[home].receive(client, b"hello");
            router.turn();
            let opened = node.take_one();
            node.accept(&opened);
            router.transmit();
        }

        let mut crowd = Self { router, node, clients };
        while !crowd.renew().is_empty() {}
        crowd
    }

    /// Has each client that is not steered send a packet, and returns their numbers.
    fn renew(&mut self) -> Vec<usize> {
        let Self { router, node, clients } = self;
        let ended: Vec<_> = (0..clients.len()).filter(|&n| !router.program.steers(clients[n].flow())).collect();
        for &n in &ended {
            router.open(node, clients[n]);
        }
        for receive_loop in &mut router.loops {
            receive_loop.ingress.begin_leases(u64::MAX);
        }
        ended
    }

    /// Lets time pass, and returns for each tick the numbers of the clients whose leases ended in it. Before each tick,
    /// `announce` may tell each loop of a change.
    fn run(&mut self, time: Duration, mut announce: impl FnMut(&mut Ingress<'_>, Nanos)) -> Vec<Vec<usize>> {
        let mut ticks = Vec::new();
        for _ in 0..time.as_nanos() / TICK.as_nanos() {
            for receive_loop in &mut self.router.loops {
                announce(&mut receive_loop.ingress, receive_loop.now);
            }
            self.router.pass(TICK);
            ticks.push(self.renew());
        }
        ticks
    }

    /// Announces a change, and returns whose leases end before any time has passed.
    fn end_at_once(&mut self, affected: &Affected) -> Vec<usize> {
        for receive_loop in &mut self.router.loops {
            receive_loop.ingress.end_leases_of(affected, receive_loop.now);
            receive_loop.turn();
        }
        self.renew()
    }

    fn address_of(&self, n: usize) -> u128 {
        self.clients[n].flow().peer_ip.to_bits()
    }
}

/// For each client, how long each of its leases lasted. The first is counted from the start of the ticks.
fn lease_lengths(ticks: &[Vec<usize>], clients: usize) -> Vec<Vec<Duration>> {
    let mut lengths = vec![Vec::new(); clients];
    let mut began = vec![0; clients];
    for (tick, ended) in (1..).zip(ticks) {
        for &n in ended {
            lengths[n].push(TICK * (tick - began[n]));
            began[n] = tick;
        }
    }
    lengths
}

/// Checks that each client had at least three leases, that none was too long, and that none but the first was too short.
#[track_caller]
fn assert_leases_last(ticks: &[Vec<usize>], clients: usize, allowed: RangeInclusive<Duration>) {
    for lengths in lease_lengths(ticks, clients) {
        assert!(lengths.len() >= 3 && lengths[0] <= *allowed.end(), "{lengths:?}");
        assert!(lengths[1..].iter().all(|length| allowed.contains(length)), "{lengths:?}");
    }
}

fn most_in_a_tick(ticks: &[Vec<usize>]) -> usize {
    ticks.iter().map(Vec::len).max().unwrap()
}

#[test]
fn leases_that_began_together_end_evenly_and_each_within_ten_seconds() {
    for loops in [1, 3] {
        let ticks = Crowd::new(1000, loops).run(30 * SECOND, |_, _| {});
        assert_leases_last(&ticks, 1000, 9 * SECOND..=10 * SECOND);
        assert!(most_in_a_tick(&ticks) <= 10, "{}", most_in_a_tick(&ticks));
    }
}

#[test]
fn hurrying_ends_every_lease_within_two_seconds_and_then_leases_are_long_again() {
    for_seeds(4, |random| {
        let mut crowd = Crowd::new(500, 1);
        crowd.run(TICK * random.u32(..320), |_, _| {});
        crowd.router.loops[0].ingress.hurry_leases();
        let ticks = crowd.run(2 * SECOND, |_, _| {});
        assert!(lease_lengths(&ticks, 500).iter().all(|lengths| !lengths.is_empty()));
        assert_leases_last(&crowd.run(30 * SECOND, |_, _| {}), 500, 9 * SECOND..=10 * SECOND);
    });
}

#[test]
fn however_often_leases_are_hurried_they_last_over_a_second_and_a_half_and_end_evenly() {
    for ticks_between in [1, 7, 32] {
        let mut tick = 0;
        let ticks = Crowd::new(1000, 1).run(6 * SECOND, |ingress, _| {
            if tick % ticks_between == 0 {
                ingress.hurry_leases();
            }
            tick += 1;
        });
        assert_leases_last(&ticks, 1000, SECOND * 3 / 2..=2 * SECOND);
        assert!(most_in_a_tick(&ticks) <= 50, "{}", most_in_a_tick(&ticks));
    }
}

#[test]
fn a_loop_that_was_held_up_ends_every_overdue_lease_in_its_next_turn() {
    let mut crowd = Crowd::new(500, 1);
    crowd.router.loops[0].now += Duration::from_hours(1).as_nanos() as Nanos;
    crowd.router.turn();
    assert_eq!(crowd.renew().len(), 500);
    assert!(most_in_a_tick(&crowd.run(SECOND, |_, _| {})) <= 5, "it has no more rounds to make up for");
}

#[test]
fn a_change_ends_the_leases_of_just_the_addresses_that_it_concerns() {
    let mut crowd = Crowd::new(300, 2);
    for_seeds(50, |random| {
        let range = |_| {
            let start = crowd.address_of(random.usize(..300));
            start..=start + random.u128(..20)
        };
        let ranges: Vec<_> = (0..3).map(range).collect();
        let is_affected = |&n: &usize| ranges.iter().any(|range| range.contains(&crowd.address_of(n)));
        let expected: Vec<_> = (0..300).filter(is_affected).collect();
        assert_eq!(crowd.end_at_once(&Affected::new(ranges, Vec::new())), expected);
    });

    let server = Client::v6(0).flow().local_ip.to_bits();
    let of_ipv6: Vec<_> = (0..300).step_by(3).collect();
    assert_eq!(crowd.end_at_once(&Affected::default().with_clients(&[server])), [], "anybody could name that address");
    assert_eq!(crowd.end_at_once(&Affected::new(vec![server..=server], Vec::new())), of_ipv6);
    assert_eq!(crowd.end_at_once(&Affected::default()), []);
    assert_eq!(crowd.end_at_once(&Affected::all()).len(), 300);
}

#[test]
fn a_loop_ends_only_its_own_leases() {
    let mut crowd = Crowd::new(6, 2);
    crowd.router.loops[1].ingress.end_leases_of(&Affected::all(), 0);
    crowd.router.turn();
    assert_eq!(crowd.renew(), [1, 3, 5]);
}

#[test]
fn a_change_of_a_next_hop_ends_the_leases_of_just_the_replies_that_go_there() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let gateways = [[2, 0, 0, 0, 1, 1], [2, 0, 0, 0, 1, 2]];
    let mut sessions = Vec::new();
    for (client, gateway) in
        (0..2).flat_map(|n| [Client::v4(n), Client::v6(n)].map(|client| (client, gateways[n as usize])))
    {
        router.loops[0].backend.route.next_hop = gateway;
        sessions.push(router.connect_leased(&mut node, client));
    }

    router.loops[0].ingress.end_leases_of(&Affected::new(Vec::new(), vec![gateways[1]]), 0);
    router.turn();
    let are_frames: Vec<_> = sessions.iter().map(|to| router.reply(&mut node, to, b"").is_frame()).collect();
    assert_eq!(are_frames, [true, true, false, false]);
}

#[test]
fn in_a_large_table_changes_end_leases_soon_and_never_all_at_once_even_if_they_keep_coming() {
    const COUNT: usize = 40_000;
    let mut crowd = Crowd::new(COUNT as u32, 1);
    let only = |address: u128| Affected::new(vec![address..=address], Vec::new());
    for n in [0, 16_383, 16_384, COUNT - 1] {
        assert_eq!(crowd.end_at_once(&only(crowd.address_of(n))), [n]);
    }

    let ticks = crowd.run(2 * SECOND, |ingress, now| ingress.end_leases_of(&Affected::all(), now));
    assert!(most_in_a_tick(&ticks) <= COUNT / 8, "{}", most_in_a_tick(&ticks));
    assert!(lease_lengths(&ticks, COUNT).iter().all(|lengths| lengths.len() >= 2 && lengths[0] <= SECOND));
}

#[test]
fn a_change_that_comes_during_a_search_also_ends_the_leases_that_the_search_has_passed() {
    let mut crowd = Crowd::new(5000, 1);
    let first_batch = crowd.end_at_once(&Affected::all());
    assert!(first_batch.contains(&100) && first_batch.len() < 5000);

    let address = crowd.address_of(100);
    assert_eq!(crowd.end_at_once(&Affected::new(vec![address..=address], Vec::new())), [], "the search has paused");
    let lengths = lease_lengths(&crowd.run(SECOND / 4, |_, _| {}), 5000);
    assert_eq!((lengths[100].len(), lengths[101].len(), lengths[4999].len()), (1, 0, 1));
}
