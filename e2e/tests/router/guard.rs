//! The lists and the budgets, as an operator and a flood meet them on each backend.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Instant;

use net64_e2e::{
    Client, Players, Sandbox, ScriptedNode, Setup, TestRouter, assert_fails_saying, drops, on_every_backend,
    on_every_setup, open_session, run_on, succeed,
};
use net64_node::SendError;
use net64_testbed::Process;

on_every_setup!(the_lists_and_the_lengths_take_effect_at_once);
on_every_backend!(
    a_flood_of_new_flows_is_held_to_its_budget_and_costs_players_nothing,
    thousands_of_players_join_from_one_address_with_the_default_budgets,
    a_node_can_vouch_for_a_reply_within_the_ports_budget,
);

fn the_lists_and_the_lengths_take_effect_at_once(setup: Setup) {
    let router = TestRouter::start(setup, "--length 2-3000");
    let _echo = router.echo("");
    let v4 = router.client_over(false);
    let v6 = router.client_over(true);
    let net64 = |line: &str| succeed(&mut router.net64(line.split(' ')));
    let mut denied = 0;

    // The longer datagram is in fragments, or is too long to be steered.
    let mut assert_denied = |client: &Client| {
        for len in [10, 2500] {
            client.send(&vec![0; len]);
        }
        denied += 2;
        router.wait_for("the denials", |status| status.drops["denied"] == denied);
    };

    v4.assert_echo(10);
    v6.assert_echo(10);
    net64("deny ::/0");
    assert_denied(&v6);
    v4.assert_echo(11);
    net64("deny 0.0.0.0/0");
    net64(&format!("allow --metered {}", v6.address().ip()));
    assert_denied(&v4);

    v6.assert_echo(12);
    assert_eq!(net64("allow"), format!("{}/128 # metered\n", v6.address().ip()));
    net64("deny --remove 0.0.0.0/0 ::/0");
    v4.assert_echo(13);

    for len in [1, 3001] {
        v4.send(&vec![0; len]);
    }
    let status = router.wait_for("the wrong lengths", |status| status.drops["length"] == 2);
    assert_eq!(drops(&status), [("denied", 4), ("length", 2)]);
    assert_eq!(status.packets.dropped_by_xdp, if setup.is_xdp() { 5 } else { 0 });
}

#[test]
fn a_list_is_read_from_a_file_whole_or_not_at_all() {
    let setup = if Setup::Xdp.can_run() { Setup::Xdp } else { Setup::Socket };
    let router = TestRouter::start(setup, "");
    let file = tempfile::NamedTempFile::new().unwrap();

    let deny = |text: &str| {
        std::fs::write(&file, text).unwrap();
        Process::spawn(router.net64(["deny", "--file", file.path().to_str().unwrap()])).unwrap()
    };

    assert_fails_saying(&deny("192.0.2.7\n10.0.0.5/8\n"), &["line 2", "10.0.0.0/8"]);
    assert_fails_saying(&deny("example.com"), &["line 1", "198.51.100.0/24"]);
    assert_fails_saying(
        &Process::spawn(router.net64(["allow", "--remove", "::1"])).unwrap(),
        &["not on the allow list"],
    );
    assert_eq!(succeed(&mut router.net64(["deny"])), "");

    assert!(
        deny("\u{feff}# ours\r\n\r\n# old Mac\r ::ffff:10.0.0.0/120 # mapped\r\n").wait_for_exit().unwrap().success()
    );
    assert_eq!(succeed(&mut router.net64(["deny"])), "10.0.0.0/24\n");
}

#[test]
fn a_printed_allow_list_is_read_back_as_it_was() {
    let router = TestRouter::start(Setup::Socket, "");
    let file = tempfile::NamedTempFile::new().unwrap();
    let allow = |flags: &str| succeed(&mut router.net64(["allow"].into_iter().chain(flags.split_whitespace())));
    allow("--metered 10.0.0.0/8");
    allow("192.0.2.7");
    let printed = allow("");
    let path = file.path().display();
    std::fs::write(&file, &printed).unwrap();
    allow(&format!("--remove --file {path}"));
    assert_eq!(allow(""), "");
    allow(&format!("--file {path}"));
    assert_eq!([printed, allow("")], ["10.0.0.0/8 # metered\n192.0.2.7/32\n"; 2]);
}

#[test]
fn bad_limits_are_refused_with_the_cure() {
    let sandbox = Sandbox::new(None);
    for (flags, words) in [
        ("--length 9-2", "0-16000"),
        ("--stale-after 1ms", "20ms"),
        ("--pool 9:inherit", "no --port allows"),
        ("--pool inherit", "7777:inherit"),
        ("--pool 7777:idle=1s", "idle-timeout"),
        ("--pool 7777:idle-timeout=1", "unit"),
        ("--deny 10.0.0.0/33", "198.51.100.0/24"),
        ("--user no-such-user", "no such user"),
    ] {
        assert_fails_saying(&sandbox.spawn_router(flags), &[words]);
    }
}

fn a_flood_of_new_flows_is_held_to_its_budget_and_costs_players_nothing(setup: Setup) {
    for (budget, reason, burst) in [("--source-budget", "source_budget", 400), ("--total-budget", "total_budget", 20)] {
        let router = TestRouter::start(setup, &format!("{budget} 100 --max-pending 50 --idle-timeout off"));
        let _echo = router.echo("--accept-prefix join");
        let player = router.client();
        player.send(b"join");
        player.recv();
        let before = router.status().packets.received;
        let start = Instant::now();
        for sent in (1..=40).map(|round| round * 51) {
            for _ in 0..50 {
                router.client().send(b"flood");
            }
            player.assert_echo(100);
            router.wait_for("the flood to arrive", |status| status.packets.received == before + sent);
        }
        // A port that is used again has a session, and so the budget of handshakes too.
        let status = router.status();
        let earned = (100.0 * start.elapsed().as_secs_f64()) as u64;
        let most = 2 * (burst + 2 + earned);
        assert!((burst..=most).contains(&(2000 - status.drops[reason])), "{status:#?}");
        // The router's own budgets see what XDP passes a little later, and so may refuse a few more.
        let by_xdp = if setup.is_xdp() { status.drops[reason] * 9 / 10..=status.drops[reason] } else { 0..=0 };
        assert!(by_xdp.contains(&status.packets.dropped_by_xdp), "{status:#?}");
        assert!(status.sessions.accepted == 1, "{status:#?}");
        assert!(status.sessions.pending <= 50, "{status:#?}");
    }
}

/// The kernel holds a reply until its neighbour answers ARP, and meanwhile charges it to the socket that sent it.
#[test]
fn replies_to_neighbours_that_never_answer_hold_up_no_player() {
    if !Setup::Xdp.can_run() {
        return;
    }
    // A router on sockets may have given up CAP_NET_ADMIN, and then `wmem_max` limits its buffers to 8 MiB or more.
    for (backend, forgers) in [("xdp", 100), ("socket", 40)] {
        let router = Sandbox::new(Setup::Xdp.network()).start_router(&format!("--iface server0 --backend {backend}"));
        flood_from_absent_neighbours(&router, forgers);
    }
}

fn flood_from_absent_neighbours(router: &TestRouter, forgers: u8) {
    let _echo = router.echo("");
    let player = router.client();
    player.assert_echo(100);
    // The clients' host has these addresses, but answers no ARP for them. The server's kernel asks for a long time.
    run_on(
        router.client_host(),
        "sysctl -qw net.ipv4.conf.client0.arp_ignore=1; ip route add local 192.0.2.128/25 dev lo",
    );
    run_on(router.server(), "sysctl -qw net.ipv4.neigh.server0.mcast_solicit=1000");

    for host in 128..128 + forgers {
        let forger =
            router.client_host().namespace.run(|| UdpSocket::bind((Ipv4Addr::new(192, 0, 2, host), 0))).unwrap();
        for _ in 0..80 {
            forger.send_to(&[0; 1400], (router.server_ip(false), router.port)).unwrap();
        }
        player.assert_echo(100);
    }
    router.wait_for("every reply to be with the kernel", |status| status.packets.sent == status.packets.received);
}

fn thousands_of_players_join_from_one_address_with_the_default_budgets(setup: Setup) {
    // Naming any budget keeps the kit from raising the others.
    let router = TestRouter::start(setup, "--vouch-budget 250000");
    let _node = ScriptedNode::in_pool(&router, router.port);
    for _ in 0..60 {
        Players::join(&router, router.port, 200);
    }
    let status = router.status();
    assert!(status.sessions.accepted > 8000, "{status:#?}");
    assert!(drops(&status).is_empty(), "{status:#?}");
}

fn a_node_can_vouch_for_a_reply_within_the_ports_budget(setup: Setup) {
    let router = TestRouter::start(setup, "--vouch-budget 1500 --pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"query");
    assert_eq!(out.send(session, &[1; 1400]), Err(SendError::NotAccepted));
    out.send_vouched(session, &[2; 1400]).unwrap();
    out.send_vouched(session, &[3; 1400]).unwrap();
    out.send(session, b"last").unwrap();
    out.flush();
    assert_eq!([client.recv(), client.recv()], [&[2; 1400][..], b"last"]);
    let status = router.status();
    assert_eq!(status.sessions.pending, 1);
    assert_eq!(drops(&status), [("vouch_budget", 1)]);
}
