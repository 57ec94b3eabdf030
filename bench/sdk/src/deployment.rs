//! A private network, and processes on its server's host and core.

use std::ffi::OsStr;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_bench_kit::{Run, cores};
use net64_router::status::{Backend, Status};
use net64_testbed::{Network, Process};
use tempfile::TempDir;

pub const PORT: u16 = 7777;

pub struct Site {
    pub processes: Vec<Process>,
    network: Network,
    folder: TempDir,
    core: usize,
}

impl Site {
    pub fn new(run: &Run) -> Result<Self> {
        Ok(Self { processes: Vec::new(), network: Network::new(1)?, folder: TempDir::new()?, core: run.cores.server })
    }

    pub fn control(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    /// Returns once it has printed `ready`.
    pub fn start(&mut self, program: impl AsRef<OsStr>, arguments: &str, ready: &str) -> Result<()> {
        let (mut command, core) = (self.network.server.namespace.command(program), self.core);
        command.args(arguments.split(' ')).env("NET64_CONTROL", self.control());
        let process =
            self.network.server.namespace.run(|| cores::pin(None, core).and_then(|()| Ok(Process::spawn(command)?)))?;
        process.wait_for_output(ready)?;
        self.processes.push(process);
        Ok(())
    }

    pub fn net64(&mut self, arguments: &str, ready: &str) -> Result<()> {
        self.start(
            std::env::var_os("NET64_BIN").context("set NET64_BIN, or use `cargo xtask bench`")?,
            arguments,
            ready,
        )
    }

    pub fn start_router(&mut self, wait: &str) -> Result<()> {
        self.net64(
            &format!("router --iface server0 --backend xdp --session-rate 10000000 --idle-timeout off --wait {wait}"),
            "serving",
        )
    }

    pub fn client(&self) -> Result<UdpSocket> {
        let socket = self.network.client.namespace.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.connect((self.network.server.ipv4, PORT))?;
        socket.set_read_timeout(Some(Duration::from_secs(20)))?;
        Ok(socket)
    }

    /// How many packets the router has sent. Fails unless all went by XDP and none was dropped.
    pub fn sent(&self) -> Result<u64> {
        let Status { backend, packets, drops, .. } = Status::fetch(Some(&self.control()))?;
        let is_sound =
            backend == Backend::XdpCopy && packets.sent_by.socket == 0 && drops.values().all(|&count| count == 0);
        ensure!(is_sound, "this is not the path to be measured: {backend}, {packets:?}, {drops:?}");
        Ok(packets.sent)
    }

    /// The CPU time of all its processes so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut nanos = 0;
        for process in &self.processes {
            for task in std::fs::read_dir(format!("/proc/{}/task", process.pid()))? {
                let stat = std::fs::read_to_string(task?.path().join("schedstat"))?;
                nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(Duration::from_nanos(nanos))
    }
}
