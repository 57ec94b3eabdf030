//! What players see of crashes, takeovers, floods and overload. The clients are ordinary sockets, the router has its
//! default limits, and every trial gets a veth pair and processes of its own.

pub(super) mod flood;
pub(super) mod overload;
pub(super) mod recovery;
pub(super) mod steady;

use std::io;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, Result};
use net64_testbed::Network;

use crate::clients::SERVER_PORT;

const BACKENDS: [&str; 2] = ["xdp", "socket"];

/// What a player sends in order to join.
const JOIN: &[u8] = b"join";

/// Makes a player's socket. Call it in the clients' namespace.
fn connect(Network { server, client }: &Network) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((client.ipv4, 0))?;
    socket.connect((server.ipv4, SERVER_PORT))?;
    Ok(socket)
}

/// Joins as a player, and returns the player's socket, which does not block.
fn join(network: &Network) -> Result<UdpSocket> {
    let socket = connect(network)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.send(JOIN).and_then(|_| socket.recv(&mut [0; 8])).context("a player could not join")?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
