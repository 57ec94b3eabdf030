//! `net64-world serve`. It checks the world's folder, and then becomes `net64 run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use net64_world::space::MAX_SHARDS;
use rustix::io::FdFlags;
use rustix::thread::{self, Gid, Uid};

use super::exit::{ExitStatus, LAST_SAVE_TIMEOUT, with_exit_status};
use super::options::{Options, POSTGRES_VARIABLE};

#[derive(clap::Args)]
pub struct Args {
    /// Run so many shards, on any cores [default: one pinned to each core that the router leaves free; with under 8 cores, four]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_SHARDS)))]
    shards: Option<u8>,
    #[command(flatten)]
    options: Options,
    /// After `--`: flags for `net64 run`, such as --iface eth0, --listen 0.0.0.0 or --port 7777
    #[arg(last = true, value_name = "ROUTER_FLAGS")]
    router: Vec<OsString>,
}

/// With fewer cores than this, one shard for each core would leave no border to see.
const MIN_CORES_FOR_PINNING: usize = 8;

/// The number of shards on a host with fewer cores than that.
const SMALL_HOST_SHARDS: u8 = 4;

/// The nodes beside the shards: the store, those of `watch`, and some that are on their way out.
const EXTRA_NODES: usize = 4;

/// How long a shard has between SIGTERM and SIGKILL. It is enough for one that cannot save to give up, and to say so.
const STOP_TIMEOUT: Duration = LAST_SAVE_TIMEOUT.saturating_add(Duration::from_secs(5));

pub fn run(Args { shards, options, router }: Args) -> Result<()> {
    // A mistake is better found here than by a node that is started again and again.
    let lock = as_nodes_user(|| {
        let lock = options.folder.lock("world.lock")?;
        let _store_lock = options.lock_store()?;
        options.open_database().map_err(with_exit_status)?;
        options.check_journals()?;
        Ok(lock)
    })?;
    // Every process of the world inherits the lock, so it lasts as long as any of them.
    rustix::io::fcntl_setfd(&lock, FdFlags::empty())?;

    let this = std::env::current_exe().context("cannot find this program; is /proc mounted?")?;
    let mut command = Command::new(super::replacement::net64());

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let shards = shards.or(default_shards(cores));
    command.args(["run", "--strict-exit", &format!("--fatal-status={}", ExitStatus::Hopeless as u8)]);
    if !router.iter().any(|flag| flag == "--grace" || flag.as_encoded_bytes().starts_with(b"--grace=")) {
        command.arg(format!("--grace={}s", STOP_TIMEOUT.as_secs()));
    }
    match shards {
        Some(count) => command.arg(format!("--copies={count}")),
        None => command.arg("--per-core"),
    };

    let mut max_nodes = shards.map_or(cores, usize::from) + EXTRA_NODES;
    if let Some(url) = &options.postgres {
        command.env(POSTGRES_VARIABLE, url);
        // In a cluster each shard has a second node, for its election.
        max_nodes *= 2;
    }
    // The router's settings go in variables, so that the user's flags overrule them. So do the user's own variables.
    let max_nodes = max_nodes.to_string();
    let settings = [("NET64_IDLE_TIMEOUT", "10s"), ("NET64_SESSION_RATE", "100"), ("NET64_MAX_NODES", &max_nodes)];
    for (variable, value) in settings {
        if std::env::var_os(variable).is_none() {
            command.env(variable, value);
        }
    }

    command.args(router).arg("--").arg(this).arg("node").args(options.to_arguments());
    Err(command.exec())
        .context("cannot run `net64`; put it beside this program or on the PATH, as `cargo xtask world` does")
}

/// Returns how many unpinned shards to run on so many cores, or `None` for one that is pinned to each free core.
fn default_shards(cores: usize) -> Option<u8> {
    if cores < MIN_CORES_FOR_PINNING {
        Some(SMALL_HOST_SHARDS)
    } else if cores > MAX_SHARDS.into() {
        Some(MAX_SHARDS)
    } else {
        None
    }
}

/// Runs `work` as the user that the nodes will run as, which under `sudo` is the one who called that. The files that
/// `work` makes are then that user's, and it fails where the nodes would.
fn as_nodes_user<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let user = match id_in("SUDO_UID") {
        Some(user) if rustix::process::geteuid().is_root() => user,
        _ => return work(),
    };
    let become_user = || {
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(id_in("SUDO_GID").unwrap_or(user)))?;
        thread::set_thread_uid(Uid::from_raw(user))
    };
    let work_as_user = || {
        become_user().context("cannot become the user who ran sudo")?;
        work()
    };

    // Only a thread of its own gives up root, because the router will need it.
    let outcome = std::thread::scope(|scope| scope.spawn(work_as_user).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Reads a user's or a group's id from a variable.
fn id_in(variable: &str) -> Option<u32> {
    let id = std::env::var(variable).ok()?.parse().ok()?;
    (id != u32::MAX).then_some(id)
}
