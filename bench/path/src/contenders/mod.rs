//! The echo servers that are compared, a file for each.

mod net64;
mod recvmmsg;
mod socket_server;

use std::convert::Infallible;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use net64_testbed::{Host, Process};

use crate::cores;
use crate::reflector::SERVER_PORT;

/// Every contender, in the order of the report.
pub const ALL: &[Contender] = &[net64::OVER_XDP, recvmmsg::WITH_GRO, recvmmsg::WITH_XDP_PASS];

/// One way to echo UDP.
pub struct Contender {
    /// For `--only` and the report.
    pub name: &'static str,
    /// How it is tuned, and how its end of the veth pair is set up.
    pub description: &'static str,
    pub kind: Kind,
    /// Starts the server and returns once it serves. By then its interface must use NAPI, or XDP_TX cannot reach it.
    pub start: fn(&Site<'_>) -> Result<Box<dyn Server>>,
    /// For a server that is part of this program: the loop that a copy of the program runs.
    pub serve: Option<fn(SocketAddr) -> Result<Infallible>>,
}

/// Targets are set against the best contender of a kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The shipped router and node, over XDP.
    Net64,
    /// A single process on a kernel socket.
    SocketServer,
}

impl Kind {
    /// How often the clients should look for replies for such a server to be at its fastest.
    pub fn best_client_poll(self) -> Duration {
        Duration::from_micros(match self {
            Self::Net64 => 20,
            Self::SocketServer => 100,
        })
    }
}

/// A running server. Dropping it ends its processes.
pub trait Server {
    /// All of its processes.
    fn processes(&self) -> Vec<&Process>;

    /// After traffic from `flows` clients: fails if the server did not work in the way that is being measured.
    /// Returns anything that the report should say about it.
    fn verify(&self, _flows: u16) -> Result<Option<String>> {
        Ok(None)
    }
}

/// Where a server is to run.
pub struct Site<'a> {
    pub host: &'a Host,
    pub core: usize,
    /// The `net64` executable, if one was given.
    pub net64: Option<&'a Path>,
}

impl Site<'_> {
    /// The address to serve.
    pub fn address(&self) -> SocketAddr {
        (self.host.ipv4, SERVER_PORT).into()
    }

    /// Prepares a command on the server's host, out of the way of Ctrl-C: the harness stops what it started.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host.namespace.command(program);
        command.process_group(0);
        command
    }

    /// Starts a process that from its first instruction may use only the server core.
    pub fn spawn(&self, command: Command) -> Result<Process> {
        let core = self.core;
        let spawner = thread::spawn(move || {
            cores::pin(None, core)?;
            Ok(Process::spawn(command)?)
        });
        spawner.join().map_err(|_| anyhow!("the thread that starts a server panicked"))?
    }
}

/// Runs the loop of the contender with this name.
pub fn serve(name: &str, address: SocketAddr) -> Result<Infallible> {
    let serve = ALL.iter().find(|contender| contender.name == name).and_then(|contender| contender.serve);
    serve.with_context(|| format!("{name} is not a server within this program"))?(address)
}
