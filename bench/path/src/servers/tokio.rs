//! A server on tokio: the single-threaded runtime, and one task.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::Result;
use tokio::net::UdpSocket;
use tokio::runtime::{Builder, Runtime};

use super::{DATAGRAM_BYTES, SNAPSHOT_BYTES, SocketServer, Transport};

pub struct Server {
    socket: UdpSocket,
    runtime: Runtime,
    buffer: [u8; DATAGRAM_BYTES],
}

impl Server {
    pub fn new(socket: std::net::UdpSocket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let socket = runtime.block_on(async {
            let socket = UdpSocket::from_std(socket)?;
            socket.writable().await?;
            anyhow::Ok(socket)
        })?;
        Ok(Self { socket, runtime, buffer: [0; DATAGRAM_BYTES] })
    }
}

impl SocketServer for Server {
    fn echo(mut self) -> Result<Infallible> {
        self.runtime.block_on(async {
            loop {
                let (len, peer) = self.socket.recv_from(&mut self.buffer).await?;
                self.socket.send_to(&self.buffer[..len], peer).await?;
            }
        })
    }
}

impl Transport for Server {
    type Peer = SocketAddr;

    fn drain(&mut self, mut each: impl FnMut(SocketAddr, &[u8])) -> Result<()> {
        loop {
            match self.socket.try_recv_from(&mut self.buffer) {
                Ok((len, peer)) => each(peer, &self.buffer[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn send(&mut self, peer: SocketAddr, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let snapshot = &mut self.buffer[..SNAPSHOT_BYTES];
        write(snapshot);
        self.socket.try_send_to(snapshot, peer)?;
        Ok(())
    }

    fn wait_for_input(&mut self, tick: Instant) -> Result<bool> {
        self.runtime.block_on(async { tokio::time::sleep_until(tick.into()).await });
        Ok(false)
    }
}
