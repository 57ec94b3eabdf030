//! What nodes and clients can rely on, whichever backend and threads the router has.

use std::iter::repeat_with;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use net64_e2e::{
    Client, SessionEvent, Setup, TEST_TIMEOUT, TestRouter, drops, events, freeze, on_every_setup, open_session, until,
};
use net64_node::{CloseReason, Event, SendError};
use net64_testbed::{free_udp_port, wait_until};
use rustix::process::Signal;

on_every_setup!(
    every_payload_that_fits_a_packet_comes_back_intact,
    large_datagrams_keep_their_session_and_one_too_large_is_refused,
    a_backlog_of_mixed_sizes_arrives_whole,
    a_pending_session_gets_three_times_what_it_sent_until_it_is_accepted,
    a_silent_session_expires_and_its_address_then_names_nobody,
    a_session_that_is_never_accepted_expires,
    a_close_follows_the_sends_before_it,
    a_pool_gives_new_sessions_to_the_least_loaded_node_and_they_stick,
    a_stopped_node_of_a_pool_is_passed_over_for_new_sessions,
    a_generous_max_len_costs_no_large_buffer,
    a_killed_node_gives_back_its_frames_and_its_clients_move,
    a_port_is_the_kernels_except_while_a_node_serves_it,
    what_a_node_flushed_is_sent_after_it_has_gone,
    a_stalled_node_loses_only_its_own_packets,
    a_flood_cannot_hold_a_node_in_the_receive_call,
    a_session_over_its_rate_is_held_to_it,
    a_full_outbox_refuses_at_the_call_and_recovers,
    the_default_holds_eight_nodes_that_each_read_once_a_tick,
    one_setting_sizes_the_router_for_64_nodes,
);

/// Opens `count` clients, and checks that each gets an echo of `len` bytes.
fn echoed_clients(router: &TestRouter, count: usize, len: usize) -> Vec<Client> {
    let mut clients = Vec::new();
    for _ in 0..count {
        let client = router.client();
        client.assert_echo(len);
        clients.push(client);
    }
    clients
}

fn every_payload_that_fits_a_packet_comes_back_intact(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    let mut bytes = fastrand::Rng::with_seed(0);
    for (ipv6, longest) in [(false, 1472), (true, 1452)] {
        let client = router.client_over(ipv6);
        if setup.is_xdp() {
            router.assert_echoes_by_xdp(&client);
        }
        // A run is tried again if a packet went by the kernel, as one does for each lease. Generic mode leaves it one
        // finished checksum in 65,536 too, which looks unfinished, so each try has other bytes. Only the empty payload
        // cannot change. The longest comes first, so that the lease covers all.
        for lens in Vec::from_iter((0..=longest).rev()).chunks(100) {
            until("a run of lengths to go by XDP", || {
                let before = router.status().packets;
                for &len in lens {
                    let payload: Vec<u8> = repeat_with(|| bytes.u8(..)).take(len).collect();
                    client.send(&payload);
                    assert!(client.recv() == payload, "the echo of {len} bytes differs");
                }
                let after = router.status().packets;
                let by_xdp =
                    (after.received_by.xdp - before.received_by.xdp).min(after.sent_by.xdp - before.sent_by.xdp);
                let is_one_excused = setup == Setup::XdpGeneric && lens.contains(&0);
                !setup.is_xdp() || by_xdp + u64::from(is_one_excused) >= lens.len() as u64
            });
        }
    }
    assert_eq!(drops(&router.status()), []);
}

fn large_datagrams_keep_their_session_and_one_too_large_is_refused(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let (mut inbox, mut out) = router.attach();
    let max = out.max_payload();
    assert_eq!(max, 16_000);

    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        let session = open_session(&client, &mut inbox, b"hello");
        out.accept(session).unwrap();
        client.send(&vec![0; max + 1]);
        let too_large = out.send(session, &vec![0; max + 1]);
        assert!(matches!(too_large, Err(SendError::TooLarge { len: 16_001, max: 16_000, .. })));
        // Around each limit: the MTU, XDP's room in a frame, a socket's, and a reply's. Then more than a node's share.
        let lens = (1440..1480).chain(1720..1760).chain(1930..1975).chain([9000]).chain([max; 80]);
        for len in lens {
            let payload: Vec<u8> = (0..len).map(|n| (n % 251) as u8).collect();
            client.send(&payload);
            assert!(
                events(&mut inbox, 1) == [SessionEvent::Packet(session, client.address(), payload.clone())],
                "{len} in"
            );
            out.send(session, &payload).unwrap();
            out.flush();
            assert!(client.recv() == payload, "{len} out");
        }
    }
    assert_eq!(drops(&router.status()), [("too_large", 2)]);
}

fn a_backlog_of_mixed_sizes_arrives_whole(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, _out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    let payloads = [64, 16_000, 65, 1937, 1936, 9000, 0, 1400].map(|len| vec![len as u8; len]);

    freeze(&router.process);
    for payload in &payloads {
        client.send(payload);
    }
    router.process.signal(Signal::CONT);
    let seen = events(&mut inbox, payloads.len());
    let sent = payloads.map(|payload| SessionEvent::Packet(session, client.address(), payload));
    assert!(sent.iter().all(|packet| seen.contains(packet)));
    // Beside XDP, the large ones come another way.
    assert!(router.network.is_some() || seen == sent, "they are out of order");
}

fn a_pending_session_gets_three_times_what_it_sent_until_it_is_accepted(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, &[1; 10]);

    assert_eq!(out.send(session, &[2; 31]), Err(SendError::NotAccepted));
    assert!(SendError::NotAccepted.to_string().contains("`accept`"));
    out.send(session, &[3; 30]).unwrap();
    assert_eq!(out.send(session, &[4; 1]), Err(SendError::NotAccepted));
    out.flush();
    assert_eq!(client.recv(), [3; 30]);
    assert_eq!(router.status().sessions.accepted, 0);
    assert_eq!(router.status().sessions.pending, 1);

    out.accept(session).unwrap();
    out.send(session, &[5; 1200]).unwrap();
    out.flush();
    assert_eq!(client.recv(), [5; 1200]);
    assert_eq!(router.status().sessions.accepted, 1);
    assert_eq!(router.status().sessions.pending, 0);
    assert_eq!(drops(&router.status()), []);
}

fn a_silent_session_expires_and_its_address_then_names_nobody(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout 50ms --pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    out.accept(session).unwrap();
    out.flush();
    assert_eq!(events(&mut inbox, 1), [SessionEvent::Closed(session, client.address(), CloseReason::Idle)]);
    assert_eq!(router.status().sessions.accepted, 0);
    assert_ne!(open_session(&client, &mut inbox, b"back"), session);
    assert_eq!(out.send(session, b"late"), Err(SendError::Closed));
}

fn a_session_that_is_never_accepted_expires(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout 50ms");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    client.send(b"hello");
    router.wait_for("the session to expire", |status| status.packets.received == 1 && status.sessions.pending == 0);
    router.wait_for("the notice", |status| status.nodes[0].inbox_frames == 2);

    // The whole life is in one batch, and answering its packet is no error.
    let batch = inbox.recv().unwrap();
    let [Event::Opened { session, .. }, Event::Packet { .. }, Event::Closed { reason, .. }] =
        batch.iter().collect::<Vec<_>>()[..]
    else {
        panic!("{:?}", batch.iter());
    };
    assert_eq!(reason, CloseReason::NotAccepted);
    assert_eq!(out.accept(session), Ok(()));
    assert_eq!(out.send(session, b"late"), Ok(()));

    out.flush();
    drop(batch);
    assert_eq!(out.accept(session), Err(SendError::Closed));
    router.wait_for("the late reply to be dropped", |status| drops(status) == [("session_closed", 1)]);
}

fn a_close_follows_the_sends_before_it(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    router.deliver(&client, 3);
    out.send(session, b"bye").unwrap();
    out.close(session);
    out.flush();
    assert_eq!(out.send(session, b"more"), Err(SendError::Closed));
    assert_eq!(client.recv(), b"bye");
    router.wait_for("the session to close", |status| status.sessions.pending == 0);
    // The three packets that were waiting are not shown.
    assert_ne!(open_session(&client, &mut inbox, b"again"), session);
}

fn a_pool_gives_new_sessions_to_the_least_loaded_node_and_they_stick(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout off");
    let loads = || router.status().nodes.iter().map(|node| (node.sessions, node.packets_received)).collect::<Vec<_>>();
    let _first = router.echo("");
    let early = echoed_clients(&router, 6, 8);
    let _second = router.echo("");
    let _late = echoed_clients(&router, 10, 8);
    assert_eq!(loads(), [(8, 8), (8, 8)]);
    for client in &early {
        client.assert_echo(8);
    }
    assert_eq!(loads(), [(8, 14), (8, 8)]);
}

fn a_stopped_node_of_a_pool_is_passed_over_for_new_sessions(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout off --pending-timeout 1s --stall-timeout 500ms");
    let _healthy = router.echo("");
    let _players = echoed_clients(&router, 50, 8);
    let stopped = router.echo("");
    freeze(&stopped);
    // The stopped node has fewer sessions, so it is chosen at first. Those expire, and their clients' next
    // packets go elsewhere.
    let new_clients: Vec<_> = (0..10).map(|_| router.client()).collect();
    for client in &new_clients {
        client.send(b"hello");
    }
    until("every new client to be answered", || new_clients.iter().all(Client::try_echo));
}

fn a_generous_max_len_costs_no_large_buffer(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");

    out.accept(session).unwrap();
    freeze(&router.process);
    for n in 0..100 {
        let write = |buffer: &mut [u8]| {
            buffer[..20].fill(n);
            20
        };
        out.send_with(session, out.max_payload(), write).unwrap();
    }

    out.flush();
    router.process.signal(Signal::CONT);
    for n in 0..100 {
        assert_eq!(client.recv(), [n; 20]);
    }
}

fn a_killed_node_gives_back_its_frames_and_its_clients_move(setup: Setup) {
    let router = TestRouter::start(setup, "--idle-timeout off --max-nodes 2");
    let victim = router.echo("");
    let client = router.client();
    client.assert_echo(8);
    let survivor = router.echo("");
    router.wait_for("the first frame to be released", |status| status.frames.with_nodes == 0);
    freeze(&victim);
    router.deliver(&client, 50);
    assert_eq!(router.status().nodes[0].inbox_frames, 50);

    victim.signal(Signal::KILL);
    let status = router.wait_for("the frames", |status| status.nodes.len() == 1 && status.nodes_leaving == 0);
    assert_eq!(status.nodes[0].pid, survivor.pid());
    assert_eq!(status.frames.with_nodes, 0);
    assert_eq!(status.sessions.accepted, 0);
    assert_eq!(drops(&status), [("node_left", 50)]);

    client.assert_echo(8);
    let _in_the_same_slot = router.echo("");
    router.client().assert_echo(8);
}

fn a_port_is_the_kernels_except_while_a_node_serves_it(setup: Setup) {
    let port = free_udp_port();
    let router = TestRouter::start(setup, &format!("--port {port}"));
    let address = (router.server_ip(false), port).into();
    let client = router.client_of(address, 0);
    let bind = || router.on_server(|| UdpSocket::bind(address));

    let assert_kernel_delivers = |socket: &UdpSocket| {
        client.send(b"plain");
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        assert_eq!(socket.recv_from(&mut [0; 16]).unwrap(), (5, client.address()));
    };

    let socket = bind().unwrap();
    assert_kernel_delivers(&socket);
    let refusal = router.node().port(port).attach().unwrap_err().to_string();
    assert!(refusal.contains(&format!("another program has {address}")), "{refusal}");
    drop(socket);

    // A child that another test is starting may hold the closed socket for a moment.
    let (mut inbox, out) = wait_until("the port", || router.node().port(port).attach().ok()).unwrap();
    open_session(&client, &mut inbox, b"steered");
    assert!(bind().is_err());
    drop((inbox, out));

    assert_kernel_delivers(&wait_until("the port to be given back", || bind().ok()).unwrap());
    assert_eq!(router.status().packets.received, 1);
}

fn what_a_node_flushed_is_sent_after_it_has_gone(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");

    freeze(&router.process);
    out.accept(session).unwrap();
    for n in 0..100 {
        out.send(session, &[n]).unwrap();
    }
    drop((inbox, out));
    router.process.signal(Signal::CONT);
    for n in 0..100 {
        assert_eq!(client.recv(), [n]);
    }
}

fn a_stalled_node_loses_only_its_own_packets(setup: Setup) {
    let port = free_udp_port();
    let router = TestRouter::start(
        setup,
        &format!("--node-frames 256 --session-rate 100000 --port {port} --pending-timeout off"),
    );

    let (mut stalled, mut out) = router.attach();
    let _echo = router.echo(&format!("--port {port}"));
    let client = router.client();
    out.accept(open_session(&client, &mut stalled, b"hello")).unwrap();
    out.flush();
    router.wait_for("the accept", |status| status.sessions.accepted == 1);
    router.deliver(&client, 1000);
    let status = router.status();
    assert_eq!(status.nodes[0].inbox_frames, 256);
    assert_eq!(drops(&status), [("node_full", 744)]);

    let other = router.client_of_port(port);
    other.assert_echoes(0..500);
    events(&mut stalled, 256);
    client.send(b"resumed");
    assert!(matches!(&events(&mut stalled, 1)[..], [SessionEvent::Packet(_, _, payload)] if payload == b"resumed"));
}

fn a_flood_cannot_hold_a_node_in_the_receive_call(setup: Setup) {
    let router = TestRouter::start(setup, "--session-rate 10000000 --pending-timeout off");
    let (mut inbox, _out) = router.node().max_batch(50).attach().unwrap();
    let client = router.client();
    let enough = AtomicBool::new(false);
    let start = Instant::now();
    let mut largest = 0;

    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !enough.load(Ordering::Relaxed) && start.elapsed() < TEST_TIMEOUT {
                client.send(b"flood");
            }
        });
        router.wait_for("the inbox to overflow", |status| status.drops["node_full"] > 0);
        for _ in 0..20 {
            let batch = inbox.recv_until(start).unwrap();
            largest = largest.max(batch.iter().filter(|event| matches!(event, Event::Packet { .. })).count());
        }
        enough.store(true, Ordering::Relaxed);
    });
    assert_eq!(largest, 50);
}

fn a_session_over_its_rate_is_held_to_it(setup: Setup) {
    let router = TestRouter::start(setup, "--session-rate 20 --pending-timeout off");
    let _node = router.attach();
    let start = Instant::now();
    router.deliver(&router.client(), 2000);
    let status = router.status();
    let passed = status.nodes[0].packets_received;
    assert!((20..=21 + (20.0 * start.elapsed().as_secs_f64()) as u64).contains(&passed), "{passed}");
    assert_eq!(drops(&status), [("session_rate", 2000 - passed)]);
}

fn a_full_outbox_refuses_at_the_call_and_recovers(setup: Setup) {
    let router = TestRouter::start(setup, "--node-frames 64 --pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let late_client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    let late_session = open_session(&late_client, &mut inbox, b"hello");
    out.accept(session).unwrap();

    freeze(&router.process);
    let mut queued = 0_u8;
    while out.send(session, &[queued]).is_ok() {
        queued += 1;
    }
    assert_eq!(queued, 95);
    assert_eq!(out.send(session, b"x"), Err(SendError::Full));

    out.accept(late_session).unwrap();
    out.flush();
    router.process.signal(Signal::CONT);
    router.wait_for("the accept that came after the refusal", |status| status.sessions.accepted == 2);

    for n in 0..95 {
        assert_eq!(client.recv(), [n]);
    }
    wait_until("room in the outbox", || out.send(late_session, &[9; 500]).ok()).unwrap();
    out.flush();
    assert_eq!(late_client.recv(), [9; 500]);
}

fn the_default_holds_eight_nodes_that_each_read_once_a_tick(setup: Setup) {
    const PLAYERS: usize = 4;
    const PACKETS_A_TICK: u64 = 500;
    let ports = [(); 8].map(|()| free_udp_port());
    let allowed = ports.map(|port| format!("--port {port}")).join(" ");
    let router = TestRouter::start(setup, &format!("{allowed} --pending-timeout off"));
    let mut nodes = ports.map(|port| router.node().port(port).attach().unwrap());
    let clients = ports.map(|port| [(); PLAYERS].map(|()| router.client_of_port(port)));

    for ((inbox, out), clients) in nodes.iter_mut().zip(&clients) {
        for client in clients {
            out.accept(open_session(client, inbox, b"hello")).unwrap();
        }
        out.flush();
    }

    router.wait_for("the accepts", |status| status.sessions.accepted == 8 * PLAYERS as u32);
    for _tick in 0..2 {
        for client in clients.as_flattened().iter() {
            router.deliver(client, PACKETS_A_TICK);
        }
        for (inbox, _) in &mut nodes {
            let packets =
                inbox.try_recv().unwrap().iter().filter(|event| matches!(event, Event::Packet { .. })).count();
            assert_eq!(packets, PLAYERS * PACKETS_A_TICK as usize);
        }
    }
    assert_eq!(drops(&router.status()), []);
}

fn one_setting_sizes_the_router_for_64_nodes(setup: Setup) {
    let router = TestRouter::start(setup, "--max-nodes 64 --idle-timeout off");
    let _nodes: Vec<_> = (0..64).map(|_| router.echo("")).collect();
    let _clients = echoed_clients(&router, 128, 100);
    assert_eq!(router.status().nodes.iter().map(|node| node.sessions).collect::<Vec<_>>(), [2; 64]);
    let refusal = router.node().attach().unwrap_err().to_string();
    assert!(refusal.contains("all 64"), "{refusal}");
    assert!(refusal.contains("--max-nodes"), "{refusal}");
}
