//! Notifications that the network's configuration has changed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::NetlinkBuffer;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// A storm of changes must not keep the caller from its other work. What is left makes the socket readable again.
const MAX_DRAINED: usize = 1024;

/// The offset of the interface's index in a neighbour message: past the netlink header and one word of `struct ndmsg`.
const NEIGHBOUR_IFINDEX_AT: usize = 20;

/// What has to be read again. The messages say more, but reading afresh is right even after some were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changed {
    /// Only the neighbour table has changed.
    Neighbours,
    /// Links, addresses, routes or rules may have changed, and perhaps neighbours too.
    Anything,
}

/// A socket that becomes readable on a change in the network namespace of the thread that opened it.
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

    /// Reads the notifications that have come, and returns what has changed. Neighbours of other interfaces than
    /// `ifindex` do not count.
    pub fn drain(&self, ifindex: Option<u32>) -> Option<Changed> {
        let mut changed = None;
        for _ in 0..MAX_DRAINED {
            let mut start = [0; NEIGHBOUR_IFINDEX_AT + size_of::<u32>()];
            let change = match rustix::net::recv(&self.0, &mut start, RecvFlags::empty()) {
                Ok(_) => classify(&start, ifindex),
                Err(Errno::AGAIN) => break,
                // Notifications were lost, and could have been about anything.
                Err(_) => Some(Changed::Anything),
            };
            changed = changed.max(change);
        }
        changed
    }
}

/// Tells from the first bytes of a notification what has changed, if it matters to the interface `ifindex`.
fn classify(start: &[u8; NEIGHBOUR_IFINDEX_AT + size_of::<u32>()], ifindex: Option<u32>) -> Option<Changed> {
    match NetlinkBuffer::new(start).message_type() {
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
            let is_ours = start[NEIGHBOUR_IFINDEX_AT..] == ifindex?.to_ne_bytes();
            is_ours.then_some(Changed::Neighbours)
        }
        _ => Some(Changed::Anything),
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
