//! The bridge's sockets to the server.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::Rc;

use anyhow::{Context, Result};
use net64_userspace::udp::Socket;

use super::room::ephemeral_ports;
use super::sources::{self, Sources};

pub(super) struct Server {
    address: SocketAddr,
    /// The clients' sources, unless they all have one.
    sources: Option<Rc<RefCell<Sources>>>,
    ports: RangeInclusive<u16>,
    has_warned: bool,
}

/// One client's socket to the server. Its large buffer takes the bursts that a server on this host can send.
pub(super) struct Upstream {
    pub(super) socket: Socket,
    lease: Option<SourceLease>,
}

/// One flow's use of its client's source.
struct SourceLease {
    source: Ipv4Addr,
    sources: Rc<RefCell<Sources>>,
}

impl Drop for SourceLease {
    fn drop(&mut self) {
        self.sources.borrow_mut().give_back(self.source);
    }
}

impl Upstream {
    /// Keeps the client's source for it for good.
    pub(super) fn keep_source(&self) {
        if let Some(SourceLease { source, sources }) = &self.lease {
            sources.borrow_mut().keep(*source);
        }
    }
}

impl Server {
    /// Fails if the server cannot be reached. With `has_one_source`, it is to see every client at one address.
    pub(super) fn new(address: SocketAddr, has_one_source: bool) -> Result<Self> {
        let mut server = Self { address, sources: None, ports: ephemeral_ports(), has_warned: false };
        server.connect_from(server.common_source()).with_context(|| format!("cannot reach {address}"))?;
        match address.ip() {
            _ if has_one_source => {}
            IpAddr::V4(ip) if ip.is_loopback() => server.sources = Some(Rc::new(Sources::open(address)?.into())),
            _ => {
                eprintln!("the server will see every client at one address: have it listen on 127.0.0.1 to avoid that")
            }
        }
        Ok(server)
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Opens a socket for a client. If it can, it has the same address and port each time, so that the server still knows
    /// the client after the bridge has restarted.
    pub(super) fn connect(&self, client: SocketAddr) -> io::Result<Upstream> {
        let Some(sources) = self.sources.clone() else {
            return Ok(Upstream { socket: self.connect_from(self.common_source())?, lease: None });
        };
        let source = sources.borrow_mut().take(client.ip());
        let lease = Some(SourceLease { source, sources });

        // The client's own port could be one that a server on this host is about to bind.
        let offset = sources::hash(client.ip(), 0).wrapping_add(client.port().into()) % self.ports.len() as u64;
        let usual = self.connect_from((source, self.ports.start() + offset as u16).into());
        Ok(Upstream { socket: usual.or_else(|_| self.connect_from((source, 0).into()))?, lease })
    }

    fn common_source(&self) -> SocketAddr {
        match self.address.ip() {
            ip if ip.is_loopback() => (ip, 0).into(),
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        }
    }

    fn connect_from(&self, source: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::bind(source)?;
        rustix::net::connect(&socket, &self.address)?;
        Ok(socket)
    }

    /// Warns once if the server is on this host, and listens where clients could reach it past the bridge.
    pub(super) fn warn_if_public(&mut self) {
        let is_public = |own: SocketAddr| {
            let is_it = own.ip().is_unspecified() || own.ip().to_canonical() == self.address.ip();
            own.port() == self.address.port() && is_it && !own.ip().to_canonical().is_loopback()
        };
        let sockets = [procfs::net::udp(), procfs::net::udp6()].into_iter().flatten().flatten();
        if let Some(own) = sockets.map(|socket| socket.local_address).find(|&own| is_public(own) && !self.has_warned) {
            self.has_warned = true;
            eprintln!(
                "the server's port is public: it listens on {own}, where clients and floods can reach it past the bridge. \
                 Have it listen on 127.0.0.1, or close the port in the firewall"
            );
        }
    }
}
