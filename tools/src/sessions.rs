//! `net64 sessions` and `net64 kick`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use net64_router::admin::{Request, Session, SessionPage};
use net64_router::status::Status;
use net64_router::{Cidr, Listing};

use crate::control::ControlArg;
use crate::text;

/// The most sessions in one request, so that the router's control thread is never busy with one for long.
const KICKS_AT_ONCE: usize = 1024;

#[derive(clap::Args)]
pub struct Selection {
    /// A session such as s0.17.3, a client's ADDR:PORT, its address, or a range of addresses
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
    /// Also put each client's address on the deny list. Otherwise its next packet opens a new session
    #[arg(long)]
    deny: bool,
}

#[derive(Clone)]
enum Target {
    Session(String),
    Client(SocketAddr),
    Range(Cidr),
}

impl Target {
    fn parse(text: &str) -> Result<Self, String> {
        let is_session = |rest: &str| rest.split('.').map(|part| part.parse::<u32>().is_ok()).eq([true; 3]);
        if text.strip_prefix('s').is_some_and(is_session) {
            return Ok(Self::Session(text.to_owned()));
        }
        match text.parse::<SocketAddr>() {
            Ok(client) => Ok(Self::Client(SocketAddr::new(client.ip().to_canonical(), client.port()))),
            Err(_) if text.contains('/') => text.parse().map(Self::Range),
            Err(_) => text.parse().map(Self::Range).map_err(|_| {
                "give a session such as s0.17.3, ADDR:PORT, an address or a range; for a node, use --node".to_owned()
            }),
        }
    }

    fn matches(&self, session: &Session) -> bool {
        match self {
            Self::Session(address) => session.session == *address,
            Self::Client(client) => session.peer == *client,
            Self::Range(range) => range.contains(session.peer.ip()),
        }
    }
}

impl Selection {
    /// Fetches the selected sessions, and returns them with the router's control path.
    fn sessions(self) -> Result<(Vec<Session>, Option<PathBuf>)> {
        let control = self.control.path();
        let nodes = self.node.map(|wanted| addresses_of(&wanted, control.as_deref())).transpose()?;

        let mut sessions = Vec::new();
        let mut next = Some(0);
        while let Some(from) = next {
            let page: SessionPage = Request::Sessions { from }.ask(control.as_deref())?;
            sessions.extend(page.sessions.into_iter().filter(|session| {
                (self.who.is_empty() || self.who.iter().any(|who| who.matches(session)))
                    && nodes.as_ref().is_none_or(|nodes| nodes.contains(&session.node))
                    && self.port.is_none_or(|port| session.local.port() == port)
                    && !(self.pending && session.accepted)
            }));
            next = page.next;
        }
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

pub fn list(ListArgs { selection, json }: ListArgs) -> Result<()> {
    let (sessions, _) = selection.sessions()?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    let printed = if json { print_json(&mut out, &sessions) } else { print_table(&mut out, &sessions) };
    crate::unless_cut_off(printed.and_then(|()| out.flush()))
}

fn print_json(out: &mut impl Write, sessions: &[Session]) -> io::Result<()> {
    for session in sessions {
        writeln!(out, "{}", serde_json::to_string(session)?)?;
    }
    Ok(())
}

fn print_table(out: &mut impl Write, sessions: &[Session]) -> io::Result<()> {
    let width = sessions.iter().map(|session| session.peer.to_string().len()).fold("CLIENT".len(), usize::max);
    let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    writeln!(out, "SESSION               {:<width$}   PORT  NODE           STATE           AGE    IDLE", "CLIENT")?;
    for Session { session, peer, local, node, accepted, established, age_seconds, idle_seconds, .. } in sessions {
        let port = local.port();
        let state = match (accepted, established) {
            (false, _) => "pending",
            (true, false) => "accepted",
            (true, true) => "established",
        };
        let age = span(*age_seconds);
        let idle = span(*idle_seconds);
        writeln!(out, "{session:<21} {peer:<width$}  {port:>5}  {node:<13}  {state:<11}  {age:>6}  {idle:>6}")?;
    }
    Ok(())
}

pub fn kick(KickArgs { selection, deny }: KickArgs) -> Result<()> {
    let is_narrowed =
        !selection.who.is_empty() || selection.node.is_some() || selection.port.is_some() || selection.pending;
    ensure!(is_narrowed, "say whom to kick: a session, a client's address, --node, --port or --pending");

    let (sessions, control) = selection.sessions()?;
    let undone = if deny { ". Nobody was denied: `net64 deny` needs no session" } else { "" };
    ensure!(!sessions.is_empty(), "no session matches: `net64 sessions` lists them{undone}");

    // Denying comes first, or a client could be back before it is denied.
    if deny {
        let ranges: BTreeSet<Cidr> = sessions.iter().map(|session| session.peer.ip().into()).collect();
        let request = Request::List { ranges: ranges.iter().copied().collect(), listing: Listing::Deny };
        request.ask::<()>(control.as_deref())?;
        for range in &ranges {
            eprintln!("denied {range}");
        }
    }

    let mut kicked = 0;
    for batch in sessions.chunks(KICKS_AT_ONCE) {
        let request = Request::Kick { sessions: batch.iter().map(|session| session.id).collect() };
        kicked += request.ask::<Vec<u64>>(control.as_deref())?.len();
    }
    eprintln!("kicked {kicked} session{}", if kicked == 1 { "" } else { "s" });
    Ok(())
}
