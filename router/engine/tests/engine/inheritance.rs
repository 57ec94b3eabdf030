//! The sessions of a node that leaves a pool which inherits.

use std::collections::BTreeSet;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use crate::harness::{Client, Node, PORT, QUOTA, Router, SWEEP};

#[test]
fn accepted_sessions_are_spread_over_the_nodes_that_would_get_new_ones() {
    let mut router = Router::with(|settings| {
        settings.pool.inherit = true;
        settings.sizes.max_nodes = 5;
    });
    let mut leaving = router.attach(0);
    let sessions: Vec<_> = (0..10).map(|n| router.connect(&mut leaving, Client::v4(n))).collect();
    router.open(&mut leaving, Client::v4(10));
    let mut new_owners = [router.attach(1), router.attach(2)];
    let mut others = [router.attach(3), router.attach_to(4, PORT + 1)];
    router.loops[0].ingress.set_draining(3, true);
    router.remove(0);
    router.turn();

    assert!(others.iter_mut().all(|node| node.take().is_empty()));
    for new_owner in &mut new_owners {
        let told = new_owner.take();
        assert_eq!(told.len(), 5);
        for event in told {
            let number =
                sessions.iter().position(|old| (old.session, old.peer) == (event.session, event.peer)).unwrap();
            let client = Client::v4(number as u32);
            assert_eq!(
                (event.kind, router.open(new_owner, client).kind),
                (EventRecord::INHERITED, EventRecord::PACKET)
            );
            new_owner.send(&event, &[0; 1000]);
            assert_eq!(router.transmit()[0].payload_for(client), [0; 1000]);
        }
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 10), vec![]));

    router.remove(1);
    router.remove(2);
    router.turn();
    assert_eq!(others[0].take().len(), 10, "a draining node is better than none");
    router.remove(3);
    assert_eq!(router.sessions(), (0, 0), "with no new owner they close");
    router.assert_all_buffers_are_free();
}

#[test]
fn a_new_owner_with_a_full_inbox_hears_of_every_session_before_its_packets() {
    let mut router = Router::with(|settings| settings.pool.inherit = true);
    let mut leaving = router.attach(0);
    let clients = || (0..4 * QUOTA).map(Client::v4);
    let sessions: BTreeSet<_> = clients().map(|client| router.connect(&mut leaving, client).session).collect();
    let mut new_owner = router.attach(1);
    router.remove(0);

    let mut told = BTreeSet::new();
    for round in 0..6 {
        if round < 2 {
            for client in clients().rev().take(20) {
                router.receive(client, b"early");
            }
        }
        router.pass(SWEEP / 16);
        for event in new_owner.take() {
            assert_eq!(told.insert(event.session), event.kind == EventRecord::INHERITED, "{event:?}");
        }
    }
    assert_eq!(told, sessions);
}

/// More sessions than a node's quota lets it be told of at once.
const MANY: u32 = 4 * QUOTA;

/// A router whose node in slot 0 has [`MANY`] accepted sessions, which never fall idle. Returns their addresses too.
fn router_with_many_sessions() -> (Router, BTreeSet<Address>) {
    let mut router = Router::with(|settings| {
        settings.pool.inherit = true;
        settings.pool.idle_timeout = None;
    });
    let mut node = router.attach(0);
    let sessions = (0..MANY).map(|n| router.connect(&mut node, Client::v4(n)).session).collect();
    (router, sessions)
}

/// Has a node read for as long as events come, and returns the sessions that it is told it has inherited.
///
/// Any other event fails the test, and so does a session that the node is told of twice.
#[track_caller]
fn read_inherited(router: &mut Router, node: &mut Node) -> BTreeSet<Address> {
    let mut told = BTreeSet::new();
    loop {
        router.pass(SWEEP);
        let events = node.take();
        if events.is_empty() {
            return told;
        }
        for event in events {
            assert_eq!(event.kind, EventRecord::INHERITED, "{event:?}");
            assert!(told.insert(event.session), "told twice: {event:?}");
        }
    }
}

#[test]
fn a_new_owner_that_has_no_room_for_a_long_time_is_told_of_each_session_once() {
    let (mut router, sessions) = router_with_many_sessions();
    let mut new_owner = router.attach(1);
    router.remove(0);
    router.pass(60 * SWEEP);
    assert!(router.engine.is_stalled(1));
    assert_eq!(router.loops[0].ingress.usage_of(1).buffers, QUOTA);

    assert_eq!(read_inherited(&mut router, &mut new_owner), sessions);
    assert_eq!((router.sessions(), router.drops()), ((0, MANY), vec![]));
    router.assert_all_buffers_are_free();
}

#[test]
fn a_new_owner_that_leaves_before_it_is_told_passes_every_session_on() {
    let (mut router, sessions) = router_with_many_sessions();
    let _never_reads = router.attach(1);
    router.remove(0);
    router.pass(60 * SWEEP);

    let mut last_owner = router.attach(2);
    router.remove(1);
    let mut in_same_slot = router.attach(1);
    router.pass(60 * SWEEP);

    assert_eq!(read_inherited(&mut router, &mut last_owner), sessions);
    assert_eq!(in_same_slot.take(), []);
    assert_eq!((router.sessions(), router.engine.sessions_of(2)), ((0, MANY), MANY));
    router.assert_all_buffers_are_free();
}

#[test]
fn a_new_owner_hears_nothing_of_sessions_that_are_kicked_before_it_is_told() {
    let (mut router, sessions) = router_with_many_sessions();
    let mut new_owner = router.attach(1);
    router.remove(0);
    router.pass(60 * SWEEP);
    let told: BTreeSet<_> = new_owner.read().iter().map(|event| event.session).collect();
    assert_eq!(told.len(), QUOTA as usize);

    let untold = &sessions - &told;
    let kicked: BTreeSet<_> = untold.iter().copied().step_by(3).collect();
    let receive_loop = &mut router.loops[0];
    for &session in &kicked {
        assert!(receive_loop.ingress.kick(session, receive_loop.now));
    }
    router.pass(10 * SWEEP);
    new_owner.release();

    assert_eq!(read_inherited(&mut router, &mut new_owner), &untold - &kicked);
    assert_eq!(router.sessions(), (0, MANY - kicked.len() as u32));
    router.assert_all_buffers_are_free();
}
