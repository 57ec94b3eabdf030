//! Where a server is to run, what it is to do, and how its processes are started there.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use net64_bench_kit::cores::{self, Cores};
use net64_testbed::Process;

use crate::clients::SERVER_PORT;
use crate::link::NetworkLink;
use crate::servers::{GameRules, Program, ServerSpec};

/// The flags that say how servers are started.
#[derive(clap::Args)]
pub struct ServerOptions {
    /// On veth, give socket servers GRO in place of an XDP program that passes everything
    #[arg(long)]
    pub(super) gro: bool,
    /// Give Net64's nodes this core, instead of sharing the router's
    #[arg(long, value_name = "N")]
    pub(super) node_core: Option<usize>,
    /// Add a contender: another `net64` executable, and any flags for its router, as one argument
    #[arg(long, value_name = "PATH [FLAGS]", value_delimiter = ' ')]
    pub(super) baseline: Vec<OsString>,
    /// The baseline's own build of this program, for the nodes of games. This build's SDK refuses an older router
    #[arg(long, value_name = "PATH", requires = "baseline")]
    pub(super) baseline_node: Option<PathBuf>,
    /// The release build of `net64`
    #[arg(long, value_name = "PATH", env = "NET64_BIN")]
    net64: Option<OsString>,
}

impl ServerOptions {
    /// The path of the `net64` that is being measured.
    pub fn net64(&self) -> Result<&OsStr> {
        self.net64.as_deref().context("NET64_BIN does not name net64; run `cargo xtask bench`")
    }

    /// Whether the user named another `net64` to compare with.
    pub fn has_baseline(&self) -> bool {
        !self.baseline.is_empty()
    }
}

/// What the servers are to do.
#[derive(Clone, Copy)]
pub struct Job {
    /// How many server processes there are. Each has a port of its own.
    pub processes: u16,
    /// The game that they play. Without one, they echo.
    pub game: Option<GameRules>,
    /// A router's `--max-sessions`, in place of its default.
    pub max_sessions: Option<u32>,
}

impl Job {
    pub const ECHO: Self = Self { processes: 1, game: None, max_sessions: None };
}

/// All that a contender needs to know in order to start its server.
pub struct ServerSetup<'a> {
    pub options: &'a ServerOptions,
    pub cores: Cores,
    pub link: Rc<NetworkLink>,
    pub job: Job,
}

impl ServerSetup<'_> {
    /// Prepares a command on the server's host, out of the way of Ctrl-C: the harness stops what it started.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.link.namespace.command(program);
        command.process_group(0);
        command
    }

    /// The commands that make copies of this program, or of another `build` of it, into the job's servers. Their ticks
    /// are spread evenly.
    pub(super) fn server_commands(&self, program: Program, build: Option<&Path>) -> Result<Vec<Command>> {
        let Job { processes, game, .. } = self.job;
        let executable = build.map_or_else(env::current_exe, |path| Ok(path.to_owned()))?;
        let mut commands = Vec::new();
        for index in 0..processes {
            let phase = game.map_or(Duration::ZERO, |rules| rules.period() * index.into() / processes.into());
            let address = (self.link.address, SERVER_PORT + index).into();
            let spec = ServerSpec { program, iface: self.link.iface.clone(), address, game, phase };

            let mut command = self.command(&executable);
            command.args(["serve", &serde_json::to_string(&spec)?]);
            commands.push(command);
        }
        Ok(commands)
    }
}

/// Starts processes that from their first instruction may use only `core`.
pub fn spawn_on(core: usize, commands: impl IntoIterator<Item = Command> + Send) -> Result<Vec<Process>> {
    let spawn = || {
        cores::pin(None, core)?;
        commands.into_iter().map(|command| Ok(Process::spawn(command)?)).collect()
    };
    thread::scope(|scope| scope.spawn(spawn).join()).map_err(|_| anyhow!("cannot start a server"))?
}
