//! The full path: the shipped router over XDP, and `net64 echo` as a separate process, sharing the one core.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use net64_testbed::{Process, wait_until};
use serde::Deserialize;
use tempfile::TempDir;

use super::{Contender, Kind, Server, Site};

pub const OVER_XDP: Contender = Contender {
    name: "net64",
    description: "`net64 router` and a separate `net64 echo`; defaults, but for a raised --session-rate",
    kind: Kind::Net64,
    start,
    serve: None,
};

/// Out of reach even for a single flow. The limit is raised, not removed, so its check is part of the cost.
const SESSION_RATE: &str = "10000000";

struct FullPath {
    node: Process,
    router: Process,
    executable: PathBuf,
    folder: TempDir,
}

fn start(site: &Site<'_>) -> Result<Box<dyn Server>> {
    let executable = site.net64.context("NET64_BIN does not name the net64 executable; run `cargo xtask bench`")?;
    let folder = TempDir::with_prefix("net64-bench-").context("cannot make a folder for the control socket")?;
    let spawn = |args: &[&str]| {
        let mut command = site.command(executable);
        command.args(args).env("NET64_CONTROL", folder.path().join("control"));
        site.spawn(command)
    };
    let port = site.address().port().to_string();
    let router = spawn(&["router", "--iface", &site.host.iface, "--port", &port, "--session-rate", SESSION_RATE])?;
    let node = spawn(&["echo"])?;
    let server = FullPath { node, router, executable: executable.to_owned(), folder };

    let status = server.wait_until_serving()?;
    let Status { backend, backend_reason, .. } = &status;
    ensure!(backend.starts_with("xdp-"), "the router chose the {backend} backend, not XDP: {backend_reason}");
    Ok(Box::new(server))
}

impl FullPath {
    fn wait_until_serving(&self) -> Result<Status> {
        let outcome = wait_until("the router and its node to start", || {
            if self.processes().iter().any(|process| process.exit_status().is_some()) {
                return Some(None);
            }
            self.status().ok().filter(|status| !status.nodes.is_empty()).map(Some)
        });
        let failure = match outcome {
            Ok(Some(status)) => return Ok(status),
            Ok(None) => anyhow!("the router or its node ended"),
            Err(timeout) => self.status().err().unwrap_or(timeout.into()),
        };
        bail!("{failure:#}:\n{}{}", self.router.output(), self.node.output())
    }

    fn status(&self) -> Result<Status> {
        let mut command = Command::new(&self.executable);
        command.args(["status", "--json"]).env("NET64_CONTROL", self.folder.path().join("control"));
        let process = Process::spawn(command)?;
        ensure!(process.wait_for_exit()?.success(), "`net64 status` failed: {}", process.output().trim_end());
        serde_json::from_str(&process.output()).context("cannot read what `net64 status --json` printed")
    }
}

impl Server for FullPath {
    fn processes(&self) -> Vec<&Process> {
        vec![&self.router, &self.node]
    }

    fn verify(&self, flows: u16) -> Result<Option<String>> {
        let Status { backend, nodes, packets: Packets { received_by, sent_by }, drops, .. } = self.status()?;
        ensure!(
            received_by.socket == 0 && sent_by.socket == 0,
            "the companion socket received {} packets and sent {}, so this is not the XDP path",
            received_by.socket,
            sent_by.socket
        );
        let sessions: u64 = nodes.iter().map(|node| node.sessions).sum();
        ensure!(sessions == u64::from(flows), "the node has {sessions} sessions for {flows} flows; drops: {drops:?}");

        let mut remark = format!("backend {backend}, {sessions} sessions, no packet through the companion socket");
        for (reason, count) in drops.iter().filter(|(_, count)| **count > 0) {
            remark += &format!(", {count} dropped as {reason}");
        }
        Ok(Some(remark))
    }
}

/// The part of `net64 status --json` that is checked.
#[derive(Deserialize)]
struct Status {
    backend: String,
    backend_reason: String,
    nodes: Vec<Node>,
    packets: Packets,
    drops: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Node {
    sessions: u64,
}

#[derive(Deserialize)]
struct Packets {
    received_by: Ways,
    sent_by: Ways,
}

#[derive(Deserialize)]
struct Ways {
    socket: u64,
}
