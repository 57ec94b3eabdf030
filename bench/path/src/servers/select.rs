//! The server that most games are: it waits in `select` until its next tick, and reads each input as that comes.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Result;
use net64_bench_kit::sys;

use super::{Transport, recvfrom};

pub struct Server(pub recvfrom::Server);

impl Transport for Server {
    type Peer = SocketAddr;

    fn drain(&mut self, each: impl FnMut(SocketAddr, &[u8])) -> Result<()> {
        self.0.drain(each)
    }

    fn send(&mut self, peer: SocketAddr, write: impl FnOnce(&mut [u8])) -> Result<()> {
        self.0.send(peer, write)
    }

    fn wait_for_input(&mut self, tick: Instant) -> Result<bool> {
        let Some(time_left) = tick.checked_duration_since(Instant::now()) else { return Ok(false) };
        Ok(sys::select(self.0.as_fd(), time_left)?)
    }
}
