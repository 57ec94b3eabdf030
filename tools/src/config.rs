//! `net64 config`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::settings::{self, Layer};

#[derive(clap::Args)]
pub struct Args {
    /// Check this file, instead of printing one. Settings that depend on the host, such as interfaces and users, are
    /// checked only when a router starts
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
}

pub fn run(Args { check }: Args) -> Result<()> {
    let text = match check {
        Some(path) => summary(&settings::check(&path)?.given),
        None => settings::template(),
    };
    crate::unless_cut_off(io::stdout().write_all(text.as_bytes()))
}

/// Lists the settings that a valid file gives.
fn summary(given: &Layer) -> String {
    let mut text = String::new();
    for name in settings::names() {
        let values: Vec<_> = given.values(&name).iter().map(|value| format!("{value:?}")).collect();
        if !values.is_empty() {
            text += &format!("{name}: {}\n", values.join(", "));
        }
    }
    text + "The file is valid.\n"
}
