//! How the commands that are nodes attach.

use anyhow::Result;
use net64_node::{Builder, Inbox, Outbox};

use crate::control::ControlArg;

#[derive(clap::Args)]
pub struct NodeArgs {
    /// Have this port to itself; 0 takes any that is free [default: share the router's first port with other nodes]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Take that port over from the node that has it, which keeps its sessions and gets no new ones
    #[arg(long, requires = "port")]
    takeover: bool,
    /// Share this port with other nodes
    #[arg(long, value_name = "N", conflicts_with = "port")]
    pool: Option<u16>,
    /// The node's name, as `net64 status` shows it and as `net64 drain` and `net64 token` take it [default: the
    /// command's name]
    #[arg(long)]
    name: Option<String>,
    /// Run on this core alone
    #[arg(long, value_name = "CORE")]
    pin: Option<usize>,
    #[command(flatten)]
    control: ControlArg,
}

impl NodeArgs {
    /// Whether the user has asked for a pool by its port.
    pub fn names_pool(&self) -> bool {
        self.pool.is_some()
    }

    /// Attaches the node. If there is no router, it says so and waits for one. These nodes read no messages, so they
    /// are unlisted.
    pub fn attach(self, node: Builder) -> Result<(Inbox, Outbox)> {
        let mut node = node.unlisted();
        if let Some(port) = self.port {
            node = node.port(port);
        }
        if self.takeover {
            node = node.takeover();
        }
        if let Some(port) = self.pool {
            node = node.pool(port);
        }
        if let Some(name) = self.name {
            node = node.name(name);
        }
        if let Some(core) = self.pin {
            node = node.pin(core);
        }
        if let Some(path) = self.control.path() {
            node = node.control(path);
        }
        Ok(node.attach()?)
    }
}
