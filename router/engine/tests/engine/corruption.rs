//! A node that writes nonsense to its own memory harms only itself.

use std::sync::atomic::Ordering;

use fastrand::Rng;
use net64_abi::packet::{MAX_PAYLOAD, Span};
use net64_abi::record::SendRecord;
use net64_engine::DropReason::NodeLeft;
use net64_engine::NodeSlot;

use crate::harness::{Client, Event, Node, Router, bytes_at, for_seeds, random_bytes};

#[test]
fn requests_that_no_correct_node_makes_are_corrupt() {
    type BadRequest = fn(&mut Node, SendRecord);
    let bad_requests: [(&str, BadRequest); 9] = [
        ("entry past the area", |node, _| node.push_entry(0, node.send_area.len() - 8)),
        ("entry that wraps", |node, _| node.push_entry(0, u32::MAX - 7)),
        ("unaligned entry", |node, good| {
            node.send_area.write(4100, good).unwrap();
            node.push_entry(0, 4100);
        }),
        ("no kind", |node, good| node.push_record(0, SendRecord { kind: 0, ..good })),
        ("unknown kind", |node, good| node.push_record(0, SendRecord { kind: u16::MAX, ..good })),
        ("no headroom", |node, good| {
            node.push_record(0, SendRecord { payload: node.welcome.send_headroom - 1, ..good });
        }),
        ("payload past the area", |node, good| {
            node.push_record(0, SendRecord { payload: node.send_area.len() - 9, ..good });
        }),
        ("payload that wraps", |node, good| node.push_record(0, SendRecord { payload: u32::MAX - 4, ..good })),
        ("payload too long", |node, good| node.push_record(0, SendRecord { len: MAX_PAYLOAD + 1, ..good })),
    ];
    for (what, push_bad_request) in bad_requests {
        let mut router = Router::new();
        let mut node = router.attach(1);
        let session = router.connect_leased(&mut node, Client::v4(0));
        let last_bytes = node.send_area.len() - 10;
        let good = SendRecord { session: session.session.to_bits(), payload: 1000, len: 10, kind: SendRecord::SEND };
        node.push_record(0, SendRecord { payload: last_bytes, ..good });
        assert_eq!(router.transmit().len(), 1);

        push_bad_request(&mut node, good);
        for _ in 0..2 {
            node.push_record(0, good);
            assert_eq!(router.transmit(), [], "{what}");
        }
        assert_eq!(router.loops[0].backend.corrupt, [1], "{what}");
    }
}

#[test]
fn releasing_what_was_not_lent_or_taking_a_release_back_is_corrupt() {
    for count in [0, 3, u64::MAX] {
        let mut router = Router::new();
        let mut node = router.attach(1);
        router.open(&mut node, Client::v4(0));
        router.receive(Client::v4(0), b"held");
        node.released(0).store(count, Ordering::Release);
        router.receive(Client::v4(0), b"refused");
        router.turn();
        assert_eq!(router.loops[0].corrupt, [1]);
        assert_eq!((router.loops[0].ingress.usage_of(1).buffers, router.drops()), (1, vec![(NodeLeft, 1)]));
    }
}

#[test]
fn releasing_without_ever_reading_is_corrupt_once_the_inbox_is_full() {
    let mut router = Router::new();
    let node = router.attach(0);
    for count in 1..1000 {
        router.receive(Client::v4(0), b"");
        node.released(0).store(count, Ordering::Release);
    }
    assert_eq!(router.loops[0].corrupt, [0]);
    router.remove(0);
    router.assert_all_buffers_are_free();
}

/// Fills the outbox with requests, many of them nearly right, for [`corrupt`] to damage later.
fn make_requests(node: &mut Node, session: &Event, random: &mut Rng) {
    let headroom = node.welcome.send_headroom;
    let area = node.send_area.len();
    for _ in 0..100 {
        let len = random.u16(..2000);
        let last = area - u32::from(len);
        let payload = match random.u8(..100) {
            0 => random.u32(..headroom),
            1 => last + random.u32(1..100),
            2..30 => headroom + random.u32(..16),
            30..60 => last - random.u32(..16),
            _ => random.u32(headroom..last),
        };
        node.push_record(0, SendRecord { session: session.session.to_bits(), payload, len, kind: SendRecord::SEND });
    }
}

/// Overwrites some words of the node's segment, and one of its send area.
fn corrupt(node: &Node, random: &mut Rng) {
    let words = node.segment.atomic_u64_slice(0, node.segment.len() / 8).unwrap();
    let start = random.usize(..words.len());
    let count = if random.u8(..20) == 0 { words.len() } else { random.usize(..4) };
    for word in words[start..].iter().take(count) {
        let old = word.load(Ordering::Relaxed);
        let near = [old ^ 1 << random.u8(..64), old.wrapping_add(1), random.u64(..200), random.u64(..)];
        word.store(near[random.usize(..4)], Ordering::Relaxed);
    }

    let offset = if random.bool() { random.u32(..4096) } else { random.u32(..node.send_area.len() - 8) };
    node.send_area.write_bytes(offset, &random_bytes(random, 8)).unwrap();
}

/// Checks that only the node in slot 1 was reported corrupt, and at most once. Returns how often it was.
#[track_caller]
fn take_reports(reports: &mut Vec<NodeSlot>) -> usize {
    assert!(matches!(reports[..], [] | [1]), "{reports:?}");
    std::mem::take(reports).len()
}

#[test]
fn a_node_that_corrupts_its_memory_changes_nothing_outside_it() {
    let mut router = Router::new();
    let layout = *router.engine.layout();
    let mut neighbours = [router.attach_to(0, 8000), router.attach_to(2, 8002)];
    let clients = [Client::v4(0).on_port(8000), Client::v4(0).on_port(8002)];
    let sessions =
        [router.connect_leased(&mut neighbours[0], clients[0]), router.connect_leased(&mut neighbours[1], clients[1])];
    let own = layout.send_area(1)..layout.send_area(2);
    let outside =
        [Span { offset: 0, len: own.start }, Span { offset: own.end, len: layout.frame_memory_bytes() - own.end }];
    let mut inbox_reports = 0;
    let mut outbox_reports = 0;
    let mut sent = 0;

    for_seeds(100, |random| {
        let mut node = router.attach(1);
        let client = Client::of_any_family(0, random);
        let session = router.connect_leased(&mut node, client);
        make_requests(&mut node, &session, random);

        // Nothing arrives in this phase, so the router has no reason to write anywhere else.
        let before = outside.map(|span| bytes_at(router.memory, span));
        router.loops[0].backend.capacity = 4;
        for _ in 0..30 {
            corrupt(&node, random);
            router.loops[0].egress.arm_doorbells();
            router.turn();
            for span in router.transmit().iter().map(|reply| reply.span()) {
                assert!(own.start <= span.offset && span.offset + span.len <= own.end, "{span:?} was sent");
                sent += 1;
            }
        }
        assert!(before == outside.map(|span| bytes_at(router.memory, span)));

        for n in (0..2).cycle().take(100) {
            corrupt(&node, random);
            router.receive(client, b"for the corrupt node");
            assert_eq!(router.open(&mut neighbours[n], clients[n]).payload, b"hello");
            neighbours[n].send(&sessions[n], b"unharmed");
            let mut replies = router.transmit();
            replies.extend(router.transmit());
            replies.retain(|reply| !own.contains(&reply.span().offset));
            let payloads: Vec<_> = replies.iter().map(|reply| reply.payload_for(clients[n])).collect();
            assert_eq!(payloads, [b"unharmed"]);
        }

        let receive_loop = &mut router.loops[0];
        inbox_reports += take_reports(&mut receive_loop.corrupt);
        outbox_reports += take_reports(&mut receive_loop.backend.corrupt);
        router.remove(1);
        router.transmit();
        assert_eq!(router.sessions(), (0, 2));
        router.assert_all_buffers_are_free();
    });
    assert!(inbox_reports > 10 && outbox_reports > 10 && sent > 1000, "{inbox_reports} {outbox_reports} {sent}");
}
