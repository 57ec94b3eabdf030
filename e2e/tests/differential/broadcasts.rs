//! Searches that clients send to a whole LAN, and beacons that the server sends to one.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use net64_e2e::TEST_TIMEOUT;
use net64_testbed::Host;

use crate::harness::{Chain, Client, Lab, PORT, Seen, answered, compare, unheard};

/// The port on which clients listen for beacons.
const BEACON_PORT: u16 = 4445;

/// Returns the addresses that reach every host of the link.
fn everybody(lab: &Lab) -> &'static [&'static str] {
    lab.pick(&["255.255.255.255", "192.0.2.255"], &["ff02::1"])
}

/// Returns an address on the link, as one of the hosts must write it.
fn on_link(lab: &Lab, host: &Host, ip: &str, port: u16) -> SocketAddr {
    match ip.parse().unwrap() {
        IpAddr::V4(ip) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, lab.scope(host)).into(),
    }
}

/// Opens a client for each way to search the LAN.
fn searchers(lab: &Lab) -> Vec<Client> {
    everybody(lab).iter().map(|ip| lab.client().to(on_link(lab, lab.clients(), ip, PORT))).collect()
}

/// Searches the LAN in each way. Each searcher then plays on the address that answered it.
fn search_and_play(lab: &Lab, flags: &str) -> Vec<[Seen; 2]> {
    let mut server = lab.serve_with(flags);
    let search = |searcher: Client| {
        let found = server.always(&searcher, answered);
        let player = searcher.to(found.replies[0].source);
        server.join(&player);
        [found, server.always(&player, answered)]
    };
    searchers(lab).into_iter().map(search).collect()
}

#[test]
fn a_search_is_answered() {
    compare(|lab| search_and_play(lab, ""));
}

#[test]
fn a_search_is_answered_by_a_wildcard() {
    compare(|lab| search_and_play(lab, &format!("--listen {}", lab.wildcard())));
}

#[test]
fn the_firewall_judges_a_search() {
    compare(|lab| {
        let mut server = lab.serve();
        let searchers = searchers(lab);
        let before: Vec<_> = searchers.iter().map(|searcher| server.always(searcher, answered)).collect();
        lab.add_rule(Chain::Input, "udp dport 7777 meta pkttype != host drop");
        (before, searchers.iter().map(|searcher| server.soon(searcher, unheard)).collect::<Vec<_>>())
    });
}

#[test]
fn a_search_is_heard_once_with_several_queues_and_addresses() {
    compare(|lab| {
        lab.set_queues(4);
        lab.on_server("ip address add ${near}9/$bits dev $iface $nodad");
        let mut server = lab.serve();
        let searchers: Vec<_> = (0..16).flat_map(|_| searchers(lab)).collect();

        // A second copy of one search would come in the place of a later one.
        let search = |(searcher, number): (&Client, u32)| {
            searcher.send(number);
            let heard = server.endpoint.recv(TEST_TIMEOUT / 10).expect("a search went unheard");
            assert_eq!(heard.payload.number(), number);
            heard
        };
        searchers.iter().cycle().zip(0..100).map(search).collect::<Vec<_>>()
    });
}

#[test]
fn a_beacon_is_heard() {
    compare(|lab| {
        // A wildcard socket needs a route even for 255.255.255.255 and for multicast.
        lab.on_server("ip route add default via $client");
        let mut server = lab.serve();
        let listener =
            Client::bind(&lab.clients().namespace, (lab.wildcard(), BEACON_PORT).into(), (lab.near(1), PORT).into());
        let groups = lab.pick(["224.0.2.60", "239.1.2.3"], ["ff02::64", "ff15::64"]);
        for group in groups {
            match (group.parse().unwrap(), lab.near(2)) {
                (IpAddr::V4(group), IpAddr::V4(own)) => listener.socket.join_multicast_v4(&group, &own).unwrap(),
                (IpAddr::V6(group), _) => listener.socket.join_multicast_v6(&group, lab.scope(lab.clients())).unwrap(),
                _ => unreachable!("the groups are of the lab's family"),
            }
        }

        let beacon = |ip: &&str| {
            let target = on_link(lab, lab.server(), ip, BEACON_PORT);
            [(); 3].map(|()| server.send_first(target, &listener))
        };
        let beacons: Vec<_> = everybody(lab).iter().chain(&groups).map(beacon).collect();
        (beacons, server.always(&listener, answered))
    });
}
