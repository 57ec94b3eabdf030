//! `cargo xtask test`: every test of the project, and an account of those that could not run.

use std::collections::BTreeSet;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{announce, dist, ebpf, in_ci, packages, target_dir, vm, weaken};

/// Makes cargo build as the caller, and start each test binary as root.
const SUDO_RUNNER: &str = "--config=target.'cfg(unix)'.runner=['sudo', '--preserve-env']";

#[derive(clap::Args)]
pub struct Options {
    /// Leave out the benchmark harness, the .deb, the eBPF check, the guests, the loom models and the weakened orderings
    #[arg(long)]
    quick: bool,
    /// Run the test binaries, and not the build, under sudo, so that no test is skipped
    #[arg(long)]
    sudo: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let sh = crate::shell()?;
    let tools = [packages::NETWORK, packages::CLIENTS, packages::OBSERVERS, packages::SERVICES, packages::GIT];
    packages::ensure(
        &sh,
        &[&[packages::BUILD, packages::CPP, packages::PROTOC, packages::CLUSTER, packages::GEODESY], tools.as_slice()]
            .concat(),
    )?;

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
    // Otherwise the end-to-end tests would build their programs themselves, perhaps as root.
    cmd!(sh, "cargo build --workspace --locked --bins --tests").run()?;
    sh.set_var("NET64_PROGRAMS", target.join("debug"));
    cmd!(sh, "cargo test {runner...} --workspace --locked --no-fail-fast").run()?;
    // As a test, criterion runs each benchmark once.
    cmd!(sh, "cargo test {runner...} --workspace --locked --bench *").run()?;
    if !options.quick {
        packages::ensure(sh, &[packages::RIVALS])?;
        cmd!(sh, "cargo test {runner...} --locked --manifest-path bench/Cargo.toml --target-dir {target} --workspace")
            // They have no tests, and would build the world a second time.
            .args(["--exclude", "net64-bench-world", "--exclude", "net64-bench-cluster"])
            .env("NET64_BIN", target.join("debug/net64"))
            .run()?;
        dist::check_debug_build()?;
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
