//! `net64-world ticket`, and the tickets that the other clients issue to themselves.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use net64_world::wire::{Name, Secret, Ticket};

use super::folder::Folder;

const DEFAULT_TTL: &str = "30s";
const MAX_TTL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    /// The character, which is made at its first login
    name: Name,
    /// For how long it can be used, up to an hour
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TTL, value_parser = humantime::parse_duration)]
    ttl: Duration,
    #[command(flatten)]
    folder: Folder,
}

pub fn run(Args { name, ttl, folder }: Args) -> Result<()> {
    ensure!(ttl <= MAX_TTL, "a ticket can last for an hour at most");
    let ticket = folder.secret()?.issue(name, SystemTime::now() + ttl);
    writeln!(io::stdout(), "{ticket}")?;
    Ok(())
}

/// Issues a ticket that is about to be used.
pub fn fresh_ticket(secret: &Secret, name: Name) -> Ticket {
    let ttl = humantime::parse_duration(DEFAULT_TTL).expect("the default is a duration");
    secret.issue(name, SystemTime::now() + ttl)
}
