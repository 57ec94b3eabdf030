//! The guard as the router applies it to sockets, and what else keeps pending sessions from costing players anything.

use std::sync::Arc;
use std::time::Duration;

use net64_abi::guard::Rule;
use net64_abi::record::EventRecord;
use net64_abi::xdp::EVERY_PORT;
use net64_engine::DropReason::{
    Allowance, Denied, Length, NodeFull, PendingFull, SourceBudget, TotalBudget, VouchBudget,
};
use net64_engine::{Limit, Rules};

use crate::harness::{Client, Event, INTERFACE, Node, PORT, QUOTA, Router};

/// Has a datagram arrive by a kernel socket, and returns the node's event for it, if there is one.
fn by_socket(router: &mut Router, node: &mut Node, client: Client, payload: &[u8]) -> Option<Event> {
    router.loops[0].receive_datagram(client.flow(), 0, payload);
    router.turn();
    node.take().pop()
}

fn from_port(mut client: Client, port: u16) -> Client {
    client.address.set_port(port);
    client
}

#[test]
fn lengths_and_the_deny_list_apply_to_players_too() {
    let mut router = Router::with(|settings| settings.policy.lengths = 2..=5);
    let mut node = router.attach(0);
    let client = Client::v4(0);
    router.connect(&mut node, client);
    for (len, passes) in [(0, false), (1, false), (2, true), (5, true), (6, false)] {
        assert_eq!(by_socket(&mut router, &mut node, client, &vec![0; len]).is_some(), passes, "{len} bytes");
    }

    router.loops[0].ingress.set_rules(Arc::new(Rules::new([(client.flow().peer_ip, 120, EVERY_PORT, Rule::Deny)])));
    assert_eq!(by_socket(&mut router, &mut node, client, b"abc"), None);
    assert!(by_socket(&mut router, &mut node, Client::v4(256), b"abc").is_some());
    assert_eq!(router.drops(), [(Denied, 1), (Length, 3)]);
}

#[test]
fn a_source_is_an_ipv4_address_or_an_ipv6_subnet_and_has_four_seconds_worth() {
    for flow in [|n| from_port(Client::v4(0), 1000 + n as u16), Client::v6] {
        let mut router = Router::with(|settings| settings.policy.source_budget = Limit::Hard(10));
        let mut node = router.attach(0);
        let mut passed = |router: &mut Router, flows: std::ops::Range<u32>| {
            flows.filter_map(|n| by_socket(router, &mut node, flow(n), b"")).count()
        };
        assert_eq!(passed(&mut router, 0..100), 40);
        router.pass(Duration::from_secs(1));
        assert_eq!(passed(&mut router, 100..200), 10);
        assert!(by_socket(&mut router, &mut node, Client::v4(9), b"").is_some());
        assert_eq!(router.drops(), [(SourceBudget, 150)]);
    }
}

#[test]
fn any_number_of_players_join_from_one_address() {
    let mut router = Router::with(|settings| {
        settings.policy.source_budget = Limit::Hard(1);
        settings.policy.total_budget = 20;
    });
    let mut node = router.attach(0);
    for port in 1..=500 {
        let client = from_port(Client::v4(0), port);
        let opened = by_socket(&mut router, &mut node, client, b"hi").unwrap();
        router.reply(&mut node, &opened, b"who?");
        for payload in [b"me", b"in"] {
            by_socket(&mut router, &mut node, client, payload).unwrap();
        }
        node.accept(&opened);
        router.transmit();
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 500), vec![]));
}

#[test]
fn a_packet_that_passes_both_guards_is_charged_once_in_each() {
    let mut router = Router::with(|settings| settings.policy.source_budget = Limit::Hard(10));
    let mut node = router.attach(0);
    let flows = || (1..=100).map(|port| from_port(Client::v4(0), port));
    let pass_both = |router: &mut Router, node: &mut Node, client: Client| {
        router.program.charge_opening(client.flow(), 0).ok().map(|()| by_socket(router, node, client, b"").unwrap())
    };
    let mut answered = Vec::new();
    for client in flows().take(5) {
        let opened = pass_both(&mut router, &mut node, client).unwrap();
        router.reply(&mut node, &opened, b"");
        answered.push(pass_both(&mut router, &mut node, client).unwrap());
    }
    assert_eq!(flows().skip(5).filter_map(|client| pass_both(&mut router, &mut node, client)).count(), 30);

    for session in &answered {
        node.accept(session);
    }
    router.transmit();
    let by_program = flows().filter(|client| router.program.charge_opening(client.flow(), 0).is_ok()).count();
    let by_router = flows().skip(40).filter_map(|client| by_socket(&mut router, &mut node, client, b"")).count();
    assert_eq!((by_program, by_router), (10, 10), "each guard gives back what the vouched sessions cost it");
}

#[test]
fn the_program_guards_a_destination_for_some_seconds_after_each_datagram_from_the_device() {
    for client in Client::of_each_family() {
        let mut router = Router::new();
        let is_known =
            |router: &Router, client: Client| router.program.knows_destination(client.flow(), router.loops[0].now);
        router.loops[0].receive_datagram_with(client.flow(), b"", |datagram| datagram.interface = INTERFACE + 1);
        assert!(!is_known(&router, client));

        let mut to_other_address = client;
        to_other_address.server.set_ip(client.address.ip());
        for _ in 0..3 {
            router.receive(client, b"");
            router.pass(Duration::from_secs(8));
            assert!(is_known(&router, from_port(client, 1)));
            assert!(!is_known(&router, client.on_port(PORT + 1)) && !is_known(&router, to_other_address));
        }
        router.pass(Duration::from_secs(2));
        assert!(!is_known(&router, client));
    }
}

#[test]
fn thousands_of_destinations_are_guarded_at_once_and_make_way_for_later_ones() {
    let mut router = Router::new();
    for round in 0..10 {
        let clients = (1..=2000).map(|number| Client::v4(0).on_port(2000 * round + number));
        for client in clients.clone() {
            router.receive(client, b"");
        }
        assert!(clients.into_iter().all(|client| router.program.knows_destination(client.flow(), router.loops[0].now)));
        router.pass(Duration::from_secs(2));
    }
}

#[test]
fn accepting_every_first_packet_does_not_lift_the_total_budget() {
    let mut router = Router::with(|settings| settings.policy.total_budget = 100);
    let mut node = router.attach(0);
    for number in 0..100 {
        if let Some(opened) = by_socket(&mut router, &mut node, Client::v4(number), b"query") {
            node.accept(&opened);
            router.transmit();
        }
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 20), vec![(TotalBudget, 80)]));
}

#[test]
fn a_flood_of_new_flows_spares_players_handshakes_and_trusted_sources() {
    let mut router = Router::with(|settings| settings.policy.total_budget = 100);
    let mut node = router.attach(0);
    let player = Client::v6(0);
    let joining = Client::v6(1);
    let trusted = Client::v6(2);
    router.connect_vouched(&mut node, player);
    router.open(&mut node, joining);
    router.loops[0].ingress.set_rules(Arc::new(Rules::new([(trusted.flow().peer_ip, 128, EVERY_PORT, Rule::Exempt)])));

    let passed = (0..1000).filter_map(|n| by_socket(&mut router, &mut node, Client::v4(n), b"")).count();
    assert_eq!(passed, 19, "the client that is joining has had the first of 20");
    for client in [player, joining, trusted] {
        assert!(by_socket(&mut router, &mut node, client, b"").is_some(), "{client:?}");
    }
    assert_eq!(router.drops(), [(TotalBudget, 981)]);
}

#[test]
fn the_oldest_pending_session_makes_way_once_it_has_had_its_chance() {
    let mut router = Router::with(|settings| settings.policy.max_pending = 2);
    let mut node = router.attach(0);
    let player = router.connect(&mut node, Client::v4(0));
    let oldest = router.open(&mut node, Client::v4(1));
    router.open(&mut node, Client::v4(2));

    router.receive(Client::v4(3), b"too soon");
    router.pass(Duration::from_millis(300));
    router.receive(Client::v4(3), b"now");
    let [closed, opened] = node.take().try_into().unwrap();
    assert_eq!(
        (closed.session, closed.kind, closed.detail),
        (oldest.session, EventRecord::CLOSED, EventRecord::NOT_ACCEPTED)
    );
    assert_eq!((opened.kind, &opened.payload[..]), (EventRecord::OPENED, &b"now"[..]));
    assert_eq!(router.open(&mut node, Client::v4(0)).session, player.session);
    assert_eq!((router.sessions(), router.drops()), ((2, 1), vec![(PendingFull, 1)]));
}

#[test]
fn pending_sessions_leave_a_quarter_of_a_nodes_quota_to_its_players() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    router.connect(&mut node, Client::v6(0));
    for n in 0..QUOTA {
        router.receive(Client::v4(n / 2), b"pending");
    }
    for _ in 0..QUOTA / 4 {
        router.receive(Client::v6(0), b"player");
    }
    let from_player = node.take().iter().filter(|event| event.payload == b"player").count();
    assert_eq!(from_player, QUOTA as usize / 4);
    assert_eq!(router.drops(), [(NodeFull, u64::from(QUOTA / 4))]);
}

#[test]
fn vouched_replies_share_one_budget_for_the_port() {
    let mut router = Router::with(|settings| settings.pool.vouch_budget = 3 * 1028);
    let mut nodes = [router.attach(0), router.attach(1)];
    let sessions = [router.open(&mut nodes[0], Client::v4(0)), router.open(&mut nodes[1], Client::v4(1))];
    let mut vouch = |router: &mut Router, n: usize, len| {
        nodes[n].vouch(&sessions[n], &vec![0; len]);
        router.transmit().len()
    };
    for (n, sent) in [(0, 1), (1, 1), (0, 1), (1, 0)] {
        assert_eq!(vouch(&mut router, n, 1000), sent);
    }
    assert_eq!(vouch(&mut router, 0, 10), 1, "the allowance covers it");

    router.pass(Duration::from_millis(400));
    assert_eq!(vouch(&mut router, 0, 1000), 1);
    assert_eq!(vouch(&mut router, 1, 1000), 0);

    nodes[0].send(&sessions[0], &[0; 100]);
    assert_eq!(router.transmit(), [], "it is still pending");
    assert_eq!(router.drops(), [(Allowance, 1), (VouchBudget, 2)]);
}
