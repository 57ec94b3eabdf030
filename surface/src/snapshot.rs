//! Comparing a description with its file in `snapshots/`.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::checkout;

/// The environment variable that makes [`compare`] rewrite the snapshot.
pub const BLESS: &str = "NET64_BLESS";

/// Fails unless the snapshot called `name` has exactly these lines, in any order.
pub fn compare(name: &str, lines: impl IntoIterator<Item = String>) -> Result<()> {
    let path = checkout().join(format!("surface/snapshots/{name}.txt"));
    let actual = BTreeSet::from_iter(lines);
    ensure!(!actual.is_empty(), "nothing was found for {}", path.display());

    if env::var_os(BLESS).is_some() {
        let text: String = actual.iter().map(|line| format!("{line}\n")).collect();
        fs::write(&path, text)?;
    }

    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let recorded: BTreeSet<String> = text.lines().map(String::from).collect();

    let mut changes = String::new();
    for line in recorded.difference(&actual) {
        writeln!(changes, "- {line}")?;
    }
    for line in actual.difference(&recorded) {
        writeln!(changes, "+ {line}")?;
    }
    ensure!(
        changes.is_empty(),
        "{} is out of date:\n{changes}If you mean that, run this again with {BLESS}=1",
        path.display()
    );
    Ok(())
}
