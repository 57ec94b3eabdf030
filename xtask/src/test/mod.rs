//! `cargo xtask test`: every test of the project, and an account of those that could not run.

mod parallel;

use std::collections::BTreeSet;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::packages::{self, Package};
use crate::{announce, dist, ebpf, in_ci, portable, target_dir, vm, weaken};

/// A flag that makes cargo build as the caller, and start each test binary as root.
const SUDO_RUNNER: &str = "--config=target.'cfg(unix)'.runner=['sudo', '--preserve-env']";

/// The system packages that the tests of the workspace need.
const PACKAGES: &[&[Package]] = &[
    packages::BUILD,
    packages::CLIENTS,
    packages::CLUSTER,
    packages::CPP,
    packages::GEODESY,
    packages::GIT,
    packages::NETWORK,
    packages::OBSERVERS,
    packages::PROTOC,
    packages::SERVICES,
    packages::UNMODIFIED,
    packages::XDP_FILTER,
];

#[derive(clap::Args)]
pub struct Options {
    /// Leave out the benchmark harness, the .deb, Windows, the eBPF check, the guests, the loom models and the weakened
    /// orderings
    #[arg(long)]
    quick: bool,
    /// Run the test binaries, and not the build, under sudo, so that no test is skipped
    #[arg(long)]
    sudo: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, PACKAGES)?;

    let scratch = tempfile::tempdir()?;
    let skip_log = scratch.path().join("skipped");
    sh.write_file(&skip_log, "")?;
    sh.set_var("NET64_SKIP_LOG", &skip_log);
    if in_ci() || options.sudo {
        sh.set_var("NET64_REQUIRE_PRIVILEGES", "1");
    }

    let outcome = run_steps(&sh, options);
    report_skipped(&sh.read_file(&skip_log)?);
    outcome
}

fn run_steps(sh: &Shell, options: &Options) -> Result<()> {
    let runner = options.sudo.then_some(SUDO_RUNNER);
    let target = target_dir();
    // Without this, the end-to-end tests would run cargo themselves, perhaps as root.
    sh.set_var("NET64_PROGRAMS", target.join("debug"));
    parallel::run(sh, options.sudo)?;

    if !options.quick {
        packages::ensure(sh, &[packages::RIVALS])?;
        cmd!(sh, "cargo test {runner...} --locked --manifest-path bench/Cargo.toml --target-dir {target} --workspace")
            // These two have no tests, and would build the world a second time.
            .args(["--exclude", "net64-bench-world", "--exclude", "net64-bench-cluster"])
            .env("NET64_BIN", target.join("debug/net64"))
            .run()?;
        dist::check_debug_build()?;
        portable::run()?;
        ebpf::check()?;
        vm::check()?;
        weaken::models()?;
        weaken::run()?;
    }
    Ok(())
}

fn report_skipped(log: &str) {
    let skipped: BTreeSet<&str> = log.lines().collect();
    if !skipped.is_empty() {
        let list: String = skipped.iter().map(|line| format!("  {line}\n")).collect();
        announce(&format!(
            "SKIPPED for lack of privileges, though counted as passed above: {}\n\n{list}\n\
             To run them: cargo xtask test --sudo",
            skipped.len()
        ));
    }
}
