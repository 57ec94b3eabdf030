//! Putting each side's kernel work on its own core.
//!
//! Left alone, veth receives a packet on the core that sent it, so the clients' core would do half of the server's
//! work. With threaded NAPI each end has a kernel thread for that, which can be pinned, and whose CPU time can be read.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{fs, io, process};

use anyhow::{Context, Result, bail};
use net64_testbed::{Host, Network};
use rustix::fs::OFlags;
use rustix::process::Pid;

use crate::cores;

/// Polls that find nothing before the timer stops: enough to bridge a slow server's pause between two batches.
const EMPTY_POLLS: u32 = 100;

/// Makes a network of one queue, whose interfaces are named like no others on the machine.
///
/// A NAPI thread can be found only by the name of its interface, and the threads of all namespaces are in one list.
pub fn network() -> io::Result<Network> {
    static NETWORKS: AtomicU8 = AtomicU8::new(0);
    // Short, because a thread's name may be cut to 15 characters.
    let tag = format!("{:x}{:02x}", process::id(), NETWORKS.fetch_add(1, Ordering::Relaxed));
    Network::with_names(1, &format!("s{tag}"), &format!("c{tag}"))
}

/// Moves the receiving of `host` to a kernel thread on `core`, and returns that thread's process id.
///
/// The interface must already use NAPI, which veth does once it has an XDP program or GRO.
pub fn receive_on(host: &Host, core: usize) -> Result<u32> {
    let iface = &host.iface;
    set(host, "threaded", 1)?;
    let [thread] = napi_threads(iface)?[..] else {
        bail!("cannot find the one NAPI thread of {iface}; in a container, share the host's PID namespace");
    };
    cores::pin(Pid::from_raw(thread as i32), core)?;
    Ok(thread)
}

/// Makes `host` look for packets on a timer while there is traffic, instead of being woken for them.
///
/// This is for the clients' end. Being faster than any server, it would otherwise fall asleep after each reply, and
/// the server would pay for an interrupt to another core on every send. No NIC charges that.
///
/// A shorter `interval` keeps the two cores fighting over the same cache lines. With a longer one, a fast server runs
/// out of packets meanwhile.
pub fn poll_on_timer(host: &Host, interval: Duration) -> Result<()> {
    set(host, "gro_flush_timeout", interval.as_nanos().try_into()?)?;
    set(host, "napi_defer_hard_irqs", EMPTY_POLLS)
}

/// Writes one of the interface's settings in sysfs.
fn set(host: &Host, setting: &str, value: u32) -> Result<()> {
    let path = format!("class/net/{}/{setting}", host.iface);
    let written = host.namespace.run(|| write_sysfs(&path, value));
    written.with_context(|| format!("cannot write /sys/{path}, which takes Linux 5.12 and the right to mount sysfs"))
}

fn write_sysfs(path: &str, value: u32) -> io::Result<()> {
    // sysfs shows the network namespace in which it was mounted.
    let file = crate::sys::open_in_new_mount("sysfs", path, OFlags::WRONLY)?;
    rustix::io::write(&file, value.to_string().as_bytes())?;
    Ok(())
}

fn napi_threads(iface: &str) -> io::Result<Vec<u32>> {
    let prefix = format!("napi/{iface}-");
    let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_ours =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(&prefix));
    Ok(pids.filter(is_ours).collect())
}
