//! Putting an interface's receiving work on a chosen core.
//!
//! Left alone, veth receives a packet on the core that sent it, and a NIC on whichever core takes its interrupt. With
//! threaded NAPI a kernel thread does that work instead, which can be pinned, and whose CPU time can be read.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, OFlags};
use rustix::process::Pid;

use crate::{cores, sys};

/// How many polls may find nothing before the timer stops: enough to bridge a slow server's pause between two batches.
const EMPTY_POLLS: u32 = 100;

/// The thread that receives for an interface. Dropping this gives the work back to interrupts.
pub struct Napi {
    /// The thread's process id. Some drivers have a second thread, which completes what has been sent.
    pub pids: Vec<u32>,
    /// The interface's folder in sysfs.
    settings: fs::File,
}

impl Napi {
    /// Gives the interface a NAPI thread, pinned to `core`.
    ///
    /// Call it in the interface's namespace. The interface must use NAPI, which veth does once it has an XDP program.
    pub fn on_core(iface: &str, core: usize) -> Result<Self> {
        // sysfs shows the network namespace in which it was mounted.
        let settings = sys::open_in_new_mount("sysfs", &format!("class/net/{iface}"), OFlags::DIRECTORY);
        let mut napi = Self { pids: Vec::new(), settings: settings.context("cannot mount sysfs")? };
        let has_more_queues = rustix::fs::statat(&napi.settings, "queues/rx-1", AtFlags::empty()).is_ok();
        ensure!(!has_more_queues, "{iface} has several queues; leave it one, with `ethtool -L {iface} combined 1`");
        napi.set("threaded", 1)?;
        napi.pids = threads_of(iface)?;
        ensure!(
            !napi.pids.is_empty(),
            "cannot find the NAPI thread of {iface}; in a container, share the host's PID namespace"
        );
        napi.pids.iter().try_for_each(|&pid| cores::pin(Pid::from_raw(pid as i32), core))?;
        Ok(napi)
    }

    /// Sets whether the thread interrupts whatever else runs on its core, as a softirq would.
    ///
    /// Preemption is for an open-loop sender, which overruns a ring that is not being emptied. Under a closed loop it would
    /// only cut the server's batches short.
    pub fn preempt(&self, on: bool) -> Result<()> {
        let policy = if on { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
        self.pids
            .iter()
            .try_for_each(|&pid| sys::schedule(pid, policy))
            .context("cannot give a NAPI thread real-time priority")
    }

    /// Has the thread look for packets on a timer while there is traffic, or with zero be woken for them.
    ///
    /// This is for the clients' end. Being faster than any server, it would otherwise fall asleep after each reply, and
    /// the server would pay for an interrupt to another core on every send. No NIC charges that.
    pub fn poll_every(&self, interval: Duration) -> Result<()> {
        self.set("gro_flush_timeout", interval.as_nanos().try_into()?)?;
        self.set("napi_defer_hard_irqs", if interval.is_zero() { 0 } else { EMPTY_POLLS })
    }

    fn set(&self, setting: &str, value: u32) -> Result<()> {
        rustix::fs::openat(&self.settings, setting, OFlags::WRONLY | OFlags::CLOEXEC, 0.into())
            .and_then(|file| rustix::io::write(file, value.to_string().as_bytes()))
            .with_context(|| format!("cannot set an interface's `{setting}`, which takes Linux 5.12"))?;
        Ok(())
    }
}

impl Drop for Napi {
    fn drop(&mut self) {
        _ = self.poll_every(Duration::ZERO);
        _ = self.set("threaded", 0);
    }
}

/// The process ids of an interface's NAPI threads.
///
/// A NAPI thread can be found only by the name of its interface, and the threads of all namespaces are in one list.
fn threads_of(iface: &str) -> io::Result<Vec<u32>> {
    let prefix = format!("napi/{iface}-");
    let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_ours =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(&prefix));
    Ok(pids.filter(is_ours).collect())
}
