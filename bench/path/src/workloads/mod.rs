//! What the contenders are made to do, a file for each.

mod saturation;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::contenders::Contender;
use crate::cores::Cores;

/// Every workload. Each prints its own figures.
const ALL: &[fn(&Run) -> Result<Verdict>] = &[saturation::run];

/// What the user asked for.
pub struct Run {
    pub contenders: Vec<&'static Contender>,
    pub cores: Cores,
    pub net64: Option<PathBuf>,
    pub rounds: u32,
    pub round_time: Duration,
    pub sizes: Vec<u16>,
    pub flows: u16,
    pub window: u16,
    pub interrupted: Arc<AtomicBool>,
}

/// The worse verdict is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Every target that applied was met.
    Passed,
    Missed,
}

pub fn run_all(run: &Run) -> Result<Verdict> {
    ALL.iter().try_fold(Verdict::Passed, |verdict, workload| Ok(verdict.max(workload(run)?)))
}

impl Run {
    /// Has each of `entrants` take one turn in every round. Returns the results by entrant, then by round.
    fn interleave<E, T>(&self, entrants: &mut [E], mut turn: impl FnMut(&mut E) -> Result<T>) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<Vec<T>> = entrants.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds as usize {
            // Each round starts with another entrant, so that none always has the same place.
            for place in 0..entrants.len() {
                let index = (round + place) % entrants.len();
                results[index].push(turn(&mut entrants[index])?);
            }
        }
        Ok(results)
    }

    /// Sleeps, and fails if the user interrupts.
    fn sleep(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
            thread::sleep(left.min(Duration::from_millis(100)));
        }
        Ok(())
    }
}
