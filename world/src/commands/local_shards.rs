//! Finding out whether this host has shards that may still need a store.

use std::time::{Duration, Instant};

use anyhow::Result;
use net64_node::{Node, Outbox};
use net64_world::messages::SHARD_PREFIX;

/// How long a router may take to attach the watcher.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(2);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Whether any shard is attached to the same router as `out`.
pub fn has_local_shards(out: &mut Outbox) -> bool {
    let here = out.id().host();
    out.nodes().iter().any(|node| node.id.host() == here && node.name.starts_with(SHARD_PREFIX))
}

/// Calls `meanwhile` again and again until this host has no shard, and returns whether that was before `deadline`.
pub fn wait_until_gone(deadline: Instant, mut meanwhile: impl FnMut() -> Result<()>) -> Result<bool> {
    let attached = Node::builder().name("world-keeper").draining().timeout(ATTACH_TIMEOUT).attach();
    // Without a router, no shard can reach a store.
    let Ok((mut inbox, mut out)) = attached else { return Ok(true) };
    while has_local_shards(&mut out) {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        meanwhile()?;
        for _ in &inbox.recv_until(Instant::now() + POLL_INTERVAL)? {}
    }
    Ok(true)
}
