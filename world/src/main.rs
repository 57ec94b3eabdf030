//! The `net64-world` command.

mod commands;

use std::process::ExitCode;

use clap::Parser;
use commands::exit::ExitStatus;
use commands::{bots, node, play, replay, serve, store, ticket, watch};

/// A planet that Net64 nodes simulate together
#[derive(Parser)]
#[command(name = "net64-world", version)]
enum Command {
    /// Run the world: a router, a shard on each free core, and the store
    Serve(serve::Args),
    /// Fill it with players
    Bots(bots::Args),
    /// Join it from this terminal
    Play(play::Args),
    /// Look at it from above, on its host
    Watch(watch::Args),
    /// Print a ticket with which one player can log in once
    Ticket(ticket::Args),
    /// Run a shard's journal again, and check that the states are the same
    Replay(replay::Args),
    /// Be one shard. `serve` runs these
    Node(node::Args),
    /// Be the store. The first shard runs this
    Store(store::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Bots(args) => bots::run(args),
        Command::Play(args) => play::run(args),
        Command::Watch(args) => watch::run(args),
        Command::Ticket(args) => ticket::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Node(args) => node::run(args),
        Command::Store(args) => store::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            commands::log(format_args!("net64-world: {error:#}"));
            ExitCode::from(ExitStatus::code_for(&error))
        }
    }
}
