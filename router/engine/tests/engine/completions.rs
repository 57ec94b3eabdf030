//! A node is told that it may use its bytes again only when nothing will read them, and then always.

use std::collections::VecDeque;

use net64_abi::packet::Span;

use crate::harness::{Client, Event, Node, Reply, Router, for_seeds};

struct Sender {
    node: Node,
    client: Client,
    session: Event,
    /// How many entries it has pushed.
    pushed: u64,
    /// Sends that have not left yet: the entry's number, and where its payload ends in the frame memory.
    in_use: VecDeque<(u64, u32)>,
}

fn senders(router: &mut Router) -> [Sender; 2] {
    [0, 1].map(|slot| {
        let (mut node, client) = (router.attach(slot), Client::v4(slot.into()));
        Sender { session: router.connect(&mut node, client), node, client, pushed: 1, in_use: VecDeque::new() }
    })
}

/// Checks each reply that has left against the entry that asked for it.
fn note_departures(senders: &mut [Sender], replies: impl IntoIterator<Item = Reply>) {
    for reply in replies {
        let Span { offset, len } = reply.span();
        let find = |sender: &Sender| sender.in_use.iter().position(|&(_, end)| end == offset + len);
        let (position, sender) = senders.iter_mut().find_map(|it| Some((find(it)?, it))).expect("sent only once");
        let (number, _) = sender.in_use.remove(position).unwrap();
        assert_eq!(reply.payload_for(sender.client)[..8], number.to_le_bytes());
    }
}

#[test]
fn completed_never_passes_an_entry_in_use() {
    for_seeds(20, |random| {
        let mut router = Router::new();
        let mut senders = senders(&mut router);
        router.loops[0].link.capacity = random.usize(1..40);
        let mut reported = [0; 2];
        for _ in 0..3000 {
            let (each, slot) = (&mut router.loops[0], random.usize(..2));
            let sender = &mut senders[slot];
            match random.u8(..10) {
                0..4 if sender.pushed - sender.node.completed(0) < 100 => {
                    if random.u8(..6) == 0 {
                        sender.node.accept(&sender.session);
                    } else {
                        // A quarter are over the MTU.
                        let mut payload = sender.pushed.to_le_bytes().to_vec();
                        payload.resize(random.usize(8..1960), 0);
                        let area = router.engine.layout().send_area(slot as u16);
                        let end = area + sender.node.send(&sender.session, &payload) + payload.len() as u32;
                        sender.in_use.push_back((sender.pushed, end));
                    }
                    sender.pushed += 1;
                }
                4..8 if !each.link.on_wire.is_empty() => each.complete(random.usize(..each.link.on_wire.len())),
                _ => {
                    each.link.socket_room = random.usize(..2);
                    each.egress.send(&mut each.link);
                    each.egress.report_completed();
                }
            }
            note_departures(&mut senders, each.link.sent.drain(..));
            for (sender, reported) in senders.iter().zip(&mut reported) {
                let first_in_use = sender.in_use.front().map_or(sender.pushed, |&(number, _)| number);
                assert!((*reported..=first_in_use).contains(&sender.node.completed(0)));
                *reported = sender.node.completed(0);
            }
        }
        let link = &mut router.loops[0].link;
        (link.capacity, link.socket_room) = (usize::MAX, usize::MAX);
        note_departures(&mut senders, router.transmit());
        assert!(senders.iter().all(|it| it.in_use.is_empty() && it.node.completed(0) == it.pushed));
    });
}

#[test]
fn a_withdrawn_node_is_on_the_wire_until_its_last_packet_completes() {
    let mut router = Router::new();
    let [mut sender, _] = senders(&mut router);
    (0..3).for_each(|_| _ = sender.node.send(&sender.session, b""));
    let each = &mut router.loops[0];
    each.egress.send(&mut each.link);
    each.egress.withdraw(0);
    for position in [2, 0, 0] {
        assert!(each.egress.has_in_flight(0) && !each.egress.has_in_flight(1));
        each.complete(position);
    }
    assert!(!each.egress.has_in_flight(0));
}

#[test]
fn nodes_take_turns_at_a_link_that_is_short_of_room() {
    let mut router = Router::new();
    let mut senders = senders(&mut router);
    for sender in &mut senders {
        (0..100).for_each(|_| _ = sender.node.send(&sender.session, b""));
    }
    let each = &mut router.loops[0];
    each.link.capacity = 5;
    for _ in 0..10 {
        assert!(each.egress.has_work(&each.link) && each.egress.send(&mut each.link));
        assert!(!each.egress.has_work(&each.link), "a full link is nothing to spin on");
        each.complete_all();
    }
    assert_eq!(senders.map(|sender| sender.node.completed(0) - 1), [25, 25]);
}

#[test]
fn a_full_socket_holds_up_only_the_node_that_needs_it() {
    let mut router = Router::new();
    let [mut blocked, mut free] = senders(&mut router);
    router.loops[0].link.socket_room = 0;
    blocked.node.send(&blocked.session, &[1; 2000]);
    assert_eq!(router.transmit(), []);
    assert!(router.loops[0].egress.has_unsent());
    blocked.node.send(&blocked.session, b"behind");
    free.node.send(&free.session, b"past");
    let [sent] = router.transmit().try_into().unwrap();
    assert_eq!(sent.payload_for(free.client), b"past");

    router.loops[0].link.socket_room = 1;
    let lengths: Vec<_> = router.transmit().iter().map(|sent| sent.payload_for(blocked.client).len()).collect();
    assert_eq!(lengths, [2000, 6]);
}
