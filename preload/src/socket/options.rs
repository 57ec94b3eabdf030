//! The settings of a kernel socket that the library must follow. The kernel has them first, and they are read back from it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use rustix::fs::OFlags;
use rustix::net::sockopt::{self, Timeout};

use crate::ffi::sys;

/// Options that only the kernel can honour when it receives. A socket that has one of them set is left to the kernel.
const KERNEL_ONLY: [(c_int, c_int, &str); 12] = [
    (SOL_SOCKET, libc::SO_BINDTOIFINDEX, "SO_BINDTODEVICE"),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, "SO_TIMESTAMPING"),
    (IPPROTO_IP, libc::IP_RECVERR, "IP_RECVERR"),
    (IPPROTO_IP, libc::IP_RECVTTL, "IP_RECVTTL"),
    (IPPROTO_IP, libc::IP_RECVOPTS, "IP_RECVOPTS"),
    (IPPROTO_IP, libc::IP_RECVORIGDSTADDR, "IP_RECVORIGDSTADDR"),
    (IPPROTO_IP, libc::IP_TRANSPARENT, "IP_TRANSPARENT"),
    (IPPROTO_IPV6, libc::IPV6_RECVERR, "IPV6_RECVERR"),
    (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, "IPV6_RECVHOPLIMIT"),
    (IPPROTO_IPV6, libc::IPV6_RECVORIGDSTADDR, "IPV6_RECVORIGDSTADDR"),
    (IPPROTO_IPV6, libc::IPV6_2292PKTINFO, "IPV6_2292PKTINFO"),
    (SOL_UDP, libc::UDP_ENCAP, "UDP_ENCAP"),
];

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) is_nonblocking: bool,
    pub(crate) receive_timeout: Option<Duration>,
    pub(crate) receive_buffer_bytes: usize,
    pub(crate) reuses_address: bool,
    pub(crate) reuses_port: bool,
    pub(crate) is_ipv6_only: bool,
    pub(crate) ipv4: FamilyOptions,
    pub(crate) ipv6: FamilyOptions,
    pub(crate) timestamps: Timestamps,
    /// The length of the datagrams into which each send is cut, or zero.
    pub(crate) segment_len: usize,
    /// Whether only the kernel can send as the options ask.
    pub(crate) sends_by_kernel: bool,
    /// What keeps the library from receiving for the socket, if anything.
    pub(crate) obstacle: Option<&'static str>,
}

/// The options that IPv4 and IPv6 each have of their own. A dual-stack socket has both.
#[derive(Clone, Copy)]
pub(crate) struct FamilyOptions {
    pub(crate) reports_destination: bool,
    pub(crate) reports_tos: bool,
    pub(crate) tos: u8,
    pub(crate) dont_fragment: bool,
    pub(crate) hop_limit: u8,
}

/// In what unit each datagram comes with the time of its arrival.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timestamps {
    None,
    Micros,
    Nanos,
}

impl Options {
    pub(crate) fn read(fd: RawFd) -> Self {
        let value = |level, name| sys::option(fd, level, name).unwrap_or(0);
        let is_set = |level, name| value(level, name) != 0;
        let flags = rustix::fs::fcntl_getfl(sys::borrow(fd)).unwrap_or(OFlags::empty());
        let forbids_fragments = |mode| matches!(mode, libc::IP_PMTUDISC_DO | libc::IP_PMTUDISC_PROBE);

        let others = [
            (flags.contains(OFlags::ASYNC), "O_ASYNC"),
            (sys::has_filter(fd), "a socket filter"),
            (sys::option(fd, SOL_SOCKET, libc::SO_PEEK_OFF).is_some_and(|offset| offset >= 0), "SO_PEEK_OFF"),
        ];
        let mut obstacles = KERNEL_ONLY.iter().map(|&(level, name, text)| (is_set(level, name), text)).chain(others);
        Self {
            is_nonblocking: flags.contains(OFlags::NONBLOCK),
            receive_timeout: sockopt::socket_timeout(sys::borrow(fd), Timeout::Recv).ok().flatten(),
            receive_buffer_bytes: value(SOL_SOCKET, libc::SO_RCVBUF) as usize,
            reuses_address: is_set(SOL_SOCKET, libc::SO_REUSEADDR),
            reuses_port: is_set(SOL_SOCKET, libc::SO_REUSEPORT),
            is_ipv6_only: is_set(IPPROTO_IPV6, libc::IPV6_V6ONLY),
            ipv4: FamilyOptions {
                reports_destination: is_set(IPPROTO_IP, libc::IP_PKTINFO),
                reports_tos: is_set(IPPROTO_IP, libc::IP_RECVTOS),
                tos: value(IPPROTO_IP, libc::IP_TOS) as u8,
                dont_fragment: forbids_fragments(value(IPPROTO_IP, libc::IP_MTU_DISCOVER)),
                hop_limit: value(IPPROTO_IP, libc::IP_TTL) as u8,
            },
            ipv6: FamilyOptions {
                reports_destination: is_set(IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
                reports_tos: is_set(IPPROTO_IPV6, libc::IPV6_RECVTCLASS),
                tos: value(IPPROTO_IPV6, libc::IPV6_TCLASS) as u8,
                dont_fragment: is_set(IPPROTO_IPV6, libc::IPV6_DONTFRAG)
                    || forbids_fragments(value(IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER)),
                hop_limit: value(IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS) as u8,
            },
            timestamps: match (is_set(SOL_SOCKET, libc::SO_TIMESTAMPNS), is_set(SOL_SOCKET, libc::SO_TIMESTAMP)) {
                (true, _) => Timestamps::Nanos,
                (false, true) => Timestamps::Micros,
                (false, false) => Timestamps::None,
            },
            segment_len: value(SOL_UDP, libc::UDP_SEGMENT) as usize,
            sends_by_kernel: is_set(SOL_SOCKET, libc::SO_MARK) || is_set(SOL_UDP, libc::UDP_CORK),
            obstacle: obstacles.find_map(|(is_set, text)| is_set.then_some(text)),
        }
    }

    #[inline]
    pub(crate) fn of_family(&self, is_ipv4: bool) -> &FamilyOptions {
        if is_ipv4 { &self.ipv4 } else { &self.ipv6 }
    }
}
