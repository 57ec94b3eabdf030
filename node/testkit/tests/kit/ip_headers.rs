//! A packet's local address, scope and TOS, through each kind of event and each way of sending.

use std::net::SocketAddr;
use std::time::Duration;

use net64_node::{Event, Inbox, Outbox, Session};
use net64_testkit::Network;

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// What an event says of a client.
#[derive(Debug, PartialEq)]
enum Seen {
    /// The client's address, the local address and the TOS of a packet, or of the event that announces it.
    Packet(SocketAddr, SocketAddr, u8),
    /// The client's address in any other event.
    Peer(SocketAddr),
}

/// Lets the router work, and returns what the node's events say of clients, with the last session that they name.
fn look(network: &mut Network, inbox: &mut Inbox, out: &mut Outbox) -> (Vec<Seen>, Session) {
    out.flush();
    network.advance(Duration::ZERO);
    let mut seen = Vec::new();
    let mut last = Session::from_bits(0);
    for event in &inbox.try_recv().unwrap() {
        match event {
            Event::Opened { session, peer, info, .. }
            | Event::NewAddress { session, peer, info, .. }
            | Event::Packet { session, peer, info, .. } => {
                seen.push(Seen::Packet(peer, info.local_addr(), info.tos()));
                last = session;
            }
            Event::Connected { session, peer, .. }
            | Event::Offered { session, peer, .. }
            | Event::Closed { session, peer, .. } => {
                seen.push(Seen::Peer(peer));
                last = session;
            }
            _ => {}
        }
    }
    (seen, last)
}

#[test]
fn a_link_local_client_has_one_address_from_its_first_packet_through_a_hand_off_to_its_close() {
    let mut network = Network::new(1);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let (mut taker_inbox, mut taker) = network.attach(|node| node.draining().attach());
    let client = address("[fe80::2%3]:4000");
    let server = address("[fe80::1%3]:7777");
    let packet = |tos| Seen::Packet(client, server, tos);

    network.send_with_tos(client, server, b"hello", 0xb9);
    let (seen, session) = look(&mut network, &mut inbox, &mut out);
    assert_eq!(seen, [packet(0xb9), packet(0xb9)]);
    out.accept(session).unwrap();
    out.send(session, b"welcome").unwrap();
    out.begin_hand_off(session, taker.id()).unwrap();
    look(&mut network, &mut inbox, &mut out);
    assert_eq!(network.recv_with_info(client).unwrap().from, server);

    // The router holds this packet until the taker has answered.
    network.send_with_tos(client, server, b"held", 0x22);
    out.hand_off(session, b"state").unwrap();
    out.flush();
    assert_eq!(look(&mut network, &mut taker_inbox, &mut taker).0, [Seen::Peer(client)]);
    taker.accept(session).unwrap();
    assert_eq!(look(&mut network, &mut taker_inbox, &mut taker).0, [packet(0x22)]);

    network.advance(Duration::from_secs(60));
    assert_eq!(look(&mut network, &mut taker_inbox, &mut taker).0, [Seen::Peer(client)]);
    out.send_first(client, b"come back").unwrap();
    assert_eq!(look(&mut network, &mut inbox, &mut out).0, [Seen::Peer(client)]);
    assert_eq!(network.recv(client).unwrap(), b"come back");
}

#[test]
fn a_packet_from_a_new_address_has_its_own_info_and_its_challenge_has_the_nodes_options() {
    let mut network = Network::new(1);
    network.route_by_prefix(1);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    network.add_token(out.id(), b"t", Duration::from_secs(60));
    let client = network.client();
    network.send(client, 7777, b"thello");
    let (_, session) = look(&mut network, &mut inbox, &mut out);
    out.accept(session).unwrap();
    look(&mut network, &mut inbox, &mut out);

    let moved = address("[2001:db8::2]:4000");
    let server = address("[2001:db8::9]:7777");
    network.send_with_tos(moved, server, b"tmoved", 0x61);
    let packet = || Seen::Packet(moved, server, 0x61);
    assert_eq!(look(&mut network, &mut inbox, &mut out).0, [packet(), packet()]);

    out.set_dont_fragment(true);
    out.with_tos(0x0a).challenge_address(session, moved, b"who?").unwrap();
    out.set_dont_fragment(false);
    out.send(session, b"plain").unwrap();
    look(&mut network, &mut inbox, &mut out);
    let challenge = network.recv_with_info(moved).unwrap();
    assert_eq!((challenge.from, challenge.tos, challenge.dont_fragment), (server, 0x0a, true));
    let reply = network.recv_with_info(client).unwrap();
    assert_eq!((&reply.payload[..], reply.tos, reply.dont_fragment), (&b"plain"[..], 0, false));
}

#[test]
fn a_socket_tells_apart_two_clients_that_have_the_same_address_on_two_links() {
    let mut network = Network::new(1);
    let socket = network.attach(|node| node.socket());
    let links = [("[fe80::2%3]:4000", "[fe80::a%3]:7777"), ("[fe80::2%4]:4000", "[fe80::b%4]:7777")];
    let links = links.map(|(client, server)| (address(client), address(server)));
    for (client, server) in links {
        network.send_with_tos(client, server, b"hello", 0);
        network.advance(Duration::ZERO);
        assert_eq!(socket.try_recv_from(&mut [0; 8]).unwrap(), (5, client));
    }
    for (client, server) in links {
        socket.send_to(b"reply", client).unwrap();
        network.advance(Duration::ZERO);
        assert_eq!(network.recv_with_info(client).unwrap().from, server);
    }
}

#[test]
fn a_socket_of_a_pool_with_tokens_sends_a_beacon_but_no_late_reply() {
    let mut network = Network::new(1);
    network.route_by_prefix(1);
    let socket = network.attach(|node| node.socket());
    socket.send_to(b"late", network.client()).unwrap_err();
    for group in ["255.255.255.255:9", "239.1.2.3:9", "[ff02::1%3]:9"].map(address) {
        socket.send_to(b"beacon", group).unwrap();
        network.advance(Duration::ZERO);
        assert_eq!(network.recv(group).unwrap(), b"beacon");
    }
}

#[test]
fn a_sockets_beacon_is_not_lost_when_the_session_of_its_group_has_just_closed() {
    let mut network = Network::new(1);
    let socket = network.attach(|node| node.socket());
    let group = address("255.255.255.255:9");
    for _ in 0..3 {
        socket.send_to(b"beacon", group).unwrap();
        network.advance(Duration::ZERO);
        assert_eq!(network.recv(group).unwrap(), b"beacon");

        // The socket hears that the session has opened, and not that it has closed.
        socket.try_recv_from(&mut []).unwrap_err();
        network.advance(Duration::from_secs(60));
        assert_eq!(network.accepted_sessions(), 0);
    }
}
