//! What all rivals on kernel sockets share: their process, their socket's tuning, and their end of the veth pair.

use std::net::{SocketAddr, UdpSocket};
use std::{env, fs};

use anyhow::{Context, Result};
use aya::Ebpf;
use net64_testbed::Process;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};

use super::{Server, Site};
use crate::{reflector, sys};

/// What a server prints once its socket is bound.
const READY: &str = "listening";
/// Many times a window of the largest packets, so that nothing is ever dropped or made to wait.
const BUFFER_BYTES: usize = 8 << 20;

/// How the server's end is made to receive through NAPI. Either has a small cost, so rivals run with both.
#[derive(Clone, Copy)]
pub enum Napi {
    /// By GRO, which a physical NIC has on by default.
    Gro,
    /// By an XDP program that passes everything, with GRO off.
    XdpPass,
}

struct SocketServer {
    process: Process,
    _pass: Option<Ebpf>,
}

/// Starts a copy of this program as the server of the contender `name`.
pub fn start(site: &Site<'_>, name: &str, napi: Napi) -> Result<Box<dyn Server>> {
    let host = site.host;
    let pass = match napi {
        Napi::Gro => host.namespace.run(|| sys::enable_gro(&host.iface)).map(|()| None).context("cannot enable GRO")?,
        Napi::XdpPass => Some(reflector::attach_pass(host)?),
    };
    // Early demultiplexing finds only connected sockets, so for a server it is a wasted look-up.
    host.namespace
        .run(|| fs::write("/proc/sys/net/ipv4/udp_early_demux", "0"))
        .context("cannot tune the server's namespace; is /proc/sys read-only?")?;

    let mut command = site.command(env::current_exe()?);
    command.args(["--serve", name, &site.address().to_string()]);
    let process = site.spawn(command)?;
    process.wait_for_output(READY)?;
    Ok(Box::new(SocketServer { process, _pass: pass }))
}

impl Server for SocketServer {
    fn processes(&self) -> Vec<&Process> {
        vec![&self.process]
    }
}

/// In the server's process: binds a tuned socket, and tells the harness.
pub fn listen(address: SocketAddr) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(address).with_context(|| format!("cannot bind {address}"))?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES)?;
    // A packet that may never be fragmented needs no IP identifier, which spares the kernel a hash and an atomic.
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
    // Otherwise the first packet of a batch wakes the server, which may take the core from the NAPI thread at once.
    sys::schedule_as_batch()?;
    println!("{READY}");
    Ok(socket)
}
