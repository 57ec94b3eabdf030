//! Asks the kernel beforehand whether a datagram could leave, so that a socket's call can fail as a kernel socket's does.
//!
//! Connecting a UDP socket sends nothing, but looks up the route. That is the router's route too only if the node is in the
//! router's network namespace. Elsewhere, only the router finds out.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use net64_abi::routing::{Routing, Sources};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::SendError;

/// A payload of this length fits the smallest MTU of IPv6, and so is never checked.
const ALWAYS_FITS: usize = 1232;

/// The bytes of the IP and UDP headers.
const IPV4_HEADERS: usize = 28;
const IPV6_HEADERS: usize = 48;

/// How long a path is trusted to carry what it was found to.
const PATH_LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct Routes {
    /// A family's socket is `None` if the process cannot use that family.
    ipv4: Option<OwnedFd>,
    ipv6: Option<OwnedFd>,
    /// The longest payload that the path to each peer carries whole. It is emptied at `paths_expire`.
    paths: HashMap<IpAddr, usize>,
    paths_expire: Instant,
}

/// What the kernel says of the way to a peer.
struct Route {
    source: IpAddr,
    max_payload: usize,
}

impl Routes {
    /// Call this on the thread that has attached, so that the sockets are in the same network namespace as its connection.
    pub(crate) fn new() -> Self {
        let open = |family| {
            let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
            sockopt::set_socket_broadcast(&socket, true).ok()?;
            sockopt::set_socket_recv_buffer_size(&socket, 1).ok()?;
            Some(socket)
        };
        Self {
            ipv4: open(AddressFamily::INET),
            ipv6: open(AddressFamily::INET6),
            paths: HashMap::new(),
            paths_expire: Instant::now(),
        }
    }

    /// Fails if the router is known to have no route to `peer`.
    pub(crate) fn check_route(&self, routing: Routing, peer: SocketAddr) -> Result<(), SendError> {
        let has_route = match routing.sources_for(peer.is_ipv4()) {
            Sources::Unknown => true,
            Sources::None => false,
            Sources::Loopback => self.look_up(routing, peer)?.is_none_or(|route| is_on_this_host(peer, &route)),
            Sources::Any => self.look_up(routing, peer).is_ok(),
        };
        if has_route { Ok(()) } else { Err(SendError::NoRoute) }
    }

    /// Fails if the path to `peer` is known not to carry a payload of `len` bytes whole.
    pub(crate) fn check_fits(&mut self, routing: Routing, peer: SocketAddr, len: usize) -> Result<(), SendError> {
        if len <= ALWAYS_FITS || !routing.shares_network || routing.sources_for(peer.is_ipv4()) != Sources::Any {
            return Ok(());
        }
        let now = Instant::now();
        if now >= self.paths_expire {
            self.paths.clear();
            self.paths_expire = now + PATH_LIFETIME;
        }
        if self.paths.get(&peer.ip()).is_some_and(|&max_payload| len <= max_payload) {
            return Ok(());
        }
        let route = self.look_up(routing, peer).ok().flatten();
        let max_payload = route.map_or(usize::MAX, |route| route.max_payload);
        self.paths.insert(peer.ip(), max_payload);
        SendError::check_length(len, max_payload)
    }

    /// Fails if there is no route, and returns `None` if this process cannot tell.
    fn look_up(&self, routing: Routing, peer: SocketAddr) -> Result<Option<Route>, SendError> {
        let socket = if peer.is_ipv4() { &self.ipv4 } else { &self.ipv6 };
        let Some(socket) = socket.as_ref().filter(|_| routing.shares_network && !is_on_link_only(peer.ip())) else {
            return Ok(None);
        };
        let route = route_of(socket, peer);
        // Disconnecting gives back the port and the source address.
        _ = rustix::net::connect_unspec(socket);
        match route {
            // The last two come of `blackhole` and `prohibit` routes.
            Err(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::INVAL | Errno::ACCESS) => Err(SendError::NoRoute),
            outcome => Ok(outcome.ok()),
        }
    }
}

fn route_of(socket: &OwnedFd, peer: SocketAddr) -> rustix::io::Result<Route> {
    rustix::net::connect(socket, &peer)?;
    let source = SocketAddr::try_from(rustix::net::getsockname(socket)?)?.ip();
    let (mtu, headers) = match peer {
        SocketAddr::V4(_) => (sockopt::ip_mtu(socket)?, IPV4_HEADERS),
        SocketAddr::V6(_) => (sockopt::ipv6_mtu(socket)?, IPV6_HEADERS),
    };
    Ok(Route { source, max_payload: (mtu as usize).saturating_sub(headers) })
}

fn is_on_this_host(peer: SocketAddr, route: &Route) -> bool {
    peer.ip().is_loopback() || peer.ip() == route.source
}

/// Whether an address needs no route, because the router picks a link for it.
fn is_on_link_only(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_multicast() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_multicast() || ip.is_unicast_link_local(),
    }
}
