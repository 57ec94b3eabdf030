//! The full path of Net64 beside its rivals, on one server core.
//!
//! Each of the [`contenders`] gets a [`runner`]: its server at one end of a [`link`], and the [`clients`] at the other.
//! The [`workloads`] then have the runners take turns.

mod charts;
mod clients;
mod contenders;
mod guest;
mod interfaces;
mod link;
mod profile;
mod runner;
mod servers;
mod system_calls;
mod workloads;

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};

/// The full path of Net64 beside its rivals. Needs root; exits non-zero if a target is missed
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench path", args_conflicts_with_subcommands = true, args_override_self = true)]
struct Args {
    #[command(flatten)]
    run: net64_bench_kit::Options,
    #[command(flatten)]
    workloads: workloads::Options,
    #[command(subcommand)]
    helper: Option<Helper>,
}

/// The processes that the harness starts, which are copies of this program.
#[derive(Subcommand)]
enum Helper {
    /// Be the clients of a benchmark on another host, which starts this with --clients
    Clients {
        /// The interface that leads to that host. It must have one queue, and native XDP
        iface: String,
        /// The core to run on
        #[arg(long, value_name = "N", default_value_t = 0)]
        core: usize,
        /// The two ends of a spare veth pair to send through
        #[arg(long, hide = true, num_args = 2)]
        relay: Vec<String>,
        /// Sleep between bursts, because the server is on this core too
        #[arg(long, hide = true)]
        shared_core: bool,
    },
    /// Be one of the servers
    #[command(hide = true)]
    Serve { spec: String },
}

fn main() -> ExitCode {
    let args = Args::parse();
    let Some(helper) = args.helper else {
        return args.run.run(|run, targets| {
            net64_testbed::check_privileges().map_err(|reason| anyhow!("{reason}; run the benchmark as root"))?;
            workloads::run(&args.workloads, run, targets)
        });
    };
    match run_helper(helper) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_helper(helper: Helper) -> Result<()> {
    match helper {
        Helper::Clients { iface, core, relay, shared_core } => clients::agent::serve(&iface, core, &relay, shared_core),
        Helper::Serve { spec } => {
            let Err(error) = servers::serve(&serde_json::from_str(&spec)?);
            Err(error)
        }
    }
}
