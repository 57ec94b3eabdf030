//! Replies take the next hop that the kernel would choose, and requests pass its reverse-path filter.
//!
//! Gateways A and B are permanent neighbours with made-up hardware addresses. The wire shows which one a reply is for.

use crate::harness::{Chain, Client, Family, Lab, PORT, Seen, Server};
use crate::harness::{answered, answered_with, compare, compare_over, sent_to, unanswered, unheard};

/// The hardware address of `near(10)`.
const GATEWAY_A: [u8; 6] = [2, 0, 0, 0, 0, 0xa];
/// The hardware address of `near(11)`.
const GATEWAY_B: [u8; 6] = [2, 0, 0, 0, 0, 0xb];

/// Adds both gateways, and a default route through A.
fn add_gateways(lab: &Lab) {
    lab.on_server(
        "ip neighbour add ${near}10 lladdr 02:00:00:00:00:0a dev $iface
        ip neighbour add ${near}11 lladdr 02:00:00:00:00:0b dev $iface
        ip route add default via ${near}10 metric 10",
    );
}

/// Checks that a client's replies soon go to a next hop, and still do once they are back on the fast path.
#[track_caller]
fn follows(server: &mut Server, client: &Client, next_hop: [u8; 6]) -> Seen {
    server.soon(client, sent_to(next_hop));
    server.join(client);
    server.always(client, sent_to(next_hop))
}

/// Joins the two hosts by a second link, on the subnet `far`.
fn add_second_link(lab: &Lab) {
    lab.add_link("second0", 1500, [(&lab.server().namespace, lab.far(1)), (&lab.clients().namespace, lab.far(2))]);
}

#[test]
fn replies_follow_the_route_and_not_the_way_that_the_request_came() {
    compare(|lab| {
        add_gateways(lab);
        let mut server = lab.serve();
        let player = lab.far_client();
        [
            ("ip route add default via ${near}11 metric 20", GATEWAY_A),
            ("ip route del default via ${near}10", GATEWAY_B),
            ("ip route add ${far}7 via ${near}10", GATEWAY_A),
            (
                "ip route add default via ${near}11 table 7; ip $family rule add from $server to ${far}7 table 7",
                GATEWAY_B,
            ),
            ("ip neighbour replace ${near}11 lladdr 02:00:00:00:00:0a dev $iface", GATEWAY_A),
        ]
        .map(|(change, next_hop)| {
            lab.on_server(change);
            follows(&mut server, &player, next_hop)
        })
    });
}

#[test]
fn replies_follow_a_nexthop_object() {
    compare(|lab| {
        add_gateways(lab);
        lab.on_server(
            "echo 0 > /proc/sys/net/ipv4/nexthop_compat_mode
            ip nexthop add id 1 via ${near}10 dev $iface
            ip route add ${far}7 nhid 1",
        );
        let mut server = lab.serve();
        let player = lab.far_client();
        let before = follows(&mut server, &player, GATEWAY_A);
        lab.on_server("ip nexthop replace id 1 via ${near}11 dev $iface");
        [before, follows(&mut server, &player, GATEWAY_B)]
    });
}

#[test]
fn each_served_address_follows_its_own_routing_rule() {
    compare(|lab| {
        add_gateways(lab);
        lab.on_server(
            "ip address add ${near}9/$bits dev $iface $nodad
            ip route add default via ${near}11 table 7
            ip $family rule add from ${near}9 to ${far}7 table 7",
        );
        let mut server = lab.serve();
        let second = follows(&mut server, &lab.far_client().to((lab.near(9), PORT)), GATEWAY_B);
        [second, follows(&mut server, &lab.far_client(), GATEWAY_A)]
    });
}

#[test]
fn an_ipv4_route_may_have_an_ipv6_gateway() {
    compare_over(&[Family::Ipv4], |lab| {
        lab.on_server(
            "ip neighbour add 2001:db8::11 lladdr 02:00:00:00:00:0b dev $iface
            ip -4 route add 0.0.0.0/0 via inet6 2001:db8::11 dev $iface",
        );
        follows(&mut lab.serve(), &lab.far_client(), GATEWAY_B)
    });
}

#[test]
fn a_routing_rule_for_ports_parts_two_flows_of_one_client() {
    compare(|lab| {
        add_gateways(lab);
        let mut server = lab.serve();
        let clients = [lab.far_client(), lab.far_client()];
        server.join_all(&clients);
        let rule = format!("ipproto $udp sport 7777 dport {} table 7", clients[1].port());
        lab.on_server(&format!("ip route add default via ${{near}}11 table 7; ip $family rule add {rule}"));
        let parted = [follows(&mut server, &clients[1], GATEWAY_B), follows(&mut server, &clients[0], GATEWAY_A)];
        lab.on_server("ip $family rule del table 7");
        (parted, follows(&mut server, &clients[1], GATEWAY_A))
    });
}

#[test]
fn a_firewall_mark_chooses_the_gateway() {
    compare(|lab| {
        add_gateways(lab);
        lab.on_server("ip route add default via ${near}11 table 7; ip $family rule add fwmark 7 table 7");
        let mut server = lab.serve();
        let player = lab.far_client();
        let before = follows(&mut server, &player, GATEWAY_A);
        lab.add_rule(Chain::Reroute, "udp sport 7777 meta mark set 7");
        [before, follows(&mut server, &player, GATEWAY_B)]
    });
}

#[test]
fn a_mark_that_conntrack_keeps_from_the_request_chooses_the_gateway() {
    compare(|lab| {
        add_gateways(lab);
        let marked = lab.far_client();
        lab.on_server("ip route add default via ${near}11 table 7; ip $family rule add fwmark 7 table 7");
        lab.add_rule(Chain::Input, &format!("udp sport {} ct mark set 7", marked.port()));
        lab.add_rule(Chain::Reroute, "meta mark set ct mark");
        let mut server = lab.serve();
        [follows(&mut server, &marked, GATEWAY_B), follows(&mut server, &lab.far_client(), GATEWAY_A)]
    });
}

#[test]
fn a_client_on_the_link_is_answered_at_its_neighbour_entry() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        let before = server.always(&player, sent_to(lab.clients().mac));
        lab.on_server("ip neighbour replace $client lladdr 02:00:00:00:00:0b dev $iface");
        let replaced = follows(&mut server, &player, GATEWAY_B);
        lab.on_server("ip neighbour del $client dev $iface");
        [before, replaced, follows(&mut server, &player, lab.clients().mac)]
    });
}

#[test]
fn a_gateway_that_fails_over_without_a_word_is_found_again() {
    compare(|lab| {
        let table = lab.pick("arp_cache", "ndisc_cache");
        let impatient = "base_reachable 300 delay_probe 100 retrans 100";
        lab.on_server(&format!(
            "ip ntable change name {table} dev $iface {impatient}; ip route add default via $client"
        ));
        // The gateway never asks for the server's address, so it never gives its own away.
        let keep_quiet = "ip neighbour replace $server lladdr 02:00:00:00:64:01 dev client0";
        lab.on_client(keep_quiet);
        let mut server = lab.serve();
        let player = lab.far_client();
        server.join(&player);

        lab.on_client(&format!("ip link set client0 address 02:00:00:00:00:0b; {keep_quiet}"));
        server.soon(&player, |seen| answered(seen) && sent_to(GATEWAY_B)(seen))
    });
}

#[test]
fn replies_come_from_the_interfaces_new_hardware_address() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        lab.on_server("ip link set $iface address 02:00:00:00:00:0c");
        lab.on_client("ip neighbour flush dev client0");
        let is_from_new_address = answered_with(|frame| frame.source_mac.0 == [2, 0, 0, 0, 0, 0xc]);
        server.soon(&player, &is_from_new_address);
        server.join(&player);
        server.always(&player, &is_from_new_address)
    });
}

#[test]
fn a_player_with_no_route_back_is_heard_and_not_answered() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = lab.far_client();
        let no_route = server.always(&player, unanswered);
        lab.on_server("ip route add default via $client");

        let refused = ["blackhole", "unreachable", "prohibit"].map(|kind| {
            server.join(&player);
            lab.on_server(&format!("ip route add {kind} ${{far}}7"));
            let seen = server.soon(&player, unanswered);
            lab.on_server(&format!("ip route del {kind} ${{far}}7"));
            seen
        });
        (no_route, refused, server.soon(&player, answered))
    });
}

#[test]
fn replies_leave_by_another_interface_if_the_route_says_so() {
    compare(|lab| {
        add_second_link(lab);
        let mut server = lab.serve();
        let player = server.player();
        lab.on_server("ip route add $client via ${far}2");
        let asymmetric = server.soon(&player, |seen| answered(seen) && seen.frames.is_empty());
        lab.on_server("ip route del $client via ${far}2");
        [asymmetric, follows(&mut server, &player, lab.clients().mac)]
    });
}

#[test]
fn a_flow_that_is_admitted_on_another_interface_is_not_admitted_on_the_served_one() {
    compare(|lab| {
        add_second_link(lab);
        lab.add_rule(Chain::Input, "iifname $iface udp dport 7777 drop");
        let client = lab.client();
        lab.on_client(&format!(
            "ip route add $server via ${{far}}1 table 7; ip $family rule add ipproto $udp sport {} table 7",
            client.port()
        ));
        let mut server = lab.serve();
        let admitted = server.always(&client, answered);
        lab.on_client("ip $family rule del table 7");
        [admitted, server.always(&client, unheard)]
    });
}

#[test]
fn the_reverse_path_filter_cuts_off_a_player_whose_route_moves() {
    compare(|lab| {
        add_second_link(lab);
        lab.on_server("ip route add ${far}7 via $client");
        match lab.family {
            Family::Ipv4 => _ = lab.on_server("echo 1 > /proc/sys/net/ipv4/conf/$iface/rp_filter"),
            Family::Ipv6 => lab.add_rule(Chain::Raw, "udp dport 7777 fib saddr . iif oif missing drop"),
        }
        let mut server = lab.serve();
        let player = lab.far_client();
        server.join(&player);
        lab.on_server("ip route del ${far}7");
        [server.soon(&player, unheard), server.always(&lab.far_client(), unheard)]
    });
}

#[test]
fn turning_the_reverse_path_filter_on_cuts_off_a_player() {
    compare_over(&[Family::Ipv4], |lab| {
        // Replies are marked, and so leave by the served interface. The filter sees no mark, and expects the other one.
        add_second_link(lab);
        lab.on_server("ip route add ${far}7 via $client table 7; ip rule add fwmark 7 table 7");
        lab.add_rule(Chain::Reroute, "udp sport 7777 meta mark set 7");
        let mut server = lab.serve();
        let player = lab.far_client();
        server.join(&player);
        lab.on_server("echo 1 > /proc/sys/net/ipv4/conf/$iface/rp_filter");
        server.soon(&player, unheard)
    });
}

#[test]
fn a_forwarding_host_forwards_what_is_for_the_served_port_elsewhere() {
    compare(|lab| {
        let beyond = lab.add_host_behind(lab.server(), 1500);
        let mut server = lab.serve();
        let client = server.player().to((lab.far(2), PORT));
        let receiver = Client::bind(&beyond, client.target, client.address());
        let at_server = server.always(&client, unheard);
        let forwarded = receiver.take_replies();
        assert!(!forwarded.is_empty());
        (at_server, forwarded)
    });
}
