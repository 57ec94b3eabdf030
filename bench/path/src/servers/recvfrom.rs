//! The plain server: one system call for each packet, each way.

use std::convert::Infallible;
use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recvfrom};

use super::{DATAGRAM_BYTES, SNAPSHOT_BYTES, SocketServer, Transport};

pub struct Server {
    socket: UdpSocket,
    buffer: [u8; DATAGRAM_BYTES],
}

impl Server {
    pub fn new(socket: UdpSocket) -> Self {
        Self { socket, buffer: [0; DATAGRAM_BYTES] }
    }
}

impl SocketServer for Server {
    fn echo(mut self) -> Result<Infallible> {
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
            match recvfrom(&self.socket, &mut self.buffer, RecvFlags::DONTWAIT) {
                Ok((len, _, Some(peer))) => each(peer.try_into()?, &self.buffer[..len]),
                Ok(_) | Err(Errno::AGAIN) => return Ok(()),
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
