//! `net64 router`.

mod pool;
mod values;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use net64_router::{BackendChoice, Cidr, Config, Listing, Policy, PoolPolicy, PortRange, TxPlacement, WaitStrategy};
use pool::{PoolArgs, parse_pool};
use signal_hook::consts::{SIGINT, SIGTERM};
pub use values::wait_parser;
use values::{Timeout, parse_address, parse_coalesce, parse_lengths};

use crate::control::ControlArg;

#[derive(clap::Args)]
pub struct Args {
    /// Serve this interface's addresses, through XDP where it can be had
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// Serve this address; 0.0.0.0 is all of IPv4, and :: is all [default: those of --iface, or else loopback]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Vec<IpAddr>,
    /// Let nodes have this port or range. Nodes that name no port share the first
    #[arg(long, value_name = "N|N-M", value_delimiter = ',', default_values_t = Config::default().ports)]
    port: Vec<PortRange>,
    /// How packets get in and out. Only auto falls back
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    #[command(flatten)]
    control: ControlArg,
    /// Let this user's nodes attach, besides root's and those of whoever started the router
    #[arg(long, value_name = "USER")]
    allow_user: Vec<String>,
    /// Let this user see the status, drain nodes and change the lists, besides root and whoever started the router
    #[arg(long, value_name = "USER")]
    allow_admin: Vec<String>,
    /// Become this user after set-up
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// Replace the router that is running at the control path, if one is, and keep its nodes and sessions
    #[arg(long)]
    takeover: bool,

    /// How many nodes can be attached at once, up to 256. Their memory is allocated at the start
    #[arg(long, value_name = "N", default_value_t = Config::default().max_nodes, help_heading = "Limits")]
    max_nodes: u16,
    /// How many packets a node may leave unread [default: 32768 / max-nodes, kept within 1024 to 4096]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    node_frames: Option<u32>,
    /// How many sessions there can be
    #[arg(long, value_name = "N", default_value_t = Config::default().max_sessions, help_heading = "Limits")]
    max_sessions: u32,
    /// How many of them may be waiting to be accepted
    #[arg(long, value_name = "N", default_value_t = Policy::default().max_pending, help_heading = "Limits")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    max_pending: u32,

    /// How fast one session may send. A second's worth may come at once
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = Policy::default().session_rate)]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Guard")]
    session_rate: u32,
    /// How fast one IPv4 address or IPv6 /64 may send what is never accepted. Four seconds' worth may come at once
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = Policy::default().source_budget)]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Guard")]
    source_budget: u32,
    /// The same for all sources together. A fifth of a second's worth may come at once
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = Policy::default().total_budget)]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Guard")]
    total_budget: u32,
    /// Drop datagrams whose payload has fewer bytes than this, or more [default: 0-16000]
    #[arg(long, value_name = "MIN-MAX", value_parser = parse_lengths, help_heading = "Guard")]
    length: Option<RangeInclusive<u16>>,
    /// Start with these on the deny list
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', help_heading = "Guard")]
    deny: Vec<Cidr>,
    /// Start with these on the allow list
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', help_heading = "Guard")]
    allow: Vec<Cidr>,
    /// Drop packets whose UDP checksum was left for a NIC to finish, as senders behind veth, tap and virtio leave it
    #[arg(long, help_heading = "Guard")]
    strict_checksums: bool,

    #[command(flatten)]
    every_pool: PoolArgs,
    /// Set any of those for some ports alone, as in 7777:inherit,idle-timeout=2m or 27000-27009:debugger
    #[arg(long, value_name = "N|N-M:SETTING,...", value_parser = parse_pool, help_heading = "Pools")]
    pool: Vec<(PortRange, PoolArgs)>,

    /// How many receive loops to run, at most one for each queue [default: up to half of the cores; 1 on sockets]
    #[arg(long, value_name = "N", help_heading = "Threads")]
    loops: Option<u32>,
    /// Where each loop's TX worker runs. Auto gives it a thread if that still leaves half of the cores
    #[arg(long, value_enum, default_value_t = TxWorker::Auto, help_heading = "Threads")]
    tx_worker: TxWorker,
    /// How an idle thread waits
    #[arg(long, default_value_t, value_parser = wait_parser(), help_heading = "Threads")]
    wait: WaitStrategy,
    /// How long a loop may let packets collect for nodes that read only once a tick, up to 10ms, or "off"
    #[arg(long, value_name = "TIME", default_value_t = Timeout(Config::default().coalesce))]
    #[arg(value_parser = parse_coalesce, help_heading = "Threads")]
    coalesce: Timeout,
    /// Run the loops, and then the TX workers, on these cores in turn, with the frames on the first one's NUMA node
    #[arg(long, value_name = "CORE,...", value_delimiter = ',', help_heading = "Threads")]
    pin: Vec<usize>,

    /// Have each loop drive its queues' driver, in place of interrupts. The NIC must be set to defer those
    #[arg(long, requires = "iface", help_heading = "NIC")]
    busy_poll: bool,
    /// Leave the UDP checksums of long replies to the NIC. Needs Linux 6.11, and in zero-copy mode a driver that can
    #[arg(long, requires = "iface", help_heading = "NIC")]
    checksum_offload: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Auto,
    Xdp,
    IoUring,
    Socket,
}

#[derive(Clone, Copy, ValueEnum)]
enum TxWorker {
    Auto,
    Inline,
    Thread,
}

pub fn run(args: Args) -> Result<()> {
    // A reader of the log that goes away must not take the router with it.
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let pool = args.every_pool.over(PoolPolicy::default());
    let allowed = args.allow.into_iter().map(|range| (range, Listing::Allow));
    let config = Config {
        iface: args.iface,
        listen: args.listen,
        ports: args.port,
        backend: match args.backend {
            Backend::Auto => BackendChoice::Auto,
            Backend::Xdp => BackendChoice::Xdp,
            Backend::IoUring => BackendChoice::IoUring,
            Backend::Socket => BackendChoice::Socket,
        },
        control: args.control.path(),
        allowed_users: args.allow_user,
        allowed_admins: args.allow_admin,
        user: args.user,
        takeover: args.takeover,
        max_nodes: args.max_nodes,
        node_frames: args.node_frames,
        max_sessions: args.max_sessions,
        policy: Policy {
            max_pending: args.max_pending,
            session_rate: args.session_rate,
            source_budget: args.source_budget,
            total_budget: args.total_budget,
            lengths: args.length.unwrap_or(Policy::default().lengths),
            accept_partial_checksums: !args.strict_checksums,
            ..Policy::default()
        },
        pool,
        pools: args.pool.iter().map(|(ports, settings)| (*ports, settings.over(pool))).collect(),
        lists: allowed.chain(args.deny.into_iter().map(|range| (range, Listing::Deny))).collect(),
        loops: args.loops,
        tx_worker: match args.tx_worker {
            TxWorker::Auto => TxPlacement::Auto,
            TxWorker::Inline => TxPlacement::Inline,
            TxWorker::Thread => TxPlacement::Thread,
        },
        wait: args.wait,
        coalesce: args.coalesce.0,
        pin: args.pin,
        busy_poll: args.busy_poll,
        checksum_offload: args.checksum_offload,
    };
    let (stop, on_signal) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, on_signal.try_clone()?)?;
    }
    net64_router::serve(&config, stop.as_fd())
}
