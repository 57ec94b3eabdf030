//! `cargo xtask dist`: the Debian package, and the checks of every way to install Net64.

mod deb;
pub mod notices;
mod service;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{announce, packages, target_dir};

#[derive(clap::Args)]
pub struct Options {
    /// Package the debug build, which the tests have compiled already
    #[arg(long)]
    debug: bool,
    /// Then run these checks, or all of them
    #[arg(long, value_name = "CHECK", num_args = 0..)]
    check: Option<Vec<Check>>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Check {
    /// Unpack the package, run its demo, and have lintian read it
    Deb,
    /// Install the package in a QEMU guest, and run its services under systemd
    Service,
    /// `cargo install` from a git URL, and run the demo
    Install,
    /// Build each published crate from its archive
    Crates,
}

pub fn run(options: &Options) -> Result<()> {
    let sh = crate::shell()?;
    let deb = if options.debug {
        packages::ensure(&sh, &[packages::BUILD])?;
        // With these flags, dependencies have the features that `cargo xtask test` has built them with.
        cmd!(sh, "cargo build --locked --workspace --bin net64 --test packaging").run()?;
        package(&sh, "debug")?
    } else {
        cmd!(sh, "cargo build --release --locked --package net64").run()?;
        package(&sh, "release")?
    };

    let checks = match options.check.as_deref() {
        None => &[],
        Some([]) => Check::value_variants(),
        Some(named) => named,
    };

    for check in checks {
        match check {
            Check::Deb => check_deb(&sh, &deb)?,
            Check::Service => service::check(&sh, &deb)?,
            Check::Install => run_packaging_tests(&sh, "install::")?,
            Check::Crates => run_packaging_tests(&sh, "crates::")?,
        }
    }
    println!("{}", deb.display());
    Ok(())
}

/// Packages the debug build and checks that, which is quick enough for every run of the tests. `net64` must be built.
pub fn check_debug_build() -> Result<()> {
    if !packages::has_program("dpkg") && !crate::in_ci() {
        announce("SKIPPED the tests of the Debian package: this host has no dpkg");
        return Ok(());
    }
    let sh = crate::shell()?;
    check_deb(&sh, &package(&sh, "debug")?)
}

fn package(sh: &Shell, profile: &str) -> Result<PathBuf> {
    packages::ensure(sh, &[packages::DEB])?;
    let built = target_dir().join(profile);
    // Only a release goes where one is looked for.
    let folder = if profile == "release" { target_dir().join("dist") } else { built.join("dist") };
    deb::build(sh, &built.join("net64"), &sh.create_dir(folder)?)
}

fn check_deb(sh: &Shell, deb: &Path) -> Result<()> {
    packages::ensure(sh, &[packages::LINTIAN, packages::SERVICES])?;
    let _deb = sh.push_env("NET64_DEB", deb);
    run_packaging_tests(sh, "deb::")
}

/// Runs the ignored tests of one module of `e2e/tests/packaging/`.
fn run_packaging_tests(sh: &Shell, module: &str) -> Result<()> {
    packages::ensure(sh, &[packages::BUILD, packages::GIT])?;
    Ok(cmd!(sh, "cargo test --locked --workspace --test packaging -- --ignored {module}").run()?)
}
