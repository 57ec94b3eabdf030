//! Memory for the tables that packets reach at random.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Zeroable;
use memmap2::{MmapMut, MmapRaw};

/// A zeroed table, whose pages take memory only once they are used.
///
/// They are huge pages as far as the kernel gives them. On small pages nearly every lookup misses the TLB, even with few
/// sessions, and a prefetch does not hide that.
pub(crate) struct Pages<T> {
    elements: NonNull<[T]>,
    _mapping: MmapRaw,
}

// SAFETY: a `Pages` owns its elements, as a box does, so sending it sends only them.
unsafe impl<T: Send> Send for Pages<T> {}
// SAFETY: a shared `Pages` gives out only shared references to its elements.
unsafe impl<T: Sync> Sync for Pages<T> {}

impl<T: Zeroable> Pages<T> {
    /// Maps a table of `len` elements, which must not be zero.
    pub(crate) fn zeroed(len: usize) -> Self {
        const { assert!(align_of::<T>() <= 4096 && !std::mem::needs_drop::<T>()) };
        let layout = Layout::array::<T>(len).expect("a table's length is within the range of its setting");
        let Ok(mapping) = MmapMut::map_anon(layout.size()).map(MmapRaw::from) else { handle_alloc_error(layout) };
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let start = NonNull::new(mapping.as_mut_ptr()).expect("a mapping is never at address zero");
        Self { elements: NonNull::slice_from_raw_parts(start.cast(), len), _mapping: mapping }
    }
}

impl<T> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and lasts as long as `self`, and its zeros were valid elements.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the mapping is aligned, lasts as long as `self` and holds valid elements, and `self` is the only way to it.
        unsafe { self.elements.as_mut() }
    }
}
