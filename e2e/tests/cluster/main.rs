//! Hosts in namespaces, with real routers on XDP, real etcd and real PostgreSQL.

mod agent;
mod faults;
mod keys;
mod membership;
mod messages;
mod player;
mod sessions;
mod world;

use std::path::Path;

use net64_cluster_rig::{Etcd, Lan};
use net64_e2e::programs;
use net64_testbed::Process;

/// Makes a switch with no hosts on it yet, or returns `None` if the test is to be skipped.
fn new_lan() -> Option<Lan> {
    net64_testbed::privileged("make a cluster in namespaces")
        .then(|| Lan::new(Path::new(programs::cluster()).parent().unwrap()))
}

/// Returns a number from etcd's answer about an entry under `/net64/`.
fn etcd_field(etcd: &Etcd<'_>, entry: &str, pointer: &str) -> Option<u64> {
    let answer: serde_json::Value = serde_json::from_str(&etcd.ctl(&format!("get /net64/{entry} -w json"))).unwrap();
    answer.pointer(pointer)?.as_u64()
}

/// Checks that a process exits with code 1, and says these words.
#[track_caller]
fn assert_exits_with_error(process: &Process, words: &str) {
    assert!(process.wait_for_exit().unwrap().code() == Some(1), "{}", process.output());
    assert!(process.output().contains(words), "{}", process.output());
}
