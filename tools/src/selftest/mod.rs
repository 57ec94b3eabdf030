//! `net64 selftest`: a trial of one interface, under load from a second host.
//!
//! The host under test runs each [`server`] in turn, and has the second host, its [`helper`], send to it. The two agree on
//! each load over a TCP connection to the same port number.

mod helper;
mod report;
mod server;

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use helper::{Helper, Load};
use net64_userspace::ethtool;
use net64_userspace::interface::{Interface, Stack};
use report::{Measurement, Report, Trial};
use server::{PlainServer, RouterServer};

use crate::load;

/// The load under which sessions earn their leases, and under which the router is taken over.
const STEADY_RATE: u64 = 10_000;

/// How often a second of load is sent to a server that does not answer yet. Attaching XDP can take a link down for seconds.
const WARM_UP_TRIES: usize = 15;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("side").required(true))]
pub struct Args {
    /// Test this interface, and wait for the second host
    #[arg(long, value_name = "NAME", group = "side")]
    iface: Option<String>,
    /// Be the second host, and send to the one that waits at this address
    #[arg(long, value_name = "ADDR:PORT", group = "side", value_parser = load::parse_server)]
    send_to: Option<SocketAddr>,
    /// The port to test on. The firewall must let the second host reach it, by both UDP and TCP
    #[arg(long, value_name = "N", default_value_t = 7777, conflicts_with = "send_to")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The most packets a second that the second host is asked to send
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = 1_000_000, conflicts_with = "send_to")]
    #[arg(value_parser = clap::value_parser!(u64).range(1000..=helper::MAX_RATE))]
    rate: u64,
    /// How long each measurement takes, up to 10s
    #[arg(long, value_name = "TIME", default_value = "5s", conflicts_with = "send_to", value_parser = parse_duration)]
    duration: Duration,
    /// Do not ask before attaching XDP, which takes some NICs' links down for a few seconds
    #[arg(long, conflicts_with = "send_to")]
    yes: bool,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = load::parse_duration(text).ok().filter(|&duration| duration <= helper::MAX_DURATION);
    duration.ok_or("give a time with its unit, of at most 10s")
}

pub fn run(args: Args) -> Result<()> {
    let Some(name) = &args.iface else { return helper::run(args.send_to.context("give --iface or --send-to")?) };
    let stack = Stack::of(Interface::by_name(name)?)?;
    ensure!(stack.top.running && !stack.top.addresses.is_empty(), "{name} must be up, with a carrier and an address");
    if let Err(reason) = net64_testbed::check_privileges() {
        bail!("the test needs root, and {reason}");
    }
    if !args.yes {
        ask_for_consent(name)?;
    }

    let mut helper = Helper::wait_for(&stack.top, args.port)?;
    let interrupted = load::catch_interrupts()?;
    helper.stop_on(interrupted);
    let mut report = Report::new(&stack);
    let outcome = {
        let _offloads = SavedOffloads::of(&stack);
        measure_all(&args, name, &mut helper, &mut report)
    };
    write!(io::stdout(), "\n{report}")?;
    outcome
}

fn ask_for_consent(name: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "XDP can take {name}'s link down for a few seconds: give --yes to allow that");
    eprint!("XDP can take {name}'s link down for a few seconds, several times. Go on? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
    Ok(())
}

fn measure_all(args: &Args, iface: &str, helper: &mut Helper, report: &mut Report) -> Result<()> {
    let full = Load { rate: args.rate, duration: args.duration };
    let steady = Load { rate: args.rate.min(STEADY_RATE), ..full };

    eprintln!("measuring a plain socket");
    let socket = PlainServer::start(helper.local_addr())?;
    warm_up(helper, steady)?;
    report.add(Trial::Socket, Measurement::of(full.duration, || helper.send(full))?);
    drop(socket);

    eprintln!("starting a router");
    let mut router = RouterServer::start(iface, args.port)?;
    // A router falls back by itself if its mode does not work, so this goes on until it has kept one under load.
    let mut status = router.status()?;
    loop {
        let backend = status.backend;
        report.note_backend(&status);
        let is_served = warm_up(helper, steady).and_then(|()| helper.send(steady));
        status = router.status()?;
        if status.backend == backend {
            is_served?;
            break;
        }
    }

    eprintln!("measuring {}", status.backend);
    report.add(Trial::Router, Measurement::of(full.duration, || helper.send(full))?);
    report.note_counts(&router.status()?);

    eprintln!("measuring a takeover");
    let through_takeover = Measurement::of(steady.duration, || {
        helper.begin(steady)?;
        std::thread::sleep(steady.duration / 4);
        router.take_over()?;
        helper.finish()
    });
    report.add(Trial::Takeover, through_takeover?);
    report.note_backend(&router.status()?);
    Ok(())
}

/// Sends a light load until most of it comes back.
fn warm_up(helper: &mut Helper, steady: Load) -> Result<()> {
    for _ in 0..WARM_UP_TRIES {
        let counts = helper.send(Load { duration: steady.duration.min(Duration::from_secs(1)), ..steady })?;
        if counts.echoed > counts.sent / 2 {
            return Ok(());
        }
    }
    bail!("the second host's packets get no answer: does a firewall let UDP reach the port?")
}

/// Switches back on, when it is dropped, the offloads that the kernel or the router switch off for XDP.
struct SavedOffloads(Vec<(String, u32)>);

impl SavedOffloads {
    fn of(stack: &Stack) -> Self {
        let names = stack.wires.iter().chain([&stack.top]).map(|device| &device.name);
        Self(names.filter_map(|name| Some((name.clone(), ethtool::offload_flags(name).ok()?))).collect())
    }
}

impl Drop for SavedOffloads {
    fn drop(&mut self) {
        for (name, flags) in self.0.iter().filter(|(name, flags)| ethtool::offload_flags(name).ok() != Some(*flags)) {
            if let Err(error) = ethtool::set_offload_flags(name, *flags) {
                eprintln!("net64: cannot switch the offloads of {name:?} back on: {error}");
            }
        }
    }
}
