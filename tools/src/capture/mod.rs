//! `net64 capture`.

mod file;
mod lines;

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::Result;
use net64_router::capture::{Filter, Head, Reader};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::control::ControlArg;
use crate::hosts;
use crate::settings::{Timeout, parse_size};
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// Which packets to record, in tcpdump's syntax. The words are: [src|dst] host, net, port or portrange; inbound,
    /// outbound; less, greater; ip, ip6; and, or, not [default: all]
    filter: Vec<String>,
    /// Write pcapng to this file, or to standard output if it is "-" [default: print a line for each packet]
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long, such as 30s
    #[arg(long, value_name = "TIME")]
    duration: Option<Timeout>,
    /// Stop when the file has reached this size
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    max_size: u64,
    /// Keep only this many bytes of each packet, headers included. 0 keeps all
    #[arg(short, long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    snap: u64,
    #[command(flatten)]
    control: ControlArg,
}

/// Where packets go.
trait Sink {
    /// Writes one packet, and returns whether there is room for more.
    fn write_packet(&mut self, head: &Head, bytes: &[u8]) -> io::Result<bool>;
    fn flush(&mut self) -> io::Result<()>;
}

/// Replaces each `host NAME` of a filter with that host's addresses. The router looks up no names.
fn with_hosts_looked_up(filter: &str) -> Result<String> {
    let spaced = Filter::with_signs_spaced(filter);
    let mut words: Vec<String> = Vec::new();
    for word in spaced.split_whitespace() {
        if !hosts::is_name(word) || words.pop_if(|last| last == "host").is_none() {
            words.push(word.to_owned());
            continue;
        }
        let side = words.pop_if(|last| last == "src" || last == "dst").unwrap_or_default();
        words.pop_if(|last| last == "udp");
        let addresses = hosts::look_up(word).map_err(anyhow::Error::msg)?;
        let tests: Vec<_> = addresses.iter().map(|address| format!("{side} host {address}")).collect();
        words.push(format!("( {} )", tests.join(" or ")));
    }
    Ok(words.join(" "))
}

pub fn run(args: Args) -> Result<()> {
    let filter = with_hosts_looked_up(&args.filter.join(" "))?;
    filter.parse::<Filter>()?;
    let snap = if args.snap == 0 { u32::MAX } else { u32::try_from(args.snap).unwrap_or(u32::MAX) };

    // The router is asked before the file is opened, so that an earlier capture survives if there is no router.
    let mut reader = Reader::start(args.control.path().as_deref(), &filter, snap)?;
    let mut sink: Box<dyn Sink> = match &args.write {
        Some(path) => Box::new(file::Pcapng::create(path, snap, args.max_size)?),
        None => Box::new(lines::Lines::new()),
    };
    let mut signals = catch_signals()?;
    eprintln!("capturing");

    let deadline = args.duration.and_then(|time| Instant::now().checked_add(time.0?));
    let mut copier = Copier { packets: 0, max_packets: args.count.unwrap_or(u64::MAX) };
    let mut state = Ok(State::Running);
    while matches!(state, Ok(State::Running)) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) || !signals.take().is_empty() {
            break;
        }
        if signals.wait(&[reader.as_fd()], Some(Duration::ZERO)) {
            state = copier.copy(&mut reader, &mut *sink);
        } else if let Err(error) = sink.flush() {
            state = Err(error);
        } else {
            signals.wait(&[reader.as_fd()], left);
        }
    }
    if matches!(state, Ok(State::Ended)) {
        eprintln!("the router has stopped, or has been replaced");
    }

    // Packets that the router had recorded before it was told to stop are still to be read.
    let ending = reader.stop();
    while matches!(state, Ok(State::Running)) {
        state = copier.copy(&mut reader, &mut *sink);
    }

    let state = state.and_then(|state| {
        sink.flush()?;
        Ok(state)
    });
    match ending.map(|ending| ending.lost) {
        Some(0) => eprintln!("captured {} packets", copier.packets),
        Some(lost) => {
            eprintln!("captured {} packets, and missed {lost}: narrow the filter, or use --snap", copier.packets)
        }
        None => eprintln!("captured {} packets, and may have missed others", copier.packets),
    }
    if matches!(state, Ok(State::LimitReached)) && copier.packets < copier.max_packets {
        eprintln!("stopped at --max-size");
    }
    crate::unless_cut_off(state.map(drop))
}

/// Catches the signals that end a capture. A second one ends the process, since the first is never acted on while
/// the output is blocked.
fn catch_signals() -> io::Result<Signals> {
    let signals = Signals::catch(&[SIGINT, SIGTERM, SIGHUP])?;
    let is_second = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, is_second.clone())?;
        signal_hook::flag::register(signal, is_second.clone())?;
    }
    Ok(signals)
}

/// Whether the capture goes on.
enum State {
    Running,
    /// `--count` or `--max-size` has been reached.
    LimitReached,
    /// The router will send nothing more.
    Ended,
}

/// Copies packets to a sink, and counts them against `--count`.
struct Copier {
    packets: u64,
    max_packets: u64,
}

impl Copier {
    /// Copies the packets of one message from the router.
    fn copy(&mut self, reader: &mut Reader, sink: &mut dyn Sink) -> io::Result<State> {
        let Some(packets) = reader.read()? else { return Ok(State::Ended) };
        for (head, bytes) in packets {
            let has_room = sink.write_packet(&head, bytes)?;
            self.packets += 1;
            if !has_room || self.packets == self.max_packets {
                return Ok(State::LimitReached);
            }
        }
        Ok(State::Running)
    }
}
