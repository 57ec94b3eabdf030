//! One kernel UDP socket of a served port.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use net64_abi::packet::Ip;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::{BUFFER_BYTES, SEND_BUFFER_BYTES, Spread};
use crate::sys;

/// A non-blocking socket bound to one address of one family, or to all of that family's.
pub struct Socket {
    pub(super) fd: OwnedFd,
    binding: Binding,
    interface: u32,
    /// The kernel's 32-bit count of drops as last read, extended to 64 bits.
    drops: AtomicU64,
    /// How many of those drops [`take_new_drops`](Self::take_new_drops) has returned.
    drops_taken: AtomicU64,
    /// Whether the last read that found any datagrams found only a few.
    pub(super) is_quiet: AtomicBool,
}

/// Which datagrams a socket delivers.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub(super) address: SocketAddr,
    /// The kernel gives a broadcast or a multicast to each of the sockets that share an address. Only the first of those
    /// delivers it, and none does that is [bound over](Socket::bind_over) another program's.
    pub(super) hears_groups: bool,
}

impl Socket {
    /// Binds without address reuse, so a port that is taken is an error. The address need not be usable yet, as an
    /// IPv6 one is not while the kernel checks it for duplicates.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let fd = open(address)?;
        rustix::net::bind(&fd, &address)?;
        Self::adopt(fd)
    }

    /// Binds beside another program's socket, which must have `SO_REUSEADDR` at this moment. The new socket gets the
    /// address's datagrams, except those that are sent to a group. The other socket still decides who else may bind.
    pub fn bind_over(address: SocketAddr, hop_limit: u8) -> io::Result<Self> {
        let fd = open(address)?;
        set_hop_limit(&fd, address, hop_limit)?;
        sockopt::set_socket_reuseaddr(&fd, true)?;
        rustix::net::bind(&fd, &address)?;
        Self::adopt(fd)
    }

    /// Binds to a broadcast or multicast address, for the datagrams that arrive on one interface.
    pub fn bind_group(address: SocketAddr, interface: u32) -> io::Result<Self> {
        let fd = open(address)?;
        sys::set_option(&fd, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, interface.cast_signed())?;
        rustix::net::bind(&fd, &address)?;
        Self::adopt(fd)
    }

    /// Binds another socket to this one's address. It gets no datagrams that are sent to a group.
    pub fn bind_beside(&self) -> io::Result<Self> {
        let fd = open(self.address())?;
        set_hop_limit(&fd, self.address(), self.hop_limit()?)?;
        // This socket was bound without the option, so that it could not join another program's sockets.
        sockopt::set_socket_reuseport(&self.fd, true)?;
        sockopt::set_socket_reuseport(&fd, true)?;
        sockopt::set_socket_reuseaddr(&fd, sockopt::socket_reuseaddr(&self.fd)?)?;
        rustix::net::bind(&fd, &self.address())?;
        Ok(Self::adopt(fd)?.deaf_to_groups())
    }

    /// Takes a socket that another process has bound.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let address = rustix::net::getsockname(&fd)?.try_into()?;
        set_options(&fd, address)?;
        sys::enlarge_send_buffer(&fd, SEND_BUFFER_BYTES)?;
        let interface = sys::bound_interface(&fd)?;
        let binding = Binding { address, hears_groups: !sockopt::socket_reuseaddr(&fd)? };
        Ok(Self {
            fd,
            binding,
            interface,
            drops: AtomicU64::new(0),
            drops_taken: AtomicU64::new(0),
            is_quiet: AtomicBool::new(false),
        })
    }

    /// Leaves the datagrams that are sent to a group to an earlier socket of the same address.
    #[must_use]
    pub fn deaf_to_groups(self) -> Self {
        Self { binding: Binding { hears_groups: false, ..self.binding }, ..self }
    }

    /// Divides the datagrams among this socket and those [beside](Self::bind_beside) it, counted in the order of binding.
    pub fn spread(&self, spread: Spread) -> io::Result<()> {
        sys::select_reuseport_by(&self.fd, &spread.program())
    }

    /// Lets so many more bytes of datagrams than usual be on their way out, if the process may.
    pub fn set_extra_send_room(&self, bytes: usize) -> io::Result<()> {
        // The kernel doubles the number that it is given.
        sys::enlarge_send_buffer(&self.fd, SEND_BUFFER_BYTES + bytes / 2)
    }

    /// Returns whether the kernel would take another datagram at this moment.
    pub fn has_room(&self) -> bool {
        sys::has_send_room(&self.fd).unwrap_or(true)
    }

    /// Returns the address to which the socket is bound.
    pub fn address(&self) -> SocketAddr {
        self.binding.address
    }

    /// Returns the TTL, or IPv6's hop limit, of what the socket sends.
    pub fn hop_limit(&self) -> io::Result<u8> {
        hop_limit(&self.fd, self.address())
    }

    /// Returns the index of the interface to which the socket is bound, or zero.
    pub fn interface(&self) -> u32 {
        self.interface
    }

    /// Whether the socket was made by [`bind_group`](Self::bind_group). No other IPv4 socket is bound to an interface.
    pub fn is_for_group(&self) -> bool {
        self.address().ip().is_multicast() || (self.address().is_ipv4() && self.interface != 0)
    }

    #[inline]
    pub(crate) fn binding(&self) -> Binding {
        self.binding
    }

    /// Whether this socket can send from `local`. The unspecified IPv6 address leaves the choice to the kernel, which a
    /// socket that is bound to a group does too.
    #[inline]
    pub fn serves(&self, local: Ip) -> bool {
        match self.address().ip() {
            ip if ip.is_unspecified() => ip.is_ipv4() == local.as_v4().is_some(),
            IpAddr::V6(ip) if ip.is_multicast() => local.to_bits() == 0,
            ip => local == ip.into(),
        }
    }

    /// Returns how many datagrams the kernel has dropped at this socket, mostly because its buffer was full.
    pub fn drops(&self) -> u64 {
        let catch_up = |last: u64| {
            let now = sys::socket_drops(&self.fd).ok()?;
            Some(last + u64::from(now.wrapping_sub(last as u32)))
        };
        _ = self.drops.fetch_update(Ordering::AcqRel, Ordering::Acquire, catch_up);
        self.drops.load(Ordering::Acquire)
    }

    /// Returns by how much [`drops`](Self::drops) has grown since the last call of this function.
    pub fn take_new_drops(&self) -> u64 {
        let drops = self.drops();
        drops.saturating_sub(self.drops_taken.fetch_max(drops, Ordering::Relaxed))
    }

    #[inline]
    pub(super) fn is_wildcard(&self) -> bool {
        self.address().ip().is_unspecified()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Makes a socket that is ready to be bound to `address`, and to describe the first datagram that follows.
fn open(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let fd = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    sys::enlarge_receive_buffer(&fd, BUFFER_BYTES)?;
    sockopt::set_ip_freebind(&fd, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&fd, true)?;
    }
    set_options(&fd, address)?;
    Ok(fd)
}

fn hop_limit(fd: &OwnedFd, address: SocketAddr) -> io::Result<u8> {
    Ok(if address.is_ipv4() { sockopt::ip_ttl(fd)? as u8 } else { sockopt::ipv6_unicast_hops(fd)? })
}

/// A new socket that has this limit already is left alone, so that it goes on following the host's default and its routes.
fn set_hop_limit(fd: &OwnedFd, address: SocketAddr, limit: u8) -> io::Result<()> {
    match address {
        _ if hop_limit(fd, address)? == limit => Ok(()),
        SocketAddr::V4(_) => Ok(sockopt::set_ip_ttl(fd, limit.into())?),
        SocketAddr::V6(_) => Ok(sockopt::set_ipv6_unicast_hops(fd, Some(limit))?),
    }
}

/// Lets a socket send to groups, and has it report the local address, interface and TOS of what it receives.
fn set_options(fd: &OwnedFd, address: SocketAddr) -> io::Result<()> {
    sockopt::set_socket_broadcast(fd, true)?;
    // A frame on the error queue then comes with its interface too.
    sys::set_option(fd, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, libc::SOF_TIMESTAMPING_OPT_CMSG.cast_signed())?;

    let (level, options) = match address {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, [libc::IP_PKTINFO, libc::IP_RECVTOS]),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVTCLASS]),
    };
    for option in options {
        sys::set_option(fd, level, option, 1)?;
    }
    Ok(())
}
