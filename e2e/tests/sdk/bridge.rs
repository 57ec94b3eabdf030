//! `net64 bridge`, in front of a plain socket.

use std::net::UdpSocket;

use net64_e2e::{
    Client, Setup, TEST_TIMEOUT, TestRouter, assert_fails_saying, freeze, kill, on_every_backend, programs, recv_from,
    succeed, until,
};
use net64_testbed::{Process, privileged};
use rustix::process::Signal;

on_every_backend!(an_unmodified_server_gains_the_guard);

/// Starts a bridge to a plain socket on the server's loopback.
fn bridge(router: &TestRouter, flags: &str) -> (Process, UdpSocket) {
    let server = router.on_server(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let line = format!("bridge --to {} {flags}", server.local_addr().unwrap());
    let bridge = Process::spawn(router.net64(line.split_whitespace())).unwrap();
    bridge.wait_for_output("bridging").unwrap();
    (bridge, server)
}

/// Passes a request and its reply through the bridge, and returns the address at which the server saw the client.
fn exchange(client: &Client, server: &UdpSocket, request: &[u8], reply: &[u8]) -> std::net::SocketAddr {
    client.send(request);
    let (payload, from) = recv_from(server);
    assert_eq!(payload, request);
    server.send_to(reply, from).unwrap();
    assert_eq!(client.recv(), reply);
    from
}

#[test]
fn bridges_share_a_port_under_their_own_names() {
    let router = TestRouter::start(Setup::Socket, "");
    let _bridges = ["east", "west"].map(|name| bridge(&router, &format!("--pool {} --name {name}", router.port)));
    let nodes = router.status().nodes;
    let nodes: Vec<_> = nodes.iter().map(|node| (node.name.as_str(), node.port, node.pool)).collect();
    assert_eq!(nodes, [("east", router.port, true), ("west", router.port, true)]);
}

fn an_unmodified_server_gains_the_guard(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let (_bridge, server) = bridge(&router, "");
    let first = router.client_over(false);
    let second = router.client_over(true);
    let seen_at = exchange(&first, &server, b"hello", b"challenge");

    assert_eq!(exchange(&first, &server, b"answer", b""), seen_at);
    assert_ne!(exchange(&second, &server, &[1; 100], &[2; 9000]), seen_at);

    succeed(&mut router.net64(["deny", &first.address().ip().to_string()]));
    first.send(b"banned");
    router.wait_for("the ban", |status| status.drops["denied"] == 1);
    exchange(&second, &server, b"not banned", b"good");
}

#[test]
fn only_the_named_reply_accepts_a_session() {
    let router = TestRouter::start(Setup::Socket, "");
    let (bridge, server) = bridge(&router, "--accept-reply 6f6b");
    let client = router.client();
    exchange(&client, &server, b"hello", b"no");
    let from = exchange(&client, &server, b"hello", b"no");
    server.send_to(&[0; 1000], from).unwrap();
    bridge.wait_for_output("dropped a reply").unwrap();
    assert_eq!(router.status().sessions.accepted, 0);
    exchange(&client, &server, b"password", &b"ok".repeat(500));
    assert_eq!(router.status().sessions.accepted, 1);

    drop(server);
    client.send(b"anybody?");
    client.send(b"anybody?");
    router.wait_for("the packets", |status| status.packets.received == 5);
    assert_eq!(bridge.exit_status(), None);
}

#[test]
fn a_bridge_to_itself_or_to_nowhere_says_so() {
    let router = TestRouter::start(Setup::Socket, "");
    let spawn = |to: &str| Process::spawn(router.net64(["bridge", "--to", to])).unwrap();
    assert_fails_saying(&spawn("127.0.0.1"), &["a host name, and a port"]);
    let bridge = spawn(&format!("127.0.0.1:{}", router.port));
    bridge.wait_for_output("bridging").unwrap();
    router.client().send(b"round and round");
    assert_fails_saying(&bridge, &["leads back"]);
}

#[test]
fn queries_from_new_ports_use_up_neither_descriptors_nor_ports_and_displace_no_player() {
    if !Setup::Xdp.can_run() {
        return;
    }
    for shortage in ["ulimit -n 200", "echo 40000 40399 > /proc/sys/net/ipv4/ip_local_port_range"] {
        let router = TestRouter::start(Setup::Xdp, "");
        let server = router.on_server(|| UdpSocket::bind("127.0.0.1:27016")).unwrap();
        server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut command = router.server_command("sh");
        command.args(["-ec", &format!("{shortage}; exec $0 bridge --to 127.0.0.1:27016")]).arg(programs::net64());
        let bridge = Process::spawn(command).unwrap();
        bridge.wait_for_output("bridging").unwrap();

        // The player joins, and is then silent while it loads a level.
        let player = router.client_of(router.address(), 999);
        let seen_at = [(); 3].map(|()| exchange(&player, &server, b"join", b"welcome"))[0];
        for port in 1000..1600 {
            exchange(&router.client_of(router.address(), port), &server, b"query", &[0; 1000]);
        }

        assert_eq!(exchange(&player, &server, b"move", b"snapshot"), seen_at);
        exchange(&router.client(), &server, b"join", b"welcome");
        router.on_server(|| UdpSocket::bind("127.0.0.1:0")).expect("the host has no port left");
        router.wait_for("the queries' sessions to end", |status| status.sessions.accepted <= 100);
        assert_eq!(bridge.output().lines().count(), 2, "{}", bridge.output());
    }
}

#[test]
fn a_player_keeps_its_port_at_the_server_when_its_session_ends_unless_it_is_kicked() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let (_bridge, server) = bridge(&router, "--accept-reply 6f6b");
    let player = router.client();
    let seen_at = exchange(&player, &server, b"password", b"ok");

    router.exit_and_restart(&Setup::Socket.flags(""));
    router.wait_for("the bridge", |status| status.nodes.len() == 1);
    assert_eq!(exchange(&player, &server, b"move", &[0; 1000]), seen_at);

    succeed(&mut router.net64(["kick", &player.address().to_string()]));
    router.wait_for("the kick", |status| status.sessions.accepted == 0);
    exchange(&player, &server, b"move", b"who?");
    assert_eq!(router.status().sessions.accepted, 0);
}

#[test]
fn a_silent_player_is_still_reached_after_its_session_has_ended() {
    let router = TestRouter::start(Setup::Socket, "--idle-timeout 200ms");
    let (_bridge, server) = bridge(&router, "");
    let spectator = router.client();
    let seen_at = [(); 3].map(|()| exchange(&spectator, &server, b"watch", b"welcome"))[0];

    for _ in 0..2 {
        router.wait_for("the session to end", |status| status.sessions.accepted == 0);
        // A datagram that crosses the notice of that is lost.
        until("a snapshot", || {
            server.send_to(b"snapshot", seen_at).unwrap();
            router.status().sessions.accepted == 1
        });
        assert_eq!(spectator.recv(), b"snapshot");
    }
    spectator.send(b"still watching");
    assert_eq!(recv_from(&server), (b"still watching".to_vec(), seen_at));
}

#[test]
fn a_burst_from_the_server_waits_for_the_bridge() {
    if !privileged("socket buffers past rmem_max") {
        return;
    }
    let router = TestRouter::start(Setup::Socket, "");
    let (bridge, server) = bridge(&router, "");
    let player = router.client();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&player.0, 16 << 20).unwrap();
    let seen_at = exchange(&player, &server, b"map?", b"coming");

    freeze(&bridge);
    for _ in 0..1000 {
        server.send_to(&[7; 1200], seen_at).unwrap();
    }
    bridge.signal(Signal::CONT);
    for _ in 0..1000 {
        assert_eq!(player.recv(), [7; 1200]);
    }
}

#[test]
fn each_clients_address_has_a_source_of_its_own_which_outlasts_the_bridge() {
    let router = TestRouter::start(Setup::Socket, "");
    let (first_bridge, server) = bridge(&router, "");
    let clients = [router.client(), router.client(), router.client_over(true)];
    let seen_at = clients.each_ref().map(|client| exchange(client, &server, b"hello", b"welcome"));
    assert!(seen_at[0].ip() == seen_at[1].ip() && seen_at[0].ip() != seen_at[2].ip(), "{seen_at:?}");
    assert!(seen_at.iter().all(|source| source.ip().is_loopback() && !source.to_string().starts_with("127.0.")));

    let sessions = succeed(&mut router.net64(["sessions"]));
    for (client, source) in clients.iter().zip(seen_at) {
        let line = sessions.lines().find(|line| line.contains(&format!("{} ", client.address()))).unwrap();
        assert!(line.ends_with(&format!(" {}", source.ip())), "{sessions}");
    }

    kill(&first_bridge);
    let again = Process::spawn(router.net64(["bridge", "--to", &server.local_addr().unwrap().to_string()])).unwrap();
    again.wait_for_output("bridging").unwrap();
    for (client, source) in clients.iter().zip(seen_at).rev() {
        assert_eq!(exchange(client, &server, b"move", b"snapshot").ip(), source.ip());
    }
    assert!(!again.output().contains("public"), "{}", again.output());
}

#[test]
fn a_player_keeps_its_address_and_port_at_the_server_when_the_bridge_restarts() {
    if !Setup::Xdp.can_run() {
        return;
    }
    // In a namespace of its own, no other program can have the port.
    let router = TestRouter::start(Setup::Xdp, "");
    let server = router.on_server(|| UdpSocket::bind("127.0.0.1:27016")).unwrap();
    let player = router.client();
    let seen_at = [(); 2].map(|()| {
        let bridge = Process::spawn(router.net64(["bridge", "--to", "127.0.0.1:27016"])).unwrap();
        bridge.wait_for_output("bridging").unwrap();
        exchange(&player, &server, b"move", b"snapshot")
    });
    assert_eq!(seen_at[0], seen_at[1]);
}

#[test]
fn a_server_whose_port_is_public_is_warned_of_whichever_starts_first() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "");
    let start = || Process::spawn(router.net64(["bridge", "--one-source", "--to", "127.0.0.1:27016"])).unwrap();
    let early = start();
    early.wait_for_output("bridging").unwrap();
    let server = router.on_server(|| UdpSocket::bind("0.0.0.0:27016")).unwrap();
    assert_eq!(exchange(&router.client(), &server, b"hello", b"welcome").ip().to_string(), "127.0.0.1");
    for bridge in [early, start()] {
        bridge.wait_for_output("the server's port is public: it listens on 0.0.0.0:27016").unwrap();
    }
}
