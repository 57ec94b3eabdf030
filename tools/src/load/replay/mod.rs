//! `net64 load --replay`: a capture's UDP payloads, played at the server that the user names.

mod echoes;
mod script;

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Serialize;

use super::capture::{self, Capture, Skipped};
use super::{Args, DEFAULT_LINGER, Plan, Report, catch_interrupts, exchange};
use echoes::EchoChecker;
use script::Script;

/// How many flows are played by default: well within a host's ephemeral ports, and a router's pending sessions.
const DEFAULT_MAX_FLOWS: u32 = 10_000;
/// How long a replay may take by default, so that it ends by itself however long the capture.
const DEFAULT_LIMIT: Duration = Duration::from_secs(60);

/// The outcome of a replay. The fields are those of `--json`.
#[derive(Serialize)]
struct Outcome<'a> {
    #[serde(flatten)]
    report: &'a Report,
    capture: Contents<'a>,
}

/// What the capture file held.
#[derive(Serialize)]
struct Contents<'a> {
    packets: u64,
    datagrams: u64,
    flows: u32,
    /// Datagrams whose turn had not come when the run ended.
    unplayed: u64,
    skipped: &'a Skipped,
    warnings: &'a [String],
}

/// Plays `file` and prints the report. Fails if it has nothing to play, or the server never replies.
pub fn run(file: &Path, args: &Args) -> anyhow::Result<()> {
    let name = file.display();
    let server = args.server.with_context(|| {
        format!(
            "name the server to play at, as in `net64 load --replay {name} 127.0.0.1:7777`; the addresses in a capture \
             are never used"
        )
    })?;

    let bytes = capture::read(file)?;
    let capture = Capture::parse(&bytes, args.clients.unwrap_or(DEFAULT_MAX_FLOWS));
    let Capture { packets, flows, .. } = capture;
    let datagrams = capture.datagrams.len() as u64;
    let mut warnings = capture.warnings();
    for warning in &warnings {
        writeln!(io::stderr(), "warning   {warning}")?;
    }
    if datagrams == 0 {
        bail!("{name} has no UDP datagram to play among its {packets} packets; record some with `tcpdump -w FILE udp`");
    }

    let script = Script::new(&capture.datagrams, args.rate);
    let plan = Plan {
        server,
        clients: flows,
        rate: args.rate.unwrap_or_else(|| script.mean_rate()),
        size: capture.datagrams.iter().map(|datagram| datagram.payload.len()).max().unwrap_or(0),
        duration: args.duration.unwrap_or(DEFAULT_LIMIT),
        linger: args.linger.unwrap_or(DEFAULT_LINGER),
    };

    let interrupted = catch_interrupts()?;
    let mut out = io::stdout();
    let seconds = script.length().as_secs_f64();
    if !args.json {
        writeln!(out, "Playing {datagrams} datagrams in {flows} flows from {name} at {server}, over {seconds:.1} s")?;
    }
    let report = exchange(&plan, &script, EchoChecker::new(&script), &interrupted)?;

    let unplayed = datagrams - report.due();
    if unplayed > 0 {
        let warning =
            format!("{unplayed} datagrams were not played; all take {seconds:.1} s: see --duration and --rate");
        writeln!(io::stderr(), "warning   {warning}")?;
        warnings.push(warning);
    }
    if args.json {
        let capture = Contents { packets, datagrams, flows, unplayed, skipped: &capture.skipped, warnings: &warnings };
        writeln!(out, "{}", serde_json::to_string_pretty(&Outcome { report: &report, capture })?)?;
    } else {
        writeln!(out, "intact    {} of {datagrams} datagrams came back", report.intact())?;
        write!(out, "{report}")?;
    }

    // A real game server replies with other bytes than it was sent, which is no failure.
    if report.invalid() > 0 { Ok(()) } else { report.ensure_answered() }
}
