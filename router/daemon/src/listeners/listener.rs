//! One listening Unix socket.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::sys::{Caller, refuse_descriptors};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

pub(super) struct Listener {
    socket: OwnedFd,
    /// Where callers look for the socket.
    path: PathBuf,
    /// The name that the socket has now, and removes when it is dropped.
    current_name: Option<PathBuf>,
    owner: u32,
    /// The users who may call, besides root and the owner.
    allowed: BTreeSet<u32>,
}

impl Listener {
    /// Listens under a hidden name beside `path`, until the socket is [published](Self::publish).
    pub(super) fn open(path: PathBuf, kind: SocketType, owner: u32, allowed: BTreeSet<u32>) -> Result<Self> {
        let hidden = path.with_file_name(format!(".{}", path.file_name().unwrap_or_default().display()));
        check_replaceable(&path)?;
        check_replaceable(&hidden)?;
        _ = fs::remove_file(&hidden);

        match listen(&hidden, kind, owner, mode_for(&allowed)) {
            Ok(socket) => Ok(Self { socket, path, current_name: Some(hidden), owner, allowed }),
            Err(error) => {
                _ = fs::remove_file(&hidden);
                Err(error).with_context(|| format!("cannot listen at {}", path.display()))
            }
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Puts the socket at its path. It has its owner and mode by now, so a waiting node is never turned away.
    pub(super) fn publish(&mut self) -> Result<()> {
        if let Some(name) = &self.current_name {
            fs::rename(name, &self.path).with_context(|| format!("cannot listen at {}", self.path.display()))?;
        }
        self.current_name = Some(self.path.clone());
        Ok(())
    }

    /// Leaves the path to the router that has taken over.
    pub(super) fn disown(&mut self) {
        self.current_name = None;
    }

    /// Accepts a connection, or returns `None` if nobody is calling.
    pub(super) fn accept(&self) -> Result<Option<Caller>> {
        let socket = match rustix::net::accept_with(&self.socket, FLAGS) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Ok(None),
            outcome => outcome?,
        };
        Caller::new(socket).map(Some)
    }

    pub(super) fn admits(&self, user: u32) -> bool {
        user == 0 || user == self.owner || self.allowed.contains(&user)
    }

    /// Changes who may call from now on. An error means that the socket is still closed to all other users.
    pub(super) fn set_allowed(&mut self, allowed: BTreeSet<u32>) -> Result<()> {
        let must_open = self.allowed.is_empty() && !allowed.is_empty();
        self.allowed = allowed;
        if must_open {
            fs::set_permissions(&self.path, mode_for(&self.allowed))
                .with_context(|| format!("cannot open {} to other users", self.path.display()))?;
        }
        Ok(())
    }
}

/// Fails if something other than a socket is at `path`. The router holds the lock, so a socket there was left by a router
/// that died or is being replaced.
fn check_replaceable(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
        bail!("{} is not a socket, and is in the way: move it, or give another --control path", path.display());
    }
    Ok(())
}

fn listen(path: &Path, kind: SocketType, owner: u32, mode: Permissions) -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
    refuse_descriptors(&socket);
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, mode)?;
    std::os::unix::fs::lchown(path, Some(owner), None)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Returns the socket's mode. A file has one owner, so further users need a socket that is open to all.
/// [`Listener::admits`] then keeps the others out.
fn mode_for(allowed: &BTreeSet<u32>) -> Permissions {
    Permissions::from_mode(if allowed.is_empty() { 0o600 } else { 0o666 })
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(name) = &self.current_name {
            _ = fs::remove_file(name);
        }
    }
}
