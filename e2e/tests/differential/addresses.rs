//! Which of the host's addresses are served, and which one a reply comes from.

use std::net::{SocketAddr, SocketAddrV6};

use crate::harness::{Client, Family, Lab, PORT, Seen, answered, compare, compare_over, unheard};

/// The server knew which address the client used, and answered from it.
fn answered_at(target: SocketAddr) -> impl Fn(&Seen) -> bool {
    move |seen| answered(seen) && seen.heard[0].local.ip() == target.ip() && seen.replies[0].source == target
}

#[test]
fn one_client_is_answered_from_each_address_that_it_uses() {
    compare(|lab| {
        lab.on_server("ip address add ${near}9/$bits dev $iface $nodad");
        let mut server = lab.serve();
        let mut client = lab.client();
        [1, 9, 1].map(|number| {
            client.target.set_ip(lab.near(number));
            let first = server.always(&client, answered_at(client.target));
            server.join(&client);
            [first, server.always(&client, answered_at(client.target))]
        })
    });
}

#[test]
fn an_address_is_served_from_when_it_is_added_until_it_is_removed() {
    compare(|lab| {
        lab.on_client("ip neighbour add ${near}9 lladdr 02:00:00:00:64:01 dev client0");
        let mut server = lab.serve();
        let player = server.player();
        let client = lab.client().to((lab.near(9), PORT));
        let before = server.always(&client, unheard);

        lab.on_server("ip address add ${near}9/$bits dev $iface $nodad");
        let undisturbed = server.always(&player, answered);
        let added = server.soon(&client, answered_at(client.target));
        server.join(&client);
        lab.on_server("ip address del ${near}9/$bits dev $iface");
        [before, undisturbed, added, server.soon(&client, unheard), server.always(&player, answered)]
    });
}

/// Serves an address on `lo`, whose packets arrive on the interface.
fn serve_address_on_lo(lab: &Lab, flags: &str) -> [Seen; 2] {
    lab.on_server("ip address add ${far}5 dev lo $nodad");
    lab.on_client("ip route add ${far}5 via $server");
    let mut server = lab.serve_with(flags);
    let client = lab.client().to((lab.far(5), PORT));
    let first = server.always(&client, answered_at(client.target));
    server.join(&client);
    [first, server.always(&client, answered_at(client.target))]
}

#[test]
fn an_address_on_lo_gets_the_fast_path_with_a_wildcard() {
    compare(|lab| serve_address_on_lo(lab, &format!("--listen {}", lab.wildcard())));
}

#[test]
fn an_address_on_lo_gets_the_fast_path_when_it_is_named() {
    compare(|lab| serve_address_on_lo(lab, &format!("--listen {} --listen {}", lab.near(1), lab.far(5))));
}

#[test]
fn a_wildcard_serves_an_address_that_comes_to_lo_later_and_a_whole_local_route() {
    compare(|lab| {
        lab.on_client("ip route add ${far}0/$bits via $server");
        let mut server = lab.serve_with(&format!("--listen {}", lab.wildcard()));
        lab.on_server("ip address add ${far}5 dev lo $nodad");
        let client = lab.client().to((lab.far(5), PORT));
        let added = server.soon(&client, answered_at(client.target));
        server.join(&client);

        lab.on_server("ip route add local ${far}0/$bits dev lo; echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind");
        let client = lab.client().to((lab.far(6), PORT));
        [added, server.soon(&client, answered_at(client.target))]
    });
}

#[test]
fn a_client_on_the_servers_own_host_is_answered() {
    compare(|lab| {
        let mut server = lab.serve_with(&format!("--listen {}", lab.wildcard()));
        [lab.near(1), lab.pick("127.0.0.1", "::1").parse().unwrap()].map(|ip| {
            let client = lab.client_on(&lab.server().namespace, ip).to((ip, PORT));
            server.always(&client, answered_at(client.target))
        })
    });
}

#[test]
fn a_link_local_client_is_answered_on_the_fast_path_and_through_the_kernel() {
    compare_over(&[Family::Ipv6], |lab| {
        lab.on_server("ip address add fe80::1/64 dev $iface nodad");
        lab.on_client("ip address add fe80::2/64 dev client0 nodad");
        let on_link = |ip: &str, port| SocketAddrV6::new(ip.parse().unwrap(), port, 0, lab.scope(lab.clients())).into();
        let mut server = lab.serve();

        [(4000, on_link("fe80::1", PORT)), (4001, (lab.near(1), PORT).into())].map(|(port, target)| {
            let client = Client::bind(&lab.clients().namespace, on_link("fe80::2", port), target);
            let first = server.always(&client, answered_at(target));
            server.join(&client);
            let fast = server.always(&client, answered_at(target));
            [first, fast, server.always(&client.with_len(3000), answered_at(target))]
        })
    });
}

#[test]
fn a_player_is_served_again_when_the_link_comes_back() {
    compare(|lab| {
        lab.on_server("echo 1 > /proc/sys/net/ipv6/conf/$iface/keep_addr_on_down");
        let mut server = lab.serve();
        let player = server.player();
        lab.on_server("ip link set $iface down; ip link set $iface up");
        server.soon(&player, answered);
        server.join(&player);
        server.always(&player, answered)
    });
}
