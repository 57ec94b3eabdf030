//! The process at the other end of a Unix socket.

use std::os::fd::OwnedFd;

use anyhow::Result;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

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
