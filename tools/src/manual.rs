//! `net64 completions` and `net64 man`, which are made from the commands' help.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct CompletionArgs {
    /// The shell that will read the completions
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// The folder for the pages. It is created if it does not exist
    folder: PathBuf,
}

pub fn completions(CompletionArgs { shell }: CompletionArgs, mut command: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "net64", &mut script);
    crate::unless_cut_off(io::stdout().write_all(&script))
}

pub fn man(ManArgs { folder }: ManArgs, command: Command) -> Result<()> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(command, &folder))
        .with_context(|| format!("cannot write man pages in {}", folder.display()))
}
