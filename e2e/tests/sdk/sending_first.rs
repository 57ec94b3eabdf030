//! A node opens a session by sending first.

use std::net::SocketAddr;

use net64_e2e::{Sandbox, Setup, TestNode, TestRouter, drops, on_every_backend, on_every_setup, recv_from};
use net64_node::{Event, SendError};

on_every_setup!(replies_come_back_to_the_node_that_sent_first);
on_every_backend!(a_hole_that_both_sides_punch_is_one_session);

fn replies_come_back_to_the_node_that_sent_first(setup: Setup) {
    let router = TestRouter::start(setup, "");
    // The least loaded node would get a new session.
    let _idle = TestNode::named(&router, "idle");
    let mut node = TestNode::named(&router, "caller");
    // All are open at once, or one could get the port, and so the session, of an earlier one.
    let masters: Vec<_> = (0..16).map(|number| router.unconnected_socket(number % 2 == 1)).collect();

    for (number, master) in masters.iter().enumerate() {
        let ipv6 = number % 2 == 1;
        let heartbeat = vec![number as u8; [0, 100, 1400, 9000][number / 4]];
        let address = master.local_addr().unwrap();
        node.out.send_first(address, &heartbeat).unwrap();
        node.expect(&["Connected", &address.to_string()]);
        let (payload, from) = recv_from(master);
        assert_eq!(payload, heartbeat);
        assert_eq!(from, (router.server_ip(ipv6), router.port).into());

        master.send_to(b"listed", from).unwrap();
        let (session, peer) = node.expect_packet(b"listed");
        assert_eq!(peer, address);
        node.reply(session, &[7; 1000]);
        assert_eq!(recv_from(master), (vec![7; 1000], from));
        node.out.send_first(address, b"again").unwrap();
        node.out.flush();
        assert_eq!(recv_from(master).0, b"again");
    }

    let status = router.status();
    assert_eq!(status.sessions.accepted, 16);
    assert_eq!(status.sessions.pending, 0);
    assert_eq!(drops(&status), []);
}

fn a_hole_that_both_sides_punch_is_one_session(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let mut node = TestNode::named(&router, "first");
    // All stay open, so that each has a port of its own.
    let clients: Vec<_> = (0..8).map(|_| router.client()).collect();

    for client in &clients {
        client.send(b"punch");
        node.expect(&["Opened"]);
        let (session, peer) = node.expect_packet(b"punch");
        node.out.send_first(peer, &[1; 500]).unwrap();
        node.expect(&["Connected", &session.to_string()]);
        assert_eq!(client.recv(), [1; 500]);
    }
    assert_eq!(router.status().sessions.accepted, 8);
}

#[test]
fn an_address_that_cannot_be_reached_is_reported() {
    if !Setup::Xdp.can_run() {
        return;
    }
    // The namespace has no route beyond its link, so nothing leaves.
    let router = TestRouter::start(Setup::Xdp, "");
    let mut node = TestNode::named(&router, "caller");

    for nobody in ["0.0.0.0:1", "192.0.2.2:0", "[::ffff:0.0.0.0]:1"] {
        assert_eq!(node.out.send_first(nobody.parse().unwrap(), b"x"), Err(SendError::BadAddress));
    }

    for unreachable in ["198.51.100.1:9", "[2001:db8:1::1]:9", "192.0.2.1:7777"] {
        node.out.send_first(unreachable.parse().unwrap(), b"x").unwrap();
        node.expect(&["Unreachable", "NoRoute", unreachable]);
    }
    assert_eq!(drops(&router.status()), [("unreachable", 3)]);
}

#[test]
fn a_wildcard_socket_sends_from_the_address_that_the_reply_comes_to() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = Sandbox::new(Setup::Xdp.network()).start_router("--backend socket --listen ::");
    let mut node = TestNode::named(&router, "caller");
    for master in [router.unconnected_socket(false), router.unconnected_socket(true)] {
        node.out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
        node.expect(&["Connected"]);
        master.send_to(b"listed", recv_from(&master).1).unwrap();
        node.expect_packet(b"listed");
    }
}

#[test]
fn a_packet_carries_the_time_at_which_it_arrived_and_not_that_at_which_it_is_read() {
    let router = TestRouter::start(Setup::Socket, "");
    let (mut inbox, _out) = router.attach();
    let client = router.client();
    let before = std::time::Instant::now();

    router.deliver(&client, 1);
    let after = std::time::Instant::now();
    router.deliver(&client, 1);
    let arrival = |event| if let Event::Packet { arrived, peer, .. } = event { Some((arrived, peer)) } else { None };
    let arrivals: Vec<(_, SocketAddr)> = inbox.recv().unwrap().iter().filter_map(arrival).collect();
    let [(first, _), (second, _)] = arrivals[..] else { panic!("{arrivals:?}") };
    // `elapsed` reads the clock later than `after` did, and earlier than `before.elapsed()` does.
    assert!(after.elapsed() <= first.elapsed());
    assert!(second.elapsed() <= before.elapsed());
    assert!(first < second);
}

#[test]
fn sending_first_after_a_close_opens_a_new_session_on_any_loop() {
    let Some(router) = Setup::XdpThreads.can_run().then(|| TestRouter::start(Setup::XdpThreads, "")) else { return };
    let mut node = TestNode::named(&router, "caller");
    // All stay open, or one could get the port, and so the session, of an earlier one.
    let clients: Vec<_> = (0..40).map(|_| router.client()).collect();
    for client in &clients {
        let session = node.admit(client, b"");
        node.out.close(session);
        node.out.send_first(client.address(), b"come back").unwrap();
        node.expect(&["Connected"]);
        assert_eq!(client.recv(), b"come back");
    }
}
