//! Stands in for the kernel, through which every session goes until it has its leases. None of that is measured.

use anyhow::{Context, Result};
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, SOCKET_HEADROOM, Span, Written};
use net64_engine::{NodeSlot, Transmit};
use net64_harness::{INTERFACE, Route, ShownFrame, bytes_at};

use super::{Clients, GATEWAY_MAC, SERVER_MAC};

pub struct Kernel<'a> {
    memory: Memory<'a>,
    route: Route,
    /// The frames that replies have asked to be shown.
    pub error_queue: Vec<ShownFrame>,
}

impl<'a> Kernel<'a> {
    pub fn new(memory: Memory<'a>) -> Self {
        let route = Route { next_hop: GATEWAY_MAC, source_mac: SERVER_MAC, ..Route::default() };
        Self { memory, route, error_queue: Vec::new() }
    }

    /// Receives a client's packet into one of the free frames, as a socket does.
    pub fn receive(&self, free: &mut Vec<u32>, clients: &Clients, client: usize) -> Result<Datagram> {
        let offset = free.pop().context("the frames have run out")? + SOCKET_HEADROOM;
        self.memory.write_bytes(offset, clients.payload()).context("a frame lies outside the memory")?;
        let payload = Span { offset, len: clients.payload().len() as u32 };
        Ok(Datagram { interface: INTERFACE, ..Datagram::new(clients.flow(client), payload) })
    }
}

impl Transmit for Kernel<'_> {
    fn room(&self) -> usize {
        usize::MAX
    }

    fn submit(&mut self, _: u8, frames: &[Span]) {
        assert!(frames.is_empty(), "a session had a lease before its first reply");
    }

    fn write(&mut self, _: NodeSlot, datagrams: &[Datagram]) -> Written {
        for datagram in datagrams {
            self.error_queue.extend(self.route.show(datagram, &bytes_at(self.memory, datagram.payload)));
        }
        Written { sent: datagrams.len(), failed: 0 }
    }

    fn corrupt(&mut self, _: NodeSlot) {}
}
