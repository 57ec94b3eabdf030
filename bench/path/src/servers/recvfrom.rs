//! The plain server: one system call for each packet, each way. It makes them through the C library, as games do.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;

use super::{DATAGRAM_BYTES, SNAPSHOT_BYTES, SocketServer, Transport};

pub struct Server {
    socket: UdpSocket,
    buffer: [u8; DATAGRAM_BYTES],
}

impl Server {
    pub fn new(socket: UdpSocket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, buffer: [0; DATAGRAM_BYTES] })
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl SocketServer for Server {
    fn echo(mut self) -> Result<Infallible> {
        self.socket.set_nonblocking(false)?;
        loop {
            let (len, peer) = self.socket.recv_from(&mut self.buffer)?;
            self.socket.send_to(&self.buffer[..len], peer)?;
        }
    }
}

impl Transport for Server {
    type Peer = SocketAddr;

    fn drain(&mut self, mut each: impl FnMut(SocketAddr, &[u8])) -> Result<()> {
        loop {
            match self.socket.recv_from(&mut self.buffer) {
                Ok((len, peer)) => each(peer, &self.buffer[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn send(&mut self, peer: SocketAddr, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let snapshot = &mut self.buffer[..SNAPSHOT_BYTES];
        write(snapshot);
        self.socket.send_to(snapshot, peer)?;
        Ok(())
    }
}
