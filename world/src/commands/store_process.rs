//! Running the store, which the first shard does. The store has a process of its own, so that neither a stall of that
//! shard holds up the other shards, nor a crash of the store costs that shard its unsaved play.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};

use super::exit::ExitStatus;
use super::options::{Options, POSTGRES_VARIABLE};
use super::{local_shards, log};

/// The least time from one start of the store to the next.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

/// How long the store may take to end, once the time for the shards is over.
const END_TIMEOUT: Duration = Duration::from_secs(2);

const END_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The store's process. Dropping this kills it, which loses nothing that a living shard has.
pub struct StoreProcess {
    command: Command,
    /// The process, unless it has ended and has yet to be started again.
    child: Option<Child>,
    last_started: Instant,
}

impl StoreProcess {
    /// Starts the store. It dies with the calling thread.
    pub fn start(options: &Options, fence: u64, shards: u8) -> Result<Self> {
        // If another world's store is running, this shard must end before it takes the place of that world's.
        drop(options.lock_store()?);

        let mut command = Command::new(std::env::current_exe().context("cannot find this program; is /proc mounted?")?);
        command
            .args(["store", &format!("--shards={shards}"), &format!("--fence={fence}")])
            .args(options.to_arguments());
        if let Some(url) = &options.postgres {
            command.env(POSTGRES_VARIABLE, url);
        }
        let child = command.spawn().context("cannot start the store")?;
        Ok(Self { command, child: Some(child), last_started: Instant::now() })
    }

    /// Starts the store again if it has ended. Fails if another store would fare no better.
    pub fn keep_running(&mut self) -> Result<()> {
        if let Some(child) = &mut self.child
            && let Some(status) = child.try_wait()?
        {
            self.child = None;
            if let Some(status) = status.code().and_then(ExitStatus::from_code) {
                return Err(anyhow::Error::msg("the first shard ends with it").context(status));
            }
            log(format_args!("the store has ended ({status}); starting it again"));
        }

        if self.child.is_none() && self.last_started.elapsed() >= RESTART_INTERVAL {
            self.last_started = Instant::now();
            match self.command.spawn() {
                Ok(child) => self.child = Some(child),
                Err(error) => log(format_args!("cannot start the store: {error}")),
            }
        }
        Ok(())
    }

    /// Keeps a store running for the last saves of this host's shards, until `deadline` at most. Then ends it.
    pub fn stop_after_local_shards(mut self, deadline: Instant) -> Result<()> {
        // Shards that outlast the deadline are not stopping, and keep their changes for the next store.
        if local_shards::wait_until_gone(deadline, || self.keep_running())? { self.stop(deadline) } else { Ok(()) }
    }

    /// Keeps a store running for the last saves of this host's shards, until `deadline` at most. Then kills it, because
    /// those shards may be back at once, and a store that was asked to end would wait for them.
    pub fn kill_after_local_shards(mut self, deadline: Instant) -> Result<()> {
        local_shards::wait_until_gone(deadline, || self.keep_running()).map(drop)
    }

    /// Asks the store to end once it has written what it has, and waits for that until a little after `deadline`.
    pub fn stop(mut self, deadline: Instant) -> Result<()> {
        let Some(child) = &mut self.child else { return Ok(()) };
        rustix::process::kill_process(Pid::from_child(child), Signal::TERM)?;

        while Instant::now() < deadline + END_TIMEOUT {
            if let Some(status) = child.try_wait()? {
                // A signal is no failure here. Any shard whose changes were lost with the store says so itself.
                ensure!(status.code().is_none_or(|code| code == 0), "the store has failed ({status})");
                return Ok(());
            }
            std::thread::sleep(END_POLL_INTERVAL);
        }
        bail!("the store does not end")
    }
}

impl Drop for StoreProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
