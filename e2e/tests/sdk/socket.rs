//! The SDK's socket layer, its descriptor, and tokio.

use std::io::ErrorKind;
use std::time::Duration;

use net64_e2e::{Client, Setup, TEST_TIMEOUT, TestRouter, on_every_backend, recv_from};
use net64_node::Event;
use rustix::event::{PollFd, PollFlags};

on_every_backend!(any_thread_sends_while_another_waits_to_receive, tokio_serves_both_layers_and_outlives_a_router);

#[test]
fn a_peek_and_a_clone_give_what_they_do_on_a_kernel_socket() {
    macro_rules! observe {
        ($socket:expr) => {{
            let socket = $socket;
            let client = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            let local = socket.local_addr().unwrap();
            socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            let clone = socket.try_clone().unwrap();
            for payload in ["first", "", "third"] {
                client.send_to(payload.as_bytes(), ("127.0.0.1", local.port())).unwrap();
            }

            let mut seen = Vec::new();
            for (socket, peeks, room) in
                [(&socket, true, 2), (&clone, true, 9), (&clone, false, 9), (&socket, true, 9), (&socket, false, 9)]
            {
                let buffer = &mut [0; 9][..room];
                let (len, peer) = if peeks { socket.peek_from(buffer) } else { socket.recv_from(buffer) }.unwrap();
                assert_eq!(peer, client.local_addr().unwrap());
                seen.push(buffer[..len].to_vec());
            }
            clone.peek_from(&mut []).unwrap();
            socket.set_nonblocking(true).unwrap();
            drop(socket);
            let rest = [(); 2].map(|()| clone.recv_from(&mut [0; 9]).map(|(len, _)| len).map_err(|error| error.kind()));
            (local.ip(), seen, rest)
        }};
    }
    let router = TestRouter::start(Setup::Socket, "");
    assert_eq!(
        observe!(router.node().socket().unwrap()),
        observe!(router.on_server(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap())
    );
}

fn any_thread_sends_while_another_waits_to_receive(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let socket = router.node().socket().unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();

    std::thread::scope(|scope| {
        let receiving = scope.spawn(|| {
            let mut buffer = [0; 4];
            (0..4)
                .map(|_| socket.recv_from(&mut buffer).map(|(len, peer)| (buffer[..len].to_vec(), peer)).unwrap())
                .collect::<Vec<_>>()
        });
        let converse = |ipv6| {
            let peer = router.unconnected_socket(ipv6);
            let mut server = None;
            for number in 0..200_u8 {
                assert_eq!(socket.send_to(&[number; 300], peer.local_addr().unwrap()).unwrap(), 300);
                let (payload, from) = recv_from(&peer);
                assert_eq!(payload, vec![number; 300]);
                assert_eq!(*server.get_or_insert(from), from);
            }
            peer.send_to(b"cut short", server.unwrap()).unwrap();
            (b"cut ".to_vec(), peer.local_addr().unwrap())
        };
        let senders = [false, true, false, true].map(|ipv6| scope.spawn(move || converse(ipv6)));
        let mut sent = senders.map(|sender| sender.join().unwrap()).to_vec();
        let mut received = receiving.join().unwrap();
        sent.sort();
        received.sort();
        assert_eq!(sent, received);
    });
}

#[test]
fn every_client_is_admitted_unless_the_socket_accepts_by_hand() {
    let router = TestRouter::start(Setup::Socket, "");
    let socket = router.node().socket().unwrap();
    let mut buffer = [0; 100];

    let mut exchange = |client: &Client, reply: &[u8]| {
        client.send(b"four");
        assert_eq!(socket.recv_from(&mut buffer).unwrap(), (4, client.address()));
        socket.send_to(reply, client.address()).map_err(|error| error.kind())?;
        assert_eq!(client.recv(), reply);
        Ok(router.status().sessions.accepted)
    };

    let modest = router.client();
    let greedy = router.client();
    let manual = router.client();
    assert_eq!([exchange(&modest, b"a"), exchange(&modest, b"b"), exchange(&greedy, &[0; 13])], [Ok(1), Ok(1), Ok(2)]);

    socket.set_manual_accept(true);
    assert_eq!([exchange(&manual, b"a"), exchange(&manual, b"b")], [Ok(2), Ok(2)]);
    assert_eq!(exchange(&manual, &[0; 100]), Err(ErrorKind::PermissionDenied));
    socket.accept(manual.address()).unwrap();
    assert_eq!(exchange(&manual, &[0; 100]), Ok(3));

    socket.close(manual.address());
    assert_eq!(socket.send_to(b"x", manual.address()).unwrap_err().kind(), ErrorKind::NotConnected);
    assert_eq!(socket.accept(manual.address()).unwrap_err().kind(), ErrorKind::NotConnected);
    socket.send_first(b"come back", manual.address()).unwrap();
    assert_eq!(manual.recv(), b"come back");
    assert_eq!(socket.send_to(&[0; 16_001], modest.address()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn time_outs_and_non_blocking_calls_fail_as_those_of_a_udp_socket() {
    let router = TestRouter::start(Setup::Socket, "");
    let socket = router.node().socket().unwrap();
    assert_eq!(socket.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::InvalidInput);
    socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    assert_eq!(socket.recv_from(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
    socket.set_read_timeout(Some(Duration::MAX)).unwrap();
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.recv_from(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_descriptor_is_readable_while_there_are_events_and_seldom_otherwise() {
    let router = TestRouter::start(Setup::Socket, "");
    let (mut inbox, _out) = router.node().max_batch(1).attach().unwrap();
    let client = router.client();
    let descriptor = inbox.descriptor().unwrap();
    let is_readable =
        || rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Default::default())) == Ok(1);
    let mut idle_wakes = 0;

    for _ in 0..50 {
        assert!(inbox.try_recv().unwrap().is_empty());
        idle_wakes += usize::from(is_readable());
        router.deliver(&client, 3);
        for _ in 0..3 {
            assert!(is_readable());
            assert!(!inbox.try_recv().unwrap().is_empty());
        }
    }
    // Only the timer of a tenth of a second, between two calls, can do that.
    assert!(idle_wakes < 10, "{idle_wakes}");
}

fn tokio_serves_both_layers_and_outlives_a_router(setup: Setup) {
    let other_port = if setup.is_xdp() { 7778 } else { net64_testbed::free_udp_port() };
    let flags = format!("--port {other_port}");
    let mut router = TestRouter::start(setup, &flags);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let _inside = runtime.enter();
    let socket = net64_tokio::Socket::new(router.node().socket().unwrap()).unwrap();

    runtime.spawn(async move {
        let mut buffer = [0; 2000];
        loop {
            let (len, peer) = socket.recv_from(&mut buffer).await.unwrap();
            socket.send_to(&buffer[..len], peer).await.unwrap();
        }
    });

    let (inbox, mut out) = router.node().port(other_port).attach().unwrap();
    let mut inbox = net64_tokio::Inbox::new(inbox).unwrap();
    runtime.spawn(async move {
        loop {
            for event in &inbox.recv().await.unwrap() {
                if let Event::Packet { session, payload, .. } = event {
                    _ = out.accept(session);
                    _ = out.send(session, payload);
                }
            }
            out.flush();
        }
    });

    let clients = [router.port, other_port].map(|port| router.client_of_port(port));
    let play = || {
        for len in 0..300 {
            for client in &clients {
                client.assert_echo(len);
            }
        }
    };

    play();
    router.crash_and_restart(&setup.flags(&flags));
    play();
    router.take_over(&setup.flags(&flags));
    play();
}

#[test]
fn replies_leave_from_the_address_that_the_client_last_used_even_after_its_session_has_ended() {
    let router = TestRouter::start(Setup::Socket, "--listen 127.0.0.1 --listen 127.0.0.2 --idle-timeout 1s");
    let socket = router.node().socket().unwrap();
    let peer = router.unconnected_socket(false);
    let first = ([127, 0, 0, 1], router.port).into();
    let second = ([127, 0, 0, 2], router.port).into();
    let source_of_send = || {
        socket.send_to(b"reply", peer.local_addr().unwrap()).unwrap();
        recv_from(&peer).1
    };
    let exchange = |server: std::net::SocketAddr| {
        peer.send_to(b"hello", server).unwrap();
        socket.recv_from(&mut []).unwrap();
        source_of_send()
    };

    assert_eq!([first, second, first, second].map(exchange), [first, second, first, second]);
    router.wait_for("the sessions to end", |status| status.sessions.accepted == 0);
    assert_eq!(source_of_send(), second);
}
