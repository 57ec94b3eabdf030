//! Unusual packets. Net64 delivers what a plain kernel socket would, and each of a flow's packets to one session.

mod comparison;
mod craft;
mod sys;

use std::net::{IpAddr, SocketAddr, UdpSocket};

use etherparse::IpNumber;
use net64_e2e::{Sandbox, Setup, TestRouter, drops, on_every_setup, run_on, succeed};
use net64_router::status::Backend;
use net64_testbed::{Namespace, Network};

use self::comparison::Outcome::{ByKernel, Dropped, Steered, Unseen};
use self::comparison::{Comparison, received_by};
use self::craft::{CUSTOMER_TAG, Checksum, PAYLOAD, SERVICE_TAG};

/// A tag with a priority and no VLAN.
const PRIORITY: u16 = 5 << 13;

/// Runs `test` over each family, with each copy of the program and in each mode.
fn on_every_mode(test: impl Fn(&Comparison, Setup)) {
    for setup in [Setup::Xdp, Setup::XdpJumbo, Setup::XdpGeneric].into_iter().filter(|setup| setup.can_run()) {
        for ipv6 in [false, true] {
            println!("on {setup:?}, with IPv6: {ipv6}");
            test(&Comparison::new(TestRouter::start(setup, ""), ipv6), setup);
        }
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|n| (n % 251) as u8).collect()
}

/// Returns the address of host `number` on the test network's subnet, or on a second one.
fn address(ipv6: bool, second_subnet: bool, number: u8) -> IpAddr {
    match (ipv6, second_subnet) {
        (false, false) => [192, 0, 2, number].into(),
        (false, true) => [198, 51, 100, number].into(),
        (true, _) => [0x2001, 0xdb8, second_subnet.into(), 0, 0, 0, 0, u16::from(number)].into(),
    }
}

#[test]
fn priority_tags_are_served_and_a_vlan_that_the_host_is_not_on_is_not() {
    on_every_mode(|comparison, _| {
        for (what, outcome, tags) in [
            ("a priority tag", ByKernel, &[(CUSTOMER_TAG, PRIORITY)][..]),
            ("two priority tags", ByKernel, &[(SERVICE_TAG, PRIORITY), (CUSTOMER_TAG, 0)]),
            ("a VLAN", Unseen, &[(CUSTOMER_TAG, 5)]),
            ("two VLANs", Unseen, &[(SERVICE_TAG, 5), (CUSTOMER_TAG, 6)]),
            ("a VLAN inside a priority tag", Unseen, &[(SERVICE_TAG, PRIORITY), (CUSTOMER_TAG, 6)]),
        ] {
            comparison.expect(what, outcome, |it| it.tags = tags.into());
        }
    });
}

/// A bridge moves the tag into metadata before its own XDP program runs, as a NIC with VLAN offload does.
#[test]
fn a_tag_stripped_into_metadata_is_hidden_from_xdp() {
    if !Setup::XdpGeneric.can_run() {
        return;
    }
    let network = Network::new(1).unwrap();

    for line in [
        "ip link add bridge0 type bridge",
        "ip address flush dev server0",
        "ip link set server0 master bridge0",
        "ip address add 192.0.2.1/24 dev bridge0",
        "ip link set bridge0 up",
    ] {
        run_on(&network.server, line);
    }

    run_on(&network.client, "ethtool -K client0 tx off");
    let router = Sandbox::new(Some(network)).start_router("--backend xdp --iface bridge0 --listen 192.0.2.1");
    assert_eq!(router.status().backend, Backend::XdpGeneric);
    let comparison = Comparison::new(router, false);
    comparison.expect("a priority tag", Steered, |it| it.tags = vec![(CUSTOMER_TAG, PRIORITY)]);
    comparison.expect("an inner VLAN", Unseen, |it| it.tags = vec![(SERVICE_TAG, 0), (CUSTOMER_TAG, 5)]);
    let foreign = comparison.datagram(|it| it.tags = vec![(CUSTOMER_TAG, 5)]);
    assert_eq!(comparison.plain_socket_gets(&foreign), None);
    comparison.expect_at_router("a VLAN", Steered, &foreign);
}

#[test]
fn ip_options_and_extension_headers_come_through_the_kernel() {
    /// The source of what draws an ICMP error, which would fail the next call on the client's socket.
    const UNUSED_PORT: u16 = 9;
    const NO_OPERATION: u8 = 1;
    const RECORD_ROUTE: [u8; 8] = [7, 7, 4, 0, 0, 0, 0, 0];
    const HOP_BY_HOP: IpNumber = IpNumber::IPV6_HEADER_HOP_BY_HOP;
    const DESTINATION: IpNumber = IpNumber::IPV6_DESTINATION_OPTIONS;

    on_every_mode(|comparison, _| {
        if comparison.is_ipv6() {
            comparison.expect("hop-by-hop options", ByKernel, |it| it.extensions = vec![HOP_BY_HOP]);
            comparison.expect("destination options", ByKernel, |it| it.extensions = vec![DESTINATION]);
            comparison.expect("a spent route", ByKernel, |it| it.extensions = vec![IpNumber::IPV6_ROUTE_HEADER]);
            comparison.expect("a chain", ByKernel, |it| it.extensions = vec![HOP_BY_HOP, DESTINATION]);
            comparison.expect("a chain out of order", Unseen, |it| {
                it.extensions = vec![DESTINATION, HOP_BY_HOP];
                it.source.set_port(UNUSED_PORT);
            });
        } else {
            comparison.expect("the longest options", ByKernel, |it| it.ipv4_options = vec![NO_OPERATION; 40]);
            comparison.expect("record route", ByKernel, |it| it.ipv4_options = RECORD_ROUTE.into());
            comparison.expect("an option cut short", Unseen, |it| {
                it.ipv4_options = RECORD_ROUTE[..4].into();
                it.source.set_port(UNUSED_PORT);
            });
        }
    });
}

#[test]
fn the_udp_length_says_where_the_payload_ends() {
    on_every_mode(|comparison, _| {
        comparison.expect("padding", Steered, |it| it.padding_len = 17);
        comparison.expect("nothing but padding", Steered, |it| {
            it.payload.clear();
            it.padding_len = 18;
        });
        comparison.expect("UDP shorter than IP", ByKernel, |it| it.trailer_len = 9);
        comparison.expect("UDP longer than IP", Unseen, |it| it.missing_len = 1);
        comparison.expect("UDP that runs into the padding", Unseen, |it| {
            it.missing_len = 1;
            it.padding_len = 17;
        });
    });
}

#[test]
fn checksums_are_judged_as_the_kernel_judges_them() {
    on_every_mode(|comparison, _| {
        comparison.expect("a good checksum", Steered, |_| {});
        comparison.expect("a bad checksum", Dropped("bad_checksum"), |it| it.checksum = Checksum::Bad);
        comparison.expect("a bad checksum in fragments", Unseen, |it| {
            it.checksum = Checksum::Bad;
            it.fragment_len = Some(16);
        });
        if comparison.is_ipv6() {
            comparison.expect("no checksum", Dropped("bad_checksum"), |it| it.checksum = Checksum::Absent);
        } else {
            comparison.expect("no checksum", Steered, |it| it.checksum = Checksum::Absent);
            comparison.expect("a bad IP checksum", Dropped("bad_checksum"), |it| it.spoil_ipv4_checksum = true);
        }
    });
}

#[test]
fn a_partial_checksum_is_trusted_in_native_mode_and_left_to_the_kernel_in_generic_mode() {
    on_every_mode(|comparison, setup| {
        let generic = setup == Setup::XdpGeneric;
        run_on(&comparison.network().client, "ethtool -K client0 tx on");
        let before = comparison.router.status();
        comparison.client.assert_echo(100);
        let [xdp, socket] = received_by(&before);
        let after = comparison.router.status();
        assert_eq!(received_by(&after), if generic { [xdp, socket + 1] } else { [xdp + 1, socket] });
        assert_eq!(after.packets.partial_checksums - before.packets.partial_checksums, u64::from(!generic));

        // A crafted one lacks the flag by which the kernel knows the real thing, and which XDP cannot see.
        let unflagged = comparison.datagram(|it| it.checksum = Checksum::Partial);
        comparison.expect_at_router(
            "an unflagged partial checksum",
            if generic { Unseen } else { Steered },
            &unflagged,
        );
    });
}

#[test]
fn fragments_out_of_order_are_reassembled() {
    on_every_mode(|comparison, _| {
        for (len, fragment_len) in [(20, 8), (1000, 512), (9000, 1400), (16_000, 1400)] {
            comparison.expect("fragments", ByKernel, |it| {
                it.payload = pattern(len);
                it.fragment_len = Some(fragment_len);
            });
        }
    });
}

#[test]
fn a_jumbo_mtu_keeps_native_mode_and_only_long_frames_go_through_the_kernel() {
    if !Setup::XdpJumbo.can_run() {
        return;
    }
    for (ipv6, headers) in [(false, 42), (true, 62)] {
        let comparison = Comparison::new(TestRouter::start(Setup::XdpJumbo, ""), ipv6);
        for (frame_len, outcome) in
            [(1515, Steered), (1792, Steered), (1793, ByKernel), (4096, ByKernel), (9014, ByKernel)]
        {
            comparison.expect(&format!("{frame_len} bytes"), outcome, |it| it.payload = pattern(frame_len - headers));
        }
        comparison.expect("padding into a second buffer", ByKernel, |it| it.padding_len = 8000);
    }
}

#[test]
fn a_frame_for_another_mac_is_not_served() {
    on_every_mode(|comparison, _| {
        comparison.expect("another unicast MAC", Unseen, |it| it.destination_mac[5] = 9);
        comparison.expect("the broadcast MAC", ByKernel, |it| it.destination_mac = [0xff; 6]);
    });
}

#[test]
fn a_packet_from_another_of_the_hosts_ipv4_addresses_is_not_served() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let network = Network::new(1).unwrap();
    run_on(&network.server, "ip address add 192.0.2.3/24 dev server0");
    let comparison = Comparison::new(Sandbox::new(Some(network)).start_router("--backend xdp --iface server0"), false);
    for number in [1, 3] {
        comparison.expect("our own address", Unseen, |it| it.source.set_ip(address(false, false, number)));
    }
}

#[test]
fn a_forwarding_host_forwards_what_is_for_a_served_port_elsewhere() {
    on_every_mode(|comparison, _| {
        let server = &comparison.network().server;
        let ipv6 = comparison.is_ipv6();
        let near = address(ipv6, true, 1);
        let far = address(ipv6, true, 2);
        let (prefix, forwarding) =
            if ipv6 { ("64 nodad", "ipv6/conf/all/forwarding") } else { ("24", "ipv4/ip_forward") };
        let beyond = Namespace::new().unwrap();
        let ip_beyond = |line: &str| succeed(beyond.command("ip").args(line.split_whitespace()));
        ip_beyond(&format!(
            "link add far0 address 02:00:00:00:64:03 type veth peer near0 netns {}",
            comparison.router.process.pid()
        ));
        ip_beyond(&format!("address add dev far0 {far}/{prefix}"));
        ip_beyond("link set far0 up");
        run_on(server, &format!("ip address add dev near0 {near}/{prefix}"));
        run_on(server, "ip link set near0 up");
        run_on(server, &format!("ip neighbour add {far} lladdr 02:00:00:00:64:03 dev near0"));
        ip_beyond(&format!("route add default via {near}"));
        server.namespace.run(|| std::fs::write(format!("/proc/sys/net/{forwarding}"), "1")).unwrap();

        let receiver = beyond.run(|| UdpSocket::bind((far, comparison.router.port))).unwrap();
        receiver.set_nonblocking(true).unwrap();
        let passing = comparison.datagram(|it| it.destination = SocketAddr::new(far, comparison.router.port));
        let mut buffer = [0; 100];
        // The new link drops packets until the kernel has started its queues.
        let len = net64_testbed::wait_until("the datagram to be forwarded", || {
            comparison.expect_at_router("an address beyond the host", Unseen, &passing);
            receiver.recv(&mut buffer).ok()
        });
        assert_eq!(&buffer[..len.unwrap()], PAYLOAD);
    });
}

on_every_setup!(merged_datagrams_arrive_one_by_one);

fn merged_datagrams_arrive_one_by_one(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    if setup == Setup::XdpGeneric {
        run_on(router.client_host(), "ethtool -K client0 tx on");
    }
    let mut datagrams = 0;

    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        // The first train is short enough to pass for one ordinary datagram.
        for (len, segment_len) in [(450, 100), (12_500, 1200)] {
            sys::set_segment_len(&client.0, segment_len as i32);
            let train = pattern(len);
            client.send(&train);
            let mut sent: Vec<_> = train.chunks(segment_len).collect();
            let mut echoes: Vec<_> = sent.iter().map(|_| client.recv()).collect();
            sent.sort();
            echoes.sort();
            assert!(echoes == sent, "a train of {len} bytes");
            datagrams += sent.len() as u64;
        }
    }

    // Native XDP on veth makes the sender split them.
    let status = router.status();
    assert_eq!(received_by(&status), if status.backend == Backend::XdpCopy { [datagrams, 0] } else { [0, datagrams] });
    assert_eq!(status.sessions.accepted + status.sessions.pending, 2);
    assert_eq!(drops(&status), []);
}
