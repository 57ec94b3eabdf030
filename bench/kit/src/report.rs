//! Tables, and the list of targets that ends a report.

use std::fmt;

use crate::Summary;

/// The rule under a Markdown table's header has at least three dashes in each column.
const MIN_COLUMN_WIDTH: usize = 3;

/// What a figure has to be.
#[derive(Clone, Copy)]
pub enum Bound {
    /// The figure must be this value or more.
    AtLeast(f64),
    /// The figure must be this value or less.
    AtMost(f64),
}

impl Bound {
    fn admits(self, figure: f64) -> bool {
        match self {
            Self::AtLeast(least) => figure >= least,
            Self::AtMost(most) => figure <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::AtMost(most) => write!(f, "at most {most}"),
        }
    }
}

/// The targets that have been judged so far.
#[derive(Default)]
pub struct Targets {
    rows: Vec<Vec<String>>,
    missed: bool,
}

impl Targets {
    /// Judges the median of a figure.
    pub fn judge(&mut self, what: &str, figure: &Summary, bound: Bound) {
        let met = bound.admits(figure.median);
        self.missed |= !met;
        let verdict = if met { "met" } else { "MISSED" };
        self.rows.push(vec![what.to_owned(), figure.to_string(), bound.to_string(), verdict.to_owned()]);
    }

    pub(crate) fn are_met(&self) -> bool {
        !self.missed
    }

    pub(crate) fn print(&self) {
        if !self.rows.is_empty() {
            print_table(&["target", "figure", "bound", ""], &self.rows);
        }
    }
}

/// Prints a table in Markdown, with its columns lined up.
pub fn print_table(header: &[&str], rows: &[Vec<String>]) {
    let header: Vec<String> = header.iter().map(|&title| title.to_owned()).collect();
    let mut widths = vec![MIN_COLUMN_WIDTH; header.len()];
    for row in rows.iter().chain([&header]) {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();

    println!();
    for row in [&header, &rule].into_iter().chain(rows) {
        let cells: Vec<String> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:<width$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_miss_fails_the_run_and_so_does_a_figure_that_is_not_a_number() {
        for miss in [3.9, f64::NAN] {
            let mut targets = Targets::default();
            targets.judge("first", &Summary::of([4.0]), Bound::AtLeast(4.0));
            assert!(targets.are_met());
            targets.judge("second", &Summary::of([miss]), Bound::AtLeast(4.0));
            targets.judge("third", &Summary::of([1.0]), Bound::AtMost(1.0));
            assert!(!targets.are_met());
        }
    }
}
