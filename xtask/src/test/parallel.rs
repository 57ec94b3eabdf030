//! Runs the workspace's test programs several at a time.
//!
//! `cargo test` runs them one after another, each with as many threads as there are cores. Most end-to-end tests spend
//! their time waiting, for a lease, a time-out or a scrape, so that leaves a small machine mostly idle.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::SUDO_RUNNER;
use crate::announce;

/// How many test programs run at once. With many more, tests would be starved for long enough to miss their time-outs.
const PROGRAMS_AT_ONCE: usize = 3;

/// The fewest tests that one program runs at once, however few cores there are.
const MIN_TEST_THREADS: usize = 4;

/// The test targets that take longest. They are started first, so that none is left running alone at the end.
const SLOWEST: [&str; 8] = ["router", "differential", "exec", "cluster", "ring", "world", "operating", "sdk"];

/// A test program, or cargo running the doctests.
struct Job {
    title: String,
    command: Command,
}

struct Outcome {
    title: String,
    passed: bool,
    time: Duration,
    /// All that the job printed.
    output: File,
}

/// Builds the workspace, and runs its tests, its doctests and one pass of each microbenchmark.
pub fn run(sh: &Shell, sudo: bool) -> Result<()> {
    let mut jobs = build(sh, sudo)?;
    let runner = sudo.then_some(SUDO_RUNNER);
    let doctests = cmd!(sh, "cargo test {runner...} --workspace --locked --no-fail-fast --doc");
    jobs.push(Job { title: "doctests".to_owned(), command: doctests.into() });
    if sudo {
        // If sudo wants a password, it asks now and not once for each job.
        cmd!(sh, "sudo true").run()?;
    }

    let start = Instant::now();
    let mut outcomes = run_all(jobs)?;
    outcomes.sort_by_key(|outcome| Reverse(outcome.time));

    let mut summary = format!("{} test programs ran in {} s. The slowest:", outcomes.len(), start.elapsed().as_secs());
    for outcome in outcomes.iter().take(10) {
        summary += &format!("\n{:>5} s  {}", outcome.time.as_secs(), outcome.title);
    }
    announce(&summary);

    let failed: Vec<_> = outcomes.iter().filter(|outcome| !outcome.passed).map(|outcome| &*outcome.title).collect();
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}

/// Builds all that `cargo test` would, and the programs and microbenchmarks. Returns a job for each test program.
fn build(sh: &Shell, sudo: bool) -> Result<Vec<Job>> {
    // A criterion benchmark that is started without `--bench` runs each case once, as a test.
    let targets = ["--bins", "--examples", "--tests", "--bench", "*"];
    let messages = cmd!(sh, "cargo build --workspace --locked {targets...} --message-format json-render-diagnostics");
    let messages = messages.read()?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;

    let mut tests: Vec<_> = messages.iter().filter(|message| is_test_program(message)).collect();
    ensure!(!tests.is_empty(), "cargo built no test program");
    tests.sort_by_key(|test| SLOWEST.iter().position(|&name| test["target"]["name"] == name).unwrap_or(SLOWEST.len()));
    tests.into_iter().map(|test| job_for(sh, test, sudo)).collect()
}

fn is_test_program(message: &Value) -> bool {
    let is_test = message["profile"]["test"] == true || message["target"]["kind"][0] == "bench";
    is_test && message["executable"].is_string()
}

/// Prepares a test program to run as cargo would run it: in the folder of its package.
fn job_for(sh: &Shell, test: &Value, sudo: bool) -> Result<Job> {
    let path = |value: &Value| value.as_str().map(|path| Path::new(path).to_owned()).context("cargo named no path");
    let program = path(&test["executable"])?;
    let source = path(&test["target"]["src_path"])?;
    let mut package = path(&test["manifest_path"])?;
    package.pop();

    let sudo: &[&str] = if sudo { &["sudo", "--preserve-env"] } else { &[] };
    let command = cmd!(sh, "env --chdir {package} {sudo...} {program}").env("CARGO_MANIFEST_DIR", &package);
    let title = source.strip_prefix(crate::root()).unwrap_or(&source).display().to_string();
    Ok(Job { title, command: command.into() })
}

/// Runs the jobs in order, starting the next whenever one ends. Each job's output is printed whole when it has ended.
fn run_all(jobs: Vec<Job>) -> Result<Vec<Outcome>> {
    let (report, reports) = mpsc::channel();
    let mut waiting = jobs.into_iter();
    let mut running = 0;
    let mut outcomes = Vec::new();

    loop {
        for job in waiting.by_ref().take(PROGRAMS_AT_ONCE - running) {
            eprintln!("    Starting {}", job.title);
            let report = report.clone();
            thread::spawn(move || report.send(job.run()));
            running += 1;
        }
        if running == 0 {
            return Ok(outcomes);
        }

        let mut outcome = reports.recv()??;
        running -= 1;
        println!("\n   Output of {}", outcome.title);
        io::copy(&mut outcome.output, &mut io::stdout())?;
        outcomes.push(outcome);
    }
}

impl Job {
    fn run(mut self) -> Result<Outcome> {
        if env::var_os("RUST_TEST_THREADS").is_none() {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            self.command.env("RUST_TEST_THREADS", cores.max(MIN_TEST_THREADS).to_string());
        }
        let mut output = tempfile::tempfile()?;
        self.command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);

        let start = Instant::now();
        let status = self.command.status().with_context(|| format!("cannot start {}", self.title))?;
        if !status.success() {
            writeln!(output, "{} ended with {status}", self.title)?;
        }
        output.rewind()?;
        Ok(Outcome { title: self.title, passed: status.success(), time: start.elapsed(), output })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_job_runs_even_after_one_has_failed() {
        let job = |program: &str| Job { title: program.to_owned(), command: Command::new(program) };
        let mut jobs = vec![job("false")];
        jobs.resize_with(2 * PROGRAMS_AT_ONCE + 1, || job("true"));

        let outcomes = run_all(jobs).unwrap();
        assert_eq!(outcomes.len(), 2 * PROGRAMS_AT_ONCE + 1);
        assert!(outcomes.iter().all(|outcome| outcome.passed == (outcome.title == "true")));
    }
}
