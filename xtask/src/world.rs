//! `cargo xtask world`: `net64-world`, built with the `net64` that it runs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use xshell::cmd;

use crate::target_dir;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// The arguments of `net64-world` [default: serve]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

pub fn run(Options { words }: &Options) -> Result<()> {
    let sh = crate::shell()?;
    cmd!(sh, "cargo build --release --locked --package net64 --package net64-world").quiet().run()?;
    let mut command = Command::new(target_dir().join("release/net64-world"));
    command.args(words);
    if words.is_empty() {
        command.arg("serve");
    }
    Err(command.exec().into())
}
