//! Nodes that live in the benchmark's own process.

use std::time::Duration;

use anyhow::Result;
use net64_cluster_rig::Host;
use net64_node::{Builder, Inbox, Node, Outbox};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);

/// A builder for a node of `host`'s router.
pub fn builder(host: &Host<'_>) -> Builder {
    Node::builder().control(host.control()).timeout(ATTACH_TIMEOUT)
}

/// Both halves of a node.
pub struct AttachedNode {
    pub inbox: Inbox,
    pub out: Outbox,
}

impl AttachedNode {
    pub fn attach(builder: Builder) -> Result<Self> {
        let (inbox, out) = builder.attach()?;
        Ok(Self { inbox, out })
    }
}
