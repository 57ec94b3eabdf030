//! Which node gets a session, and what happens to it when nodes fill up or leave.

use std::time::Duration;

use net64_abi::record::EventRecord;
use net64_engine::DropReason::{NoLargeBuffer, NoNode, NodeFull, NodeLeft, NodeStalled};
use net64_engine::{Limit, Placement};

use crate::harness::{Client, PENDING_QUOTA, Router, TICK};

#[test]
fn sessions_go_to_the_least_loaded_node_and_stay_there() {
    let mut router = Router::new();
    let mut early = router.attach(1);
    for n in 0..10 {
        router.receive(Client::v4(n), b"");
    }
    let sessions = early.take();
    let mut left = router.attach(0);
    let mut right = router.attach(2);
    for n in 0..10 {
        router.receive(Client::v4(n), b"");
    }
    assert_eq!([left.take().len(), early.take().len(), right.take().len()], [0, 10, 0]);
    for n in 10..36 {
        router.receive(Client::v4(n), b"");
    }
    assert_eq!([left.take().len(), early.take().len(), right.take().len()], [12, 2, 12]);

    for session in &sessions[..5] {
        early.close(session);
    }
    router.transmit();
    for n in 36..41 {
        router.receive(Client::v4(n), b"");
    }
    assert_eq!([left.take().len(), early.take().len(), right.take().len()], [0, 5, 0]);
}

#[test]
fn a_node_gets_only_the_sessions_of_its_port() {
    let mut router = Router::new();
    let mut first = router.attach_to(0, 1000);
    let mut second = router.attach_to(1, 2000);
    for port in [1000, 2000, 3000] {
        for n in 0..3 {
            router.receive(Client::v4(n).on_port(port), &port.to_be_bytes());
        }
    }
    for (node, port) in [(&mut first, 1000_u16), (&mut second, 2000)] {
        let payloads: Vec<_> = node.take().into_iter().map(|event| event.payload).collect();
        assert_eq!(payloads, [port.to_be_bytes(); 3]);
    }
    assert_eq!((router.sessions(), router.drops()), ((6, 0), vec![(NoNode, 3)]));
}

#[test]
fn a_full_node_gets_no_new_sessions_until_it_catches_up() {
    let mut router = Router::new();
    let mut stalled = router.attach(0);
    let mut healthy = router.attach(1);
    for _ in 0..PENDING_QUOTA + 3 {
        router.receive(Client::v6(0), b"");
    }
    for n in 0..10 {
        assert_eq!(router.open(&mut healthy, Client::v4(n)).kind, EventRecord::OPENED);
    }
    assert_eq!(router.drops(), [(NodeFull, 3)]);
    assert_eq!(stalled.take().len(), PENDING_QUOTA as usize);
    assert_eq!(router.open(&mut stalled, Client::v4(10)).kind, EventRecord::OPENED);
}

#[test]
fn a_node_out_of_large_buffers_still_gets_small_packets() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    for _ in 0..2 {
        for _ in 0..40 {
            router.loops[0].receive_datagram(Client::v4(0).flow(), 0, &[1; 5000]);
        }
        router.receive(Client::v4(0), b"small");
        let events = node.take();
        assert_eq!((events.len(), &events[32].payload[..]), (33, &b"small"[..]));
        router.assert_all_buffers_are_free();
    }
    assert_eq!(router.drops(), [(NoLargeBuffer, 16)]);
}

#[test]
fn a_leaving_node_sends_its_last_replies_and_its_clients_move_on() {
    let mut router = Router::new();
    let mut leaving = router.attach(0);
    let mut staying = router.attach(1);
    let session = router.connect(&mut leaving, Client::v4(0));
    let bystander = router.connect(&mut staying, Client::v4(1));
    leaving.send(&session, b"goodbye");

    router.loops[0].ingress.withdraw(0, &mut (), 0);
    router.receive(Client::v4(0), b"");
    assert_eq!((leaving.take(), router.drops()), (vec![], vec![(NodeLeft, 1)]));
    assert!(!router.loops[0].egress.is_drained(0));
    assert_eq!(router.transmit()[0].payload_for(Client::v4(0)), b"goodbye");
    assert!(router.loops[0].egress.is_drained(0));

    router.loops[0].egress.withdraw(0);
    router.loops[0].ingress.end_sessions(0, 0);
    assert_eq!((router.sessions(), router.engine.sessions_of(0)), ((0, 1), 0));
    assert_eq!(router.open(&mut staying, Client::v4(0)).kind, EventRecord::OPENED);
    assert_eq!(router.open(&mut staying, Client::v4(1)).session, bystander.session);
}

#[test]
fn what_a_node_leaves_unread_or_unsent_is_counted() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    for _ in 0..3 {
        router.receive(Client::v4(0), b"unread");
    }
    router.loops[0].backend.socket_room = 0;
    node.send(&session, &[0; 2000]);
    router.transmit();
    node.send(&session, b"unsent");
    router.remove(0);
    assert_eq!(router.drops(), [(NodeLeft, 5)]);
    router.assert_all_buffers_are_free();
}

/// Lets time pass until the node in slot 0, which has a packet unread, has stalled.
fn stall(router: &mut Router) {
    while !router.engine.is_stalled(0) {
        router.pass(TICK);
    }
}

#[test]
fn a_stalled_node_gets_the_newcomers_that_no_other_can_take_while_it_has_room() {
    for placement in [Placement::LeastLoad, Placement::Hash] {
        let mut router = Router::with(|settings| settings.pool.placement = placement);
        let mut stalled = router.attach(0);
        router.receive(Client::v4(0), b"unread");
        stall(&mut router);

        let mut reading = router.attach(1);
        for number in 1..10 {
            router.open(&mut reading, Client::v4(number));
        }
        router.loops[0].ingress.set_draining(1, true);
        router.receive(Client::v4(10), b"newcomer");
        for _ in 2..PENDING_QUOTA {
            router.receive(Client::v4(10), b"again");
        }
        router.receive(Client::v4(11), b"no room");

        assert_eq!(stalled.take()[1].payload, b"newcomer");
        assert_eq!(router.drops(), [(NodeStalled, 1)]);
    }
}

#[test]
fn a_stall_timeout_that_the_operator_has_set_keeps_newcomers_from_the_only_node() {
    let mut router = Router::with(|settings| settings.pool.stall_timeout = Some(Limit::Hard(Duration::from_secs(1))));
    let _stalled = router.attach(0);
    router.receive(Client::v4(0), b"unread");
    stall(&mut router);
    router.receive(Client::v4(1), b"newcomer");
    assert_eq!(router.drops(), [(NodeStalled, 1)]);
}
