//! A client's socket, which is an ordinary UDP socket, and the flag that says where it connects.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result};
use net64_world::wire::MAX_DATAGRAM;

#[derive(clap::Args)]
pub struct Server {
    /// Where the world is served. For a cluster, list its hosts: each new try goes to the next
    #[arg(long = "server", value_name = "HOST:PORT", default_value = "127.0.0.1:7777", value_parser = resolve, value_delimiter = ',')]
    addresses: Vec<SocketAddr>,
}

impl Server {
    /// Returns the address for a try to connect. Successive tries go round the list.
    pub fn for_attempt(&self, attempt: usize) -> SocketAddr {
        self.addresses[attempt % self.addresses.len()]
    }
}

fn resolve(text: &str) -> Result<SocketAddr, String> {
    let mut addresses =
        text.to_socket_addrs().map_err(|error| format!("{error}; give a host and a port, such as 127.0.0.1:7777"))?;
    addresses.next().ok_or_else(|| "that name has no address".to_owned())
}

/// A non-blocking socket that is connected to a server.
pub struct ClientSocket(UdpSocket);

impl ClientSocket {
    pub fn open(server: SocketAddr) -> Result<Self> {
        let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).context("cannot open a socket; for many bots, raise `ulimit -n`")?;
        socket
            .connect(server)
            .and_then(|()| socket.set_nonblocking(true))
            .with_context(|| format!("cannot reach {server}"))?;
        Ok(Self(socket))
    }

    /// Sends a datagram. A failure is ignored, because it is a loss like any other.
    pub fn send(&self, datagram: &[u8]) {
        _ = self.0.send(datagram);
    }

    /// Calls `receive` with each datagram that has come.
    pub fn drain(&self, mut receive: impl FnMut(&[u8])) {
        let mut buffer = [0; MAX_DATAGRAM];
        while let Ok(len) = self.0.recv(&mut buffer) {
            receive(&buffer[..len]);
        }
    }
}
