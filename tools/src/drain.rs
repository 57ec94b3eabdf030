//! `net64 drain`.

use std::time::{Duration, Instant};

use anyhow::Result;
use net64_router::admin::Request;

use crate::control::ControlArg;
use crate::occupancy::Occupancy;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The least time between two lines that say what is waited for.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The node's address, name or pid, as `net64 status` shows them. A name or a pid stands for all such nodes of one
    /// process
    node: String,
    /// Wait until no client is left, and say for whom. Sessions that the node opened by sending first do not count, nor do
    /// those on its further ports
    #[arg(long)]
    until_empty: bool,
    /// Give the node new sessions again
    #[arg(long, conflicts_with = "until_empty")]
    undo: bool,
    #[command(flatten)]
    control: ControlArg,
}

pub fn run(Args { node, until_empty, undo, control }: Args) -> Result<()> {
    let control = control.path();
    let addresses: String = Request::Drain { node, draining: !undo }.ask(control.as_deref())?;
    let addresses = Vec::from_iter(addresses.split(' '));
    for address in &addresses {
        eprintln!("node {address} gets {}", if undo { "new sessions again" } else { "no new sessions" });
    }
    if !until_empty {
        return Ok(());
    }

    let mut said = String::new();
    let mut next_report = Instant::now();
    loop {
        let occupancy = Occupancy::fetch(control.as_deref(), |node| addresses.contains(&&*node.address))?;
        if occupancy.is_empty() {
            eprintln!("{occupancy}");
            return Ok(());
        }
        if Instant::now() >= next_report && occupancy.to_string() != said {
            said = occupancy.to_string();
            eprintln!("{said}");
            next_report = Instant::now() + REPORT_INTERVAL;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
