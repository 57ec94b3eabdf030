//! `cargo xtask bench`: Net64 beside its rivals.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::cmd;

use crate::{packages, target_dir, vm};

#[derive(clap::Args)]
pub struct Options {
    /// Run only this benchmark. `cargo xtask bench NAME -- --help` lists its flags
    #[arg(value_enum)]
    name: Option<Benchmark>,
    /// Flags for each benchmark
    #[arg(last = true)]
    flags: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// The ring, beside other queues
    Rings,
    /// The router's engine alone, and its way to a node
    Engine,
    /// The full path, beside socket servers and an AF_XDP loop. Needs root
    Path,
    /// The full path's instructions in true zero-copy, on a guest's emulated NIC
    Guest,
    /// Broadcast beside a loop of sends, and what the socket layer and the bridge cost. Needs root
    Sdk,
    /// The reference world, and its octree beside other indices. Needs root
    World,
    /// The hop between two hosts, beside plain UDP. Needs root
    Cluster,
}

pub fn run(Options { name, flags }: &Options) -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::NETWORK, packages::RIVALS, packages::UNMODIFIED])?;
    let chosen = name.as_ref().map_or(Benchmark::value_variants(), std::slice::from_ref);
    let target = target_dir();
    cmd!(sh, "cargo build --release --locked --package net64").run()?;
    if chosen.contains(&Benchmark::World) {
        cmd!(sh, "cargo build --release --locked --package net64-world").run()?;
    }
    if chosen.contains(&Benchmark::Cluster) {
        packages::ensure(&sh, &[packages::PROTOC, packages::CLUSTER])?;
        cmd!(sh, "cargo build --release --locked --package net64-cluster").run()?;
    }
    // All are built first, so that no compiler runs beside a measurement.
    let names =
        Vec::from_iter(chosen.iter().filter_map(Benchmark::to_possible_value).map(|value| value.get_name().to_owned()));
    let packages = names.iter().map(|name| format!("--package=net64-bench-{}", name.replace("guest", "path")));
    cmd!(sh, "cargo build --release --locked --manifest-path bench/Cargo.toml --target-dir {target} {packages...}")
        .run()?;

    let mut failed = Vec::new();
    for name in names {
        let program = target.join(format!("release/net64-bench-{name}"));
        let outcome = match &name[..] {
            "guest" => {
                vm::counting::run(&sh, &target.join("release"), flags).inspect_err(|error| eprintln!("{error:#}"))
            }
            _ => cmd!(sh, "{program} {flags...}")
                .env("NET64_BIN", target.join("release/net64"))
                .run()
                .map_err(Into::into),
        };
        if outcome.is_err() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "failed, or missed a target: {}", failed.join(", "));
    Ok(())
}
