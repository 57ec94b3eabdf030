use std::collections::HashSet;
use std::time::Duration;

use net64_cluster_rig::{Etcd, output};
use net64_e2e::until;
use net64_node::{CloseReason, StayReason};

use crate::agent::{Agent, Heard, Player, ask, reply};
use crate::rig;

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn one_that_tours_three_hosts_keeps_its_address_its_state_and_every_packet_in_order() {
    let Some(rig) = rig() else { return };
    let (_etcd, hosts) = (Etcd::start(&rig), rig.cluster(3));
    let agents =
        [(0, "door"), (0, "a"), (1, "b"), (1, "c"), (2, "d")].map(|(host, name)| Agent::start(&hosts[host], name));
    agents.iter().for_each(|agent| agents.iter().filter(|it| it.id != agent.id).for_each(|other| agent.meet(other.id)));

    let (socket, mut random) = (rig.client(&hosts[0]), fastrand::Rng::with_seed(9));
    let (mut sent, mut read, mut last, mut moves) = (0, 0, agents[0].id, HashSet::new());
    let rest = |number: u64| vec![number as u8; if number % 50 == 49 { 1400 } else { number as usize % 300 }];
    // Until it has gone from each node to each other.
    while moves.len() < 20 || read < 2000 {
        while sent < read + 8 {
            ask(&socket, sent, (random.u8(..8) == 0).then(|| agents[random.usize(..5)].id), &rest(sent));
            sent += 1;
        }
        let reply = reply(&socket, PATIENCE).unwrap_or_else(|| panic!("no reply to {read} after one from {last}"));
        assert_eq!(
            (reply.number, reply.count, reply.rest),
            (read, read + 1, rest(read)),
            "from {last} to {}",
            reply.node
        );
        moves.extend((reply.node != last).then_some((last, reply.node)));
        (read, last) = (read + 1, reply.node);
        assert!(read < 100_000, "only {moves:?}");
    }
    let offers = agents.iter().flat_map(Agent::log).map(|heard| match heard {
        Heard::Offered(session, peer, _) => (session, session.host(), peer),
        other => panic!("{other:?}"),
    });
    let offers = Vec::from_iter(offers.collect::<HashSet<_>>());
    assert!(matches!(offers[..], [(_, 1, peer)] if peer == socket.local_addr().unwrap()), "{offers:?}");
}

#[test]
fn one_that_is_refused_stays_and_one_that_is_relayed_ends_with_its_node_or_by_a_kick() {
    let Some(rig) = rig() else { return };
    let (_etcd, hosts) = (Etcd::start(&rig), rig.cluster(2));
    let [door, refuser, far] =
        [(0, "door"), (1, "refuser"), (1, "far")].map(|(host, name)| Agent::start(&hosts[host], name));
    [refuser.id, far.id].into_iter().for_each(|node| door.meet(node));

    let socket = rig.client(&hosts[0]);
    ask(&socket, 0, Some(refuser.id), &[]);
    door.hear(&Heard::Stayed(StayReason::Refused));
    ask(&socket, 1, Some(far.id), &[]);
    assert_eq!(
        [(); 2].map(|()| reply(&socket, PATIENCE).map(|it| (it.count, it.node))),
        [1, 2].map(|count| Some((count, door.id)))
    );
    until("the relay", || hosts[0].status("").contains("relaying  1 sessions"));
    output(&mut hosts[0].command("net64", &format!("kick {}", socket.local_addr().unwrap())));
    far.hear(&Heard::Closed(CloseReason::Kicked));

    let player = Player::start(rig.client(&hosts[0]), far.id);
    drop(far);
    until("a new session at the door", || {
        player.new_starts() == 1 && hosts[0].status("").contains("relaying  0 sessions")
    });
}
