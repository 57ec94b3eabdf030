//! The process at the other end of a Unix socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use anyhow::Result;
use nix::sys::socket::{getsockopt, setsockopt, sockopt::PeerCredentials};
use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};

use super::background::drop_in_background;

const SO_PASSRIGHTS: libc::c_int = 83;
sockopt_impl!(PassRights, SetOnly, libc::SOL_SOCKET, SO_PASSRIGHTS, bool);

const SO_NETNS_COOKIE: libc::c_int = 71;
sockopt_impl!(NetworkCookie, GetOnly, libc::SOL_SOCKET, SO_NETNS_COOKIE, u64);

/// A connection to a control socket, with what the kernel says of the process that made it.
pub(crate) struct Caller {
    pub(crate) socket: CallerSocket,
    /// The process's id, or zero if it is in a PID namespace that the router cannot see into.
    pub(crate) pid: u32,
    pub(crate) user: u32,
}

impl Caller {
    pub(crate) fn new(socket: OwnedFd) -> Result<Self> {
        let socket = CallerSocket::from(socket);
        let peer = getsockopt(&socket, PeerCredentials)?;
        Ok(Self { socket, pid: peer.pid() as u32, user: peer.uid() })
    }

    /// Returns whether the caller is known to be in the router's network namespace. Both ends of a connection belong to the
    /// caller's.
    pub(crate) fn shares_network(&self) -> bool {
        let ours = UnixDatagram::unbound().ok().and_then(|socket| getsockopt(&socket, NetworkCookie).ok());
        ours.is_some() && ours == getsockopt(&self.socket, NetworkCookie).ok()
    }
}

/// The router's end of a caller's connection. It is closed [in the background](drop_in_background), because the caller may
/// have sent descriptors that are slow to close.
pub(crate) struct CallerSocket(Option<OwnedFd>);

impl CallerSocket {
    const IS_OPEN: &str = "a socket is open until it is consumed";

    pub(crate) fn try_clone(&self) -> std::io::Result<Self> {
        self.as_fd().try_clone_to_owned().map(Self::from)
    }

    /// Returns the descriptor of a caller who is trusted not to hold up whoever reads or closes it.
    pub(crate) fn into_trusted(mut self) -> OwnedFd {
        self.0.take().expect(Self::IS_OPEN)
    }
}

impl From<OwnedFd> for CallerSocket {
    fn from(socket: OwnedFd) -> Self {
        Self(Some(socket))
    }
}

impl AsFd for CallerSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect(Self::IS_OPEN).as_fd()
    }
}

impl Drop for CallerSocket {
    fn drop(&mut self) {
        if let Some(socket) = self.0.take() {
            drop_in_background(socket);
        }
    }
}

/// Returns the effective user of a process, if the router can see it.
pub(crate) fn user_of_process(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let users = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    users.split_whitespace().nth(1)?.parse().ok()
}

/// Keeps a listening socket's callers from sending descriptors, on Linux 6.16 and later. The router would have to close
/// them.
pub(crate) fn refuse_descriptors(listener: &impl AsFd) {
    _ = setsockopt(listener, PassRights, &false);
}
