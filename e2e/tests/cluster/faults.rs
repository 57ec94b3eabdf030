//! Hosts, gateways, routers and etcd fail, under a player on the first host's own node and others who are relayed.

use net64_cluster_rig::{Etcd, Host, Lan};
use net64_e2e::until;
use net64_node::CloseReason;
use rustix::process::Signal;

use crate::agent::{Agent, LoggedEvent};
use crate::player::Player;
use crate::{etcd_field, new_lan};

const KEY: &str = "region";

/// Three hosts with a node each, and four players. The third host's node has the key, and the first's waits for it.
struct Scenario {
    entries: [Agent; 3],
    /// The players whom the third host has nothing to do with.
    bystanders: [Player; 2],
    /// A player who talks to the first host, and is on the third host's node.
    outbound: Player,
    /// A player who talks to the third host, and is on the first host's node.
    inbound: Player,
    fence: u64,
}

impl Scenario {
    fn new(lan: &Lan, hosts: &[Host<'_>]) -> Self {
        let entries = [0, 1, 2].map(|host| Agent::start(&hosts[host], "entry"));
        for (one, other) in [(0, 1), (0, 2), (2, 0)] {
            entries[one].watch(entries[other].id);
        }
        let play = |host: usize, entry: usize| Player::start(lan.client(&hosts[host]), entries[entry].id);
        let bystanders = [play(0, 0), play(0, 1)];
        let outbound = play(0, 2);
        let inbound = play(2, 0);
        entries[2].claim(KEY);
        let fence = entries[2].wait_for_owner(KEY, Some(entries[2].id));
        entries[0].claim(KEY);
        entries[0].wait_for_owner(KEY, Some(entries[2].id));
        Self { entries, bystanders, outbound, inbound, fence }
    }

    /// Checks that the first host learns of the third's loss, and takes the key. Returns the new fence.
    fn assert_third_host_is_lost(&self) -> u64 {
        let entry = &self.entries[0];
        entry.wait_for_event(&LoggedEvent::Left(self.entries[2].id, 0));
        entry.wait_for_event(&LoggedEvent::Closed(CloseReason::HostLost));
        until("a new session for the relayed player", || self.outbound.restarts() > 0);
        let fence = entry.wait_for_owner(KEY, Some(entry.id));
        assert!(fence > self.fence);
        for player in &self.bystanders {
            player.assert_playing();
        }
        assert_eq!(self.bystanders.each_ref().map(Player::restarts), [0; 2]);
        fence
    }
}

#[test]
fn a_host_that_is_killed_loses_its_keys_its_nodes_and_its_sessions_and_can_come_back() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let mut hosts = lan.cluster(3);
    let scenario = Scenario::new(&lan, &hosts);
    hosts[2].kill();
    scenario.assert_third_host_is_lost();
    assert!(!hosts[0].status("").contains("192.0.2.3"));

    hosts[2].heal();
    hosts[2].start_router();
    hosts[2].start_gateway("", "");
    let late = Agent::start(&hosts[2], "late");
    Player::start(lan.client(&hosts[0]), late.id);
}

#[test]
fn a_host_that_is_cut_off_learns_when_healed_that_its_key_has_a_higher_fence() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(3);
    let scenario = Scenario::new(&lan, &hosts);
    let local = Player::start(lan.client(&hosts[2]), scenario.entries[2].id);
    let [first, _, third] = &scenario.entries;

    hosts[2].cut_off_from_cluster();
    let fence = scenario.assert_third_host_is_lost();
    third.wait_for_event(&LoggedEvent::Left(first.id, 0));
    local.assert_playing();
    assert_eq!(third.owners(KEY).pop(), Some((Some(third.id), scenario.fence)));

    hosts[2].heal();
    assert_eq!(third.wait_for_owner(KEY, Some(first.id)), fence);
    for player in [&scenario.outbound, &scenario.inbound, &local] {
        player.assert_playing();
    }
    assert_eq!(local.restarts(), 0);
    first.call(|out| out.release_key(KEY));
    assert!(third.wait_for_owner(KEY, Some(third.id)) > fence);
}

#[test]
fn a_host_that_registers_again_during_a_call_gets_one_link_which_stays_up() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let mut hosts = [lan.host(1), lan.host(2)];
    for host in &mut hosts {
        host.start_router();
    }
    hosts[1].cut_off_from_gateways();
    // The gateway's calls wait for a third of its lease.
    hosts[0].start_gateway("lease = '15s'", "").wait_for_output("is registered").unwrap();
    hosts[1].start_gateway("", "");
    until("the first host to know of the second", || hosts[0].status("").contains("192.0.2.2"));
    etcd.ctl(&format!("lease revoke {:x}", etcd_field(&etcd, "hosts/2", "/kvs/0/lease").unwrap()));
    let known = || serde_json::from_str::<serde_json::Value>(&hosts[0].status("--json")).ok()?["revision"].as_u64();
    until("the first host to know of the new registration", || {
        etcd_field(&etcd, "hosts/2", "/kvs/0/mod_revision").is_some_and(|new| known() >= Some(new))
    });

    hosts[1].heal();
    let start = std::time::Instant::now();
    let entries = hosts.each_ref().map(|host| Agent::start(host, "entry"));
    entries[0].watch(entries[1].id);
    let player = Player::start(lan.client(&hosts[0]), entries[1].id);
    // Play for as long as the first call could be answered.
    while start.elapsed().as_secs() < 5 {
        player.assert_playing();
    }
    let log = hosts[0].gateway().output();
    assert_eq!(log.matches("is up").count(), 1, "{log}");
    assert_eq!(log.matches("is down").count(), 0, "{log}");
    assert_eq!(player.restarts(), 0, "{log}");
}

#[test]
fn without_etcd_all_play_goes_on_and_a_claim_waits() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let hosts = lan.cluster(3);
    let scenario = Scenario::new(&lan, &hosts);
    let players = [&scenario.bystanders[0], &scenario.bystanders[1], &scenario.outbound, &scenario.inbound];

    drop(etcd);
    let start = std::time::Instant::now();
    for host in &hosts {
        host.gateway().wait_for_output("cannot use etcd").unwrap();
    }
    scenario.entries[1].claim("another");

    // Play for longer than the lease.
    while start.elapsed().as_secs() < 6 {
        for player in players {
            player.assert_playing();
        }
    }

    let late = Agent::start(&hosts[1], "late");
    Player::start(lan.client(&hosts[2]), late.id);
    assert!(hosts[0].status("").contains("not reached"));
    assert!(scenario.entries[1].owners("another").is_empty());

    let _etcd = Etcd::start(&lan);
    scenario.entries[1].wait_for_owner("another", Some(scenario.entries[1].id));
    for player in players {
        player.assert_playing();
    }
    assert_eq!(players.map(Player::restarts), [0; 4]);
    assert_eq!(scenario.entries[0].owners(KEY).pop(), Some((Some(scenario.entries[2].id), scenario.fence)));
}

#[test]
fn a_gateway_that_is_killed_or_stopped_takes_no_local_player_with_it_and_the_next_one_claims_again() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let mut hosts = lan.cluster(3);
    let scenario = Scenario::new(&lan, &hosts);
    let local = Player::start(lan.client(&hosts[2]), scenario.entries[2].id);
    let [first, _, third] = &scenario.entries;

    hosts[2].gateway = None;
    hosts[2].start_gateway("", "").wait_for_output("waiting for that lease to end").unwrap();
    let fence = scenario.assert_third_host_is_lost();
    for player in [&scenario.outbound, &scenario.inbound] {
        player.assert_playing();
    }
    third.wait_for_owner(KEY, Some(first.id));

    hosts[0].gateway().signal(Signal::TERM);
    assert!(hosts[0].gateway().wait_for_exit().unwrap().success());
    assert!(third.wait_for_owner(KEY, Some(third.id)) > fence);
    for player in [&scenario.bystanders[0], &local] {
        player.assert_playing();
    }
    assert_eq!([&scenario.bystanders[0], &local].map(Player::restarts), [0; 2]);
}

#[test]
fn a_router_that_crashes_keeps_its_nodes_keys_and_relayed_players() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    // A gateway waits for the next router only for its lease, and a busy machine can take longer than the default.
    let mut hosts = lan.cluster_with(3, "lease = '1m'");
    let scenario = Scenario::new(&lan, &hosts);
    hosts[2].router = None;
    hosts[2].start_router();
    for player in [&scenario.outbound, &scenario.inbound] {
        player.assert_playing();
    }
    assert_eq!([&scenario.outbound, &scenario.inbound].map(Player::restarts), [0; 2]);
    assert_eq!(scenario.entries[0].owners(KEY).pop(), Some((Some(scenario.entries[2].id), scenario.fence)));
}

#[test]
fn a_host_whose_router_stays_away_gives_up_its_keys() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let mut hosts = lan.cluster(3);
    let scenario = Scenario::new(&lan, &hosts);
    hosts[2].router = None;
    scenario.assert_third_host_is_lost();
    crate::assert_exits_with_error(hosts[2].gateway(), "the router has exited");
}

#[test]
fn a_gateway_that_waits_for_a_lease_to_end_can_be_stopped() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let mut host = lan.host(1);
    host.start_router();
    host.start_gateway("lease = '10m'", "").wait_for_output("is registered").unwrap();
    host.gateway = None;
    let gateway = host.start_gateway("", "");
    gateway.wait_for_output("waiting for that lease to end").unwrap();
    gateway.signal(Signal::TERM);
    assert!(gateway.wait_for_exit().unwrap().success());
}
