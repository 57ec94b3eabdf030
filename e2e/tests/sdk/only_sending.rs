//! A node that sends and does not receive, in each layer of the SDK.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use net64_e2e::{
    SessionEvent, Setup, TEST_TIMEOUT, TestRouter, events, kill, on_every_backend, open_session, recv_from, until,
};
use net64_node::{CloseReason, Event, SendError};
use net64_testbed::free_udp_port;

on_every_backend!(sends_arrive_through_every_change_of_router);

/// Replaces a router by one that has the given flags.
type Change = fn(&mut TestRouter, &str);

/// Makes each change of router, and calls `check` before the first and after each.
pub fn across_routers(router: &mut TestRouter, flags: &str, mut check: impl FnMut()) {
    let twice: Change = |router, flags| {
        router.take_over(flags);
        router.crash_and_restart(flags);
    };
    check();
    for change in [TestRouter::take_over, TestRouter::crash_and_restart, twice, TestRouter::exit_and_restart] {
        // A sender looks at its router only this often, and a small router can restart sooner.
        std::thread::sleep(Duration::from_millis(50));
        change(router, flags);
        check();
    }
}

fn sends_arrive_through_every_change_of_router(setup: Setup) {
    let ports = if setup.is_xdp() { [7778, 7779] } else { [free_udp_port(), free_udp_port()] };
    let flags = format!("--port {},{}", ports[0], ports[1]);
    let mut router = TestRouter::start(setup, &flags);
    let master = router.unconnected_socket(false);
    let address = master.local_addr().unwrap();

    let socket = router.node().socket().unwrap();
    let (_unread_inbox, out) = router.node().port(ports[0]).attach().unwrap();
    let (_, out_without_inbox) = router.node().port(ports[1]).attach().unwrap();
    let mut outboxes = [out, out_without_inbox];

    across_routers(&mut router, &setup.flags(&flags), || {
        let answer = |expected: &[u8]| {
            let (payload, from) = recv_from(&master);
            assert_eq!(payload, expected);
            master.send_to(b"listed", from).unwrap();
        };
        socket.send_to(b"socket", address).unwrap();
        answer(b"socket");
        for out in &mut outboxes {
            out.send_first(address, b"events").unwrap();
            out.flush();
            answer(b"events");
        }
    });
}

#[test]
fn what_came_while_a_node_only_sent_is_still_there_for_it_to_read() {
    let mut router = TestRouter::start(Setup::Socket, "--pending-timeout off");
    let flags = Setup::Socket.flags("--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let player = router.client();
    let newcomer = router.client();
    let session = open_session(&player, &mut inbox, b"hello");
    out.accept(session).unwrap();
    out.flush();
    router.deliver(&player, 1);
    router.deliver(&newcomer, 1);

    router.take_over(&flags);
    out.send(session, b"snapshot").unwrap();
    out.flush();
    assert_eq!(player.recv(), b"snapshot");

    router.exit_and_restart(&flags);
    until("a send to fail", || {
        out.flush();
        out.send(session, b"snapshot") == Err(SendError::Closed)
    });

    // Answering an event is no error, although its session has ended since.
    let batch = inbox.try_recv().unwrap();
    assert_eq!(out.send(session, b"late"), Ok(()));
    _ = batch.iter();
    drop(batch);

    let seen = events(&mut inbox, 5);
    let other = seen[1].session();
    let expected = [
        SessionEvent::Packet(session, player.address(), b"burst".to_vec()),
        SessionEvent::Opened(other, newcomer.address()),
        SessionEvent::Packet(other, newcomer.address(), b"burst".to_vec()),
        SessionEvent::Closed(session, player.address(), CloseReason::RouterGone),
        SessionEvent::Closed(other, newcomer.address(), CloseReason::RouterGone),
    ];
    assert_eq!(seen, expected);
    assert_eq!(out.send(session, b"late"), Err(SendError::Closed));
}

#[test]
fn a_socket_sends_to_more_new_addresses_than_its_quota_and_keeps_what_came_meanwhile() {
    let router = TestRouter::start(Setup::Socket, "--node-frames 1024");
    let socket = router.node().socket().unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let player = router.client();
    router.deliver(&player, 100);

    // This one socket hears all of loopback's addresses.
    let listener = UdpSocket::bind("0.0.0.0:0").unwrap();
    listener.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let port = listener.local_addr().unwrap().port();
    for subnet in 0..50 {
        for host in 1..=100 {
            socket.send_to(&[subnet, host], SocketAddr::from((Ipv4Addr::new(127, 1, subnet, host), port))).unwrap();
        }
        for host in 1..=100 {
            assert_eq!(recv_from(&listener).0, [subnet, host]);
        }
    }
    for _ in 0..100 {
        assert_eq!(socket.recv_from(&mut [0; 16]).unwrap(), (5, player.address()));
    }
}

#[test]
fn answers_that_nobody_reads_do_not_stop_the_heartbeats() {
    let other_port = free_udp_port();
    let router = TestRouter::start(Setup::Socket, &format!("--node-frames 64 --port {other_port}"));
    let socket = router.node().socket().unwrap();
    let (_, mut out) = router.node().port(other_port).attach().unwrap();

    // Each master server is new, so the router needs room in the inbox to tell of its session.
    let masters = [(); 10].map(|()| router.unconnected_socket(false));
    for master in &masters {
        std::thread::sleep(Duration::from_millis(30));
        socket.send_to(b"heartbeat", master.local_addr().unwrap()).unwrap();
        out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
        out.flush();

        let received = router.status().packets.received;
        for (_, node) in [recv_from(master), recv_from(master)] {
            for _ in 0..100 {
                master.send_to(b"listed", node).unwrap();
            }
        }
        router.wait_for("the answers", |status| status.packets.received == received + 200);
    }
}

#[test]
fn a_socket_that_is_behind_with_its_reading_follows_a_takeover() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let socket = router.node().socket().unwrap();
    let client = router.client();
    router.deliver(&client, 50);
    let echo = || {
        let (_, peer) = socket.recv_from(&mut []).unwrap();
        socket.send_to(b"echo", peer).unwrap();
        assert_eq!(client.recv(), b"echo");
    };

    echo();
    router.take_over(&Setup::Socket.flags(""));
    for _ in 1..50 {
        echo();
    }
}

#[test]
fn a_socket_counts_what_it_is_given_without_a_router_and_what_it_has_no_room_to_keep() {
    let mut router = TestRouter::start(Setup::Socket, "--node-frames 64");
    let socket = router.node().socket().unwrap();
    let client = router.client();
    let mut delivered = 0;
    until("a loss", || {
        router.deliver(&client, 20);
        delivered += 20;
        socket.send_to(b"snapshot", client.address()).unwrap();
        socket.losses().received.iter().any(|(reason, _)| reason == "stale")
    });
    let kept = std::iter::from_fn(|| socket.try_recv_from(&mut []).ok()).count() as u64;
    until("every packet to be accounted for", || kept + socket.losses().received.total() == delivered);

    kill(&router.process);
    until("a send to be counted", || socket.send_to(b"lost", client.address()).is_ok() && socket.losses().refused > 0);
    router.crash_and_restart(&Setup::Socket.flags(""));
    until("the next router", || socket.send_to(b"back", client.address()).is_ok() && router.status().packets.sent > 0);
    assert!(socket.losses().refused > 0);
}

#[test]
fn a_burst_to_a_new_address_stays_in_order() {
    let router = TestRouter::start(Setup::SocketThreads, "");
    let socket = router.node().socket().unwrap();
    for peer in [(); 10].map(|()| router.unconnected_socket(false)) {
        for number in 0..150 {
            socket.send_to(&[number], peer.local_addr().unwrap()).unwrap();
        }
        for number in 0..150 {
            assert_eq!(recv_from(&peer).0, [number]);
        }
    }
}

#[test]
fn sends_fail_while_a_batch_of_a_router_that_has_gone_is_held() {
    for change in [TestRouter::take_over as Change, TestRouter::crash_and_restart] {
        let mut router = TestRouter::start(Setup::Socket, "");
        let (mut inbox, mut out) = router.attach();
        let master = router.unconnected_socket(false);
        out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
        out.flush();
        let batch = inbox.recv().unwrap();
        let Some(Event::Connected { session, .. }) = batch.iter().next() else { panic!("no session") };

        change(&mut router, &Setup::Socket.flags(""));
        until("a send to fail", || {
            out.flush();
            out.send(session, b"heartbeat") == Err(SendError::Detached)
        });
        drop(batch);
        until("a send to arrive", || {
            _ = inbox.try_recv().unwrap();
            out.flush();
            out.send(session, b"back").is_ok()
        });
        out.flush();
        while recv_from(&master).0 != b"back" {}
    }
}
