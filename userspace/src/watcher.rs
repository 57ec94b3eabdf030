//! Hearing that the network's configuration has changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// A storm of changes must not keep the caller from its other work. What is left makes the socket readable again.
const MAX_DRAINED: usize = 1024;

/// What has to be read again. The messages say more, but reading afresh is right even after some were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changed {
    /// The neighbour table.
    Neighbours,
    /// Links, addresses, routes or rules, and perhaps neighbours too.
    Anything,
}

/// Becomes readable on a change in the network namespace of the thread that opened it.
pub struct Watcher(OwnedFd);

impl Watcher {
    /// Starts listening. Needs no privileges.
    pub fn open() -> io::Result<Self> {
        const GROUPS: [u32; 9] = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
        ];
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = GROUPS.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Takes what has come. Neighbours of other interfaces than `ifindex` do not count.
    pub fn drain(&self, ifindex: Option<u32>) -> Option<Changed> {
        let mut changed = None;
        for _ in 0..MAX_DRAINED {
            // A netlink header, whose second word starts with the type, and the first two words of an `ndmsg`.
            let mut start = [0_u32; 6];
            let received = rustix::net::recv(&self.0, bytemuck::bytes_of_mut(&mut start), RecvFlags::empty());
            changed = changed.max(match (received, bytemuck::cast::<_, [u16; 2]>(start[1])[0]) {
                (Err(Errno::AGAIN), _) => break,
                (Ok(_), libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) => {
                    (Some(start[5]) == ifindex).then_some(Changed::Neighbours)
                }
                _ => Some(Changed::Anything),
            });
        }
        changed
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
