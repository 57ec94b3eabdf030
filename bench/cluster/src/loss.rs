//! The time from the moment at which a host falls silent until a node on another host has been told.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Run, Summary, Targets};
use net64_cluster_rig::Host;
use net64_node::{Event, Inbox};
use net64_testbed::wait_until;

use crate::node::{self, AttachedNode};

/// The default length of a gateway's lease.
const LEASE: Duration = Duration::from_secs(5);

const MAX_TRIALS: u32 = 8;

/// How long the two notices of a lost host took.
#[derive(Default)]
struct Delays {
    node_left: Duration,
    key_freed: Duration,
}

pub fn measure(run: &Run, targets: &mut Targets, [near, far]: &[Host<'_>; 2]) -> Result<()> {
    let mut watcher = AttachedNode::attach(node::builder(near))?;
    let mut owner = AttachedNode::attach(node::builder(far))?;
    watcher.out.watch_keys("key")?;
    owner.out.claim_key("key")?;

    let trials = run.rounds.min(MAX_TRIALS);
    let mut worst = Delays::default();
    for trial in 0..trials {
        wait_for_owner(&mut watcher, &mut owner)?;
        // Each trial cuts the host off at another point between two renewals of its lease.
        run.sleep(LEASE / 4 + LEASE / 8 * trial / trials)?;
        drop(watcher.inbox.try_recv()?);

        let start = Instant::now();
        far.cut_off();
        let delays = wait_for_notices(&mut watcher.inbox, start)?;
        worst.node_left = worst.node_left.max(delays.node_left);
        worst.key_freed = worst.key_freed.max(delays.key_freed);
        far.heal();
    }

    for (what, time) in [("its nodes have left", worst.node_left), ("its keys are free", worst.key_freed)] {
        let what = format!("Seconds from a host's silence until {what}, worst of {trials}");
        targets.judge(&what, &Summary::of([time.as_secs_f64()]), Bound::AtMost(LEASE.as_secs_f64()));
    }
    Ok(())
}

/// Waits until `watcher` knows that the key has an owner, and is watching that node. etcd tells of the key and the link
/// between the gateways tells of the node, in either order.
fn wait_for_owner(watcher: &mut AttachedNode, owner: &mut AttachedNode) -> Result<()> {
    let mut key_has_owner = false;
    wait_until("the other host's node", || {
        _ = owner.inbox.try_recv();
        owner.out.flush();
        watcher.out.flush();
        if let Ok(batch) = watcher.inbox.try_recv() {
            key_has_owner |= batch.iter().any(|event| matches!(event, Event::Owner { owner: Some(_), .. }));
        }
        (key_has_owner && watcher.out.watch_node(owner.out.id()).is_ok()).then_some(())
    })?;
    Ok(())
}

/// Waits for both notices of a lost host, and returns how long after `start` each came.
fn wait_for_notices(inbox: &mut Inbox, start: Instant) -> Result<Delays> {
    let deadline = Instant::now() + 4 * LEASE;
    let mut node_left = None;
    let mut key_freed = None;
    loop {
        for event in &inbox.recv_until(deadline)? {
            match event {
                Event::NodeLeft { .. } => node_left = Some(start.elapsed()),
                Event::Owner { owner: None, .. } => key_freed = Some(start.elapsed()),
                _ => {}
            }
        }
        if let (Some(node_left), Some(key_freed)) = (node_left, key_freed) {
            return Ok(Delays { node_left, key_freed });
        }
        ensure!(Instant::now() < deadline, "the news never came");
    }
}
