//! What the contenders are made to do, a file for each.

mod echo;
mod faults;
mod firewall;
mod flooder;
mod footprint;
mod games;
mod instructions;
mod latency;
mod real;
mod results;
mod trial;
mod unmodified;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use clap::{ValueEnum, value_parser};
use net64_bench_kit::{Run, Targets};

use crate::clients::{Probe, Traffic};
use crate::contenders::{self, BASELINE, Contender, Job, ServerOptions, ServerSetup};
use crate::link::NetworkLink;
use crate::runner::Runner;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// The most echoes a second
    Echo,
    /// 2,000 players at 60 Hz on one port
    World,
    /// 40 processes of 64 players at 30 Hz
    Matches,
    /// 20 and 40 matches on servers that know only of sockets, with `net64 exec` and without
    Unmodified,
    /// Round-trip times from 100 packets a second up to saturation
    Latency,
    /// An idle router's CPU time, and a router's memory
    Footprint,
    /// 100,000 sessions while the firewall changes every second
    Firewall,
    /// Numbered packets through several leases. This and the rest are always on veth
    Steady,
    /// Crashes and takeovers under traffic
    Recovery,
    /// Players beside a flood from a million sources
    Flood,
    /// A slow server, offered up to ten times its capacity
    Overload,
    /// sockperf's server, with `net64 exec` and without
    Sockperf,
    /// The same for 16 full Teeworlds servers
    Teeworlds,
    /// The same for OpenArena and its own client, beside the flood
    Openarena,
}

#[derive(clap::Args)]
#[group(id = "workloads")]
pub struct Options {
    /// Run just this workload; may be repeated
    #[arg(long, value_enum, value_name = "NAME")]
    workload: Vec<Workload>,
    /// Run just this contender, to profile it for instance; may be repeated
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(contenders::ALL.map(|c| c.name)))]
    only: Vec<String>,
    /// The size of each echo; may be repeated
    #[arg(long, value_name = "BYTES", default_values_t = [64, 400, 1200])]
    #[arg(value_parser = value_parser!(u16).range(size_of::<Probe>() as i64..=1472))]
    size: Vec<u16>,
    /// How many clients take turns at echoing
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..=50_000))]
    flows: u32,
    /// How many echoes are under way at once. A veth ring is sure to hold only 241, and ARP needs room too
    #[arg(long, value_name = "N", default_value_t = 232, value_parser = value_parser!(u16).range(1..))]
    window: u16,
    /// A rate at which to measure round trips, in packets a second; may be repeated
    #[arg(long, value_name = "N", default_values_t = latency::RATES)]
    #[arg(value_parser = value_parser!(u32).range(10..=100_000_000))]
    rate: Vec<u32>,
    /// Open-loop requests come in bursts at least this far apart [default: 50, like a NIC's interrupts; 0 with --iface]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value_parser!(u64).range(..=1000))]
    moderation: Option<u64>,
    /// How often the clients look for echoes [default: 100 for servers on sockets, 20 for the others]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value_parser!(u64).range(..=10_000))]
    client_poll: Option<u64>,
    #[command(flatten)]
    servers: ServerOptions,
    /// Count instructions, in the guest of `cargo xtask bench guest`
    #[arg(long, hide = true, conflicts_with = "iface")]
    in_guest: bool,
    /// With `cargo xtask bench guest`, list the functions that each server's instructions go to
    #[arg(long, requires = "in_guest")]
    profile: bool,
    /// Write charts into this folder
    #[arg(long, value_name = "FOLDER")]
    charts: Option<PathBuf>,
    /// Serve on this interface, which must have one queue, instead of on private veth pairs
    #[arg(long, value_name = "NAME", requires = "clients", help_heading = "Two hosts")]
    iface: Option<String>,
    /// The command that starts the clients, such as "ssh root@HOST net64-bench-path clients eth1"
    #[arg(long, value_name = "COMMAND", requires = "iface", help_heading = "Two hosts")]
    clients: Option<String>,
}

/// All that a workload needs to know.
struct Bench<'a> {
    run: &'a Run,
    options: &'a Options,
    /// The link to another host, which all contenders share. Without one, each gets a veth pair of its own.
    real_link: Option<Rc<NetworkLink>>,
}

/// Runs the workloads that `options` selects.
pub fn run(options: &Options, run: &Run, targets: &mut Targets) -> Result<()> {
    if options.in_guest {
        return run_in_guest(&Bench { run, options, real_link: Some(Rc::new(crate::guest::link()?)) }, targets);
    }
    let real_link = match (&options.iface, &options.clients) {
        (Some(iface), Some(clients)) => Some(Rc::new(NetworkLink::real(iface, clients)?)),
        _ => None,
    };
    let bench = &Bench { run, options, real_link };
    println!("Over {}", options.iface.as_deref().unwrap_or("veth, where AF_XDP copies every packet"));

    let workloads = if options.workload.is_empty() { Workload::value_variants() } else { &options.workload };
    for workload in workloads {
        match workload {
            Workload::Echo => echo::run(bench, targets)?,
            Workload::World => games::run(bench, targets, &games::WORLD)?,
            Workload::Matches => games::run(bench, targets, &games::MATCHES)?,
            // The waits are measured with one clock.
            Workload::Unmodified if bench.real_link.is_some() => {
                println!("\nThe unmodified workload runs only on veth")
            }
            Workload::Unmodified => unmodified::run(bench, targets)?,
            Workload::Latency => latency::run(bench, targets)?,
            // The firewall of a real host is not the benchmark's to change.
            Workload::Firewall if bench.real_link.is_some() => println!("\nThe firewall workload runs only on veth"),
            Workload::Firewall => firewall::run(bench, targets)?,
            Workload::Steady => faults::steady::run(bench, targets)?,
            Workload::Recovery => faults::recovery::run(bench, targets)?,
            Workload::Flood => faults::flood::run(bench, targets)?,
            Workload::Overload => faults::overload::run(bench, targets)?,
            Workload::Sockperf => real::sockperf::run(bench)?,
            Workload::Teeworlds => real::teeworlds::run(bench)?,
            Workload::Openarena => real::openarena::run(bench, targets)?,
            Workload::Footprint => footprint::run(bench, targets)?,
        }
    }
    Ok(())
}

fn run_in_guest(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let chosen = &bench.options.workload[..];
    for workload in if chosen.is_empty() { &[Workload::Echo, Workload::World, Workload::Matches] } else { chosen } {
        match workload {
            Workload::Echo => instructions::echo(bench, targets)?,
            Workload::World => instructions::game(bench, targets, &games::WORLD, 0.25)?,
            Workload::Matches => instructions::game(bench, targets, &games::MATCHES, 0.333)?,
            _ => bail!("a guest runs only the workloads echo, world and matches"),
        }
    }
    Ok(())
}

impl<'a> Bench<'a> {
    /// The least time between two bursts of open-loop requests.
    fn moderation(&self) -> Duration {
        let default = if self.options.iface.is_some() { 0 } else { 50 };
        Duration::from_micros(self.options.moderation.unwrap_or(default))
    }

    /// How long a workload runs that must outlast leases. By default it is more than three of them.
    fn several_leases(&self) -> Duration {
        self.run.round_time * self.run.rounds * 14
    }

    /// Makes a runner for one contender, on the real link or else on a new veth pair.
    fn runner(&self, contender: &'static Contender, job: Job, traffic: Traffic) -> Result<Runner<'a>> {
        let link = match &self.real_link {
            Some(link) => Rc::clone(link),
            None => Rc::new(NetworkLink::veth(self.run.cores.client)?),
        };
        let setup = ServerSetup { options: &self.options.servers, cores: self.run.cores, link, job };
        Ok(Runner::new(contender, setup, traffic))
    }

    /// Makes a runner for each of a workload's contenders that the user wants, and one for any baseline.
    fn runners(
        &self,
        contenders: &'static [Contender],
        job: Job,
        traffic: impl Fn(&Contender) -> Traffic,
    ) -> Result<Vec<Runner<'a>>> {
        let only = &self.options.only;
        let is_wanted = |contender: &&Contender| only.is_empty() || only.iter().any(|name| name == contender.name);
        let mut chosen: Vec<&'static Contender> = contenders.iter().filter(is_wanted).collect();
        if self.options.servers.has_baseline() {
            chosen.push(&BASELINE);
        }
        chosen.into_iter().map(|contender| self.runner(contender, job, traffic(contender))).collect()
    }
}
