//! The TCP socket that [`http`](super::http) serves.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::sys::retry_while_taken;

const BACKLOG: i32 = 1024;

/// Listens at `address`. The `old` socket of a router that is being taken over is kept if it has that address, so that no
/// probe is refused meanwhile.
pub(crate) fn listen_for_http(address: SocketAddr, old: Option<TcpListener>) -> Result<TcpListener> {
    listen(address, old).with_context(|| format!("cannot serve metrics at {address}; give --metrics another address"))
}

fn listen(address: SocketAddr, old: Option<TcpListener>) -> io::Result<TcpListener> {
    let old_address = old.as_ref().and_then(|old| old.local_addr().ok());
    let listener = match (old, old_address) {
        (Some(old), Some(old_address)) if old_address == address => old,
        (Some(old), Some(old_address)) if old_address.port() == address.port() => listen_beside(&old, address)?,
        _ => retry_while_taken(|| TcpListener::bind(address), |error| error.kind() == io::ErrorKind::AddrInUse)?,
    };
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Listens on the port of `old` at another address. One of the two may be a wildcard, so they share the port for this
/// moment.
fn listen_beside(old: &TcpListener, address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let new = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&new, true)?;
    let share_port = |shares| {
        sockopt::set_socket_reuseport(old, shares)?;
        sockopt::set_socket_reuseport(&new, shares)
    };

    share_port(true)?;
    let outcome = rustix::net::bind(&new, &address).and_then(|()| rustix::net::listen(&new, BACKLOG));
    share_port(false)?;
    outcome?;
    Ok(new.into())
}
