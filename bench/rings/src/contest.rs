//! Contenders that do the same work in turns, and the table and verdicts that come of it.
//!
//! A hypervisor may move the two cores together or apart at any time, which changes every figure severalfold. So each
//! turn records where they were, and only turns with the same placement are compared.

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Run, Summary, Targets, core_distance, print_table};

/// A placement with fewer rounds to compare gets no verdict of its own: one disturbed round would decide it.
const MIN_ROUNDS: usize = 3;

/// One kind of work.
pub struct Contest {
    /// The name that selects the contest on the command line.
    pub name: String,
    /// The work and the unit of its figure.
    pub title: String,
    pub contenders: Vec<Contender>,
    pub comparisons: Vec<Comparison>,
}

/// One way of doing the work.
pub struct Contender {
    pub name: &'static str,
    /// Measures one turn.
    pub turn: fn(&Run) -> Result<Turn>,
}

/// The ratio of one contender's figure to another's. Without a bound, it is only reported.
pub struct Comparison {
    pub ours: &'static str,
    pub theirs: &'static str,
    pub bound: Option<Bound>,
}

/// One measurement.
#[derive(Clone, Copy)]
pub struct Turn {
    figure: f64,
    /// Where the cores were during the turn, or `None` if they moved.
    placement: Option<Placement>,
}

/// Where the two cores are, relative to each other.
#[derive(Clone, Copy, PartialEq)]
enum Placement {
    SharedCache,
    SeparateCaches,
}

impl Placement {
    const BOTH: [Self; 2] = [Self::SharedCache, Self::SeparateCaches];

    fn now(run: &Run) -> Result<Self> {
        // A disturbance can only lengthen a probe.
        let hand_off = core_distance::measure(run.cores)?.min(core_distance::measure(run.cores)?);
        Ok(if hand_off < core_distance::SHARED_CACHE { Self::SharedCache } else { Self::SeparateCaches })
    }

    fn name(self) -> &'static str {
        match self {
            Self::SharedCache => "shared cache",
            Self::SeparateCaches => "separate caches",
        }
    }
}

impl Turn {
    /// Takes the figure that `work` returns. The server core must be free before and after it.
    pub fn measure(run: &Run, work: impl FnOnce() -> Result<f64>) -> Result<Self> {
        let before = Placement::now(run)?;
        let figure = work()?;
        let after = Placement::now(run)?;
        Ok(Self { figure, placement: (after == before).then_some(before) })
    }
}

impl Contest {
    /// Runs every round, prints the table, and judges the comparisons that have a bound.
    pub fn run(&mut self, run: &Run, targets: &mut Targets) -> Result<()> {
        let turns = run.interleave(&mut self.contenders, |contender| {
            (contender.turn)(run).with_context(|| format!("{} failed in {}", contender.name, self.name))
        })?;
        let turns_of = |name: &str| {
            let index = self.contenders.iter().position(|contender| contender.name == name);
            index.map(|index| &turns[index]).with_context(|| format!("{name} is no contender in {}", self.name))
        };

        let mut rows = Vec::new();
        for (contender, turns) in self.contenders.iter().zip(&turns) {
            rows.push(row(contender.name, turns));
        }
        for Comparison { ours, theirs, bound } in &self.comparisons {
            let label = format!("{ours} / {theirs}");
            let ratios = ratios(turns_of(ours)?, turns_of(theirs)?);
            rows.push(row(&label, &ratios));
            if let Some(bound) = *bound {
                judge(targets, &format!("{}: {label}", self.name), &ratios, bound);
            }
        }

        print!("\n{}: {}\n", self.name, self.title);
        print_table(&["", Placement::SharedCache.name(), "rounds", Placement::SeparateCaches.name(), "rounds"], &rows);
        Ok(())
    }
}

/// Divides one contender's figures by another's, round by round. A ratio has a placement only if both of its turns had
/// that one.
fn ratios(ours: &[Turn], theirs: &[Turn]) -> Vec<Turn> {
    let ratio = |(ours, theirs): (&Turn, &Turn)| Turn {
        figure: ours.figure / theirs.figure,
        placement: if ours.placement == theirs.placement { ours.placement } else { None },
    };
    ours.iter().zip(theirs).map(ratio).collect()
}

fn figures_at(placement: Placement, turns: &[Turn]) -> Vec<f64> {
    turns.iter().filter(|turn| turn.placement == Some(placement)).map(|turn| turn.figure).collect()
}

/// A row of the table: for each placement, the summary of its turns and how many there were.
fn row(label: &str, turns: &[Turn]) -> Vec<String> {
    let mut cells = vec![label.to_owned()];
    for placement in Placement::BOTH {
        let figures = figures_at(placement, turns);
        let rounds = figures.len();
        cells.push(if rounds == 0 { String::new() } else { Summary::of(figures).to_string() });
        cells.push(rounds.to_string());
    }
    cells
}

/// Judges a comparison. The bound must hold at each placement that was seen often enough or, failing that, over all rounds.
fn judge(targets: &mut Targets, what: &str, ratios: &[Turn], bound: Bound) {
    let mut judged = false;
    for placement in Placement::BOTH {
        let figures = figures_at(placement, ratios);
        if figures.len() >= MIN_ROUNDS {
            targets.judge(&format!("{what}, {}", placement.name()), &Summary::of(figures), bound);
            judged = true;
        }
    }
    if !judged {
        targets.judge(&format!("{what}, all rounds"), &Summary::by(ratios, |ratio| ratio.figure), bound);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_compared_only_with_those_of_the_same_placement() {
        let near = Some(Placement::SharedCache);
        let far = Some(Placement::SeparateCaches);
        let turn = |figure, placement| Turn { figure, placement };
        let ours = [turn(2.0, near), turn(2.0, near), turn(9.0, far), turn(9.0, None)];
        let theirs = [turn(1.0, near), turn(3.0, far), turn(3.0, far), turn(1.0, None)];
        assert_eq!(row("ratio", &ratios(&ours, &theirs)), ["ratio", "2.00", "1", "3.00", "1"]);
    }
}
