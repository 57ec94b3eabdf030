//! Address translation, and rules that rewrite addresses and ports.

use std::net::SocketAddr;

use net64_e2e::TEST_TIMEOUT;

use crate::harness::{Chain, Client, Lab, PORT, Seen, answered, compare, unheard};

/// The client was answered from this address.
fn answered_from(source: impl Into<SocketAddr>) -> impl Fn(&Seen) -> bool {
    let source = source.into();
    move |seen| answered(seen) && seen.replies[0].source == source
}

#[test]
fn a_redirected_port_is_answered_from_that_port() {
    compare(|lab| {
        lab.add_rule(Chain::Dnat, "udp dport 7000 redirect to :7777");
        let mut server = lab.serve();
        let client = lab.client().to((lab.near(1), 7000));
        let redirected = server.always(&client, answered_from(client.target));
        let player = server.player();
        [redirected, server.always(&player, answered_from(player.target))]
    });
}

#[test]
fn a_redirected_flow_opens_no_way_to_the_port_that_it_hides() {
    compare(|lab| {
        lab.add_rule(Chain::Raw, "udp dport 7777 drop");
        lab.add_rule(Chain::Dnat, "udp dport 7000 redirect to :7777");
        let mut server = lab.serve();
        let client = lab.client().to((lab.near(1), 7000));
        let redirected = server.always(&client, answered_from(client.target));
        [redirected, server.always(&client.to((lab.near(1), PORT)), unheard)]
    });
}

#[test]
fn a_public_address_that_is_translated_to_the_servers_answers_as_itself() {
    compare(|lab| {
        lab.on_client("ip route add ${far}5 via $server");
        lab.add_rule(Chain::Dnat, "$ip daddr ${far}5 dnat $ip to $server");
        let client = lab.client().to((lab.far(5), PORT));
        lab.serve().always(&client, answered_from(client.target))
    });
}

#[test]
fn a_second_address_that_is_translated_to_a_container_is_the_containers_at_any_rate() {
    /// More than the guard lets one source send, in a burst and in the seconds that this takes.
    const PACKETS: u32 = 16_000;
    const WINDOW: u32 = 200;

    compare(|lab| {
        let container = lab.add_host_behind(lab.server(), 1500);
        lab.on_server("ip address add ${near}9/$bits dev $iface $nodad");
        lab.add_rule(Chain::Dnat, "$ip daddr ${near}9 udp dport 7777 dnat $ip to ${far}2");
        let mut server = lab.serve();
        let client = lab.client().to((lab.near(9), PORT));
        let contained = Client::bind(&container, (lab.far(2), PORT).into(), client.address());

        let at_server = server.always(&client, unheard);
        let at_container = contained.take_replies();
        assert!(!at_container.is_empty());
        let answer = server.observe(&client, |_| contained.send(1));
        assert_eq!(answer.replies[0].source, client.target);

        for first in (0..PACKETS).step_by(WINDOW as usize) {
            for number in first..first + WINDOW {
                client.send(number);
            }
            for number in first..first + WINDOW {
                assert!(contained.recv(TEST_TIMEOUT / 10).is_some(), "the container got only {number} packets");
            }
        }
        (at_server, at_container, answer)
    });
}

#[test]
fn the_served_port_can_be_redirected_away_for_one_client() {
    compare(|lab| {
        let client = lab.client();
        lab.add_rule(Chain::Dnat, &format!("udp sport {} redirect to :8000", client.port()));
        let other_service = Client::bind(&lab.server().namespace, (lab.near(1), 8000).into(), client.address());
        let at_server = lab.serve().always(&client, unheard);
        let elsewhere = other_service.take_replies();
        assert!(!elsewhere.is_empty());
        (at_server, elsewhere)
    });
}

/// Has the server send first, from what a rule translates to `public`, and then has its peer send to that address.
fn send_first_as(lab: &Lab, public: SocketAddr) -> [Seen; 2] {
    let mut server = lab.serve();
    let master = lab.client().to(public);
    let greeting = server.send_first(master.address(), &master);
    assert_eq!(greeting.replies[0].source, public);
    [greeting, server.always(&master, answered_from(public))]
}

#[test]
fn a_flow_that_the_server_begins_keeps_its_source_nat() {
    compare(|lab| {
        let public = SocketAddr::new(lab.far(5), 7000);
        lab.on_client("ip route add ${far}5 via $server");
        lab.add_rule(Chain::Snat, &format!("udp sport 7777 snat $ip to {public}"));
        send_first_as(lab, public)
    });
}

#[test]
fn a_flow_that_the_server_begins_keeps_its_masquerade() {
    compare(|lab| {
        lab.add_rule(Chain::Snat, "udp sport 7777 masquerade to :7000");
        send_first_as(lab, SocketAddr::new(lab.near(1), 7000))
    });
}

#[test]
fn a_client_whose_source_is_translated_is_seen_as_translated() {
    compare(|lab| {
        lab.add_rule(Chain::InputSnat, "udp dport 7777 snat $ip to ${near}50");
        lab.serve().always(&lab.client(), |seen| answered(seen) && seen.heard[0].peer.ip() == lab.near(50))
    });
}

#[test]
fn a_rule_that_rewrites_a_players_replies_without_conntrack() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        lab.add_rule(Chain::Postrouting, "udp sport 7777 udp sport set 7000");
        server.soon(&player, answered_from((lab.near(1), 7000)))
    });
}

#[test]
fn a_rule_that_rewrites_requests_without_conntrack_opens_no_way_to_the_port() {
    compare(|lab| {
        lab.add_rule(Chain::Raw, "udp dport 7777 drop; udp dport 7000 udp dport set 7777");
        let mut server = lab.serve();
        let client = lab.client().to((lab.near(1), 7000));
        let rewritten = server.always(&client, answered);
        [rewritten, server.always(&client.to((lab.near(1), PORT)), unheard)]
    });
}
