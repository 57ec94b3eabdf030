//! The fields of the IP header: what the server learns of a request's, and what the host puts in a reply's.

use std::collections::BTreeSet;

use net64_e2e::set_tos;

use crate::harness::{
    Chain, Client, Family, Server, answered, answered_with, compare, compare_over, sent_to, unanswered,
};

/// The DSCP for expedited forwarding, as it lies in the TOS byte.
const EF: u8 = 46 << 2;
/// The DSCP of class 1, as it lies in the TOS byte.
const CS1: u8 = 8 << 2;
/// The ECN field's values that are not zero.
const ECT_1: u8 = 1;
const ECT_0: u8 = 2;
const CONGESTION: u8 = 3;

/// Returns the IPv4 identifications or IPv6 flow labels of twenty replies.
fn ids(server: &mut Server, client: &Client) -> BTreeSet<u32> {
    (0..20).map(|_| server.exchange(client).frames[0].id.0).collect()
}

#[test]
fn replies_have_the_kernels_headers_from_the_first_and_on_the_fast_path() {
    compare(|lab| {
        let mut server = lab.serve();
        let client = lab.client();
        let first = server.always(&client, answered_with(|frame| frame.ttl == 64));
        server.join(&client);
        [first, server.always(&client.with_len(lab.pick(1472, 1452)), answered_with(|frame| frame.len == 1500))]
    });
}

#[test]
pub fn a_rule_sets_the_dscp_and_the_ttl() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        lab.add_rule(Chain::Postrouting, "udp sport 7777 $ip dscp set ef");
        let marked = server.soon(&player, answered_with(|frame| frame.tos == EF));
        server.join(&player);
        lab.add_rule(Chain::Output, lab.pick("udp sport 7777 ip ttl set 9", "udp sport 7777 ip6 hoplimit set 9"));
        server.soon(&player, answered_with(|frame| frame.ttl == 9));
        server.join(&player);
        [marked, server.always(&player, answered_with(|frame| (frame.tos, frame.ttl) == (EF, 9)))]
    });
}

#[test]
fn a_rule_at_netdev_egress_sets_the_dscp() {
    compare(|lab| {
        lab.add_rule(Chain::Egress, "udp sport 7777 $ip dscp set ef");
        lab.serve().always(&lab.client(), answered_with(|frame| frame.tos == EF))
    });
}

#[test]
fn the_ttl_is_the_hosts_default_unless_the_route_has_its_own() {
    compare(|lab| {
        let setting = lab.pick("ipv4/ip_default_ttl", "ipv6/conf/$iface/hop_limit");
        lab.on_server(&format!("echo 99 > /proc/sys/net/{setting}"));
        let mut server = lab.serve();
        let player = server.player();
        let by_default = server.always(&player, answered_with(|frame| frame.ttl == 99));

        lab.on_server("ip route add $client dev $iface hoplimit 7");
        server.soon(&player, answered_with(|frame| frame.ttl == 7));
        server.join(&player);
        [by_default, server.always(&player, answered_with(|frame| frame.ttl == 7))]
    });
}

#[test]
fn without_path_mtu_discovery_replies_may_be_fragmented_and_each_has_its_own_id() {
    compare_over(&[Family::Ipv4], |lab| {
        lab.on_server("echo 1 > /proc/sys/net/ipv4/ip_no_pmtu_disc");
        let mut server = lab.serve();
        let player = server.player();
        assert_eq!(ids(&mut server, &player).len(), 20, "fragments of two replies could be joined");
        server.always(&player, answered_with(|frame| !frame.dont_fragment))
    });
}

#[test]
fn a_route_with_a_locked_mtu_clears_dont_fragment() {
    compare_over(&[Family::Ipv4], |lab| {
        let mut server = lab.serve();
        let player = server.player();
        let before = server.always(&player, answered_with(|frame| frame.dont_fragment));
        lab.on_server("ip route add $client dev $iface mtu lock 1400");
        [before, server.soon(&player, answered_with(|frame| !frame.dont_fragment))]
    });
}

#[test]
fn each_flow_keeps_a_flow_label_of_its_own() {
    compare_over(&[Family::Ipv6], |lab| {
        let mut server = lab.serve();
        let clients = [(); 3].map(|()| lab.client());
        let first = clients.each_ref().map(|client| ids(&mut server, client));
        server.join_all(&clients);
        let later = clients.each_ref().map(|client| ids(&mut server, client));
        assert_eq!(first, later);
        assert!(first.iter().all(|labels| labels.len() == 1), "{first:?}");
        assert!(first.iter().any(|labels| *labels != first[0]), "{first:?}");
        server.always(&clients[0], answered_with(|frame| frame.has_flow_label))
    });
}

#[test]
fn a_host_without_automatic_flow_labels_sends_none() {
    compare_over(&[Family::Ipv6], |lab| {
        lab.on_server("echo 0 > /proc/sys/net/ipv6/auto_flowlabels");
        let mut server = lab.serve();
        let player = server.player();
        server.always(&player, answered_with(|frame| !frame.has_flow_label))
    });
}

#[test]
fn the_server_sees_each_requests_tos_and_does_not_reflect_it() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        [EF, ECT_0, CONGESTION, EF | ECT_1, 0xff, 0].map(|tos| {
            [&lab.client(), &player].map(|client| {
                set_tos(&client.socket, tos);
                let seen = server.exchange(client);
                assert!(answered_with(|frame| frame.tos == 0)(&seen) && seen.heard[0].tos == tos, "{seen:?}");
                seen
            })
        })
    });
}

#[test]
fn the_server_sets_each_replys_tos() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        let changing = [EF, 0, ECT_0, EF | ECT_1, CS1, 0].map(|tos| {
            server.tos = tos;
            server.always(&player, answered_with(|frame| frame.tos == tos))
        });
        server.tos = EF | ECT_0;
        server.join(&player);
        (changing, server.always(&player, answered_with(|frame| frame.tos == EF | ECT_0)))
    });
}

#[test]
fn a_rules_dscp_overrides_the_servers_and_keeps_its_ecn() {
    compare(|lab| {
        lab.add_rule(Chain::Postrouting, "udp sport 7777 $ip dscp set cs1");
        let mut server = lab.serve();
        let player = server.player();
        [EF, EF | ECT_0, ECT_1, 0].map(|tos| {
            server.tos = tos;
            server.always(&player, answered_with(|frame| frame.tos == CS1 | tos & CONGESTION))
        })
    });
}

#[test]
fn the_servers_tos_is_judged_by_the_firewall_and_by_routing_rules() {
    /// The only kind of TOS that IPv4's routing rules can match.
    const LOW_DELAY: u8 = 0x10;

    compare(|lab| {
        lab.add_rule(Chain::Output, "udp sport 7777 $ip dscp ef drop");
        lab.on_server(
            "ip neighbour add ${near}10 lladdr 02:00:00:00:00:0a dev $iface
            ip route add default via ${near}10 table 7
            ip $family rule add to $client tos 0x10 table 7",
        );
        let mut server = lab.serve();
        let player = server.player();
        server.tos = EF;
        let dropped = server.always(&player, unanswered);

        server.tos = 0;
        server.join(&player);
        server.tos = LOW_DELAY;
        let rerouted = server.always(&player, sent_to([2, 0, 0, 0, 0, 0xa]));
        server.tos = 0;
        [dropped, rerouted, server.always(&player, answered)]
    });
}
