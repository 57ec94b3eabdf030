//! Which functions a server's instructions are spent in, by `perf`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use net64_bench_kit::print_table;
use net64_testbed::Process;
use rustix::process::Signal;
use tempfile::TempDir;

/// The nanoseconds between two samples. It is a prime, so that it keeps step with no loop.
const PERIOD: &str = "100003";

/// A function with a smaller share is not listed.
const LEAST_SHARE: f64 = 0.004;

/// A recording that is under way.
pub struct Profile {
    perf: Process,
    folder: TempDir,
}

impl Profile {
    /// Starts to sample everything that runs.
    pub fn start() -> Result<Self> {
        let folder = TempDir::with_prefix("net64-bench-")?;
        let mut command = Command::new("perf");
        command.args([
            "record",
            "--all-cpus",
            "--event=cpu-clock",
            "--no-buildid",
            "--no-bpf-event",
            "--count",
            PERIOD,
        ]);
        command.arg("--output").arg(data_in(&folder)).args(["--", "sh", "-c", "echo started; exec sleep 1000"]);
        let perf = Process::spawn(command).context("cannot run `perf`")?;
        perf.wait_for_output("started")?;
        Ok(Self { perf, folder })
    }

    /// Prints how these processes' samples divide among functions, as parts of `total`.
    pub fn print(self, pids: &[u32], total: f64) -> Result<()> {
        self.perf.signal(Signal::INT);
        self.perf.wait_for_exit()?;
        let pids = Vec::from_iter(pids.iter().map(u32::to_string)).join(",");
        let mut command = Command::new("perf");
        command.args([
            "report",
            "--stdio",
            "--quiet",
            "--field-separator=\t",
            "--fields=sample,comm,symbol",
            "--pid",
            &pids,
        ]);
        let report = command.arg("--input").arg(data_in(&self.folder)).output()?;
        ensure!(report.status.success(), "`perf report` failed: {}", String::from_utf8_lossy(&report.stderr));

        let report = String::from_utf8_lossy(&report.stdout);
        let functions = Vec::from_iter(report.lines().filter_map(|line| {
            let [samples, thread, function] = Vec::from_iter(line.split('\t').map(str::trim)).try_into().ok()?;
            Some((samples.parse::<f64>().ok()?, thread, function))
        }));
        let all: f64 = functions.iter().map(|&(samples, ..)| samples).sum();
        let in_user_space =
            functions.iter().filter(|(.., function)| function.starts_with("[.]")).map(|&(samples, ..)| samples);
        let rows = [(in_user_space.sum(), "", "all of user space")].into_iter().chain(functions.iter().copied());
        let rows = rows.filter(|(samples, ..)| samples / all >= LEAST_SHARE).map(|(samples, thread, function)| {
            vec![format!("{:.0}", total * samples / all), thread.to_owned(), function.chars().take(100).collect()]
        });
        print_table(&["instructions", "thread", "function"], &Vec::from_iter(rows));
        Ok(())
    }
}

fn data_in(folder: &TempDir) -> PathBuf {
    folder.path().join("perf.data")
}
