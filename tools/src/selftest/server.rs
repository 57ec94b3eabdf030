//! The two echo servers that are compared. Each ends when it is dropped, or with this process.

use std::net::{SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use net64_router::status::Status;
use net64_testbed::{Process, wait_until};
use net64_userspace::udp;
use tempfile::TempDir;

/// How soon the plain server notices that it is to stop.
const STOP_INTERVAL: Duration = Duration::from_millis(50);

/// One thread that calls `recvfrom` and `sendto`, on a socket with as large a buffer as the router's own.
pub(super) struct PlainServer {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl PlainServer {
    pub(super) fn start(address: SocketAddr) -> Result<Self> {
        let socket = UdpSocket::bind(address)
            .with_context(|| format!("cannot bind UDP port {}: give another --port", address.port()))?;
        socket.set_read_timeout(Some(STOP_INTERVAL))?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, udp::BUFFER_BYTES)?;

        let is_over = Arc::new(AtomicBool::new(false));
        let must_stop = is_over.clone();
        let echo = move || {
            let mut buffer = [0; 2048];
            while !must_stop.load(Ordering::Relaxed) {
                if let Ok((len, peer)) = socket.recv_from(&mut buffer) {
                    _ = socket.send_to(&buffer[..len], peer);
                }
            }
        };
        Ok(Self { is_over, thread: Some(thread::Builder::new().spawn(echo)?) })
    }
}

impl Drop for PlainServer {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A router and one `net64 echo`, which keep all of their files in a temporary folder.
pub(super) struct RouterServer {
    _echo: Process,
    router: Process,
    /// The router's flags, but for its paths.
    flags: Vec<String>,
    folder: TempDir,
}

impl RouterServer {
    pub(super) fn start(iface: &str, port: u16) -> Result<Self> {
        let folder = TempDir::with_prefix("net64-selftest-").context("cannot make a temporary folder")?;
        // All clients have one address, and each sends far more than a player. The guard would take that for a flood.
        let limits = ["session-rate", "source-budget", "total-budget"].map(|limit| format!("--{limit}=100000000"));
        let flags =
            [format!("--iface={iface}"), format!("--port={port}")].into_iter().chain(limits).collect::<Vec<_>>();
        let router = start_router(&folder, &flags)?;
        let echo = Process::spawn(command(&folder, "echo")?)?;
        echo.wait_for_output("echoing").with_context(|| format!("the node failed: {}", echo.output().trim_end()))?;
        Ok(Self { _echo: echo, router, flags, folder })
    }

    pub(super) fn status(&self) -> Result<Status> {
        Status::fetch(Some(&self.folder.path().join("control")))
    }

    pub(super) fn take_over(&mut self) -> Result<()> {
        let flags = [&self.flags[..], &["--takeover".to_owned()]].concat();
        let old = std::mem::replace(&mut self.router, start_router(&self.folder, &flags)?);
        ensure!(old.wait_for_exit()?.success(), "the old router failed: {}", old.output().trim_end());
        Ok(())
    }
}

fn command(folder: &TempDir, subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find the net64 executable")?);
    crate::settings::clear_environment(&mut command);
    // A group of its own keeps Ctrl-C from the process, so that the report can still be made.
    command.arg(subcommand).env("NET64_CONTROL", folder.path().join("control")).process_group(0);
    Ok(command)
}

fn start_router(folder: &TempDir, flags: &[String]) -> Result<Process> {
    let mut command = command(folder, "router")?;
    command.args(flags).arg("--state-dir").arg(folder.path());
    let router = Process::spawn(command)?;
    let serves = || router.output().contains("nodes attach at");
    _ = wait_until("the router to serve", || (serves() || router.exit_status().is_some()).then_some(()));
    if serves() { Ok(router) } else { Err(anyhow!("the router did not start: {}", router.output().trim_end())) }
}
