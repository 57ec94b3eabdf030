//! A UDP socket that the program has bound to a port of its choice.

mod connection;
mod habits;
mod kernel_queue;
mod options;
mod queue;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;

pub(crate) use connection::Connection;
use habits::Habits;
use kernel_queue::KernelQueue;
pub(crate) use options::{Options, Timestamps};
pub(crate) use queue::{Datagram, Queue};

use crate::ffi::sys;

/// Names an open socket or epoll set, whichever descriptors it has. No name is used twice.
pub(crate) type FileId = u64;

pub(crate) struct Socket {
    /// One of the program's descriptors of the socket.
    pub(crate) fd: RawFd,
    pub(crate) identity: (u64, u64),
    is_ipv6: bool,
    /// The address to which the socket was bound.
    address: SocketAddr,
    pub(crate) options: Options,
    /// Something that the program has done to the socket, which leaves it to the kernel for good.
    pub(crate) obstacle: Option<&'static str>,
    pub(crate) connection: Option<Connection>,
    /// Whether another process bound the socket.
    pub(crate) is_inherited: bool,
    pub(crate) habits: Habits,

    /// Whether the router knows of the socket's port. If not, calls go straight to the kernel once the queue is empty.
    pub(crate) is_attached: bool,
    /// The hop limit with which the router sends from the socket's port, over IPv4 and over IPv6. Until the router has
    /// said, it is taken to have the socket's own, as it was asked.
    pub(crate) routers_hop_limits: [Option<u8>; 2],
    pub(crate) queue: Queue,
    pub(crate) kernel: KernelQueue,
    /// Where the datagram is that the program has been told of, and must get next.
    pub(crate) announced: Option<Source>,
    /// How many threads are blocked in the kernel's receive, where no datagram of the router's would reach them.
    pub(crate) blocked_readers: u32,
    /// Whether the last send had `MSG_MORE`, so that the kernel holds the start of a datagram.
    pub(crate) has_partial_send: bool,
}

/// Where a datagram waits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Kernel,
    Queue,
}

/// Returns an address as the router has it: an IPv4 one is never mapped, and only a link-local one has a scope.
#[inline]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => address.into(),
        _ => SocketAddr::new(address.ip().to_canonical(), address.port()),
    }
}

impl Socket {
    /// Describes a kernel socket, or returns `None` if it has no port.
    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        let address: SocketAddr = rustix::net::getsockname(sys::borrow(fd)).ok()?.try_into().ok()?;
        (address.port() != 0).then_some(Self {
            fd,
            identity: sys::identity(fd)?,
            is_ipv6: address.is_ipv6(),
            address: canonical(address),
            options: Options::read(fd),
            obstacle: None,
            connection: Connection::of(fd),
            is_inherited: false,
            habits: Habits::default(),
            is_attached: false,
            routers_hop_limits: [None; 2],
            queue: Queue::default(),
            kernel: KernelQueue::new(),
            announced: None,
            blocked_readers: 0,
            has_partial_send: false,
        })
    }

    #[inline]
    pub(crate) fn port(&self) -> u16 {
        self.address.port()
    }

    #[inline]
    pub(crate) fn is_ipv6(&self) -> bool {
        self.is_ipv6
    }

    /// Whether the library may have datagrams for the socket, now or later.
    #[inline]
    pub(crate) fn is_watched(&self) -> bool {
        self.is_attached || !self.queue.is_empty()
    }

    /// Returns the addresses on which the socket was bound: two wildcards if it is dual-stack.
    pub(crate) fn bound_ips(&self) -> impl Iterator<Item = IpAddr> {
        let is_dual_stack = self.address.is_ipv6() && self.address.ip().is_unspecified() && !self.options.is_ipv6_only;
        [self.address.ip()].into_iter().chain(is_dual_stack.then_some(Ipv4Addr::UNSPECIFIED.into()))
    }

    /// Whether the socket receives on this address, and can send from it.
    #[inline]
    pub(crate) fn has_ip(&self, ip: IpAddr) -> bool {
        match &self.connection {
            Some(connection) => connection.local().ip() == ip,
            None => self.bound_ips().any(|own| own == ip || (own.is_unspecified() && own.is_ipv4() == ip.is_ipv4())),
        }
    }

    /// Ranks the socket as the kernel would among those of its port, or returns `None` if it does not get such a datagram.
    #[inline]
    pub(crate) fn rank_for(&self, peer: SocketAddr, local_ip: IpAddr) -> Option<u8> {
        if !self.has_ip(local_ip) || self.connection.as_ref().is_some_and(|connection| connection.peer() != peer) {
            return None;
        }
        let is_specific = !self.address.ip().is_unspecified();
        Some(4 * u8::from(self.connection.is_some()) + 2 * u8::from(is_specific) + u8::from(!self.is_ipv6))
    }

    /// Whether the kernel socket is connected to the program's peer at this moment.
    #[inline]
    pub(crate) fn is_connected(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| !connection.is_parked())
    }

    /// Whether the program is ready for the router's datagrams. A child that only reads what its parent saw is not.
    pub(crate) fn allows_router(&self) -> bool {
        self.habits.allow_router() && !(self.is_inherited && self.queue.is_forked())
    }

    /// Makes the kernel socket as the program left it.
    pub(crate) fn unpark(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.unpark(self.fd);
        }
    }

    /// Forgets what only the parent had. It is for a child of `fork`.
    pub(crate) fn start_in_child(&mut self) {
        self.is_inherited = true;
        self.habits = Habits::default();
        self.is_attached = false;
        self.queue.start_in_child();
        self.kernel = KernelQueue::new();
        self.announced = None;
        self.blocked_readers = 0;
    }
}
