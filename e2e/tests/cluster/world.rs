//! The reference world on three hosts, under bots.

use std::collections::BTreeSet;

use net64_cluster_rig::{Etcd, Host, Lan, Postgres};
use net64_e2e::{programs, until};
use net64_router::status::Status;
use net64_testbed::Process;
use rustix::process::{Pid, Signal};

use crate::new_lan;

const SHARDS: usize = 4;

/// A trigger that records who made each write, and under which fence. The fence's row is locked meanwhile, so the
/// numbers are in the commits' order.
const AUDIT: &str = "
    CREATE TABLE audit (number BIGSERIAL, fence BIGINT, writer INET);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO audit (fence, writer) SELECT fence, inet_client_addr() FROM world; RETURN NULL; END';
    CREATE TRIGGER note AFTER UPDATE ON items EXECUTE FUNCTION note();
    CREATE TRIGGER note AFTER UPDATE ON characters EXECUTE FUNCTION note()";

fn serve(host: &mut Host<'_>, gateway_settings: &str) {
    let number = host.number;
    let url = Postgres::URL;
    let router = host.router_flags();
    let world = format!("--world world-{number} --postgres {url} --shards {SHARDS} --spread 20 --save-interval 1s");
    let command = host.command(programs::world(), &format!("serve {world} -- --host-number {number} {router}"));
    host.router.insert(Process::spawn(command).unwrap()).wait_for_output("stands by").unwrap();
    host.start_gateway(gateway_settings, "");
}

fn start_bots(lan: &Lan, prefix: &str, count: u32, hosts: &[Host<'_>]) -> Process {
    let servers = Vec::from_iter(hosts.iter().map(|host| format!("{}:7777", host.ip()))).join(",");
    let words = format!(
        "bots {count} --prefix {prefix} --server {servers} --world world-1 --roam 50 --actions 60 --duration 5m"
    );
    let mut command = lan.command(programs::world());
    command.args(words.split(' ')).current_dir(lan.path(""));
    Process::spawn(command).unwrap()
}

/// Returns the host of each shard that has one.
fn shard_hosts(etcd: &Etcd<'_>) -> Vec<u16> {
    let owners = etcd.ctl("get /net64/keys/world/shards/ --prefix --print-value-only");
    owners.lines().filter_map(|node| node.strip_prefix('n')?.split('.').next()?.parse().ok()).collect()
}

/// Waits until so many characters have each been saved at a new place.
#[track_caller]
fn wait_for_saves(postgres: &Postgres<'_>, prefix: &str, count: usize) {
    let places = || {
        let rows = postgres.query(&format!("SELECT name, x, y, z FROM characters WHERE name LIKE '{prefix}%'"));
        rows.lines().map(str::to_owned).collect::<BTreeSet<_>>()
    };
    until("all to have a character", || places().len() == count);
    let before = places();
    until("all to be saved anew", || places().is_disjoint(&before));
}

fn assert_each_fence_had_one_writer_and_none_came_back(postgres: &Postgres<'_>) {
    let spans = postgres.query("SELECT min(number), max(number) FROM audit GROUP BY fence, writer ORDER BY fence");
    let numbers: Vec<u64> = spans.split(['|', '\n']).map(|number| number.parse().unwrap()).collect();
    assert!(numbers.len() >= 4, "{spans}");
    assert!(numbers.is_sorted(), "{spans}");
    assert_eq!(postgres.query("SELECT fence FROM audit GROUP BY fence HAVING count(DISTINCT writer) > 1"), "");
    assert_eq!(postgres.query("SELECT (SELECT count(*) FROM items) - 3 * (SELECT count(*) FROM characters)"), "0");
}

fn start<'a>(lan: &'a Lan, etcd: &Etcd<'_>, postgres: &Postgres<'_>) -> [Host<'a>; 3] {
    let mut hosts = [1, 2, 3].map(|number| lan.host(number));
    for host in &mut hosts {
        serve(host, "");
    }
    until("the shards to be assigned", || shard_hosts(etcd) == [1, 2, 3, 1]);
    postgres.query(AUDIT);
    hosts
}

#[test]
fn the_world_outlives_etcd_postgresql_and_the_host_of_its_store() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let postgres = Postgres::start(&lan);
    let mut hosts = start(&lan, &etcd, &postgres);
    let bots = start_bots(&lan, "bot", 12, &hosts);
    wait_for_saves(&postgres, "bot", 12);
    until("a relayed player", || hosts.iter().any(|host| !host.status("").contains("relaying  0")));

    drop(etcd);
    wait_for_saves(&postgres, "bot", 12);
    let etcd = Etcd::start(&lan);
    drop(postgres);
    world(&hosts[0]).wait_for_output("the store cannot save").unwrap();
    let postgres = Postgres::start(&lan);
    wait_for_saves(&postgres, "bot", 12);
    bots.signal(Signal::INT);
    bots.wait_for_output("playing=12 logins=12 ").unwrap();

    let bots = start_bots(&lan, "bot", 12, &hosts);
    wait_for_saves(&postgres, "bot", 12);
    hosts[0].kill();
    until("the shards to be taken over", || {
        let owners = shard_hosts(&etcd);
        owners.len() == SHARDS && !owners.contains(&1)
    });

    wait_for_saves(&postgres, "bot", 12);
    bots.signal(Signal::INT);
    bots.wait_for_output("unreadable=0").unwrap();
    assert_each_fence_had_one_writer_and_none_came_back(&postgres);

    std::fs::write(lan.path("world-1/secret"), "0".repeat(64)).unwrap();
    hosts[0].heal();
    let refuse = |words| {
        let command = hosts[0]
            .command(programs::world(), &format!("serve --world world-1 --shards 4 --postgres {}", Postgres::URL));
        let world = Process::spawn(command).unwrap();
        assert_eq!(world.wait_for_exit().unwrap().code(), Some(78), "{}", world.output());
        assert!(world.output().contains(words), "{}", world.output());
    };

    refuse("another world's secret");
    postgres.query("UPDATE world SET version = 3");
    refuse("version 3");
}

#[test]
fn a_host_that_is_cut_off_but_reaches_the_database_lands_no_write_once_it_has_been_replaced() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let postgres = Postgres::start(&lan);
    let hosts = start(&lan, &etcd, &postgres);
    let crowds = [start_bots(&lan, "near", 8, &hosts[..1]), start_bots(&lan, "far", 8, &hosts[1..])];
    wait_for_saves(&postgres, "", 16);

    hosts[0].cut_off_from_cluster();
    let world = world(&hosts[0]);
    world.wait_for_output("a store with a higher fence").unwrap();
    wait_for_saves(&postgres, "far", 8);
    hosts[0].heal();
    until("its other shard to end", || {
        ["shard 3 is no longer", "shard 3 has passed"].iter().any(|it| world.output().contains(it))
    });
    assert_each_fence_had_one_writer_and_none_came_back(&postgres);

    drop(crowds);
    until("the empty shards to return", || shard_hosts(&etcd) == [1, 2, 3, 1]);
    let _bots = start_bots(&lan, "near", 8, &hosts[..1]);
    wait_for_saves(&postgres, "near", 8);
    assert_each_fence_had_one_writer_and_none_came_back(&postgres);
}

fn world<'a>(host: &'a Host<'_>) -> &'a Process {
    host.router.as_ref().unwrap()
}

#[track_caller]
fn assert_exits_cleanly(process: &Process) {
    assert_eq!(process.wait_for_exit().unwrap().code(), Some(0), "{}", process.output());
}

#[test]
fn hosts_that_stop_in_turn_or_together_hand_over_at_once_and_lose_nothing() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let postgres = Postgres::start(&lan);
    let mut hosts = [1, 2, 3].map(|number| lan.host(number));
    for host in &mut hosts {
        // No test waits long enough for this lease to end.
        serve(host, "lease = '10m'");
    }
    until("the shards to be assigned", || shard_hosts(&etcd) == [1, 2, 3, 1]);

    world(&hosts[0]).signal(Signal::TERM);
    assert_exits_cleanly(world(&hosts[0]));
    until("the shards to be taken over", || shard_hosts(&etcd) == [2, 3, 2, 3]);
    let _bots = start_bots(&lan, "bot", 12, &hosts[1..]);
    wait_for_saves(&postgres, "bot", 12);

    // The last host is held up until the store has gone. Then it must run one itself, and needs its gateway for that.
    let status = Status::fetch(Some(&hosts[2].control())).unwrap();
    let standbys = status.nodes.iter().filter(|node| node.name == "world-candidate-0");
    for standby in standbys {
        rustix::process::kill_process(Pid::from_raw(standby.pid as i32).unwrap(), Signal::STOP).unwrap();
    }
    for host in &hosts[1..] {
        host.gateway().signal(Signal::TERM);
        world(host).signal(Signal::TERM);
        assert_exits_cleanly(world(host));
        assert_exits_cleanly(host.gateway());
    }
    assert!(world(&hosts[2]).output().contains("the store runs here for the last saves"));
}

#[test]
fn shards_make_a_last_save_when_their_gateway_is_restarted() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let postgres = Postgres::start(&lan);
    let mut hosts = [lan.host(1)];
    serve(&mut hosts[0], "");
    until("the shards to be assigned", || shard_hosts(&etcd) == [1; SHARDS]);
    let bots = start_bots(&lan, "bot", 12, &hosts);
    wait_for_saves(&postgres, "bot", 12);

    // Only a last save logs out players who have fallen silent, before the router's time-out does.
    hosts[0].gateway().signal(Signal::INT);
    assert_exits_cleanly(hosts[0].gateway());
    drop(bots);
    hosts[0].start_gateway("", "");
    let world = world(&hosts[0]);
    until("every shard to run again", || world.output().matches("runs here, under fence").count() >= 2 * SHARDS);
    // A character that has just been handed off still lists the shard that it came from.
    assert_eq!(postgres.query("SELECT count(*) >= 6 FROM characters WHERE shards = 0"), "t", "{}", world.output());
    world.signal(Signal::TERM);
    assert_exits_cleanly(world);
}

#[test]
fn a_gateway_that_is_stopped_alone_has_its_shards_save_before_another_host_takes_them() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let postgres = Postgres::start(&lan);
    let mut hosts = [1, 2].map(|number| lan.host(number));
    for host in &mut hosts {
        serve(host, "");
    }
    until("the shards to be assigned", || shard_hosts(&etcd) == [1, 2, 1, 2]);
    let _bots = start_bots(&lan, "bot", 12, &hosts);
    wait_for_saves(&postgres, "bot", 12);

    hosts[0].gateway().signal(Signal::TERM);
    assert_exits_cleanly(hosts[0].gateway());
    until("the shards to be taken over", || shard_hosts(&etcd) == [2; SHARDS]);
    assert!(world(&hosts[0]).output().contains("shard 0 is no longer this host's"));
    world(&hosts[0]).signal(Signal::TERM);
    assert_exits_cleanly(world(&hosts[0]));
}
