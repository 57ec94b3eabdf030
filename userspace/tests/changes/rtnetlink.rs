//! Links, addresses, routes, neighbours, traffic control and IPsec.

use net64_testbed::{Namespace, privileged};
use net64_userspace::changes::{Changes, Watcher};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::kit::{Watched, addresses, every_flow, firewall, nothing, sh};

/// Makes a link that is up and has no carrier, so that the kernel does nothing with it in the background.
const LINK: &str = "
    ip link add near type veth peer name far
    ip link set near addrgenmode none up
    ip address add 192.0.2.1/24 dev near valid_lft 1000 preferred_lft 1000
    ip address add 2001:db8::1/64 dev near nodad valid_lft 1000 preferred_lft 1000";

fn interfaces() -> Changes {
    Changes { interfaces: true, ..firewall() }
}

fn next_hop(last_byte: u8) -> Changes {
    Changes { next_hops: vec![[2, 0, 0, 0, 0, last_byte]], ..nothing() }
}

/// Returns a script that runs the `ip` command `command` for each of 10,000 values of `&`, which overflows a queue.
fn storm(command: &str) -> String {
    format!("for high in $(seq 0 39); do seq -f \"$high.%g\" 250; done | sed 's/.*/{command}/' | ip -batch -")
}

#[test]
fn a_route_concerns_its_prefix_and_a_rule_every_flow() {
    if !privileged("a network namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let mut host = Watched::new(&namespace, "echo 0 > /proc/sys/net/ipv4/conf/all/rp_filter");

    host.expect("ip route add blackhole 198.51.100.0/25", addresses("198.51.100.0-198.51.100.127"));
    host.expect("ip route del blackhole 198.51.100.0/25", addresses("198.51.100.0-198.51.100.127"));
    host.expect("ip route add 198.51.100.7 dev lo mtu 1300 table 7", addresses("198.51.100.7"));
    host.expect("ip route add 2001:db8:1::/112 dev lo", addresses("2001:db8:1::-2001:db8:1::ffff"));
    host.expect("ip route add default dev lo", addresses("0.0.0.0-255.255.255.255"));

    host.expect("ip rule add fwmark 1 table 7", every_flow());
    host.expect("ip -6 rule add fwmark 1 table 7", every_flow());
    host.expect("ip nexthop add id 1 blackhole", every_flow());
    host.expect("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter", firewall());
    host.expect(&storm("route add blackhole 10.0.&"), every_flow());
    host.expect("ip route add blackhole 198.51.100.9", addresses("198.51.100.9"));
}

#[test]
fn links_and_addresses_count_only_when_they_change() {
    if !privileged("a network namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    sh(&namespace, LINK);
    let watcher = namespace.run(|| {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets).unwrap();
        Watcher::of_interfaces().unwrap()
    });
    let mut host = Watched::with(&namespace, watcher);

    host.expect("ip link set near alias players", nothing());
    host.expect("ip address change 2001:db8::1/64 dev near nodad valid_lft 2000 preferred_lft 2000", nothing());
    host.expect("ip address change 192.0.2.1/24 dev near valid_lft 2000 preferred_lft 2000", nothing());
    host.expect("ip route add blackhole 198.51.100.0/24", nothing());

    host.expect("ip link set near mtu 1400", interfaces());
    host.expect("ip link set near address 02:00:00:00:00:09", interfaces());
    host.expect("ip address add 192.0.2.3/24 dev near", interfaces());
    host.expect("ip address del 192.0.2.3/24 dev near", interfaces());
    host.expect("ip address add 192.0.2.3/24 dev near", interfaces());
    host.expect("ip link set near down", interfaces());
    host.expect("ip link del near", interfaces());
}

#[test]
fn a_neighbour_concerns_the_hardware_address_that_it_no_longer_has() {
    if !privileged("a network namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let set = |address: &str, last_byte: u8, state: &str| {
        format!("ip neighbour replace {address} dev near lladdr 02:00:00:00:00:{last_byte:02x} nud {state}")
    };
    let mut host = Watched::new(&namespace, &format!("{LINK}\n{}", set("192.0.2.2", 1, "stale")));

    host.expect(&set("192.0.2.2", 2, "stale"), next_hop(1));
    host.expect(&set("192.0.2.2", 2, "reachable"), nothing());
    host.expect("ip neighbour add proxy 192.0.2.2 dev near; ip neighbour del proxy 192.0.2.2 dev near", nothing());
    host.expect("ip neighbour change 192.0.2.2 dev near nud failed", next_hop(2));
    host.expect(&set("2001:db8::2", 3, "permanent"), nothing());
    host.expect("ip neighbour del 2001:db8::2 dev near", next_hop(3));

    // The last change is among those that are lost, and is known all the same.
    let flapping = "neighbour replace 192.0.2.4 dev near lladdr 02:00:00:00:00:04 # &\\n\
                    neighbour replace 192.0.2.4 dev near lladdr 02:00:00:00:00:05";
    host.expect(&format!("{}\n{}", storm(flapping), set("192.0.2.4", 6, "permanent")), every_flow());
    host.expect(&set("192.0.2.4", 7, "permanent"), next_hop(6));
}

#[test]
fn traffic_control_and_ipsec_count_as_the_firewall() {
    if !privileged("a network namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let mut host = Watched::new(&namespace, "");

    host.expect("tc qdisc add dev lo ingress", firewall());
    host.expect("tc filter add dev lo ingress u32 match ip dport 7777 0xffff classid 1:1", firewall());
    host.expect("ip xfrm policy add src 198.51.100.7 dir in action block", firewall());
    host.expect("ip xfrm policy flush", firewall());
}
