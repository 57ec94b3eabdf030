//! Telling whether a node still lives, when the router has no connection to it.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::Result;
use net64_abi::address::Address;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::private_file::{create, open_own};

/// Empty files, in which each node holds a lock on a byte of its own.
///
/// Trusted nodes share one file. An isolated node could lock the bytes of others there, and so make dead nodes seem alive
/// and keep their ports. It gets a file to itself, whose name is the shared one's with its slot added.
pub(crate) struct PresenceFiles {
    shared: File,
    shared_path: PathBuf,
}

impl PresenceFiles {
    /// Makes the shared file. With `continues`, an earlier router's is kept, so that its nodes can be asked after.
    pub(super) fn new(shared_path: PathBuf, continues: bool) -> Result<Self> {
        let kept = if continues { open_own(&shared_path).ok() } else { None };
        let shared = match kept {
            Some(file) => file,
            None => create(&shared_path)?,
        };
        Ok(Self { shared, shared_path })
    }

    /// Opens a descriptor that shows the node to be [present](Self::is_present) for as long as any process has it.
    pub(crate) fn open_for(&self, node: Address, is_isolated: bool) -> Result<OwnedFd> {
        let own_path = self.own_path(node.index());
        // The slot's last node may still have this file open.
        _ = fs::remove_file(&own_path);
        let own = is_isolated.then(|| create(&own_path)).transpose()?;

        let read_only = File::open(format!("/proc/self/fd/{}", own.as_ref().unwrap_or(&self.shared).as_raw_fd()))?;
        fcntl(&read_only, FcntlArg::F_OFD_SETLK(&lock_of(node, libc::F_RDLCK)))?;
        Ok(read_only.into())
    }

    pub(crate) fn is_present(&self, node: Address) -> bool {
        is_locked(&self.shared, node) || open_own(&self.own_path(node.index())).is_ok_and(|own| is_locked(&own, node))
    }

    /// Removes every file, of this router's nodes and of any earlier one's.
    pub(super) fn remove_all(&self) {
        _ = fs::remove_file(&self.shared_path);
        for slot in 0..net64_engine::MAX_NODES {
            _ = fs::remove_file(self.own_path(slot.into()));
        }
    }

    fn own_path(&self, slot: u32) -> PathBuf {
        self.shared_path.with_added_extension(slot.to_string())
    }
}

fn is_locked(file: &File, node: Address) -> bool {
    let mut lock = lock_of(node, libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as i16
}

fn lock_of(node: Address, kind: libc::c_int) -> libc::flock {
    let start = i64::from(node.index()) * i64::from(Address::GENERATIONS) + i64::from(node.generation());
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: start, l_len: 1, l_pid: 0 }
}
