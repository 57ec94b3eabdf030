//! What the contenders are made to do, a file for each.

mod faults;
mod footprint;
mod games;
mod latency;
mod saturation;

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::{ValueEnum, value_parser};
use net64_bench_kit::{Run, Summary, Targets};

use crate::clients::{Probe, Traffic};
use crate::contenders::{self, BASELINE, Contender, Job};
use crate::link::Link;
use crate::rig::Rig;

/// The targets hold from this many flows up.
const TARGET_FLOWS: u32 = 1000;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// The most echoes a second
    Echo,
    /// 2,000 players at 60 Hz on one port
    World,
    /// 40 processes of 64 players at 30 Hz
    Matches,
    /// Round-trip times from 100 packets a second up to saturation
    Latency,
    /// An idle router's CPU time, and a router's memory
    Footprint,
    /// Crashes and takeovers under traffic. This and the rest are always on veth
    Recovery,
    /// Players beside a flood from a million sources
    Flood,
    /// A slow server, offered up to ten times its capacity
    Overload,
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
    /// On veth, give socket servers GRO in place of an XDP program that passes everything
    #[arg(long)]
    pub gro: bool,
    /// Give Net64's nodes this core, instead of sharing the router's
    #[arg(long, value_name = "N")]
    pub node_core: Option<usize>,
    /// Add a contender: another `net64` executable, and any flags for its router, as one argument
    #[arg(long, value_name = "PATH [FLAGS]", value_delimiter = ' ')]
    pub baseline: Vec<OsString>,
    /// Write charts into this folder
    #[arg(long, value_name = "FOLDER")]
    charts: Option<PathBuf>,
    /// The release build of `net64`
    #[arg(long, value_name = "PATH", env = "NET64_BIN")]
    net64: Option<OsString>,
    /// Serve on this interface, which must have one queue, instead of on private veth pairs
    #[arg(long, value_name = "NAME", requires = "clients", help_heading = "Two hosts")]
    iface: Option<String>,
    /// The command that starts the clients, such as "ssh root@HOST net64-bench-path clients eth1"
    #[arg(long, value_name = "COMMAND", requires = "iface", help_heading = "Two hosts")]
    clients: Option<String>,
}

/// All that a workload needs to know.
pub struct Bench<'a> {
    pub run: &'a Run,
    pub options: &'a Options,
    real_link: Option<Rc<Link>>,
}

pub fn run(options: &Options, run: &Run, targets: &mut Targets) -> Result<()> {
    let real_link =
        options.iface.as_ref().zip(options.clients.as_ref()).map(|(iface, clients)| Link::real(iface, clients));
    let bench = &Bench { run, options, real_link: real_link.transpose()?.map(Rc::new) };
    println!("Over {}", options.iface.as_deref().unwrap_or("veth, where AF_XDP copies every packet"));
    let workloads = if options.workload.is_empty() { Workload::value_variants() } else { &options.workload };
    workloads.iter().try_for_each(|workload| match workload {
        Workload::Echo => saturation::run(bench, targets),
        Workload::World => games::run(bench, targets, &games::WORLD),
        Workload::Matches => games::run(bench, targets, &games::MATCHES),
        Workload::Latency => latency::run(bench),
        Workload::Recovery => faults::recovery::run(bench, targets),
        Workload::Flood => faults::flood::run(bench, targets),
        Workload::Overload => faults::overload::run(bench, targets),
        Workload::Footprint => footprint::run(bench, targets),
    })
}

impl<'a> Bench<'a> {
    pub fn link(&self) -> Result<Rc<Link>> {
        self.real_link.clone().map_or_else(|| Link::veth(self.run.cores.client).map(Rc::new), Ok)
    }

    pub fn net64(&self) -> Result<[OsString; 1]> {
        Ok([self.options.net64.clone().context("NET64_BIN does not name net64; run `cargo xtask bench`")?])
    }

    fn moderation(&self) -> Duration {
        Duration::from_micros(self.options.moderation.unwrap_or(if self.real_link.is_some() { 0 } else { 50 }))
    }

    /// A rig for each of a workload's contenders that the user wants, and for the baseline.
    fn rigs(
        &'a self,
        contenders: &'static [Contender],
        job: Job,
        traffic: impl Fn(&Contender) -> Traffic,
    ) -> Result<Vec<Rig<'a>>> {
        let Options { only, baseline, .. } = self.options;
        let chosen = contenders.iter().filter(|it| only.is_empty() || only.iter().any(|name| name == it.name));
        let baseline = (!baseline.is_empty()).then_some(&BASELINE);
        chosen.chain(baseline).map(|contender| Rig::new(self, contender, job, traffic(contender))).collect()
    }
}

/// Each contender's turns in one comparison.
struct Results<T>(Vec<(&'static str, Vec<T>)>);

impl<T> Results<T> {
    /// Has the rigs take turns, and prints what their routers say of it.
    fn measure(bench: &Bench<'_>, rigs: &mut [Rig<'_>], turn: impl FnMut(&mut Rig<'_>) -> Result<T>) -> Result<Self> {
        let turns = bench.run.interleave(rigs, turn)?;
        for Rig { contender, remark, .. } in &*rigs {
            remark.iter().for_each(|remark| println!("{}: {remark}", contender.name));
        }
        Ok(Self(rigs.iter().map(|rig| rig.contender.name).zip(turns).collect()))
    }

    fn of(&self, contender: &Contender) -> Option<&[T]> {
        self.0.iter().find(|(name, _)| *name == contender.name).map(|(_, turns)| &turns[..])
    }

    /// The one of `contenders` whose median `cost` is least.
    fn best(&self, contenders: &'static [Contender], cost: impl Fn(&T) -> f64) -> Option<&'static Contender> {
        let costs = contenders.iter().filter_map(|it| Some((it, Summary::by(self.of(it)?, &cost).median)));
        costs.min_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(contender, _)| contender)
    }

    fn ratio(&self, ours: &Contender, theirs: &Contender, figure: impl Fn(&T) -> f64) -> Option<Summary> {
        Some(Summary::ratio(self.of(ours)?, self.of(theirs)?, figure))
    }

    /// A row for each contender: its name, and then `cells`.
    fn rows<const N: usize>(&self, cells: impl Fn(&[T]) -> [String; N]) -> Vec<Vec<String>> {
        self.0.iter().map(|(name, turns)| [name.to_string()].into_iter().chain(cells(turns)).collect()).collect()
    }
}
