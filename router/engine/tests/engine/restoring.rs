//! One engine goes on with the register of another.

use std::collections::BTreeSet;

use net64_abi::record::EventRecord;

use crate::harness::{Client, PORT, Router, for_seeds};

#[test]
fn sessions_keep_their_address_node_and_state_whatever_the_number_of_loops() {
    for_seeds(20, |random| {
        let mut router = || Router::with(|settings| settings.sizes.loops = random.u32(1..4));
        let (mut old, mut new) = (router(), router());
        let mut nodes = [0, 1].map(|slot| old.attach(slot));
        let (mut open, mut used) = (Vec::new(), BTreeSet::new());
        for number in 0..100 {
            let (client, arrival) =
                ([Client::v4, Client::v6][random.usize(..2)](number), random.usize(..old.loops.len()));
            old.loops[arrival].receive_frame(&client.frame(b"hello"));
            old.turn();
            old.turn();
            let (slot, event) = (0..2).find_map(|slot| Some((slot, nodes[slot].take().pop()?))).unwrap();
            used.insert(event.session);
            match random.u8(..3) {
                0 => nodes[slot].close(&event),
                1 => open.push((client, slot, event.session, 0)),
                _ => {
                    nodes[slot].accept(&event);
                    open.push((client, slot, event.session, 1));
                }
            }
            old.transmit();
        }

        let mut restored = new.engine.restore(&old.register(), |_| Some(PORT), 0).unwrap();
        assert_eq!((restored.lost, new.sessions()), (0, old.sessions()));
        let kept = [0, 1].map(|slot| restored.by_node.remove(&slot).unwrap());
        let mut nodes = [0, 1].map(|slot| new.attach_keeping(slot, PORT, kept[usize::from(slot)].clone()));
        new.loops.iter_mut().zip(&restored.by_loop).for_each(|(each, sessions)| each.ingress.adopt(sessions, 0));
        assert_eq!(kept.concat().len(), open.len());
        for (client, slot, session, accepted) in open {
            new.receive(client, b"again");
            new.turn();
            let event = nodes[slot].take_one();
            assert_eq!((event.kind, event.session), (EventRecord::PACKET, session));
            let listed = kept[slot].iter().find(|kept| kept.session == session.to_bits()).unwrap();
            assert_eq!((listed.lane as usize, listed.accepted), (event.lane, accepted));
            nodes[slot].send(&event, b"reply");
            nodes[slot].close(&event);
            assert_eq!(new.transmit()[0].payload_for(client), b"reply");
        }

        // Enough to use every index again.
        for _ in 0..2000 {
            new.receive(Client::v4(1000), b"churn");
            new.turn();
            let (slot, event) = (0..2).find_map(|slot| Some((slot, nodes[slot].take().pop()?))).unwrap();
            assert!(used.insert(event.session), "{} was used before", event.session);
            nodes[slot].close(&event);
            new.transmit();
        }
    });
}

#[test]
fn what_does_not_fit_is_counted_and_a_departed_nodes_sessions_are_not() {
    let mut old = Router::new();
    let mut nodes = [0, 1].map(|slot| old.attach_to(slot, PORT + slot));
    for (number, slot) in (0..30).zip([0, 1].into_iter().cycle()) {
        old.connect(&mut nodes[usize::from(slot)], Client::v4(number).on_port(PORT + slot));
    }
    let new = Router::with(|settings| settings.sizes.max_sessions = 10);
    let restored = new.engine.restore(&old.register(), |slot| (slot == 0).then_some(PORT), 0).unwrap();
    assert_eq!((restored.lost, new.sessions()), (5, (0, 10)));
    assert!(Router::new().engine.restore(b"Nt64ses2", |_| Some(PORT), 0).is_none());
}
