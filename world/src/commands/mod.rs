//! A module for each command, and what several of them need. All clocks, sockets and terminals are here.

pub mod bots;
mod election;
pub mod exit;
mod folder;
mod health;
mod keyboard;
mod local_shards;
mod meter;
pub mod node;
mod options;
pub mod play;
mod replacement;
pub mod replay;
mod screen;
pub mod serve;
mod socket;
mod stop;
pub mod store;
mod store_process;
mod ticker;
pub mod ticket;
pub mod watch;

use std::io::{self, Write};

/// Writes a line to standard error in one piece. Unlike `eprintln!`, it does not panic if standard error is closed.
pub fn log(line: std::fmt::Arguments<'_>) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn parse_metres(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|metres| (0.0..=1e6).contains(metres)).ok_or("give metres, from 0 to a million")
}
