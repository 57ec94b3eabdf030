//! The clients' sockets.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use anyhow::{Context, anyhow};
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Room for the descriptors that the process has open besides.
const OTHER_DESCRIPTORS: u64 = 64;

/// Non-blocking sockets, all connected to the server, so that the kernel turns away replies from anywhere else.
pub struct Clients {
    /// One socket for each client.
    pub sockets: Vec<UdpSocket>,
    /// The epoll instance that watches all the sockets. An event's data is the index of its socket.
    pub epoll: OwnedFd,
}

impl Clients {
    /// Opens `count` sockets. Nothing is sent.
    pub fn connect(server: SocketAddr, count: u32) -> anyhow::Result<Self> {
        raise_descriptor_limit(u64::from(count) + OTHER_DESCRIPTORS)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context("cannot make an epoll instance")?;

        let mut sockets = Vec::new();
        while sockets.len() < count as usize {
            let socket = open(server).map_err(|error| explain(error, server, sockets.len()))?;
            // With no server on a local port, a client may be given that very port, and would answer itself.
            if socket.local_addr()? == server {
                continue;
            }
            let index = epoll::EventData::new_u64(sockets.len() as u64);
            epoll::add(&epoll, &socket, index, epoll::EventFlags::IN).context("cannot watch a client's socket")?;
            sockets.push(socket);
        }
        Ok(Self { sockets, epoll })
    }
}

/// Whether this error is an ICMP message about an earlier datagram. The kernel hands that to whichever call on the
/// socket comes next, which then does nothing else.
pub fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable)
}

fn open(server: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn explain(error: io::Error, server: SocketAddr, opened: usize) -> anyhow::Error {
    let context = match Errno::from_io_error(&error) {
        Some(Errno::ADDRINUSE) => format!(
            "this host ran out of ports after {opened} clients; lower --clients, or widen the sysctl \
             net.ipv4.ip_local_port_range"
        ),
        Some(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::ADDRNOTAVAIL) => {
            format!("this host has no route to {server}; check the address, and `ip route get {}`", server.ip())
        }
        _ => format!("cannot open a socket to {server} for client {}", opened + 1),
    };
    anyhow!(error).context(context)
}

fn raise_descriptor_limit(needed: u64) -> anyhow::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_none_or(|current| current >= needed) {
        return Ok(());
    }

    // The hard limit moves only if it must, since that takes privileges.
    let raised = Rlimit { current: Some(needed), maximum: limit.maximum.map(|maximum| maximum.max(needed)) };
    setrlimit(Resource::Nofile, raised).with_context(|| {
        let maximum = limit.maximum.unwrap_or(u64::MAX);
        format!(
            "the clients need {needed} open files but the limit is {maximum}; lower --clients, or raise `ulimit -Hn`"
        )
    })
}
