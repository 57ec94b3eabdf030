//! The servers that are compared, and how each is started.

mod net64;
mod rival;
mod scraper;
mod setup;

use anyhow::{Context, Result};
use net64_testbed::Process;
use rustix::process::Signal;

pub use self::net64::Router;
use self::net64::{Nodes, RouterCommand};
pub use self::setup::{Job, ServerOptions, ServerSetup, spawn_on};
use crate::clients::programs::Programs;
use crate::servers::Program;

/// One way to serve UDP.
pub struct Contender {
    /// The name in `--only` and in the report.
    pub name: &'static str,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The shipped router and separate nodes, with this `--backend` and this `--wait`.
    Net64 { backend: &'static str, wait: &'static str },
    /// The `net64` that `--baseline` names, with the backend and wait strategy of [`NET64`].
    Baseline,
    /// The contender [`NET64`], while its metrics are being read.
    Watched,
    /// The contender [`NET64`], with isolated nodes.
    Isolated,
    /// A rival's program under `net64 exec`, with the router of [`NET64`].
    Exec(Program),
    /// A single process.
    Rival(Program),
    /// No process: an XDP program that echoes.
    XdpTx,
}

const fn net64(name: &'static str, backend: &'static str, wait: &'static str) -> Contender {
    Contender { name, kind: Kind::Net64 { backend, wait } }
}

pub const NET64: Contender = net64("net64", "xdp", "adaptive");
pub const NET64_SLEEP: Contender = net64("net64-sleep", "xdp", "sleep");
pub const NET64_SPIN: Contender = net64("net64-spin", "xdp", "spin");
pub const NET64_SOCKET: Contender = net64("net64-socket", "socket", "adaptive");
pub const NET64_IO_URING: Contender = net64("net64-io-uring", "io-uring", "adaptive");
pub const WATCHED: Contender = Contender { name: "net64-watched", kind: Kind::Watched };
pub const ISOLATED: Contender = Contender { name: "net64-isolated", kind: Kind::Isolated };
pub const BASELINE: Contender = Contender { name: "baseline", kind: Kind::Baseline };
pub const EXEC_RECVFROM: Contender = Contender { name: "exec-recvfrom", kind: Kind::Exec(Program::Recvfrom) };
pub const EXEC_SELECT: Contender = Contender { name: "exec-select", kind: Kind::Exec(Program::Select) };
pub const SELECT: Contender = Contender { name: "select", kind: Kind::Rival(Program::Select) };
pub const LIBXDP: Contender = Contender { name: "libxdp", kind: Kind::Rival(Program::Libxdp) };
pub const XDP_TX: Contender = Contender { name: "xdp-tx", kind: Kind::XdpTx };
pub const RECVFROM: Contender = Contender { name: "recvfrom", kind: Kind::Rival(Program::Recvfrom) };
pub const RECVMMSG: Contender = Contender { name: "recvmmsg", kind: Kind::Rival(Program::Recvmmsg) };
pub const IO_URING: Contender = Contender { name: "io-uring", kind: Kind::Rival(Program::IoUring) };
pub const TOKIO: Contender = Contender { name: "tokio", kind: Kind::Rival(Program::Tokio) };

pub const SOCKET_SERVERS: [Contender; 4] = [RECVFROM, RECVMMSG, IO_URING, TOKIO];

pub const ALL: [Contender; 17] = [
    NET64,
    NET64_SLEEP,
    NET64_SPIN,
    NET64_SOCKET,
    NET64_IO_URING,
    WATCHED,
    ISOLATED,
    BASELINE,
    EXEC_RECVFROM,
    EXEC_SELECT,
    SELECT,
    LIBXDP,
    XDP_TX,
    RECVFROM,
    RECVMMSG,
    IO_URING,
    TOKIO,
];

impl Contender {
    /// Whether its packets go through the kernel's UDP stack.
    pub fn uses_sockets(&self) -> bool {
        !matches!(
            self.kind,
            Kind::Net64 { backend: "xdp", .. }
                | Kind::Watched
                | Kind::Isolated
                | Kind::Baseline
                | Kind::Exec(_)
                | Kind::XdpTx
                | Kind::Rival(Program::Libxdp)
        )
    }

    /// Starts the contender's server, and returns once that serves.
    pub fn start(&self, setup: &ServerSetup<'_>) -> Result<Server> {
        let pass_program = if self.uses_sockets() {
            rival::tune_host(setup)?
        } else {
            setup.link.push_back()?;
            None
        };

        let options = setup.options;
        let on_xdp = |executable, flags| RouterCommand {
            executable,
            nodes: Nodes::Sdk(None),
            flags,
            backend: "xdp",
            wait: "adaptive",
        };
        let command = match self.kind {
            Kind::Rival(program) => {
                let processes = rival::start(setup, program)?;
                return Ok(Server { processes, router: None, _program: pass_program });
            }
            Kind::XdpTx => {
                let program = setup.link.on_server(|iface| Programs::attach("echo", iface))?;
                return Ok(Server { processes: Vec::new(), router: None, _program: Some(program) });
            }
            Kind::Net64 { backend, wait } => {
                RouterCommand { executable: options.net64()?, nodes: Nodes::Sdk(None), flags: vec![], backend, wait }
            }
            Kind::Watched => on_xdp(options.net64()?, vec!["--metrics=127.0.0.1:0".into()]),
            Kind::Isolated => on_xdp(options.net64()?, vec!["--isolate-all".into()]),
            Kind::Exec(program) => {
                RouterCommand { nodes: Nodes::Unmodified(program), ..on_xdp(options.net64()?, vec![]) }
            }
            Kind::Baseline => {
                let (executable, flags) = options.baseline.split_first().context("no net64 executable was named")?;
                RouterCommand {
                    nodes: Nodes::Sdk(options.baseline_node.as_deref()),
                    ..on_xdp(executable, flags.to_vec())
                }
            }
        };
        let (router, processes) = net64::start(setup, &command)?;
        Ok(Server { processes, router: Some(router), _program: pass_program })
    }
}

/// A contender that is running. Dropping it ends its processes.
pub struct Server {
    /// The server's processes. The router, if there is one, is the first.
    pub processes: Vec<Process>,
    pub router: Option<Router>,
    /// The XDP program that passes every packet on to a server on kernel sockets, or that is the server.
    _program: Option<Programs>,
}

impl Server {
    /// Sends `signal` to every process of the server.
    pub fn signal(&self, signal: Signal) {
        for process in &self.processes {
            process.signal(signal);
        }
    }
}
