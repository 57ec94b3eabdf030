//! `net64 router`.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use net64_router::{BackendChoice, Config, PortRange, TxPlacement, WaitStrategy};
use signal_hook::consts::{SIGINT, SIGTERM};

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
    #[arg(long, value_name = "N", default_value_t = Config::default().max_pending, help_heading = "Limits")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    max_pending: u32,
    /// How fast one session may send. A second's worth may come at once
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = Config::default().session_rate)]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Limits")]
    session_rate: u32,
    /// How long a node has to accept a session
    #[arg(long, value_name = "TIME", default_value_t = Timeout(Some(Config::default().pending_timeout)))]
    #[arg(help_heading = "Limits")]
    pending_timeout: Timeout,
    /// How long an accepted session may be silent, or "off"
    #[arg(long, value_name = "TIME", default_value_t = Timeout(Config::default().idle_timeout))]
    #[arg(help_heading = "Limits")]
    idle_timeout: Timeout,
    /// Drop packets whose UDP checksum was left for a NIC to finish, as senders behind veth, tap and virtio leave it
    #[arg(long, help_heading = "Limits")]
    strict_checksums: bool,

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

pub fn wait_parser() -> impl TypedValueParser<Value = WaitStrategy> {
    PossibleValuesParser::new(["adaptive", "spin", "sleep"]).try_map(|name| name.parse::<WaitStrategy>())
}

fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| "give an IP address such as 192.0.2.1 or ::, and its ports with --port")
}

fn parse_coalesce(text: &str) -> Result<Timeout, &'static str> {
    let time = text.parse::<Timeout>().ok().filter(|time| time.0 <= Some(Duration::from_millis(10)));
    time.ok_or("give a time of at most 10ms with its unit, such as 200us, or \"off\"")
}

/// A time with its unit, or none.
#[derive(Clone, Copy)]
struct Timeout(Option<Duration>);

impl std::str::FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match humantime::parse_duration(text) {
            _ if text == "off" => Ok(Self(None)),
            Ok(time) if !time.is_zero() => Ok(Self(Some(time))),
            _ => Err("give a time with its unit, such as 500ms, 30s or 5m, or \"off\""),
        }
    }
}

impl std::fmt::Display for Timeout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some(time) => humantime::format_duration(time).fmt(f),
            None => f.write_str("off"),
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    // A reader of the log that goes away must not take the router with it.
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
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
        max_nodes: args.max_nodes,
        node_frames: args.node_frames,
        max_sessions: args.max_sessions,
        max_pending: args.max_pending,
        session_rate: args.session_rate,
        pending_timeout: args.pending_timeout.0.unwrap_or(Duration::MAX),
        idle_timeout: args.idle_timeout.0,
        strict_checksums: args.strict_checksums,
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
