//! Kernel UDP sockets, which receive into and send from the same frames as AF_XDP.
//!
//! They are the whole of the socket backend. Beside AF_XDP they are the *companion sockets*, which reserve a port and
//! carry whatever the XDP program leaves to the kernel.

pub(crate) mod message;
mod reader;
mod writer;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

pub use reader::{Discarded, Reader};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
pub use writer::Writer;

use crate::sys;

/// The most datagrams that one system call moves.
pub const BATCH: usize = 64;

/// The size of the buffer that each socket asks for, in either direction.
pub const BUFFER_BYTES: usize = 4 << 20;

/// A non-blocking socket bound to one address of one family, or to all of that family's.
pub struct Socket {
    fd: OwnedFd,
    address: SocketAddr,
    /// The kernel's 32-bit count of drops as last read, extended to 64 bits.
    drops: AtomicU64,
}

impl Socket {
    /// Binds without address reuse, so a port that is taken is an error. The address need not be usable yet, as an
    /// IPv6 one is not while the kernel checks it for duplicates.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let fd =
            rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sys::enlarge_buffers(&fd, BUFFER_BYTES)?;
        sockopt::set_ip_freebind(&fd, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&fd, true)?;
        }

        // A wildcard socket has to be told which address each client used, to answer from the same one.
        if address.ip().is_unspecified() {
            match address {
                SocketAddr::V4(_) => sys::set_option(&fd, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?,
                SocketAddr::V6(_) => sys::set_option(&fd, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?,
            }
        }

        rustix::net::bind(&fd, &address)?;
        Self::adopt(fd)
    }

    /// Takes a socket that another process has made with [`bind`](Self::bind).
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { address: rustix::net::getsockname(&fd)?.try_into()?, fd, drops: AtomicU64::new(0) })
    }

    /// Returns the address to which the socket is bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether this socket can send from `local`.
    #[inline]
    pub fn serves(&self, local: net64_abi::packet::Ip) -> bool {
        if self.is_wildcard() {
            self.address.is_ipv4() == local.as_v4().is_some()
        } else {
            local == self.address.ip().into()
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

    #[inline]
    fn is_wildcard(&self) -> bool {
        self.address.ip().is_unspecified()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
