//! Memory for the tables that packets reach at random.

#![allow(unsafe_code)]

use bytemuck::Zeroable;
use rustix::mm::Advice;

const PAGE: usize = 64 << 10;

/// A zeroed table, on huge pages as far as the kernel gives them. On small pages nearly every lookup misses the TLB,
/// even with few sessions, and a prefetch does not hide that.
pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Box<[T]> {
    let mut table = Vec::with_capacity(len);
    let room = table.spare_capacity_mut();
    let start = room.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(PAGE);
    let whole_pages = size_of_val(room).saturating_sub(skipped) / PAGE * PAGE;
    // SAFETY: the range lies within the vector, and this advice changes neither its contents nor its access.
    _ = unsafe { rustix::mm::madvise(start.wrapping_add(skipped).cast(), whole_pages, Advice::LinuxHugepage) };
    table.resize_with(len, T::zeroed);
    table.into_boxed_slice()
}
