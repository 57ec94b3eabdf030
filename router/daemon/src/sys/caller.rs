//! The process at the other end of a Unix socket.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use nix::sys::socket::{getsockopt, setsockopt, sockopt::PeerCredentials};
use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};

const SO_PASSRIGHTS: libc::c_int = 83;
sockopt_impl!(PassRights, SetOnly, libc::SOL_SOCKET, SO_PASSRIGHTS, bool);

// The option gives as many of its counters as there is room for. The third is the memory of what is sent and unread.
sockopt_impl!(MemoryInfo, GetOnly, libc::SOL_SOCKET, libc::SO_MEMINFO, [u32; 3]);

/// A connection to a control socket, with what the kernel says of the process that made it.
pub(crate) struct Caller {
    pub(crate) socket: OwnedFd,
    /// The process's id, or zero if it is in a PID namespace that the router cannot see into.
    pub(crate) pid: u32,
    pub(crate) user: u32,
}

impl Caller {
    pub(crate) fn new(socket: OwnedFd) -> Result<Self> {
        let peer = getsockopt(&socket, PeerCredentials)?;
        Ok(Self { socket, pid: peer.pid() as u32, user: peer.uid() })
    }
}

/// Returns whether the other end of a Unix socket is open, and has yet to read something that this end has sent.
pub(crate) fn has_unread_messages(socket: &impl AsFd) -> bool {
    getsockopt(socket, MemoryInfo).is_ok_and(|[_, _, unread_bytes]| unread_bytes > 0)
}

/// Returns the effective user of a process, if the router can see it.
pub(crate) fn user_of_process(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let users = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    users.split_whitespace().nth(1)?.parse().ok()
}

/// Keeps a listening socket's callers from sending descriptors, on Linux 6.16 and later. The router would have to close
/// them, and closing a socket that lingers can block.
pub(crate) fn refuse_descriptors(listener: &impl AsFd) {
    _ = setsockopt(listener, PassRights, &false);
}
