//! Sessions pass from one node to another.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use net64_e2e::{Client, NodeEvent, SetOnDrop, Setup, TestNode, TestRouter, drops, kill, on_every_backend, until};
use net64_node::{Event, Inbox, NodeId, Outbox, SendError, Session};

use crate::child::idle_node;

on_every_backend!(
    ten_thousand_hand_offs_under_traffic_lose_repeat_and_reorder_nothing,
    a_session_stays_if_its_target_refuses_dies_or_stalls,
);

/// Answers each numbered packet with how many of the session's there have been, and keeps passing its sessions on.
fn shard((mut inbox, mut out): (Inbox, Outbox), next: NodeId, hand_offs: &AtomicU64, is_over: &AtomicBool) {
    let mut counts = HashMap::<Session, u64>::new();
    while !is_over.load(Relaxed) {
        for event in &inbox.recv_until(Instant::now() + Duration::from_millis(20)).unwrap() {
            match event {
                Event::Opened { session, .. } => {
                    out.accept(session).unwrap();
                    counts.insert(session, 0);
                }
                Event::Packet { session, payload, .. } => {
                    let count = counts.get_mut(&session).expect("a packet before its state");
                    assert_eq!(payload, count.to_le_bytes());
                    out.send(session, payload).unwrap();
                    *count += 1;
                    assert!(matches!(
                        out.begin_hand_off(session, next),
                        Ok(()) | Err(SendError::InHandOff | SendError::Full)
                    ));
                }
                Event::Fenced { session, .. } => out.hand_off(session, &counts[&session].to_le_bytes()).unwrap(),
                Event::Offered { session, state, .. } => {
                    assert_eq!(counts.insert(session, u64::from_le_bytes(state.try_into().unwrap())), None);
                    out.accept(session).unwrap();
                }
                Event::HandedOff { session, .. } => {
                    counts.remove(&session).unwrap();
                    hand_offs.fetch_add(1, Relaxed);
                }
                Event::Stayed { .. } if is_over.load(Relaxed) => {}
                Event::NodeLeft { .. } | Event::Closed { .. } if is_over.load(Relaxed) => {}
                other => panic!("{other:?}"),
            }
        }
        out.flush();
    }
}

fn ten_thousand_hand_offs_under_traffic_lose_repeat_and_reorder_nothing(setup: Setup) {
    const IN_FLIGHT: u64 = 8;
    let router = TestRouter::start(setup, "--session-rate 1000000");
    let nodes = [(); 3].map(|()| router.attach());
    let ids = nodes.each_ref().map(|(_, out)| out.id());
    let clients: Vec<Client> = (0..32).map(|n| router.client_over(n % 2 == 1)).collect();
    let hand_offs = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);

    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        let hand_offs = &hand_offs;
        let is_over = &is_over;
        for (number, node) in nodes.into_iter().enumerate() {
            scope.spawn(move || shard(node, ids[(number + 1) % 3], hand_offs, is_over));
        }
        // Each client always has packets on their way, at every step of a hand-off.
        let send = |number: u64| {
            for client in &clients {
                client.send(&number.to_le_bytes());
            }
        };
        let expect = |number: u64| {
            for client in &clients {
                assert_eq!(client.recv(), number.to_le_bytes());
            }
        };
        for number in 0..IN_FLIGHT {
            send(number);
        }

        let mut next = 0;
        while hand_offs.load(Relaxed) < 10_000 {
            expect(next);
            send(next + IN_FLIGHT);
            next += 1;
        }
        for number in next..next + IN_FLIGHT {
            expect(number);
        }

        let status = router.status();
        assert_eq!(status.sessions.accepted, 32);
        assert_eq!(drops(&status), []);
        assert_eq!(status.nodes.iter().map(|node| node.sessions).sum::<u32>(), 32);
    });
}

/// Takes a hand-off as far as its offer, with a packet held.
fn offer(router: &TestRouter, source: &mut TestNode, session: Session, client: &Client, to: NodeId) {
    source.out.begin_hand_off(session, to).unwrap();
    source.expect(&["Fenced", &to.to_string()]);
    router.deliver(client, 1);
    source.out.send(session, b"last word").unwrap();
    source.out.hand_off(session, &[5; 16_000]).unwrap();
    assert_eq!(source.out.send(session, b""), Err(SendError::InHandOff));
    assert_eq!(source.out.hand_off(session, b""), Err(SendError::NotFenced));
    source.out.flush();
    assert_eq!(client.recv(), b"last word");
}

fn assert_stays(source: &mut TestNode, client: &Client, reason: &str) {
    source.expect(&["Stayed", reason]);
    let (session, _) = source.expect_packet(b"burst");
    source.reply(session, b"still here");
    assert_eq!(client.recv(), b"still here");
}

fn a_session_stays_if_its_target_refuses_dies_or_stalls(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let mut source = TestNode::named(&router, "source");
    let client = router.client();
    let session = source.admit(&client, b"");
    let from = source.out.id();
    let mut target = TestNode::named(&router, "target");

    offer(&router, &mut source, session, &client, target.out.id());
    assert_eq!(target.next_event(), NodeEvent::Offered(session, from, vec![5; 16_000]));
    assert_eq!(target.out.send(session, b"too soon"), Err(SendError::InHandOff));
    target.out.refuse(session);
    target.out.flush();
    assert_stays(&mut source, &client, "Refused");

    let doomed = idle_node(&router, "doomed");
    let to = source.out.find("doomed").unwrap();
    offer(&router, &mut source, session, &client, to);
    kill(&doomed);
    assert_stays(&mut source, &client, "NodeLeft");

    offer(&router, &mut source, session, &client, target.out.id());
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    router.take_over(&setup.flags("--stall-timeout 2s"));
    source.expect(&["Stayed", "RouterGone"]);
    source.expect_packet(b"burst");
    target.expect(&["Closed", "Recalled"]);
    // Both nodes move to the new router.
    assert_eq!(source.poll(Duration::ZERO), None);
    assert_eq!(target.poll(Duration::ZERO), None);

    offer(&router, &mut source, session, &client, target.out.id());
    assert_stays(&mut source, &client, "TimedOut");
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    target.expect(&["Closed", "Recalled"]);
    assert_eq!(
        router.wait_for("every frame to come back", |status| status.frames.with_nodes == 0).sessions.accepted,
        1
    );
}

#[test]
fn a_crash_of_the_router_leaves_a_session_with_exactly_one_node() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let mut source = TestNode::named(&router, "source");
    let client = router.client();
    let session = source.admit(&client, b"");
    let mut target = TestNode::named(&router, "target");

    offer(&router, &mut source, session, &client, target.out.id());
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    router.crash_and_restart(&Setup::Socket.flags(""));
    source.expect(&["Stayed", "RouterGone"]);
    target.expect(&["Closed", "RouterGone"]);

    offer(&router, &mut source, session, &client, target.out.id());
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    target.out.accept(session).unwrap();
    target.expect_packet(b"burst");
    source.expect(&["HandedOff"]);
    router.crash_and_restart(&Setup::Socket.flags(""));
    client.send(b"after");
    assert_eq!(target.expect_packet(b"after").0, session);
}

#[test]
fn an_offer_outlives_the_node_that_made_it() {
    let router = TestRouter::start(Setup::SocketThreads, "");
    let mut source = TestNode::named(&router, "source");
    let client = router.client();
    let session = source.admit(&client, b"");
    let mut target = TestNode::named(&router, "target");
    offer(&router, &mut source, session, &client, target.out.id());
    drop(source);
    router.wait_for("the source to leave", |status| status.nodes.len() == 1);
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    target.out.accept(session).unwrap();
    assert_eq!(target.expect_packet(b"burst").0, session);
    router.wait_for("every frame to come back", |status| status.frames.with_nodes == 0);
}

#[test]
fn a_hand_off_that_cannot_be_is_refused_at_the_call() {
    let other_port = net64_testbed::free_udp_port();
    let router = TestRouter::start(Setup::Socket, &format!("--port {other_port}"));
    let mut source = TestNode::named(&router, "source");
    let client = router.client();

    client.send(b"hello");
    source.expect(&["Opened"]);
    let (session, _) = source.expect_packet(b"hello");
    let target = TestNode::named(&router, "target");
    let outsider = TestNode::new(router.node().port(other_port));
    assert_eq!(source.out.begin_hand_off(session, target.out.id()), Err(SendError::NotAccepted));

    source.out.accept(session).unwrap();
    for nobody in [source.out.id(), outsider.out.id(), NodeId::from_bits(0), NodeId::from_bits(u64::MAX)] {
        assert_eq!(source.out.begin_hand_off(session, nobody), Err(SendError::NoSuchNode));
    }
    assert_eq!(source.out.hand_off(session, b""), Err(SendError::NotFenced));
    assert_eq!(source.out.begin_hand_off(Session::from_bits(1), target.out.id()), Err(SendError::Closed));
}

#[test]
fn a_hand_off_to_a_node_that_has_stopped_reading_fails_at_the_call_until_it_reads_again() {
    let router = TestRouter::start(Setup::SocketThreads, "--stall-timeout 500ms");
    let mut source = TestNode::named(&router, "source");
    let client = router.client();
    let session = source.admit(&client, b"");
    let mut target = TestNode::named(&router, "target");
    let to = target.out.id();

    // Nothing shows that an idle node has stopped, until it leaves an offer unread. The router may notice a moment after
    // that hand-off has timed out.
    until("the call to fail", || {
        let outcome = source.out.begin_hand_off(session, to);
        while outcome.is_ok() {
            match source.next_event() {
                NodeEvent::Other(event) if event.contains("Fenced") => _ = source.out.hand_off(session, b""),
                NodeEvent::Other(event) if event.contains("Stayed") => break,
                other => panic!("{other:?}"),
            }
        }
        outcome == Err(SendError::Stalled)
    });
    client.send(b"still served");
    source.expect_packet(b"still served");

    until("the call to succeed", || {
        while target.poll(Duration::ZERO).is_some() {}
        source.out.begin_hand_off(session, to).is_ok()
    });
}

/// Reads packets of one session, and checks that they have these numbers.
fn expect_numbered(node: &mut TestNode, numbers: std::ops::Range<u16>) {
    for number in numbers {
        assert!(matches!(node.next_event(), NodeEvent::Packet(_, _, payload) if payload[..2] == number.to_le_bytes()));
    }
}

/// Sends a numbered packet of this length, and waits until the router has it.
fn send_numbered(router: &TestRouter, client: &Client, number: u16, len: usize) {
    let before = router.status().packets.received;
    client.send(&[&number.to_le_bytes()[..], &vec![0; len]].concat());
    router.wait_for("a packet", |status| status.packets.received > before);
}

#[test]
fn a_hand_off_that_is_never_answered_ends_before_a_packet_is_lost() {
    for (packets, len) in [(200, 10), (40, 3000)] {
        let router = TestRouter::start(Setup::Socket, "--node-frames 256");
        let mut source = TestNode::named(&router, "source");
        let client = router.client();
        let session = source.admit(&client, b"");
        let target = TestNode::named(&router, "target");
        source.out.begin_hand_off(session, target.out.id()).unwrap();
        source.expect(&["Fenced"]);
        source.out.hand_off(session, b"").unwrap();
        source.out.flush();

        for number in 0..packets {
            send_numbered(&router, &client, number, len);
        }
        source.expect(&["Stayed", "TimedOut"]);
        expect_numbered(&mut source, 0..packets);
        assert_eq!(drops(&router.status()), []);
    }
}

#[test]
fn held_packets_wait_until_the_node_that_takes_them_has_room() {
    let router = TestRouter::start(Setup::Socket, "--node-frames 256");
    let mut source = TestNode::named(&router, "source");
    let client = router.client();
    let session = source.admit(&client, b"");
    let mut target = TestNode::named(&router, "target");
    let resident = router.client();
    target.admit(&resident, b"");

    source.out.begin_hand_off(session, target.out.id()).unwrap();
    source.expect(&["Fenced"]);
    source.out.hand_off(session, b"").unwrap();
    source.out.flush();
    assert!(matches!(target.next_event(), NodeEvent::Offered(..)));
    for number in 0..180 {
        send_numbered(&router, &resident, number, 0);
    }
    for number in 180..280 {
        send_numbered(&router, &client, number, 0);
    }
    target.out.accept(session).unwrap();
    target.reply(session, b"taken");
    assert_eq!(client.recv(), b"taken");

    expect_numbered(&mut target, 0..280);
    source.expect(&["HandedOff"]);
    assert_eq!(drops(&router.status()), []);
}
