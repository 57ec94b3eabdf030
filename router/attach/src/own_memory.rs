//! The memory that an isolated node has to itself.
//!
//! Each file is made for one node and never given to another. So the node finds nothing of an earlier one, and can keep
//! no way in to a later one.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FallocateFlags, Mode};

use crate::umem::{is_leased, lease, path_of};

/// The router's descriptors of one isolated node's files.
pub struct OwnMemory {
    receive_area: OwnedFd,
    send_area: OwnedFd,
    lanes: OwnedFd,
}

/// The descriptors of the memory that a node is given, whether or not it is isolated.
#[allow(missing_docs)]
pub struct NodeMemory {
    pub receive_area: OwnedFd,
    pub send_area: OwnedFd,
    pub lanes: OwnedFd,
}

impl OwnMemory {
    /// Takes three new memfds.
    pub fn new(receive_area: OwnedFd, send_area: OwnedFd, lanes: OwnedFd) -> io::Result<Self> {
        let memory = Self { receive_area, send_area, lanes };
        // Whoever has a memfd can open it again through `/proc`, and by default for writing too.
        for file in memory.files() {
            rustix::fs::fchmod(file, Mode::RUSR | Mode::WUSR)?;
        }
        Ok(memory)
    }

    /// Opens the files for the node, which shares none of these open files with the router.
    pub fn open_for_node(&self) -> io::Result<NodeMemory> {
        Ok(NodeMemory {
            receive_area: File::open(path_of(&self.receive_area))?.into(),
            send_area: lease(&self.send_area)?,
            lanes: File::options().read(true).write(true).open(path_of(&self.lanes))?.into(),
        })
    }

    /// Returns the paths of the files that the node may write.
    pub fn writable_paths(&self) -> [String; 2] {
        [path_of(&self.send_area), path_of(&self.lanes)]
    }

    /// Returns whether the node says, by its lock, that it still has its send area mapped.
    pub fn is_leased(&self) -> bool {
        is_leased(&self.send_area)
    }

    /// Frees every page. The pages are charged to the router, and a node could otherwise keep them after it has left.
    ///
    /// This takes each file's lock, which a node can hold for as long as it likes.
    pub fn free_pages(&self) -> io::Result<()> {
        for file in self.files() {
            let len = rustix::fs::fstat(file)?.st_size.cast_unsigned();
            rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len)?;
        }
        Ok(())
    }

    fn files(&self) -> [BorrowedFd<'_>; 3] {
        [self.receive_area.as_fd(), self.send_area.as_fd(), self.lanes.as_fd()]
    }
}
