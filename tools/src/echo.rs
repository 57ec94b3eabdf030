//! `net64 echo`.

use anyhow::Result;
use net64_node::{Event, Node, WaitStrategy};

use crate::attach::NodeArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Accept a session only once one of its payloads starts with this text [default: at its first packet]
    #[arg(long, value_name = "TEXT")]
    accept_prefix: Option<String>,
    /// How to wait for packets
    #[arg(long, default_value_t, value_parser = crate::settings::wait_parser())]
    wait: WaitStrategy,
    #[command(flatten)]
    node: NodeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let node = Node::builder().name("echo").wait(args.wait).trial(args.node.names_pool());
    let (mut inbox, mut out) = args.node.attach(node)?;
    eprintln!("echoing on port {}", inbox.port());

    let prefix = args.accept_prefix.as_deref().map(str::as_bytes);
    loop {
        for event in &inbox.recv()? {
            match event {
                Event::Opened { session, .. } if prefix.is_none() => out.accept(session)?,
                Event::Packet { session, payload, .. } => {
                    if prefix.is_some_and(|prefix| payload.starts_with(prefix)) {
                        out.accept(session)?;
                    }
                    // A send fails if the router is stuck or gone. The reply is then lost.
                    _ = out.send(session, payload);
                }
                _ => {}
            }
        }
        out.flush();
    }
}
