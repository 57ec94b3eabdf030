//! The rings and the descriptors. Whatever a node writes where it can, the router sends only from that node's area or its own
//! copies, and to its own client unless it sends first, serves its neighbour, and gets every frame back.
//!
//! An input is a list of steps, each of 16 bytes: what to do, where, and with which value.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::Duration;

use net64_abi::command::Command;
use net64_abi::record::SendRecord;
use net64_harness::{Client, Event, Node, Reply, Router};
use shm_ring::Ring;

const STEP_BYTES: usize = 16;
const NEIGHBOURS_PORT: u16 = 8000;
const KINDS: u8 = 9;

thread_local! {
    static ROUTER: RefCell<(Router, Node, Event)> = {
        let mut router = Router::with(|settings| settings.pool.idle_timeout = None);
        let mut neighbour = router.attach_to(0, NEIGHBOURS_PORT);
        let session = router.connect(&mut neighbour, Client::v4(0).on_port(NEIGHBOURS_PORT));
        RefCell::new((router, neighbour, session))
    };
}

pub fn examples() -> Vec<Vec<u8>> {
    let step =
        |kind: u8, place: u32, value: u64| [&[kind, 0, 0, 0][..], &place.to_le_bytes(), &value.to_le_bytes()].concat();
    let send = |payload: u64, len: u64| step(0, 0, payload | len << 32 | u64::from(SendRecord::SEND) << 48);
    let turn = || step(7, 0, 0);
    let command = |kind: u16, target: u32, len: u64| step(8, target << 8 | u32::from(kind) << 16, len);
    vec![
        [
            command(Command::MESSAGE, 0, 9000),
            command(Command::FENCE, 1, 0),
            turn(),
            step(5, 0, 0),
            command(Command::OFFER, 0, 8),
            turn(),
        ]
        .concat(),
        [command(Command::SEND_FIRST, 0, 30), command(Command::CONFIRM, 0, 0), command(Command::MESSAGE, 2, 5), turn()]
            .concat(),
        [send(4096, 64), send(2040, 1400), turn(), step(5, 0, 0), step(6, 0, 1), turn()].concat(),
        [step(5, 0, 0), step(2, 2, 0), step(4, 512, 1), send(8192, 9000), turn()].concat(),
        [send(100, 0), step(3, 64, 0), step(3, 70, 0), turn()].concat(),
    ]
}

/// Returns whether the node was still served at the end.
pub fn check(input: &[u8]) -> bool {
    ROUTER.with_borrow_mut(|(router, neighbour, theirs)| {
        let (mut node, client) = (router.attach(1), Client::v4(0));
        let master = Client::v4(1);
        let (layout, ours) = (*router.engine.layout(), router.connect(&mut node, client));
        let mut sibling = router.attach(2);
        for step in input.as_chunks::<STEP_BYTES>().0.iter().take(64) {
            let [[kind, ..], place, low, high] = bytemuck::cast::<_, [[u8; 4]; 4]>(*step);
            let (place, value) = (u32::from_le_bytes(place), u64::from_le_bytes(bytemuck::cast([low, high])));
            let words = node.segment.atomic_u64_slice(0, node.segment.len() / 8).unwrap();
            let word = &words[place as usize % words.len()];
            match kind % KINDS {
                0 => {
                    let session = [ours.session.to_bits(), theirs.session.to_bits(), value][place as usize % 3];
                    node.try_push_record(bytemuck::cast([session, value]));
                }
                1 => node.try_push_entry(place),
                2 => word.store(value, Ordering::Relaxed),
                3 => _ = word.fetch_add(value, Ordering::Relaxed),
                4 => _ = node.send_area.write(place % node.send_area.len(), value),
                5 => router.receive(client, b"more"),
                6 => node.released(0).store(value % 8, Ordering::Release),
                8 => {
                    let [session, target, kind, _] = place.to_le_bytes().map(usize::from);
                    node.try_push_command(
                        0,
                        Command {
                            session: [ours.session.to_bits(), theirs.session.to_bits(), value][session % 3],
                            node: [neighbour.welcome.address, sibling.welcome.address, node.welcome.address, value]
                                [target % 4],
                            number: value >> 32,
                            barriers: value >> 62,
                            peer_ip: master.flow().peer_ip.0,
                            peer_port: master.address.port(),
                            len: value as u16,
                            kind: kind as u16,
                            detail: (value >> 16) as u16,
                            unused: [0; _],
                        },
                    );
                }
                _ => {
                    router.loops[0].egress.arm_doorbells();
                    router.pass(Duration::from_millis(1));
                    for reply in router.transmit() {
                        let (span, area) = (reply.span(), layout.send_area(1)..layout.send_area(2));
                        let is_own = area.start <= span.offset && span.offset + span.len <= area.end;
                        assert!(is_own || span.offset + span.len <= layout.receive_bytes, "{span:?} was sent");
                        let flows = [client.flow(), master.flow()];
                        assert!(!matches!(reply, Reply::Datagram { datagram, .. } if !flows.contains(&datagram.flow)));
                    }
                }
            }
        }
        // Its leaving runs the commands that are left, and its letters must be read before its slot is free.
        let each = &mut router.loops[0];
        each.ingress.withdraw(1, &mut each.link, each.now);
        while [&mut *neighbour, &mut sibling].map(|reader| (router.turn(), reader.take().len()).1) != [0, 0] {}
        router.remove(2);
        router.transmit();
        open_whatever_is_left(&node);

        let their_client = client.on_port(NEIGHBOURS_PORT);
        assert_eq!(router.open(neighbour, their_client).session, theirs.session);
        neighbour.send(theirs, b"unharmed");
        let replies = router.transmit();
        assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.payload_for(their_client))), [b"unharmed"]);

        let each = &mut router.loops[0];
        let reports = [std::mem::take(&mut each.corrupt), std::mem::take(&mut each.link.corrupt)].concat();
        assert!(reports.iter().all(|&slot| slot == 1));
        router.remove(1);
        assert_eq!(router.sessions(), (0, 1));
        router.assert_all_buffers_are_free();
        reports.is_empty()
    })
}

/// The router never reads a ring's header again. A user of `shm-ring` who opens one does.
fn open_whatever_is_left(node: &Node) {
    let Ok(ring) = Ring::open_in(&node.segment, net64_abi::lane::FIRST_LANE + net64_abi::lane::INBOX) else { return };
    assert!(ring.capacity() * size_of::<u64>() < node.segment.len());
    _ = ring.take_over_consumer().pop_batch(&mut [0; 32]);
    _ = ring.take_over_producer().push_batch_quietly(&[0; 32]);
}
