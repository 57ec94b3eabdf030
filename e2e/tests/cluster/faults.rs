//! Each has a player on the first host's own node, and others who are relayed between all three.

use net64_cluster_rig::{Etcd, Host, Rig};
use net64_e2e::until;
use net64_node::CloseReason;
use rustix::process::Signal;

use crate::agent::{Agent, Heard, Player};
use crate::{field, rig};

const KEY: &str = "region";

/// The third host's node has the key, and the first's waits for it.
struct Scene {
    doors: [Agent; 3],
    /// Those whom the third host has nothing to do with.
    bystanders: [Player; 2],
    /// One who talks to the first host and is on the third, and one the other way round.
    outbound: Player,
    inbound: Player,
    fence: u64,
}

impl Scene {
    fn set(rig: &Rig, hosts: &[Host<'_>]) -> Self {
        let doors = [0, 1, 2].map(|host| Agent::start(&hosts[host], "door"));
        [(0, 1), (0, 2), (2, 0)].into_iter().for_each(|(one, other)| doors[one].meet(doors[other].id));
        let play = |host: usize, door: usize| Player::start(rig.client(&hosts[host]), doors[door].id);
        let (bystanders, outbound, inbound) = ([play(0, 0), play(0, 1)], play(0, 2), play(2, 0));
        doors[2].claim(KEY);
        let fence = doors[2].wait_for_owner(KEY, Some(doors[2].id));
        doors[0].claim(KEY);
        doors[0].wait_for_owner(KEY, Some(doors[2].id));
        Self { doors, bystanders, outbound, inbound, fence }
    }

    /// Returns the new fence.
    fn assert_third_host_is_lost(&self) -> u64 {
        let door = &self.doors[0];
        door.hear(&Heard::Left(self.doors[2].id, 0));
        door.hear(&Heard::Closed(CloseReason::HostLost));
        until("a new session for the relayed player", || self.outbound.new_starts() > 0);
        let fence = door.wait_for_owner(KEY, Some(door.id));
        assert!(fence > self.fence);
        self.bystanders.iter().for_each(Player::plays_on);
        assert_eq!(self.bystanders.each_ref().map(Player::new_starts), [0; 2]);
        fence
    }
}

#[test]
fn a_host_that_is_killed_loses_its_keys_its_nodes_and_its_sessions_and_can_come_back() {
    let Some(rig) = rig() else { return };
    let (_etcd, mut hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    hosts[2].kill();
    scene.assert_third_host_is_lost();
    assert!(!hosts[0].status("").contains("192.0.2.3"));

    hosts[2].heal();
    hosts[2].start_router();
    hosts[2].start_gateway("", "");
    let newcomer = Agent::start(&hosts[2], "newcomer");
    Player::start(rig.client(&hosts[0]), newcomer.id);
}

#[test]
fn a_host_that_is_cut_off_learns_when_healed_that_its_key_has_a_higher_fence() {
    let Some(rig) = rig() else { return };
    let (_etcd, hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    let (local, [first, _, third]) = (Player::start(rig.client(&hosts[2]), scene.doors[2].id), &scene.doors);
    hosts[2].cut_off_from_cluster();
    let fence = scene.assert_third_host_is_lost();
    third.hear(&Heard::Left(first.id, 0));
    local.plays_on();
    assert_eq!(third.owners(KEY).pop(), Some((Some(third.id), scene.fence)));

    hosts[2].heal();
    assert_eq!(third.wait_for_owner(KEY, Some(first.id)), fence);
    [&scene.outbound, &scene.inbound, &local].into_iter().for_each(Player::plays_on);
    assert_eq!(local.new_starts(), 0);
    first.call(|out| out.release_key(KEY));
    assert!(third.wait_for_owner(KEY, Some(third.id)) > fence);
}

#[test]
fn a_host_that_registers_again_during_a_call_gets_one_link_which_stays_up() {
    let Some(rig) = rig() else { return };
    let (etcd, mut hosts) = (Etcd::start(&rig), [rig.host(1), rig.host(2)]);
    hosts.iter_mut().for_each(Host::start_router);
    hosts[1].cut_off_from_gateways();
    // Its calls wait for a third of this.
    hosts[0].start_gateway("lease = '15s'", "").wait_for_output("is registered").unwrap();
    hosts[1].start_gateway("", "");
    until("the first host to know of the second", || hosts[0].status("").contains("192.0.2.2"));
    etcd.ctl(&format!("lease revoke {:x}", field(&etcd, "hosts/2", "/kvs/0/lease").unwrap()));
    let known = || serde_json::from_str::<serde_json::Value>(&hosts[0].status("--json")).ok()?["revision"].as_u64();
    until("the first host to know of the new registration", || {
        field(&etcd, "hosts/2", "/kvs/0/mod_revision").is_some_and(|new| known() >= Some(new))
    });

    hosts[1].heal();
    let (start, doors) = (std::time::Instant::now(), hosts.each_ref().map(|host| Agent::start(host, "door")));
    doors[0].meet(doors[1].id);
    let player = Player::start(rig.client(&hosts[0]), doors[1].id);
    // For as long as the first call could be answered.
    while start.elapsed().as_secs() < 5 {
        player.plays_on();
    }
    let log = hosts[0].gateway().output();
    assert_eq!((log.matches("is up").count(), log.matches("is down").count(), player.new_starts()), (1, 0, 0), "{log}");
}

#[test]
fn without_etcd_all_play_goes_on_and_a_claim_waits() {
    let Some(rig) = rig() else { return };
    let (etcd, hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    let players = [&scene.bystanders[0], &scene.bystanders[1], &scene.outbound, &scene.inbound];
    drop(etcd);
    let start = std::time::Instant::now();
    hosts.iter().for_each(|host| host.gateway().wait_for_output("cannot use etcd").unwrap());
    scene.doors[1].claim("another");
    // For longer than the lease.
    while start.elapsed().as_secs() < 6 {
        players.into_iter().for_each(Player::plays_on);
    }
    let late = Agent::start(&hosts[1], "late");
    Player::start(rig.client(&hosts[2]), late.id);
    assert!(hosts[0].status("").contains("not reached") && scene.doors[1].owners("another").is_empty());

    let _etcd = Etcd::start(&rig);
    scene.doors[1].wait_for_owner("another", Some(scene.doors[1].id));
    players.into_iter().for_each(Player::plays_on);
    assert_eq!(players.map(Player::new_starts), [0; 4]);
    assert_eq!(scene.doors[0].owners(KEY).pop(), Some((Some(scene.doors[2].id), scene.fence)));
}

#[test]
fn a_gateway_that_is_killed_or_stopped_takes_no_local_player_with_it_and_its_successor_claims_again() {
    let Some(rig) = rig() else { return };
    let (_etcd, mut hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    let (local, [first, _, third]) = (Player::start(rig.client(&hosts[2]), scene.doors[2].id), &scene.doors);
    hosts[2].gateway = None;
    hosts[2].start_gateway("", "").wait_for_output("waiting for that lease to end").unwrap();
    let fence = scene.assert_third_host_is_lost();
    [&scene.outbound, &scene.inbound].into_iter().for_each(Player::plays_on);
    third.wait_for_owner(KEY, Some(first.id));

    hosts[0].gateway().signal(Signal::TERM);
    assert!(hosts[0].gateway().wait_for_exit().unwrap().success());
    assert!(third.wait_for_owner(KEY, Some(third.id)) > fence);
    [&scene.bystanders[0], &local].into_iter().for_each(Player::plays_on);
    assert_eq!([&scene.bystanders[0], &local].map(Player::new_starts), [0; 2]);
}

#[test]
fn a_router_that_crashes_keeps_its_nodes_keys_and_relayed_players() {
    let Some(rig) = rig() else { return };
    let (_etcd, mut hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    hosts[2].router = None;
    hosts[2].start_router();
    [&scene.outbound, &scene.inbound].into_iter().for_each(Player::plays_on);
    assert_eq!([&scene.outbound, &scene.inbound].map(Player::new_starts), [0; 2]);
    assert_eq!(scene.doors[0].owners(KEY).pop(), Some((Some(scene.doors[2].id), scene.fence)));
}

#[test]
fn a_host_whose_router_stays_away_gives_up_its_keys() {
    let Some(rig) = rig() else { return };
    let (_etcd, mut hosts) = (Etcd::start(&rig), rig.cluster(3));
    let scene = Scene::set(&rig, &hosts);
    hosts[2].router = None;
    scene.assert_third_host_is_lost();
    crate::assert_fails_saying(hosts[2].gateway(), "the router has exited");
}

#[test]
fn a_gateway_that_waits_for_a_lease_to_end_can_be_stopped() {
    let Some(rig) = rig() else { return };
    let (_etcd, mut host) = (Etcd::start(&rig), rig.host(1));
    host.start_router();
    host.start_gateway("lease = '10m'", "").wait_for_output("is registered").unwrap();
    host.gateway = None;
    let gateway = host.start_gateway("", "");
    gateway.wait_for_output("waiting for that lease to end").unwrap();
    gateway.signal(Signal::TERM);
    assert!(gateway.wait_for_exit().unwrap().success());
}
