//! `cpu` for other processors, and for the models: only 64-bit Arm prefetches, and words are exchanged one at a time.

use crate::os::AtomicU64;

#[inline]
#[allow(unsafe_code)]
pub(crate) fn prefetch_for_write(_word: &AtomicU64) {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault and changes no memory, and every 64-bit Arm CPU has this one.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _word, options(nostack, readonly, preserves_flags));
    }
}

/// A pair of words that one instruction can exchange. Without such an instruction, the type has no values.
pub(crate) enum Pair {}

#[inline]
pub(crate) fn pairs(_words: &[AtomicU64]) -> &[Pair] {
    &[]
}

impl Pair {
    pub(crate) fn load(&self) -> [u64; 2] {
        match *self {}
    }

    pub(crate) fn exchange(&self, _old: [u64; 2], _new: [u64; 2]) -> bool {
        match *self {}
    }
}
