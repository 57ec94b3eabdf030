//! `net64-cluster status`. It asks the gateway through the router, so it works while etcd is away.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use net64_abi::gateway::NAME;
use net64_node::{Error, Event, Node};
use serde::{Deserialize, Serialize};

use crate::etcd::{Directory, Pools};
use crate::link::LinkStatus;

/// How long the gateway may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// How often the command looks whether the gateway has found it, and so can be asked.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The `port` of the settings, if they have one
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

/// The cluster as one gateway sees it. These fields are those of `--json`.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The number of the gateway's own host.
    host: u16,
    /// The etcd endpoint that the gateway is using. Without one, the rest is as the gateway last heard it.
    etcd: Option<String>,
    revision: i64,
    /// How many keys have an owner.
    keys: usize,
    relayed_sessions: usize,
    hosts: Vec<HostStatus>,
}

#[derive(Serialize, Deserialize)]
struct HostStatus {
    host: u16,
    address: String,
    link: Option<LinkStatus>,
    pools: Pools,
}

/// Returns the text that the command prints.
pub fn report(args: &Args) -> Result<String> {
    let status = Status::fetch(args.port.unwrap_or(0))?;
    if args.json { Ok(serde_json::to_string_pretty(&status)? + "\n") } else { Ok(status.to_string()) }
}

impl Status {
    /// Describes the cluster from the host `host`. `link_status` gives the state of the link to a host, if that is up.
    pub fn new(
        host: u16,
        directory: &Directory,
        relayed_sessions: usize,
        link_status: impl Fn(u16) -> Option<LinkStatus>,
    ) -> Self {
        let hosts = directory.hosts.iter().map(|(&number, record)| HostStatus {
            host: number,
            address: record.address.to_string(),
            link: link_status(number),
            pools: directory.pools.get(&number).cloned().unwrap_or_default(),
        });
        Self {
            host,
            etcd: directory.endpoint.clone(),
            revision: directory.revision,
            keys: directory.owned_keys,
            relayed_sessions,
            hosts: hosts.collect(),
        }
    }

    /// Attaches as a node of the gateway's pool, and asks it. The answer comes in parts, of which the last is empty.
    fn fetch(port: u16) -> Result<Self> {
        let node = Node::builder().pool(port).name(format!("{NAME} status")).draining().timeout(Duration::ZERO);
        let (mut inbox, mut outbox) = match node.attach() {
            // The SDK's own message offers a standalone node, which has no cluster.
            Err(Error::NoRouter { searched, .. }) => bail!("no router answers at {searched}"),
            attached => attached?,
        };

        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut has_asked = false;
        let mut json = Vec::new();
        loop {
            ensure!(Instant::now() < deadline, "no `net64-cluster run` answers at this router");
            if !has_asked {
                has_asked = net64_node::gateway::ask_for_status(&mut outbox);
            }
            outbox.flush();

            for event in &inbox.recv_until(Instant::now() + POLL_INTERVAL)? {
                match event {
                    Event::Message { payload: [], .. } => return Ok(serde_json::from_slice(&json)?),
                    Event::Message { payload, .. } => json.extend_from_slice(payload),
                    _ => {}
                }
            }
        }
    }

    fn describe_link(&self, host: &HostStatus) -> String {
        match &host.link {
            Some(LinkStatus { up_seconds, round_trip_us, bytes_sent, bytes_received, packets_lost }) => format!(
                "up {up_seconds} s, round trip {round_trip_us} us, {bytes_sent} bytes out, {bytes_received} in, \
                 {packets_lost} packets lost"
            ),
            None if host.host == self.host => "this host".to_owned(),
            None => "down".to_owned(),
        }
    }
}

/// The tables that the command prints without `--json`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "host      {}", self.host)?;
        writeln!(f, "etcd      {}", self.etcd.as_deref().unwrap_or("not reached; what follows may be out of date"))?;
        writeln!(f, "revision  {}", self.revision)?;
        writeln!(f, "keys      {}", self.keys)?;
        writeln!(f, "relaying  {} sessions", self.relayed_sessions)?;

        writeln!(f, "\nHOST  {:<24}  LINK", "ADDRESS")?;
        for host in &self.hosts {
            writeln!(f, "{:>4}  {:<24}  {}", host.host, host.address, self.describe_link(host))?;
        }

        writeln!(f, "\n{:<20}   PORT  NAME", "NODE")?;
        for (port, nodes) in self.hosts.iter().flat_map(|host| &host.pools) {
            for (node, name) in nodes {
                writeln!(f, "{:<20}  {port:>5}  {}", node.escape_debug().to_string(), name.escape_debug())?;
            }
        }
        Ok(())
    }
}
