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

use anyhow::Result;
use net64_node::{Event, Inbox, Node, Outbox};

use super::stop::StopFlag;

/// How often a process that stands by looks whether it has been asked to end.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How long a process that ends waits for its keys to be freed.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

const HOSTS_PREFIX: &str = "world/hosts/";

/// This process's part in the election for one shard.
pub struct ShardElection {
    inbox: Inbox,
    out: Outbox,
    shard: u8,
    /// The key whose owner runs the shard.
    key: String,
    /// The key that shows that this host has a process for the shard.
    host_key: String,
    /// The hosts that have a process for the shard, by their keys.
    hosts: BTreeMap<String, u16>,
    /// The key's fence, while this process owns it.
    fence: Option<u64>,
}

impl ShardElection {
    /// Joins the election, as a node of its own that gets no players.
    pub fn join(shard: u8) -> Result<Self> {
        let (inbox, mut out) = Node::builder().name(format!("world-candidate-{shard}")).draining().attach()?;
        let prefix = format!("{HOSTS_PREFIX}{shard}/");
        out.watch_keys(&prefix)?;
        let host_key = format!("{prefix}{}", out.id().host());
        out.claim_key(&host_key)?;
        Ok(Self {
            inbox,
            out,
            shard,
            key: format!("world/shards/{shard}"),
            host_key,
            hosts: BTreeMap::new(),
            fence: None,
        })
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

    /// Competes for the shard whichever host it is assigned to, and returns its fence if this process owns it now.
    pub fn compete(&mut self) -> Result<Option<u64>> {
        self.out.claim_key(&self.key)?;
        self.read_events(Instant::now())?;
        Ok(self.fence)
    }

    /// Returns whether this process still owns the shard under this fence.
    pub fn still_owns(&mut self, fence: u64) -> Result<bool> {
        self.read_events(Instant::now())?;
        Ok(self.fence == Some(fence))
    }

    /// Gives the shard up, so that another host can have it.
    pub fn resign(&mut self) {
        self.out.release_key(&self.key);
        self.fence = None;
    }

    /// Gives up both keys, and waits a moment to hear that they are free. The router may stop as soon as this process
    /// has ended, and the other hosts would then have to wait for the lease to end.
    pub fn leave(mut self) -> Result<()> {
        // Only a watch reports on a key that has been released.
        self.out.watch_keys(&self.key)?;
        self.out.release_key(&self.key);
        self.out.release_key(&self.host_key);

        let deadline = Instant::now() + LEAVE_TIMEOUT;
        self.read_events(Instant::now())?;
        while (self.fence.is_some() || self.hosts.contains_key(&self.host_key)) && Instant::now() < deadline {
            self.read_events(deadline)?;
        }
        Ok(())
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
                Event::Owner { key, .. } if !key.starts_with(HOSTS_PREFIX) => {}
                Event::Owner { key, owner: Some(node), .. } => _ = self.hosts.insert(key.to_owned(), node.host()),
                Event::Owner { key, .. } => _ = self.hosts.remove(key),
                _ => {}
            }
        }
        Ok(())
    }
}
