//! The socket of every rival that has one, tuned for speed.
//!
//! UDP_GRO and UDP_SEGMENT are left out because they join datagrams of one flow only, and here neighbours never share
//! one.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use net64_bench_kit::sys::set_option;

/// The size of each socket buffer. It holds several ticks of a world's packets, at a page each, so that nothing is ever
/// dropped or made to wait.
const BUFFER_BYTES: libc::c_int = 32 << 20;

pub fn bind(address: SocketAddr) -> Result<UdpSocket> {
    // On a link that contenders share, io_uring may hold the last one's port for a moment.
    let try_bind = || {
        Some(UdpSocket::bind(address)).filter(|it| !matches!(it, Err(error) if error.kind() == ErrorKind::AddrInUse))
    };
    let socket = net64_testbed::wait_until("the port to be free", try_bind)?
        .with_context(|| format!("cannot bind {address}"))?;
    set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER_BYTES)?;
    set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, BUFFER_BYTES)?;
    // A packet that may never be fragmented needs no IP identifier, which spares the kernel a hash and an atomic.
    set_option(socket.as_fd(), libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    Ok(socket)
}
