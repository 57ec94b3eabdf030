//! A standalone router's sockets on Linux, which are those of the socket backend.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Written};
use net64_engine::{FreeBuffers, Ingress, Nanos, Source};
pub(super) use net64_sockets::udp::Socket;
use net64_sockets::udp::{BATCH, Discarded, Reader, Writer};

use super::{probe_source, scope_of};

pub(super) struct Io<'a> {
    /// The sockets of each port lie together.
    sockets: Arc<[Arc<Socket>]>,
    reader: Reader<'a>,
    writer: Writer<'a>,
    received: Vec<Datagram>,
}

impl<'a> Io<'a> {
    pub(super) fn new(memory: Memory<'a>, sockets: Arc<[Arc<Socket>]>) -> Self {
        Self { sockets, reader: Reader::new(memory), writer: Writer::new(memory), received: Vec::with_capacity(BATCH) }
    }
}

impl crate::Io for Io<'_> {
    fn now(&self) -> Nanos {
        crate::clock::now()
    }

    fn receive(&mut self, ingress: &mut Ingress<'_>, now: Nanos) {
        for socket in self.sockets.iter() {
            let FreeBuffers { frames, large } = ingress.free_buffers();
            self.reader.read(socket, frames, large, &mut self.received);
            ingress.receive_datagrams(&self.received, now);
            self.received.clear();
            for Discarded { flow, reason } in self.reader.discarded.drain(..) {
                ingress.count_discarded(&flow, reason);
            }
        }
    }

    fn source_for(&mut self, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        match probe_source(wanted, peer) {
            Some(_) if !self.sockets.iter().all(|socket| socket.has_room()) => Source::Awaited,
            Some(source) => Source::Address(source.ip().into(), scope_of(peer)),
            None => Source::None,
        }
    }

    fn write(&mut self, datagrams: &[Datagram]) -> Written {
        let mut written = Written::default();
        for run in datagrams.chunk_by(|first, second| first.flow.local_port == second.flow.local_port) {
            let mut ports = self.sockets.chunk_by(|first, second| first.address().port() == second.address().port());
            let sockets = ports.find(|sockets| sockets[0].address().port() == run[0].flow.local_port);
            let Written { sent, failed } = self.writer.write(sockets.unwrap_or_default(), run);
            written.sent += sent;
            written.failed += failed;
            if sent + failed < run.len() {
                break;
            }
        }
        written
    }
}
