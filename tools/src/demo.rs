//! `net64 demo`: a router, two nodes and their clients, as separate processes on one machine.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, anyhow, bail, ensure};
use net64_router::status::{Node, Status};
use net64_testbed::{Network, Process, check_privileges, free_udp_port, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::load::{self, Plan, Report};

const NODES: usize = 2;
const CLIENTS: u32 = 200;
/// The total rate: a hundred packets a second from each client, as in a fast game. The clients use ordinary sockets and
/// share the machine, so at much more than this the figures would describe them and not the server.
const RATE: u64 = 20_000;
const PAYLOAD_BYTES: usize = 64;
/// The server's port on a private network, where every port is free.
const PRIVATE_PORT: u16 = 7777;

/// The arguments of `net64 demo`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How long the clients send
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = load::parse_duration)]
    duration: Duration,
}

/// Runs the demo, and removes all that it made.
pub fn run(args: Args) -> anyhow::Result<()> {
    let interrupted = load::catch_interrupts()?;
    let mut out = io::stdout();

    let network = private_network();
    match &network {
        Ok(_) => writeln!(out, "network   a veth pair between two private namespaces")?,
        Err(reason) => writeln!(out, "network   loopback, without XDP: {reason}")?,
    }

    let on_loopback = network.is_err();
    let environment = Environment::new(network.ok())?;
    let server = Server::start(&environment)?;
    let Some(status) = server.wait_until_serving(&interrupted)? else {
        writeln!(out, "Interrupted before the clients started")?;
        return Ok(());
    };

    // On loopback the router's reason would name a flag that the demo does not have, and the line above has said why.
    let reason = if on_loopback { "the first choice after XDP that works here" } else { &status.backend_reason };
    writeln!(out, "backend   {}: {reason}", status.backend)?;

    let plan = Plan {
        server: environment.address,
        clients: CLIENTS,
        rate: RATE,
        size: PAYLOAD_BYTES,
        duration: args.duration,
        linger: load::DEFAULT_LINGER,
    };
    writeln!(out, "\n{plan}\n")?;
    let report = environment.run_clients(&plan, &interrupted)?;
    write!(out, "{report}")?;

    server.ensure_running()?;
    print_counts(&mut out, &environment.status()?)?;
    server.stop()?;
    report.ensure_answered()
}

/// Makes a network on which XDP can run, or says why not.
fn private_network() -> Result<Network, String> {
    check_privileges()?;
    Network::new(1).map_err(|error| error.to_string())
}

/// What the demo runs in: a private network or else loopback, and a folder for the control socket.
struct Environment {
    network: Option<Network>,
    address: SocketAddr,
    executable: PathBuf,
    folder: TempDir,
}

impl Environment {
    fn new(network: Option<Network>) -> anyhow::Result<Self> {
        let address = match &network {
            Some(network) => (network.server.ipv4, PRIVATE_PORT),
            None => (Ipv4Addr::LOCALHOST, free_udp_port()),
        };
        let executable = env::current_exe().context("cannot find the net64 executable; is /proc mounted?")?;
        let folder = TempDir::with_prefix("net64-demo-")
            .context("cannot make a folder for the control socket; set TMPDIR to a folder that you may write to")?;
        Ok(Self { network, address: address.into(), executable, folder })
    }

    /// Prepares `net64 SUBCOMMAND` on the server's side.
    fn command(&self, subcommand: &str) -> Command {
        let mut command = match &self.network {
            Some(network) => network.server.namespace.command(&self.executable),
            None => Command::new(&self.executable),
        };
        crate::settings::clear_environment(&mut command);
        command.arg(subcommand).env("NET64_CONTROL", self.control());
        // A group of its own keeps Ctrl-C from the process, so that the demo can still ask for the figures and then
        // stop each process in turn.
        command.process_group(0);
        command
    }

    fn control(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    fn run_clients(&self, plan: &Plan, interrupted: &AtomicBool) -> anyhow::Result<Report> {
        match &self.network {
            Some(network) => network.client.namespace.run(|| load::generate(plan, interrupted)),
            None => load::generate(plan, interrupted),
        }
    }

    fn status(&self) -> anyhow::Result<Status> {
        let mut command = self.command("status");
        command.arg("--json");
        let process = Process::spawn(command)?;
        ensure!(process.wait_for_exit()?.success(), "`net64 status` failed: {}", process.output().trim_end());
        serde_json::from_str(&process.output()).context("cannot read what `net64 status --json` printed")
    }
}

/// The router and its nodes. Dropping this kills them.
struct Server<'a> {
    environment: &'a Environment,
    nodes: Vec<Process>,
    router: Process,
}

impl<'a> Server<'a> {
    fn start(environment: &'a Environment) -> anyhow::Result<Self> {
        let mut command = environment.command("router");
        command.arg("--control").arg(environment.control()).args(["--port", &environment.address.port().to_string()]);
        command.arg("--state-dir").arg(environment.folder.path());
        if let Some(network) = &environment.network {
            command.args(["--iface", &network.server.iface]);
        }
        let router = Process::spawn(command)?;

        let nodes = (0..NODES).map(|_| Process::spawn(environment.command("echo"))).collect::<io::Result<_>>()?;
        Ok(Self { environment, nodes, router })
    }

    /// Waits until every node has attached. Returns `None` if interrupted first.
    fn wait_until_serving(&self, interrupted: &AtomicBool) -> anyhow::Result<Option<Status>> {
        let mut last_failure = None;
        let outcome = wait_until("the router and its nodes to start", || {
            if interrupted.load(Ordering::Relaxed) {
                return Some(Ok(None));
            }
            if let Err(error) = self.ensure_running() {
                return Some(Err(error));
            }
            match self.environment.status() {
                Ok(status) => {
                    last_failure = None;
                    (status.nodes.len() == NODES).then_some(Ok(Some(status)))
                }
                Err(error) => {
                    last_failure = Some(format!("{error:#}\n"));
                    None
                }
            }
        });
        outcome.map_err(|error| {
            let outputs = self.processes().map(|(_, process)| process.output());
            anyhow!("{error}:\n{}", outputs.chain(last_failure).collect::<String>().trim_end())
        })?
    }

    fn ensure_running(&self) -> anyhow::Result<()> {
        for (name, process) in self.processes() {
            if let Some(status) = process.exit_status() {
                bail!("{name} ended early ({status}):\n{}", process.output().trim_end());
            }
        }
        Ok(())
    }

    /// Lets the router shut down in good order, after its nodes have gone.
    fn stop(self) -> anyhow::Result<()> {
        drop(self.nodes);
        self.router.signal(Signal::TERM);
        let status = self.router.wait_for_exit()?;
        ensure!(status.success(), "the router did not stop cleanly ({status}):\n{}", self.router.output().trim_end());
        Ok(())
    }

    fn processes(&self) -> impl Iterator<Item = (&str, &Process)> {
        iter::once(("the router", &self.router)).chain(self.nodes.iter().map(|node| ("a node", node)))
    }
}

fn print_counts(out: &mut impl Write, status: &Status) -> io::Result<()> {
    writeln!(out, "router    {} packets received, {} sent", status.packets.received, status.packets.sent)?;
    for (reason, count) in status.drops.iter().filter(|(_, count)| **count > 0) {
        writeln!(out, "dropped   {count} packets: {reason}")?;
    }
    for Node { pid, sessions, packets_received, .. } in &status.nodes {
        writeln!(out, "node      {sessions} sessions, {packets_received} packets (process {pid})")?;
    }
    Ok(())
}
