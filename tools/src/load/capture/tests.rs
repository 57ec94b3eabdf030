use super::build::*;
use super::*;

fn parse(file: &File) -> Capture<'_> {
    Capture::parse(&file.bytes, u32::MAX)
}

fn payloads<'a>(capture: &'a Capture<'_>) -> Vec<&'a [u8]> {
    capture.datagrams.iter().map(|datagram| &*datagram.payload).collect()
}

/// Builds two sections of either byte order, with every kind of packet block. The payloads are "a" to "e".
fn mixed_pcapng() -> File {
    let simple = datagram(1, b"d");
    let old = datagram(1, b"e");
    let file = File::default().section(false).interface(ETHERNET, 0, 6, 0).interface(RAW, 0, 9, 1);
    let file = file.packet(0, 1_500_000, &ethernet(&[0x8100], &datagram(1, b"a")));
    let file = file.packet(1, 1_500_000_000, &ipv6(UDP, &udp(1, 2, b"b"))).block(0x1234, &[], b"unknown");
    let file = file.section(true).interface(RAW, 0, 0x80 | 10, 2).packet(0, 1536, &datagram(1, b"c"));
    file.block(3, &[29], &simple).block(2, &[0, 0, 2560, 29, 29], &old)
}

#[test]
fn pcap_is_read_in_either_byte_order_and_resolution() {
    for (big_endian, nanoseconds) in [(false, false), (false, true), (true, false), (true, true)] {
        let file = File::pcap(big_endian, nanoseconds, RAW).record([3, 250], &datagram(1, b"hi"), 30);
        let capture = parse(&file);
        assert_eq!(payloads(&capture), [b"hi"]);
        assert_eq!(capture.datagrams[0].time, Duration::new(3, if nanoseconds { 250 } else { 250_000 }));
    }
}

#[test]
fn each_pcapng_section_and_interface_has_its_own_order_link_and_clock() {
    let file = mixed_pcapng();
    let capture = parse(&file);
    assert_eq!(payloads(&capture), [b"a", b"b", b"c", b"d", b"e"]);
    let millis = Vec::from_iter(capture.datagrams.iter().map(|datagram| datagram.time.as_millis()));
    assert_eq!((millis, capture.warnings()), (vec![1500, 2500, 3500, 3500, 4500], vec![]));
}

#[test]
fn every_link_type_gives_the_payload_without_padding() {
    for ip in [datagram(1, b"x"), ipv6(UDP, &udp(1, 2, b"x"))] {
        let kind = ether_type(&ip);
        let family = if ip[0] == 0x45 { 2 } else { 30 };
        let ppp = [0, if ip[0] == 0x45 { 0x21 } else { 0x57 }];
        let frames = [
            (ETHERNET, ethernet(&[], &ip)),
            (ETHERNET, ethernet(&[0x8100], &ip)),
            (ETHERNET, ethernet(&[0x88a8, 0x8100], &ip)),
            (ETHERNET, [&[0; 12][..], &[0x88, 0x64], &[0; 6], &ppp, &ip].concat()),
            (RAW, ip.clone()),
            (9, [&[0xff, 3], &ppp, &ip[..]].concat()),
            (9, [&ppp, &ip[..]].concat()),
            (9, [&ppp[1..], &ip].concat()),
            (50, [&[0xff, 3], &ppp, &ip[..]].concat()),
            (50, [&[0x0f, 0], &kind, &ip[..]].concat()),
            (51, [&[0x11, 0, 0, 1, 0, 0][..], &ppp, &ip].concat()),
            (104, [&[0x0f, 0], &kind, &ip[..]].concat()),
            (166, [&[1, 3], &ppp, &ip[..]].concat()),
            (204, [&[1, 0xff, 3][..], &ppp, &ip].concat()),
            (113, [&[0; 14][..], &kind, &ip].concat()),
            (113, [&[0; 14][..], &[0x81, 0, 0, 7], &kind, &ip].concat()),
            (276, [&kind[..], &[0; 18], &ip].concat()),
            (0, [&[family, 0, 0, 0], &ip[..]].concat()),
            (108, [&[0, 0, 0, family], &ip[..]].concat()),
        ];
        for (link, frame) in frames {
            assert_eq!(payloads(&parse(&File::of(link, &[frame]))), [b"x"], "link type {link}");
        }
    }
}

#[test]
fn options_and_extension_headers_are_stepped_over() {
    let mut options = ipv4(UDP, 0, 0, &[&[1; 4], &udp(1, 2, b"x")[..]].concat());
    options[0] = 0x46;
    let header = |next, units, bytes: usize| [vec![next, units], vec![0; bytes - 2]].concat();
    // Hop-by-hop, routing, a fragment that is the whole, authentication, destination options.
    let chain = [header(43, 0, 8), header(44, 2, 24), header(51, 0, 8), header(60, 4, 24), header(UDP, 1, 16)];
    let file = File::of(RAW, &[options, ipv6(0, &[chain.concat(), udp(1, 2, b"x")].concat())]);
    assert_eq!(payloads(&parse(&file)), [b"x"; 2]);
}

#[test]
fn both_directions_are_one_flow_and_flows_past_the_limit_are_counted() {
    let file = File::of(RAW, &[(1, 2), (3, 2), (2, 1), (4, 2)].map(|(from, to)| ipv4(UDP, 0, 0, &udp(from, to, b""))));
    let capture = Capture::parse(&file.bytes, 2);
    assert_eq!(Vec::from_iter(capture.datagrams.iter().map(|datagram| datagram.flow)), [0, 1, 0]);
    assert_eq!((capture.flows, capture.skipped.extra_flows), (2, 1));
}

#[test]
fn udp_quoted_by_icmp_is_not_a_datagram() {
    let file = File::of(RAW, &[ipv4(1, 0, 0, &[vec![3; 8], datagram(1, b"x")].concat())]);
    let capture = parse(&file);
    assert_eq!((capture.datagrams.len(), capture.skipped.not_udp), (0, 1));
}

#[test]
fn a_packet_cut_anywhere_by_the_snap_length_is_reported_and_not_played() {
    for frame in [datagram(1, &[7; 40]), ipv6(UDP, &udp(1, 2, &[7; 40]))].map(|ip| ethernet(&[0x8100], &ip)) {
        let cut = |file: File, kept| file.record([0, 0], &frame, kept);
        let file = (0..frame.len()).fold(File::pcap(false, false, ETHERNET), cut);
        let capture = parse(&file);
        assert_eq!((capture.datagrams.len(), capture.skipped.snapped), (0, frame.len() as u64));
    }
    // The block's padding would make up the missing byte.
    let file = File::default().section(false).interface(RAW, 29, 6, 0).block(3, &[30], &datagram(1, b"xy")[..29]);
    assert_eq!(parse(&file).skipped.snapped, 1);
}

#[test]
fn fragments_are_joined_in_any_order_among_those_of_other_datagrams() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut sent = Vec::new();
        let mut packets = Vec::new();
        for id in 0..4 {
            let mut payload = vec![0; rng.usize(..5000)];
            rng.fill(&mut payload);
            let datagram = udp(1, 2, &payload);
            let size = rng.usize(1..200) * 8;
            packets.extend(match rng.u8(..3) {
                0 => fragments(true, 60, id, &[vec![UDP, 0, 0, 0, 0, 0, 0, 0], datagram].concat(), size),
                kind => fragments(kind == 1, UDP, id, &datagram, size),
            });
            sent.push(payload);
        }
        rng.shuffle(&mut packets);
        let file = File::of(RAW, &packets);
        let capture = parse(&file);
        let mut found = payloads(&capture);
        found.sort();
        sent.sort();
        assert!(found == sent && capture.warnings().is_empty(), "seed {seed}");
    }
}

#[test]
fn fragments_that_are_missing_overlapping_or_stale_make_no_datagram() {
    let small = fragments(false, UDP, 1, &udp(1, 2, &[7; 40]), 16);
    let large = fragments(false, UDP, 1, &udp(1, 2, &[7; 40]), 24);
    let outcome = |file: File| (parse(&file).datagrams.len(), parse(&file).skipped.incomplete);
    let of = |packets: &[&Vec<u8>]| File::of(RAW, &Vec::from_iter(packets.iter().copied().cloned()));
    assert_eq!(outcome(of(&[&small[0], &small[0], &small[1], &small[2]])), (1, 0));
    assert_eq!(outcome(of(&[&small[0], &small[2]])), (0, 1));
    assert_eq!(outcome(of(&[&small[0], &small[1], &large[1]])), (0, 2));
    assert_eq!(outcome(of(&[&large[0]]).record([31, 0], &large[1], large[1].len())), (0, 2));

    let other = fragments(false, UDP, 1, &udp(1, 2, &[8; 40]), 16);
    assert_eq!(outcome(of(&[&small[0], &small[1], &other[1], &other[2]])), (0, 2), "two datagrams were mixed");
}

#[test]
fn a_file_cut_at_any_byte_gives_the_packets_before_and_a_warning() {
    let pcap = File::of(RAW, &[b"a", b"b", b"c", b"d", b"e"].map(|payload| datagram(1, payload)));
    for (file, records) in [(pcap, 6), (mixed_pcapng(), 11)] {
        let whole = parse(&file);
        let mut clean = 0;
        let mut most = 0;
        for length in 4..=file.bytes.len() {
            let capture = Capture::parse(&file.bytes[..length], u32::MAX);
            assert!(payloads(&whole).starts_with(&payloads(&capture)) && capture.datagrams.len() >= most);
            assert!(matches!(capture.end, End::Clean | End::CutOff(_)), "at {length}");
            most = capture.datagrams.len();
            clean += usize::from(capture.warnings().is_empty());
        }
        assert_eq!((most, clean), (5, records));
    }
}

#[test]
fn a_damaged_file_never_gives_more_than_it_holds() {
    let pieces = [false, true].map(|v6| fragments(v6, UDP, 1, &udp(1, 2, &[7; 40]), 16)).concat();
    let frames = Vec::from_iter(pieces.iter().map(|ip| ethernet(&[0x88a8, 0x8100], ip)));
    let files = [mixed_pcapng().bytes, File::of(ETHERNET, &frames).bytes];
    for seed in 0..50_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = files[rng.usize(..2)].clone();
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(4..bytes.len() - 4);
            match rng.u8(..3) {
                0 => bytes[at] = rng.u8(..),
                1 => bytes[at] = rng.u8(..64),
                _ => bytes[at..at + 4].fill(if rng.bool() { 0 } else { 0xff }),
            }
        }
        let capture = Capture::parse(&bytes, 3);
        assert!(payloads(&capture).concat().len() < bytes.len() && capture.flows <= 3, "seed {seed}");
    }
}
