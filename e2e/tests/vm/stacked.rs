//! `--iface` names an interface that lies on top of the NIC.

use net64_e2e::{Sandbox, drops};
use net64_testbed::{Host, Network};

use crate::guest::{self, run};

/// Puts a VLAN on the host's interface, and makes that its interface.
fn add_vlan(host: &mut Host, protocol: &str, id: u16) {
    let lower = &host.iface;
    let upper = format!("vlan{id}");
    run(host, &format!("ip link set {lower} up"));
    run(host, &format!("ip link add link {lower} name {upper} type vlan protocol {protocol} id {id}"));
    host.iface = upper;
}

fn assert_serves(network: Network, largest: usize) {
    guest::bring_up(&network);
    let router = guest::serve(Sandbox::new(Some(network)), "");
    let _echo = router.echo("");

    for ipv6 in [false, true] {
        let largest = if ipv6 { largest - 20 } else { largest };
        // There are several flows, so that they come by all of the NIC's queues.
        for _ in 0..8 {
            let client = router.client_over(ipv6);
            client.assert_echo(largest);
            router.assert_echoes_by_xdp(&client);
            client.assert_echoes((0..largest).step_by(183).chain([largest]));
        }
    }

    let status = router.status();
    assert_eq!(status.backend.to_string().as_str(), "xdp-generic");
    assert_eq!(drops(&status), []);
    guest::assert_mostly_by_xdp(&status);
}

#[test]
fn a_vlan_is_served_in_generic_mode() {
    let mut network = guest::bare_network();
    for host in [&mut network.server, &mut network.client] {
        add_vlan(host, "802.1Q", 100);
    }
    assert_serves(network, 1472);
}

#[test]
fn a_double_tagged_vlan_is_served_in_generic_mode() {
    let mut network = guest::bare_network();
    for host in [&mut network.server, &mut network.client] {
        add_vlan(host, "802.1ad", 100);
        add_vlan(host, "802.1Q", 200);
        // A NIC leaves room for one tag, and the second comes out of the MTU.
        run(host, "ip link set vlan200 mtu 1496");
    }
    assert_serves(network, 1468);
}

#[test]
fn a_bond_is_served_in_generic_mode() {
    let mut network = guest::bare_network();
    run(&network.server, "ip link add bond1 type bond mode active-backup miimon 100");
    run(&network.server, "ip link set server0 master bond1");
    network.server.iface = "bond1".to_owned();
    assert_serves(network, 1472);
}
