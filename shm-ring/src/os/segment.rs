//! Mapped memory, as the rings and their users reach it.

use std::fmt;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapMut, MmapRaw};

use super::mapping::{Mapping, View, Word};
use crate::Error;

/// Shared memory, mapped for reading and writing. Clones share one mapping, which lasts until the last clone and the
/// last handle into it are dropped.
///
/// A new segment is zeroed. One that other processes can map is allocated in full, so a lack of memory shows at creation,
/// not as a `SIGBUS` later.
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
    pub(super) fn new(map: MmapRaw) -> Self {
        Self { mapping: Mapping::new(map) }
    }

    /// Creates a segment for the threads of this process alone, whose pages take memory only once they are used. It is the
    /// only kind that systems other than Linux have.
    ///
    /// # Errors
    ///
    /// [`Error::ZeroLength`] or [`Error::System`].
    pub fn private(len: usize) -> Result<Self, Error> {
        if len == 0 {
            return Err(Error::ZeroLength);
        }
        let advice = "ask for less, or raise this process's memory limits";
        let map = MmapMut::map_anon(len).map_err(|cause| Error::System { call: "mmap", cause, advice })?;
        Ok(Self::new(map.into()))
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
