//! Sums long payloads with NEON on Arm, and with AVX2 where an x86 CPU turns out to have it.

#![allow(unsafe_code)]

use net64_abi::memory::Memory;

/// The sum of all 32-bit words in the whole 64-byte blocks of `bytes`.
#[inline(never)]
pub(super) fn of_blocks(bytes: Memory<'_>) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has the feature, as just checked.
        return unsafe { with_avx2(bytes) };
    }
    #[cfg(target_arch = "aarch64")]
    if cfg!(target_feature = "neon") {
        // SAFETY: the whole program is built for CPUs with the feature.
        return unsafe { with_neon(bytes) };
    }
    portably(bytes)
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn with_neon(mut bytes: Memory<'_>) -> u64 {
    use std::arch::aarch64::{uint32x4_t, vaddvq_u64, vdupq_n_u64, vpadalq_u32};

    // Each instruction adds pairs of words to 64-bit sums. There are four sums, so that none waits for the one before.
    let mut sums = [vdupq_n_u64(0); 4];
    while let Some(block) = bytes.take::<[u32; 16]>() {
        for (sum, words) in sums.iter_mut().zip(bytemuck::cast::<_, [uint32x4_t; 4]>(block)) {
            *sum = vpadalq_u32(*sum, words);
        }
    }
    sums.into_iter().map(|sum| vaddvq_u64(sum)).sum()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(mut bytes: Memory<'_>) -> u64 {
    use std::arch::x86_64::{
        __m256i, _mm256_add_epi64 as add, _mm256_setzero_si256 as zero, _mm256_srli_epi64 as shift,
    };

    // The 64-bit words are summed whole, which may wrap, and their high halves are summed apart.
    let mut wholes = zero();
    let mut highs = zero();
    while let Some(block) = bytes.take::<[u64; 8]>() {
        let [first, second]: [__m256i; 2] = bytemuck::cast(block);
        wholes = add(wholes, add(first, second));
        highs = add(highs, add(shift::<32>(first), shift::<32>(second)));
    }
    let wholes = bytemuck::cast::<_, [u64; 4]>(wholes).into_iter().fold(0, u64::wrapping_add);
    let highs: u64 = bytemuck::cast::<_, [u64; 4]>(highs).into_iter().sum();
    // What the wholes lost by wrapping was all in their high halves.
    wholes.wrapping_sub(highs << 32) + highs
}

/// Sums without intrinsics. The compiler still uses vectors, as wide as every CPU of the target has.
fn portably(mut bytes: Memory<'_>) -> u64 {
    let mut sum = 0;
    while let Some(block) = bytes.take::<[u32; 16]>() {
        sum += block.into_iter().map(u64::from).sum::<u64>();
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_way_and_the_portable_one_both_add_every_word() {
        let mut random = fastrand::Rng::with_seed(4);
        for blocks in 0..=256 {
            let least = if blocks % 2 == 0 { 0 } else { u64::MAX - 1 };
            let mut words: Vec<u64> = (0..8 * blocks).map(|_| random.u64(least..)).collect();
            let expected: u64 = bytemuck::cast_slice::<_, u32>(&words).iter().map(|&word| u64::from(word)).sum();
            let bytes = Memory::from_words(&mut words);
            assert_eq!([of_blocks(bytes), portably(bytes)], [expected; 2]);
        }
    }
}
