//! Typed access to mapped memory.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use crate::Error;

/// A type that can lie in memory which other processes write.
///
/// # Safety
///
/// Every bit pattern must be a valid value, and every byte must be inside an atomic.
pub(crate) unsafe trait Word: Sync {}

// SAFETY: every bit pattern is a valid `AtomicU32`, and all four of its bytes are atomic.
unsafe impl Word for AtomicU32 {}
// SAFETY: every bit pattern is a valid `AtomicU64`, and all eight of its bytes are atomic.
unsafe impl Word for AtomicU64 {}

/// A readable and writable mapping, which lasts as long as any clone or `View` of it.
#[derive(Clone)]
pub(super) struct Mapping(Arc<MmapRaw>);

impl Mapping {
    pub(super) fn new(map: MmapRaw) -> Self {
        Self(Arc::new(map))
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    #[inline]
    pub(super) fn check_range(&self, offset: usize, len: usize) -> Result<(), Error> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(()),
            _ => Err(Error::OutOfBounds { offset, len, segment_len: self.len() }),
        }
    }

    #[inline]
    pub(super) fn words<T: Word>(&self, offset: usize, count: usize) -> Result<&[T], Error> {
        self.check_range(offset, count.saturating_mul(size_of::<T>()))?;
        let first = self.as_ptr().wrapping_add(offset).cast::<T>();
        if !first.is_aligned() {
            return Err(Error::Misaligned { offset, align: align_of::<T>() });
        }
        // SAFETY: the words are aligned and inside the mapping, which outlives the borrow. They are `Word`s, so they
        // stay valid whatever anybody writes. Views of two widths may overlap, which Rust's model leaves open, but so may
        // another process's accesses, and the hardware keeps each aligned one whole.
        Ok(unsafe { &*ptr::slice_from_raw_parts(first, count) })
    }

    pub(super) fn view<T: Word>(&self, offset: usize) -> Result<View<T>, Error> {
        Ok(View { target: NonNull::from(&self.words(offset, 1)?[0]), _mapping: self.clone() })
    }

    pub(super) fn view_slice<T: Word>(&self, offset: usize, count: usize) -> Result<View<[T]>, Error> {
        Ok(View { target: NonNull::from(self.words(offset, count)?), _mapping: self.clone() })
    }
}

/// A reference into a mapping that keeps the mapping alive. It is checked once, when it is made.
pub(crate) struct View<T: ?Sized> {
    target: NonNull<T>,
    _mapping: Mapping,
}

// SAFETY: a view is a `&T` and an `Arc`, and both can be sent when `T` is `Sync`.
unsafe impl<T: ?Sized + Sync> Send for View<T> {}
// SAFETY: a view is a `&T` and an `Arc`, and both can be shared when `T` is `Sync`.
unsafe impl<T: ?Sized + Sync> Sync for View<T> {}

impl<T: ?Sized> Deref for View<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `target` came from `Mapping::words` on the mapping that this view keeps alive, which never moves.
        unsafe { self.target.as_ref() }
    }
}

impl<T: ?Sized> Clone for View<T> {
    fn clone(&self) -> Self {
        Self { target: self.target, _mapping: self._mapping.clone() }
    }
}
