//! One run of a benchmark program, from its options to its exit code.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::cores::{self, Cores};
use crate::{Targets, hardware};

/// The flags that every benchmark takes.
#[derive(clap::Args)]
pub struct Options {
    /// How many times each contender is measured
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// The length of one measurement
    #[arg(long, value_name = "MS", default_value_t = 150, value_parser = value_parser!(u64).range(10..=600_000))]
    round_ms: u64,
    /// The core for the servers [default: the last one allowed]
    #[arg(long, value_name = "N")]
    server_core: Option<usize>,
    /// The core for the clients [default: the nearest that shares no physical core with the servers]
    #[arg(long, value_name = "N")]
    client_core: Option<usize>,
    /// Run both sides on core 0, as a guest that counts instructions must
    #[arg(long, hide = true)]
    one_core: bool,
}

/// What the user asked for.
pub struct Run {
    /// The cores of the two sides. The harness itself runs on the client core.
    pub cores: Cores,
    /// How many turns each contender gets.
    pub rounds: u32,
    /// The length of a turn.
    pub round_time: Duration,
    interrupted: Arc<AtomicBool>,
}

impl Options {
    /// Runs `benchmark`, lists its targets, and fails if it did or if any was missed.
    pub fn run(&self, benchmark: impl FnOnce(&Run, &mut Targets) -> Result<()>) -> ExitCode {
        let mut targets = Targets::default();
        let outcome = self.start().and_then(|run| benchmark(&run, &mut targets));
        targets.print();
        match outcome {
            Ok(()) if targets.are_met() => ExitCode::SUCCESS,
            Ok(()) => ExitCode::FAILURE,
            Err(error) => {
                eprintln!("benchmark: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    fn start(&self) -> Result<Run> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&interrupted)).context("cannot set a signal handler")?;
        }

        let cores = if self.one_core {
            Cores { server: 0, client: 0 }
        } else {
            Cores::choose(self.server_core, self.client_core)?
        };
        let rounds = self.rounds;
        let round_time = Duration::from_millis(self.round_ms);

        println!("{}; cores {} and {}", hardware::describe(), cores.server, cores.client);
        println!("Medians of {rounds} interleaved rounds of {round_time:?}, with the middle half in brackets");
        if cores.are_siblings() && !self.one_core {
            println!("Note: the two cores are threads of one physical core, so each slows the other down");
        }

        cores::pin(None, cores.client)?;
        Ok(Run { cores, rounds, round_time, interrupted })
    }
}

impl Run {
    /// Has each of `contenders` take one turn in every round. Returns the results by contender, then by round.
    pub fn interleave<E, T>(
        &self,
        contenders: &mut [E],
        mut turn: impl FnMut(&mut E) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds as usize {
            // Each round starts with another contender, so that none always has the same place.
            for place in 0..contenders.len() {
                self.check_interrupt()?;
                let index = (round + place) % contenders.len();
                results[index].push(turn(&mut contenders[index])?);
            }
        }
        Ok(results)
    }

    /// Sleeps, and fails if the user interrupts.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            self.check_interrupt()?;
            thread::sleep(left.min(Duration::from_millis(100)));
        }
        Ok(())
    }

    /// Fails if the user has interrupted.
    pub fn check_interrupt(&self) -> Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }
}
