//! `net64 load`: many ordinary UDP clients against any echo server.
//!
//! The load is open-loop. Every datagram has its place in a schedule that is fixed in advance, and its latency counts
//! from there, not from when it left. A stall, in the server or here, therefore shows in every datagram that it held
//! up, instead of thinning out the samples.

mod capture;
mod clients;
mod plan;
mod probe;
mod receiver;
mod replay;
mod report;
mod sender;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Context;
use clap::value_parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use clients::Clients;
pub use plan::{DEFAULT_LINGER, Plan, one_server, parse_duration, parse_server};
pub use report::Report;

const DEFAULT_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7777);

/// The arguments of `net64 load`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The echo server, as `192.0.2.1:7777`, `[2001:db8::1]:7777` or `localhost:7777` [default: 127.0.0.1:7777, but none
    /// with --replay]
    #[arg(value_name = "ADDR:PORT", value_parser = plan::parse_server)]
    server: Option<SocketAddr>,
    /// Send the UDP payloads of this pcap or pcapng file to ADDR:PORT, using one client for each flow in the file. It
    /// may be gzipped
    #[arg(long, value_name = "FILE", conflicts_with = "size")]
    replay: Option<PathBuf>,
    /// How many clients, each with a socket of its own [default: 100; with --replay, up to 10000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_535))]
    clients: Option<u32>,
    /// Packets a second, from all clients together [default: 10000; with --replay, the capture's own pace]
    #[arg(long, value_name = "PACKETS_PER_SECOND", value_parser = value_parser!(u64).range(plan::RATES))]
    rate: Option<u64>,
    /// How many bytes each payload has
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = value_parser!(u16).range(probe::SIZES))]
    size: u16,
    /// How long to send [default: 5s; with --replay, up to 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How long to wait afterwards for missing replies, before they count as lost [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    linger: Option<Duration>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// Runs the load and prints its report. Fails if nothing came back intact.
pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(file) = &args.replay {
        return replay::run(file, &args);
    }
    let plan = Plan {
        server: args.server.unwrap_or(DEFAULT_SERVER),
        clients: args.clients.unwrap_or(100),
        rate: args.rate.unwrap_or(10_000),
        size: args.size.into(),
        duration: args.duration.unwrap_or(Duration::from_secs(5)),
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
    exchange(plan, plan, receiver::ProbeChecker::new(plan), interrupted)
}

/// Sends what `schedule` says, within the bounds of `plan`, and has `checker` classify what comes back.
fn exchange(
    plan: &Plan,
    schedule: &impl sender::Schedule,
    checker: impl receiver::ReplyChecker + Send,
    interrupted: &AtomicBool,
) -> anyhow::Result<Report> {
    let clients = Clients::connect(plan.server, plan.clients)?;
    let progress = Progress::default();
    let start = Instant::now();

    thread::scope(|scope| {
        let receiving = scope.spawn(|| receiver::run(plan, checker, &clients, start, &progress));
        let sent = sender::run(plan, schedule, &clients, start, &progress, interrupted);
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
    /// How many datagrams have had their reply come back intact.
    answered: AtomicU64,
    /// Whether the receiver is to stop.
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
