//! A NIC that spreads flows over its queues.

use crate::guest::{self, assert_backend};
use crate::kit::drops;

/// The NIC's hash key is random. The chance that this many flows all take one of two queues is 1 in 2^63.
const FLOWS: usize = 64;

fn every_queue_serves(threads: &str) {
    let rig = guest::start(threads);
    let _nodes = [rig.echo(""), rig.echo("")];
    let clients: Vec<_> = (0..FLOWS).map(|_| rig.client()).collect();
    for len in [0, 64, 700, 1472] {
        clients.iter().for_each(|client| client.assert_echo(len));
    }

    let status = rig.status();
    assert_backend(&status);
    assert!(status.queues.len() > 1 && status.queues.iter().all(|queue| queue.received > 0), "{status:#?}");
    assert!(status.nodes.iter().all(|node| node.packets_received > 0), "{status:#?}");
    assert_eq!((status.sessions.accepted as usize, drops(&status)), (FLOWS, vec![]));
}

#[test]
fn one_thread_serves_every_queue() {
    every_queue_serves("--loops 1 --tx-worker inline");
}

#[test]
fn each_queue_is_served_by_a_loop_and_a_tx_worker_of_its_own() {
    every_queue_serves("--loops 2 --tx-worker thread");
}
