//! This host's membership of the cluster, which a thread of its own keeps in etcd.
//!
//! These entries lie beneath the prefix, each under the lease of the host that wrote it:
//!
//! | key | value |
//! |---|---|
//! | `hosts/N` | The address of host N and the public key of its links, in JSON |
//! | `pools/N` | The names of that host's nodes, by port and address, in JSON |
//! | `keys/KEY` | The address of the node that owns the key. The revision of that write is the owner's fence |
//!
//! A host that cannot reach etcd gives nothing up. It cannot tell whether the other hosts can, so it goes on as it was. Fences make
//! that safe.

mod directory;
mod keys;
mod lease;
mod mirror;
mod request;

use anyhow::{Context, Result};
pub use directory::{Directory, HostRecord, Pools};
use etcd_client::Client;
pub use keys::{KeyRequest, Owner, OwnerNotice};
use lease::{Lease, NumberInUse};
use mirror::{GatewayChannels, Mirror};
use request::{RETRY_DELAY, within};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::warn;

use crate::config::Config;

/// The gateway's handle on the thread for etcd.
pub struct Etcd {
    directory: watch::Receiver<Directory>,
    own_pools: watch::Sender<Pools>,
    key_requests: mpsc::UnboundedSender<KeyRequest>,
    owner_notices: mpsc::UnboundedReceiver<OwnerNotice>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl Etcd {
    /// Starts the thread, which registers this host under `number` with the public key of its links.
    pub fn start(config: &Config, number: u16, public_key: Vec<u8>) -> Result<Self> {
        let (directory_sender, directory) = watch::channel(Directory::default());
        let (own_pools, pools_receiver) = watch::channel(Pools::new());
        let (key_requests, request_receiver) = mpsc::unbounded_channel();
        let (notice_sender, owner_notices) = mpsc::unbounded_channel();
        let (outcome_sender, outcome) = oneshot::channel();

        let channels = GatewayChannels {
            directory: directory_sender,
            own_pools: pools_receiver,
            key_requests: request_receiver,
            owner_notices: notice_sender,
        };
        let mirror = Mirror::new(config, number, channels);
        let lease = Lease::new(config, number, public_key);
        let config = config.clone();
        let runtime = crate::single_thread_runtime()?;
        std::thread::Builder::new().name("etcd".to_owned()).spawn(move || {
            let outcome = runtime.block_on(stay_registered(&config, lease, mirror));
            _ = outcome_sender.send(outcome);
        })?;

        Ok(Self { directory, own_pools, key_requests, owner_notices, outcome })
    }

    pub fn directory(&self) -> &watch::Receiver<Directory> {
        &self.directory
    }

    /// Has the list of this host's nodes written to etcd, if it has changed.
    pub fn publish_pools(&self, pools: Pools) {
        if *self.own_pools.borrow() != pools {
            self.own_pools.send_replace(pools);
        }
    }

    /// Queues a node's request. It waits for as long as etcd is not reached.
    pub fn request(&self, request: KeyRequest) {
        // This fails only if the thread has ended, which `recv_owner_notices` reports.
        _ = self.key_requests.send(request);
    }

    /// Waits for news of owners, appends up to `limit` items to `notices`, and returns how many.
    ///
    /// It returns zero if the thread has ended because this host was refused. [`leave`](Self::leave) then says why.
    pub async fn recv_owner_notices(&mut self, notices: &mut Vec<OwnerNotice>, limit: usize) -> usize {
        self.owner_notices.recv_many(notices, limit).await
    }

    /// Stops the thread, which ends the lease if it can reach etcd. Fails if this host was refused.
    pub async fn leave(self) -> Result<()> {
        drop(self.key_requests);
        self.outcome.await.context("the thread for etcd has failed")?
    }
}

/// Tries the endpoints in turn, until the gateway stops or etcd refuses this host for good.
async fn stay_registered(config: &Config, mut lease: Lease, mut mirror: Mirror) -> Result<()> {
    let endpoints = &config.etcd.endpoints;
    // What was last logged about each endpoint, so that the same failure is logged only once.
    let mut logged_failures = vec![String::new(); endpoints.len()];

    for (index, endpoint) in endpoints.iter().enumerate().cycle() {
        let Err(error) = use_endpoint(config, endpoint, &mut lease, &mut mirror).await else { break };

        let has_bad_credentials = !lease.has_ever_registered() && request::is_access_denied(&error);
        if has_bad_credentials || error.is::<NumberInUse>() {
            return Err(error.context(format!("etcd at {endpoint} refuses this host")));
        }

        let failure = request::describe(&error);
        let was_connected = mirror.disconnect();
        if was_connected || failure != logged_failures[index] {
            warn!("cannot use etcd at {endpoint}, so hosts and keys stay as they are: {failure}");
            logged_failures[index] = failure;
        }

        if mirror.has_gateway_stopped() {
            break;
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(())
}

/// Uses one endpoint until it fails, or until the gateway stops.
async fn use_endpoint(config: &Config, endpoint: &str, lease: &mut Lease, mirror: &mut Mirror) -> Result<()> {
    // An etcd member that is cut off from the others would otherwise keep a watch open, and report nothing on it.
    let options = config.etcd.connect_options()?.with_require_leader(true);
    let mut client = within(config.request_timeout(), Client::connect([endpoint], Some(options))).await?;

    let registration = tokio::select! {
        registration = lease.register(&mut client) => registration?,
        () = mirror.until_gateway_stops() => return lease.revoke(&mut client).await,
    };

    let mut lease_client = client.clone();
    tokio::select! {
        outcome = lease.keep_alive(&mut lease_client) => outcome?,
        outcome = mirror.run(&mut client, endpoint, registration) => outcome?,
    }
    lease.revoke(&mut client).await
}
