//! `cargo xtask c`: the C library, its header and its pkg-config file.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::target_dir;

#[derive(clap::Args)]
pub struct Options {
    /// Where `include` and `lib` go. The folder can be moved afterwards [default: target/c]
    #[arg(long, value_name = "FOLDER")]
    prefix: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let prefix = std::path::absolute(options.prefix.clone().unwrap_or_else(|| target_dir().join("c")))?;
    let sh = crate::shell()?;
    let built = target_dir().join("release");
    cmd!(sh, "cargo build --release --locked --package net64-c").run()?;
    cmd!(sh, "node/c/install.sh {built} {prefix}")
        .run()
        .context("cannot install; give a --prefix that you may write to")?;
    eprintln!(
        "Build with `pkg-config --cflags --libs net64`, after: export PKG_CONFIG_PATH={}/lib/pkgconfig",
        prefix.display()
    );
    Ok(())
}
