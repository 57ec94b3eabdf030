//! Contenders that do the same work in turns, and the table and verdicts that come of it.
//!
//! A hypervisor may move the two cores together or apart at any time, which changes every figure severalfold. So each
//! turn records where they were, and only turns with the same placement are compared.

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Run, Summary, Targets, hand_off, print_table};

/// A placement with fewer rounds to compare gets no verdict of its own: one disturbed round would decide it.
const FEWEST_ROUNDS: usize = 3;

/// One kind of work.
pub struct Contest {
    /// What selects it on the command line.
    pub name: String,
    /// The work and the unit of its figure.
    pub title: String,
    pub contenders: Vec<Contender>,
    pub comparisons: Vec<Comparison>,
}

/// One way of doing the work.
pub struct Contender {
    pub name: &'static str,
    pub turn: fn(&Run) -> Result<Turn>,
}

/// One contender's figure over another's. Without a bound, it is only reported.
pub struct Comparison {
    pub ours: &'static str,
    pub theirs: &'static str,
    pub bound: Option<Bound>,
}

/// One measurement.
#[derive(Clone, Copy)]
pub struct Turn {
    figure: f64,
    /// `None` if the cores moved meanwhile.
    placement: Option<Placement>,
}

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Near,
    Far,
}

impl Placement {
    const BOTH: [Self; 2] = [Self::Near, Self::Far];

    fn now(run: &Run) -> Result<Self> {
        // A disturbance can only lengthen a probe.
        let hand_off = hand_off::measure(run.cores)?.min(hand_off::measure(run.cores)?);
        Ok(if hand_off < hand_off::SHARED_CACHE { Self::Near } else { Self::Far })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Near => "shared cache",
            Self::Far => "separate caches",
        }
    }
}

impl Turn {
    /// Takes the figure that `work` returns. The server core must be free before and after it.
    pub fn measure(run: &Run, work: impl FnOnce() -> Result<f64>) -> Result<Self> {
        let before = Placement::now(run)?;
        let figure = work()?;
        Ok(Self { figure, placement: (Placement::now(run)? == before).then_some(before) })
    }
}

impl Contest {
    /// Runs every round, prints the table, and judges the comparisons that have a bound.
    pub fn hold(&mut self, run: &Run, targets: &mut Targets) -> Result<()> {
        let turns = run.interleave(&mut self.contenders, |contender| {
            (contender.turn)(run).with_context(|| format!("{} failed in {}", contender.name, self.name))
        })?;
        let turns_of = |name: &str| {
            let index = self.contenders.iter().position(|contender| contender.name == name);
            index.map(|index| &turns[index]).with_context(|| format!("{name} is no contender in {}", self.name))
        };

        let mut rows = Vec::from_iter(self.contenders.iter().zip(&turns).map(|(one, turns)| row(one.name, turns)));
        for Comparison { ours, theirs, bound } in &self.comparisons {
            let (label, ratios) = (format!("{ours} / {theirs}"), ratios(turns_of(ours)?, turns_of(theirs)?));
            rows.push(row(&label, &ratios));
            if let Some(bound) = *bound {
                judge(targets, &format!("{}: {label}", self.name), &ratios, bound);
            }
        }
        print!("\n{}: {}\n", self.name, self.title);
        print_table(&["", Placement::Near.name(), "rounds", Placement::Far.name(), "rounds"], &rows);
        Ok(())
    }
}

/// Round by round. A ratio has a placement only if both of its turns had that one.
fn ratios(ours: &[Turn], theirs: &[Turn]) -> Vec<Turn> {
    let ratio = |(ours, theirs): (&Turn, &Turn)| Turn {
        figure: ours.figure / theirs.figure,
        placement: ours.placement.filter(|_| ours.placement == theirs.placement),
    };
    ours.iter().zip(theirs).map(ratio).collect()
}

fn figures_at(placement: Placement, turns: &[Turn]) -> Vec<f64> {
    turns.iter().filter(|turn| turn.placement == Some(placement)).map(|turn| turn.figure).collect()
}

fn row(label: &str, turns: &[Turn]) -> Vec<String> {
    let mut cells = vec![label.to_owned()];
    for placement in Placement::BOTH {
        let figures = figures_at(placement, turns);
        let rounds = figures.len();
        cells.extend([if rounds == 0 { String::new() } else { Summary::of(figures).to_string() }, rounds.to_string()]);
    }
    cells
}

/// The bound must hold at each placement that was seen often enough or, failing that, over all rounds.
fn judge(targets: &mut Targets, what: &str, ratios: &[Turn], bound: Bound) {
    let mut judged = false;
    for placement in Placement::BOTH {
        let figures = figures_at(placement, ratios);
        if figures.len() >= FEWEST_ROUNDS {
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
        let (near, far) = (Some(Placement::Near), Some(Placement::Far));
        let turn = |(figure, placement)| Turn { figure, placement };
        let ours = [(2.0, near), (2.0, near), (9.0, far), (9.0, None)].map(turn);
        let theirs = [(1.0, near), (3.0, far), (3.0, far), (1.0, None)].map(turn);
        assert_eq!(row("ratio", &ratios(&ours, &theirs)), ["ratio", "2.00", "1", "3.00", "1"]);
    }
}
