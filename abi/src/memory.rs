//! The router's view of the frame areas.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;
use core::ptr::NonNull;

use bytemuck::Pod;

/// A view of bytes that the kernel and other processes use too.
///
/// Values are copied in and out with their bounds checked, and no reference into the memory is ever made. A node that
/// touches a frame that is not its own changes the bytes that we read, and since any bytes are a valid [`Pod`], it
/// changes nothing else.
///
/// Like a slice of [`Cell`]s, a view can be copied and written through, and so it stays on its thread. Two threads could
/// otherwise write the same bytes at once:
///
/// ```compile_fail,E0277
/// let mut words = [0];
/// let memory = net64_abi::memory::Memory::from_words(&mut words);
/// std::thread::scope(|scope| {
///     scope.spawn(move || memory.write(0, 1_u8));
///     memory.write(0, 2_u8)
/// });
/// ```
///
/// Code that does give several threads a view must use `unsafe`, and say how they keep to different bytes.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    base: NonNull<u8>,
    len: u32,
    mapping: PhantomData<&'a [Cell<u8>]>,
}

impl<'a> Memory<'a> {
    /// A view of a mapping.
    ///
    /// # Safety
    ///
    /// `len` bytes at `base` must stay readable and writable for `'a`, and no Rust reference to them may exist. No other
    /// thread of this process may touch the same bytes at the same time as this one. The exception is bytes that another
    /// process may write at any moment anyway, as a node may its send area, and from which nothing is trusted.
    pub unsafe fn from_raw(base: NonNull<u8>, len: u32) -> Self {
        Self { base, len, mapping: PhantomData }
    }

    /// A view of ordinary memory, or of its first 4 GiB.
    pub fn from_words(words: &'a mut [u64]) -> Self {
        let len = u32::try_from(size_of_val(words)).unwrap_or(u32::MAX);
        Self { base: NonNull::from(words).cast(), len, mapping: PhantomData }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(self) -> u32 {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte, for handing to the kernel.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// The `len` bytes at `offset`, if they are all inside.
    #[inline]
    pub fn slice(self, offset: u32, len: u32) -> Option<Self> {
        if u64::from(offset) + u64::from(len) > u64::from(self.len) {
            return None;
        }
        // SAFETY: the offset is within the memory or at its end, as just checked.
        Some(Self { base: unsafe { self.base.add(offset as usize) }, len, mapping: PhantomData })
    }

    /// The first `len` bytes and the rest, if there are so many.
    #[inline]
    pub fn split_at(self, len: u32) -> Option<(Self, Self)> {
        let rest = self.len.checked_sub(len)?;
        // SAFETY: the offset is within the memory or at its end, as just checked.
        let middle = unsafe { self.base.add(len as usize) };
        Some((Self { len, ..self }, Self { base: middle, len: rest, ..self }))
    }

    /// Copies out the value at the start, and leaves what follows it. If there are too few bytes, it leaves them all.
    #[inline]
    pub fn take<T: Pod>(&mut self) -> Option<T> {
        let (value, rest) = self.split_at(size_of::<T>().try_into().ok()?)?;
        *self = rest;
        value.read(0)
    }

    /// Copies out the value at `offset`, which need not be aligned.
    #[inline]
    pub fn read<T: Pod>(self, offset: u32) -> Option<T> {
        let place = self.place::<T>(offset)?;
        // SAFETY: the place is in bounds, and any bytes are a valid `T`.
        Some(unsafe { place.read_unaligned() })
    }

    /// Copies out two aligned words that their owner may be changing. The compiler may not load them a second time, so
    /// what the caller checks is what the caller uses.
    #[inline]
    pub fn read_once(self, offset: u32) -> Option<[u64; 2]> {
        let words = self.base.cast::<u64>();
        // An offset that is not aligned becomes more than any index, so one comparison checks both.
        let index = offset.rotate_right(3);
        if !words.is_aligned() || index >= (self.len / 8).saturating_sub(1) {
            return None;
        }
        // SAFETY: this word and the next are in bounds and aligned, as just checked.
        Some([0, 1].map(|next| unsafe { words.as_ptr().wrapping_add(index as usize + next).read_volatile() }))
    }

    /// Copies `value` to `offset`, which need not be aligned. `None` if it does not fit.
    #[inline]
    #[must_use = "nothing is copied if the bytes are out of bounds"]
    pub fn write<T: Pod>(self, offset: u32, value: T) -> Option<()> {
        let place = self.place::<T>(offset)?;
        // SAFETY: the place is in bounds and writable, and no reference to it exists.
        unsafe { place.write_unaligned(value) };
        Some(())
    }

    /// Copies `bytes` to `offset`. `None` if they do not fit.
    #[must_use = "nothing is copied if the bytes are out of bounds"]
    pub fn write_bytes(self, offset: u32, bytes: &[u8]) -> Option<()> {
        let place = self.slice(offset, bytes.len().try_into().ok()?)?;
        // SAFETY: the place is in bounds, and `bytes` is a reference, so it lies elsewhere.
        unsafe { place.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(())
    }

    /// Copies all of `source`, which may be of another mapping, to `offset`. `None` if it does not fit.
    #[inline]
    #[must_use = "nothing is copied if the bytes are out of bounds"]
    pub fn write_memory(self, offset: u32, source: Memory<'_>) -> Option<()> {
        let place = self.slice(offset, source.len)?;
        // SAFETY: both ranges are in bounds, and no reference to either exists.
        unsafe { place.as_ptr().copy_from(source.as_ptr(), source.len as usize) };
        Some(())
    }

    /// Fills `bytes` from `offset`. `None` if there are too few.
    #[must_use = "nothing is copied if the bytes are out of bounds"]
    pub fn read_bytes(self, offset: u32, bytes: &mut [u8]) -> Option<()> {
        let place = self.slice(offset, bytes.len().try_into().ok()?)?;
        // SAFETY: the place is in bounds, and `bytes` is a reference, so it lies elsewhere.
        unsafe { place.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Some(())
    }

    /// Copies `len` bytes from one offset to another. `None` if either range does not fit.
    #[inline]
    #[must_use = "nothing is copied if the bytes are out of bounds"]
    pub fn copy(self, from: u32, to: u32, len: u32) -> Option<()> {
        self.write_memory(to, self.slice(from, len)?)
    }

    /// Starts fetching the cache line at `offset`, which may be anywhere.
    #[inline]
    pub fn prefetch(self, offset: u32) {
        prefetch(self.as_ptr().wrapping_add(offset as usize));
    }

    /// Starts fetching several cache lines in a row, from `offset` on.
    #[inline]
    pub fn prefetch_lines(self, offset: u32, lines: usize) {
        for line in 0..lines {
            prefetch(self.as_ptr().wrapping_add(offset as usize).wrapping_add(64 * line));
        }
    }

    #[inline]
    fn place<T>(self, offset: u32) -> Option<NonNull<T>> {
        Some(self.slice(offset, size_of::<T>().try_into().ok()?)?.base.cast())
    }
}

/// Starts fetching the cache line at `address`, where the CPU has a stable instruction for that.
#[inline]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 CPU has SSE.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault, and every 64-bit Arm CPU has this one.
    unsafe {
        core::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Starts fetching a cache line that is about to be written, and that another core may have.
#[inline]
pub fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: no address can make a prefetch fault. Every x86-64 processor runs or skips this one, but for Intel's of 2005
    // and before, which trap.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault, and every 64-bit Arm CPU has this one.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_reached_past_the_end() {
        let mut words = [0; 2];
        let memory = Memory::from_words(&mut words);
        assert_eq!(memory.write(12, 7_u32), Some(()));
        assert_eq!(memory.read::<u32>(12), Some(7));
        assert_eq!(memory.write(13, 7_u32), None);
        assert_eq!(memory.read::<u32>(u32::MAX), None);
        assert!(memory.read_once(0).is_some() && (1..=16).all(|offset| memory.read_once(offset).is_none()));
        assert_eq!(Memory::from_words(&mut [0; 8]).read_once(4), None, "not aligned");
        assert!(memory.slice(8, u32::MAX).is_none() && memory.split_at(17).is_none());
        let mut rest = memory;
        assert_eq!((rest.take::<[u32; 3]>(), rest.take::<u64>(), rest.take::<u32>()), (Some([0; 3]), None, Some(7)));
        assert!(rest.is_empty());
        assert_eq!(memory.slice(4, 4).and_then(|part| part.read::<u64>(0)), None);
    }
}
