//! `net64 run`: a router and its nodes, as child processes that are started again when they end.

mod cores;
mod job;
mod orders;
mod rollout;
mod stop;
mod supervisor;
mod watch;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use job::Job;
use net64_abi::control::{DefaultPath, PATH_VARIABLE};
use net64_router::{Account, sudo_user};
use rustix::process::Signal;
use supervisor::{Options, Restart, Supervisor};
use watch::Watch;

use crate::exec;
use crate::router::STOP_UNDER_RUN;
use crate::settings::{Settings, Sources};

#[derive(clap::Args)]
pub struct Args {
    /// The node's program and its arguments, after `--`: one that links the SDK, or any UDP server. It gets the variables NET64_CONTROL, NET64_NODE_INDEX and
    /// NET64_NODE_COUNT
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Run a copy of the node on each core that the router leaves free, pinned to that core
    #[arg(long)]
    per_core: bool,
    /// Run this many copies of the node, on any cores
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "per_core")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..))]
    copies: u8,
    /// When to restart a node that has ended. The pause before a restart grows from 100ms to 10s while the node keeps
    /// ending early
    #[arg(long, value_enum, default_value_t = Restart::Always)]
    restart: Restart,
    /// A node that exits with this status cannot be helped by a restart. Stop everything, and exit with the status
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u8).range(1..))]
    fatal_status: Option<u8>,
    /// Exit with 0 only if no node has ever failed, even one that was restarted
    #[arg(long)]
    strict_exit: bool,
    /// Also restart the nodes when this file changes, or any file in this folder
    #[arg(long, value_name = "PATH")]
    watch: Vec<PathBuf>,
    /// How long a node has between SIGTERM and SIGKILL
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    grace: Duration,
    /// Run the nodes as this user [default: whoever ran this command; under sudo, whoever ran sudo]
    #[arg(long, value_name = "USER")]
    node_user: Option<String>,
    #[command(flatten, next_help_heading = "Router")]
    router: Sources,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let Settings { config, given, .. } = args.router.load()?;
    let user = rustix::process::geteuid().as_raw();
    let account = node_account(args.node_user.as_deref(), user)?;
    if account.is_some() {
        args.router.node_user = args.node_user;
    }

    let mut cores = vec![None; args.copies.into()];
    if args.per_core {
        let division = cores::divide(&config)?;
        args.router.set("pin", &division.router);
        cores = division.nodes.into_iter().map(Some).collect();
    }
    // A node that has ended keeps its slot for a moment, during which the next copy needs one.
    if given.values("max-nodes").is_empty() && 2 * cores.len() > config.max_nodes.into() {
        args.router.set("max-nodes", [(2 * cores.len()).min(256)]);
    }
    let max_nodes = args.router.load()?.config.max_nodes;
    ensure!(
        cores.len() <= max_nodes.into(),
        "there would be {} nodes, and --max-nodes is {max_nodes}: raise it",
        cores.len()
    );

    let control = config.control.unwrap_or_else(|| DefaultPath(user).to_string().into());
    let control = std::path::absolute(control).context("cannot find the control path")?;
    let executable = std::env::current_exe().context("cannot find the net64 executable; is /proc mounted?")?;
    let mut command = Command::new(executable);
    command.args(["router", "--under-run"]).args(args.router.to_arguments()).env_remove("NOTIFY_SOCKET");
    let (stop_requests, routers_end) = UnixStream::pair()?;
    routers_end.set_nonblocking(true)?;
    command.stdin(OwnedFd::from(routers_end));
    let router = Job::new("the router".to_owned(), command, None, STOP_UNDER_RUN);

    let preload = exec::environment();
    let mut nodes = Vec::new();
    for (index, &core) in cores.iter().enumerate() {
        let name = if cores.len() == 1 { "the node".to_owned() } else { format!("node {index}") };
        let mut command = node_command(&args.command, &control, account);
        command.envs(preload.clone());
        command.env("NET64_NODE_INDEX", index.to_string()).env("NET64_NODE_COUNT", cores.len().to_string());
        nodes.push(Job::new(name, command, core, Signal::KILL).with_lookout(control.clone()));
    }

    let options = Options {
        control,
        restart: args.restart,
        fatal_status: args.fatal_status,
        is_exit_strict: args.strict_exit,
        grace: args.grace,
        users: [user].into_iter().chain(account.map(|account| account.user)).collect(),
    };
    Supervisor::new(router, stop_requests, nodes, Watch::new(args.watch)?, options).run()
}

/// Returns the account that the nodes are to run as, unless that is `user`, who runs this process.
fn node_account(named: Option<&str>, user: u32) -> Result<Option<Account>> {
    let name = match (named, sudo_user()) {
        (Some(name), _) => name.to_owned(),
        (None, Some(sudo_user)) if user == 0 => sudo_user.to_string(),
        (None, _) => return Ok(None),
    };

    let account = Account::find("--node-user", &name)?;
    if account.user == user {
        return Ok(None);
    }
    ensure!(user == 0, "--node-user is for root");
    Ok(Some(account))
}

fn node_command(words: &[OsString], control: &Path, account: Option<Account>) -> Command {
    let mut command = Command::new(exec::find_program(&words[0]));
    command.args(&words[1..]).env(PATH_VARIABLE, control).env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
    if let Some(account) = account {
        command.uid(account.user).gid(account.group).envs(account.variables());
    }
    command
}
