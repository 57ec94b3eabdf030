//! `net64 echo`.

use std::time::Duration;

use anyhow::Result;
use net64_node::{Error, Event, Node, WaitStrategy};

use crate::control::ControlArg;

#[derive(clap::Args)]
pub struct Args {
    /// Own this port; 0 takes any that is free [default: share the router's first port with other nodes]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Accept a session only once one of its payloads starts with this [default: at its first packet]
    #[arg(long, value_name = "TEXT")]
    accept_prefix: Option<String>,
    /// How to wait for packets
    #[arg(long, default_value_t, value_parser = crate::router::wait_parser())]
    wait: WaitStrategy,
    /// Run on this core alone
    #[arg(long, value_name = "CORE")]
    pin: Option<usize>,
    #[command(flatten)]
    control: ControlArg,
}

pub fn run(args: Args) -> Result<()> {
    let mut node = Node::builder().name("echo").wait(args.wait);
    if let Some(port) = args.port {
        node = node.port(port);
    }
    if let Some(core) = args.pin {
        node = node.pin(core);
    }
    if let Some(path) = args.control.path() {
        node = node.control(path);
    }
    let (mut inbox, mut out) = match node.clone().timeout(Duration::ZERO).attach() {
        Err(Error::NoRouter { searched, .. }) => {
            eprintln!("waiting for `net64 router` at {searched}");
            node.timeout(Duration::MAX).attach()?
        }
        attached => attached?,
    };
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
                    // When the outbox is full the reply is lost, as it would be on a socket.
                    _ = out.send(session, payload);
                }
                _ => {}
            }
        }
        out.flush();
    }
}
