//! What a node's replies look like, and which way they leave.

use net64_abi::packet::{FRAME_BYTES, MAX_PAYLOAD};
use net64_engine::DropReason;

use crate::harness::{Client, Reply, Router, random_bytes};

#[test]
fn replies_of_every_length_up_to_the_mtu_leave_in_place() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut router = Router::new();
    let mut node = router.attach(1);
    for client in Client::of_each_family() {
        let session = router.connect_leased(&mut node, client);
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
    assert_eq!(
        (counters.sent_xdp, counters.sent_socket),
        (2 * (1473 + 1453), 2),
        "only the two that earned the leases"
    );
}

#[test]
fn a_checksum_of_zero_is_sent_as_all_ones() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    for client in Client::of_each_family() {
        let session = router.connect_leased(&mut node, client);
        let payload = client.payload_that_sums_to_zero();
        let sent = router.reply(&mut node, &session, &payload);
        assert_eq!(sent.payload_for(client), payload);
        assert!(matches!(sent, Reply::Frame { bytes, .. } if bytes[client.header_len() - 2..][..2] == [0xff; 2]));
    }
}

#[test]
fn ipv4_replies_that_may_be_fragmented_on_their_way_have_different_ids() {
    let mut router = Router::new();
    router.loops[0].backend.route.dont_fragment = false;
    let mut node = router.attach(0);
    let session = router.connect_leased(&mut node, Client::v4(0));
    let mut next_header = || match router.reply(&mut node, &session, b"same") {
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
        let mut router = Router::with(|settings| settings.ethernet.mtu = mtu);
        let mut node = router.attach(2);
        for client in Client::of_each_family() {
            let session = router.connect_leased(&mut node, client);
            let most = router.longest_payload(client);
            assert!(router.reply(&mut node, &session, &vec![1; most]).is_frame());
            for payload in [vec![2; most + 1], vec![3; MAX_PAYLOAD.into()]] {
                let sent = router.reply(&mut node, &session, &payload);
                assert!(matches!(sent, Reply::Datagram { node: 2, .. }) && !sent.wants_frame(), "at an MTU of {mtu}");
                assert_eq!(sent.payload_for(client), payload);
            }
        }
        assert_eq!((router.counters().sent_xdp, router.counters().sent_socket), (2, 6));
    }
}

#[test]
fn a_short_reply_earns_no_lease_for_one_over_a_very_small_mtu() {
    let mut router = Router::with(|settings| settings.ethernet.mtu = 300);
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    let are_frames = [10, 272, 273].map(|len| router.reply(&mut node, &session, &vec![0; len]).is_frame());
    assert_eq!(are_frames, [false, true, false]);
}

#[test]
fn replies_that_cross_a_frame_go_to_the_socket() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let boundary = 10 * FRAME_BYTES;
    let payload = [9; 100];
    for client in Client::of_each_family() {
        let session = router.connect_leased(&mut node, client);
        let in_front = net64_abi::packet::TAG_BYTES as usize + client.header_len();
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
fn without_ethernet_everything_goes_through_the_kernel() {
    let mut router = Router::new();
    router.loops[0].set_ethernet(None);
    let mut node = router.attach(0);
    let client = Client::v4(0);
    let session = router.connect(&mut node, client);
    for _ in 0..3 {
        router.open(&mut node, client);
        let sent = router.reply(&mut node, &session, b"plain");
        assert!(!sent.is_frame() && !sent.wants_frame());
        assert_eq!(sent.payload_for(client), b"plain");
        router.loops[0].step_leases();
    }
    assert_eq!(router.program.leases(), 0);
}

#[test]
fn a_datagram_that_the_kernel_refuses_is_counted_and_not_offered_again() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    router.loops[0].backend.refusals = 1;
    node.send(&session, &[1; 2000]);
    assert_eq!(router.reply(&mut node, &session, &[2; 2000]).payload_for(Client::v4(0)), [2; 2000]);
    assert_eq!(router.drops(), [(DropReason::SendFailed, 1)]);
    assert_eq!((router.counters().sent_socket, node.completed(0)), (1, 3));
}
