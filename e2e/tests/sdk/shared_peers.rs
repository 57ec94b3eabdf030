//! Several nodes of a pool write to one peer, such as a master server.

use std::net::UdpSocket;
use std::time::Duration;

use net64_e2e::{NodeEvent, Setup, TestNode, TestRouter, drops, on_every_setup, recv_from};
use net64_node::Session;

on_every_setup!(every_heartbeat_leaves_and_each_answer_goes_to_the_node_that_asked);

/// Has a node send first to the master, and checks that the datagram arrives.
fn call(node: &mut TestNode, master: &UdpSocket) {
    node.out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
    node.expect(&["Connected"]);
    assert_eq!(recv_from(master).0, b"heartbeat");
}

/// Has the master send a datagram, which must be this node's next event. Returns its session.
fn answer(router: &TestRouter, master: &UdpSocket, node: &mut TestNode, payload: &[u8]) -> Session {
    master.send_to(payload, router.address()).unwrap();
    node.expect_packet(payload).0
}

fn every_heartbeat_leaves_and_each_answer_goes_to_the_node_that_asked(setup: Setup) {
    let flags = "--max-nodes 20 --node-frames 256";
    let mut router = TestRouter::start(setup, flags);
    // That is more nodes than the guard has room for in one flow's buckets.
    let mut nodes: Vec<_> = (0..20).map(|number| TestNode::named(&router, &format!("shard-{number}"))).collect();
    let master = router.unconnected_socket(false);

    let mut sessions = Vec::new();
    for node in &mut nodes {
        call(node, &master);
        sessions.push(answer(&router, &master, node, b"listed"));
        answer(&router, &master, node, b"and more");
    }

    for is_taken_over in [false, true] {
        if is_taken_over {
            router.take_over(&setup.flags(flags));
        }
        for (node, &session) in nodes.iter_mut().zip(&sessions).rev() {
            assert_eq!(node.poll(Duration::ZERO), None);
            node.reply(session, b"still here");
            assert_eq!(recv_from(&master).0, b"still here");
            for part in [b"noted", b"again"] {
                assert_eq!(answer(&router, &master, node, part), session);
            }
        }
    }
    assert_eq!(drops(&router.status()), []);

    // The first session's end leaves the others as they were.
    drop(nodes.remove(0));
    router.wait_for("its session to end", |status| status.sessions.accepted == 19);
    nodes[3].reply(sessions[4], b"last");
    assert_eq!(recv_from(&master).0, b"last");
    answer(&router, &master, &mut nodes[3], b"bye");
}

#[test]
fn a_late_answer_goes_to_the_node_that_asked_last_with_or_without_tokens() {
    for placement in ["least-load", "suffix:8"] {
        let router = TestRouter::start(Setup::SocketThreads, &format!("--idle-timeout 200ms --placement {placement}"));
        let mut nodes = ["idle", "first", "second"].map(|name| TestNode::named(&router, name));
        let masters: Vec<_> = (0..8).map(|_| router.unconnected_socket(false)).collect();
        for master in &masters {
            for node in &mut nodes[1..] {
                node.out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
                node.out.flush();
                assert_eq!(recv_from(master).0, b"heartbeat");
            }
        }
        router.wait_for("every session to end", |status| status.sessions.accepted == 0);

        for master in &masters {
            master.send_to(b"late", router.address()).unwrap();
            while !matches!(nodes[2].next_event(), NodeEvent::Packet(_, _, payload) if payload == b"late") {}
        }
    }
}

#[test]
fn a_datagram_to_another_nodes_player_leaves_and_takes_none_of_its_packets() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut owner = TestNode::named(&router, "owner");
    let player = router.client();
    player.send(b"hello");
    owner.expect(&["Opened"]);
    let (session, peer) = owner.expect_packet(b"hello");

    let mut other = TestNode::named(&router, "other");
    other.out.send_first(peer, b"stray").unwrap();
    other.expect(&["Connected"]);
    assert_eq!(player.recv(), b"stray");
    player.send(b"move");
    assert_eq!(owner.expect_packet(b"move").0, session);
}

#[test]
fn every_node_that_may_be_waiting_gets_an_answer() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut nodes = ["first", "second", "third"].map(|name| TestNode::named(&router, name));
    let master = router.unconnected_socket(false);
    call(&mut nodes[2], &master);
    let third = answer(&router, &master, &mut nodes[2], b"listed");

    // Nothing says which answer is whose, so the first node's two questions and the second's one make one round.
    call(&mut nodes[0], &master);
    call(&mut nodes[1], &master);
    nodes[0].out.send_first(master.local_addr().unwrap(), b"query").unwrap();
    nodes[0].out.flush();
    assert_eq!(recv_from(&master).0, b"query");
    for payload in [&b"one"[..], &[2; 5000], b"three", b"and more"] {
        answer(&router, &master, &mut nodes[0], payload);
        nodes[1].expect_packet(payload);
    }

    nodes[2].reply(third, b"still here");
    assert_eq!(recv_from(&master).0, b"still here");
    answer(&router, &master, &mut nodes[2], b"noted");
    assert_eq!(drops(&router.status()), []);
    for node in &mut nodes {
        assert_eq!(node.poll(Duration::ZERO), None);
    }
}

#[test]
fn an_answer_reaches_a_node_that_asked_while_it_had_the_peer_to_itself() {
    let router = TestRouter::start(Setup::Socket, "");
    let [mut first, mut second] = ["first", "second"].map(|name| TestNode::named(&router, name));
    let master = router.unconnected_socket(false);
    call(&mut first, &master);
    let session = answer(&router, &master, &mut first, b"listed");
    first.reply(session, b"query");
    assert_eq!(recv_from(&master).0, b"query");

    call(&mut second, &master);
    for payload in [b"one", b"two"] {
        answer(&router, &master, &mut first, payload);
        second.expect_packet(payload);
    }
}

#[test]
fn a_peer_is_no_stranger_to_xdp_when_its_first_session_has_ended() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "--source-budget 10");
    let [mut first, mut second] = ["first", "second"].map(|name| TestNode::named(&router, name));
    let master = router.unconnected_socket(false);
    call(&mut first, &master);
    call(&mut second, &master);
    drop(first);
    router.wait_for("its session to end", |status| status.sessions.accepted == 1);

    for _ in 0..200 {
        answer(&router, &master, &mut second, b"query");
    }
}
