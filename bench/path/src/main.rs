//! The full path of Net64 beside its rivals, on one server core.
//!
//! Each contender gets a [`rig`]: a veth pair between private namespaces, with its server on one end and the
//! [`reflector`] on the other. A workload then has the rigs take turns in short rounds, because a machine's speed
//! drifts, and only figures from neighbouring moments can be compared.
//!
//! To add a contender or a workload, write its file in [`contenders`] or [`workloads`] and list it there.

mod contenders;
mod cores;
mod hand_off;
mod hardware;
mod reflector;
mod rig;
mod stats;
mod sys;
mod system_calls;
mod veth;
mod workloads;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::PossibleValuesParser;
use clap::{Parser, value_parser};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::cores::Cores;
use crate::workloads::{Run, Verdict};

/// The full path of Net64 beside its rivals. Needs root; exits non-zero if a target is missed
#[derive(Parser)]
#[command(name = "cargo xtask bench")]
struct Args {
    /// How many times each contender is measured
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// The length of one measurement
    #[arg(long, value_name = "MS", default_value_t = 300, value_parser = value_parser!(u64).range(10..=600_000))]
    round_ms: u64,
    /// Run just this contender, to profile it for instance; may be repeated
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(contenders::ALL.iter().map(|c| c.name)))]
    only: Vec<String>,
    /// The size of each payload; may be repeated
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = value_parser!(u16).range(..=1472))]
    size: Vec<u16>,
    /// How many clients take turns
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u16).range(1..=50_000))]
    flows: u16,
    /// How many packets are under way at once. A veth ring is sure to hold only 241, and ARP needs room too
    #[arg(long, value_name = "N", default_value_t = 232, value_parser = value_parser!(u16).range(1..=240))]
    window: u16,
    /// The core for the servers [default: the last one allowed]
    #[arg(long, value_name = "N")]
    server_core: Option<usize>,
    /// The core for the clients [default: the nearest that shares no physical core with the servers]
    #[arg(long, value_name = "N")]
    client_core: Option<usize>,
    /// The release build of `net64`
    #[arg(long, value_name = "PATH", env = "NET64_BIN")]
    net64: Option<PathBuf>,
    /// Be the server of this rival, at this address. The harness starts copies of itself in this way
    #[arg(long, hide = true, num_args = 2, value_names = ["NAME", "ADDR:PORT"])]
    serve: Vec<String>,
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Missed) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("net64-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<Verdict> {
    if let [name, address] = &args.serve[..] {
        match contenders::serve(name, address.parse::<SocketAddr>()?)? {}
    }
    net64_testbed::check_privileges().map_err(|reason| anyhow!("{reason}; run the benchmark as root"))?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted)).context("cannot set a signal handler")?;
    }

    let cores = Cores::choose(args.server_core, args.client_core)?;
    println!("{}", hardware::describe());
    println!("Servers and their kernel work on core {}, clients on core {}", cores.server, cores.client);
    // The harness, and whatever it asks for figures, stays out of the servers' way.
    cores::pin(None, cores.client)?;

    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    workloads::run_all(&Run {
        contenders: contenders::ALL.iter().filter(|contender| chosen(contender.name)).collect(),
        cores,
        net64: args.net64,
        rounds: args.rounds,
        round_time: Duration::from_millis(args.round_ms),
        sizes: args.size,
        flows: args.flows,
        window: args.window,
        interrupted,
    })
}
