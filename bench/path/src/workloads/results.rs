//! What each contender's turns gave, and the comparisons between them.

use anyhow::Result;
use net64_bench_kit::{Run, Summary};

use crate::charts::Bar;
use crate::contenders::Contender;
use crate::runner::Runner;

/// The samples of one contender, in the order of the rounds.
pub struct Series<T> {
    pub name: &'static str,
    pub samples: Vec<T>,
}

/// The samples of every contender in one comparison.
pub struct Results<T>(Vec<Series<T>>);

impl<T> Results<T> {
    /// Has the runners take turns in every round, and prints what their routers say of it.
    pub fn measure(
        run: &Run,
        runners: &mut [Runner<'_>],
        turn: impl FnMut(&mut Runner<'_>) -> Result<T>,
    ) -> Result<Self> {
        let all_samples = run.interleave(runners, turn)?;
        let mut series = Vec::new();
        for (runner, samples) in runners.iter().zip(all_samples) {
            let name = runner.contender.name;
            if let Some(summary) = runner.router_summary() {
                println!("{name}: {summary}");
            }
            series.push(Series { name, samples });
        }
        Ok(Self(series))
    }

    /// Has each runner take a single turn.
    pub fn measure_once(
        runners: &mut [Runner<'_>],
        mut turn: impl FnMut(&mut Runner<'_>) -> Result<T>,
    ) -> Result<Self> {
        let mut series = Vec::new();
        for runner in runners {
            series.push(Series { name: runner.contender.name, samples: vec![turn(runner)?] });
        }
        Ok(Self(series))
    }

    /// Every contender's samples, in the order of the runners.
    pub fn series(&self) -> &[Series<T>] {
        &self.0
    }

    /// The samples of `contender`, if it took part.
    pub fn of(&self, contender: &Contender) -> Option<&[T]> {
        let series = self.0.iter().find(|series| series.name == contender.name)?;
        Some(&series.samples)
    }

    /// The one of `contenders` whose median `cost` is least, if any of them took part.
    pub fn best(&self, contenders: &'static [Contender], cost: impl Fn(&T) -> f64) -> Option<&'static Contender> {
        let with_cost = |contender| Some((contender, Summary::by(self.of(contender)?, &cost).median));
        let (best, _) = contenders.iter().filter_map(with_cost).min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        Some(best)
    }

    /// The ratio of one contender's figure to another's, round by round, if both took part.
    pub fn ratio(&self, ours: &Contender, theirs: &Contender, figure: impl Fn(&T) -> f64) -> Option<Summary> {
        Some(Summary::ratio(self.of(ours)?, self.of(theirs)?, figure))
    }

    /// A bar of a chart for each contender.
    pub fn bars(&self, figure: impl Fn(&T) -> f64) -> Vec<Bar> {
        self.0.iter().map(|series| Bar { name: series.name, figure: Summary::by(&series.samples, &figure) }).collect()
    }
}
