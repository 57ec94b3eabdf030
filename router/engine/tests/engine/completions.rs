//! A node is told that it may use its bytes again only when nothing will read them, and then always.

use std::collections::VecDeque;

use net64_abi::packet::Span;
use net64_engine::NodeSlot;

use crate::harness::{Client, Event, Node, Reply, Router, for_seeds};

struct Sender {
    node: Node,
    client: Client,
    session: Event,
    /// How many entries the node has pushed.
    pushed: u64,
    /// The sends that have not left yet, oldest first.
    in_use: VecDeque<PendingSend>,
}

struct PendingSend {
    /// The number of the send's entry in the outbox.
    number: u64,
    /// Where the send's payload ends in the frame memory.
    end: u32,
}

impl Sender {
    fn new(router: &mut Router, slot: NodeSlot) -> Self {
        let mut node = router.attach(slot);
        let client = Client::v4(slot.into());
        let session = router.connect_leased(&mut node, client);
        let pushed = node.completed(0);
        Self { node, client, session, pushed, in_use: VecDeque::new() }
    }

    /// Forgets the send whose payload ends here, and returns its number.
    fn take_send(&mut self, end: u32) -> Option<u64> {
        let position = self.in_use.iter().position(|send| send.end == end)?;
        Some(self.in_use.remove(position)?.number)
    }
}

fn senders(router: &mut Router) -> [Sender; 2] {
    [Sender::new(router, 0), Sender::new(router, 1)]
}

/// Checks each reply that has left against the entry that asked for it.
fn check_replies(senders: &mut [Sender], replies: impl IntoIterator<Item = Reply>) {
    for reply in replies {
        let Span { offset, len } = reply.span();
        let found = senders.iter_mut().find_map(|sender| Some((sender.take_send(offset + len)?, sender.client)));
        let (number, client) = found.expect("sent only once");
        assert_eq!(reply.payload_for(client)[..8], number.to_le_bytes());
    }
}

#[test]
fn completed_never_passes_an_entry_in_use() {
    for_seeds(20, |random| {
        let mut router = Router::new();
        let mut senders = senders(&mut router);
        router.loops[0].backend.capacity = random.usize(1..40);
        let mut reported = [0; 2];
        for _ in 0..3000 {
            let receive_loop = &mut router.loops[0];
            let slot = random.usize(..2);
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
                        sender.in_use.push_back(PendingSend { number: sender.pushed, end });
                    }
                    sender.pushed += 1;
                }
                4..8 if !receive_loop.backend.in_flight.is_empty() => {
                    receive_loop.complete(random.usize(..receive_loop.backend.in_flight.len()));
                }
                _ => {
                    receive_loop.backend.socket_room = random.usize(..2);
                    receive_loop.egress.send(&mut receive_loop.backend);
                    receive_loop.egress.report_completed();
                }
            }

            check_replies(&mut senders, receive_loop.backend.sent.drain(..));
            for (sender, reported) in senders.iter().zip(&mut reported) {
                let first_in_use = sender.in_use.front().map_or(sender.pushed, |send| send.number);
                assert!((*reported..=first_in_use).contains(&sender.node.completed(0)));
                *reported = sender.node.completed(0);
            }
        }

        let backend = &mut router.loops[0].backend;
        backend.capacity = usize::MAX;
        backend.socket_room = usize::MAX;
        check_replies(&mut senders, router.transmit());
        for sender in &senders {
            assert!(sender.in_use.is_empty());
            assert_eq!(sender.node.completed(0), sender.pushed);
        }
    });
}

#[test]
fn a_withdrawn_node_has_packets_in_flight_until_its_last_one_completes() {
    let mut router = Router::new();
    let [mut sender, _] = senders(&mut router);
    for _ in 0..3 {
        sender.node.send(&sender.session, b"");
    }
    let receive_loop = &mut router.loops[0];
    receive_loop.egress.send(&mut receive_loop.backend);
    receive_loop.egress.withdraw(0);
    for position in [2, 0, 0] {
        assert!(receive_loop.egress.has_in_flight(0) && !receive_loop.egress.has_in_flight(1));
        receive_loop.complete(position);
    }
    assert!(!receive_loop.egress.has_in_flight(0));
}

#[test]
fn nodes_take_turns_at_a_device_that_is_short_of_room() {
    let mut router = Router::new();
    let mut senders = senders(&mut router);
    for sender in &mut senders {
        for _ in 0..100 {
            sender.node.send(&sender.session, b"");
        }
    }
    let receive_loop = &mut router.loops[0];
    receive_loop.backend.capacity = 5;
    for _ in 0..10 {
        assert!(receive_loop.egress.has_work(&receive_loop.backend));
        assert!(receive_loop.egress.send(&mut receive_loop.backend));
        assert!(!receive_loop.egress.has_work(&receive_loop.backend), "a full device is nothing to spin on");
        receive_loop.complete_all();
    }
    assert_eq!(senders.map(|sender| sender.node.completed(0) - sender.pushed), [25, 25]);
}

#[test]
fn an_idle_outbox_is_left_alone_until_its_node_rings_and_still_hears_of_its_completions() {
    let mut router = Router::new();
    let [mut early, mut late] = senders(&mut router);
    let receive_loop = &mut router.loops[0];
    early.node.send(&early.session, b"before the arming");
    receive_loop.egress.arm_doorbells();
    late.node.send(&late.session, b"after it");
    assert!(receive_loop.egress.send(&mut receive_loop.backend));
    assert_eq!([0, 1].map(|node| receive_loop.egress.backlog_of(node)), [0, 1]);
    assert!(!receive_loop.egress.has_work(&receive_loop.backend));

    receive_loop.egress.watch(1);
    assert!(receive_loop.egress.send(&mut receive_loop.backend));
    receive_loop.egress.arm_doorbells();
    receive_loop.complete_all();
    assert_eq!([early, late].map(|sender| sender.node.completed(0) - sender.pushed), [1, 1]);
}

#[test]
fn a_full_socket_holds_up_only_the_node_that_needs_it() {
    let mut router = Router::new();
    let [mut blocked, mut free] = senders(&mut router);
    router.loops[0].backend.socket_room = 0;
    blocked.node.send(&blocked.session, &[1; 2000]);
    assert_eq!(router.transmit(), []);
    assert!(router.loops[0].egress.has_unsent());
    blocked.node.send(&blocked.session, b"behind");
    free.node.send(&free.session, b"past");
    let [sent] = router.transmit().try_into().unwrap();
    assert_eq!(sent.payload_for(free.client), b"past");

    router.loops[0].backend.socket_room = 1;
    let lengths: Vec<_> = router.transmit().iter().map(|sent| sent.payload_for(blocked.client).len()).collect();
    assert_eq!(lengths, [2000, 6]);
}
