//! Sums long payloads with the widest vectors that the CPU turns out to have.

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
    in_lanes(bytes)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(bytes: Memory<'_>) -> u64 {
    in_lanes(bytes)
}

/// Written so that the compiler makes vectors of it, for whichever features its caller has.
#[inline(always)]
fn in_lanes(mut bytes: Memory<'_>) -> u64 {
    let (mut wholes, mut highs) = ([0_u64; 8], [0_u64; 8]);
    while let Some(block) = bytes.take::<[u64; 8]>() {
        for lane in 0..8 {
            wholes[lane] = wholes[lane].wrapping_add(block[lane]);
            highs[lane] += block[lane] >> 32;
        }
    }
    let (wholes, highs) = (wholes.into_iter().fold(0, u64::wrapping_add), highs.into_iter().sum::<u64>());
    // What the wholes lost by wrapping was all in the high halves.
    wholes.wrapping_sub(highs << 32) + highs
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
            assert_eq!([of_blocks(bytes), in_lanes(bytes)], [expected; 2]);
        }
    }
}
