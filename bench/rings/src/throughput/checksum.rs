//! The proof that what went into a queue came out.

use std::ops::Add;

/// How many values there were, and their wrapping sum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checksum {
    pub count: u64,
    sum: u32,
}

impl Checksum {
    /// The checksum of the numbers from zero up to `count`. A producer that sends those has nothing to add up as it goes.
    pub fn of_first(count: u64) -> Self {
        Self { count, sum: (u128::from(count) * u128::from(count.saturating_sub(1)) / 2) as u32 }
    }

    #[inline]
    pub fn record(&mut self, values: &[u32]) {
        self.count += values.len() as u64;
        self.sum = values.iter().fold(self.sum, |sum, &value| sum.wrapping_add(value));
    }
}

impl Add for Checksum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, sum: self.sum.wrapping_add(other.sum) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_repeated_or_changed_value_is_noticed() {
        let agrees = |values: &[u32]| {
            let mut checksum = Checksum::default();
            checksum.record(values);
            checksum == Checksum::of_first(4)
        };
        assert!(agrees(&[0, 1, 2, 3]));
        assert!(!agrees(&[1, 2, 3]));
        assert!(!agrees(&[0, 0, 1, 2, 3]));
        assert!(!agrees(&[0, 1, 1, 3]));
    }
}
