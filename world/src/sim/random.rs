//! Random numbers that a client can work out for itself, and so predict with.

use glam::DVec3;

/// A stream of numbers that depends only on the world's seed and on what the stream is for, so there is no state to
/// send or to rewind. It is not fit for secrets.
#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, purpose: &[u64]) -> Self {
        Self(purpose.iter().fold(seed, |state, &word| Self(state ^ word).bits()))
    }

    /// Returns the next 64 bits, by SplitMix64. That is spelt out here because saved worlds and journals depend on it.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Returns a number from -1 to 1.
    #[inline]
    pub fn signed(&mut self) -> f64 {
        f64::from(self.bits() as i32) / f64::from(i32::MAX)
    }

    /// Returns a vector whose components are each from -1 to 1.
    pub fn in_cube(&mut self) -> DVec3 {
        DVec3::new(self.signed(), self.signed(), self.signed())
    }
}
