//! The second process: this program again, which cannot outlive the harness.
//!
//! Its standard input is the channel's descriptor. Its standard output is a socket, on which it says that it is ready, and
//! sleeps before and after its work so that the harness can probe its core.

use std::env;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use net64_bench_kit::cores;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};

use super::channel::PEER_TIMEOUT;

/// The harness's handle to the partner process. Dropping it kills the process.
pub struct Partner {
    child: Child,
    control: UnixStream,
}

impl Partner {
    /// Starts a partner. Returns once it has joined the channel, and sleeps on `core`.
    pub fn start(key: &str, channel: OwnedFd, core: usize) -> Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        control.set_read_timeout(Some(PEER_TIMEOUT))?;
        let child = Command::new(env::current_exe()?)
            .args(["--partner", key])
            .stdin(channel)
            .stdout(OwnedFd::from(theirs))
            // Ctrl-C then reaches the harness alone, which finishes the turn and cleans up.
            .process_group(0)
            .spawn()
            .context("cannot start the partner process")?;
        let mut partner = Self { child, control };
        cores::pin(Some(Pid::from_child(&partner.child)), core)?;
        partner.control.read_exact(&mut [0]).context("the partner process did not get ready")?;
        Ok(partner)
    }

    /// Lets the partner start its work.
    pub fn release(&mut self) -> Result<()> {
        self.control.write_all(&[0]).context("the partner process has gone")
    }

    /// Lets the partner leave, and fails if it found fault with anything.
    pub fn finish(mut self) -> Result<()> {
        self.control.shutdown(Shutdown::Write)?;
        self.control.read_to_end(&mut Vec::new()).context("the partner process did not leave")?;
        let status = self.child.wait()?;
        ensure!(status.success(), "the partner process ended with {status}");
        Ok(())
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Runs inside the partner process: joins the channel, waits to be released, does `work`, and waits until it may exit.
pub fn run<C>(join: impl FnOnce(OwnedFd) -> Result<C>, work: impl FnOnce(&mut C) -> Result<()>) -> Result<()> {
    // If the harness has died already, the socket says so.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut control = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut channel = join(io::stdin().as_fd().try_clone_to_owned()?)?;

    control.write_all(&[0]).context("the harness has gone")?;
    control.read_exact(&mut [0]).context("the harness has gone")?;
    work(&mut channel)?;
    control.read_to_end(&mut Vec::new())?;
    Ok(())
}
