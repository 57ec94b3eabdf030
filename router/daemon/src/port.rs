//! The kernel sockets of one served port.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use net64_userspace::udp::Socket;

/// A port with a kernel socket on each served address. When it is dropped, the port is the kernel's again.
pub(crate) struct Port {
    number: u16,
    sockets: Vec<Arc<Socket>>,
}

impl Port {
    /// Binds a socket on every one of `addresses`, or fails.
    pub(crate) fn bind(number: u16, addresses: &[SocketAddr]) -> Result<Self> {
        let sockets = addresses.iter().map(|&address| bind(with_port(address, number))).collect::<Result<_>>()?;
        Ok(Self { number, sockets })
    }

    /// Makes a port of sockets that another router has bound.
    pub(crate) fn from_sockets(number: u16, sockets: Vec<Arc<Socket>>) -> Self {
        Self { number, sockets }
    }

    /// Returns this port on other addresses. It shares the sockets of the addresses that stay, so they lose nothing. An
    /// address that cannot be bound is left out, and its error is returned.
    pub(crate) fn moved_to(&self, addresses: &[SocketAddr]) -> (Self, Vec<anyhow::Error>) {
        let mut sockets = Vec::new();
        let mut errors = Vec::new();
        for &address in addresses {
            let address = with_port(address, self.number);
            let socket = match self.sockets.iter().find(|socket| socket.address() == address) {
                Some(kept) => Ok(kept.clone()),
                None => bind(address),
            };
            match socket {
                Ok(socket) => sockets.push(socket),
                Err(error) => errors.push(error),
            }
        }
        (Self { number: self.number, sockets }, errors)
    }

    pub(crate) fn number(&self) -> u16 {
        self.number
    }

    pub(crate) fn sockets(&self) -> &[Arc<Socket>] {
        &self.sockets
    }

    /// Returns whether a socket is bound to exactly this address.
    pub(crate) fn is_bound_to(&self, ip: IpAddr) -> bool {
        self.sockets.iter().any(|socket| socket.address().ip() == ip)
    }

    /// Returns whether a socket can send from this address, as a wildcard socket can from any of its family.
    pub(crate) fn serves(&self, ip: IpAddr) -> bool {
        self.sockets.iter().any(|socket| socket.serves(ip.into()))
    }

    /// Returns how many datagrams the kernel has dropped at the sockets. It takes a system call for each.
    pub(crate) fn drops(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.drops()).sum()
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn bind(address: SocketAddr) -> Result<Arc<Socket>> {
    let port = address.port();
    Socket::bind(address).map(Arc::new).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("another program has {address}: stop it (`ss -ulpn sport = {port}` names it), or use another port")
        }
        ErrorKind::PermissionDenied => anyhow!("the router needs CAP_NET_BIND_SERVICE for port {port}"),
        _ => anyhow!("cannot bind {address}: {error}"),
    })
}
