//! The Internet checksum.
//!
//! A ones' complement sum comes out the same in either byte order and at any word size, so words are added as they lie
//! in memory, 64 bits at a time, and folded to 16 at the end.

use net64_abi::memory::Memory;

use super::UDP;

/// A sum that has not been folded. The upper half collects the carries.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum(u128);

impl Sum {
    /// The part of UDP's pseudo-header that is not addresses.
    #[inline]
    pub(super) fn of_protocol_and_len(udp_len: [u8; 2]) -> Self {
        Self::default().plus(u32::from_ne_bytes([0, UDP, udp_len[0], udp_len[1]]))
    }

    #[inline]
    pub(super) fn plus(self, word: impl Into<u64>) -> Self {
        Self(self.0 + u128::from(word.into()))
    }

    #[inline]
    pub(super) fn plus_sum(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline]
    pub(super) fn plus_words<W: Into<u64>, const N: usize>(self, words: [W; N]) -> Self {
        words.into_iter().fold(self, Self::plus)
    }

    /// Adds bytes that start at an even position of the checksummed data.
    #[inline(always)]
    pub(super) fn plus_bytes(mut self, bytes: Memory<'_>) -> Self {
        let mut at = 0;
        while let Some(words) = bytes.read::<[u64; 8]>(at) {
            self = self.plus_words(words);
            at += 64;
        }
        while let Some(word) = bytes.read::<u64>(at) {
            self = self.plus(word);
            at += 8;
        }
        if at == bytes.len() {
            return self;
        }
        while let Some(word) = bytes.read::<u16>(at) {
            self = self.plus(word);
            at += 2;
        }
        self.plus(u16::from_ne_bytes([bytes.read(at).unwrap_or(0), 0]))
    }

    #[inline]
    pub(super) fn fold(self) -> u16 {
        let (sum, carry) = (self.0 as u64).overflowing_add((self.0 >> 64) as u64);
        let sum = sum + u64::from(carry);
        // Adding a word to itself with its halves swapped leaves their ones' complement sum in the upper half.
        let sum = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
        (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
    }
}
