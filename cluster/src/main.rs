//! `net64-cluster`: the node that joins one host's router to the others.
//!
//! | module | job | thread |
//! |---|---|---|
//! | [`gateway`] | Stands in for the router in all that concerns other hosts. Start reading here | main |
//! | [`link`] | A QUIC connection to each other host | main |
//! | [`etcd`] | The host's lease, the directory, and the keys | its own, so that no packet waits for etcd |

mod config;
mod etcd;
mod gateway;
mod link;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use config::Config;
use etcd::Etcd;
use link::HostKey;
use net64_abi::gateway::NAME;
use net64_node::{Inbox, Node, Outbox};
use tokio::signal::unix::{SignalKind, signal};

/// How long an earlier gateway that has just been killed may take to leave the router's roster.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(2);

/// Joins the Net64 routers of several hosts. Like a node, it finds its own router by NET64_CONTROL
#[derive(Parser)]
#[command(name = "net64-cluster", version)]
enum Command {
    /// Register this host in etcd, and carry its nodes' messages and sessions to the others
    Run {
        /// The settings, as `net64-cluster config` prints them
        #[arg(long, short, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print settings to start from
    Config {
        /// Check this file instead
        #[arg(long, value_name = "FILE")]
        check: Option<PathBuf>,
    },
    /// Show the hosts, their nodes, and this host's links
    Status(status::Args),
}

fn main() -> ExitCode {
    match execute(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("net64-cluster: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run { config } => run(&Config::read(&config)?),
        Command::Config { check: Some(path) } => {
            Config::read(&path)?;
            print(&format!("{} is sound\n", path.display()))
        }
        Command::Config { check: None } => print(config::TEMPLATE),
        Command::Status(args) => print(&status::report(&args)?),
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic if that is closed.
fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn single_thread_runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")
}

fn run(config: &Config) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let (inbox, outbox) = attach(config)?;
    single_thread_runtime()?.block_on(serve_until_stopped(config, inbox, outbox))
}

/// Attaches to this host's router as its one gateway.
fn attach(config: &Config) -> Result<(Inbox, Outbox)> {
    let (inbox, mut outbox) = Node::builder()
        .pool(config.port)
        .name(NAME)
        // The gateway must get only the sessions that are handed to it.
        .draining()
        // The links run between batches, so small batches keep them moving under load.
        .max_batch(256)
        // A host without a router serves nobody, so it must exit and give up its keys.
        .rejoin_timeout(config.lease)
        .attach()?;

    let own_id = outbox.id();
    let deadline = Instant::now() + PREDECESSOR_TIMEOUT;
    while net64_node::gateway::roster(&mut outbox).iter().any(|node| node.name == NAME && node.id != own_id) {
        ensure!(Instant::now() < deadline, "this router has a net64-cluster already");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok((inbox, outbox))
}

async fn serve_until_stopped(config: &Config, inbox: Inbox, outbox: Outbox) -> Result<()> {
    let terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let host = outbox.id().host();
    let key = HostKey::generate()?;
    let socket = link::bind(config)?;
    let mut etcd = Etcd::start(config, host, key.public_key())?;
    let (endpoint, link_events) = link::start(socket, config, host, &key, etcd.directory().clone())?;

    let outcome = tokio::select! {
        outcome = gateway::serve(inbox, outbox, link_events, &mut etcd, terminate) => outcome,
        _ = interrupt.recv() => Ok(()),
    };

    // Close the links and end the lease, so that the other hosts need not wait for any time-out.
    endpoint.close(0_u8.into(), b"it is stopping");
    let links_closed = tokio::time::timeout(config.request_timeout(), endpoint.wait_idle());
    let (_, etcd_outcome) = tokio::join!(links_closed, etcd.leave());
    etcd_outcome?;
    outcome
}

#[test]
fn the_command_line_is_as_in_its_snapshot() -> Result<()> {
    let command = <Command as clap::CommandFactory>::command();
    net64_surface::compare("command-net64-cluster", net64_surface::command_line(command))
}
