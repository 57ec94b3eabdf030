//! Keeping a copy of everything beneath the prefix, and writing what this host's nodes ask for.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd_client::{
    Client, Compare, CompareOp, EventType, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse, WatchOptions,
    WatchResponse, WatchStream,
};
use net64_abi::address::Address;
use net64_node::NodeId;
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use super::directory::{Directory, Pools};
use super::keys::{KeyEntry, KeyRequest, Keys, OwnerNotice, Swap};
use super::lease::Registration;
use super::request::{RETRY_DELAY, within};
use crate::config::Config;

/// Where the nodes' keys are, beneath the prefix.
const KEYS_FOLDER: &str = "keys/";

/// How long it may take to read everything beneath the prefix.
const READ_ALL_TIMEOUT: Duration = Duration::from_secs(60);

/// The most requests of nodes that are taken in at once.
const MAX_REQUESTS: usize = 1024;

/// The mirror's ends of its channels to the gateway.
pub(super) struct GatewayChannels {
    pub(super) directory: watch::Sender<Directory>,
    pub(super) own_pools: watch::Receiver<Pools>,
    /// The gateway closes this channel when it stops.
    pub(super) key_requests: mpsc::UnboundedReceiver<KeyRequest>,
    pub(super) owner_notices: mpsc::UnboundedSender<OwnerNotice>,
}

/// The copy of etcd. It outlasts a connection, and the next one goes on from where it ends.
pub(super) struct Mirror {
    prefix: String,
    /// This host's number.
    number: u16,
    request_timeout: Duration,
    /// The revision that the copy has reached, or `None` if everything must be read afresh.
    revision: Option<i64>,
    keys: Keys,
    gateway: GatewayChannels,
}

impl Mirror {
    pub(super) fn new(config: &Config, number: u16, gateway: GatewayChannels) -> Self {
        Self {
            prefix: config.etcd.prefix.clone(),
            number,
            request_timeout: config.request_timeout(),
            revision: None,
            keys: Keys::default(),
            gateway,
        }
    }

    pub(super) fn has_gateway_stopped(&self) -> bool {
        self.gateway.key_requests.is_closed()
    }

    /// Waits until the gateway has stopped. It polls, because the nodes' requests must stay unread.
    pub(super) async fn until_gateway_stops(&self) {
        while !self.has_gateway_stopped() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Publishes that no endpoint is in use. Returns whether one was.
    pub(super) fn disconnect(&mut self) -> bool {
        self.gateway.directory.send_if_modified(|directory| directory.endpoint.take().is_some())
    }

    /// Keeps the copy up to date and serves the nodes' requests, until the connection fails or the gateway stops.
    pub(super) async fn run(&mut self, client: &mut Client, endpoint: &str, registration: Registration) -> Result<()> {
        if self.revision.is_some_and(|revision| revision > registration.etcd_revision) {
            warn!("etcd's revision has gone back, as after a restore, so fences may repeat");
            self.revision = None;
        }
        let mut watch = self.start_watch(client).await?;
        info!("host {} is registered at {endpoint}", self.number);
        self.gateway.directory.send_modify(|directory| directory.endpoint = Some(endpoint.to_owned()));

        // Writes may have been lost with the last connection, or deleted with the last lease.
        let lease = registration.lease;
        self.keys.mark_all_dirty(lease);
        self.gateway.own_pools.mark_changed();

        let mut last_write = registration.registered_at;
        let mut requests = Vec::new();
        loop {
            for notice in self.keys.take_notices() {
                _ = self.gateway.owner_notices.send(notice);
            }

            // Nothing is decided until the copy has this host's last write. Otherwise a node could be told that it owns a key
            // that it has just released.
            let is_current = self.revision.is_some_and(|revision| revision >= last_write);
            if is_current {
                let is_registered = self.gateway.directory.borrow().hosts.contains_key(&self.number);
                ensure!(is_registered, "it no longer has this host");

                let swaps = self.keys.next_swaps(lease);
                if !swaps.is_empty() {
                    if let Some(revision) = self.write_swaps(client, swaps, lease).await? {
                        last_write = revision;
                    }
                    continue;
                }
            }

            tokio::select! {
                answer = watch.message() => {
                    let answer = answer?.context("it has hung up")?;
                    let compacted = answer.compact_revision();
                    if compacted > 0 {
                        warn!("the watch has fallen behind a compaction at revision {compacted}: reading all afresh");
                        self.revision = None;
                        watch = self.start_watch(client).await?;
                    } else {
                        self.apply(&answer)?;
                    }
                }
                count = self.gateway.key_requests.recv_many(&mut requests, MAX_REQUESTS), if is_current => {
                    if count == 0 {
                        return Ok(());
                    }
                    for request in requests.drain(..) {
                        self.keys.handle(request);
                    }
                }
                Ok(()) = self.gateway.own_pools.changed() => self.write_pools(client, lease).await?,
            }
        }
    }

    /// Starts a watch where the copy ends. If there is no copy, it first reads everything.
    async fn start_watch(&mut self, client: &mut Client) -> Result<WatchStream> {
        let revision = match self.revision {
            Some(revision) => revision,
            None => self.read_all(client).await?,
        };
        // The watch starts one revision early. If it started at the very revision of a compaction, some versions of etcd would
        // leave out a delete at that revision, and report nothing.
        let options = WatchOptions::new().with_prefix().with_start_revision(revision);
        let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
        within(self.request_timeout, watcher.watch(self.prefix.as_str(), Some(options))).await
    }

    /// Replaces the copy with what etcd has now, and returns its revision.
    async fn read_all(&mut self, client: &mut Client) -> Result<i64> {
        let mut reader = client.kv_client().max_decoding_message_size(usize::MAX);
        let options = GetOptions::new().with_prefix();
        let listing = within(READ_ALL_TIMEOUT, reader.get(self.prefix.as_str(), Some(options))).await?;
        let revision = listing.header().context("its answer makes no sense")?.revision();

        let mut fresh = Directory::default();
        let mut key_entries = BTreeMap::new();
        for entry in listing.kvs() {
            let Some(path) = self.path_of(entry) else { continue };
            if let Some(key) = path.strip_prefix(KEYS_FOLDER) {
                key_entries.insert(key, parse_key_entry(entry));
            } else {
                fresh.apply(path, Some(entry));
            }
        }

        self.keys.replace_all(&key_entries);
        self.gateway.directory.send_modify(|directory| {
            directory.hosts = fresh.hosts;
            directory.pools = fresh.pools;
        });
        self.advance_to(revision);
        Ok(revision)
    }

    /// Applies the changes that the watch has reported.
    fn apply(&mut self, answer: &WatchResponse) -> Result<()> {
        ensure!(!answer.canceled(), "it has ended the watch: {}", answer.cancel_reason());

        let reached = self.revision;
        for event in answer.events() {
            let Some(entry) = event.kv().filter(|entry| Some(entry.mod_revision()) > reached) else { continue };
            let path = self.path_of(entry).unwrap_or_default();
            let written = match event.event_type() {
                EventType::Put => Some(entry),
                EventType::Delete => None,
            };

            match path.strip_prefix(KEYS_FOLDER) {
                Some(key) => self.keys.apply(key, written.map(parse_key_entry)),
                None => self.gateway.directory.send_modify(|directory| directory.apply(path, written)),
            }
            self.advance_to(entry.mod_revision());
        }
        Ok(())
    }

    fn advance_to(&mut self, revision: i64) {
        self.revision = Some(revision);

        // Only the status shows these two, so the closure returns false and nobody is woken.
        self.gateway.directory.send_if_modified(|directory| {
            directory.revision = revision;
            directory.owned_keys = self.keys.owned_count();
            false
        });
    }

    /// Returns an entry's etcd key without the prefix.
    fn path_of<'a>(&self, entry: &'a KeyValue) -> Option<&'a str> {
        entry.key_str().ok()?.strip_prefix(&self.prefix)
    }

    /// Writes the list of this host's nodes.
    async fn write_pools(&self, client: &mut Client, lease: i64) -> Result<()> {
        let key = format!("{}pools/{}", self.prefix, self.number);
        let value = serde_json::to_vec(&*self.gateway.own_pools.borrow())?;
        within(self.request_timeout, client.put(key, value, Some(PutOptions::new().with_lease(lease)))).await?;
        Ok(())
    }

    /// Makes the swaps in one transaction, in which each succeeds or fails by itself. Returns the new revision if any succeeded.
    async fn write_swaps(&self, client: &mut Client, swaps: Vec<Swap>, lease: i64) -> Result<Option<i64>> {
        let operations: Vec<TxnOp> = swaps.into_iter().map(|swap| self.swap_operation(swap, lease)).collect();
        let answer = within(self.request_timeout, client.txn(Txn::new().and_then(operations))).await?;

        let has_succeeded = |outcome: &TxnOpResponse| matches!(outcome, TxnOpResponse::Txn(swap) if swap.succeeded());
        if !answer.op_responses().iter().any(has_succeeded) {
            return Ok(None);
        }
        Ok(answer.header().map(|header| header.revision()))
    }

    fn swap_operation(&self, swap: Swap, lease: i64) -> TxnOp {
        let etcd_key = |key: &str| format!("{}{KEYS_FOLDER}{key}", self.prefix);
        let if_at_revision = |key: &str, revision, change| {
            let is_unchanged = Compare::mod_revision(etcd_key(key), CompareOp::Equal, revision);
            TxnOp::txn(Txn::new().when([is_unchanged]).and_then([change]))
        };

        match swap {
            Swap::Take { key, node } => {
                let put = TxnOp::put(etcd_key(&key), node.to_string(), Some(PutOptions::new().with_lease(lease)));
                // A key that does not exist has revision zero.
                if_at_revision(&key, 0, put)
            }
            Swap::Free { key, revision } => if_at_revision(&key, revision, TxnOp::delete(etcd_key(&key), None)),
        }
    }
}

/// Reads an owned key. A value that is not a node's address counts as an owner that nobody can reach, so the key stays taken.
fn parse_key_entry(entry: &KeyValue) -> KeyEntry {
    let address = entry.value_str().ok().and_then(parse_node_address);
    let node = NodeId::from_bits(address.map_or(u64::MAX, Address::to_bits));
    KeyEntry { node, revision: entry.mod_revision(), lease: entry.lease() }
}

/// Parses text such as `n1.2.3`.
fn parse_node_address(text: &str) -> Option<Address> {
    let mut parts = text.strip_prefix('n')?.split('.');
    let host = parts.next()?.parse().ok()?;
    let index = parts.next()?.parse().ok()?;
    let generation = parts.next()?.parse().ok()?;
    Some(Address::node(host, index, generation))
}
