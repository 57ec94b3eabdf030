//! Changes that the kernel need not announce reach a player within a lease.
//!
//! Waiting out a lease is slow, so one scenario makes all the changes at once, each for a player of its own.

use crate::harness::{Chain, answered_with, compare, unanswered, unheard};

#[test]
fn every_change_reaches_its_player_within_a_lease() {
    compare(|lab| {
        let players = [(); 8].map(|()| lab.client());
        let [expiring, legacy_in, legacy_out, tc_in, tc_out, ipsec_in, ipsec_out, bystander] = &players;
        lab.add_set("guests", "udp sport");
        lab.add_rule(Chain::Input, &format!("udp sport {} udp sport != @guests drop", expiring.port()));
        // Whatever tc redirects to a link that is down is dropped.
        lab.on_server("ip link add sink0 type veth peer name sink1; tc qdisc add dev $iface clsact");
        let guest = format!("element inet lab guests {{ {}", expiring.port());
        lab.on_server(&format!("nft add {guest} }}"));
        let mut server = lab.serve();
        server.join(expiring);

        // The new element is announced, and its expiry is not. The flow can earn another lease in between.
        lab.on_server(&format!("nft 'delete {guest} }}; add {guest} timeout 4s }}'"));
        server.join_all(&players[1..]);

        let iptables = lab.pick("iptables-legacy", "ip6tables-legacy");
        let tc_match = lab.pick("protocol ip u32 match ip", "protocol ipv6 u32 match ip6");
        let tc_drop = "0xffff action mirred egress redirect dev sink0";
        let changes = [
            format!("{iptables} -w -A INPUT -p udp --sport {} -j DROP", legacy_in.port()),
            format!("{iptables} -w -A OUTPUT -p udp --dport {} -j DROP", legacy_out.port()),
            format!("tc filter add dev $iface ingress {tc_match} sport {} {tc_drop}", tc_in.port()),
            format!("tc filter add dev $iface egress {tc_match} dport {} {tc_drop}", tc_out.port()),
            format!("ip xfrm policy add src $client proto $udp sport {} dir in action block", ipsec_in.port()),
            format!("ip xfrm policy add dst $client proto $udp dport {} dir out action block", ipsec_out.port()),
            format!("echo 99 > /proc/sys/net/{}", lab.pick("ipv4/ip_default_ttl", "ipv6/conf/$iface/hop_limit")),
        ];
        lab.on_server(&changes.join("\n"));

        let cut_off = [expiring, legacy_in, tc_in, ipsec_in].map(|player| server.within_a_lease(player, unheard));
        let silenced = [legacy_out, tc_out, ipsec_out].map(|player| server.within_a_lease(player, unanswered));
        server.within_a_lease(bystander, answered_with(|frame| frame.ttl == 99));
        server.join(bystander);
        (cut_off, silenced, server.always(bystander, answered_with(|frame| frame.ttl == 99)))
    });
}
