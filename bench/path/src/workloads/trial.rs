//! The private network of one trial, and the processes that are started on it.

use std::env;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use net64_router::status::Status;
use net64_testbed::{Network, Process};
use serde_json::Value;
use tempfile::TempDir;

use crate::clients::SERVER_PORT;
use crate::contenders::spawn_on;
use crate::link::private_network;
use crate::servers::{Program, READY, ServerSpec};
use crate::workloads::Bench;

/// A veth pair between two new namespaces, and a folder for a router's control socket.
pub struct Trial<'a> {
    bench: &'a Bench<'a>,
    network: Network,
    folder: TempDir,
}

impl<'a> Trial<'a> {
    pub fn new(bench: &'a Bench<'a>) -> Result<Self> {
        bench.run.check_interrupt()?;
        Ok(Self { bench, network: private_network()?.0, folder: TempDir::with_prefix("net64-bench-")? })
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts a `net64` command on the server's host, and returns once it has printed `ready`.
    pub fn start_net64(&self, arguments: &str, ready: &str) -> Result<Process> {
        let mut command = self.network.server.namespace.command(self.bench.options.servers.net64()?);
        command.args(arguments.split_whitespace());
        self.start(command, ready)
    }

    pub fn start_router(&self, backend: &str, flags: &str) -> Result<Process> {
        let iface = &self.network.server.iface;
        self.start_net64(&format!("router --iface {iface} --backend {backend} {flags}"), "serving")
    }

    /// Starts a copy of this program as an echo server.
    pub fn start_server(&self, program: Program) -> Result<Process> {
        let iface = self.network.server.iface.clone();
        let spec = ServerSpec { program, iface, address: self.server_address(), game: None, phase: Duration::ZERO };
        let mut command = self.network.server.namespace.command(env::current_exe()?);
        command.args(["serve", &serde_json::to_string(&spec)?]);
        self.start(command, READY)
    }

    /// Starts `net64 load` on the clients' host.
    pub fn start_load(&self, clients: u32, rate: u32, time: Duration, linger: Duration) -> Result<Load> {
        let seconds = time.as_secs_f64();
        let linger = linger.as_secs_f64();
        let flags = format!("--json --clients {clients} --rate {rate} --duration {seconds}s --linger {linger}s");
        let mut command = self.network.client.namespace.command(self.bench.options.servers.net64()?);
        command.args(["load", &self.server_address().to_string()]).args(flags.split(' ')).process_group(0);
        Ok(Load(Process::spawn(command)?))
    }

    /// Asks the router for its status.
    pub fn status(&self) -> Result<Status> {
        Status::fetch(Some(&self.control()))
    }

    /// Starts `command` on the server core, and returns once it has printed `ready`.
    pub fn start(&self, mut command: Command, ready: &str) -> Result<Process> {
        command.env("NET64_CONTROL", self.control()).process_group(0);
        let process = spawn_on(self.bench.run.cores.server, [command])?.remove(0);
        process.wait_for_output(ready)?;
        Ok(process)
    }

    fn control(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    fn server_address(&self) -> SocketAddr {
        (self.network.server.ipv4, SERVER_PORT).into()
    }
}

/// A running `net64 load`.
pub struct Load(Process);

impl Load {
    /// Waits for the load to end, and returns its report.
    pub fn finish(self) -> Result<LoadReport> {
        // The exit status is ignored: `net64 load` fails if nothing was answered, but reports all the same.
        self.0.wait_for_exit()?;
        let output = self.0.output();
        let first_value = serde_json::Deserializer::from_str(&output).into_iter::<Value>().next();
        let report = first_value.and_then(Result::ok).with_context(|| format!("`net64 load` failed:\n{output}"))?;
        Ok(LoadReport(report))
    }
}

/// The JSON that `net64 load` printed.
pub struct LoadReport(Value);

impl LoadReport {
    /// The figure at a JSON pointer. It is not a number if the report has none there.
    pub fn figure(&self, pointer: &str) -> f64 {
        self.0.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN)
    }
}
