//! Which Ethernet frames reach a node, and under which reason the rest are counted.

use etherparse::{Ipv4Header, SlicedPacket, TransportSlice};
use net64_abi::packet::{MAX_PAYLOAD, MAX_WIRE_BYTES};
use net64_abi::record::EventRecord;
use net64_engine::DropReason::{self, BadChecksum, BadSource, Malformed};

use crate::harness::{Client, Node, Router, for_seeds, random_bytes};

/// A router, and a node that keeps up and has a leased session with the first client of each family.
struct Receiver {
    router: Router,
    node: Node,
}

impl Receiver {
    fn new(mut router: Router) -> Self {
        let mut node = router.attach(0);
        for client in Client::of_each_family() {
            router.connect_leased(&mut node, client);
        }
        Self { router, node }
    }

    /// Has a frame arrive. Returns the payload that the node got, or else the one reason that was counted.
    #[track_caller]
    fn outcome(&mut self, frame: &[u8]) -> Result<Vec<u8>, DropReason> {
        let before = self.router.counters();
        self.router.receive_frame(frame);
        let after = self.router.counters();
        assert_eq!(after.received_xdp, before.received_xdp + 1);

        let mut outcomes: Vec<_> = self.node.take().into_iter().map(|event| Ok(event.payload)).collect();
        for &reason in DropReason::ALL {
            for _ in before.drops(reason)..after.drops(reason) {
                outcomes.push(Err(reason));
            }
        }
        assert_eq!(outcomes.len(), 1, "{outcomes:?} for {frame:02x?}");
        outcomes.remove(0)
    }
}

fn with_udp_checksum(client: Client, payload: &[u8], checksum: u16) -> Vec<u8> {
    let mut frame = client.frame(payload);
    frame[client.header_len() - 2..][..2].copy_from_slice(&checksum.to_be_bytes());
    frame
}

/// A frame as a sender leaves it for its NIC: the checksum field holds the sum of the pseudo-header alone.
fn with_partial_checksum(client: Client, payload: &[u8]) -> Vec<u8> {
    let frame = client.frame(payload);
    let addresses = &frame[if client.address.is_ipv4() { 26..34 } else { 22..54 }];
    let words = addresses.chunks(2).map(|word| usize::from(u16::from_be_bytes([word[0], word[1]])));
    let sum = words.sum::<usize>() + 17 + 8 + payload.len();
    let folded = (sum - 1) % 0xffff + 1;
    with_udp_checksum(client, payload, folded as u16)
}

/// An IPv4 frame with a changed header, whose checksum is still right.
fn with_ipv4_header(change: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
    let frame = Client::v4(0).frame(b"payload");
    let (mut header, rest) = Ipv4Header::from_slice(&frame[14..]).unwrap();
    change(&mut header);
    header.header_checksum = header.calc_header_checksum();
    [&frame[..14], &header.to_bytes(), rest].concat()
}

#[test]
fn payloads_of_every_length_are_lent_in_place() {
    let mut random = fastrand::Rng::with_seed(0);
    let Receiver { mut router, mut node } = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        for len in 0..=MAX_WIRE_BYTES as usize - client.header_len() {
            let payload = random_bytes(&mut random, len);
            let frame = router.receive_frame(&client.frame(&payload));
            let event = node.take_one();
            assert_eq!(event.kind, EventRecord::PACKET);
            assert_eq!((event.peer, event.payload), (client.address, payload));
            assert_eq!(event.span.offset, frame.offset + client.header_len() as u32);
        }
    }
    assert_eq!(router.counters().partial_checksums, 0);
}

#[test]
fn datagrams_up_to_the_largest_arrive_intact() {
    let mut random = fastrand::Rng::with_seed(0);
    let Receiver { mut router, mut node } = Receiver::new(Router::new());
    let before = router.counters().received_socket;
    for len in [0, 1, 1936, 1937, 9000, MAX_PAYLOAD.into()] {
        let payload = random_bytes(&mut random, len);
        router.loops[0].receive_datagram(Client::v6(0).flow(), 0, &payload);
        router.turn();
        assert_eq!(node.take_one().payload, payload);
    }
    assert_eq!(router.counters().received_socket - before, 6);
    router.assert_all_buffers_are_free();
}

#[test]
fn checksums_survive_the_most_carries() {
    let mut receiver = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        for payload in (0..200).chain([1451, 1452]).map(|len| vec![0xff; len]) {
            assert_eq!(receiver.outcome(&client.frame(&payload)), Ok(payload));
        }
    }
}

#[test]
fn padding_is_not_payload() {
    let mut receiver = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        for payload in (0..20).map(|len| vec![7; len]) {
            let mut frame = client.frame(&payload);
            frame.resize(90, 0xa5);
            assert_eq!(receiver.outcome(&frame), Ok(payload));
        }
    }
}

#[test]
fn a_frame_cut_short_anywhere_is_malformed() {
    let mut receiver = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        let frame = client.frame(&[1; 30]);
        for len in 0..frame.len() {
            assert_eq!(receiver.outcome(&frame[..len]), Err(Malformed), "{len} bytes");
        }
    }
}

#[test]
fn any_flipped_bit_of_payload_or_checksum_is_caught() {
    let mut receiver = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        // This length is summed in blocks, words, a pair and a last odd byte.
        let frame = client.frame(&[0x5a; 147]);
        for bit in (client.header_len() - 2) * 8..frame.len() * 8 {
            let mut frame = frame.clone();
            frame[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(receiver.outcome(&frame), Err(BadChecksum), "bit {bit}");
        }
    }
}

#[test]
fn any_flipped_bit_of_an_ipv4_header_is_caught() {
    let mut receiver = Receiver::new(Router::new());
    for bit in 14 * 8..34 * 8 {
        let mut frame = with_udp_checksum(Client::v4(0), b"payload", 0);
        frame[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(receiver.outcome(&frame), Err(BadChecksum | Malformed)), "bit {bit}");
    }
}

#[test]
fn only_ipv4_may_leave_the_checksum_out() {
    let mut receiver = Receiver::new(Router::new());
    assert_eq!(receiver.outcome(&with_udp_checksum(Client::v4(0), b"x", 0)), Ok(b"x".into()));
    assert_eq!(receiver.outcome(&with_udp_checksum(Client::v6(0), b"x", 0)), Err(BadChecksum));
    // Here zero would verify, being the same as 0xffff in ones' complement.
    let payload = Client::v6(0).payload_that_sums_to_zero();
    assert_eq!(receiver.outcome(&with_udp_checksum(Client::v6(0), &payload, 0)), Err(BadChecksum));
    assert_eq!(receiver.outcome(&with_udp_checksum(Client::v6(0), &payload, 0xffff)), Ok(payload.into()));
}

#[test]
fn partial_checksums_are_accepted_and_counted() {
    let mut receiver = Receiver::new(Router::new());
    for client in Client::of_each_family() {
        assert_eq!(receiver.outcome(&with_partial_checksum(client, b"offload")), Ok(b"offload".into()));
    }
    assert_eq!(receiver.router.counters().partial_checksums, 2);
}

#[test]
fn strict_mode_refuses_only_partial_checksums() {
    let mut receiver = Receiver::new(Router::with(|settings| settings.policy.accept_partial_checksums = false));
    for client in Client::of_each_family() {
        assert_eq!(receiver.outcome(&with_partial_checksum(client, b"offload")), Err(BadChecksum));
        assert_eq!(receiver.outcome(&client.frame(b"whole")), Ok(b"whole".into()));
    }
    assert_eq!(receiver.outcome(&with_udp_checksum(Client::v4(0), b"none", 0)), Ok(b"none".into()));
    assert_eq!(receiver.router.counters().partial_checksums, 0);
}

#[test]
fn a_steered_frame_opens_no_session_and_cannot_pose_as_another_familys() {
    let mut receiver = Receiver::new(Router::new());
    let [address, server] = ["[::ffff:10.0.0.1]:40000", "[::ffff:192.0.2.1]:7777"].map(|text| text.parse().unwrap());
    let posing = Client { address, server, ..Client::v4(0) };
    assert_eq!(posing.flow(), Client::v4(0).flow());
    for client in [Client::v4(1), Client::v6(1), posing] {
        assert_eq!(receiver.outcome(&client.frame(b"hello")), Err(BadSource), "{client:?}");
    }
    assert_eq!(receiver.router.sessions(), (0, 2));
}

#[test]
fn all_but_plain_udp_is_malformed() {
    let mut receiver = Receiver::new(Router::new());
    let with_byte = |client: Client, at: usize, byte| {
        let mut frame = client.frame(b"payload");
        frame[at] = byte;
        frame
    };
    assert_eq!(receiver.outcome(&with_ipv4_header(|_| {})), Ok(b"payload".into()));
    for (what, frame) in [
        ("first fragment", with_ipv4_header(|ip| ip.more_fragments = true)),
        ("later fragment", with_ipv4_header(|ip| ip.fragment_offset = 1.try_into().unwrap())),
        ("options", with_ipv4_header(|ip| ip.options = [1; 4].into())),
        ("TCP", with_ipv4_header(|ip| ip.protocol = etherparse::IpNumber::TCP)),
        ("no room for the IP header", with_ipv4_header(|ip| ip.total_len = 19)),
        ("no room for the UDP header", with_ipv4_header(|ip| ip.total_len = 27)),
        ("UDP longer than IP", with_byte(Client::v4(0), 39, 16)),
        ("ARP", with_byte(Client::v4(0), 13, 6)),
        ("wrong IP version", with_byte(Client::v6(0), 14, 0x40)),
        ("extension header", with_byte(Client::v6(0), 20, 44)),
    ] {
        assert_eq!(receiver.outcome(&frame), Err(Malformed), "{what}");
    }
}

#[test]
fn random_and_mutated_frames_are_delivered_or_counted_once() {
    for_seeds(4, |random| {
        let mut receiver = Receiver::new(Router::new());
        let mut reasons = Vec::new();
        for _ in 0..10_000 {
            let client = Client::of_any_family(0, random);
            let len = random.usize(..80);
            let payload = random_bytes(random, len);
            // Without a checksum, more mutations get past the parser.
            let mut frame = if random.bool() { client.frame(&payload) } else { with_udp_checksum(client, &payload, 0) };
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..frame.len());
                match random.u8(..8) {
                    0 => frame.resize(random.usize(1..200), random.u8(..)),
                    1 => random.fill(&mut frame[at..]),
                    2 => frame[at] = [0, 0xff][random.usize(..2)],
                    _ => frame[at] ^= 1 << random.u8(..8),
                }
            }
            if random.u8(..16) == 0 {
                random.fill(&mut frame);
            }

            match receiver.outcome(&frame) {
                Ok(payload) => {
                    let parsed = SlicedPacket::from_ethernet(&frame).unwrap().transport;
                    assert!(matches!(parsed, Some(TransportSlice::Udp(udp)) if udp.payload() == payload));
                }
                Err(reason) => reasons.push(reason),
            }
        }
        assert!(reasons.len() < 9_500, "some frames get through");
        assert!([Malformed, BadChecksum, BadSource].iter().all(|reason| reasons.contains(reason)));
        receiver.router.assert_all_buffers_are_free();
    });
}
