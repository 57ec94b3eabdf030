//! Starting a rival, on a host that is tuned for it.

use std::fs;

use anyhow::{Context, Result};
use net64_bench_kit::sys;
use net64_testbed::Process;

use super::setup::{ServerSetup, spawn_on};
use crate::clients::programs::Programs;
use crate::link::{Medium, run_in};
use crate::servers::{Program, READY};

/// Starts the job's processes as copies of this program, and returns once they serve.
pub(super) fn start(setup: &ServerSetup<'_>, program: Program) -> Result<Vec<Process>> {
    let servers = spawn_on(setup.cores.server, setup.server_commands(program, None)?)?;
    for server in &servers {
        server.wait_for_output(READY)?;
    }
    // Otherwise the first packet of a batch wakes the server, which may take the core from the NAPI thread at once.
    for server in &servers {
        sys::schedule(server.pid(), libc::SCHED_BATCH)?;
    }
    Ok(servers)
}

/// Prepares a private host for a server on kernel sockets, and returns any XDP program that this attached. A real host is
/// left as its owner tuned it.
pub(super) fn tune_host(ServerSetup { link, options, .. }: &ServerSetup<'_>) -> Result<Option<Programs>> {
    if link.medium == Medium::Real {
        return Ok(None);
    }
    let (gro, medium) = (options.gro, link.medium);
    if medium == Medium::Emulated {
        run_in(
            &link.namespace,
            "ethtool",
            &format!("--features {} gro {}", link.iface, if gro { "on" } else { "off" }),
        )?;
    }
    link.on_server(|iface| {
        // Early demultiplexing finds only connected sockets, so for a server it is a wasted look-up.
        fs::write("/proc/sys/net/ipv4/udp_early_demux", "0")
            .context("cannot tune a namespace; is /proc/sys read-only?")?;
        if medium != Medium::Veth {
            return Ok(None);
        }
        // veth uses NAPI only if it has GRO or an XDP program.
        if gro {
            sys::enable_gro(iface).context("cannot enable GRO")?;
            return Ok(None);
        }
        Programs::attach("pass", iface).map(Some)
    })
}
