//! Summaries that one disturbed round cannot move.

use std::fmt;

/// The median of some samples, and the range that holds the middle half of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// A quarter of the samples are below this value.
    pub lower_quartile: f64,
    /// Half of the samples are below this value.
    pub median: f64,
    /// A quarter of the samples are above this value.
    pub upper_quartile: f64,
}

impl Summary {
    /// Summarises `samples`, of which there must be at least one.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let position = share * (sorted.len() - 1) as f64;
            let below = sorted[position.floor() as usize];
            let above = sorted[position.ceil() as usize];
            below + (above - below) * position.fract()
        };
        Self { lower_quartile: quantile(0.25), median: quantile(0.5), upper_quartile: quantile(0.75) }
    }

    /// Summarises one figure of each of a contender's turns.
    pub fn by<T>(turns: &[T], figure: impl Fn(&T) -> f64) -> Self {
        Self::of(turns.iter().map(figure))
    }

    /// Summarises the ratios of one contender's figure to another's, taken round by round.
    pub fn ratio<T>(ours: &[T], theirs: &[T], figure: impl Fn(&T) -> f64) -> Self {
        Self::of(ours.iter().zip(theirs).map(|(ours, theirs)| figure(ours) / figure(theirs)))
    }
}

/// A summary prints as `2.50 (1.75-3.25)`, to three significant digits of the median. Without a spread, the median
/// stands alone.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lower_quartile, median, upper_quartile } = *self;
        let decimals = if median == 0.0 { 0 } else { (2.0 - median.abs().log10().floor()).clamp(0.0, 3.0) as usize };
        write!(f, "{median:.decimals$}")?;
        if lower_quartile != upper_quartile {
            write!(f, " ({lower_quartile:.decimals$}-{upper_quartile:.decimals$})")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_fall_between_samples_and_ignore_an_outlier() {
        assert_eq!(Summary::of([4.0, 1.0, 3.0, 2.0]).to_string(), "2.50 (1.75-3.25)");
        assert_eq!(Summary::of([100.0, 200.0, 300.0, 400.0, 1e9]).to_string(), "300 (200-400)");
        assert_eq!(Summary::of([7.0]).to_string(), "7.00");
    }

    #[test]
    fn a_ratio_is_taken_within_each_round() {
        assert_eq!(Summary::ratio(&[2.0, 20.0, 9.0], &[1.0, 10.0, 1.0], |&figure| figure).median, 2.0);
    }
}
