//! The hosts and their nodes, as etcd last had them.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use etcd_client::KeyValue;
use serde::{Deserialize, Serialize};

/// The names of one host's nodes, by port and then by Net64 address.
pub type Pools = BTreeMap<u16, BTreeMap<String, String>>;

/// A host's registration, which is the value of `hosts/N`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostRecord {
    pub address: SocketAddr,
    #[serde(with = "hex")]
    pub public_key: Vec<u8>,
    /// The revision at which the record was written, which tells it from the same host's earlier registrations.
    #[serde(skip)]
    pub registered_at: i64,
}

/// What the thread for etcd publishes to the rest of the process.
#[derive(Default)]
pub struct Directory {
    /// The registered hosts, by number.
    pub hosts: BTreeMap<u16, HostRecord>,
    /// Each host's nodes, by the host's number.
    pub pools: BTreeMap<u16, Pools>,
    /// The etcd endpoint that is in use, or `None` while etcd is not reached.
    pub endpoint: Option<String>,
    /// The revision of etcd that this copy has reached.
    pub revision: i64,
    /// How many keys have an owner.
    pub owned_keys: usize,
}

impl Directory {
    /// Applies a change in etcd. `key` comes without the prefix, and `entry` is `None` if the key was deleted.
    ///
    /// A value that cannot be parsed counts as deleted.
    pub(super) fn apply(&mut self, key: &str, entry: Option<&KeyValue>) {
        let Some((kind, number)) = key.split_once('/') else { return };
        let Ok(number) = number.parse() else { return };

        match kind {
            "hosts" => set_or_remove(&mut self.hosts, number, entry.and_then(parse_host)),
            "pools" => set_or_remove(&mut self.pools, number, entry.and_then(parse_pools)),
            _ => {}
        }
    }

    /// Returns the number and the record of the host that has registered this public key.
    pub fn host_with_key(&self, public_key: &[u8]) -> Option<(u16, HostRecord)> {
        let (&number, host) = self.hosts.iter().find(|(_, host)| host.public_key == public_key)?;
        Some((number, host.clone()))
    }
}

fn parse_host(entry: &KeyValue) -> Option<HostRecord> {
    let record = serde_json::from_slice(entry.value()).ok()?;
    Some(HostRecord { registered_at: entry.mod_revision(), ..record })
}

fn parse_pools(entry: &KeyValue) -> Option<Pools> {
    serde_json::from_slice(entry.value()).ok()
}

fn set_or_remove<T>(map: &mut BTreeMap<u16, T>, number: u16, value: Option<T>) {
    match value {
        Some(value) => map.insert(number, value),
        None => map.remove(&number),
    };
}
