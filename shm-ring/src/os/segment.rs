//! Allocating and mapping shared memory.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::{fmt, io};

use memmap2::MmapOptions;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};

use super::mapping::{Mapping, View, Word};
use crate::Error;

/// Shared memory, mapped for reading and writing. Clones share one mapping, which lasts until the last clone and the
/// last handle into it are dropped.
///
/// A new segment is zeroed and allocated in full, so a lack of memory shows at creation, not as a `SIGBUS` later.
///
/// ```
/// use shm_ring::Segment;
/// use std::sync::atomic::Ordering::Relaxed;
///
/// let (here, fd) = Segment::anonymous("counters", 4096)?;
/// let there = Segment::from_fd(&fd)?;
/// here.atomic_u64(64)?.store(7, Relaxed);
/// assert_eq!(there.atomic_u64(64)?.load(Relaxed), 7);
/// # Ok::<(), shm_ring::Error>(())
/// ```
#[derive(Clone)]
pub struct Segment {
    mapping: Mapping,
}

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
        Ok(Self { mapping: Mapping::new(map.map_err(|cause| system_error("mmap", cause))?) })
    }

    /// The size in bytes.
    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "no segment is empty")]
    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    /// The word at `offset`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::Misaligned`] unless `offset` is a multiple of 8.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, Error> {
        Ok(&self.atomic_u64_slice(offset, 1)?[0])
    }

    /// The `count` words from `offset` on: a buffer that needs no `unsafe`. Relaxed accesses are enough for one whose
    /// index travels through a ring.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::Misaligned`] unless `offset` is a multiple of 8.
    #[inline]
    pub fn atomic_u64_slice(&self, offset: usize, count: usize) -> Result<&[AtomicU64], Error> {
        self.mapping.words(offset, count)
    }

    /// The first byte, which is aligned to a page, for buffers of other types.
    ///
    /// A reference made from it is sound only while your protocol keeps every other process from writing those bytes.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    pub(crate) fn check_range(&self, offset: usize, len: usize) -> Result<(), Error> {
        self.mapping.check_range(offset, len)
    }

    pub(crate) fn view<T: Word>(&self, offset: usize) -> Result<View<T>, Error> {
        self.mapping.view(offset)
    }

    pub(crate) fn view_slice(&self, offset: usize, count: usize) -> Result<View<[AtomicU64]>, Error> {
        self.mapping.view_slice(offset, count)
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segment").field("len", &self.len()).finish_non_exhaustive()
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
