//! The full path: the shipped router, and nodes that are processes of their own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use net64_bench_kit::sys;
use net64_testbed::{Process, wait_until};
use serde::Deserialize;
use tempfile::TempDir;

use super::scraper::Scraper;
use super::setup::{ServerSetup, spawn_on};
use crate::clients::SERVER_PORT;
use crate::guest;
use crate::link::Medium;
use crate::servers::{Program, READY};

/// The value of each of the router's rate limits, out of reach even for a single flow. The limits are raised, not removed,
/// so their checks are part of the cost.
const RATE_LIMIT: &str = "10000000";
const DEFAULT_MAX_NODES: u16 = 8;
/// A change of the host, such as a new link's address becoming usable, ends all leases at once. That may spoil so many
/// turns in a row, which then count against Net64.
const MAX_TURNS_OFF_XDP: u32 = 2;
/// How long a lease lasts while the firewall keeps changing.
const SHORTEST_LEASE: Duration = Duration::from_millis(1700);

/// Which `net64` to start, and how.
pub(super) struct RouterCommand<'a> {
    /// The program for the router, and for nodes that echo.
    pub executable: &'a OsStr,
    pub nodes: Nodes<'a>,
    /// Further flags for the router.
    pub flags: Vec<OsString>,
    pub backend: &'a str,
    /// The wait strategy of the router, and of nodes that echo.
    pub wait: &'a str,
}

/// What plays a game behind the router.
#[derive(Clone, Copy)]
pub(super) enum Nodes<'a> {
    /// The node on the SDK, from this build of this program or from another.
    Sdk(Option<&'a Path>),
    /// A server that knows only of sockets.
    Unmodified(Program),
}

/// The handle through which a running router is asked for its status.
pub struct Router {
    executable: OsString,
    folder: TempDir,
    scraper: Option<Scraper>,
    /// How many turns in a row have had more packets through the kernel than leases account for.
    turns_off_xdp: AtomicU32,
}

/// Starts a router and the job's nodes. The router's process is the first of those returned.
pub(super) fn start(setup: &ServerSetup<'_>, net64: &RouterCommand<'_>) -> Result<(Router, Vec<Process>)> {
    let folder = TempDir::with_prefix("net64-bench-").context("cannot make a folder for the control socket")?;
    let mut router =
        Router { executable: net64.executable.to_owned(), folder, scraper: None, turns_off_xdp: AtomicU32::new(0) };
    // Two spinners on one core would only take turns. So the router sleeps, and the node spins in the time that it leaves.
    let spins_on_one_core = net64.wait == "spin" && setup.options.node_core.is_none();

    let wait = if spins_on_one_core { "sleep" } else { net64.wait };
    let mut processes = spawn_on(setup.cores.server, [router.with_control(router_command(setup, net64, wait))])?;
    let has_ended = || processes[0].exit_status().is_some();
    wait_until("the router to start", || (router.status().is_ok() || has_ended()).then_some(()))?;
    ensure!(!has_ended(), "the router ended:\n{}", processes[0].output());
    if let Some(address) = router.status()?.metrics {
        router.scraper = Some(Scraper::start(&setup.link.namespace, address, setup.cores.client));
    }

    let nodes = start_nodes(setup, net64, &router)?;
    if spins_on_one_core {
        for node in &nodes {
            sys::schedule(node.pid(), libc::SCHED_IDLE)?;
        }
    }
    processes.extend(nodes);
    Ok((router, processes))
}

fn router_command(setup: &ServerSetup<'_>, net64: &RouterCommand<'_>, wait: &str) -> Command {
    let last_port = SERVER_PORT + setup.job.processes - 1;
    let mut command = setup.command(net64.executable);
    command.args(["router", "--iface", &setup.link.iface, "--backend", net64.backend]);
    for limit in ["--session-rate", "--source-budget", "--total-budget"] {
        command.arg(format!("{limit}={RATE_LIMIT}"));
    }
    command.args(["--port", &format!("{SERVER_PORT}-{last_port}")]);
    command.args(["--max-nodes", &setup.job.processes.max(DEFAULT_MAX_NODES).to_string()]);
    if let Some(sessions) = setup.job.max_sessions {
        command.arg(format!("--max-sessions={sessions}"));
    }
    if setup.link.medium == Medium::Emulated {
        command.arg(format!("--coalesce={}us", (guest::COALESCE * guest::SLOWDOWN).as_micros()));
    }
    command.args(["--wait", wait]).args(&net64.flags);
    command
}

/// Starts the job's nodes, and returns once they serve. A game's nodes are copies of this program, and
/// nodes that echo are `net64 echo`.
fn start_nodes(setup: &ServerSetup<'_>, net64: &RouterCommand<'_>, router: &Router) -> Result<Vec<Process>> {
    let echo_command = |index: u16| {
        let mut command = setup.command(net64.executable);
        command.args(["echo", "--port", &(SERVER_PORT + index).to_string(), "--wait", net64.wait]);
        command
    };
    let under_exec = |server: Command| {
        let mut command = setup.command(net64.executable);
        command.args(["exec", "--"]).arg(server.get_program()).args(server.get_args());
        command
    };
    let (commands, ready) = match (net64.nodes, setup.job.game) {
        (Nodes::Unmodified(program), _) => {
            (setup.server_commands(program, None)?.into_iter().map(under_exec).collect(), READY)
        }
        (Nodes::Sdk(build), Some(_)) => (setup.server_commands(Program::Node, build)?, READY),
        (Nodes::Sdk(_), None) => ((0..setup.job.processes).map(echo_command).collect::<Vec<_>>(), "echoing"),
    };

    let core = setup.options.node_core.unwrap_or(setup.cores.server);
    let nodes = spawn_on(core, commands.into_iter().map(|command| router.with_control(command)))?;
    for node in &nodes {
        node.wait_for_output(ready)?;
    }
    if let Nodes::Unmodified(_) = net64.nodes {
        let serving = |status: Status| status.by_port.iter().filter(|port| port.state == "serving").count();
        wait_until("the router to take every port", || (serving(router.status().ok()?) == nodes.len()).then_some(()))?;
    }
    Ok(nodes)
}

impl Router {
    /// Tells `command` where this router's control socket is.
    fn with_control(&self, mut command: Command) -> Command {
        command.env("NET64_CONTROL", self.folder.path().join("control"));
        command
    }

    pub fn status(&self) -> Result<Status> {
        let mut command = self.with_control(Command::new(&self.executable));
        let output = command.args(["status", "--json"]).output().context("cannot run `net64 status`")?;
        ensure!(
            output.status.success(),
            "`net64 status` failed: {}",
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        serde_json::from_slice(&output.stdout).context("cannot read what `net64 status --json` printed")
    }

    pub fn accepted_sessions(&self) -> Result<u32> {
        Ok(self.status()?.sessions.accepted)
    }

    /// Notes the counts at the start of a turn.
    pub fn mark(&self) -> Result<Mark> {
        Ok(Mark { packets: self.status()?.packets, time: Instant::now() })
    }

    /// Fails unless the traffic of `flows` clients since `start` went the way that is being measured. Returns a summary for
    /// the report.
    pub fn verify(&self, flows: u32, start: &Mark) -> Result<String> {
        let Status { backend, sessions, packets, drops, .. } = self.status()?;
        let received = packets.received_by.since(start.packets.received_by);
        let sent = packets.sent_by.since(start.packets.sent_by);
        // Each flow sends a packet through the kernel for each lease, however seldom it sends.
        let renewals = f64::from(flows) * start.time.elapsed().div_duration_f64(SHORTEST_LEASE).ceil();
        let is_on_xdp = |by: PacketsByPath| by.socket as f64 <= renewals + 0.01 * by.xdp as f64;
        let was_on_xdp = !backend.starts_with("xdp-") || (is_on_xdp(received) && is_on_xdp(sent));
        let turns_off_xdp = if was_on_xdp { 0 } else { self.turns_off_xdp.load(Ordering::Relaxed) + 1 };
        self.turns_off_xdp.store(turns_off_xdp, Ordering::Relaxed);
        ensure!(
            turns_off_xdp <= MAX_TURNS_OFF_XDP,
            "the companion sockets received {} packets and sent {}, so this is not the XDP path",
            received.socket,
            sent.socket
        );
        let sessions = sessions.accepted;
        ensure!(sessions == flows, "the router has {sessions} sessions for {flows} flows; drops: {drops:?}");

        let mut summary = format!("backend {backend}, {sessions} sessions");
        if received.xdp > 0 && sent.xdp > 0 {
            summary += &format!(
                " ({:.1}% in and {:.1}% out on XDP in the last turn)",
                received.percent_on_xdp(),
                sent.percent_on_xdp()
            );
        }
        for (reason, count) in drops {
            if count > 0 {
                summary += &format!(", {count} dropped as {reason}");
            }
        }
        if let Some(scraper) = &self.scraper {
            summary += &format!(", metrics read {} times", scraper.pages());
        }
        Ok(summary)
    }
}

/// The part of `net64 status --json` that is used.
#[derive(Deserialize)]
pub struct Status {
    backend: String,
    metrics: Option<SocketAddr>,
    sessions: SessionCounts,
    pub packets: Packets,
    pub frame_memory_bytes: u64,
    drops: BTreeMap<String, u64>,
    /// A baseline may be older than this field.
    #[serde(default)]
    by_port: Vec<Port>,
}

#[derive(Deserialize)]
struct Port {
    state: String,
}

#[derive(Deserialize)]
struct SessionCounts {
    accepted: u32,
}

/// A router's counts at one moment.
pub struct Mark {
    packets: Packets,
    time: Instant,
}

#[derive(Deserialize)]
pub struct Packets {
    pub received_by: PacketsByPath,
    sent_by: PacketsByPath,
}

#[derive(Clone, Copy, Deserialize)]
pub struct PacketsByPath {
    xdp: u64,
    pub socket: u64,
}

impl PacketsByPath {
    fn since(self, earlier: Self) -> Self {
        // A frame that the device drops is taken off the count again.
        Self { xdp: self.xdp.saturating_sub(earlier.xdp), socket: self.socket - earlier.socket }
    }

    fn percent_on_xdp(self) -> f64 {
        100.0 * self.xdp as f64 / (self.xdp + self.socket) as f64
    }
}
