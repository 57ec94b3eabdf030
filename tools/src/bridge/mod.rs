//! `net64 bridge`: a node in front of a UDP server that knows nothing of Net64.
//!
//! Each client gets a socket of its own to the server, from a loopback address that stands for the client's.

mod flows;
mod room;
mod sources;
mod upstream;

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flows::{FlowId, Flows, Traffic};
use net64_node::{CloseReason, Event, Node, Outbox, SendError, Session};
use room::Room;
pub use room::ephemeral_ports;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
pub use sources::Records;
use upstream::{Server, Upstream};

use crate::attach::NodeArgs;

/// The epoll token of the inbox. The other tokens name flows, and no flow has this one.
const INBOX: u64 = 0;

/// The most replies read for one client in a turn, so that none keeps the others waiting.
const TURN_REPLIES: usize = 16;

/// The least time between two warnings.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The server's address, such as 127.0.0.1:27015. Have it listen where clients cannot reach it directly
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_server)]
    to: SocketAddr,
    /// Accept a session only when the server sends it a datagram that starts with these bytes, such as the last
    /// datagram of its handshake [default: let every client in, and vouch for none]
    #[arg(long, value_name = "HEX", value_parser = parse_bytes)]
    accept_reply: Option<Box<[u8]>>,
    /// In a pool that places sessions by token, send replies to the address from which a session's token last came.
    /// Whoever has a token can then aim its replies at anybody [default: replies go to the address that opened the
    /// session]
    #[arg(long)]
    follow_moves: bool,
    /// Have the server see every client at one address [default: if it listens on 127.0.0.1, each client's address has a
    /// loopback address of its own there, which `net64 sessions` shows]
    #[arg(long)]
    one_source: bool,
    #[command(flatten)]
    node: NodeArgs,
}

fn parse_server(text: &str) -> Result<SocketAddr, String> {
    let server = crate::hosts::parse_endpoint(text, "127.0.0.1:27015")?;
    Ok(crate::load::one_server(server)?)
}

fn parse_bytes(text: &str) -> Result<Box<[u8]>, &'static str> {
    hex::decode(text).map(Vec::into).map_err(|_| "give two hexadecimal digits for each byte, such as ffffffff42")
}

struct Bridge {
    server: Server,
    has_heard_server: bool,
    port: u16,
    accept_reply: Option<Box<[u8]>>,
    follow_moves: bool,
    out: Outbox,
    epoll: OwnedFd,
    flows: Flows<Upstream>,
    /// The local address of the newest socket to the server.
    newest_upstream: Option<SocketAddr>,
    buffer: Vec<u8>,
    has_been_full: bool,
    next_warning: Instant,
}

pub fn run(Args { to, accept_reply, follow_moves, one_source, node }: Args) -> Result<()> {
    net64_router::raise_descriptor_limit();
    let mut server = Server::new(to, one_source)?;
    server.warn_if_public();
    let (mut inbox, out) = node.attach(Node::builder().name("bridge").keep_while_sending())?;

    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    let readable = inbox.descriptor()?;
    epoll::add(&epoll, &readable, EventData::new_u64(INBOX), EventFlags::IN)?;
    eprintln!("bridging port {} to {to}", inbox.port());

    let mut bridge = Bridge {
        server,
        has_heard_server: false,
        port: inbox.port(),
        accept_reply,
        follow_moves,
        buffer: vec![0; out.max_payload() + 1],
        out,
        epoll,
        flows: Flows::new(Room::of_this_process()),
        newest_upstream: None,
        has_been_full: false,
        next_warning: Instant::now(),
    };

    let mut events = [MaybeUninit::uninit(); 256];
    loop {
        let ready = match epoll::wait(&bridge.epoll, &mut events, None) {
            Err(Errno::INTR) => continue,
            outcome => outcome?.0,
        };
        let now = Instant::now();
        bridge.flows.expire(now);
        for source in ready.iter() {
            let token = { source.data }.u64();
            if token == INBOX {
                for event in &inbox.try_recv()? {
                    bridge.handle(event, now)?;
                }
            } else {
                bridge.relay_replies(token, now);
            }
        }
        bridge.out.flush();
    }
}

/// Whether opening a socket has failed for want of something that closing another gives back.
fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::ADDRINUSE | Errno::NOBUFS))
}

impl Bridge {
    fn handle(&mut self, event: Event<'_>, now: Instant) -> Result<()> {
        match event {
            Event::Opened { session, peer, info, .. } => {
                // A bridge that sent to itself would go on opening sessions until it had no socket left.
                let is_itself = self.server.address().port() == self.port && self.newest_upstream == Some(peer);
                ensure!(
                    !is_itself,
                    "{} leads back to this bridge: have the server listen on another port",
                    self.server.address()
                );
                self.welcome(session, peer, now);
                self.flows.set_local_ip(session, info.local_addr().ip());
            }
            Event::Inherited { session, peer, .. } | Event::Connected { session, peer, .. } => {
                self.welcome(session, peer, now)
            }
            Event::Unreachable { peer, .. } => {
                self.warn(format_args!("dropped a reply: the router cannot reach {peer}"))
            }
            Event::Packet { session, payload, .. } => self.relay_request(session, payload, now),
            Event::NewAddress { session, peer, .. } if self.follow_moves => _ = self.out.confirm_address(session, peer),
            Event::Closed { session, reason: CloseReason::Kicked, .. } => self.flows.forget(session),
            Event::Closed { session, peer, .. } => self.flows.end_session(session, peer, now),
            _ => {}
        }
        Ok(())
    }

    /// Gives a new session its client's last flow or else a new one, and admits it unless the server is to decide.
    fn welcome(&mut self, session: Session, peer: SocketAddr, now: Instant) {
        let resumed = self.flows.resume(session, peer, now);
        // The server does not repeat its handshake for a client that it still knows.
        let was_accepted = resumed.is_some_and(|flow| flow.was_accepted);
        if resumed.is_none()
            && let Err(error) = self.open(session, peer, now)
        {
            self.warn(format_args!("turning {peer} away: {error}"));
            self.out.close(session);
        } else if self.accept_reply.is_none() || was_accepted {
            _ = self.out.admit(session);
        }
    }

    /// Opens a flow for a session. Others make way if need be.
    fn open(&mut self, session: Session, peer: SocketAddr, now: Instant) -> io::Result<()> {
        while self.flows.is_full() && self.make_room() {}
        let upstream = match self.server.connect(peer) {
            // Other programs have taken the descriptors or the ports that the bridge counted on.
            Err(error) if is_shortage(&error) && self.make_room() => self.server.connect(peer)?,
            outcome => outcome?,
        };
        epoll::add(&self.epoll, &upstream.socket, EventData::new_u64(self.flows.next_id()), EventFlags::IN)?;
        self.newest_upstream = Some(rustix::net::getsockname(&upstream.socket)?.try_into()?);
        self.flows.insert(session, peer, upstream, now);
        Ok(())
    }

    /// Ends the least established flow, and returns whether there was one that could be ended.
    fn make_room(&mut self) -> bool {
        let Some(flow) = self.flows.evict() else { return false };
        if let Some(session) = flow.session {
            self.out.close(session);
        }
        if !std::mem::replace(&mut self.has_been_full, true) {
            eprintln!("descriptors or ports are short, so the least established clients make way for new ones");
        }
        true
    }

    fn record(&mut self, id: FlowId, traffic: Traffic, now: Instant) {
        if let Some(flow) = self.flows.record(id, traffic, now) {
            flow.upstream.keep_source();
        }
        // The server may have started after the bridge.
        if matches!(traffic, Traffic::FromServer) && !std::mem::replace(&mut self.has_heard_server, true) {
            self.server.warn_if_public();
        }
    }

    fn relay_request(&mut self, session: Session, payload: &[u8], now: Instant) {
        let Some(id) = self.flows.find(session) else { return };
        self.record(id, Traffic::FromClient, now);
        if let Some(Err(error)) =
            self.flows.get(id).map(|flow| rustix::net::send(&flow.upstream.socket, payload, SendFlags::empty()))
        {
            self.report_socket_error(error);
        }
    }

    fn relay_replies(&mut self, id: FlowId, now: Instant) {
        for _ in 0..TURN_REPLIES {
            let Some(flow) = self.flows.get(id) else { return };
            let len = match rustix::net::recv(&flow.upstream.socket, &mut self.buffer, RecvFlags::empty()) {
                Ok((len, _)) => len,
                Err(error) => return self.report_socket_error(error),
            };
            // Where clients need a token or the server's word, a late reply must not let one in without.
            let is_welcome = (self.accept_reply.is_none() || flow.was_accepted) && !self.out.pool_has_tokens();
            let sent = match flow.session {
                Some(session) => {
                    self.record(id, Traffic::FromServer, now);
                    if self.accept_reply.as_ref().is_some_and(|start| self.buffer[..len].starts_with(start)) {
                        self.record(id, Traffic::Acceptance, now);
                        _ = self.out.accept(session);
                    }
                    self.out.send(session, &self.buffer[..len])
                }
                None if is_welcome => self.out.send_first_from(flow.local_ip, flow.peer, &self.buffer[..len]),
                None => Err(SendError::Closed),
            };
            if let Err(error) = sent {
                self.warn(format_args!("dropped a reply: {error}"));
            }
        }

        // Only a socket with a backlog can have overflowed.
        if let Some(dropped @ 1..) = self.flows.get(id).map(|flow| flow.upstream.socket.take_new_drops()) {
            self.warn(format_args!(
                "dropped {dropped} replies, which the server sent faster than they could be passed on"
            ));
        }
    }

    fn report_socket_error(&mut self, error: Errno) {
        if error != Errno::AGAIN {
            let server = self.server.address();
            self.warn(format_args!("cannot reach the server at {server}: {error}"));
        }
    }

    /// Prints a warning, unless another was printed within [`WARNING_INTERVAL`].
    fn warn(&mut self, message: std::fmt::Arguments<'_>) {
        if Instant::now() >= self.next_warning {
            self.next_warning = Instant::now() + WARNING_INTERVAL;
            eprintln!("{message}");
        }
    }
}
