//! What a node's replies look like, and which way they leave.

use net64_abi::packet::{FRAME_BYTES, MAX_PAYLOAD};
use net64_engine::DropReason;

use crate::harness::{Client, Event, Node, Reply, Router, random_bytes};

/// Has a node send a payload, and returns the one reply that leaves.
#[track_caller]
fn reply(router: &mut Router, node: &mut Node, to: &Event, payload: &[u8]) -> Reply {
    node.send(to, payload);
    let [reply] = router.transmit().try_into().unwrap();
    reply
}

#[test]
fn replies_of_every_length_up_to_the_mtu_leave_in_place() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut router = Router::new();
    let mut node = router.attach(1);
    for client in Client::of_each_family() {
        let session = router.connect(&mut node, client);
        for len in 0..=1514 - client.header_len() {
            for payload in [random_bytes(&mut random, len), vec![0xff; len]] {
                let written_at = router.engine.layout().send_area(1) + node.send(&session, &payload);
                let [reply] = router.transmit().try_into().unwrap();
                assert_eq!(reply.payload_for(client), payload);
                assert_eq!(reply.span().offset, written_at - client.header_len() as u32);
            }
        }
    }
    let counters = router.counters();
    assert_eq!((counters.sent_xdp, counters.sent_socket), (2 * (1473 + 1453), 0));
}

#[test]
fn a_checksum_of_zero_is_sent_as_all_ones() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    for client in Client::of_each_family() {
        let session = router.connect(&mut node, client);
        let payload = client.payload_that_sums_to_zero();
        let sent = reply(&mut router, &mut node, &session, &payload);
        assert_eq!(sent.payload_for(client), payload);
        assert!(matches!(sent, Reply::Frame { bytes, .. } if bytes[client.header_len() - 2..][..2] == [0xff; 2]));
    }
}

#[test]
fn ipv4_replies_can_be_fragmented_on_their_way() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    let mut next_header = || match reply(&mut router, &mut node, &session, b"same") {
        Reply::Frame { bytes, .. } => etherparse::Ipv4Header::from_slice(&bytes[14..]).unwrap().0,
        other => panic!("{other:?}"),
    };
    let first = next_header();
    let second = next_header();
    assert!(!first.dont_fragment);
    assert_ne!(first.identification, second.identification);
}

#[test]
fn replies_over_the_mtu_go_to_the_socket() {
    for mtu in [1280, 1500] {
        let mut router = Router::with(|settings| settings.mtu = mtu);
        let mut node = router.attach(2);
        for client in Client::of_each_family() {
            let session = router.connect(&mut node, client);
            let most = mtu as usize + 14 - client.header_len();
            assert!(reply(&mut router, &mut node, &session, &vec![1; most]).is_frame());
            for payload in [vec![2; most + 1], vec![3; MAX_PAYLOAD.into()]] {
                let sent = reply(&mut router, &mut node, &session, &payload);
                assert!(matches!(sent, Reply::Datagram { node: 2, .. }));
                assert_eq!(sent.payload_for(client), payload);
            }
        }
        assert_eq!(router.counters().sent_socket, 4);
    }
}

#[test]
fn replies_that_cross_a_frame_go_to_the_socket() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let boundary = 10 * FRAME_BYTES;
    let payload = [9; 100];
    for client in Client::of_each_family() {
        let session = router.connect(&mut node, client);
        let in_front = size_of::<net64_abi::packet::OffloadRequest>() + client.header_len();
        let last_before = boundary - 100;
        let first_after = boundary + in_front as u32;
        for offset in last_before - 2..=first_after + 2 {
            node.send_from(&session, offset, &payload);
            let [sent] = router.transmit().try_into().unwrap();
            assert_eq!(sent.is_frame(), offset <= last_before || offset >= first_after, "at {offset}");
            assert_eq!(sent.payload_for(client), payload);
        }
    }
}

#[test]
fn replies_go_back_the_way_that_the_last_frame_came() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let client = Client::v6(0);
    router.loops[0].receive_datagram(client.flow(), 7, b"by socket");
    router.turn();
    let session = node.take_one();
    node.accept(&session);
    let sent = reply(&mut router, &mut node, &session, b"a");
    assert!(matches!(sent, Reply::Datagram { datagram, .. } if datagram.scope == 7), "{sent:?}");

    for client in [client, Client { mac: [2, 9, 9, 9, 9, 9], ..client }] {
        router.receive(client, b"by frame");
        router.loops[0].receive_datagram(client.flow(), 7, b"by socket");
        let sent = reply(&mut router, &mut node, &session, b"b");
        assert!(sent.is_frame());
        assert_eq!(sent.payload_for(client), b"b");
    }
}

#[test]
fn without_ethernet_every_reply_goes_to_the_socket() {
    let mut router = Router::new();
    router.loops[0].egress = router.engine.egress(0, router.memory);
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    let sent = reply(&mut router, &mut node, &session, b"plain");
    assert!(!sent.is_frame());
    assert_eq!(sent.payload_for(Client::v4(0)), b"plain");
}

#[test]
fn a_datagram_that_the_kernel_refuses_is_counted_and_not_offered_again() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    router.loops[0].backend.refusals = 1;
    node.send(&session, &[1; 2000]);
    assert_eq!(reply(&mut router, &mut node, &session, &[2; 2000]).payload_for(Client::v4(0)), [2; 2000]);
    assert_eq!(router.drops(), [(DropReason::SendFailed, 1)]);
    assert_eq!((router.counters().sent_socket, node.completed(0)), (1, 3));
}
