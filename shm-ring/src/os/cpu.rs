//! Two instructions that make pushes faster on x86-64. Other processors do without: see `plain_cpu.rs`.

#![allow(unsafe_code)]

use std::arch::asm;
use std::sync::atomic::{AtomicU64, Ordering};

/// Asks for the cache line of `word`, ready for writing, and does not wait for it.
#[inline]
pub(crate) fn prefetch_for_write(word: &AtomicU64) {
    // SAFETY: a prefetch changes nothing that a program can see. Every x86-64 processor runs or skips this one, but for
    // Intel's of 2005 and before, which trap.
    unsafe { asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags)) }
}

/// Two adjacent words that one instruction can exchange. Only [`pairs`] makes them.
#[repr(C, align(16))]
pub(crate) struct Pair([AtomicU64; 2]);

/// Groups `words` into pairs, from the first word on. Returns no pairs if that word is not aligned for one, or if the
/// processor lacks `cmpxchg16b`.
#[inline]
pub(crate) fn pairs(words: &[AtomicU64]) -> &[Pair] {
    // SAFETY: a `Pair` is two `AtomicU64`s with no padding, so any two aligned words are a valid one.
    match unsafe { words.align_to() } {
        ([], pairs, _) if is_x86_feature_detected!("cmpxchg16b") => pairs,
        _ => &[],
    }
}

impl Pair {
    /// Reads the words one after the other.
    #[inline]
    pub(crate) fn load(&self) -> [u64; 2] {
        self.0.each_ref().map(|word| word.load(Ordering::Relaxed))
    }

    /// Does two compare-and-swaps that release, or neither, in the time of one. Says whether it did.
    #[inline]
    pub(crate) fn exchange(&self, old: [u64; 2], new: [u64; 2]) -> bool {
        let exchanged: u64;
        // SAFETY: the instruction exists, and its operand is aligned and made of atomics. To other threads it is two
        // 64-bit exchanges with nothing in between, which the intrinsic, as an access of another size, would not be to the
        // compiler. `rbx` cannot be an operand, so it is put back; the other registers are named, so that none is `rbx`.
        unsafe {
            asm!(
                "xchg rsi, rbx",
                "lock cmpxchg16b [rdi]",
                "mov rbx, rsi",
                "sete cl",
                in("rdi") self,
                inout("rax") old[0] => _,
                inout("rdx") old[1] => _,
                inout("rsi") new[0] => _,
                inout("rcx") new[1] => exchanged,
                options(nostack),
            );
        }
        exchanged as u8 != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_changes_only_if_both_words_are_as_expected() {
        let pair = Pair([1, 2].map(AtomicU64::new));
        let [pair] = pairs(&pair.0) else { panic!("this test needs a processor with cmpxchg16b") };
        assert!(!pair.exchange([1, 0], [3, 4]) && !pair.exchange([0, 2], [3, 4]));
        assert!(pair.exchange([1, 2], [3, 4]));
        assert_eq!(pair.load(), [3, 4]);
        assert!(pairs(&pair.0[1..]).is_empty());
    }
}
