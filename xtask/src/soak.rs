//! `cargo xtask soak`: the test that mixes every fault, for as long as is asked.

use std::time::SystemTime;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::packages;

#[derive(clap::Args)]
pub struct Options {
    /// How long the test runs on each backend
    #[arg(long, value_name = "N", default_value_t = 300)]
    seconds: u64,
    /// Decides the faults and their order [default: from the clock]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub fn run(&Options { seconds, seed }: &Options) -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::NETWORK])?;
    let seed = seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    cmd!(sh, "cargo test --workspace --locked --test router -- soak:: --nocapture")
        .envs([("NET64_SOAK_SECONDS", seconds.to_string()), ("NET64_SOAK_SEED", seed.to_string())])
        .run()
        .with_context(|| format!("the soak failed; `--seed {seed}` repeats its faults"))
}
