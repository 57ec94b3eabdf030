//! `cargo xtask fuzz`: libFuzzer on the targets in `fuzz/`.

use anyhow::Result;
use xshell::cmd;

use crate::cargo_tools::CARGO_FUZZ;
use crate::{packages, target_dir};

const TARGETS: [&str; 3] = ["packets", "control", "lanes"];

#[derive(clap::Args)]
pub struct Options {
    /// Run only these targets
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long each target runs
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(Options { targets, seconds }: &Options) -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::CPP])?;
    let program = CARGO_FUZZ.install(&sh)?;
    let target = target_dir();
    let corpora = target.join("corpus");
    cmd!(sh, "cargo run --locked --package net64-fuzz --example seed -- {corpora}").run()?;

    let time = format!("-max_total_time={seconds}");
    for name in TARGETS.into_iter().filter(|name| targets.is_empty() || targets.iter().any(|wanted| wanted == name)) {
        // Sanitizers need a nightly compiler. Debug assertions and overflow checks are on.
        let flags = ["--sanitizer", "none", "--features", "libfuzzer", "--codegen-units", "16", "--target-dir"];
        let corpus = corpora.join(name);
        cmd!(sh, "{program} run {flags...} {target} {name} {corpus} -- {time} -timeout=10 -max_len=2048")
            .env("CARGO_PROFILE_RELEASE_LTO", "off")
            .run()?;
    }
    Ok(())
}
