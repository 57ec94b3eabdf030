use net64_cluster_rig::Etcd;
use net64_e2e::until;
use rustix::process::Signal;

use crate::agent::{Agent, Player};
use crate::{field, rig};

#[test]
fn of_those_who_claim_a_key_one_has_it_at_a_time_and_its_fence_is_the_revision() {
    let Some(rig) = rig() else { return };
    let (etcd, hosts) = (Etcd::start(&rig), rig.cluster(3));
    let watcher = Agent::start(&hosts[0], "watcher");
    watcher.call(|out| out.watch_keys("region/")).unwrap();
    let mut rivals: Vec<_> = [0, 1, 1, 2, 2].map(|host| Agent::start(&hosts[host], "rival")).into();
    rivals.iter().for_each(|rival| ["region/harbour", "other"].into_iter().for_each(|key| rival.claim(key)));

    let (mut fences, mut retired) = (vec![0], Vec::new());
    while !rivals.is_empty() {
        let next = || watcher.owners("region/harbour").pop().filter(|&(_, fence)| Some(&fence) > fences.last());
        let (owner, fence) = net64_testbed::wait_until("the next owner", next).unwrap();
        assert_eq!(field(&etcd, "keys/region/harbour", "/kvs/0/mod_revision"), Some(fence));
        rivals.iter().for_each(|rival| assert_eq!(rival.wait_for_owner("region/harbour", owner), fence));
        fences.push(fence);
        // By turns it releases the key, and ends.
        let owner = rivals.remove(rivals.iter().position(|rival| Some(rival.id) == owner).unwrap());
        if rivals.len() % 2 == 0 {
            owner.call(|out| out.release_key("region/harbour"));
            retired.push(owner);
        }
    }
    assert_eq!((watcher.wait_for_owner("region/harbour", None), watcher.owners("other")), (0, vec![]));
}

#[test]
fn a_key_that_is_released_and_claimed_at_once_gets_a_higher_fence() {
    let Some(rig) = rig() else { return };
    let (_etcd, hosts) = (Etcd::start(&rig), rig.cluster(1));
    let agent = Agent::start(&hosts[0], "owner");
    agent.claim("region");
    let fence = agent.wait_for_owner("region", Some(agent.id));
    agent.call(|out| (out.release_key("region"), out.claim_key("region")).1).unwrap();
    until("the next fence", || agent.owners("region").pop().is_some_and(|(_, next)| next > fence));
}

#[test]
fn a_watch_that_falls_behind_a_compaction_catches_up_with_what_came_and_went() {
    let Some(rig) = rig() else { return };
    let (etcd, mut hosts) = (Etcd::start(&rig), [rig.host(1), rig.host(2)]);
    for host in &mut hosts {
        host.start_router();
        host.start_gateway("lease = '2m'", "");
    }
    let (door, owner) = (Agent::start(&hosts[0], "door"), Agent::start(&hosts[1], "owner"));
    let player = Player::start(rig.client(&hosts[0]), door.id);
    door.call(|out| out.watch_keys("")).unwrap();
    ["went", "stays"].into_iter().for_each(|key| owner.claim(key));
    let fences = ["went", "stays"].map(|key| door.wait_for_owner(key, Some(owner.id)));

    // Its connection ends while it sleeps, so it must come back to a revision that is gone.
    hosts[0].gateway().signal(Signal::STOP);
    drop(etcd);
    let etcd = Etcd::start(&rig);
    owner.call(|out| out.release_key("went"));
    until("the release", || etcd.ctl("get /net64/keys/went").is_empty());
    owner.claim("came");
    let fence = owner.wait_for_owner("came", Some(owner.id));
    etcd.ctl("put elsewhere anything");
    etcd.ctl(&format!("compaction {}", field(&etcd, "keys/came", "/header/revision").unwrap()));
    player.plays_on();
    hosts[0].gateway().signal(Signal::CONT);

    hosts[0].gateway().wait_for_output("fallen behind a compaction").unwrap();
    assert_eq!((door.wait_for_owner("came", Some(owner.id)), door.wait_for_owner("went", None)), (fence, 0));
    assert_eq!(door.owners("stays"), [(Some(owner.id), fences[1])]);
    door.claim("went");
    assert!(door.wait_for_owner("went", Some(door.id)) > fence && player.new_starts() == 0);
}
