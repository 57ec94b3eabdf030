//! The format of what one router passes on to the next. The names of the fields are part of that format.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use net64_abi::address::Address;
use net64_engine::succession::Line;
use net64_engine::{NodeSlot, Tenant};
use serde::{Deserialize, Serialize};

use super::Bindings;
use crate::config::Lists;

const VERSION: u32 = 1;

/// All that the control thread must pass on. Later versions may only add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedState {
    version: u32,
    /// The key of the flow hash. With the same key, the next router puts each flow on the loop that it was on.
    pub(crate) hash_key: [u64; 7],
    /// For each slot, the generation of its last node.
    pub(crate) generations: Vec<u32>,
    pub(crate) nodes: Vec<NodeRecord>,
    /// The addresses to which ports are bound only because their nodes send first from there.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) outbound: BTreeSet<SocketAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) keys: Vec<OwnedKey>,
    /// What operators had listed with release 0.1.0. Later releases leave it empty, and have a [list file](crate::lists).
    pub(crate) lists: Lists,
}

impl SavedState {
    pub(crate) fn new(hash_key: [u64; 7], generations: Vec<u32>, nodes: Vec<NodeRecord>) -> Self {
        Self {
            version: VERSION,
            hash_key,
            generations,
            nodes,
            outbound: BTreeSet::new(),
            keys: Vec::new(),
            lists: Lists::new(),
        }
    }

    /// Fails unless this router can read a state of this version.
    pub(crate) fn check_version(&self) -> Result<()> {
        ensure!(self.version == VERSION, "its state is of version {}, and this router's of {VERSION}", self.version);
        Ok(())
    }
}

/// A key, and who has it. Those who wait for it claim it again from the next router.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub(crate) key: String,
    /// The bits of its owner's [`Address`].
    pub(crate) node: u64,
    pub(crate) fence: u64,
}

/// All that the next router needs to know of a node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    /// The bits of the node's [`Address`].
    pub(crate) address: u64,
    /// The secret by which the node is known when it comes back.
    pub(crate) ticket: [u8; 16],
    /// The node's name, escaped so that it is safe to print.
    pub(crate) name: String,
    /// The name as other nodes see it, unless the node is unlisted.
    pub(crate) listed_name: Option<String>,
    /// The node's place in its pool's consistent hash.
    pub(crate) seed: u64,
    pub(crate) pid: u32,
    /// The user whose node it is. The state of release 0.1.0 does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) user: Option<u32>,
    /// The node's first port, or the lowest of a preloaded node's.
    pub(crate) port: u16,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) other_ports: Vec<u16>,
    /// Whether the clients of the first port must return a cookie.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) wants_cookies: bool,
    #[serde(default, skip_serializing_if = "Bindings::is_empty")]
    pub(crate) bindings: Bindings,
    /// Whether the node shares its port.
    pub(crate) pool: bool,
    pub(crate) draining: bool,
    /// The node's place among the builds of its server. One that has taken over has a higher rank.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) rank: u32,
    /// Whether the node's replies keep its sessions open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) keeps_while_sending: bool,
    /// Whether the node is only for trying Net64 out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_trial: bool,
    /// Whether the node must take no new sessions from a node that is not a trial.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) only_with_trials: bool,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl NodeRecord {
    pub(crate) fn address(&self) -> Address {
        Address::from_bits(self.address)
    }

    pub(crate) fn is_preloaded(&self) -> bool {
        !self.bindings.is_empty()
    }

    /// Returns whether the node has asked for its port alone.
    pub(crate) fn is_owner(&self) -> bool {
        !self.pool && !self.is_preloaded()
    }

    /// Returns what the node has in common with the builds before and after it.
    pub(crate) fn line(&self, tenant: Tenant) -> Line<'_> {
        if self.is_owner() { Line::Owners(self.port) } else { Line::Namesakes(self.port, tenant, &self.name) }
    }

    pub(crate) fn ports(&self) -> BTreeSet<u16> {
        if self.is_preloaded() { self.bindings.ports() } else { self.asked_ports() }
    }

    /// Returns the ports whose packets the router takes for the node.
    pub(crate) fn active_ports(&self) -> BTreeSet<u16> {
        if self.is_preloaded() { self.bindings.active_ports() } else { self.asked_ports() }
    }

    fn asked_ports(&self) -> BTreeSet<u16> {
        self.other_ports.iter().copied().chain([self.port]).collect()
    }

    pub(crate) fn slot(&self) -> NodeSlot {
        self.address().index() as NodeSlot
    }
}

/// What an earlier router left, whether it handed it over or crashed.
pub(crate) struct PreviousState {
    pub(crate) saved: SavedState,
    /// The bytes of that router's session file.
    pub(crate) session_file: Vec<u8>,
}
