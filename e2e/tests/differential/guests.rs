//! The scenarios that `cargo xtask vm` runs in its guests: those that need what a build machine's kernel may lack, and
//! a few of the others, for the sake of an old kernel and of zero-copy.

use nix::sys::socket::{setsockopt, sockopt};

use crate::harness::{Chain, Contents, Lab, PORT, answered, answered_with, compare, unheard};
use crate::tunnels::{forge_on_the_wire, serve_through_tunnel};
use crate::{firewall, headers, order};

/// Makes the interface `vlan0` on both hosts.
fn add_vlan(lab: &Lab) {
    for host in [lab.server(), lab.clients()] {
        lab.run(&host.namespace, &format!("ip link add link {} name vlan0 type vlan id 100", host.iface));
    }
}

/// Brings an interface up on both hosts, as `far(1)` on the server's and `far(2)` on the clients'.
fn bring_up_far(lab: &Lab, iface: &str) {
    lab.on_server(&format!("ip address add ${{far}}1/$bits dev {iface} $nodad; ip link set {iface} up"));
    lab.on_client(&format!("ip address add ${{far}}2/$bits dev {iface} $nodad; ip link set {iface} up"));
}

#[test]
#[ignore = "needs a guest"]
fn a_vlan_is_served_and_its_firewall_holds() {
    compare(|lab| {
        add_vlan(lab);
        lab.move_addresses(lab.server(), "vlan0");
        lab.move_addresses(lab.clients(), "vlan0");
        let mut server = lab.serve();
        let player = server.player();
        setsockopt(&player.socket, sockopt::BindToDevice, &"vlan0".into()).unwrap();
        let tagged = server.always(&player, answered);
        lab.add_rule(Chain::Input, "iifname vlan0 udp dport 7777 drop");
        [tagged, server.soon(&player, unheard)]
    });
}

#[test]
#[ignore = "needs a guest"]
fn a_flow_on_a_vlan_of_the_served_interface_keeps_its_tag_and_cannot_be_forged_without() {
    compare(|lab| {
        add_vlan(lab);
        bring_up_far(lab, "vlan0");
        lab.add_rule(Chain::Input, "iifname $iface udp dport 7777 drop");
        let mut server = lab.serve_with(&format!("--listen {}", lab.wildcard()));
        let client = lab.client_on(&lab.clients().namespace, lab.far(2)).to((lab.far(1), PORT));
        setsockopt(&client.socket, sockopt::BindToDevice, &"vlan0".into()).unwrap();
        forge_on_the_wire(lab, &mut server, &client)
    });
}

#[test]
#[ignore = "needs a guest"]
fn an_address_on_a_gre_tunnel_is_served_by_a_wildcard() {
    compare(|lab| {
        lab.on_server("ip link add tunnel0 type gre local 192.0.2.1 remote 192.0.2.2");
        lab.on_client("ip link add tunnel0 type gre local 192.0.2.2 remote 192.0.2.1");
        bring_up_far(lab, "tunnel0");
        serve_through_tunnel(lab)
    });
}

#[test]
#[ignore = "needs a guest"]
fn a_flow_under_ipsec_stays_encrypted_and_cannot_be_forged_in_the_clear() {
    compare(|lab| {
        let client = lab.client();
        let port = client.port();
        let cipher = format!("aead 'rfc4106(gcm(aes))' 0x{} 128", "64".repeat(20));
        for (host, requests, replies) in [(lab.server(), "in", "out"), (lab.clients(), "out", "in")] {
            let script = format!(
                "ip xfrm state add src $client dst $server proto esp spi 1000 {cipher}
                ip xfrm state add src $server dst $client proto esp spi 1001 {cipher}
                ip xfrm policy add src $client dst $server proto $udp sport {port} dir {requests} tmpl proto esp
                ip xfrm policy add src $server dst $client proto $udp dport {port} dir {replies} tmpl proto esp"
            );
            lab.run(&host.namespace, &script);
        }
        let mut server = lab.serve();
        let encrypted = server.always(&client, answered_with(|frame| frame.contents == Contents::Esp));
        (encrypted, forge_on_the_wire(lab, &mut server, &client))
    });
}

#[test]
#[ignore = "needs a guest"]
fn the_firewall_holds_on_a_nic() {
    firewall::a_player_who_is_added_to_a_dropped_set_is_cut_off_until_removed();
}

#[test]
#[ignore = "needs a guest"]
fn replies_have_the_kernels_headers_on_a_nic() {
    headers::a_rule_sets_the_dscp_and_the_ttl();
}

#[test]
#[ignore = "needs a guest"]
fn a_stream_keeps_its_order_on_a_nic() {
    order::a_stream_keeps_its_order_while_its_leases_end_and_begin();
}
