//! Telling whether a node still lives, when the router has no connection to it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use net64_abi::address::Address;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// An empty file, in which each node holds a lock on a byte of its own.
pub(crate) struct PresenceFile(File);

impl PresenceFile {
    pub(super) fn new(file: File) -> Self {
        Self(file)
    }

    /// Opens a descriptor that shows the node to be [present](Self::is_present) for as long as any process has it.
    pub(crate) fn open_for(&self, node: Address) -> io::Result<OwnedFd> {
        let file = File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_of(node, libc::F_RDLCK)))?;
        Ok(file.into())
    }

    pub(crate) fn is_present(&self, node: Address) -> bool {
        let mut lock = lock_of(node, libc::F_WRLCK);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as i16
    }
}

fn lock_of(node: Address, kind: libc::c_int) -> libc::flock {
    let start = i64::from(node.index()) * i64::from(Address::GENERATIONS) + i64::from(node.generation());
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: start, l_len: 1, l_pid: 0 }
}
