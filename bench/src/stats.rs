//! Summaries that one disturbed round cannot move.

/// The median of some samples, and the range that holds the middle half of them.
#[derive(Debug, PartialEq)]
pub struct Summary {
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
}

impl Summary {
    /// There must be at least one sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let position = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
            below + (above - below) * position.fract()
        };
        Self { lower_quartile: quantile(0.25), median: quantile(0.5), upper_quartile: quantile(0.75) }
    }

    /// As in `2.50 (1.75-3.25)`.
    pub fn show(&self, decimals: usize) -> String {
        let Self { lower_quartile, median, upper_quartile } = self;
        format!("{median:.decimals$} ({lower_quartile:.decimals$}-{upper_quartile:.decimals$})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_fall_between_samples_and_ignore_an_outlier() {
        assert_eq!(Summary::of([4.0, 1.0, 3.0, 2.0]).show(2), "2.50 (1.75-3.25)");
        assert_eq!(Summary::of([1.0, 2.0, 3.0, 4.0, 1e9]).show(0), "3 (2-4)");
        assert_eq!(Summary::of([7.0]).show(0), "7 (7-7)");
    }
}
