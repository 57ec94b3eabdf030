//! Holding this host's number in etcd, for as long as this process renews its lease.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Client, Compare, CompareOp, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse};
use tracing::{info, warn};

use super::directory::HostRecord;
use super::request::{RETRY_DELAY, within};
use crate::config::{Config, MAX_LEASE};

/// etcd looks for ended leases only twice a second. It is asked for a lease that is this much shorter than the one in the settings,
/// so that a lost host's keys are gone within the time that the settings promise.
const MARGIN: Duration = Duration::from_secs(1);

/// The error that another process keeps renewing this host's number.
#[derive(Debug)]
pub(super) struct NumberInUse {
    number: u16,
    holder: String,
}

impl fmt::Display for NumberInUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host number {} is in use by {}: give this router another --host-number", self.number, self.holder)
    }
}

/// The outcome of [`Lease::register`].
#[derive(Clone, Copy)]
pub(super) struct Registration {
    /// The id of the lease.
    pub(super) lease: i64,
    /// The revision at which the host's record was written.
    pub(super) registered_at: i64,
    /// The revision of etcd as a whole, when it answered.
    pub(super) etcd_revision: i64,
}

/// This host's lease, and the record that it holds under it. Both outlast a connection to etcd.
pub(super) struct Lease {
    number: u16,
    /// The etcd key of the host's record.
    key: String,
    record: HostRecord,
    duration: Duration,
    request_timeout: Duration,
    /// The lease that etcd last granted, unless it is known to have ended.
    id: Option<i64>,
    has_ever_registered: bool,
}

impl Lease {
    pub(super) fn new(config: &Config, number: u16, public_key: Vec<u8>) -> Self {
        Self {
            number,
            key: format!("{}hosts/{number}", config.etcd.prefix),
            record: HostRecord { address: config.address, public_key, registered_at: 0 },
            duration: config.lease,
            request_timeout: config.request_timeout(),
            id: None,
            has_ever_registered: false,
        }
    }

    pub(super) fn has_ever_registered(&self) -> bool {
        self.has_ever_registered
    }

    /// Registers the host's number, or fails with [`NumberInUse`].
    ///
    /// The number may still be under the lease of an earlier process that crashed, so that lease is first given time to end.
    pub(super) async fn register(&mut self, client: &mut Client) -> Result<Registration> {
        let mut deadline = None;
        loop {
            let lease = self.renew_or_grant(client).await?;
            let (entry, etcd_revision) = self.put_unless_taken(client, lease).await?;
            if entry.lease() == lease {
                self.has_ever_registered = true;
                return Ok(Registration { lease, registered_at: entry.mod_revision(), etcd_revision });
            }

            let holder = describe_holder(&entry);
            match deadline {
                None => {
                    deadline = Some(self.latest_end(client, entry.lease()).await?);
                    info!("host number {} is registered to {holder}: waiting for that lease to end", self.number);
                }
                Some(deadline) if deadline <= Instant::now() => {
                    self.revoke(client).await?;
                    bail!(NumberInUse { number: self.number, holder });
                }
                Some(_) => {}
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Returns the time by which another process's lease will have ended, unless that process renews it.
    async fn latest_end(&self, client: &mut Client, lease: i64) -> Result<Instant> {
        let answer = within(self.request_timeout, client.lease_time_to_live(lease, None)).await?;
        let granted = Duration::from_secs(answer.granted_ttl().max(0) as u64);
        Ok(Instant::now() + granted.min(MAX_LEASE) + 2 * MARGIN)
    }

    /// Returns the id of a live lease: the last one if etcd still has it, or else a new one.
    async fn renew_or_grant(&mut self, client: &mut Client) -> Result<i64> {
        if let Some(id) = self.id {
            match within(self.request_timeout, client.lease_keep_alive(id)).await {
                Ok(_) => return Ok(id),
                Err(error) if matches!(error.downcast_ref(), Some(etcd_client::Error::LeaseKeepAliveError(_))) => {
                    warn!("this host's lease has ended, and with it its nodes' ownership of keys");
                    self.id = None;
                }
                Err(error) => return Err(error),
            }
        }

        let seconds = (self.duration - MARGIN).as_secs() as i64;
        let granted = within(self.request_timeout, client.lease_grant(seconds, None)).await?;
        if granted.ttl() > seconds {
            warn!("etcd grants no lease under {} s, so a lost host takes longer than `lease` to notice", granted.ttl());
        }
        self.id = Some(granted.id());
        Ok(granted.id())
    }

    /// Writes the host's record unless the number has one. Returns the entry that the number then has, and etcd's revision.
    async fn put_unless_taken(&self, client: &mut Client, lease: i64) -> Result<(KeyValue, i64)> {
        let key = self.key.as_str();
        let is_free = Compare::create_revision(key, CompareOp::Equal, 0);
        let put = TxnOp::put(key, serde_json::to_vec(&self.record)?, Some(PutOptions::new().with_lease(lease)));
        let get = TxnOp::get(key, None);
        let transaction = Txn::new().when([is_free]).and_then([put, get.clone()]).or_else([get]);
        let answer = within(self.request_timeout, client.txn(transaction)).await?;

        if let Some(TxnOpResponse::Get(mut found)) = answer.op_responses().pop()
            && let Some(entry) = found.take_kvs().pop()
            && let Some(header) = answer.header()
        {
            return Ok((entry, header.revision()));
        }
        bail!("its answer makes no sense")
    }

    /// Renews the lease again and again. It ends only with an error.
    pub(super) async fn keep_alive(&self, client: &mut Client) -> Result<()> {
        let id = self.id.context("there is no lease")?;
        let (mut renewer, mut answers) = within(self.request_timeout, client.lease_keep_alive(id)).await?;
        loop {
            tokio::time::sleep(self.duration / 8).await;
            within(self.request_timeout, renewer.keep_alive()).await?;
            let answer = within(self.request_timeout, answers.message()).await?.context("it has hung up")?;
            ensure!(answer.ttl() > 0, "it no longer has this host's lease");
        }
    }

    /// Ends the lease, which deletes the host's record and frees its nodes' keys.
    pub(super) async fn revoke(&mut self, client: &mut Client) -> Result<()> {
        if let Some(id) = self.id.take() {
            within(self.request_timeout, client.lease_revoke(id)).await?;
        }
        Ok(())
    }
}

/// Says, for a message, who has written this host's record.
fn describe_holder(entry: &KeyValue) -> String {
    match serde_json::from_slice::<HostRecord>(entry.value()) {
        Ok(record) => record.address.to_string(),
        Err(_) => "another".to_owned(),
    }
}
