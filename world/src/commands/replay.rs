//! `net64-world replay`: runs a journal again, and checks its hashes.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use net64_world::sim::journal::{self, Replay};

#[derive(clap::Args)]
pub struct Args {
    /// One of the files of `serve --record`
    journal: PathBuf,
}

pub fn run(Args { journal }: Args) -> Result<()> {
    let replay = || journal::replay(BufReader::new(File::open(&journal)?));
    let Replay { ticks, inputs, hashes, last_hash, is_cut_off } =
        replay().with_context(|| format!("cannot replay {}", journal.display()))?;
    if is_cut_off {
        super::log(format_args!("the journal is cut off, as after a crash"));
    }
    writeln!(
        io::stdout(),
        "{ticks} ticks, {inputs} inputs; all {hashes} hashes are the same, and the last is {last_hash:016x}"
    )?;
    Ok(())
}
