//! Set-up, checks and benchmarks of Net64. `docs/development.md` describes each command.

mod bench;
mod c;
mod cargo_tools;
mod cross;
mod dist;
mod ebpf;
mod environment;
mod fuzz;
mod lint;
mod packages;
mod portable;
mod soak;
mod surface;
mod test;
mod vm;
mod weaken;
mod world;

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

/// Set-up, checks and benchmarks of Net64.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Install what is missing and run every test
    Test(test::Options),
    /// Run rustfmt, clippy, rustdoc and shellcheck, with warnings denied
    Lint,
    /// Compare the public Rust items with their snapshots. NET64_BLESS=1 rewrites those
    Surface,
    /// Build the C library, and install it with its header and its pkg-config file
    C(c::Options),
    /// Build the Debian package, and check the ways to install Net64
    Dist(dist::Options),
    /// Print the licences of the crates that `net64` is linked with
    Notices,
    /// Rebuild the committed eBPF objects
    Ebpf {
        /// Change nothing, and fail if an object does not match its source
        #[arg(long)]
        check: bool,
    },
    /// Weaken each ordering and fence of the ring in turn, and expect a loom model to catch it
    Weaken,
    /// Boot QEMU guests, and test the router on their NICs and kernels
    Vm(vm::Options),
    /// Build for 64-bit Arm, and run the demo and the ring's and the engine's tests in an Arm guest
    Arm,
    /// Build the SDK for Windows, and run its conformance suite under Wine
    Windows,
    /// Mix every fault under traffic, from a seed
    Soak(soak::Options),
    /// Search for inputs that break the packet parser, the control protocols or the rings
    Fuzz(fuzz::Options),
    /// Run the benchmarks
    Bench(bench::Options),
    /// Build the reference world, and run one of its commands
    World(world::Options),
}

fn main() -> ExitCode {
    environment::forget_package_variables();
    let outcome = match Command::parse() {
        Command::Test(options) => test::run(&options),
        Command::C(options) => c::run(&options),
        Command::Dist(options) => dist::run(&options),
        Command::Notices => dist::notices::print(),
        Command::Surface => surface::run(),
        Command::Lint => lint::run(),
        Command::Ebpf { check: true } => ebpf::check(),
        Command::Ebpf { check: false } => ebpf::rebuild(),
        Command::Weaken => weaken::run(),
        Command::Vm(options) => vm::run(&options),
        Command::Arm => vm::arm::run(),
        Command::Windows => portable::run(),
        Command::Soak(options) => soak::run(&options),
        Command::Fuzz(options) => fuzz::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::World(options) => world::run(&options),
    };

    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns the top of the checkout.
fn root() -> PathBuf {
    environment::ROOT.clone()
}

/// Returns the root workspace's target folder.
fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Returns the folder where downloaded and built tools are kept, for all checkouts.
fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no folder to keep tools in: set XDG_CACHE_HOME or HOME")?;
    Ok(base.join("net64"))
}

/// Returns a shell at the top of the checkout. Every workspace that it builds uses the one target folder.
fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    sh.set_var("CARGO_TARGET_DIR", target_dir());
    Ok(sh)
}

/// Lists every file in a folder and beneath it, sorted.
fn files_under(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(directory).follow_links(true).sort_by_file_name() {
        let path = entry?.into_path();
        if !path.is_dir() {
            files.push(path);
        }
    }
    Ok(files)
}

/// Returns whether this is CI, where whatever would be skipped fails instead.
fn in_ci() -> bool {
    env::var_os("CI").is_some_and(|value| value == "true")
}

/// Prints a message that stands out from cargo's output.
fn announce(message: &str) {
    let rule = "=".repeat(100);
    eprintln!("\n{rule}\n{message}\n{rule}\n");
}
