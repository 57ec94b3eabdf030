//! Every setting of a router, as a flag. The file, the environment and the manual all take theirs from here.

use std::iter::repeat;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::ValueEnum;
use net64_router::{
    BackendChoice, Config, Confinement, Limit, Listing, Lists, Policy, PortRange, TxPlacement, WaitStrategy,
};

use super::confine::parse_confine;
use super::pool::{PoolArgs, PoolOverride, parse_pool, policies};
use super::values::{
    Addresses, Switch, Timeout, at_least_one, parse_addresses, parse_coalesce, parse_endpoint, parse_lengths,
    parse_node_count, wait_parser,
};
use crate::hosts::Ranges;
use crate::logging::{LogFormat, LogLevel};

#[derive(clap::Args)]
pub struct Flags {
    /// Serve this interface's addresses, through XDP if the host allows it [default: none]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// Serve this address, or those of this host name. 0.0.0.0 means every IPv4 address, and :: every address [default:
    /// the addresses of --iface, or else loopback]
    #[arg(long, value_name = "ADDR", value_parser = parse_addresses, value_delimiter = ',')]
    listen: Vec<Addresses>,
    /// Let nodes use this port or range of ports. Nodes that name no port share the first one
    #[arg(long, value_name = "N|N-M", value_delimiter = ',', default_values_t = Config::default().ports)]
    port: Vec<PortRange>,
    /// How packets are received and sent. Only auto falls back to another backend
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    /// The socket at which nodes attach. Give nodes and the other commands the same path in NET64_CONTROL [default:
    /// /run/net64/control for root, and /tmp/net64-UID/control for a user]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Where the ranges of `net64 deny` and `net64 allow` are saved, in a folder for each control path [default:
    /// /var/lib/net64 for root and for the service, and ~/.local/state/net64 for a user]
    #[arg(long, value_name = "PATH")]
    state_dir: Option<PathBuf>,
    /// Let this user's nodes attach, isolated from other users' traffic. Root and whoever started the router always may
    /// attach, and are trusted [default: none]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    allow_user: Vec<String>,
    /// Let this user's nodes attach and share the router's frames. That saves a copy, and lets them read all traffic and
    /// send any packet [default: none]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    trust_user: Vec<String>,
    /// Limit a user's nodes, as in alice:port=27000-27009,pools=no,max-nodes=4. Other isolated users are kept off those
    /// ports, unless they are given them too
    #[arg(long, value_name = "USER:SETTING,...", value_parser = parse_confine)]
    confine: Vec<(String, Confinement)>,
    /// Give every node memory of its own, as an isolated one has, even if its user is trusted
    #[arg(long, switch())]
    isolate_all: bool,
    /// Let this user run the other commands, such as status, kick and capture. Root and whoever started the router
    /// always may [default: none]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    allow_admin: Vec<String>,
    /// Become this user after set-up [default: stay as started]
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// This host's number in a cluster, from 0 to 1023. It is part of every Net64 address that the router makes
    #[arg(long, value_name = "N", default_value_t = Policy::default().host, value_parser = parse_host_number)]
    host_number: u16,
    /// Replace the router that is running at the control path, if one is, and keep its nodes and sessions
    #[arg(long, switch())]
    takeover: bool,

    /// Serve /metrics, /live and /ready over HTTP here, to whoever can connect [default: nowhere]
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_endpoint, help_heading = "Monitoring")]
    metrics: Option<SocketAddr>,
    /// The format of the log, which goes to standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LogFormat::Text, help_heading = "Monitoring")]
    pub log_format: LogFormat,
    /// The lowest level of message that is logged
    #[arg(long, value_enum, value_name = "LEVEL", default_value_t = LogLevel::Info, help_heading = "Monitoring")]
    pub log_level: LogLevel,

    /// How many nodes can be attached at once, up to 256. Their memory is allocated at the start
    #[arg(long, value_name = "N", default_value_t = Config::default().max_nodes, help_heading = "Limits")]
    #[arg(value_parser = parse_node_count)]
    max_nodes: u16,
    /// How many packets a node may leave unread [default: 32768 / max-nodes, kept within 1024 to 4096]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    node_frames: Option<u32>,
    /// How many sessions there can be
    #[arg(long, value_name = "N", default_value_t = Config::default().max_sessions, help_heading = "Limits")]
    max_sessions: u32,
    /// How many sessions may be waiting to be accepted
    #[arg(long, value_name = "N", default_value_t = Policy::default().max_pending, help_heading = "Limits")]
    #[arg(value_parser = at_least_one)]
    max_pending: u32,

    /// How fast one IPv4 address or IPv6 /64 may send packets that belong to no accepted session. A burst of four
    /// seconds' worth is allowed. Unless this is set, the limit applies only while total-budget is running out [default:
    /// 2000]
    #[arg(long, value_name = "PACKETS_PER_SECOND")]
    #[arg(value_parser = at_least_one, help_heading = "Guard")]
    source_budget: Option<u32>,
    /// How fast all sources together may send packets that belong to no accepted session. A burst of a fifth of a
    /// second's worth is allowed
    #[arg(long, value_name = "PACKETS_PER_SECOND", default_value_t = Policy::default().total_budget)]
    #[arg(value_parser = at_least_one, help_heading = "Guard")]
    total_budget: u32,
    /// Drop datagrams whose payload length, in bytes, is outside this range [default: 0-16000]
    #[arg(long, value_name = "MIN-MAX", value_parser = parse_lengths, help_heading = "Guard")]
    length: Option<RangeInclusive<u16>>,
    /// Put these addresses, hosts or ranges on the deny list [default: none]
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', help_heading = "Guard")]
    pub deny: Vec<Ranges>,
    /// Put these addresses, hosts or ranges on the allow list [default: none]
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', help_heading = "Guard")]
    pub allow: Vec<Ranges>,
    /// Drop packets whose UDP checksum was left for a NIC to finish. Senders behind veth, tap and virtio leave it so
    #[arg(long, switch(), help_heading = "Guard")]
    strict_checksums: bool,

    #[command(flatten)]
    every_pool: PoolArgs,
    /// Give any of the pool settings above for some ports only, as in 7777:inherit,idle-timeout=2m or
    /// 27000-27009:debugger
    #[arg(long, value_name = "N|N-M:SETTING,...", value_parser = parse_pool, help_heading = "Pools")]
    pool: Vec<PoolOverride>,

    /// How many receive loops to run, at most one for each queue [default: up to half of the cores; 1 on sockets]
    #[arg(long, value_name = "N", help_heading = "Threads")]
    loops: Option<u32>,
    /// Where each receive loop's TX worker runs. Auto gives it a thread of its own if half of the cores then stay free
    #[arg(long, value_enum, default_value_t = TxWorker::Auto, help_heading = "Threads")]
    tx_worker: TxWorker,
    /// How an idle thread waits
    #[arg(long, default_value_t, value_parser = wait_parser(), help_heading = "Threads")]
    wait: WaitStrategy,
    /// How long a receive loop may let packets collect: up to 10ms, or "off". It does so for nodes that read only once a
    /// tick, and on a busy host for unmodified servers. Unless this is set, those get 800us [default: 500us]
    #[arg(long, value_name = "TIME", value_parser = parse_coalesce, help_heading = "Threads")]
    coalesce: Option<Timeout>,
    /// Pin the receive loops, and then the TX workers, to these cores in turn. The frames are put on the first core's
    /// NUMA node [default: any]
    #[arg(long, value_name = "CORE,...", value_delimiter = ',', help_heading = "Threads")]
    pin: Vec<usize>,

    /// Have each receive loop poll the NIC's driver, instead of waiting for interrupts. The NIC must be set to defer
    /// its interrupts
    #[arg(long, switch(), help_heading = "NIC")]
    busy_poll: bool,
    /// Run the XDP program that is pinned at this path on every frame that the router's own leaves to the kernel
    /// [default: none]
    #[arg(long, value_name = "PATH", help_heading = "NIC")]
    xdp_filter: Option<PathBuf>,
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

impl Flags {
    pub fn into_config(self) -> Config {
        let pools = policies(&self.pool, &self.every_pool);
        Config {
            iface: self.iface,
            listen: self.listen.into_iter().flat_map(|Addresses(addresses)| addresses).collect(),
            ports: self.port,
            backend: match self.backend {
                Backend::Auto => BackendChoice::Auto,
                Backend::Xdp => BackendChoice::Xdp,
                Backend::IoUring => BackendChoice::IoUring,
                Backend::Socket => BackendChoice::Socket,
            },
            control: self.control,
            state_dir: self.state_dir,
            allowed_users: self.allow_user,
            trusted_users: self.trust_user,
            confinements: self.confine,
            isolate_all: self.isolate_all,
            allowed_admins: self.allow_admin,
            user: self.user,
            takeover: self.takeover,
            max_nodes: self.max_nodes,
            node_frames: self.node_frames,
            max_sessions: self.max_sessions,
            policy: Policy {
                host: self.host_number,
                max_pending: self.max_pending,
                session_rate: self.every_pool.session_rate.map_or(Policy::default().session_rate, Limit::Hard),
                highest_port_rate: pools.iter().filter_map(|(_, pool)| pool.session_rate).max().unwrap_or(0),
                source_budget: self.source_budget.map_or(Policy::default().source_budget, Limit::Hard),
                total_budget: self.total_budget,
                lengths: self.length.unwrap_or(Policy::default().lengths),
                accept_partial_checksums: !self.strict_checksums,
                ..Policy::default()
            },
            pool: PoolArgs::default().policy(&self.every_pool),
            pools,
            lists: lists_of(self.allow, self.deny),
            loops: self.loops,
            tx_worker: match self.tx_worker {
                TxWorker::Auto => TxPlacement::Auto,
                TxWorker::Inline => TxPlacement::Inline,
                TxWorker::Thread => TxPlacement::Thread,
            },
            wait: self.wait,
            coalesce: self
                .coalesce
                .map_or(Config::default().coalesce, |Timeout(time)| Limit::Hard(time.unwrap_or_default())),
            pin: self.pin,
            busy_poll: self.busy_poll,
            xdp_filter: self.xdp_filter,
            metrics: self.metrics,
        }
    }
}

/// Returns the lists that the settings `allow` and `deny` give. A range that is in both is denied.
fn lists_of(allow: Vec<Ranges>, deny: Vec<Ranges>) -> Lists {
    let entries = |list: Vec<Ranges>, listing| list.into_iter().flat_map(|Ranges(ranges)| ranges).zip(repeat(listing));
    entries(allow, Listing::Allow).chain(entries(deny, Listing::Deny)).collect()
}

fn parse_host_number(text: &str) -> Result<u16, &'static str> {
    text.parse()
        .ok()
        .filter(|&number| number < net64_abi::address::Address::HOSTS)
        .ok_or("give a whole number from 0 to 1023")
}
