//! A NIC that spreads flows over its queues.

use net64_e2e::drops;

use crate::guest::{self, assert_backend};

/// The NIC's hash key is random. The chance that this many flows all take one of two queues is 1 in 2^63.
const FLOWS: usize = 64;

fn every_queue_serves(threads: &str) {
    let router = guest::start(threads);
    let _nodes = [router.echo(""), router.echo("")];
    let clients: Vec<_> = (0..FLOWS).map(|_| router.client()).collect();

    // The first rounds earn the leases.
    for len in [1472, 1472, 1472, 0, 64, 700, 1472] {
        for client in &clients {
            client.assert_echo(len);
        }
    }

    let status = router.status();
    assert_backend(&status);
    assert!(status.queues.len() > 1, "{status:#?}");
    assert!(status.queues.iter().all(|queue| queue.received > 0), "{status:#?}");
    assert!(status.nodes.iter().all(|node| node.packets_received > 0), "{status:#?}");
    assert_eq!(status.sessions.accepted as usize, FLOWS);
    assert_eq!(drops(&status), []);
}

#[test]
fn one_thread_serves_every_queue() {
    every_queue_serves("--loops 1 --tx-worker inline");
}

#[test]
fn each_queue_is_served_by_a_loop_and_a_tx_worker_of_its_own() {
    every_queue_serves("--loops 2 --tx-worker thread");
}
