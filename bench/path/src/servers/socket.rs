//! The socket of every rival that has one, tuned for speed.
//!
//! UDP_GRO and UDP_SEGMENT are left out because they join datagrams of one flow only, and here neighbours never share
//! one.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};

/// The size of each socket buffer. It holds several ticks of a world's packets, at a page each, so that nothing is ever
/// dropped or made to wait.
const BUFFER_BYTES: usize = 32 << 20;

pub fn bind(address: SocketAddr) -> Result<UdpSocket> {
    let socket = UdpSocket::bind(address).with_context(|| format!("cannot bind {address}"))?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES)?;
    // A packet that may never be fragmented needs no IP identifier, which spares the kernel a hash and an atomic.
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
    Ok(socket)
}
