//! The process at the other end of a Unix socket.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use nix::sys::socket::{getsockopt, setsockopt, sockopt::PeerCredentials};
use nix::{libc, setsockopt_impl, sockopt_impl};

const SO_PASSRIGHTS: libc::c_int = 83;
sockopt_impl!(PassRights, SetOnly, libc::SOL_SOCKET, SO_PASSRIGHTS, bool);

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

/// Keeps a listening socket's callers from sending descriptors, on Linux 6.16 and later. The router would have to close
/// them, and closing a socket that lingers can block.
pub(crate) fn refuse_descriptors(listener: &impl AsFd) {
    _ = setsockopt(listener, PassRights, &false);
}
