//! An isolated node sees only its own events, cannot change what is sent for it, and cannot use up what others need.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Zeroable;
use net64_abi::command::Command;
use net64_abi::packet::{Ip, MAX_PAYLOAD, Span};
use net64_abi::record::{EventRecord, MessageHeader, PacketInfo, SendRecord};
use net64_engine::DropReason;

use crate::harness::{Client, Event, Node, PENDING_QUOTA, PORT, QUOTA, Router, bytes_at, for_seeds, random_bytes};

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const OTHER_PORT: u16 = PORT + 1;

fn message(kind: u16, to: &Node) -> Command {
    Command { kind, node: to.welcome.address, number: 1, ..Zeroable::zeroed() }
}

fn send_first(node: &mut Node, to: Client) {
    let (peer_ip, peer_port) = (Ip::from(to.address.ip()).0, to.address.port());
    node.push_command(Command { kind: Command::SEND_FIRST, peer_ip, peer_port, ..Zeroable::zeroed() }, b"hello");
}

#[test]
fn an_own_area_gets_each_event_and_no_byte_of_what_its_frame_held_before() {
    const SECRET: u8 = 0xa5;
    let mut router = Router::new();
    let mut node = router.attach_isolated(0, PORT, ALICE);
    let mut sibling = router.attach_isolated(1, OTHER_PORT, ALICE);
    router.memory.write_bytes(0, &vec![SECRET; router.engine.layout().receive_bytes as usize]).unwrap();

    let client = Client::v4(0);
    let opened = router.connect(&mut node, client);

    router.loops[0].receive_datagram(client.flow(), 0, &[1; 5000]);
    sibling.push_command(message(Command::MESSAGE, &node), b"a message");
    send_first(&mut node, Client::v4(1));
    assert!(router.loops[0].ingress.kick(opened.session, 0));
    router.turn();

    let events = node.take();
    let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [EventRecord::PACKET, EventRecord::CLOSED, EventRecord::CONNECTED, EventRecord::MESSAGE]);
    for event in &events[..3] {
        let before_payload = size_of::<PacketInfo>() + size_of::<EventRecord>();
        let info: PacketInfo = node.receive_area.read(event.span.offset - before_payload as u32).unwrap();
        assert_eq!(Ip(info.local_ip), client.flow().local_ip);
    }
    assert_eq!(events[0].payload, [1; 5000]);
    assert_eq!(&events[3].payload[size_of::<MessageHeader>()..], b"a message");
    assert!(!bytes_at(node.receive_area, Span { offset: 0, len: node.receive_area.len() }).contains(&SECRET));
    router.assert_all_buffers_are_free();
}

#[test]
fn an_own_area_holds_a_whole_quota_of_any_sizes_and_changes_no_event_that_is_held() {
    for_seeds(12, |random| {
        let mut router = Router::new();
        let mut node = router.attach_isolated(0, PORT, ALICE);
        let client = Client::v4(0);
        router.connect(&mut node, client);

        let mut held = VecDeque::new();
        let mut released = 1;
        for _ in 0..1000 {
            let len = [0, random.usize(..200), 1900, 1900, random.usize(2000..16_000), MAX_PAYLOAD.into()];
            let payload = random_bytes(&mut random.fork(), random.choice(len).unwrap());
            router.loops[0].receive_datagram(client.flow(), 0, &payload);
            router.turn();
            for event in node.read() {
                assert!(event.payload == payload);
                held.push_back(event);
            }

            let count = if random.u8(..8) == 0 { random.usize(..=held.len().min(10)) } else { 0 };
            for Event { span, payload, .. } in held.drain(..count) {
                assert!(bytes_at(node.receive_area, span) == payload);
                released += 1;
            }
            node.released(0).store(released, Ordering::Release);
        }
        assert!(router.counters().drops(DropReason::NodeFull) > 0, "the quota was never reached");
        assert_eq!(router.loops[0].corrupt, []);
    });
}

#[test]
fn a_frame_that_is_in_flight_is_beyond_its_nodes_reach() {
    for client in Client::of_each_family() {
        let mut router = Router::new();
        let mut node = router.attach_isolated(0, PORT, ALICE);
        let session = router.connect_leased(&mut node, client);

        let payloads = [0, 1, 47, 48, 49, 300, 1400, 7, 1400, 1400].map(|len| vec![len as u8; len]);
        for _ in 0..3 {
            for payload in &payloads {
                node.send(&session, payload);
            }
            let first_loop = &mut router.loops[0];
            first_loop.egress.send(&mut first_loop.backend);
        }
        node.send_area.write_bytes(0, &vec![0xff; node.send_area.len() as usize]).unwrap();

        let replies = router.transmit();
        assert_eq!(replies.len(), 3 * payloads.len());
        for (reply, payload) in replies.iter().zip(payloads.iter().cycle()) {
            assert!(reply.is_frame());
            assert_eq!(reply.payload_for(client), payload);
        }
    }
}

#[test]
fn a_payload_beyond_the_send_area_is_not_copied() {
    let mut router = Router::new();
    let mut node = router.attach_isolated(0, PORT, ALICE);
    let session = router.connect_leased(&mut node, Client::v4(0)).session.to_bits();

    node.push_record(0, SendRecord { session, payload: node.send_area.len() - 10, len: 50, kind: SendRecord::SEND });
    assert_eq!(router.transmit(), []);
    assert_eq!(router.loops[0].backend.corrupt, [0]);
}

#[test]
fn messages_stay_within_a_user_or_a_pool_and_only_a_trusted_node_speaks_as_a_gateway() {
    let mut router = Router::with(|settings| settings.sizes.max_nodes = 4);
    let mut sender = router.attach_isolated(0, PORT, ALICE);
    let mut in_pool = router.attach_to(1, PORT);
    let mut apart = [router.attach_to(2, OTHER_PORT), router.attach_isolated(3, OTHER_PORT + 1, BOB)];

    for kind in [Command::MESSAGE, Command::UNRELIABLE_MESSAGE] {
        for recipient in &apart {
            sender.push_command(message(kind, recipient), b"out of reach");
        }
        sender.push_command(Command { detail: EventRecord::WRAPPED, ..message(kind, &in_pool) }, b"a notice");
        sender.push_command(message(kind, &in_pool), b"a message");
        in_pool.push_command(Command { detail: EventRecord::WRAPPED, ..message(kind, &sender) }, b"a notice");
        router.turn();

        assert!(in_pool.take_one().payload.ends_with(b"a message"));
        assert!(sender.take_one().payload.ends_with(b"a notice"));
        assert!(apart.iter_mut().all(|node| node.take().is_empty()));
    }
    assert_eq!(router.drops(), [(DropReason::NotAllowed, 6)]);
}

#[test]
fn messages_of_another_user_leave_room_for_players() {
    let mut router = Router::new();
    let mut victim = router.attach_isolated(0, PORT, BOB);
    let player = Client::v4(0);
    router.connect(&mut victim, player);

    let mut sender = router.attach_isolated(1, PORT, ALICE);
    for kind in [Command::UNRELIABLE_MESSAGE, Command::MESSAGE] {
        for _ in 0..QUOTA {
            sender.push_command(message(kind, &victim), b"noise");
        }
    }
    router.turn();
    assert_eq!(sender.commands_completed(), 16, "packets wait for only a few of an isolated node's commands");
    for _ in 0..2 * QUOTA / 16 {
        router.turn();
    }
    assert_eq!(victim.read().len(), PENDING_QUOTA as usize);

    router.receive(player, b"input");
    assert_eq!(victim.take_one().payload, b"input");
}

#[test]
fn large_messages_of_another_user_leave_large_buffers_for_players() {
    let mut router = Router::new();
    let mut victim = router.attach_isolated(0, PORT, BOB);
    let player = Client::v4(0);
    router.connect(&mut victim, player);

    let mut sender = router.attach_isolated(1, PORT, ALICE);
    for _ in 0..40 {
        sender.push_command(message(Command::UNRELIABLE_MESSAGE, &victim), &[0; 2000]);
        router.turn();
    }
    assert_eq!(victim.read().len(), 32 / 4 * 3);

    router.loops[0].receive_datagram(player.flow(), 0, &[1; 5000]);
    router.turn();
    assert_eq!(victim.take_one().payload, [1; 5000]);
}

#[test]
fn a_later_pool_on_the_same_port_is_out_of_reach() {
    let mut router = Router::new();
    let mut earlier = router.attach_isolated(0, PORT, ALICE);
    let mut later = router.attach_to_new_pool(1, PORT);
    earlier.push_command(message(Command::MESSAGE, &later), b"out of reach");
    router.turn();
    assert!(later.take().is_empty());
    assert_eq!(router.drops(), [(DropReason::NotAllowed, 1)]);
}

#[test]
fn a_user_cannot_fill_the_session_table_with_open_sessions_or_with_closed_ones() {
    for closes in [false, true] {
        let mut router = Router::new();
        let mut nodes = [router.attach_isolated(0, PORT, ALICE), router.attach_isolated(1, PORT + 2, ALICE)];
        let mut opened = 0;
        for number in 0..512 {
            let node = &mut nodes[number as usize % 2];
            send_first(node, Client::v4(number));
            router.turn();
            let outcome = node.take_one();
            if outcome.kind == EventRecord::CONNECTED {
                opened += 1;
                if closes {
                    node.close(&outcome);
                }
            }
            router.transmit();
        }
        assert_eq!(opened, 512 / 8 * 7);

        router.receive(Client::v4(600), b"hello");
        assert_eq!(router.counters().drops(DropReason::SessionsFull), 1);
        let mut newcomer = router.attach_isolated(2, OTHER_PORT, BOB);
        for number in 0..50 {
            router.connect(&mut newcomer, Client::v4(number).on_port(OTHER_PORT));
        }
    }
}

#[test]
fn a_node_that_takes_no_notices_does_not_keep_the_pending_budget() {
    let mut router = Router::with(|settings| settings.policy.max_pending = 32);
    let _unread = router.attach_isolated(0, PORT, ALICE);
    let mut other = router.attach_isolated(1, OTHER_PORT, BOB);
    for number in 0..32 {
        router.receive(Client::v4(number), b"hello");
    }
    router.pass(Duration::from_millis(400));

    for number in 0..32 {
        assert_eq!(router.open(&mut other, Client::v4(number).on_port(OTHER_PORT)).kind, EventRecord::OPENED);
    }
}
