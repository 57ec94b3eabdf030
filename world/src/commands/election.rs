//! Deciding which host of a cluster runs a shard. Every host has a process for each, and all but one stand by.
//!
//! | key | owner |
//! |---|---|
//! | `world/hosts/SHARD/HOST` | That host's process for the shard |
//! | `world/shards/SHARD` | The one that runs it. This key's fence is the shard's |
//!
//! The shards are assigned in turn to the hosts that are there. A shard that has players stays where it is.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_node::{Event, Inbox, Node, Outbox};

use super::stop::StopFlag;

/// How often a process that stands by looks whether it has been asked to end.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// This process's part in the election for one shard.
pub struct ShardElection {
    inbox: Inbox,
    out: Outbox,
    shard: u8,
    /// The key whose owner runs the shard.
    key: String,
    /// The hosts that have a process for the shard, by their keys.
    hosts: BTreeMap<String, u16>,
    /// The key's fence, while this process owns it.
    fence: Option<u64>,
}

impl ShardElection {
    /// Joins the election, as a node of its own that gets no players.
    pub fn join(shard: u8) -> Result<Self> {
        let (inbox, mut out) = Node::builder().name(format!("world-candidate-{shard}")).draining().attach()?;
        let prefix = format!("world/hosts/{shard}/");
        out.watch_keys(&prefix)?;
        out.claim_key(&format!("{prefix}{}", out.id().host()))?;
        Ok(Self { inbox, out, shard, key: format!("world/shards/{shard}"), hosts: BTreeMap::new(), fence: None })
    }

    /// Waits until this process owns the shard, and returns its fence. Returns `None` if `stop` is set first.
    pub fn wait_until_elected(&mut self, stop: &StopFlag) -> Result<Option<u64>> {
        while self.fence.is_none() && !stop.is_set() {
            if self.is_assigned_here() {
                self.out.claim_key(&self.key)?;
            } else {
                self.out.release_key(&self.key);
            }
            self.read_events(Instant::now() + STOP_POLL_INTERVAL)?;
        }
        Ok(self.fence)
    }

    /// Fails if this process no longer owns the shard under this fence.
    pub fn check(&mut self, fence: u64) -> Result<()> {
        self.read_events(Instant::now())?;
        ensure!(self.fence == Some(fence), "shard {} is no longer this host's, whose lease has ended", self.shard);
        Ok(())
    }

    /// Gives the shard up, so that another host can have it.
    pub fn resign(&mut self) {
        self.out.release_key(&self.key);
        self.fence = None;
    }

    /// Whether the shard falls to this host when the shards are assigned to the hosts in turn.
    pub fn is_assigned_here(&self) -> bool {
        let here = self.out.id().host();
        let is_listed = self.hosts.values().any(|&host| host == here);
        let rank = self.hosts.values().filter(|&&host| host < here).count();
        is_listed && usize::from(self.shard) % self.hosts.len() == rank
    }

    fn read_events(&mut self, deadline: Instant) -> Result<()> {
        self.out.flush();
        for event in &self.inbox.recv_until(deadline)? {
            match event {
                Event::Owner { key, owner, fence, .. } if key == self.key => {
                    self.fence = (owner == Some(self.out.id())).then_some(fence);
                }
                Event::Owner { key, owner: Some(node), .. } => _ = self.hosts.insert(key.to_owned(), node.host()),
                Event::Owner { key, .. } => _ = self.hosts.remove(key),
                _ => {}
            }
        }
        Ok(())
    }
}
