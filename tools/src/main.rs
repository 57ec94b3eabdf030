//! The `net64` command.

mod attach;
mod bridge;
mod capture;
mod config;
mod control;
mod demo;
mod deploy;
mod doctor;
mod drain;
mod echo;
mod exec;
mod gzip;
mod hosts;
mod lists;
mod load;
mod logging;
mod manual;
mod occupancy;
mod router;
mod run;
mod selftest;
mod sessions;
mod settings;
mod signals;
mod status;
mod text;
mod token;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Kernel-bypass networking for game servers
#[derive(Parser)]
#[command(name = "net64", version)]
enum Command {
    /// Run a router, two nodes and some clients, and report how they did
    Demo(demo::Args),
    /// Run a router and your server, and restart them when they end
    Run(run::Args),
    /// Have `net64 run` replace its nodes with the present build, one at a time and under their players
    Deploy(deploy::Args),
    /// Run an unmodified server, with its UDP ports on the running router
    Exec(exec::Args),
    /// Serve UDP ports, and pass their packets to and from nodes
    Router(router::Args),
    /// Print a commented file of the router's settings, or check one
    Config(config::Args),
    /// Run a node that echoes every datagram
    Echo(echo::Args),
    /// Run a node that passes its sessions to an unmodified UDP server
    Bridge(bridge::Args),
    /// Show what the router is doing
    Status(status::Args),
    /// Watch the router's queues, nodes and drops
    Top(top::Args),
    /// List the open sessions
    Sessions(sessions::ListArgs),
    /// Close some sessions, and tell their nodes
    Kick(sessions::KickArgs),
    /// Record the packets that the router receives and sends, which tcpdump cannot see
    Capture(capture::Args),
    /// Stop giving a node new sessions. It keeps the sessions that it has
    Drain(drain::Args),
    /// Register or revoke the tokens by which a pool places sessions
    #[command(subcommand)]
    Token(token::Command),
    /// Drop every packet from some sources, or print the deny list
    Deny(lists::Args),
    /// Exempt some sources from any wider `deny` and from the flood budgets, or print the allow list
    Allow(lists::AllowArgs),
    /// Send traffic from many clients to an echo server, and report rate, loss and latency
    Load(load::Args),
    /// Report which backend a router would get on this host, and why. Changes nothing
    Doctor(doctor::Args),
    /// Try a NIC with the help of a second host: which mode works, how fast, and what a takeover loses
    Selftest(selftest::Args),
    /// Print completions for a shell
    Completions(manual::CompletionArgs),
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man(manual::ManArgs),
    /// Say so if a program has one of the router's ports and the preload library has not reached it
    #[command(hide = true)]
    Lookout(exec::LookoutArgs),
}

/// Passes on the result of printing, except for a broken pipe: a reader that has seen enough, such as `head`, is no
/// error.
fn unless_cut_off(printed: std::io::Result<()>) -> anyhow::Result<()> {
    match printed {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(args) => demo::run(args),
        Command::Run(args) => match run::run(args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Exec(args) => match exec::run(args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Deploy(args) => match deploy::run(args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Lookout(args) => exec::look_out(args),
        Command::Router(args) => router::run(args),
        Command::Config(args) => config::run(args),
        Command::Echo(args) => echo::run(args),
        Command::Bridge(args) => bridge::run(args),
        Command::Status(args) => status::run(args),
        Command::Top(args) => top::run(args),
        Command::Sessions(args) => sessions::list(args),
        Command::Kick(args) => sessions::kick(args),
        Command::Capture(args) => capture::run(args),
        Command::Drain(args) => drain::run(args),
        Command::Token(command) => token::run(command),
        Command::Deny(args) => lists::deny(args),
        Command::Allow(args) => lists::allow(args),
        Command::Load(args) => load::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Selftest(args) => selftest::run(args),
        Command::Completions(args) => manual::completions(args, Command::command()),
        Command::Man(args) => manual::man(args, Command::command()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if logging::is_json() => {
            tracing::error!(event = "failed", "{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            for line in format!("{error:#}").lines() {
                eprintln!("net64: {}", text::inert(line));
            }
            ExitCode::FAILURE
        }
    }
}

#[test]
fn the_command_line_is_as_in_its_snapshot() -> anyhow::Result<()> {
    net64_surface::compare("command-net64", net64_surface::command_line(Command::command()))
}
