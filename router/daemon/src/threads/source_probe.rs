//! Asks the kernel from which address it would send to a peer.
//!
//! Connecting a UDP socket sends nothing, but looks up the route and gives the socket its source address. Disconnecting
//! it afterwards gives back the port, the scope and the route. So one socket can ask any number of questions, it holds no
//! port in between, and each answer is from the routes as they are at that moment.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// A socket of each address family, made once so that a receive loop never has to make one.
pub(super) struct SourceProbe {
    /// A family's socket is `None` if the router cannot use that family.
    ipv4: Option<OwnedFd>,
    ipv6: Option<OwnedFd>,
}

impl SourceProbe {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { ipv4: open(AddressFamily::INET)?, ipv6: open(AddressFamily::INET6)? })
    }

    /// Returns the address from which the kernel would send to `peer`, if it has a route. With `own`, the route must be
    /// one from that address.
    pub(super) fn source_for(&mut self, own: Option<SocketAddr>, peer: SocketAddr) -> Option<IpAddr> {
        let (socket, wildcard) = match peer {
            SocketAddr::V4(_) => (self.ipv4.as_ref()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            SocketAddr::V6(_) => (self.ipv6.as_ref()?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        };
        // Disconnecting keeps an address that was bound, so even the wildcard is bound, to replace the last question's.
        let mut own = own.unwrap_or(SocketAddr::new(wildcard, 0));
        own.set_port(0);

        let source = look_up(socket, own, peer);
        // A look-up that failed may have left a port or a scope behind too.
        _ = rustix::net::connect_unspec(socket);
        source.ok()
    }

    /// Returns whether a peer to which there is a route is a multicast address, or a broadcast address of any subnet.
    pub(super) fn is_group(&mut self, peer: SocketAddr) -> bool {
        let Some(socket) = self.ipv4.as_ref().filter(|_| peer.is_ipv4()) else { return peer.ip().is_multicast() };
        // The kernel refuses a broadcast address to a socket that lacks this option.
        _ = sockopt::set_socket_broadcast(socket, false);
        let is_broadcast = rustix::net::connect(socket, &peer) == Err(Errno::ACCESS);
        _ = rustix::net::connect_unspec(socket);
        _ = sockopt::set_socket_broadcast(socket, true);
        is_broadcast || peer.ip().is_multicast()
    }
}

fn open(family: AddressFamily) -> io::Result<Option<OwnedFd>> {
    let socket = match rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None) {
        // The kernel lacks the family, or a sandbox forbids it.
        Err(Errno::AFNOSUPPORT | Errno::PROTONOSUPPORT | Errno::ACCESS | Errno::PERM) => return Ok(None),
        outcome => outcome?,
    };
    // Nothing reads a datagram that strays in while the socket has a port, so it gets the least room that there is.
    sockopt::set_socket_recv_buffer_size(&socket, 1)?;
    sockopt::set_socket_broadcast(&socket, true)?;
    Ok(Some(socket))
}

fn look_up(socket: &OwnedFd, own: SocketAddr, peer: SocketAddr) -> rustix::io::Result<IpAddr> {
    rustix::net::bind(socket, &own)?;
    rustix::net::connect(socket, &peer)?;
    let source = SocketAddr::try_from(rustix::net::getsockname(socket)?)?;
    Ok(source.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(probe: &mut SourceProbe, own: Option<&str>, peer: &str) -> Option<String> {
        let own = own.map(|own| own.parse().unwrap());
        probe.source_for(own, peer.parse().unwrap()).map(|source| source.to_string())
    }

    #[test]
    fn no_question_affects_the_next() {
        let mut probe = SourceProbe::new().unwrap();
        let peers = ["127.255.255.255:9", "127.0.0.1:9", "[ff02::1]:9", "[::1]:9"];
        assert_eq!(peers.map(|peer| probe.is_group(peer.parse().unwrap())), [true, false, true, false]);
        for (own, peer, expected) in [
            (None, "127.0.0.1:9", Some("127.0.0.1")),
            (Some("127.0.0.2:7777"), "127.0.0.1:9", Some("127.0.0.2")),
            (None, "127.0.0.1:9", Some("127.0.0.1")),
            (Some("127.0.0.3:7777"), "127.255.255.255:9", Some("127.0.0.3")),
            // The kernel binds this address, and then refuses to connect it to one outside the host.
            (Some("127.0.0.3:7777"), "203.0.113.1:9", None),
            (Some("127.0.0.4:7777"), "127.0.0.1:9", Some("127.0.0.4")),
            (Some("0.0.0.0:7777"), "127.0.0.1:9", Some("127.0.0.1")),
        ] {
            assert_eq!(ask(&mut probe, own, peer).as_deref(), expected, "from {own:?} to {peer}");
        }
    }
}
