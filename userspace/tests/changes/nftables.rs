//! Changes of nftables, by `nft` and by `iptables-nft`.

use net64_testbed::{Namespace, privileged};

use crate::kit::{Watched, addresses, firewall, nothing};

fn nft(commands: &str) -> String {
    format!("nft -f - <<'END'\n{commands}\nEND")
}

#[test]
fn elements_of_a_set_of_addresses_concern_only_those() {
    if !privileged("nftables in a namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let ruleset = "
        table inet t {
            set v4 { type ipv4_addr; flags timeout; }
            set v6 { type ipv6_addr; }
            set nets { type ipv4_addr; flags interval; }
            set merged { type ipv6_addr; flags interval; auto-merge; }
            set unused { type inet_service; }
            map verdicts { type ipv4_addr : verdict; }
            chain input {
                type filter hook input priority 0;
                udp dport { 7777, 7778 } ip saddr @v4 reject
                ip daddr != @v4 counter
                ip6 saddr @v6 drop
                ip saddr @nets drop
                ip6 daddr @merged drop
                ip saddr vmap @verdicts
            }
        }
        table netdev t {
            set v4 { type ipv4_addr; }
            chain ingress { type filter hook ingress device lo priority 0; ip saddr @v4 drop; }
        }";
    let mut host = Watched::new(&namespace, &nft(ruleset));

    for (commands, expected) in [
        ("add element inet t v4 { 10.0.0.1, 10.0.0.9 timeout 1h }", "10.0.0.1 10.0.0.9"),
        ("delete element inet t v4 { 10.0.0.1 }; add element inet t v6 { 2001:db8::7 }", "10.0.0.1 2001:db8::7"),
        ("flush set inet t v4", "10.0.0.9"),
        ("add element netdev t v4 { 10.0.0.2 }", "10.0.0.2"),
        ("add element inet t verdicts { 10.0.0.3 : drop }", "10.0.0.3"),
        ("add element inet t nets { 10.1.0.0/16 }", "10.1.0.0-10.1.255.255"),
        ("add element inet t nets { 10.3.0.0/24, 10.3.1.0-10.3.1.9, 10.4.0.4 }", "10.3.0.0-10.3.1.9 10.4.0.4"),
        ("delete element inet t nets { 10.3.0.0/24 }", "10.3.0.0-10.3.0.255"),
        ("flush set inet t nets", "10.1.0.0-10.1.255.255 10.3.1.0-10.3.1.9 10.4.0.4"),
        ("add element inet t nets { 0.0.0.0/8 }", "0.0.0.0-0.255.255.255"),
        ("add element inet t merged { 2001:db8::10-2001:db8::1f }", "2001:db8::10-2001:db8::1f"),
        ("add element inet t merged { 2001:db8::18-2001:db8::2f }", "2001:db8::10-2001:db8::2f"),
    ] {
        host.expect(&nft(commands), addresses(expected));
    }
    host.expect(&nft("add element inet t unused { 7777 }"), nothing());
    host.expect(&nft("add set inet t new { type ipv4_addr; }"), nothing());

    // An interval that reaches the last address has no end, and a catch-all element has no key.
    host.expect(&nft("add element inet t nets { 240.0.0.0/4 }"), firewall());
    host.expect(&nft("add element inet t verdicts { * : drop }"), firewall());
    host.expect(&nft("add element inet t v4 { 10.0.0.4 }; add chain inet t input { policy drop; }"), firewall());

    // The first list is too long to trace, and the second overflows the queue of notifications.
    for (network, count) in [(8, 5000), (9, 60_000)] {
        let list = format!("seq {count} | awk '{{ printf \"10.{network}.%d.%d,\", $1 / 256, $1 % 256 }}'");
        let changes = host.after(&format!("(echo 'add element inet t v4 {{'; {list}; echo '}}') | nft -f -"));
        assert!(changes.firewall && changes.addresses.len() <= 1, "{changes:?}");
        host.expect(
            &nft(&format!("add element inet t v4 {{ 10.0.1.{network} }}")),
            addresses(&format!("10.0.1.{network}")),
        );
    }
}

#[test]
fn elements_of_a_set_that_is_used_in_any_other_way_concern_the_firewall() {
    if !privileged("nftables in a namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let ruleset = "
        table inet t {
            set s { type ipv4_addr; flags dynamic; }
            set pairs { type ipv4_addr . inet_service; }
            set ports { type inet_service; }
            chain direct { ip saddr @s drop; ip saddr . udp dport @pairs drop; udp dport @ports drop; }
            chain c { }
        }";
    let mut host = Watched::new(&namespace, &nft(ruleset));
    host.expect(&nft("add element inet t pairs { 10.0.0.1 . 7777 }"), firewall());
    host.expect(&nft("add element inet t ports { 7777 }"), firewall());

    for rule in ["ip saddr & 255.255.255.0 @s drop", "ct original ip daddr @s drop", "add @s { ip saddr }"] {
        host.expect(&nft("add element inet t s { 10.0.0.0 }"), addresses("10.0.0.0"));
        host.expect(&nft(&format!("add rule inet t c {rule}")), firewall());
        host.expect(&nft("delete element inet t s { 10.0.0.0 }"), firewall());
        host.expect(&nft("flush chain inet t c"), firewall());
    }

    // This rule concerns one address, but from then on the set's elements concern more than their own.
    host.expect(&nft("add element inet t s { 10.0.0.1 }"), addresses("10.0.0.1"));
    host.expect(&nft("add rule inet t c ip daddr 10.9.9.9 ip saddr & 255.0.0.0 @s drop"), addresses("10.9.9.9"));
    host.expect(&nft("add element inet t s { 10.0.0.0 }"), firewall());
}

#[test]
fn a_rule_that_starts_by_matching_addresses_concerns_only_those() {
    if !privileged("nftables in a namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let setup = format!("iptables-nft -N f2b; ip6tables-nft -N f2b; {}", nft("table inet t { chain c { }; }"));
    let mut host = Watched::new(&namespace, &setup);

    for (rule, expected) in [
        ("ip saddr 10.0.0.1 drop", addresses("10.0.0.1")),
        ("udp dport 7777 ip daddr 10.1.0.0/16 counter drop", addresses("10.1.0.0-10.1.255.255")),
        ("ip saddr 10.0.0.1 ip daddr 10.0.0.2 drop", addresses("10.0.0.1")),
        ("ip saddr 10.1.0.0/23 drop", addresses("10.1.0.0-10.1.1.255")),
        ("ip saddr & 255.255.0.255 == 10.1.0.7 drop", addresses("10.1.0.0-10.1.255.255")),
        ("ip6 saddr 2001:db8::/116 drop", addresses("2001:db8::-2001:db8::fff")),
        ("ip saddr != 10.0.0.1 drop", firewall()),
        ("ip saddr > 10.0.0.1 drop", firewall()),
        ("ip saddr & 0.0.0.255 == 0.0.0.7 drop", firewall()),
        ("ip saddr | 0.0.0.255 == 10.0.0.255 drop", firewall()),
        ("meta mark set 1 ip saddr 10.0.0.1 drop", firewall()),
        // Without a test of the family, these bytes are also a part of an IPv6 address.
        ("@nh,96,32 0x0a000001 drop", firewall()),
        ("udp dport 7777 drop", firewall()),
        ("tcp dport 22 drop", nothing()),
        ("ip saddr 10.0.0.1 ip protocol tcp counter reject", nothing()),
        ("meta l4proto != tcp drop", firewall()),
        ("meta l4proto { tcp, udp } drop", firewall()),
        ("meta mark set 1 tcp dport 22 drop", firewall()),
    ] {
        host.expect(&nft(&format!("add rule inet t c {rule}")), expected.clone());
        host.expect(&nft("flush chain inet t c"), expected);
    }

    for (program, rule, expected) in [
        ("iptables-nft", "-s 10.0.0.1 -j REJECT --reject-with icmp-port-unreachable", addresses("10.0.0.1")),
        ("iptables-nft", "-i lo -p udp -s 10.0.0.0/30 --dport 7777 -j DROP", addresses("10.0.0.0-10.0.0.3")),
        ("ip6tables-nft", "-s 2001:db8::7 -j DROP", addresses("2001:db8::7")),
        ("iptables-nft", "! -s 10.0.0.1 -j DROP", firewall()),
    ] {
        host.expect(&format!("{program} -I f2b 1 {rule}"), expected.clone());
        host.expect(&format!("{program} -D f2b {rule}"), expected);
    }
    host.expect(&nft("flush ruleset"), firewall());
}
