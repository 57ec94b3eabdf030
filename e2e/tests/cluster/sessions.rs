//! Sessions that are handed to a node on another host.

use std::collections::HashSet;

use net64_cluster_rig::{Etcd, output};
use net64_e2e::{TEST_TIMEOUT, recv_with_tos, set_tos, until};
use net64_node::{CloseReason, StayReason};

use crate::agent::{Agent, LoggedEvent};
use crate::new_lan;
use crate::player::{Player, recv_reply, send_request};

#[test]
fn a_session_that_tours_three_hosts_keeps_its_address_its_state_and_every_packet_in_order() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(3);
    let agents =
        [(0, "entry"), (0, "a"), (1, "b"), (1, "c"), (2, "d")].map(|(host, name)| Agent::start(&hosts[host], name));

    for agent in &agents {
        for other in agents.iter().filter(|other| other.id != agent.id) {
            agent.watch(other.id);
        }
    }

    let socket = lan.client(&hosts[0]);
    let mut random = fastrand::Rng::with_seed(9);
    let mut sent = 0;
    let mut read = 0;
    let mut last = agents[0].id;
    let mut moves = HashSet::new();
    let rest = |number: u64| vec![number as u8; if number % 50 == 49 { 1400 } else { number as usize % 300 }];

    // Go on until the session has gone from each node to each other.
    while moves.len() < 20 || read < 2000 {
        while sent < read + 8 {
            send_request(&socket, sent, (random.u8(..8) == 0).then(|| agents[random.usize(..5)].id), &rest(sent));
            sent += 1;
        }
        let reply =
            recv_reply(&socket, TEST_TIMEOUT).unwrap_or_else(|| panic!("no reply to {read} after one from {last}"));
        assert_eq!(reply.number, read, "from {last} to {}", reply.node);
        assert_eq!(reply.count, read + 1, "from {last} to {}", reply.node);
        assert_eq!(reply.rest, rest(read), "from {last} to {}", reply.node);
        if reply.node != last {
            moves.insert((last, reply.node));
        }
        read += 1;
        last = reply.node;
        assert!(read < 100_000, "only {moves:?}");
    }

    let offers = agents.iter().flat_map(Agent::log).map(|heard| match heard {
        LoggedEvent::Offered(session, peer, _) => (session, session.host(), peer),
        other => panic!("{other:?}"),
    });
    let offers = Vec::from_iter(offers.collect::<HashSet<_>>());
    assert!(matches!(offers[..], [(_, 1, peer)] if peer == socket.local_addr().unwrap()), "{offers:?}");
}

#[test]
fn a_session_that_is_refused_stays_and_one_that_is_relayed_ends_with_its_node_or_by_a_kick() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(2);
    let [entry, refuser, far] =
        [(0, "entry"), (1, "refuser"), (1, "far")].map(|(host, name)| Agent::start(&hosts[host], name));

    for node in [refuser.id, far.id] {
        entry.watch(node);
    }

    let socket = lan.client(&hosts[0]);
    send_request(&socket, 0, Some(refuser.id), &[]);
    entry.wait_for_event(&LoggedEvent::Stayed(StayReason::Refused));
    send_request(&socket, 1, Some(far.id), &[]);

    for count in [1, 2] {
        let reply = recv_reply(&socket, TEST_TIMEOUT).unwrap();
        assert_eq!(reply.count, count);
        assert_eq!(reply.node, entry.id);
    }

    until("the relay", || hosts[0].status("").contains("relaying  1 sessions"));
    output(&mut hosts[0].command("net64", &format!("kick {}", socket.local_addr().unwrap())));
    far.wait_for_event(&LoggedEvent::Closed(CloseReason::Kicked));

    let player = Player::start(lan.client(&hosts[0]), far.id);
    drop(far);
    until("a new session at the entry node", || {
        player.restarts() == 1 && hosts[0].status("").contains("relaying  0 sessions")
    });
}

#[test]
fn a_relayed_session_has_its_local_address_and_its_ip_options_in_both_directions() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(2);
    let [entry, far] = [(0, "entry"), (1, "far")].map(|(host, name)| Agent::start(&hosts[host], name));
    entry.watch(far.id);
    let socket = lan.client(&hosts[0]);
    until("the relay", || {
        send_request(&socket, 0, Some(far.id), &[]);
        recv_reply(&socket, TEST_TIMEOUT).unwrap().node == far.id
    });

    // The longer request does not fit a datagram of the link, and so goes on its stream.
    for (tos, len) in [(0xb8, 10), (0x22, 1400)] {
        set_tos(&socket, tos);
        send_request(&socket, 0, None, &vec![0; len]);
        assert_eq!(recv_with_tos(&socket).1, tos ^ 1);
        far.wait_for_event(&LoggedEvent::Marked(socket.peer_addr().unwrap(), tos));
    }

    // Both replies are too long for the client's link, and only the second may be fragmented.
    send_request(&socket, 1, None, &[0; 15_000]);
    set_tos(&socket, 0);
    send_request(&socket, 2, None, &[0; 15_000]);
    assert_eq!(recv_reply(&socket, TEST_TIMEOUT).unwrap().number, 2);
}
