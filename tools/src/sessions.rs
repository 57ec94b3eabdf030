//! `net64 sessions` and `net64 kick`.

use std::collections::BTreeSet;
use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_router::admin::{Request, Session};
use net64_router::list_changes::{Change, ChangeRequest, Group, Terms};
use net64_router::status::Status;
use net64_router::{Cidr, Listing};

use crate::bridge::Records;
use crate::control::ControlArg;
use crate::hosts::{self, Ranges};
use crate::{lists, text};

/// The most sessions in one request, so that the router's control thread is never busy with one for long.
const KICKS_AT_ONCE: usize = 1024;

#[derive(clap::Args)]
pub struct Selection {
    /// A session such as s0.17.3, a client's ADDR:PORT, its address or host name, or a range of addresses
    #[arg(value_name = "WHO", value_parser = Target::parse)]
    who: Vec<Target>,
    /// Only sessions of the nodes with this address, name or pid
    #[arg(long)]
    node: Option<String>,
    /// Only sessions on this port of the router
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Only sessions that are not accepted yet
    #[arg(long)]
    pending: bool,
    #[command(flatten)]
    control: ControlArg,
}

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    selection: Selection,
    /// Print a line of JSON for each session, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct KickArgs {
    #[command(flatten)]
    selection: Selection,
    /// Also put each client's address on the deny list, unless it is on the allow list. Otherwise its next packet opens
    /// a new session
    #[arg(long)]
    deny: bool,
    /// Deny only for this long, such as 90s, 1h or 7d [default: until the address is removed]
    #[arg(long = "for", value_name = "TIME", value_parser = lists::parse_lifetime, requires = "deny")]
    lifetime: Option<Duration>,
    /// Deny each client only on the port that its session has [default: on every port]
    #[arg(long, requires = "deny")]
    port_only: bool,
    /// Deny even if the router cannot save the bans, in which case they end with the router
    #[arg(long, requires = "deny")]
    force: bool,
}

#[derive(Clone)]
enum Target {
    Session(String),
    Client(Vec<SocketAddr>),
    Ranges(Ranges),
}

impl Target {
    fn parse(text: &str) -> Result<Self, String> {
        let is_session = |rest: &str| rest.split('.').map(|part| part.parse::<u32>().is_ok()).eq([true; 3]);
        if text.strip_prefix('s').is_some_and(is_session) {
            return Ok(Self::Session(text.to_owned()));
        }
        if text.starts_with('[') || text.matches(':').count() == 1 {
            return hosts::parse_endpoints(text, "198.51.100.7:27005").map(Self::Client);
        }
        text.parse().map(Self::Ranges).map_err(|advice| {
            let general = "give a session such as s0.17.3, ADDR:PORT, an address, a known host or a range; for a node, \
                           use --node";
            if text.contains('/') { advice } else { general.to_owned() }
        })
    }

    fn matches(&self, session: &Session) -> bool {
        match self {
            Self::Session(address) => session.session == *address,
            Self::Client(addresses) => addresses
                .iter()
                .any(|client| session.peer == SocketAddr::new(client.ip().to_canonical(), client.port())),
            Self::Ranges(Ranges(ranges)) => ranges.iter().any(|range| range.contains(session.peer.ip())),
        }
    }
}

impl Selection {
    /// Fetches the selected sessions, and returns them with the router's control path.
    fn sessions(self) -> Result<(Vec<Session>, Option<PathBuf>)> {
        let control = self.control.path();
        let nodes = self.node.map(|wanted| addresses_of(&wanted, control.as_deref())).transpose()?;

        let mut sessions = Session::fetch_all(control.as_deref())?;
        sessions.retain(|session| {
            (self.who.is_empty() || self.who.iter().any(|who| who.matches(session)))
                && nodes.as_ref().is_none_or(|nodes| nodes.contains(&session.node))
                && self.port.is_none_or(|port| session.local.port() == port)
                && !(self.pending && session.accepted)
        });
        Ok((sessions, control))
    }
}

/// Returns the addresses of the nodes that have `wanted` as their address, name or pid.
fn addresses_of(wanted: &str, control: Option<&Path>) -> Result<Vec<String>> {
    let mut nodes = Status::fetch(control)?.nodes;
    nodes.retain(|node| node.address == wanted || node.name == wanted || node.pid.to_string() == wanted);
    ensure!(!nodes.is_empty(), "no node has the address, name or pid {wanted:?}: `net64 status` lists them");
    Ok(nodes.into_iter().map(|node| node.address).collect())
}

#[derive(serde::Serialize)]
struct Listed {
    #[serde(flatten)]
    session: Session,
    /// The address at which a server behind a bridge sees the client.
    source: Option<Ipv4Addr>,
}

pub fn list(ListArgs { selection, json }: ListArgs) -> Result<()> {
    let (sessions, control) = selection.sessions()?;
    let nodes = Status::fetch(control.as_deref())?.nodes.into_iter();
    let bridges: HashMap<_, _> =
        nodes.filter_map(|node| Some((node.address, Records::of_process(node.pid)?))).collect();
    let with_source = |session: Session| {
        let source = bridges.get(&session.node).map(|records| records.source_of(session.peer.ip()));
        Listed { session, source }
    };
    let sessions: Vec<_> = sessions.into_iter().map(with_source).collect();

    let mut out = io::BufWriter::new(io::stdout().lock());
    let printed = if json { print_json(&mut out, &sessions) } else { print_table(&mut out, &sessions) };
    crate::unless_cut_off(printed.and_then(|()| out.flush()))
}

fn print_json(out: &mut impl Write, sessions: &[Listed]) -> io::Result<()> {
    for session in sessions {
        writeln!(out, "{}", serde_json::to_string(session)?)?;
    }
    Ok(())
}

fn print_table(out: &mut impl Write, sessions: &[Listed]) -> io::Result<()> {
    let width = sessions.iter().map(|listed| listed.session.peer.to_string().len()).fold("CLIENT".len(), usize::max);
    let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let last = if sessions.iter().any(|listed| listed.source.is_some()) { "  SOURCE" } else { "" };
    writeln!(
        out,
        "SESSION               {:<width$}   PORT  NODE           STATE           AGE    IDLE{last}",
        "CLIENT"
    )?;
    for Listed { session, source } in sessions {
        let Session { session, peer, local, node, accepted, established, age_seconds, idle_seconds, .. } = session;
        let source = source.map(|source| format!("  {source}")).unwrap_or_default();
        let port = local.port();
        let state = match (accepted, established) {
            (false, _) => "pending",
            (true, false) => "accepted",
            (true, true) => "established",
        };
        let age = span(*age_seconds);
        let idle = span(*idle_seconds);
        writeln!(out, "{session:<21} {peer:<width$}  {port:>5}  {node:<13}  {state:<11}  {age:>6}  {idle:>6}{source}")?;
    }
    Ok(())
}

pub fn kick(KickArgs { selection, deny, lifetime, port_only, force }: KickArgs) -> Result<()> {
    let is_narrowed =
        !selection.who.is_empty() || selection.node.is_some() || selection.port.is_some() || selection.pending;
    ensure!(is_narrowed, "say whom to kick: a session, a client's address, --node, --port or --pending");

    let (sessions, control) = selection.sessions()?;
    let undone = if deny { ". Nobody was denied: `net64 deny` needs no session" } else { "" };
    ensure!(!sessions.is_empty(), "no session matches: `net64 sessions` lists them{undone}");

    // Denying comes first, or a client could be back before it is denied.
    if deny {
        deny_clients(&sessions, lifetime, port_only, force, control.as_deref()).context("nobody was kicked")?;
    }

    let mut kicked = 0;
    for batch in sessions.chunks(KICKS_AT_ONCE) {
        let request = Request::Kick { sessions: batch.iter().map(|session| session.id).collect() };
        kicked += request.ask::<Vec<u64>>(control.as_deref())?.len();
    }
    eprintln!("kicked {kicked} session{}", if kicked == 1 { "" } else { "s" });
    Ok(())
}

fn deny_clients(
    sessions: &[Session],
    lifetime: Option<Duration>,
    port_only: bool,
    force: bool,
    control: Option<&Path>,
) -> Result<()> {
    let until = lifetime.map(lists::expiry_after);
    let entries = BTreeSet::from_iter(sessions.iter().map(|session| {
        let port = NonZeroU16::new(session.local.port()).filter(|_| port_only);
        (Cidr::from(session.peer.ip()), Terms { listing: Listing::Deny, port, until })
    }));

    let change = Change::Add(Group::gather(entries.iter().copied()));
    let changed = lists::submit(ChangeRequest { change, named: BTreeSet::new(), force }, control)?;
    let allowed = BTreeSet::from_iter(changed.kept_allowed);
    let partly_allowed: BTreeSet<_> = changed.still_allowed.into_iter().map(|(range, _)| range).collect();
    for (range, Terms { port, .. }) in entries.iter().filter(|(range, _)| !allowed.contains(range)) {
        match port {
            Some(port) => eprintln!("denied {range} on port {port}"),
            None if partly_allowed.contains(range) => eprintln!("denied {range}, except on the ports that allow it"),
            None => eprintln!("denied {range}"),
        }
    }
    Ok(())
}
