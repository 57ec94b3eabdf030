//! `net64 bridge`: a node in front of a UDP server that knows nothing of Net64.
//!
//! Each session gets a socket of its own to the server, which thus sees each client at a port of its own.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use net64_node::{Event, Node, Outbox, SendError, Session};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::attach::NodeArgs;

/// The epoll token of the inbox. The other tokens are sessions' addresses, and no session has this one.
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
    /// datagram of its handshake [default: when the client sends again after a reply, or when a reply is over three
    /// times what the client sent]
    #[arg(long, value_name = "HEX", value_parser = parse_bytes)]
    accept_reply: Option<Box<[u8]>>,
    /// In a pool that places sessions by token, send replies to the address from which a session's token last came.
    /// Whoever has a token can then aim its replies at anybody [default: replies go to the address that opened the
    /// session]
    #[arg(long)]
    follow_moves: bool,
    #[command(flatten)]
    node: NodeArgs,
}

fn parse_server(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; give an address and a port, such as 127.0.0.1:27015"))?;
    // A server that was named by `localhost` more likely listens on IPv4.
    let server = found.min_by_key(SocketAddr::is_ipv6).ok_or("that name has no address")?;
    Ok(crate::load::one_server(server)?)
}

fn parse_bytes(text: &str) -> Result<Box<[u8]>, &'static str> {
    hex::decode(text).map(Vec::into).map_err(|_| "give two hexadecimal digits for each byte, such as ffffffff42")
}

struct Bridge {
    server: SocketAddr,
    port: u16,
    accept_reply: Option<Box<[u8]>>,
    follow_moves: bool,
    out: Outbox,
    epoll: OwnedFd,
    upstreams: HashMap<Session, Upstream>,
    /// The local address of the newest upstream socket.
    newest_upstream: Option<SocketAddr>,
    buffer: Vec<u8>,
    next_warning: Instant,
}

/// One session's socket to the server.
struct Upstream {
    socket: UdpSocket,
    was_answered: bool,
}

pub fn run(Args { to: server, accept_reply, follow_moves, node }: Args) -> Result<()> {
    net64_router::raise_descriptor_limit();
    connect(server).with_context(|| format!("cannot reach {server}"))?;
    let (mut inbox, out) = node.attach(Node::builder().name("bridge"))?;

    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    let readable = inbox.descriptor()?;
    epoll::add(&epoll, &readable, EventData::new_u64(INBOX), EventFlags::IN)?;
    eprintln!("bridging port {} to {server}", inbox.port());

    let mut bridge = Bridge {
        server,
        port: inbox.port(),
        accept_reply,
        follow_moves,
        buffer: vec![0; out.max_payload() + 1],
        out,
        epoll,
        upstreams: HashMap::new(),
        newest_upstream: None,
        next_warning: Instant::now(),
    };

    let mut events = [MaybeUninit::uninit(); 256];
    loop {
        let ready = match epoll::wait(&bridge.epoll, &mut events, None) {
            Err(rustix::io::Errno::INTR) => continue,
            outcome => outcome?.0,
        };
        for source in ready.iter() {
            let token = { source.data }.u64();
            if token == INBOX {
                for event in &inbox.try_recv()? {
                    bridge.handle(event)?;
                }
            } else {
                bridge.relay_replies(Session::from_bits(token));
            }
        }
        bridge.out.flush();
    }
}

fn connect(server: SocketAddr) -> io::Result<UdpSocket> {
    let local_ip = match server.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((local_ip, 0))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl Bridge {
    fn handle(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Opened { session, peer, .. } | Event::Inherited { session, peer, .. } => {
                // A bridge that sent to itself would go on opening sessions until it had no socket left.
                let is_itself = self.server.port() == self.port && self.newest_upstream == Some(peer);
                ensure!(
                    !is_itself,
                    "{} leads back to this bridge: have the server listen on another port",
                    self.server
                );
                if let Err(error) = self.open(session) {
                    self.warn(format_args!("turning {peer} away: {error}"));
                    self.out.close(session);
                }
            }
            Event::Packet { session, payload, .. } => {
                let Some(upstream) = self.upstreams.get(&session) else { return Ok(()) };
                if upstream.was_answered && self.accept_reply.is_none() {
                    _ = self.out.accept(session);
                }
                if let Err(error) = upstream.socket.send(payload) {
                    self.report_socket_error(&error);
                }
            }
            Event::NewAddress { session, peer, .. } if self.follow_moves => _ = self.out.confirm_address(session, peer),
            Event::Closed { session, .. } => _ = self.upstreams.remove(&session),
            _ => {}
        }
        Ok(())
    }

    fn open(&mut self, session: Session) -> io::Result<()> {
        let socket = connect(self.server)?;
        epoll::add(&self.epoll, &socket, EventData::new_u64(session.to_bits()), EventFlags::IN)?;
        self.newest_upstream = Some(socket.local_addr()?);
        self.upstreams.insert(session, Upstream { socket, was_answered: false });
        Ok(())
    }

    fn relay_replies(&mut self, session: Session) {
        for _ in 0..TURN_REPLIES {
            let Some(upstream) = self.upstreams.get_mut(&session) else { return };
            let reply = match upstream.socket.recv(&mut self.buffer) {
                Ok(len) => &self.buffer[..len],
                Err(error) => return self.report_socket_error(&error),
            };
            upstream.was_answered = true;
            if self.accept_reply.as_ref().is_some_and(|start| reply.starts_with(start)) {
                _ = self.out.accept(session);
            }

            let mut sent = self.out.send(session, reply);
            if sent == Err(SendError::NotAccepted) && self.accept_reply.is_none() {
                sent = self.out.accept(session).and_then(|()| self.out.send(session, reply));
            }
            if let Err(error @ (SendError::NotAccepted | SendError::TooLarge { .. } | SendError::Full)) = sent {
                self.warn(format_args!("dropped a reply: {error}"));
            }
        }
    }

    fn report_socket_error(&mut self, error: &io::Error) {
        if error.kind() != ErrorKind::WouldBlock {
            let server = self.server;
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
