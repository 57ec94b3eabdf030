//! Answers batches of packets on one thread, with the NIC's work left out of what is measured.

use std::hint::black_box;

use anyhow::{Context, Result};
use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, Span};
use net64_bench_kit::cores::{self, Cores};
use net64_engine::Transmit;
use net64_userspace::xdp::RING_ENTRIES;

use super::meter::{Meter, Part};
use super::rows::{Caches, Row, Server};
use crate::stage::{Clients, Host, Nic, Responder, Router};

/// Twice the largest second-level cache that is common.
const EVICTION_BYTES: usize = 4 << 20;

pub struct Rig<'a> {
    pub row: Row,
    server: Running<'a>,
    /// Reading this empties the core's caches. It is empty unless the row asks for that.
    ballast: Vec<[u8; 64]>,
    /// Present if the thread is to move between them. The router's is the one on which the harness runs.
    cores: Option<Cores>,
}

#[allow(clippy::large_enum_variant, reason = "there are only a few, and none is moved while it is measured")]
enum Running<'a> {
    Net64(Router<'a>, Responder),
    Swap { nic: Nic<'a>, memory: Memory<'a>, free: Vec<u32> },
}

impl<'a> Rig<'a> {
    /// A rig in which every client has an accepted session.
    pub fn new(host: &'a Host, row: Row) -> Result<Self> {
        let clients = Clients::new(row.sessions, row.family, row.request_bytes)?;
        let server = match row.server {
            Server::Net64 => {
                let (mut router, mut node) = Router::with_node(host, clients)?;
                let state = (row.reply_bytes != row.request_bytes).then(|| (0..row.reply_bytes).map(|n| n as u8));
                node.state = state.map(Vec::from_iter);
                if !row.shortcuts {
                    router.disable_shortcuts();
                }
                router.connect_all(|_| node.accept())?;
                Running::Net64(router, node)
            }
            Server::Swap => {
                let (memory, free) = (host.umem().memory(), (0..RING_ENTRIES).map(|n| n * FRAME_BYTES).collect());
                Running::Swap { nic: Nic::new(memory, clients), memory, free }
            }
        };
        let ballast = vec![[1; 64]; if row.caches == Caches::Emptied { EVICTION_BYTES / 64 } else { 0 }];
        Ok(Self { row, server, ballast, cores: None })
    }

    /// Gives the rig a second core, if its row needs one.
    pub fn on(self, cores: Cores) -> Self {
        Self { cores: (self.row.caches == Caches::OtherCore).then_some(cores), ..self }
    }

    /// Has one batch arrive and be answered.
    pub fn batch(&mut self, meter: &mut dyn Meter) -> Result<()> {
        let mut measure = |part, work: &mut dyn FnMut()| {
            black_box(self.ballast.iter().fold(0, |all, line| all ^ line[0]));
            meter.begin();
            black_box(work)();
            meter.end(part);
        };
        match &mut self.server {
            Running::Net64(router, node) => {
                let mut answered = Ok(());
                let leave = || self.cores.map_or(Ok(()), |cores| cores::pin(None, cores.server));
                let come_back = || self.cores.map_or(Ok(()), |cores| cores::pin(None, cores.client));
                leave()?;
                router.arrive(self.row.batch)?;
                come_back()?;
                measure(Part::Receive, &mut || router.receive());
                leave()?;
                measure(Part::Node, &mut || answered = node.answer());
                come_back()?;
                measure(Part::Send, &mut || router.send());
                answered.and_then(|()| router.nic.count_replies())?;
            }
            Running::Swap { nic, memory, free } => {
                nic.receive_any(free, self.row.batch)?;
                let frames = nic.received.clone();
                measure(Part::Receive, &mut || frames.iter().for_each(|&frame| _ = swap(*memory, frame)));
                nic.submit(&frames);
                free.extend(frames.iter().map(|frame| frame.offset / FRAME_BYTES * FRAME_BYTES));
            }
        }
        meter.begin();
        meter.end(Part::Empty);
        Ok(())
    }

    /// Checks every byte of the last batch's replies.
    pub fn check(&self) -> Result<()> {
        let (nic, state) = match &self.server {
            Running::Net64(router, node) => (&router.nic, node.state.as_deref()),
            Running::Swap { nic, .. } => (nic, None),
        };
        nic.check_replies(state.unwrap_or(nic.clients.payload())).context(self.row.name)
    }
}

/// The least that an IPv4 echo can do. Exchanging both ends leaves both checksums right, so the payload is never read.
fn swap(memory: Memory<'_>, frame: Span) -> Option<()> {
    let headers = memory.slice(frame.offset, 42)?;
    let ([mac_0, mac_1], [ip_0, ip_1], [port_0, port_1]): ([[u8; 6]; 2], [u32; 2], [u16; 2]) =
        (headers.read(0)?, headers.read(26)?, headers.read(34)?);
    headers.write(0, [mac_1, mac_0])?;
    headers.write(26, [ip_1, ip_0])?;
    headers.write(34, [port_1, port_0])
}

#[cfg(test)]
mod tests {
    use super::super::meter::Stopwatch;
    use super::super::rows;
    use super::*;

    #[test]
    fn every_row_answers_every_packet_while_its_frames_go_round() -> Result<()> {
        for row in rows::ALL {
            let host = Host::new()?;
            let mut rig = Rig::new(&host, Row { sessions: row.sessions.min(3000), ..row })?;
            for _ in 0..(2 * RING_ENTRIES as usize).div_ceil(row.batch) {
                rig.batch(&mut Stopwatch::new())?;
                rig.check()?;
            }
        }
        Ok(())
    }

    #[test]
    fn a_reply_with_any_wrong_byte_fails_the_check() -> Result<()> {
        let host = Host::new()?;
        let mut rig = Rig::new(&host, Row { batch: 1, ..rows::PLAIN })?;
        rig.batch(&mut Stopwatch::new())?;
        let Running::Net64(router, _) = &rig.server else { unreachable!() };
        let (Span { offset, len }, memory) = (router.nic.sent[0], host.umem().memory());
        let flip = |at| memory.read::<u8>(at).and_then(|byte| memory.write(at, byte ^ 1));
        for at in offset..offset + len {
            flip(at);
            assert!(rig.check().is_err(), "byte {}", at - offset);
            flip(at);
        }
        rig.check()
    }
}
