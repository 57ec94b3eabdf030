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
use crate::stand_ins::{Clients, Host, Nic, Responder, Router};

/// Twice the largest second-level cache that is common.
const EVICTION_BYTES: usize = 4 << 20;

/// One row's server and clients.
pub struct Workload<'a> {
    pub row: Row,
    server: RunningServer<'a>,
    /// Reading this empties the core's caches. It is empty unless the row asks for that.
    eviction_lines: Vec<[u8; 64]>,
    /// The two cores, if the thread is to move between them. The engine runs on the harness's own core.
    cores: Option<Cores>,
}

#[allow(clippy::large_enum_variant, reason = "there are only a few, and none is moved while it is measured")]
enum RunningServer<'a> {
    /// The node comes first, so that it leaves before its router.
    Net64(Responder, Router<'a>),
    Swap {
        nic: Nic<'a>,
        memory: Memory<'a>,
        free: Vec<u32>,
    },
}

impl<'a> Workload<'a> {
    /// A workload in which every client has an accepted session, with a lease in each direction.
    pub fn new(host: &'a Host, row: Row) -> Result<Self> {
        let clients = Clients::new(row.sessions, row.family, row.request_bytes)?;
        let server = match row.server {
            Server::Net64 => {
                let (mut router, mut node) = Router::with_node(host, clients)?;
                if row.reply_bytes != row.request_bytes {
                    node.reply = Some((0..row.reply_bytes).map(|n| n as u8).collect());
                }
                if !row.shortcuts {
                    router.disable_shortcuts();
                }
                router.connect_all(|_| node.accept())?;
                router.lease_replies(&mut node)?;
                RunningServer::Net64(node, router)
            }
            Server::Swap => {
                let memory = host.umem().memory();
                let free = (0..RING_ENTRIES).map(|n| n * FRAME_BYTES).collect();
                RunningServer::Swap { nic: Nic::new(memory, clients), memory, free }
            }
        };
        let eviction_bytes = if row.caches == Caches::Emptied { EVICTION_BYTES } else { 0 };
        let eviction_lines = vec![[1; 64]; eviction_bytes / 64];
        Ok(Self { row, server, eviction_lines, cores: None })
    }

    /// Gives the workload a second core, if its row needs one.
    pub fn with_cores(mut self, cores: Cores) -> Self {
        if self.row.caches == Caches::OtherCore {
            self.cores = Some(cores);
        }
        self
    }

    /// Has one batch arrive and be answered.
    pub fn batch(&mut self, meter: &mut dyn Meter) -> Result<()> {
        let mut measure = |part, work: &mut dyn FnMut()| {
            black_box(self.eviction_lines.iter().fold(0, |all, line| all ^ line[0]));
            meter.begin();
            black_box(work)();
            meter.end(part);
        };
        match &mut self.server {
            RunningServer::Net64(node, router) => {
                let mut answered = Ok(());
                let move_to_other_core = || self.cores.map_or(Ok(()), |cores| cores::pin(None, cores.server));
                let move_to_engines_core = || self.cores.map_or(Ok(()), |cores| cores::pin(None, cores.client));
                move_to_other_core()?;
                router.arrive(self.row.batch)?;
                move_to_engines_core()?;
                measure(Part::Receive, &mut || router.receive());
                move_to_other_core()?;
                measure(Part::Node, &mut || answered = node.answer());
                move_to_engines_core()?;
                measure(Part::Send, &mut || router.send());
                answered?;
                router.nic.count_replies().context(self.row.name)?;
            }
            RunningServer::Swap { nic, memory, free } => {
                nic.receive_any(free, self.row.batch)?;
                let frames = nic.received.clone();
                measure(Part::Receive, &mut || {
                    for &frame in &frames {
                        // A frame that could not be swapped fails the check of the replies.
                        _ = swap(*memory, frame);
                    }
                });
                nic.submit(0, &frames);
                free.extend(frames.iter().map(|frame| frame.offset / FRAME_BYTES * FRAME_BYTES));
            }
        }
        meter.begin();
        meter.end(Part::Empty);
        Ok(())
    }

    /// Checks every byte of the last batch's replies.
    pub fn check(&self) -> Result<()> {
        let (nic, reply) = match &self.server {
            RunningServer::Net64(node, router) => (&router.nic, node.reply.as_deref()),
            RunningServer::Swap { nic, .. } => (nic, None),
        };
        nic.check_replies(reply.unwrap_or(nic.clients.payload())).context(self.row.name)
    }
}

/// The least that an IPv4 echo can do. Exchanging both ends leaves both checksums right, so the payload is never read.
fn swap(memory: Memory<'_>, frame: Span) -> Option<()> {
    let headers = memory.slice(frame.offset, 42)?;
    let [mac_0, mac_1]: [[u8; 6]; 2] = headers.read(0)?;
    let [ip_0, ip_1]: [u32; 2] = headers.read(26)?;
    let [port_0, port_1]: [u16; 2] = headers.read(34)?;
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
            let mut workload = Workload::new(&host, Row { sessions: row.sessions.min(3000), ..row })?;
            for _ in 0..(2 * RING_ENTRIES as usize).div_ceil(row.batch) {
                workload.batch(&mut Stopwatch::new())?;
                workload.check()?;
            }
        }
        Ok(())
    }

    #[test]
    fn a_reply_with_any_wrong_byte_fails_the_check() -> Result<()> {
        let host = Host::new()?;
        let mut workload = Workload::new(&host, Row { batch: 1, ..rows::BASELINE })?;
        workload.batch(&mut Stopwatch::new())?;
        let RunningServer::Net64(_, router) = &workload.server else { unreachable!() };
        let Span { offset, len } = router.nic.sent[0];
        let memory = host.umem().memory();
        let flip = |at| memory.write(at, memory.read::<u8>(at).unwrap() ^ 1).unwrap();
        for at in offset..offset + len {
            flip(at);
            assert!(workload.check().is_err(), "byte {}", at - offset);
            flip(at);
        }
        workload.check()
    }
}
