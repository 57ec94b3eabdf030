//! Keys, which one node of the cluster owns at a time.

use net64_cluster_rig::Etcd;
use net64_e2e::until;
use rustix::process::Signal;

use crate::agent::Agent;
use crate::player::Player;
use crate::{etcd_field, new_lan};

#[test]
fn of_those_who_claim_a_key_one_has_it_at_a_time_and_its_fence_is_the_revision() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let hosts = lan.cluster(3);
    let watcher = Agent::start(&hosts[0], "watcher");

    watcher.call(|out| out.watch_keys("region/")).unwrap();
    let mut claimants: Vec<_> = [0, 1, 1, 2, 2].map(|host| Agent::start(&hosts[host], "claimant")).into();
    for claimant in &claimants {
        claimant.claim("region/harbour");
        claimant.claim("other");
    }

    let mut fences = vec![0];
    let mut retired = Vec::new();
    while !claimants.is_empty() {
        let next = || watcher.owners("region/harbour").pop().filter(|&(_, fence)| Some(&fence) > fences.last());
        let (owner, fence) = net64_testbed::wait_until("the next owner", next).unwrap();
        assert_eq!(etcd_field(&etcd, "keys/region/harbour", "/kvs/0/mod_revision"), Some(fence));
        for claimant in &claimants {
            assert_eq!(claimant.wait_for_owner("region/harbour", owner), fence);
        }
        fences.push(fence);
        // Every other owner releases the key, and the rest end.
        let owner = claimants.remove(claimants.iter().position(|claimant| Some(claimant.id) == owner).unwrap());
        if claimants.len() % 2 == 0 {
            owner.call(|out| out.release_key("region/harbour"));
            retired.push(owner);
        }
    }
    assert_eq!(watcher.wait_for_owner("region/harbour", None), 0);
    assert_eq!(watcher.owners("other"), []);
}

#[test]
fn a_key_that_is_released_and_claimed_at_once_gets_a_higher_fence() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(1);
    let agent = Agent::start(&hosts[0], "owner");
    agent.claim("region");
    let fence = agent.wait_for_owner("region", Some(agent.id));
    agent
        .call(|out| {
            out.release_key("region");
            out.claim_key("region")
        })
        .unwrap();
    until("the next fence", || agent.owners("region").pop().is_some_and(|(_, next)| next > fence));
}

#[test]
fn a_watch_that_falls_behind_a_compaction_catches_up_with_what_came_and_went() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let mut hosts = [lan.host(1), lan.host(2)];

    for host in &mut hosts {
        host.start_router();
        host.start_gateway("lease = '2m'", "");
    }

    let entry = Agent::start(&hosts[0], "entry");
    let owner = Agent::start(&hosts[1], "owner");
    let player = Player::start(lan.client(&hosts[0]), entry.id);
    entry.call(|out| out.watch_keys("")).unwrap();
    for key in ["went", "stays"] {
        owner.claim(key);
    }
    let fences = ["went", "stays"].map(|key| entry.wait_for_owner(key, Some(owner.id)));

    // The gateway's connection ends while it is stopped, so it must come back to a revision that is gone.
    hosts[0].gateway().signal(Signal::STOP);
    drop(etcd);
    let etcd = Etcd::start(&lan);
    owner.call(|out| out.release_key("went"));
    until("the release", || etcd.ctl("get /net64/keys/went").is_empty());
    owner.claim("came");
    let fence = owner.wait_for_owner("came", Some(owner.id));
    etcd.ctl("put elsewhere anything");
    etcd.ctl(&format!("compaction {}", etcd_field(&etcd, "keys/came", "/header/revision").unwrap()));
    player.assert_playing();
    hosts[0].gateway().signal(Signal::CONT);

    hosts[0].gateway().wait_for_output("fallen behind a compaction").unwrap();
    assert_eq!(entry.wait_for_owner("came", Some(owner.id)), fence);
    assert_eq!(entry.wait_for_owner("went", None), 0);
    assert_eq!(entry.owners("stays"), [(Some(owner.id), fences[1])]);
    entry.claim("went");
    assert!(entry.wait_for_owner("went", Some(entry.id)) > fence);
    assert!(player.restarts() == 0);
}
