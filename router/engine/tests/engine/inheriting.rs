//! The sessions of a node that leaves a pool which inherits.

use std::collections::BTreeSet;

use net64_abi::record::EventRecord;

use crate::harness::{Client, PORT, QUOTA, Router, SWEEP};

#[test]
fn accepted_sessions_are_spread_over_the_nodes_that_would_get_new_ones() {
    let mut router = Router::with(|settings| (settings.pool.inherit, settings.sizes.max_nodes) = (true, 5));
    let mut leaver = router.attach(0);
    let sessions: Vec<_> = (0..10).map(|n| router.connect(&mut leaver, Client::v4(n))).collect();
    router.open(&mut leaver, Client::v4(10));
    let mut heirs = [1, 2].map(|slot| router.attach(slot));
    let mut others = [router.attach(3), router.attach_to(4, PORT + 1)];
    router.loops[0].ingress.set_draining(3, true);
    router.remove(0);
    router.turn();

    assert!(others.iter_mut().all(|node| node.take().is_empty()));
    for heir in &mut heirs {
        let told = heir.take();
        assert_eq!(told.len(), 5);
        for event in told {
            let number =
                sessions.iter().position(|old| (old.session, old.peer) == (event.session, event.peer)).unwrap();
            let client = Client::v4(number as u32);
            assert_eq!((event.kind, router.open(heir, client).kind), (EventRecord::INHERITED, EventRecord::PACKET));
            heir.send(&event, &[0; 1000]);
            assert_eq!(router.transmit()[0].payload_for(client), [0; 1000]);
        }
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 10), vec![]));
    router.remove(1);
    router.remove(2);
    router.turn();
    assert_eq!(others[0].take().len(), 10, "a draining node is better than none");
    router.remove(3);
    assert_eq!(router.sessions(), (0, 0), "with no heir they close");
    router.assert_all_buffers_are_free();
}

#[test]
fn an_heir_with_a_full_inbox_hears_of_every_session_before_its_packets() {
    let mut router = Router::with(|settings| settings.pool.inherit = true);
    let (mut leaver, clients) = (router.attach(0), || (0..4 * QUOTA).map(Client::v4));
    let sessions: BTreeSet<_> = clients().map(|client| router.connect(&mut leaver, client).session).collect();
    let mut heir = router.attach(1);
    router.remove(0);
    let mut told = BTreeSet::new();
    for round in 0..6 {
        clients().rev().take(if round < 2 { 20 } else { 0 }).for_each(|client| router.receive(client, b"early"));
        router.pass(SWEEP / 16);
        for event in heir.take() {
            assert_eq!(told.insert(event.session), event.kind == EventRecord::INHERITED, "{event:?}");
        }
    }
    assert_eq!(told, sessions);
}
