//! The host's nftables rules hold, for new flows and for those on the fast path.

use crate::harness::{Chain, Contents, Lab, Seen, answered, compare, unanswered, unheard};

/// Drops a port's packets in one chain: first a newcomer's, and then a player's. Then removes the rules again.
fn drop_and_restore(lab: &Lab, chain: Chain, direction: &str, dropped: fn(&Seen) -> bool) -> [Seen; 5] {
    let newcomer = lab.client();
    lab.add_rule(chain, &format!("udp {direction} {} drop", newcomer.port()));
    let mut server = lab.serve();
    let never_served = server.always(&newcomer, dropped);

    let player = server.player();
    let bystander = server.player();
    lab.add_rule(chain, &format!("udp {direction} {} drop", player.port()));
    let cut_off = server.soon(&player, dropped);
    let undisturbed = server.always(&bystander, answered);

    lab.on_server("nft flush ruleset");
    let restored = [&newcomer, &player].map(|client| server.soon(client, answered));
    server.join_all(&[newcomer, player, bystander]);
    let [newcomer, player] = restored;
    [never_served, cut_off, undisturbed, newcomer, player]
}

#[test]
fn a_drop_at_netdev_ingress() {
    compare(|lab| drop_and_restore(lab, Chain::Ingress, "sport", unheard));
}

#[test]
fn a_drop_before_conntrack() {
    compare(|lab| drop_and_restore(lab, Chain::Raw, "sport", unheard));
}

#[test]
fn a_drop_in_input() {
    compare(|lab| drop_and_restore(lab, Chain::Input, "sport", unheard));
}

#[test]
fn a_drop_in_output() {
    compare(|lab| drop_and_restore(lab, Chain::Output, "dport", unanswered));
}

#[test]
fn a_drop_in_postrouting() {
    compare(|lab| drop_and_restore(lab, Chain::Postrouting, "dport", unanswered));
}

#[test]
fn a_drop_at_netdev_egress() {
    compare(|lab| drop_and_restore(lab, Chain::Egress, "dport", unanswered));
}

#[test]
pub fn a_player_who_is_added_to_a_dropped_set_is_cut_off_until_removed() {
    compare(|lab| {
        lab.add_set("banned", "$ip saddr");
        lab.add_rule(Chain::Input, "$ip saddr @banned udp dport 7777 drop");
        let mut server = lab.serve();
        let player = server.player();

        lab.on_server("nft add element inet lab banned { $client }");
        let banned = server.soon(&player, unheard);
        lab.on_server("nft delete element inet lab banned { $client }");
        let pardoned = server.soon(&player, answered);

        server.join(&player);
        lab.on_server("nft add element inet lab banned { $client timeout 1h }");
        [banned, pardoned, server.soon(&player, unheard)]
    });
}

#[test]
fn a_rejected_player_gets_the_kernels_icmp_error() {
    compare(|lab| {
        lab.on_server("echo 0 > /proc/sys/net/ipv4/icmp_ratemask; echo > /proc/sys/net/ipv6/icmp/ratemask");
        let mut server = lab.serve();
        let player = server.player();
        lab.add_rule(Chain::Input, "udp dport 7777 reject with icmpx type admin-prohibited");
        let is_error = |contents| matches!(contents, Contents::IcmpError { .. });
        server.soon(&player, |seen| unheard(seen) && seen.frames.len() == 1 && is_error(seen.frames[0].contents))
    });
}

#[test]
fn a_firewall_that_admits_only_established_flows_admits_those_that_the_server_began() {
    compare(|lab| {
        lab.add_rule(Chain::Input, "udp dport 7777 ct state != established drop");
        let mut server = lab.serve();
        let master = lab.client();
        let before = server.always(&master, unheard);

        let greeting = server.send_first(master.address(), &master);
        let after = server.always(&master, answered);
        server.join(&master);
        [before, greeting, after, server.always(&lab.client(), unheard)]
    });
}

#[test]
fn a_firewall_that_closes_to_new_flows_keeps_its_players() {
    compare(|lab| {
        lab.add_rule(Chain::Input, "ct state established accept");
        let mut server = lab.serve();
        let player = server.player();
        lab.add_rule(Chain::Input, "udp dport 7777 drop");
        let newcomer = server.always(&lab.client(), unheard);
        server.join(&player);
        [newcomer, server.always(&player, answered)]
    });
}

#[test]
fn a_rule_for_one_of_the_hosts_addresses_leaves_the_other_open() {
    compare(|lab| {
        lab.on_server("ip address add ${near}9/$bits dev $iface $nodad");
        lab.add_rule(Chain::Input, "$ip daddr ${near}9 udp dport 7777 drop");
        let mut server = lab.serve();
        let player = server.player();
        let open = server.always(&player, answered);
        [open, server.always(&player.to((lab.near(9), 7777)), unheard)]
    });
}

#[test]
fn a_reload_of_the_whole_ruleset_reaches_a_player() {
    compare(|lab| {
        lab.add_rule(Chain::Input, "udp dport 7777 accept");
        let mut server = lab.serve();
        let player = server.player();
        lab.on_server(
            r#"nft "flush ruleset
                table inet other { chain input { type filter hook input priority 0; policy drop;
                    icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; $ip saddr $witness accept; }; }""#,
        );
        server.soon(&player, unheard)
    });
}
