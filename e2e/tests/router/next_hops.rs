//! Replies take the next hop that the kernel would choose.
//!
//! The client's host is also the gateway to 198.51.100.7 and 2001:db8:1::7, which it has on its loopback. Other
//! gateways are permanent neighbours with made-up hardware addresses, and a packet socket sees which one a reply is
//! for.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use net64_e2e::{Client, Setup, TEST_TIMEOUT, TestRouter, run_on};
use net64_testbed::{Process, wait_until};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth};

const GATEWAY_A: [u8; 6] = [2, 0, 0, 0, 0, 0xa];
const GATEWAY_B: [u8; 6] = [2, 0, 0, 0, 0, 0xb];

struct Internet {
    router: TestRouter,
    _echo: Process,
    tap: OwnedFd,
}

impl Internet {
    fn new() -> Option<Self> {
        let router = Setup::Xdp.can_run().then(|| TestRouter::start(Setup::Xdp, "--idle-timeout off"))?;
        let client = router.client_host();
        run_on(client, "ip address add 198.51.100.7/32 dev lo; ip address add 2001:db8:1::7/128 dev lo");
        for (name, ips) in [("a", ["192.0.2.10", "2001:db8::10"]), ("b", ["192.0.2.11", "2001:db8::11"])] {
            for ip in ips {
                run_on(router.server(), &format!("ip neighbour add {ip} lladdr 02:00:00:00:00:0{name} dev server0"));
            }
        }
        let open =
            || rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, Some(eth::ALL));
        Some(Self { tap: client.namespace.run(open).unwrap(), _echo: router.echo(""), router })
    }

    fn client(&self, from: &str, to: &str) -> Client {
        let socket = self.router.client_host().namespace.run(|| UdpSocket::bind((from, 0))).unwrap();
        socket.connect(SocketAddr::new(to.parse().unwrap(), self.router.port)).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        Client(socket)
    }

    /// Waits until XDP sends the client's replies to this hardware address.
    fn assert_replies_go_to(&self, client: &Client, next_hop: [u8; 6]) {
        let server = self.router.server().mac;
        // Each mark is the count of replies through the kernel when it was sent.
        let tag = fastrand::u64(..).to_ne_bytes();
        let mut frame = [0; 2048];

        let goes_there = || {
            let frames = std::iter::from_fn(|| {
                rustix::net::recv(&self.tap, &mut frame, RecvFlags::DONTWAIT).ok().map(|(len, _)| frame[..len].to_vec())
            });
            let replies: Vec<_> = frames.filter(|frame| frame.starts_with(&[next_hop, server].concat())).collect();
            let mark = [tag, self.router.status().packets.sent_by.socket.to_ne_bytes()].concat();
            // An ICMP error for an earlier packet may be reported here.
            _ = client.0.send(&mark);
            replies.iter().any(|reply| reply.ends_with(&mark)).then_some(())
        };
        wait_until(&format!("a reply by XDP to {next_hop:02x?}"), goes_there).unwrap();
    }
}

#[test]
fn replies_follow_the_route_and_not_the_way_that_the_request_came() {
    let Some(net) = Internet::new() else { return };
    for (ip, from, to, a, b) in [
        ("ip -4", "198.51.100.7", "192.0.2.1", "192.0.2.10", "192.0.2.11"),
        ("ip -6", "2001:db8:1::7", "2001:db8::1", "2001:db8::10", "2001:db8::11"),
    ] {
        let client = net.client(from, to);
        let change = |command: String, next_hop| {
            run_on(net.router.server(), &command);
            net.assert_replies_go_to(&client, next_hop);
        };
        change(
            format!("{ip} route add default via {a} metric 10; {ip} route add default via {b} metric 20"),
            GATEWAY_A,
        );
        change(format!("{ip} route del default via {a}"), GATEWAY_B);
        change(format!("{ip} route add {from} via {a}"), GATEWAY_A);
        change(format!("{ip} route add default via {b} table 7; {ip} rule add from {to} table 7"), GATEWAY_B);
        change(format!("{ip} neighbour replace {b} lladdr 02:00:00:00:00:0a dev server0"), GATEWAY_A);
    }
    assert_eq!(net.router.status().sessions.accepted, 2);
    assert_eq!(run_on(net.router.server(), "ip neighbour show nud permanent").lines().count(), 4);
}

#[test]
fn each_served_address_follows_its_own_routing_rule() {
    let Some(net) = Internet::new() else { return };
    let server = net.router.server();
    run_on(server, "ip address add 192.0.2.9/24 dev server0; ip route add default via 192.0.2.10");
    run_on(
        server,
        "ip -4 route add 0.0.0.0/0 via inet6 2001:db8::11 dev server0 table 7; ip rule add from 192.0.2.9 table 7",
    );
    net.assert_replies_go_to(&net.client("198.51.100.7", "192.0.2.9"), GATEWAY_B);
    net.assert_replies_go_to(&net.client("198.51.100.7", "192.0.2.1"), GATEWAY_A);
}

#[test]
fn a_client_on_the_link_is_answered_at_its_neighbour_entry() {
    let Some(net) = Internet::new() else { return };
    let client = net.router.client();
    net.assert_replies_go_to(&client, net.router.client_host().mac);
    run_on(net.router.server(), "ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:0b dev server0");
    net.assert_replies_go_to(&client, GATEWAY_B);
}

#[test]
fn a_gateway_that_fails_over_without_a_word_is_found_again() {
    let Some(net) = Internet::new() else { return };
    let server = net.router.server();
    let gateway = net.router.client_host();
    // The gateway never asks for the server's address, so it never gives its own away.
    let keep_quiet = "ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:64:01 dev client0";
    run_on(gateway, keep_quiet);
    run_on(server, "ip ntable change name arp_cache dev server0 base_reachable 300 delay_probe 100 retrans 100");
    run_on(server, "ip route add default via 192.0.2.2");
    let client = net.client("198.51.100.7", "192.0.2.1");
    net.assert_replies_go_to(&client, gateway.mac);

    run_on(gateway, &format!("ip link set client0 address 02:00:00:00:00:0c; {keep_quiet}"));
    net.assert_replies_go_to(&client, [2, 0, 0, 0, 0, 0xc]);
}

#[test]
fn a_reply_over_its_routes_mtu_is_fragmented_and_one_with_no_route_is_counted() {
    let Some(net) = Internet::new() else { return };
    let router = &net.router;
    let client = net.client("198.51.100.7", "192.0.2.1");
    client.send(b"no way back");
    router.wait_for("the drop", |status| status.drops["send_failed"] == 1);

    run_on(router.server(), "ip route add default via 192.0.2.2 mtu 1200");
    router.assert_echoes_by_xdp(&client);
    let before = router.status().packets.sent_by.socket;
    client.assert_echo(1200 - 28);
    client.assert_echo(1200 - 27);
    router.wait_for("one reply through the kernel", |status| status.packets.sent_by.socket == before + 1);
}

#[test]
fn an_ipv6_reply_over_the_links_ipv6_mtu_goes_through_the_kernel() {
    let Some(net) = Internet::new() else { return };
    run_on(net.router.server(), "echo 1280 > /proc/sys/net/ipv6/conf/server0/mtu");
    let client = net.client("2001:db8::2", "2001:db8::1");
    net.router.wait_for("a reply through the kernel", |status| {
        client.assert_echo(1400);
        status.packets.sent_by.socket > 0
    });
    net.router.assert_echoes_by_xdp(&client);
}

#[test]
fn routing_that_cannot_be_followed_leaves_replies_to_the_kernel_and_says_so() {
    let Some(net) = Internet::new() else { return };
    run_on(net.router.server(), "ip rule add ipproto udp sport 7777 table 7");
    net.router.wait_for("the reason", |status| status.backend_reason.contains("a routing rule looks at ports"));
    let client = net.router.client();
    client.assert_echo(100);
    net.router
        .wait_for("the count", |status| (status.packets.received_by.xdp, status.packets.sent_by.socket) == (1, 1));

    run_on(net.router.server(), "ip rule del table 7");
    net.router.assert_echoes_by_xdp(&client);
}

#[test]
fn a_link_local_client_is_answered_by_xdp_and_through_the_kernel() {
    let Some(net) = Internet::new() else { return };
    run_on(net.router.server(), "ip address add fe80::1/64 dev server0 nodad");
    let link = run_on(net.router.client_host(), "ip -oneline link show client0");
    let server = format!("[fe80::1%{}]:7777", link.split(':').next().unwrap());
    let client = net.router.client_of(server.parse().unwrap(), 0);
    net.router.assert_echoes_by_xdp(&client);
    client.assert_echo(3000);
}
