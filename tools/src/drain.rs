//! `net64 drain`.

use std::time::Duration;

use anyhow::Result;
use net64_router::admin::Request;
use net64_router::status::Status;

use crate::control::ControlArg;

#[derive(clap::Args)]
pub struct Args {
    /// The node's address, name or pid, as `net64 status` shows them
    node: String,
    /// Wait until the node has no session left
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
    let address: String = Request::Drain { node, draining: !undo }.ask(control.as_deref())?;
    eprintln!("node {address} gets {}", if undo { "new sessions again" } else { "no new sessions" });

    let has_sessions = |status: Status| status.nodes.iter().any(|node| node.address == address && node.sessions > 0);
    while until_empty && has_sessions(Status::fetch(control.as_deref())?) {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
