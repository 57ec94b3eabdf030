//! The `net64` command.

mod control;
mod demo;
mod doctor;
mod echo;
mod load;
mod router;
mod status;

use std::process::ExitCode;

use clap::Parser;

/// Kernel-bypass networking for game servers
#[derive(Parser)]
#[command(name = "net64", version)]
enum Command {
    /// Run a router, two nodes and some clients, and report how they did
    Demo(demo::Args),
    /// Serve UDP ports, and pass their packets to and from nodes
    Router(router::Args),
    /// Run a node that echoes every datagram
    Echo(echo::Args),
    /// Show what the router is doing
    Status(status::Args),
    /// Send traffic from many clients to an echo server, and report rate, loss and latency
    Load(load::Args),
    /// Report what a router would get on this host, and why. Changes nothing
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(args) => demo::run(args),
        Command::Router(args) => router::run(args),
        Command::Echo(args) => echo::run(args),
        Command::Status(args) => status::run(args),
        Command::Load(args) => load::run(args),
        Command::Doctor(args) => doctor::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("net64: {error:#}");
            ExitCode::FAILURE
        }
    }
}
