//! Memory for the tables that packets reach at random.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use bytemuck::Zeroable;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// A zeroed table, whose pages take memory only once they are used.
///
/// They are huge pages as far as the kernel gives them. On small pages nearly every lookup misses the TLB, even with few
/// sessions, and a prefetch does not hide that.
pub(crate) struct Pages<T>(NonNull<[T]>);

// SAFETY: a `Pages` owns its elements, as a box does, so sending it sends only them.
unsafe impl<T: Send> Send for Pages<T> {}
// SAFETY: a shared `Pages` gives out only shared references to its elements.
unsafe impl<T: Sync> Sync for Pages<T> {}

impl<T: Zeroable> Pages<T> {
    /// Maps a table of `len` elements, which must not be zero.
    pub(crate) fn zeroed(len: usize) -> Self {
        const { assert!(align_of::<T>() <= 4096 && !std::mem::needs_drop::<T>()) };
        let layout = Layout::array::<T>(len).expect("a table's length is within the range of its setting");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), layout.size(), access, MapFlags::PRIVATE) };
        let Some(start) = start.ok().and_then(NonNull::new) else { handle_alloc_error(layout) };
        // SAFETY: the range is that mapping, and this advice changes neither its contents nor its access.
        _ = unsafe { mm::madvise(start.as_ptr(), layout.size(), Advice::LinuxHugepage) };
        Self(NonNull::slice_from_raw_parts(start.cast(), len))
    }
}

impl<T> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and lasts as long as `self`, and its zeros were valid elements.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the mapping is aligned, lasts as long as `self` and holds valid elements, and `self` is the only way to it.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Pages<T> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it is left.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len() * size_of::<T>()) };
    }
}
