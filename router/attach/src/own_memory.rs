//! The memory that an isolated node has to itself.
//!
//! Each file is made for one node and never given to another. So the node finds nothing of an earlier one, and can keep
//! no way in to a later one.
//!
//! The router is charged for the pages, and cannot take them from a node that holds on to them. It can only
//! [find out](OwnMemory::check) whether the node does.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, SealFlags};
use rustix::io::Errno;

use crate::umem::{allocate_and_seal, is_leased, lease, make_file, path_of};

/// A file's mode while a node may have it. Whoever has a memfd can open it again through `/proc`, and by default for
/// writing too.
const IN_USE: Mode = Mode::RUSR.union(Mode::WUSR);

/// A file's mode once its node has closed it. Only the router can set a mode, so this shows that any later seal is a
/// router's, even to one that has taken over.
const CLOSED: Mode = Mode::RUSR;

/// The router's descriptors of one isolated node's files.
#[allow(missing_docs)]
pub struct OwnMemory {
    pub receive_area: OwnedFd,
    pub send_area: OwnedFd,
    pub lanes: OwnedFd,
}

/// The descriptors of the memory that a node is given, whether or not it is isolated.
#[allow(missing_docs)]
pub struct NodeMemory {
    pub receive_area: OwnedFd,
    pub send_area: OwnedFd,
    pub lanes: OwnedFd,
}

/// Whether a node that has left still holds its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// It has no file open and no page pinned, and can never get one again.
    Released,
    /// Some process has a file open or mapped, or the kernel holds a page for one, as after a `splice`.
    Held,
    /// The node has sealed a file, so that this can never be found out.
    Unknowable,
}

impl OwnMemory {
    /// Makes the three files, and allocates all their pages.
    pub fn new(receive_bytes: usize, send_bytes: usize, lanes_bytes: usize) -> io::Result<Self> {
        Ok(Self {
            receive_area: make_own_file("net64-receive-own", receive_bytes)?,
            send_area: make_own_file("net64-send", send_bytes)?,
            lanes: make_own_file("net64-lanes", lanes_bytes)?,
        })
    }

    /// Opens the files for the node, which shares none of these open files with the router.
    pub fn open_for_node(&self) -> io::Result<NodeMemory> {
        Ok(NodeMemory {
            receive_area: File::open(path_of(&self.receive_area))?.into(),
            send_area: lease(&self.send_area)?,
            lanes: open_writable(&self.lanes)?,
        })
    }

    /// Returns the files, in the order of the fields.
    pub fn files(&self) -> [BorrowedFd<'_>; 3] {
        [self.receive_area.as_fd(), self.send_area.as_fd(), self.lanes.as_fd()]
    }

    /// Returns the paths by which this process can name the files.
    pub fn paths(&self) -> [String; 3] {
        self.files().map(path_of)
    }

    /// Returns whether the node says, by its lock, that it still has its send area mapped.
    pub fn is_leased(&self) -> bool {
        is_leased(&self.send_area)
    }

    /// Finds out whether the node still holds any of this memory. The router's own mappings count too.
    ///
    /// The kernel waits a moment for a pinned page, so this can take 200 ms. It cannot see a page that the node has
    /// removed from its file.
    pub fn check(&self) -> Holding {
        let mut holdings = self.files().into_iter().map(check_file);
        holdings.find(|&holding| holding != Holding::Released).unwrap_or(Holding::Released)
    }
}

fn make_own_file(label: &str, len: usize) -> io::Result<OwnedFd> {
    let len = len.try_into().map_err(io::Error::other)?;
    let file = make_file(label, len)?;
    allocate_and_seal(&file, len, SealFlags::empty())?;
    rustix::fs::fchmod(&file, IN_USE)?;
    // The kernel does not count a memfd's first descriptor among the file's writers, and would give it no write lease.
    open_writable(&file)
}

fn open_writable(file: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(File::options().read(true).write(true).open(path_of(file))?.into())
}

fn check_file(file: BorrowedFd<'_>) -> Holding {
    if is_open_elsewhere(file) {
        return Holding::Held;
    }
    let is_sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::WRITE));
    if is_sealed && rustix::fs::fstat(file).is_ok_and(|stat| Mode::from_raw_mode(stat.st_mode) != CLOSED) {
        return Holding::Unknowable;
    }

    // The kernel refuses to add this seal while anything but the file has a reference to one of its pages.
    match rustix::fs::fchmod(file, CLOSED).and_then(|()| rustix::fs::fcntl_add_seals(file, SealFlags::WRITE)) {
        Ok(()) => Holding::Released,
        Err(Errno::BUSY) => Holding::Held,
        Err(_) => Holding::Unknowable,
    }
}

/// Returns whether the file has another open file description, by trying for a write lease of `fcntl`. On a host that
/// has turned such leases off, the answer is always no.
fn is_open_elsewhere(file: BorrowedFd<'_>) -> bool {
    const F_SETSIG: libc::c_int = 10;
    let fcntl = |command, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and each of the commands below takes an integer and touches no memory.
        let outcome = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
        if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error().kind()) }
    };

    // If root opened the file while the lease is held, the usual signal would end the router.
    let outcome = fcntl(F_SETSIG, libc::SIGURG).and_then(|()| fcntl(libc::F_SETLEASE, libc::F_WRLCK));
    _ = fcntl(libc::F_SETLEASE, libc::F_UNLCK);
    outcome == Err(io::ErrorKind::WouldBlock)
}

#[cfg(test)]
mod tests {
    use memmap2::MmapOptions;

    use super::*;

    fn memory() -> (OwnMemory, NodeMemory) {
        let own = OwnMemory::new(4096, 4096, 4096).unwrap();
        let node = own.open_for_node().unwrap();
        (own, node)
    }

    #[test]
    fn memory_is_held_for_as_long_as_a_file_is_open_or_mapped() {
        let (own, node) = memory();
        assert_eq!(own.check(), Holding::Held);
        let mapping = MmapOptions::new().map_raw_read_only(&node.receive_area).unwrap();
        drop(node);
        assert_eq!(own.check(), Holding::Held);
        drop(mapping);
        assert_eq!([own.check(), own.check()], [Holding::Released; 2]);
    }

    #[test]
    fn a_seal_of_the_nodes_does_not_pass_for_a_release() {
        for seal in [SealFlags::WRITE, SealFlags::SEAL] {
            let (own, node) = memory();
            rustix::fs::fcntl_add_seals(&node.lanes, seal).unwrap();
            drop(node);
            assert_eq!(own.check(), Holding::Unknowable);
        }
    }
}
