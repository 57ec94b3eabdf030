//! `net64 load`: many ordinary UDP clients against any echo server.
//!
//! The load is open-loop. Every datagram has its place in a schedule that is fixed in advance, and its latency counts
//! from there, not from when it left. A stall, in the server or here, therefore shows in every datagram that it held
//! up, instead of thinning out the samples.

mod clients;
mod plan;
mod probe;
mod receiver;
mod report;
mod sender;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Context;
use clap::value_parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use clients::Clients;
pub use plan::{DEFAULT_LINGER, Plan, parse_seconds};
pub use report::Report;

/// The arguments of `net64 load`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The echo server, as `192.0.2.1:7777` or `[2001:db8::1]:7777`
    #[arg(value_name = "ADDR:PORT", default_value = "127.0.0.1:7777", value_parser = plan::parse_server)]
    server: SocketAddr,
    /// How many clients, each with a socket of its own
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=65_535))]
    clients: u32,
    /// Packets a second, from all clients together
    #[arg(long, value_name = "PPS", default_value_t = 10_000, value_parser = value_parser!(u64).range(plan::RATES))]
    rate: u64,
    /// The size of each payload
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = value_parser!(u16).range(probe::SIZES))]
    size: u16,
    /// How long to send
    #[arg(long, value_name = "N", default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// How long to wait afterwards for missing replies, before they count as lost [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    linger: Option<Duration>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// Runs the load and prints its report. Fails if nothing came back intact.
pub fn run(args: Args) -> anyhow::Result<()> {
    let plan = Plan {
        server: args.server,
        clients: args.clients,
        rate: args.rate,
        size: args.size.into(),
        duration: args.seconds,
        linger: args.linger.unwrap_or(DEFAULT_LINGER),
    };
    let interrupted = catch_interrupts()?;
    if !args.json {
        writeln!(io::stdout(), "{plan}")?;
    }
    let report = generate(&plan, &interrupted)?;
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    report.ensure_answered()
}

/// Turns Ctrl-C, SIGTERM and a hang-up into a flag.
pub fn catch_interrupts() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&flag)).context("cannot set a signal handler")?;
    }
    Ok(flag)
}

/// Carries out `plan` from the calling thread's network namespace. Stops early once `interrupted` is set.
pub fn generate(plan: &Plan, interrupted: &AtomicBool) -> anyhow::Result<Report> {
    let clients = Clients::connect(plan.server, plan.clients)?;
    let progress = Progress::default();
    let tally = receiver::Tally::new(plan);
    let start = Instant::now();
    thread::scope(|scope| {
        let receiving = scope.spawn(|| receiver::run(tally, &clients, start, &progress));
        let sent = sender::run(plan, &clients, start, &progress, interrupted);
        if let Ok(sent) = &sent {
            linger(plan.linger, interrupted, || progress.answered.load(Ordering::Relaxed) >= sent.packets);
        }
        progress.finished.store(true, Ordering::Relaxed);
        let received = receiving.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        Ok(Report::new(plan, &sent?, &received?))
    })
}

/// What the sending and the receiving thread tell each other.
#[derive(Default)]
struct Progress {
    /// No datagram with this sequence number, or a later one, has been sent.
    next_sequence: AtomicU64,
    /// Datagrams whose reply has come back intact.
    answered: AtomicU64,
    /// The receiver is to stop.
    finished: AtomicBool,
}

/// Waits for the replies that are still on their way. An interruption shortens the wait but does not skip it, which
/// would report those replies as lost.
fn linger(limit: Duration, interrupted: &AtomicBool, all_answered: impl Fn() -> bool) {
    let start = Instant::now();
    let limit = || if interrupted.load(Ordering::Relaxed) { limit.min(DEFAULT_LINGER) } else { limit };
    while !all_answered() && start.elapsed() < limit() {
        thread::sleep(Duration::from_millis(2));
    }
}
