//! The Internet checksum.
//!
//! A ones' complement sum comes out the same in either byte order and at any word size, so words are added as they lie
//! in memory, 64 bits at a time, and folded to 16 at the end.

use net64_abi::memory::Memory;

use super::shape::{LONG_PAYLOAD, Shape};
use super::vector_sum;

/// A sum that has not been folded. It is zero only if all that was added is.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum(u64);

impl Sum {
    /// The sum of a few short fields, which cannot carry.
    #[inline(always)]
    pub(super) fn of<const N: usize>(fields: [u32; N]) -> Self {
        Self(fields.into_iter().map(u64::from).sum())
    }

    #[inline(always)]
    pub(super) fn plus<const N: usize>(self, words: [u64; N]) -> Self {
        let (sum, carry) = words.into_iter().fold((self.0, false), |(sum, carry), word| sum.carrying_add(word, carry));
        // The chain starts without a carry, so it cannot end with both a carry and all ones.
        Self(sum + u64::from(carry))
    }

    /// Adds `len` bytes of `frame` from the even position `start`, which must be 8 or more. `len` must suit `shape`.
    #[inline(always)]
    pub(super) fn plus_bytes(mut self, shape: Shape, frame: Memory<'_>, start: u32, len: u32) -> Option<Self> {
        let (bytes, _padding) = frame.split_at(start)?.1.split_at(len)?;
        if shape == Shape::Any && len >= LONG_PAYLOAD {
            self = self.plus([vector_sum::of_blocks(bytes)]);
        } else if let Some(block) = bytes.read::<[u64; 8]>(0) {
            self = self.plus(block);
        }
        if len.is_multiple_of(64) {
            return Some(self);
        }
        let (_blocks, mut rest) = bytes.split_at(len / 64 * 64)?;
        self = self.plus_next::<4>(&mut rest).plus_next::<2>(&mut rest).plus_next::<1>(&mut rest);
        // Under 8 bytes are left. They are the end of the last 8, and move to the front of that word.
        let last = u64::from_le(frame.read((start + len).checked_sub(8)?)?);
        Some(self.plus([(last >> 8 >> (56 - 8 * rest.len())).to_le()]))
    }

    /// Takes `N` words off the front of `bytes` and adds them, if there are so many.
    #[inline(always)]
    fn plus_next<const N: usize>(self, bytes: &mut Memory<'_>) -> Self {
        bytes.take().map_or(self, |words: [u64; N]| self.plus(words))
    }

    /// Whether the sum folds to all ones, as data does with its checksum. The data must not be all zeros.
    #[inline(always)]
    pub(super) fn verifies(self) -> bool {
        self.0.is_multiple_of(0xffff)
    }

    #[inline(always)]
    pub(super) fn fold(self) -> u16 {
        // Adding a word to itself with its halves swapped leaves their ones' complement sum in the upper half.
        fold_halves((self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32)
    }
}

/// Folds a sum that fits 32 bits to 16.
#[inline(always)]
pub(super) fn fold_halves(sum: u32) -> u16 {
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As RFC 1071 defines it.
    fn plain_sum(bytes: &[u8]) -> u16 {
        let words = bytes.chunks(2).map(|pair| u16::from_ne_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        words.fold(0, |sum: u16, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        })
    }

    #[test]
    fn every_length_at_any_alignment_sums_as_the_plain_way_does() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut words = [0; 300];
        let memory = Memory::from_words(&mut words);
        // Bytes near all ones make the longest runs of carries.
        for values in [0..=255, 255..=255, 254..=255, 0..=0] {
            let any = (0..=2048).map(|len| (len, Shape::Any));
            let short = (0..LONG_PAYLOAD).map(|len| (len, Shape::ShortIpv4));
            for (len, shape) in any.chain(short) {
                let bytes: Vec<u8> = (0..8 + len).map(|_| random.u8(values.clone())).collect();
                let frame = memory.slice(random.u32(..64), 8 + len).unwrap();
                frame.write_bytes(0, &bytes).unwrap();
                let sum = Sum::default().plus([frame.read(0).unwrap()]).plus_bytes(shape, frame, 8, len).unwrap();
                assert_eq!(sum.fold(), plain_sum(&bytes), "{len} bytes in {values:?}");
                assert_eq!(sum.verifies(), matches!(sum.fold(), 0 | 0xffff));
            }
        }
    }
}
