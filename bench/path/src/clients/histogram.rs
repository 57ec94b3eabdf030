//! Round-trip times, as the clients counted them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::shared::PRECISION;

/// The count of each bucket that has any.
#[derive(Default, Serialize, Deserialize)]
pub struct Histogram(BTreeMap<u32, u64>);

impl Histogram {
    pub fn from_buckets(counts: &[u32]) -> Self {
        let mut histogram = Self::default();
        for (bucket, &count) in (0..).zip(counts) {
            if count > 0 {
                histogram.0.insert(bucket, count.into());
            }
        }
        histogram
    }

    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for (&bucket, count) in parts.into_iter().flat_map(|part| &part.0) {
            *sum.0.entry(bucket).or_default() += count;
        }
        sum
    }

    /// The microseconds within which this share of the round trips ended. Not a number if there were none.
    pub fn micros(&self, share: f64) -> f64 {
        let rank = share * self.0.values().sum::<u64>() as f64;
        let mut seen = 0;
        for (&bucket, count) in &self.0 {
            seen += count;
            if seen as f64 >= rank {
                return middle_of(bucket) / 1e3;
            }
        }
        f64::NAN
    }
}

/// The nanoseconds in the middle of a bucket.
fn middle_of(bucket: u32) -> f64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    (f64::from(bucket - (shift << PRECISION)) + 0.5) * f64::from(1 << shift)
}

#[cfg(test)]
mod tests {
    use super::super::shared::{BUCKETS, bucket};
    use super::*;

    #[test]
    fn any_time_comes_back_to_within_half_a_per_cent() {
        for nanos in std::iter::successors(Some(200_u32), |nanos| nanos.checked_add(nanos / 97)).chain([u32::MAX]) {
            assert!(bucket(nanos) < BUCKETS);
            assert!((middle_of(bucket(nanos) as u32) / f64::from(nanos) - 1.0).abs() < 0.005, "{nanos}");
        }
    }

    #[test]
    fn a_percentile_of_a_sum_counts_every_part() {
        let of = |nanos, count| Histogram([(bucket(nanos) as u32, count)].into());
        let sum = Histogram::sum(&[of(10_000, 50), of(10_000, 49), of(100_000, 1)]);
        assert_eq!([0.5, 0.99, 0.999].map(|share| sum.micros(share).round()), [10.0, 10.0, 100.0]);
    }
}
