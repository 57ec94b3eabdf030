//! Counts instructions exactly, by stepping through them. That needs no hardware counter, which few virtual machines have.
//!
//! The stepped process raises one signal where a part begins, and another, which names the part, where it ends.

#![allow(unsafe_code)]

use std::io;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::meter::{Costs, Meter, Part};

const BEGIN: i32 = libc::SIGUSR1;

fn signal_of(part: Part) -> i32 {
    libc::SIGRTMIN() + part as i32
}

/// The meter of a process that [`count`] has started.
pub struct Stepped(());

impl Stepped {
    pub fn new() -> Result<Self> {
        // SAFETY: this request ignores its other arguments.
        checked(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0_usize, 0_usize) })?;
        Ok(Self(()))
    }

    fn raise(&self, signal: i32) {
        // SAFETY: the call takes no pointer, and the tracer discards the signal.
        unsafe { libc::raise(signal) };
    }
}

impl Meter for Stepped {
    fn begin(&mut self) {
        self.raise(BEGIN);
    }

    fn end(&mut self, part: Part) {
        self.raise(signal_of(part));
    }
}

/// Runs a program that measures with [`Stepped`] to its end, and returns the instructions in each part.
pub fn count(program: &mut Command) -> Result<Costs> {
    let mut child = program.spawn().context("cannot start a process to step through")?;
    let outcome = follow(Pid::from_child(&child));
    if outcome.is_err() && child.kill().is_ok() {
        _ = child.wait();
    }
    outcome
}

fn follow(child: Pid) -> Result<Costs> {
    let mut totals = Costs::default();
    // The steps of the part that is being measured, if there is one.
    let mut steps: Option<u32> = None;
    loop {
        let waited = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
        let (_, status) = waited.context("the stepped process is lost")?;
        match status.stopping_signal() {
            None => {
                ensure!(status.exit_status() == Some(0), "the stepped process failed");
                return Ok(totals);
            }
            Some(BEGIN) => steps = Some(0),
            Some(libc::SIGTRAP) => steps = steps.map(|steps| steps + 1),
            Some(libc::SIGWINCH | libc::SIGCONT | libc::SIGTSTP) => {}
            Some(signal) => match Part::ALL.into_iter().find(|&part| signal_of(part) == signal) {
                Some(part) => totals[part] += f64::from(steps.take().context("a part ended that had not begun")?),
                None => bail!("the stepped process got signal {signal}"),
            },
        }
        let request = if steps.is_some() { libc::PTRACE_SINGLESTEP } else { libc::PTRACE_CONT };
        // SAFETY: neither request takes a pointer, and each acts only on the stopped child.
        checked(unsafe { libc::ptrace(request, child.as_raw_pid(), 0_usize, 0_usize) })?;
    }
}

fn checked(result: libc::c_long) -> Result<()> {
    ensure!(result != -1, "ptrace: {}; leave the count out with `--only`", io::Error::last_os_error());
    Ok(())
}
