//! Unusual packets. Each is tried on a new flow, and on a flow that is on the fast path.

use std::net::IpAddr;

use etherparse::IpNumber;
use net64_e2e::random_bytes;
use nix::sys::socket::{setsockopt, sockopt};

use crate::harness::craft::{CUSTOMER_TAG, Checksum, Datagram, SERVICE_TAG};
use crate::harness::{Family, Kind, Lab, Seen, Server, answered, compare, compare_over, unheard};

/// A tag with a priority and no VLAN.
const PRIORITY: u16 = 5 << 13;

/// A change to an ordinary datagram, with its name and what comes of it.
type Oddity<'a> = (&'static str, fn(&Seen) -> bool, &'a dyn Fn(&mut Datagram));

/// Sends each oddity as the first packet of a flow, and then on a flow that is on the fast path.
fn try_each(lab: &Lab, server: &mut Server, oddities: &[Oddity]) -> Vec<(&'static str, [Seen; 2])> {
    let player = lab.client();
    let try_one = |&(name, expected, change): &Oddity| {
        server.join(&player);
        let seen = [("a player's flow", &player), ("a new flow", &lab.client())].map(|(flow, client)| {
            let mut datagram = lab.craft(client);
            change(&mut datagram);
            let seen = server.observe(client, |_| lab.send(&datagram));
            assert!(expected(&seen), "{name}, on {flow}: {seen:?}");
            seen
        });
        (name, seen)
    };
    oddities.iter().map(try_one).collect()
}

fn heard(seen: &Seen) -> bool {
    seen.heard.len() == 1
}

#[test]
fn priority_tags_are_served_and_a_vlan_that_the_host_is_not_on_is_not() {
    compare(|lab| {
        let oddities: [Oddity; _] = [
            ("a priority tag", answered, &|it| it.tags = vec![(CUSTOMER_TAG, PRIORITY)]),
            ("two priority tags", answered, &|it| it.tags = vec![(SERVICE_TAG, PRIORITY), (CUSTOMER_TAG, 0)]),
            ("two VLANs", unheard, &|it| it.tags = vec![(SERVICE_TAG, 5), (CUSTOMER_TAG, 6)]),
            ("a VLAN inside a priority tag", unheard, &|it| it.tags = vec![(SERVICE_TAG, PRIORITY), (CUSTOMER_TAG, 6)]),
            ("a VLAN", unheard, &|it| it.tags = vec![(CUSTOMER_TAG, 5)]),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

#[test]
fn ipv4_options_and_damaged_headers() {
    const NO_OPERATION: u8 = 1;
    const RECORD_ROUTE: [u8; 8] = [7, 7, 4, 0, 0, 0, 0, 0];

    compare_over(&[Family::Ipv4], |lab| {
        lab.on_server("echo 0 > /proc/sys/net/ipv4/icmp_ratemask");
        let oddities: [Oddity; _] = [
            ("the longest options", answered, &|it| it.ipv4_options = vec![NO_OPERATION; 40]),
            ("record route", answered, &|it| it.ipv4_options = RECORD_ROUTE.into()),
            ("an option cut short", unheard, &|it| it.ipv4_options = RECORD_ROUTE[..4].into()),
            ("a bad header checksum", unheard, &|it| it.spoil_ipv4_checksum = true),
            ("version 5", unheard, &|it| it.edit_ip_packet = |bytes| bytes[0] = 0x55),
            ("a header of 16 bytes", unheard, &|it| it.edit_ip_packet = |bytes| bytes[0] = 0x44),
            ("a total length of zero", unheard, &|it| it.edit_ip_packet = |bytes| bytes[2..4].fill(0)),
            ("the reserved flag", answered, &|it| it.edit_ip_packet = |bytes| bytes[6] |= 0x80),
            ("UDP-Lite's protocol number", unheard, &|it| it.edit_ip_packet = |bytes| bytes[9] = 136),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

#[test]
fn ipv6_extension_headers_and_damaged_headers() {
    const HOP_BY_HOP: IpNumber = IpNumber::IPV6_HEADER_HOP_BY_HOP;
    const DESTINATION: IpNumber = IpNumber::IPV6_DESTINATION_OPTIONS;

    compare_over(&[Family::Ipv6], |lab| {
        lab.on_server("echo > /proc/sys/net/ipv6/icmp/ratemask");
        let oddities: [Oddity; _] = [
            ("hop-by-hop options", answered, &|it| it.extensions = vec![HOP_BY_HOP]),
            ("destination options", answered, &|it| it.extensions = vec![DESTINATION]),
            ("a spent route", answered, &|it| it.extensions = vec![IpNumber::IPV6_ROUTE_HEADER]),
            ("a chain", answered, &|it| it.extensions = vec![HOP_BY_HOP, DESTINATION]),
            ("a chain out of order", unheard, &|it| it.extensions = vec![DESTINATION, HOP_BY_HOP]),
            ("a datagram in one fragment", answered, &|it| it.fragment_len = Some(1000)),
            ("a flow label", answered, &|it| it.edit_ip_packet = |bytes| bytes[2..4].fill(7)),
            ("version 7", unheard, &|it| it.edit_ip_packet = |bytes| bytes[0] = 0x70),
            ("a payload length of zero", unheard, &|it| it.edit_ip_packet = |bytes| bytes[4..6].fill(0)),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

#[test]
fn the_udp_length_says_where_the_payload_ends() {
    compare(|lab| {
        let oddities: [Oddity; _] = [
            ("an empty datagram", answered, &|it| it.payload.clear()),
            ("padding", answered, &|it| it.padding_len = 17),
            ("nothing but padding", answered, &|it| {
                it.payload.clear();
                it.padding_len = 18;
            }),
            ("UDP shorter than IP", answered, &|it| it.trailer_len = 9),
            ("UDP longer than IP", unheard, &|it| it.missing_len = 1),
            ("UDP that runs into the padding", unheard, &|it| {
                it.missing_len = 1;
                it.padding_len = 17;
            }),
            ("IP longer than the frame", unheard, &|it| it.edit_ip_packet = |bytes| _ = bytes.pop()),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

#[test]
fn checksums_are_judged_as_the_kernel_judges_them() {
    compare(|lab| {
        let oddities: [Oddity; _] = [
            ("a good checksum", answered, &|_| {}),
            ("a bad checksum", unheard, &|it| it.checksum = Checksum::Bad),
            ("a bad checksum in fragments", unheard, &|it| {
                it.checksum = Checksum::Bad;
                it.fragment_len = Some(16);
            }),
            ("no checksum", lab.pick(answered as fn(&Seen) -> bool, unheard), &|it| it.checksum = Checksum::Absent),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

/// A crafted unfinished checksum lacks the flag by which the kernel knows a real one. Native XDP cannot see that flag,
/// so it takes `--strict-checksums` to tell the two apart on the fast path.
#[test]
fn a_forged_unfinished_checksum_is_refused_with_strict_checksums() {
    compare(|lab| {
        lab.on_client("ethtool -K client0 tx off");
        let mut server = lab.serve_with(if lab.kind.is_on_native_xdp() { "--strict-checksums" } else { "" });
        try_each(lab, &mut server, &[("an unfinished checksum", unheard, &|it| it.checksum = Checksum::Partial)])
    });
}

#[test]
fn an_unfinished_checksum_from_behind_veth_is_good_and_a_forged_one_opens_no_flow() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        lab.on_client("ethtool -K client0 tx on");
        let genuine = [&player, &lab.client()].map(|client| server.always(client, answered));

        let stranger = lab.client();
        let mut forged = lab.craft(&stranger);
        forged.checksum = Checksum::Partial;
        let forged = server.observe(&stranger, |_| lab.send(&forged));
        assert!(unheard(&forged), "{forged:?}");
        (genuine, forged)
    });
}

#[test]
fn fragments_out_of_order_are_reassembled() {
    compare(|lab| {
        let split = |len, fragment_len| {
            move |it: &mut Datagram| {
                it.payload = random_bytes(len);
                it.fragment_len = Some(fragment_len);
            }
        };
        let oddities: [Oddity; _] = [
            ("the shortest fragments", answered, &split(20, 8)),
            ("two fragments", answered, &split(1000, 512)),
            ("9,000 bytes", answered, &split(9000, 1400)),
            ("16,000 bytes", answered, &split(16_000, 1400)),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

#[test]
fn hardware_addresses_and_the_ttl() {
    compare(|lab| {
        let oddities: [Oddity; _] = [
            ("another host's MAC address", unheard, &|it| it.destination_mac[5] = 9),
            ("the broadcast MAC address", answered, &|it| it.destination_mac = [0xff; 6]),
            ("another source MAC address", answered, &|it| it.source_mac[5] = 9),
            ("a TTL of one", answered, &|it| it.ttl = 1),
            ("a TTL of zero", answered, &|it| it.ttl = 0),
        ];
        try_each(lab, &mut lab.serve(), &oddities)
    });
}

/// Sends datagrams from these sources to a server that does not answer.
fn forge_sources(
    lab: &Lab,
    sources: &[&'static str],
    expected: fn(&Seen) -> bool,
) -> Vec<Vec<(&'static str, [Seen; 2])>> {
    let mut server = lab.serve();
    server.echoes = false;
    let forge = |&source: &&'static str| {
        let ip: IpAddr = source.parse().unwrap();
        try_each(lab, &mut server, &[(source, expected, &|it| it.source.set_ip(ip))])
    };
    sources.iter().map(forge).collect()
}

#[test]
fn a_martian_source_is_not_heard() {
    compare(|lab| {
        let ipv4 = ["0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255"];
        forge_sources(lab, lab.pick(&ipv4, &["::1", "ff02::1"]), unheard)
    });
}

/// The kernel delivers such a packet, and leaves the danger to the server. A router may drop it instead.
#[test]
fn an_ipv6_source_that_looks_like_an_ipv4_client_is_not_taken_for_that_client() {
    compare_over(&[Family::Ipv6], |lab| {
        let harmless: fn(&Seen) -> bool = |seen| seen.heard.iter().all(|heard| heard.peer.is_ipv6());
        forge_sources(lab, &["::ffff:192.0.2.2"], if lab.kind == Kind::Kernel { heard } else { harmless });
    });
}

/// The kernel refuses such a source over IPv4, and delivers it over IPv6.
#[test]
fn a_source_that_is_one_of_the_hosts_own_addresses() {
    compare(|lab| {
        lab.on_server("ip address add ${near}3/$bits dev $iface $nodad");
        let sources = lab.pick(["192.0.2.1", "192.0.2.3"], ["2001:db8::1", "2001:db8::3"]);
        forge_sources(lab, &sources, lab.pick(unheard as fn(&Seen) -> bool, heard))
    });
}

#[test]
fn a_source_port_of_zero_is_heard() {
    compare(|lab| {
        let mut server = lab.serve();
        server.echoes = false;
        try_each(lab, &mut server, &[("port zero", heard, &|it| it.source.set_port(0))])
    });
}

#[test]
fn merged_datagrams_arrive_one_by_one() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        lab.on_client("ethtool -K client0 tx on");
        // The first train is short enough to pass for one ordinary datagram.
        [(450, 100), (12_500, 1200)].map(|(len, segment_len)| {
            [&player, &lab.client()].map(|client| {
                setsockopt(&client.socket, sockopt::UdpGsoSegment, &segment_len).unwrap();
                let train = random_bytes(len);
                let seen = server.observe(client, |_| _ = client.socket.send_to(&train, client.target).unwrap());
                let echoes = seen.replies.iter().map(|reply| &reply.payload.0);
                assert!(echoes.eq(train.chunks(segment_len as usize)), "{seen:?}");
                // A router may merge the echoes again, so the frames can differ.
                (seen.heard, seen.replies)
            })
        })
    });
}
