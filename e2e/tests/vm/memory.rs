//! What a router costs its host. Only a guest is quiet enough to show that.

use std::fs;

use net64_e2e::Sandbox;
use net64_testbed::Network;

fn available_bytes() -> u64 {
    let table = fs::read_to_string("/proc/meminfo").unwrap();
    let kib = table.split("MemAvailable:").nth(1).unwrap().split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() << 10
}

#[test]
fn the_status_gives_what_the_host_loses_within_a_fifth() {
    let sandbox = Sandbox::new(Some(Network::new(16).unwrap()));
    let before = available_bytes();
    let router = sandbox.start_router("--iface server0 --max-nodes 8 --loops 4");
    let stated = router.status().memory_bytes;
    let lost = before - available_bytes();
    assert!(stated.abs_diff(lost) < lost / 5, "the router says {stated}, and the host has lost {lost}");
}
