//! However small its share of the quota, a lane holds what a kernel socket would.

use std::sync::atomic::Ordering;

use net64_abi::lane;
use net64_abi::packet::SOCKET_PACKETS;
use net64_abi::record::{EventRecord, PacketInfo};
use net64_engine::DropReason::{NodeFull, NodeLeft};

use crate::harness::{Client, Node, PORT, Router, TICK, for_seeds, random_bytes};

/// The size of a kernel socket's default buffer. It takes one more datagram while it is not full.
const SOCKET_BYTES: usize = 212_992;
/// The least that the kernel charges a datagram beyond its payload.
const SOCKET_OVERHEAD: usize = 576;

/// Makes a router whose lanes have as few frames and large buffers as any can have by default.
fn router_with_many_loops() -> Router {
    Router::with(|settings| {
        settings.sizes.max_nodes = 1;
        settings.sizes.node_frames = Some(1024);
        settings.sizes.loops = 8;
    })
}

fn join_parts(node: &Node) {
    node.segment.atomic_u64(lane::JOINS_PARTS).unwrap().store(1, Ordering::Relaxed);
}

/// Takes a node's packets, and returns their payloads.
fn take_payloads(node: &mut Node) -> Vec<Vec<u8>> {
    let mut payloads = Vec::new();
    let mut joined = Vec::new();
    for event in node.take() {
        if event.kind != EventRecord::PART {
            payloads.push(event.payload);
            continue;
        }
        joined.extend(event.payload);
        if event.detail == EventRecord::LAST_PART {
            payloads.push(joined.split_off(size_of::<PacketInfo>() + size_of::<EventRecord>()));
            joined.clear();
        }
    }
    payloads
}

#[test]
fn a_sockets_worth_of_any_sizes_waits_for_a_trusted_or_an_isolated_node() {
    for is_isolated in [false, true] {
        let mut router = router_with_many_loops();
        let mut node = if is_isolated { router.attach_isolated(0, PORT, 1000) } else { router.attach(0) };
        join_parts(&node);
        let mut packets = 0;
        for_seeds(60, |random| {
            let least = [0, 0, 1937, 3841, 8000, 16_000][random.usize(..6)];
            let most = if random.bool() { least } else { 16_000 };
            let mut sent = Vec::new();
            let mut charged = 0;
            while charged <= SOCKET_BYTES && sent.len() < SOCKET_PACKETS as usize {
                let len = random.usize(least..=most);
                let payload = random_bytes(random, len);
                router.loops[0].receive_datagram(Client::v4(0).flow(), 0, &payload);
                charged += len + SOCKET_OVERHEAD;
                sent.push(payload);
            }
            router.turn();
            assert!(take_payloads(&mut node) == sent, "{:?}", router.drops());
            router.assert_all_buffers_are_free();
            packets += sent.len() as u64;
        });
        assert_eq!(router.loops[0].ingress.usage_of(0).packets, packets);
    }
}

#[test]
fn a_burst_of_large_datagrams_that_reaches_another_loop_is_forwarded_whole() {
    let mut router = router_with_many_loops();
    let mut node = router.attach(0);
    join_parts(&node);
    router.connect(&mut node, Client::v4(0));
    let sent: Vec<_> =
        (0..SOCKET_BYTES / (1937 + SOCKET_OVERHEAD) + 1).map(|number| vec![number as u8; 1937]).collect();
    for payload in &sent {
        router.loops[1].receive_datagram(Client::v4(0).flow(), 0, payload);
    }
    router.turn();
    assert!(take_payloads(&mut node) == sent, "{:?}", router.drops());
}

#[test]
fn parts_keep_to_the_quota_and_each_packet_is_counted_once() {
    let mut router = router_with_many_loops();
    let mut node = router.attach(0);
    join_parts(&node);
    router.connect(&mut node, Client::v4(0));
    router.turn();
    for _ in 0..100 {
        router.loops[0].receive_datagram(Client::v4(0).flow(), 0, &[0; 16_000]);
    }
    assert_eq!(router.loops[0].ingress.usage_of(0).buffers, 256);

    // Four are in large buffers, and each of the others takes nine frames.
    router.remove(0);
    assert_eq!(router.drops(), [(NodeFull, 68), (NodeLeft, 4 + 28)]);
    router.assert_all_buffers_are_free();
}

#[test]
fn once_a_player_has_found_no_room_a_quarter_of_even_a_small_lane_is_kept_for_players() {
    let mut router = router_with_many_loops();
    let mut node = router.attach(0);
    router.connect_vouched(&mut node, Client::v4(0));
    for pending_kept in [256, 192] {
        router.turn();
        for _ in 0..300 {
            router.receive(Client::v4(1), b"flood");
        }
        router.receive(Client::v4(0), b"player");
        router.pass(TICK * 2);

        let events = node.take();
        assert_eq!(events.iter().filter(|event| event.payload == b"flood").count(), pending_kept);
        assert_eq!(events.iter().any(|event| event.payload == b"player"), pending_kept < 256);
    }
}
