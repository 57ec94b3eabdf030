//! Segments that lie in files, which other processes can map.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use memmap2::MmapOptions;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};

use super::Segment;
use crate::Error;

impl Segment {
    /// Creates a segment with no name, and a descriptor to pass to a peer, say over a Unix socket. `label` only shows
    /// in `/proc`.
    ///
    /// A crash cannot leak it, and its size is sealed, so no peer can cut it short. It needs Linux 3.17.
    ///
    /// # Errors
    ///
    /// [`Error::ZeroLength`] or [`Error::System`].
    pub fn anonymous(label: &str, len: usize) -> Result<(Self, OwnedFd), Error> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create(label, flags).map_err(|errno| system_error("memfd_create", errno))?;
        let segment = Self::allocate(&fd, len)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(|errno| system_error("fcntl", errno))?;
        Ok((segment, fd))
    }

    /// Maps all of the segment behind `fd`, and keeps no descriptor.
    ///
    /// Unless it came from [`Segment::anonymous`], whoever can write the file can also truncate it, and so kill this
    /// process with `SIGBUS`.
    ///
    /// # Errors
    ///
    /// [`Error::NotReady`] if it has no bytes yet, or [`Error::System`].
    pub fn from_fd(fd: impl AsFd) -> Result<Self, Error> {
        match fs::fstat(&fd).map_err(|errno| system_error("fstat", errno))?.st_size {
            0 => Err(Error::NotReady),
            len => Self::map(fd, usize::try_from(len).unwrap_or(usize::MAX)),
        }
    }

    /// Gives an empty file its memory. Its size changes only once all of that is there.
    pub(super) fn allocate(fd: impl AsFd, len: usize) -> Result<Self, Error> {
        if len == 0 {
            return Err(Error::ZeroLength);
        }
        match retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), 0, len as u64)) {
            Ok(()) => Self::map(fd, len),
            Err(errno) => Err(system_error("fallocate", errno)),
        }
    }

    fn map(fd: impl AsFd, len: usize) -> Result<Self, Error> {
        // Populating keeps page faults out of the first lap of a ring.
        let map = MmapOptions::new().len(len).populate().map_raw(fd.as_fd().as_raw_fd());
        Ok(Self::new(map.map_err(|cause| system_error("mmap", cause))?))
    }
}

/// The error for a failed system call, with advice that suits its cause.
pub(super) fn system_error(call: &'static str, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let advice = match Errno::from_io_error(&cause) {
        Some(Errno::MFILE | Errno::NFILE) => "close some files, or raise the limit with `ulimit -n`",
        Some(Errno::NOMEM | Errno::NOSPC | Errno::FBIG) => "ask for less, or raise this process's memory limits",
        Some(Errno::ACCESS | Errno::PERM) => {
            "check that the descriptor is writable and that no sandbox forbids the call"
        }
        Some(Errno::NOENT | Errno::ROFS) => "check that a writable tmpfs is mounted on /dev/shm",
        _ => "check the label, length or descriptor that was passed",
    };
    Error::System { call, cause, advice }
}
