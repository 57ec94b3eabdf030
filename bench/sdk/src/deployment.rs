//! A private network, and the processes that run on its server's host and core.

use std::ffi::OsStr;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use net64_bench_kit::{Run, cores};
use net64_router::status::{Backend, Status};
use net64_testbed::{Network, Process};
use tempfile::TempDir;

/// The port to which the clients send.
pub const PORT: u16 = 7777;

/// How long to wait for a packet before the benchmark fails.
pub const RECEIVE_TIMEOUT: Duration = Duration::from_secs(20);

/// A server's processes, on a veth pair of their own. Dropping it ends them.
pub struct Deployment {
    processes: Vec<Process>,
    network: Network,
    folder: TempDir,
    core: usize,
}

impl Deployment {
    pub fn new(run: &Run) -> Result<Self> {
        Ok(Self { processes: Vec::new(), network: Network::new(1)?, folder: TempDir::new()?, core: run.cores.server })
    }

    /// The path of the router's control socket.
    pub fn control(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    /// Starts a program on the server's host and core, and returns once it has printed `ready`.
    pub fn start(&mut self, program: impl AsRef<OsStr>, arguments: &str, ready: &str) -> Result<()> {
        let namespace = &self.network.server.namespace;
        let mut command = namespace.command(program);
        command.args(arguments.split(' ')).env("NET64_CONTROL", self.control());

        // `run` uses a thread of its own, whose core the process inherits.
        let core = self.core;
        let process = namespace.run(|| -> Result<Process> {
            cores::pin(None, core)?;
            Ok(Process::spawn(command)?)
        })?;
        process.wait_for_output(ready)?;
        self.processes.push(process);
        Ok(())
    }

    /// Starts a `net64` command, and returns once it has printed `ready`.
    pub fn start_net64(&mut self, arguments: &str, ready: &str) -> Result<()> {
        let net64 = env::var_os("NET64_BIN").context("set NET64_BIN, or use `cargo xtask bench`")?;
        self.start(net64, arguments, ready)
    }

    /// Starts a router on XDP, with the wait strategy `wait`.
    pub fn start_router(&mut self, wait: &str) -> Result<()> {
        let arguments =
            format!("router --iface server0 --backend xdp --session-rate 10000000 --idle-timeout off --wait {wait}");
        self.start_net64(&arguments, "serving")
    }

    /// Makes a socket on the clients' host that is connected to the server.
    pub fn client(&self) -> Result<UdpSocket> {
        let socket = self.network.client.namespace.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.connect((self.network.server.ipv4, PORT))?;
        socket.set_read_timeout(Some(RECEIVE_TIMEOUT))?;
        Ok(socket)
    }

    /// How many packets the router has sent. Fails unless none was dropped, and all went by XDP but the few that earn
    /// leases.
    pub fn packets_sent_by_xdp(&self) -> Result<u64> {
        let Status { backend, packets, drops, .. } = Status::fetch(Some(&self.control()))?;
        let used_xdp = backend == Backend::XdpCopy && packets.sent_by.socket <= packets.sent / 20;
        let dropped_nothing = drops.values().all(|&count| count == 0);
        ensure!(used_xdp && dropped_nothing, "this is not the path to be measured: {backend}, {packets:?}, {drops:?}");
        Ok(packets.sent)
    }

    /// The CPU time that all the server's processes have used so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut nanos = 0;
        for process in &self.processes {
            for task in fs::read_dir(format!("/proc/{}/task", process.pid()))? {
                let stat = fs::read_to_string(task?.path().join("schedstat"))?;
                nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(Duration::from_nanos(nanos))
    }
}
