//! `cargo xtask lint`: formatting, clippy and rustdoc for every workspace, with warnings denied.

use anyhow::Result;
use xshell::cmd;

use crate::{ebpf, packages, portable, surface, target_dir, vm};

/// The workspaces that build for the host. The eBPF programs have their own list.
const WORKSPACES: &[&str] = &[".", "bench"];

pub fn run() -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::CPP, packages::PROTOC, packages::LINT])?;
    sh.set_var("RUSTDOCFLAGS", "-D warnings");
    let target = target_dir();

    cmd!(sh, "shellcheck .ci/run node/c/install.sh xtask/src/vm/init.sh xtask/src/dist/service.sh").run()?;
    cmd!(sh, "shellcheck deploy/debian/postinst deploy/debian/postrm deploy/debian/prerm").run()?;
    for workspace in WORKSPACES {
        let manifest = format!("{workspace}/Cargo.toml");
        cmd!(sh, "cargo fmt --manifest-path {manifest} --all --check").run()?;
        let all = ["--manifest-path", &manifest, "--locked", "--workspace"];
        cmd!(sh, "cargo clippy {all...} --target-dir {target} --all-targets -- -D warnings").run()?;
        cmd!(sh, "cargo doc {all...} --target-dir {target} --no-deps").run()?;
    }

    // `--all-targets` leaves out a target that `cargo test` does not run.
    cmd!(sh, "cargo clippy --locked --workspace --test vm -- -D warnings").run()?;
    cmd!(sh, "cargo clippy --locked --package net64-fuzz --features libfuzzer -- -D warnings").run()?;
    // The loom models are the ring's unit tests, and its other targets do not build with them.
    cmd!(sh, "cargo clippy --locked --package shm-ring --lib --profile test -- -D warnings")
        .env("RUSTFLAGS", "--cfg loom")
        .run()?;
    vm::arm::lint(&sh)?;
    portable::lint(&sh)?;
    ebpf::lint()?;
    surface::run()
}
