//! A standalone router's sockets on systems other than Linux, with only the calls that all of them have.
//!
//! So the system chooses each datagram's source address, and nothing is known of a received one's address or TOS.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Written};
use net64_engine::{Ingress, Nanos, Source};
use rustix::fd::{AsFd, BorrowedFd};
use socket2::{Domain, Type};

use super::{probe_source, scope_of};
use crate::{receive_copy, socket_address};

/// The most datagrams that are taken from one socket in a turn.
const BATCH: usize = 64;

/// The size that each socket asks for, for each of its buffers. The defaults hold only a few dozen datagrams.
const BUFFER_BYTES: usize = 4 << 20;

pub(super) struct Socket {
    socket: UdpSocket,
    address: SocketAddr,
}

impl Socket {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        match address {
            SocketAddr::V4(_) => socket.set_broadcast(true)?,
            SocketAddr::V6(_) => socket.set_only_v6(true)?,
        }
        // A system that allows less keeps its defaults.
        _ = socket.set_recv_buffer_size(BUFFER_BYTES);
        _ = socket.set_send_buffer_size(BUFFER_BYTES);
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        let socket = UdpSocket::from(socket);
        Ok(Self { address: socket.local_addr()?, socket })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// These systems do not say how many datagrams a socket has dropped.
    pub(super) fn take_new_drops(&self) -> u64 {
        0
    }
}

#[cfg(unix)]
impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(windows)]
impl std::os::windows::io::AsSocket for Socket {
    fn as_socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) struct Io<'a> {
    memory: Memory<'a>,
    sockets: Arc<[Arc<Socket>]>,
    /// Room for any datagram.
    buffer: Box<[u8]>,
}

impl<'a> Io<'a> {
    pub(super) fn new(memory: Memory<'a>, sockets: Arc<[Arc<Socket>]>) -> Self {
        Self { memory, sockets, buffer: vec![0; 1 << 16].into() }
    }

    fn send(&mut self, Datagram { flow, scope, payload, .. }: &Datagram) -> io::Result<usize> {
        let peer = socket_address(flow.peer_ip, flow.peer_port, *scope);
        let serves = |socket: &&Arc<Socket>| {
            socket.address.port() == flow.local_port && socket.address.is_ipv4() == peer.is_ipv4()
        };
        let socket = self.sockets.iter().find(serves).ok_or(ErrorKind::AddrNotAvailable)?;
        let bytes = &mut self.buffer[..payload.len as usize];
        self.memory.read_bytes(payload.offset, bytes).ok_or(ErrorKind::InvalidInput)?;
        socket.socket.send_to(bytes, peer)
    }
}

impl crate::Io for Io<'_> {
    fn now(&self) -> Nanos {
        crate::clock::now()
    }

    fn receive(&mut self, ingress: &mut Ingress<'_>, now: Nanos) {
        for socket in self.sockets.iter() {
            for _ in 0..BATCH {
                match socket.socket.recv_from(&mut self.buffer) {
                    Ok((len, peer)) => {
                        receive_copy(ingress, self.memory, [peer, socket.address], 0, &self.buffer[..len], now);
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // Windows reports here that an earlier datagram has met a closed port.
                    Err(_) => {}
                }
            }
        }
    }

    /// A flow must have the address that its answers seem to come to, which is the unspecified one.
    fn source_for(&mut self, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        let unspecified =
            if peer.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        probe_source(wanted, peer).map_or(Source::None, |_| Source::Address(unspecified.into(), scope_of(peer)))
    }

    fn write(&mut self, datagrams: &[Datagram]) -> Written {
        let mut written = Written::default();
        for datagram in datagrams {
            match self.send(datagram) {
                Ok(_) => written.sent += 1,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => written.failed += 1,
            }
        }
        written
    }
}
