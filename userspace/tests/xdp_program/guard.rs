//! The program beside the engine: they agree on what a packet is, and the program drops by what the engine writes.

use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use fastrand::Rng;
use net64_abi::guard::{DEFAULT_SPARE_ROOM, Refusal, Rule};
use net64_abi::packet::{Ip, MAX_PAYLOAD, MAX_WIRE_BYTES};
use net64_abi::xdp::EVERY_PORT;
use net64_engine::DropReason::{BadSource, Malformed};
use net64_engine::{Affected, Limit, Nanos, Policy, guard_lines};
use net64_harness::{Client, Event, Node, PORT, ROUTER_MAC, Router, fix_checksums};
use net64_testbed::privileged;
use net64_userspace::xdp::program::Program;
use rustix::time::{ClockId, clock_gettime};

use crate::kernel::Verdict::{self, Drop, Pass, Redirect};
use crate::kernel::{PRIVILEGES, verdict, xdp_socket};

/// An engine with one node, and a loaded program whose guard that engine writes.
pub struct GuardedRouter {
    pub program: Program,
    pub router: Router,
    node: Node,
    _socket: OwnedFd,
}

impl GuardedRouter {
    /// Makes a router that has just had a datagram for each of the clients' two destinations, so that both are guarded.
    pub fn new(adjust: impl FnOnce(&mut Policy)) -> Option<Self> {
        let mut guarded = Self::without_traffic(adjust)?;
        guarded.note_destinations(program_time());
        Some(guarded)
    }

    fn without_traffic(adjust: impl FnOnce(&mut Policy)) -> Option<Self> {
        if !privileged(PRIVILEGES) {
            return None;
        }
        let mut program = Program::load(1, MAX_WIRE_BYTES, guard_lines(512)).unwrap();
        let socket = xdp_socket();
        program.set_socket(0, socket.as_fd()).unwrap();
        program.set_port(PORT, true).unwrap();
        program.set_mac(ROUTER_MAC).unwrap();
        let mut router = Router::with(|settings| {
            settings.guard = Some(Box::new(program.guard().unwrap()));
            adjust(&mut settings.policy);
        });
        Some(Self { node: router.attach(0), program, router, _socket: socket })
    }

    /// Has a datagram for each destination reach the engine at this time. It is too long to open a session.
    fn note_destinations(&mut self, now: Nanos) {
        self.router.loops[0].now = now;
        for client in Client::of_each_family() {
            self.router.receive(client, &[0; MAX_PAYLOAD as usize + 1]);
        }
        assert_eq!(self.router.sessions(), (0, 0));
    }

    /// Gets a client's session its leases.
    fn connect_leased(&mut self, client: Client) -> Event {
        self.router.connect_leased(&mut self.node, client)
    }

    fn connect_established(&mut self, client: Client) -> Event {
        self.router.connect_vouched(&mut self.node, client);
        self.connect_leased(client)
    }

    pub fn verdict(&self, client: Client) -> Verdict {
        verdict(&self.program, &client.frame(b"hello"))
    }

    /// Checks that of these packets a `burst` passes, and no more than `rate` a second besides.
    fn assert_limits(&self, clients: impl Iterator<Item = Client>, burst: usize, rate: f64, reason: Refusal) {
        let start = Instant::now();
        let before = self.program.drops(reason);
        let verdicts: Vec<_> = clients.map(|client| self.verdict(client)).collect();
        let passed = verdicts.iter().filter(|&&verdict| verdict != Drop).count();

        let most = burst + 1 + (rate * (start.elapsed().as_secs_f64() + 0.01)) as usize;
        assert!((burst..=most).contains(&passed), "{passed} passed");
        assert_eq!(self.program.drops(reason) - before, (verdicts.len() - passed) as u64);
    }
}

/// The time on the clock that the program reads.
fn program_time() -> Nanos {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as Nanos
}

#[test]
fn a_flow_is_steered_only_while_it_has_a_lease() {
    let Some(mut guarded) = GuardedRouter::new(|_| {}) else { return };
    for client in Client::of_each_family() {
        assert_eq!(guarded.verdict(client), Pass, "it has no session");
        let session = guarded.router.open(&mut guarded.node, client);
        assert_eq!(guarded.verdict(client), Pass, "it is pending");
        guarded.node.accept(&session);
        guarded.router.transmit();
        assert_eq!(guarded.verdict(client), Pass, "the kernel has let in no packet since it was accepted");

        for ends_by_closing in [false, true] {
            guarded.router.open(&mut guarded.node, client);
            guarded.router.loops[0].step_leases();
            assert_eq!(guarded.verdict(client), Redirect);
            if ends_by_closing {
                guarded.node.close(&session);
                guarded.router.transmit();
            } else {
                guarded.router.loops[0].ingress.end_leases_of(&Affected::all(), 0);
                guarded.router.turn();
            }
            assert_eq!(guarded.verdict(client), Pass);
        }
    }
}

#[test]
fn a_destination_is_guarded_only_while_the_kernel_gives_its_datagrams_to_the_router() {
    let Some(mut guarded) = GuardedRouter::without_traffic(|policy| policy.lengths = 6..=100) else { return };
    let verdicts = |guarded: &GuardedRouter| Client::of_each_family().map(|client| guarded.verdict(client));
    assert_eq!(verdicts(&guarded), [Pass, Pass]);

    guarded.note_destinations(program_time() - Duration::from_secs(10).as_nanos() as Nanos);
    assert_eq!(verdicts(&guarded), [Pass, Pass], "the last datagram was too long ago");

    guarded.note_destinations(program_time());
    assert_eq!(verdicts(&guarded), [Drop, Drop]);
    let forwarded = Client { server: ([192, 0, 2, 9], PORT).into(), ..Client::v4(0) };
    assert_eq!(guarded.verdict(forwarded), Pass);
}

#[test]
fn lengths_outside_the_range_are_dropped() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.lengths = 4..=100) else { return };
    let verdicts = |program: &Program, client: Client| {
        [0, 3, 4, 100, 101].map(|len| verdict(program, &client.frame(&vec![0; len])))
    };
    for client in Client::of_each_family() {
        assert_eq!(verdicts(&guarded.program, client), [Drop, Drop, Pass, Pass, Drop]);
        guarded.connect_leased(client);
        assert_eq!(verdicts(&guarded.program, client), [Drop, Drop, Redirect, Redirect, Drop]);
        assert_eq!(verdict(&guarded.program, &client.on_port(PORT + 1).frame(&[])), Pass, "it is not ours to judge");
    }
    assert_eq!(guarded.program.drops(Refusal::Length), 12);
}

#[test]
fn the_narrowest_rule_decides_even_for_a_player() {
    for client in [Client::v4, Client::v6] {
        let Some(mut guarded) = GuardedRouter::new(|_| {}) else { return };
        let ip = |number| Ip::from(client(number).address.ip());
        guarded.connect_leased(client(5));
        guarded.program.set_rule(ip(0), 120, EVERY_PORT, Some(Rule::Deny)).unwrap();
        guarded.program.set_rule(ip(7), 128, EVERY_PORT, Some(Rule::Metered)).unwrap();
        guarded.router.engine.set_has_rules(true);
        assert_eq!([5, 6, 7, 300].map(|number| guarded.verdict(client(number))), [Drop, Drop, Pass, Pass]);
        guarded.program.set_rule(ip(0), 120, EVERY_PORT, None).unwrap();
        assert_eq!((guarded.verdict(client(5)), guarded.program.drops(Refusal::Denied)), (Redirect, 2));
    }
}

#[test]
fn each_accepted_session_has_a_rate_of_its_own() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.session_rate = Limit::Hard(80)) else { return };
    for client in Client::of_each_family() {
        guarded.connect_leased(client);
        guarded.assert_limits([client; 1000].into_iter(), 90, 80.0, Refusal::SessionRate);
    }
    for without_lease in [Client::v4(1), Client::v6(1)] {
        guarded.router.connect(&mut guarded.node, without_lease);
        guarded.assert_limits([without_lease; 1000].into_iter(), 90, 80.0, Refusal::SessionRate);
    }
}

#[test]
fn only_an_established_session_within_its_rate_needs_no_spare_room() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.session_rate = Limit::Soft(80)) else { return };
    let [player, loud, newcomer] = [0, 1, 2].map(Client::v4);
    guarded.connect_established(player);
    guarded.connect_leased(loud);
    guarded.connect_leased(newcomer);
    let crowd: Vec<_> = (10..500).map(Client::v4).collect();
    for &other in &crowd {
        guarded.router.connect(&mut guarded.node, other);
    }

    for _ in 0..3 * DEFAULT_SPARE_ROOM {
        assert_eq!(guarded.verdict(loud), Redirect, "the router is keeping up");
        guarded.router.loops[0].ingress.queue_gauge(0).return_spare_room(0);
    }

    // Spare room also comes back with time, so this may take several tries.
    let fills_up = |crowd: &[Client]| {
        guarded.router.loops[0].ingress.queue_gauge(0).return_spare_room(0);
        let is_loud_refused = (0..DEFAULT_SPARE_ROOM).any(|_| guarded.verdict(loud) == Drop);
        assert_eq!(guarded.verdict(newcomer), Redirect, "a flow over its rate leaves room for others");
        let is_full = (0..80).any(|_| crowd.iter().any(|&other| guarded.verdict(other) == Drop));
        assert_eq!(guarded.verdict(player), Redirect);
        is_loud_refused && is_full
    };
    assert!(crowd.chunks(14).any(fills_up));
    assert!(guarded.program.drops(Refusal::SessionRate) > 0 && guarded.program.drops(Refusal::QueueFull) > 0);
    guarded.router.loops[0].ingress.queue_gauge(0).return_spare_room(0);
    assert_eq!(guarded.verdict(newcomer), Redirect);
}

#[test]
fn a_source_may_exceed_a_soft_budget_by_half_of_the_total() {
    let budgets = |policy: &mut Policy| {
        policy.source_budget = Limit::Soft(5);
        policy.total_budget = 500;
    };
    let Some(guarded) = GuardedRouter::new(budgets) else { return };
    guarded.assert_limits((0..1000).map(Client::v6), 35, 255.0, Refusal::SourceBudget);
    assert!((0..45).all(|number| guarded.verdict(Client::v4(number)) == Pass));
}

#[test]
fn one_source_cannot_use_up_the_total_budget() {
    let budgets = |policy: &mut Policy| {
        policy.source_budget = Limit::Hard(5);
        policy.total_budget = 500;
    };
    let Some(mut guarded) = GuardedRouter::new(budgets) else { return };
    guarded.assert_limits((0..1000).map(Client::v6), 20, 5.0, Refusal::SourceBudget);
    assert!((0..80).all(|number| guarded.verdict(Client::v4(number)) == Pass));
    guarded
        .program
        .set_rule(IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0]).into(), 32, EVERY_PORT, Some(Rule::Exempt))
        .unwrap();
    guarded.router.engine.set_has_rules(true);
    assert!((0..1000).all(|number| guarded.verdict(Client::v6(number)) == Pass));
}

#[test]
fn a_flood_leaves_players_and_handshakes_alone_and_a_closed_session_counts_as_unknown() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.total_budget = 1) else { return };
    let players: Vec<_> = (0..250).flat_map(|number| [Client::v4(number), Client::v6(number)]).collect();
    let sessions: Vec<_> = players.iter().map(|&player| guarded.connect_established(player)).collect();
    guarded.router.open(&mut guarded.node, Client::v4(999));
    guarded.assert_limits((1000..21_000).map(Client::v4), 1, 1.0, Refusal::TotalBudget);
    assert!(players.iter().all(|&player| guarded.verdict(player) == Redirect));
    assert_eq!(guarded.verdict(Client::v4(999)), Pass);

    for session in &sessions {
        guarded.node.close(session);
        guarded.router.transmit();
    }
    guarded.assert_limits(players.into_iter(), 0, 1.0, Refusal::TotalBudget);
}

#[test]
fn the_packets_after_a_fragment_follow_it_through_the_kernel_until_fragments_stop() {
    let Some(mut guarded) = GuardedRouter::new(|_| {}) else { return };
    for client in Client::of_each_family() {
        guarded.connect_leased(client);
        let mut fragment = client.frame(&[0; 96]);
        if client.address.is_ipv4() {
            fragment[20] = 0x20;
        } else {
            fragment[20] = 44;
            fragment.splice(54..54, [17, 0, 0, 1, 0, 0, 0, 7]);
        }
        let admit = |guarded: &mut GuardedRouter| {
            guarded.router.loops[0].receive_datagram(client.flow(), 0, b"by the kernel");
            guarded.router.loops[0].step_leases();
            guarded.router.loops[0].ingress.publish(|_| {});
            guarded.node.take();
        };

        assert_eq!(guarded.verdict(client), Redirect);
        for _ in 0..3 {
            assert_eq!(verdict(&guarded.program, &fragment), Pass);
            assert_eq!(guarded.verdict(client), Pass);
            admit(&mut guarded);
            assert_eq!(guarded.verdict(client), Pass);
        }
        admit(&mut guarded);
        assert_eq!(guarded.verdict(client), Redirect);
    }
}

#[test]
fn the_program_and_the_parser_agree_on_damaged_datagrams() {
    const CASES: u64 = 100_000;
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.session_rate = Limit::Hard(u32::MAX)) else { return };
    for client in Client::of_each_family() {
        guarded.connect_established(client);
    }

    let mut delivered = 0;
    for seed in 0..CASES {
        let random = &mut Rng::with_seed(seed);
        let client = random.choice(Client::of_each_family()).unwrap();
        let intact = client.frame(&vec![1; random.usize(..200)]);
        let mut frame = intact.clone();
        for _ in 0..random.u8(1..4) {
            let at = random.usize(..client.header_len().min(frame.len()));
            match random.u8(..4) {
                0 => frame[at] ^= 1 << random.u8(..8),
                1 => frame[at] = frame[at].wrapping_add_signed(random.i8(-2..=2)),
                2 => frame[at] = random.choice([0, 0xff, 127, 17]).unwrap(),
                _ => frame.resize(frame.len().saturating_add_signed(random.isize(-9..=9)).max(14), 0),
            }
        }
        fix_checksums(&mut frame);

        let verdict = verdict(&guarded.program, &frame);
        guarded.router.program.clear_marks(client.flow());
        let refused = |router: &mut Router| router.counters().drops(Malformed) + router.counters().drops(BadSource);
        let before = refused(&mut guarded.router);
        guarded.router.receive_frame(&frame);
        let is_refused = refused(&mut guarded.router) > before;
        assert!(verdict == Pass || !is_refused, "seed {seed}: only the program takes {frame:02x?}");

        if guarded.node.take().is_empty() {
            continue;
        }
        // The parser is only ever given what is sent to our hardware address, so it does not look.
        let is_ours = frame[..6] == intact[..6];
        assert_eq!(verdict == Redirect, is_ours, "seed {seed}: only the parser takes {frame:02x?}");
        delivered += u64::from(is_ours);
    }
    assert!((CASES / 10..CASES * 3 / 4).contains(&delivered), "the cases are one-sided: {delivered} were delivered");
}
