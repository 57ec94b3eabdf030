//! `cargo xtask bench`: the full path beside its rivals, or the microbenchmarks.

use std::ffi::OsString;

use anyhow::Result;
use xshell::cmd;

use crate::{packages, target_dir};

#[derive(clap::Args)]
pub struct Options {
    /// Run the criterion microbenchmarks instead of the full path
    #[arg(long)]
    micro: bool,
    /// Passed to the benchmark program or, with --micro, to `cargo bench`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

pub fn run(Options { micro, args }: &Options) -> Result<()> {
    let sh = crate::shell()?;
    if *micro {
        packages::ensure(&sh, &[packages::BUILD])?;
        cmd!(sh, "cargo bench --workspace --locked {args...}").run()?;
    } else {
        packages::ensure(&sh, &[packages::BUILD, packages::NETWORK])?;
        cmd!(sh, "cargo build --release --locked --package net64").run()?;
        cmd!(sh, "cargo run --release --locked --manifest-path bench/Cargo.toml -- {args...}")
            .env("NET64_BIN", target_dir().join("release/net64"))
            .run()?;
    }
    Ok(())
}
