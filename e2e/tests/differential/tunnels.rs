//! Flows that come through a tunnel or a bridge, or that an IPsec policy covers.

use crate::harness::{Chain, Client, Lab, PORT, Seen, Server, answered, compare, unanswered, unheard};

/// Joins the hosts by VXLAN. The server's end is `far(1)`, and the clients' is `far(2)`.
fn add_vxlan(lab: &Lab) {
    for (host, remote, number) in [(lab.server(), "$client", 1), (lab.clients(), "$server", 2)] {
        let script = format!(
            "ip link add tunnel0 address 02:00:00:00:07:0{number} type vxlan id 7 dstport 4789 \\
                local ${{near}}{number} remote {remote} dev {}
            ip address add ${{far}}{number}/$bits dev tunnel0 $nodad
            ip link set tunnel0 up",
            host.iface
        );
        lab.run(&host.namespace, &script);
    }
}

/// Serves `far(1)`, an address on a tunnel, to a client at the tunnel's other end.
pub fn serve_through_tunnel(lab: &Lab) -> [Seen; 2] {
    let mut server = lab.serve_with(&format!("--listen {}", lab.wildcard()));
    let client = lab.client_on(&lab.clients().namespace, lab.far(2)).to((lab.far(1), PORT));
    let short = server.soon(&client, answered);
    [short, server.always(&client.with_len(3000), answered)]
}

/// Has a client play through a tunnel, and then forges a plain packet of its flow on the wire.
pub fn forge_on_the_wire(lab: &Lab, server: &mut Server, client: &Client) -> [Seen; 2] {
    let admitted = server.soon(client, answered);
    let forged = server.observe(client, |_| lab.send(&lab.craft(client)));
    assert!(unheard(&forged), "{forged:?}");
    [admitted, forged]
}

#[test]
fn an_address_on_a_tunnel_is_served_by_a_wildcard() {
    compare(|lab| {
        add_vxlan(lab);
        serve_through_tunnel(lab)
    });
}

#[test]
fn a_flow_that_is_admitted_on_a_tunnel_cannot_be_forged_on_the_wire() {
    compare(|lab| {
        add_vxlan(lab);
        lab.add_rule(Chain::Input, "iifname $iface udp dport 7777 drop");
        lab.on_client("ip route add default via ${far}1 table 7; ip $family rule add from ${far}2 table 7");
        let mut server = lab.serve_with(&format!("--listen {}", lab.wildcard()));
        [lab.far(1), lab.near(1)].map(|target| {
            let client = lab.client_on(&lab.clients().namespace, lab.far(2)).to((target, PORT));
            forge_on_the_wire(lab, &mut server, &client)
        })
    });
}

#[test]
fn a_players_replies_follow_their_route_into_a_tunnel() {
    compare(|lab| {
        add_vxlan(lab);
        lab.on_server("ip route add ${far}7 via $client");
        let mut server = lab.serve();
        let player = lab.far_client();
        server.join(&player);
        lab.on_server("ip route replace ${far}7 via ${far}2");
        server.soon(&player, |seen| answered(seen) && seen.frames.is_empty())
    });
}

#[test]
fn an_ipsec_policy_refuses_plain_packets_both_ways() {
    compare(|lab| {
        let [needs_esp, blocked] = [lab.client(), lab.client()];
        lab.on_server(&format!(
            "ip xfrm policy add src $client dst $server proto $udp sport {} dir in tmpl proto esp mode transport
            ip xfrm policy add src $server dst $client proto $udp dport {} dir out action block",
            needs_esp.port(),
            blocked.port()
        ));
        let mut server = lab.serve();
        [
            server.always(&needs_esp, unheard),
            server.always(&blocked, unanswered),
            server.always(&lab.client(), answered),
        ]
    });
}

#[test]
fn a_bridge_is_served_and_its_own_rules_hold() {
    compare(|lab| {
        add_bridge(lab);
        let mut server = lab.serve();
        let player = server.player();
        let before = server.always(&player, answered);
        lab.on_server(&format!(
            r#"nft "table bridge lab {{
                chain output {{ type filter hook output priority 0; udp dport {} drop; }}; }}""#,
            player.port()
        ));
        [before, server.soon(&player, unanswered)]
    });
}

/// Makes the server's interface a port of a bridge, which takes over its addresses.
pub fn add_bridge(lab: &Lab) {
    lab.on_server("ip link add bridge0 address 02:00:00:00:64:01 type bridge; ip link set $iface master bridge0");
    lab.move_addresses(lab.server(), "bridge0");
    // A bridge has only generic XDP, which leaves every packet with an unfinished checksum to the kernel.
    lab.on_client("ethtool -K client0 tx off");
}
