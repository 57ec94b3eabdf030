//! One engine goes on with the session file of another.

use std::collections::BTreeSet;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use crate::harness::{Client, Event, Node, PORT, Router, for_seeds};

/// A session that is open when the old router stops.
struct OpenSession {
    client: Client,
    slot: usize,
    session: Address,
    is_accepted: bool,
}

/// The slot of the first node that has new events, and the last of those.
fn take_event(nodes: &mut [Node]) -> (usize, Event) {
    for (slot, node) in nodes.iter_mut().enumerate() {
        if let Some(event) = node.take().pop() {
            return (slot, event);
        }
    }
    panic!("no node has an event");
}

#[test]
fn sessions_keep_their_address_node_and_state_whatever_the_number_of_loops() {
    for_seeds(20, |random| {
        let mut router = || Router::with(|settings| settings.sizes.loops = random.u32(1..4));
        let mut old = router();
        let mut new = router();
        let mut nodes = [old.attach(0), old.attach(1)];
        let mut open = Vec::new();
        let mut used = BTreeSet::new();
        for number in 0..100 {
            let client = Client::of_any_family(number, random);
            let arrival = random.usize(..old.loops.len());
            old.loops[arrival].receive(client, b"hello");
            old.turn();
            old.turn();
            let (slot, event) = take_event(&mut nodes);
            used.insert(event.session);
            match random.u8(..3) {
                0 => nodes[slot].close(&event),
                1 => open.push(OpenSession { client, slot, session: event.session, is_accepted: false }),
                _ => {
                    nodes[slot].accept(&event);
                    open.push(OpenSession { client, slot, session: event.session, is_accepted: true });
                }
            }
            old.transmit();
        }

        let mut restored = new.engine.restore(&old.session_file(), |_, port| port == PORT, 0).unwrap();
        assert_eq!((restored.lost, new.sessions()), (0, old.sessions()));
        let by_node = [restored.by_node.remove(&0).unwrap(), restored.by_node.remove(&1).unwrap()];
        let mut nodes =
            [new.attach_restored(0, PORT, by_node[0].clone()), new.attach_restored(1, PORT, by_node[1].clone())];
        for (receive_loop, sessions) in new.loops.iter_mut().zip(&restored.by_loop) {
            receive_loop.ingress.adopt(sessions, 0);
        }
        assert_eq!(by_node.concat().len(), open.len());

        for OpenSession { client, slot, session, is_accepted } in open {
            new.receive(client, b"again");
            new.turn();
            let event = nodes[slot].take_one();
            assert_eq!((event.kind, event.session), (EventRecord::PACKET, session));
            let listed = by_node[slot].iter().find(|listed| listed.session == session.to_bits()).unwrap();
            assert_eq!((listed.lane as usize, listed.accepted), (event.lane, is_accepted.into()));
            nodes[slot].send(&event, b"reply");
            nodes[slot].close(&event);
            assert_eq!(new.transmit()[0].payload_for(client), b"reply");
        }

        // Enough to use every index again.
        for _ in 0..2000 {
            new.receive(Client::v4(1000), b"churn");
            new.turn();
            let (slot, event) = take_event(&mut nodes);
            assert!(used.insert(event.session), "{} was used before", event.session);
            nodes[slot].close(&event);
            new.transmit();
        }
    });
}

#[test]
fn what_does_not_fit_is_counted_and_a_departed_nodes_sessions_are_not() {
    let mut old = Router::new();
    let mut nodes = [old.attach_to(0, PORT), old.attach_to(1, PORT + 1)];
    for (number, slot) in (0..30).zip([0, 1].into_iter().cycle()) {
        old.connect(&mut nodes[usize::from(slot)], Client::v4(number).on_port(PORT + slot));
    }
    let new = Router::with(|settings| settings.sizes.max_sessions = 10);
    let restored = new.engine.restore(&old.session_file(), |slot, port| slot == 0 && port == PORT, 0).unwrap();
    assert_eq!((restored.lost, new.sessions()), (5, (0, 10)));
    assert!(Router::new().engine.restore(b"Nt64ses2", |_, port| port == PORT, 0).is_none());
}
