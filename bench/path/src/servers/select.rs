//! The server that most games are: it waits in `select` until its next tick, and reads each input as that comes.
//!
//! When its players have fallen silent, it prints how long their inputs waited. That takes their clock to be its own.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use net64_bench_kit::sys;

use super::game::{clock, read_probe};
use super::{Transport, recvfrom};

const REPORT: &str = "median and p99 of the waits, in ns: ";

pub struct Server {
    socket: recvfrom::Server,
    /// The nanoseconds from when each input was due to be sent until it was read.
    waits: Vec<u32>,
    waits_at_last_tick: usize,
}

impl Server {
    pub fn new(socket: recvfrom::Server) -> Self {
        Self { socket, waits: Vec::new(), waits_at_last_tick: 0 }
    }
}

/// Returns the median and the 99th percentile in a server's last report.
pub fn last_waits(output: &str) -> Option<[Duration; 2]> {
    let (median, p99) = output.rsplit_once(REPORT)?.1.trim().split_once(' ')?;
    Some([median.parse().ok()?, p99.parse().ok()?].map(Duration::from_nanos))
}

impl Transport for Server {
    type Peer = SocketAddr;

    fn drain(&mut self, mut each: impl FnMut(SocketAddr, &[u8])) -> Result<()> {
        self.socket.drain(|peer, payload| {
            let wait = read_probe(payload).map(|input| (clock().as_nanos() as u64).saturating_sub(input.due));
            self.waits.extend(wait.map(|wait| wait.try_into().unwrap_or(u32::MAX)));
            each(peer, payload);
        })
    }

    fn send(&mut self, peer: SocketAddr, write: impl FnOnce(&mut [u8])) -> Result<()> {
        self.socket.send(peer, write)
    }

    fn flush(&mut self) -> Result<()> {
        let count = self.waits.len();
        if count > 0 && count == self.waits_at_last_tick {
            self.waits.sort_unstable();
            println!("{REPORT}{} {}", self.waits[count / 2], self.waits[count * 99 / 100]);
            self.waits.clear();
        }
        self.waits_at_last_tick = self.waits.len();
        Ok(())
    }

    fn wait_for_input(&mut self, tick: Instant) -> Result<bool> {
        let Some(time_left) = tick.checked_duration_since(Instant::now()) else { return Ok(false) };
        Ok(sys::select(self.socket.as_fd(), time_left)?)
    }
}
