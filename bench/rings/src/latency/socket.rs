//! A Unix datagram socket. It is polled, which is faster than sleeping in the kernel.

use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};

use super::channel::Channel;
use super::payload::{self, Payload};

/// One socket of a pair, and private buffers for the kernel to copy from and to.
pub struct Socket<const WORDS: usize> {
    socket: UnixDatagram,
    outgoing: MaybeUninit<Payload<WORDS>>,
    incoming: Payload<WORDS>,
}

impl<const WORDS: usize> Channel for Socket<WORDS> {
    fn create() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixDatagram::pair()?;
        Ok((Self::join(ours.into())?, theirs.into()))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        let socket = UnixDatagram::from(fd);
        socket.set_nonblocking(true)?;
        Ok(Self { socket, outgoing: MaybeUninit::uninit(), incoming: [0; WORDS] })
    }

    fn send(&mut self, number: u32) -> Result<()> {
        self.socket.send(cast_slice(payload::write(&mut self.outgoing, number)))?;
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<u32>> {
        match self.socket.recv(cast_slice_mut(&mut self.incoming)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            received => {
                ensure!(received? == size_of_val(&self.incoming), "a datagram was cut short");
                payload::read(&self.incoming).map(Some)
            }
        }
    }
}
