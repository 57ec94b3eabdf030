//! Which frames the program redirects. libbpf loads it here, so these tests owe nothing to aya or to our loader.
//!
//! Unless a test says otherwise, each frame's flow is given a lease first, so that only the frame's form decides.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use fastrand::Rng;
use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder};
use net64_abi::xdp::{interface_word, name};
use net64_testbed::privileged;

use crate::frame::{Edit, IP, MAC, UDP_V4, UDP_V6, datagram, partial_checksum};
use crate::kernel::Verdict::{self, Pass, Redirect};
use crate::kernel::{self, PRIVILEGES};
use crate::lease::{GUARD_LINES, lines_to_lease};

const MAX_FRAME_LEN: usize = 1514;
const PORT: u16 = 7777;
const PORTS: [u16; 4] = [0, PORT, 27015, u16::MAX];

const V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2));

/// The program, serving [`PORTS`] on queue 0.
struct Steering {
    object: Object,
    _socket: OwnedFd,
}

impl Steering {
    fn load() -> Self {
        Self::load_in_mode(false)
    }

    fn load_in_mode(generic: bool) -> Self {
        let mut open = ObjectBuilder::default().open_memory(include_bytes!("../../src/xdp/program.o")).unwrap();
        let mut constants = open.maps_mut().find(|map| map.name().to_string_lossy().ends_with(".rodata")).unwrap();
        // The other constant is the length of a tick, which only rate limits need.
        constants.set_initial_value([MAX_FRAME_LEN as u32, 0].map(u32::to_ne_bytes).as_flattened()).unwrap();
        open.maps_mut().find(|map| map.name() == name::GUARD).unwrap().set_max_entries(GUARD_LINES).unwrap();
        let object = open.load().unwrap();

        let set = |name: &str, key: &[u8], value: &[u8]| {
            object.maps().find(|map| map.name() == name).unwrap().update(key, value, MapFlags::ANY).unwrap();
        };
        let socket = kernel::xdp_socket();
        set(name::SOCKETS, &0_u32.to_ne_bytes(), &socket.as_raw_fd().to_ne_bytes());
        set(name::INTERFACE, &0_u32.to_ne_bytes(), &interface_word(MAC, generic).to_ne_bytes());
        for port in PORTS {
            set(name::PORTS, &u32::from(port / 64).to_ne_bytes(), &(1_u64 << (port % 64)).to_ne_bytes());
        }
        Self { object, _socket: socket }
    }

    /// Returns the verdict on a frame whose flow has a lease.
    fn verdict(&self, frame: &[u8]) -> Verdict {
        self.verdict_with_lease_for(frame, frame)
    }

    /// Returns the verdict on `frame` while only the flow of `leased` has a lease. Both copies of the program must agree.
    fn verdict_with_lease_for(&self, leased: &[u8], frame: &[u8]) -> Verdict {
        let guard = self.object.maps().find(|map| map.name() == name::GUARD).unwrap();
        for (number, line) in lines_to_lease(leased) {
            guard.update(&number.to_ne_bytes(), bytemuck::bytes_of(&line), MapFlags::ANY).unwrap();
        }

        let run = |name: &str| {
            let program = self.object.progs().find(|program| program.name() == name).unwrap();
            kernel::verdict(program.as_fd(), frame)
        };
        let plain = run(name::PROGRAM);
        let frags = run(name::FRAGS_PROGRAM);
        assert_eq!(plain, frags, "the copies differ on {frame:02x?}");
        plain
    }

    fn expect(&self, expected: Verdict, cases: &[(&str, Vec<u8>)]) {
        for (what, frame) in cases {
            assert_eq!(self.verdict(frame), expected, "{what}");
            assert_eq!(reference_verdict(frame), expected, "the reference, on: {what}");
        }
    }
}

/// Returns what the program should do. This is written for plainness and not for speed.
fn reference_verdict(frame: &[u8]) -> Verdict {
    if is_served_datagram(frame) == Some(true) { Redirect } else { Pass }
}

/// Whether the frame is a plain datagram that is served. `None` when the frame ends before something that it promises.
fn is_served_datagram(frame: &[u8]) -> Option<bool> {
    let field = |bytes: &[u8], at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let ip = frame.get(IP..)?;
    let (plain, udp) = match field(frame, 12)? {
        0x0800 => {
            let more_fragments = ip.get(..20)?[6] & 0x20 != 0;
            let offset = field(ip, 6)? & 0x1fff;
            let plain = ip[0] == 0x45 && ip[9] == 17 && !more_fragments && offset == 0;
            (plain, ip.get(20..field(ip, 2)?.into())?)
        }
        0x86dd => {
            let source = Ipv6Addr::from(*ip.get(8..)?.first_chunk::<16>()?);
            let destination = Ipv6Addr::from(*ip.get(24..)?.first_chunk::<16>()?);
            let mapped = source.to_ipv4_mapped().or(destination.to_ipv4_mapped()).is_some();
            let plain = ip[0] >> 4 == 6 && ip[6] == 17 && !mapped;
            (plain, ip[40..].get(..field(ip, 4)?.into())?)
        }
        _ => return Some(false),
    };
    Some(
        plain
            && frame[..6] == MAC
            && frame.len() <= MAX_FRAME_LEN
            && udp.len() >= 8
            && usize::from(field(udp, 4)?) == udp.len()
            && PORTS.contains(&field(udp, 2)?),
    )
}

fn v4() -> Vec<u8> {
    datagram(V4, PORT, 32)
}

fn v6() -> Vec<u8> {
    datagram(V6, PORT, 32)
}

fn to(address: &str) -> Vec<u8> {
    datagram(address.parse().unwrap(), PORT, 32)
}

#[test]
fn ordinary_datagrams_are_redirected() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let cases = [
        ("IPv4", v4()),
        ("IPv6", v6()),
        ("another IPv4 address", to("203.0.113.2")),
        ("a link-local IPv6 address", to("fe80::1")),
        ("empty IPv4", datagram(V4, PORT, 0)),
        ("empty IPv6", datagram(V6, PORT, 0)),
        ("padded IPv4", datagram(V4, PORT, 0).resized(60)),
        ("padded IPv6", v6().resized(200)),
        ("the longest IPv4", datagram(V4, PORT, 1472)),
        ("the longest IPv6", datagram(V6, PORT, 1452)),
        ("don't fragment", v4().with_u16(IP + 6, 0x4000)),
        ("a type of service", v4().with(IP + 1, &[0xbb])),
        ("a traffic class and a flow label", v6().with(IP, &[0x6f, 0xff, 0xff, 0xff])),
    ];
    Steering::load().expect(Redirect, &cases);
}

#[test]
fn a_lease_is_for_one_flow() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let steering = Steering::load();
    for (leased, addresses, udp) in [(v4(), IP + 12, UDP_V4), (v6(), IP + 8, UDP_V6)] {
        assert_eq!(steering.verdict_with_lease_for(&leased, &leased), Redirect);
        for at in addresses..udp + 2 {
            let other = leased.clone().with(at, &[leased[at] ^ 1]);
            assert_eq!(steering.verdict_with_lease_for(&leased, &other), Pass, "byte {at}");
        }
        assert_eq!(steering.verdict_with_lease_for(&leased, &leased.clone().with_u16(udp + 2, PORTS[2])), Pass);
    }
}

#[test]
fn traffic_for_others_is_passed() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let cases = [
        ("ARP", v4().with_u16(12, 0x0806)),
        ("ICMP", v4().with(IP + 9, &[1])),
        ("TCP over IPv4", v4().with(IP + 9, &[6])),
        ("TCP over IPv6", v6().with(IP + 6, &[6])),
        ("a unicast MAC that differs in its first byte", v4().with(0, &[6])),
        ("a unicast MAC that differs in its last byte", v6().with(5, &[9])),
        ("a broadcast MAC", v4().with(0, &[0xff; 6])),
        ("a multicast MAC", v6().with(0, &[0x33, 0x33])),
        ("a reply from the served port", datagram(V4, 40_000, 32).with_u16(UDP_V4, PORT)),
    ];
    Steering::load().expect(Pass, &cases);
}

#[test]
fn unusual_datagrams_are_left_to_the_kernel() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let cases = [
        ("a VLAN tag", v4().with_inserted(12, &[0x81, 0x00, 0, 5])),
        ("two VLAN tags", v6().with_inserted(12, &[0x88, 0xa8, 0, 5, 0x81, 0x00, 0, 6])),
        ("IPv4 options", v4().with_inserted(UDP_V4, &[1; 4]).with(IP, &[0x46]).with_u16(IP + 2, 64)),
        ("IPv4 options that look like a UDP header", v4().with(IP, &[0x47])),
        ("a first fragment", v4().with_u16(IP + 6, 0x2000)),
        ("a middle fragment", v4().with_u16(IP + 6, 0x2001)),
        ("a last fragment", v4().with_u16(IP + 6, 0x1000)),
        ("an IPv6 fragment header", v6().with(IP + 6, &[44])),
        ("IPv6 hop-by-hop options", v6().with(IP + 6, &[0])),
        ("an IPv4-mapped destination", to("::ffff:192.0.2.1")),
        ("an IPv4-mapped source", v6().with(IP + 8, &Ipv4Addr::new(198, 51, 100, 9).to_ipv6_mapped().octets())),
        ("IPv4 a byte over the limit", datagram(V4, PORT, 1473)),
        ("IPv6 a byte over the limit", datagram(V6, PORT, 1453)),
        ("padding over the limit", v4().resized(MAX_FRAME_LEN + 1)),
    ];
    Steering::load().expect(Pass, &cases);
}

#[test]
fn malformed_datagrams_are_left_to_the_kernel() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let cases = [
        ("version 6 in an IPv4 frame", v4().with(IP, &[0x65])),
        ("version 4 in an IPv6 frame", v6().with(IP, &[0x40])),
        ("too short an IPv4 header", v4().with(IP, &[0x44])),
        ("an IPv4 length of 0", v4().with_u16(IP + 2, 0)),
        ("an IPv6 length of 0", v6().with_u16(IP + 4, 0).with_u16(UDP_V6 + 4, 0)),
        ("UDP shorter than its IPv4 packet", v4().with_u16(UDP_V4 + 4, 39)),
        ("UDP longer than its IPv4 packet", v4().with_u16(UDP_V4 + 4, 41).resized(100)),
        ("UDP shorter than its IPv6 packet", v6().with_u16(UDP_V6 + 4, 39)),
        ("UDP longer than its IPv6 packet", v6().with_u16(UDP_V6 + 4, 41).resized(100)),
        ("IPv4 and UDP agree on 7 bytes", v4().with_u16(IP + 2, 27).with_u16(UDP_V4 + 4, 7)),
        ("IPv6 and UDP agree on 7 bytes", v6().with_u16(IP + 4, 7).with_u16(UDP_V6 + 4, 7)),
        ("lengths that agree only modulo 65536", v4().with_u16(IP + 2, 19).with_u16(UDP_V4 + 4, u16::MAX)),
    ];
    Steering::load().expect(Pass, &cases);
}

#[test]
fn a_partial_checksum_is_left_to_the_kernel_in_generic_mode_alone() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let native = Steering::load();
    let generic = Steering::load_in_mode(true);
    // The source's last word takes the sum through every value, and so through every carry.
    for (frame, last_word) in [(v4(), IP + 14), (v6(), IP + 22)] {
        for word in 0..=u16::MAX {
            let frame = frame.clone().with_u16(last_word, word);
            let (at, sum) = partial_checksum(&frame);
            assert_eq!(generic.verdict(&frame.with_u16(at, sum)), Pass, "{word}");
        }
        let (at, sum) = partial_checksum(&frame);
        assert_eq!(native.verdict(&frame.clone().with_u16(at, sum)), Redirect);
        for other in [0, sum - 1, sum + 1, !sum, sum.swap_bytes()] {
            assert_eq!(generic.verdict(&frame.clone().with_u16(at, other)), Redirect, "{other}");
        }
    }
}

#[test]
fn a_frame_cut_short_anywhere_is_passed() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let steering = Steering::load();
    for frame in [v4(), v6()] {
        // The kernel runs no program on less than an Ethernet header.
        for len in IP..frame.len() {
            assert_eq!(steering.verdict(&frame[..len]), Pass, "{len} of {} bytes", frame.len());
        }
    }
}

#[test]
fn only_the_served_ports_are_redirected() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let steering = Steering::load();
    let redirected: Vec<u16> =
        (0..=u16::MAX).filter(|&port| steering.verdict(&datagram(V4, port, 0)) == Redirect).collect();
    assert_eq!(redirected, PORTS);
}

/// Builds a served datagram with up to three faults, which mostly fall on its headers.
fn damaged_datagram(rng: &mut Rng) -> Vec<u8> {
    let payload_len = if rng.bool() { rng.usize(..64) } else { rng.usize(1440..1480) };
    let mut frame = datagram(rng.choice([V4, V6]).unwrap(), rng.choice(PORTS).unwrap(), payload_len);
    for _ in 0..rng.u8(..=3) {
        let at = rng.usize(..frame.len().min(UDP_V6 + 8));
        match rng.u8(..5) {
            0 => frame[at] ^= 1 << rng.u8(..8),
            1 => frame[at] = rng.u8(..),
            2 => frame[at] = frame[at].wrapping_add_signed(rng.i8(-2..=2)),
            3 => frame.resize(frame.len().saturating_add_signed(rng.isize(-12..=12)).max(IP), 0),
            _ => {
                let end = frame.len().min(at + rng.usize(1..=16));
                frame[at..end].fill(0);
            }
        }
    }
    frame
}

#[test]
fn the_program_agrees_with_the_reference_on_damaged_datagrams() {
    const CASES: u64 = 100_000;
    if !privileged(PRIVILEGES) {
        return;
    }
    let steering = Steering::load();
    let mut redirected = 0;
    for seed in 0..CASES {
        let frame = damaged_datagram(&mut Rng::with_seed(seed));
        let verdict = steering.verdict(&frame);
        assert_eq!(verdict, reference_verdict(&frame), "seed {seed}: {frame:02x?}");
        redirected += u64::from(verdict == Redirect);
    }
    assert!((CASES / 4..CASES * 3 / 4).contains(&redirected), "the cases are one-sided: {redirected} were redirected");
}
