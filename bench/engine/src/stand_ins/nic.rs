//! Stands in for a NIC and its AF_XDP socket.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, MAX_WIRE_BYTES, Span, Written};
use net64_engine::{NodeSlot, Transmit};
use net64_userspace::xdp::RING_ENTRIES;

use super::Clients;

pub struct Nic<'a> {
    memory: Memory<'a>,
    pub clients: Clients,
    /// The empty frames. The ring is first in, first out, and as long as the kernel's, so a frame comes round no sooner
    /// than it does in a router.
    fill_ring: VecDeque<u32>,
    /// Who sent each frame of the last batch.
    senders: Vec<usize>,
    /// The descriptors of the last batch.
    pub received: Vec<Span>,
    /// The frames that have been submitted since the last batch arrived.
    pub sent: Vec<Span>,
}

impl<'a> Nic<'a> {
    pub fn new(memory: Memory<'a>, clients: Clients) -> Self {
        let sent = Vec::with_capacity(RING_ENTRIES as usize);
        Self { memory, clients, fill_ring: VecDeque::new(), senders: Vec::new(), received: Vec::new(), sent }
    }

    /// Has `packets` packets arrive from clients drawn at random.
    pub fn receive_any(&mut self, free: &mut Vec<u32>, packets: usize) -> Result<()> {
        self.senders.clear();
        for _ in 0..packets {
            self.senders.push(self.clients.draw());
        }

        let wanted = RING_ENTRIES as usize - self.fill_ring.len();
        self.fill_ring.extend(free.drain(free.len().saturating_sub(wanted)..));
        self.received.clear();
        self.sent.clear();
        for &client in &self.senders {
            let frame = self.fill_ring.pop_front().context("the frames have run out")?;
            let offset = frame + FRAME_BYTES - MAX_WIRE_BYTES;
            let headers = self.clients.headers(client);
            let payload = self.clients.payload();
            self.memory.write_bytes(offset, headers).context("a frame lies outside the memory")?;
            self.memory.write_bytes(offset + headers.len() as u32, payload).context("a frame is cut short")?;
            self.received.push(Span { offset, len: (headers.len() + payload.len()) as u32 });
        }
        Ok(())
    }

    /// Fails unless there is a reply for each packet of the last batch.
    pub fn count_replies(&self) -> Result<()> {
        ensure!(self.sent.len() == self.senders.len(), "{} replies to {} packets", self.sent.len(), self.senders.len());
        Ok(())
    }

    /// Fails unless each packet of the last batch has a faultless reply that carries `payload` to the right client.
    pub fn check_replies(&self, payload: &[u8]) -> Result<()> {
        self.count_replies()?;
        for (&client, frame) in self.senders.iter().zip(&self.sent) {
            let mut reply = vec![0; frame.len as usize];
            self.memory.read_bytes(frame.offset, &mut reply).context("a reply lies outside the memory")?;
            self.clients.check_reply(client, &reply, payload)?;
        }
        Ok(())
    }
}

/// A reply that takes any other way is missing from [`Nic::sent`], which the checks notice.
impl Transmit for Nic<'_> {
    fn room(&self) -> usize {
        RING_ENTRIES as usize - self.sent.len()
    }

    fn submit(&mut self, _: u8, frames: &[Span]) {
        self.sent.extend_from_slice(frames);
    }

    fn write(&mut self, _: NodeSlot, datagrams: &[Datagram]) -> Written {
        Written { sent: 0, failed: datagrams.len() }
    }

    fn corrupt(&mut self, _: NodeSlot) {}
}
