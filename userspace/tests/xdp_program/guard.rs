//! The program beside the engine: they agree on what a packet is, and the program drops by what the engine writes.

use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use fastrand::Rng;
use net64_abi::guard::{Refusal, Rule};
use net64_abi::packet::{Ip, MAX_WIRE_BYTES};
use net64_engine::DropReason::Malformed;
use net64_engine::{Policy, guard_lines};
use net64_harness::{Client, Node, PORT, ROUTER_MAC, Router, fix_checksums};
use net64_testbed::privileged;
use net64_userspace::xdp::program::Program;

use crate::kernel::Verdict::{self, Drop, Pass, Redirect};
use crate::kernel::{PRIVILEGES, verdict, xdp_socket};

/// An engine with one node, and a loaded program whose guard that engine writes.
struct GuardedRouter {
    program: Program,
    router: Router,
    node: Node,
    _socket: OwnedFd,
}

impl GuardedRouter {
    fn new(adjust: impl FnOnce(&mut Policy)) -> Option<Self> {
        if !privileged(PRIVILEGES) {
            return None;
        }
        let mut program = Program::load(1, MAX_WIRE_BYTES, guard_lines(512)).unwrap();
        let socket = xdp_socket();
        program.set_socket(0, socket.as_fd()).unwrap();
        program.set_addresses(&Client::of_each_family().map(|client| client.server.ip())).unwrap();
        program.set_port(PORT, true).unwrap();
        program.set_mac(ROUTER_MAC).unwrap();
        let mut router = Router::with(|settings| {
            settings.guard = Some(Box::new(program.guard().unwrap()));
            adjust(&mut settings.policy);
        });
        Some(Self { node: router.attach(0), program, router, _socket: socket })
    }

    fn verdict(&self, client: Client) -> Verdict {
        verdict(&self.program, &client.frame(b"hello"))
    }

    /// Checks that of these packets a `burst` passes, and no more than `rate` a second besides.
    fn assert_limits(&self, clients: impl Iterator<Item = Client>, burst: usize, rate: f64, reason: Refusal) {
        let start = Instant::now();
        let before = self.program.drops(reason);
        let verdicts: Vec<_> = clients.map(|client| self.verdict(client)).collect();
        let passed = verdicts.iter().filter(|&&verdict| verdict == Redirect).count();

        let most = burst + 1 + (rate * (start.elapsed().as_secs_f64() + 0.01)) as usize;
        assert!((burst..=most).contains(&passed), "{passed} passed");
        assert_eq!(self.program.drops(reason) - before, (verdicts.len() - passed) as u64);
    }
}

#[test]
fn lengths_outside_the_range_are_dropped() {
    let Some(guarded) = GuardedRouter::new(|policy| policy.lengths = 4..=100) else { return };
    for client in Client::of_each_family() {
        let verdicts = [0, 3, 4, 100, 101].map(|len| verdict(&guarded.program, &client.frame(&vec![0; len])));
        assert_eq!(verdicts, [Drop, Drop, Redirect, Redirect, Drop]);
        assert_eq!(verdict(&guarded.program, &client.on_port(PORT + 1).frame(&[])), Pass, "it is not ours to judge");
    }
    assert_eq!(guarded.program.drops(Refusal::Length), 6);
}

#[test]
fn the_narrowest_rule_decides_even_for_a_player() {
    for client in [Client::v4, Client::v6] {
        let Some(mut guarded) = GuardedRouter::new(|_| {}) else { return };
        let ip = |number| Ip::from(client(number).address.ip());
        guarded.router.connect(&mut guarded.node, client(5));
        guarded.program.set_rule(ip(0), 120, Some(Rule::Deny)).unwrap();
        guarded.program.set_rule(ip(7), 128, Some(Rule::Metered)).unwrap();
        guarded.router.engine.set_has_rules(true);
        assert_eq!([5, 6, 7, 300].map(|number| guarded.verdict(client(number))), [Drop, Drop, Redirect, Redirect]);
        guarded.program.set_rule(ip(0), 120, None).unwrap();
        assert_eq!((guarded.verdict(client(5)), guarded.program.drops(Refusal::Denied)), (Redirect, 2));
    }
}

#[test]
fn each_accepted_session_has_a_rate_of_its_own() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.session_rate = 80) else { return };
    for client in Client::of_each_family() {
        guarded.router.connect(&mut guarded.node, client);
        guarded.assert_limits([client; 1000].into_iter(), 90, 80.0, Refusal::SessionRate);
    }
}

#[test]
fn one_source_cannot_use_up_the_total_budget() {
    let budgets = |policy: &mut Policy| {
        policy.source_budget = 5;
        policy.total_budget = 500;
    };
    let Some(mut guarded) = GuardedRouter::new(budgets) else { return };
    guarded.assert_limits((0..1000).map(Client::v6), 20, 5.0, Refusal::SourceBudget);
    assert!((0..80).all(|number| guarded.verdict(Client::v4(number)) == Redirect));
    guarded.program.set_rule(IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0]).into(), 32, Some(Rule::Exempt)).unwrap();
    guarded.router.engine.set_has_rules(true);
    assert!((0..1000).all(|number| guarded.verdict(Client::v6(number)) == Redirect));
}

#[test]
fn a_flood_leaves_players_and_handshakes_alone_and_a_closed_session_counts_as_unknown() {
    let Some(mut guarded) = GuardedRouter::new(|policy| policy.total_budget = 1) else { return };
    let players: Vec<_> = (0..250).flat_map(|number| [Client::v4(number), Client::v6(number)]).collect();
    let sessions: Vec<_> = players.iter().map(|&player| guarded.router.connect(&mut guarded.node, player)).collect();
    guarded.router.open(&mut guarded.node, Client::v4(999));
    guarded.assert_limits((1000..21_000).map(Client::v4), 1, 1.0, Refusal::TotalBudget);
    assert!(players.iter().chain([&Client::v4(999)]).all(|&client| guarded.verdict(client) == Redirect));

    for session in &sessions {
        guarded.node.close(session);
        guarded.router.transmit();
    }
    guarded.assert_limits(players.into_iter(), 0, 1.0, Refusal::TotalBudget);
}

#[test]
fn the_program_and_the_parser_agree_on_damaged_datagrams() {
    const CASES: u64 = 100_000;
    let no_budgets = |policy: &mut Policy| {
        policy.source_budget = u32::MAX;
        policy.total_budget = u32::MAX;
    };
    let Some(mut guarded) = GuardedRouter::new(no_budgets) else { return };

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
        let before = guarded.router.counters().drops(Malformed);
        guarded.router.receive_frame(&frame);
        let is_malformed = guarded.router.counters().drops(Malformed) > before;
        assert!(verdict == Pass || !is_malformed, "seed {seed}: only the program takes {frame:02x?}");

        let Some(event) = guarded.node.take().pop() else { continue };
        // The parser is only ever given what is addressed to us, so it does not look.
        let header_len = client.header_len();
        let address_len = if client.server.is_ipv4() { 4 } else { 16 };
        let destination = header_len - 8 - address_len..header_len - 8;
        let is_ours = frame[..6] == intact[..6] && frame[destination.clone()] == intact[destination];
        assert_eq!(verdict == Redirect, is_ours, "seed {seed}: only the parser takes {frame:02x?}");
        delivered += u64::from(is_ours);
        guarded.node.close(&event);
        guarded.router.transmit();
        guarded.router.pass(std::time::Duration::from_millis(1));
    }
    assert!((CASES / 10..CASES * 3 / 4).contains(&delivered), "the cases are one-sided: {delivered} were delivered");
}
