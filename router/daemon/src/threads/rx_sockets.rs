//! The kernel sockets that one receive loop reads, with `recvmmsg` or through io_uring.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::Datagram;
use net64_engine::{FreeBuffers, Ingress, Nanos};
use net64_userspace::udp::Socket;
use net64_userspace::{udp, uring};

use super::poller::{Poller, Ready, SocketId};
use super::rx_queues::{RxQueues, TURN_PACKETS};
use super::snapshot::SocketDrops;
use super::taps::Taps;

pub(super) struct RxSockets<'a> {
    /// The sockets of each port.
    ports: BTreeMap<u16, Vec<Arc<Socket>>>,
    reader: udp::Reader<'a>,
    sent_frames: udp::SentFrames,
    /// The io_uring backend's way to read the sockets. If there is one, the poller and the reader never see them.
    ring: Option<uring::Receiver>,
    /// Room for one batch of datagrams, which never grows.
    batch: Vec<Datagram>,
    /// Room for the part of a batch that comes before the queues, which never grows either.
    ahead: Vec<Datagram>,
    /// What to add to the open sockets' own drop counts, modulo 2^64, to get all drops since the router started.
    drops_base: u64,
}

/// Where the packets of one turn go.
pub(super) struct Delivery<'t, 'a> {
    pub(super) ingress: &'t mut Ingress<'a>,
    pub(super) taps: &'t mut Taps<'a>,
    pub(super) now: Nanos,
}

impl Delivery<'_, '_> {
    #[inline]
    fn deliver(&mut self, datagrams: &[Datagram], discarded: &mut Vec<udp::Discarded>) {
        self.taps.datagrams(datagrams);
        self.ingress.receive_datagrams(datagrams, self.now);
        while let Some(udp::Discarded { flow, reason }) = discarded.pop() {
            self.ingress.count_discarded(&flow, reason);
        }
    }
}

impl<'a> RxSockets<'a> {
    pub(super) fn new(memory: Memory<'a>, ring: Option<uring::Receiver>) -> Self {
        Self {
            ports: BTreeMap::new(),
            reader: udp::Reader::new(memory),
            sent_frames: udp::SentFrames::default(),
            ring,
            batch: Vec::with_capacity(udp::BATCH.max(uring::Receiver::BATCH)),
            ahead: Vec::with_capacity(udp::BATCH),
            drops_base: 0,
        }
    }

    /// Gives the engine what io_uring has received, and a turn's worth from each of the sockets that are ready. A socket
    /// stays in `ready` if it may have more. Returns whether there was anything to read.
    ///
    /// A flow's last steered packet may have come just before its next reached a socket, so `queues` are read again between
    /// reading a batch and delivering it. During a lease step that is done only for flows that have left their leases.
    #[inline]
    pub(super) fn receive(
        &mut self,
        ready: &mut Ready,
        queues: &mut RxQueues<'_>,
        is_in_step: bool,
        to: &mut Delivery<'_, '_>,
    ) -> bool {
        let mut busy = !ready.are_sockets_empty();
        if let Some(ring) = &mut self.ring {
            let FreeBuffers { frames, large: large_buffers } = to.ingress.free_buffers();
            self.batch.clear();
            ring.receive(frames, large_buffers, &mut self.batch);
            busy |= !self.batch.is_empty();
            to.deliver(&self.batch, &mut ring.discarded);
        }
        ready.sent_frames.retain(|&socket| self.read_sent_frames(socket, to));
        ready.sockets.retain(|&socket| self.read_socket(socket, queues, is_in_step, to));
        busy
    }

    /// Gives the engine a turn's worth of the frames that the kernel has made of one socket's replies, and returns whether
    /// there may be more.
    fn read_sent_frames(&mut self, id: SocketId, to: &mut Delivery<'_, '_>) -> bool {
        let Some(socket) = find(&self.ports, id) else { return false };
        (0..TURN_PACKETS / udp::BATCH)
            .all(|_| self.sent_frames.read(socket, |frame| to.ingress.receive_sent_frame(frame, to.now)))
    }

    /// Gives the engine a turn's worth from one socket, and returns whether the socket may have more.
    fn read_socket(
        &mut self,
        id: SocketId,
        queues: &mut RxQueues<'_>,
        is_in_step: bool,
        to: &mut Delivery<'_, '_>,
    ) -> bool {
        let Some(socket) = find(&self.ports, id) else { return false };

        for _ in 0..TURN_PACKETS / udp::BATCH {
            let FreeBuffers { frames, large: large_buffers } = to.ingress.free_buffers();
            self.batch.clear();
            let has_more = self.reader.read(socket, frames, large_buffers, &mut self.batch);
            if is_in_step {
                self.ahead.clear();
                self.ahead.extend(self.batch.extract_if(.., |datagram| !to.ingress.has_left_lease(&datagram.flow)));
                to.deliver(&self.ahead, &mut self.reader.discarded);
            }
            if !self.batch.is_empty() {
                queues.await_steered(|| self.batch.iter().any(|datagram| to.ingress.has_passed(&datagram.flow)));
                queues.receive(to.ingress, to.taps, to.now);
            }
            to.deliver(&self.batch, &mut self.reader.discarded);
            if !has_more {
                return false;
            }
        }
        true
    }

    #[inline]
    pub(super) fn uses_io_uring(&self) -> bool {
        self.ring.is_some()
    }

    #[inline]
    pub(super) fn io_uring_has_work(&mut self) -> bool {
        self.ring.as_mut().is_some_and(uring::Receiver::has_work)
    }

    /// Has `poller` end its wait when io_uring has received something.
    pub(super) fn watch_io_uring(&self, poller: &Poller) -> io::Result<()> {
        match &self.ring {
            Some(ring) => poller.wake_on_packets(ring),
            None => Ok(()),
        }
    }

    /// Starts reading sockets of a port that is not being read. Even after an error, [`remove`](Self::remove) undoes it.
    pub(super) fn add(&mut self, port: u16, sockets: Vec<Arc<Socket>>, poller: &Poller) -> io::Result<()> {
        self.drops_base = sockets.iter().map(|socket| socket.drops()).fold(self.drops_base, u64::wrapping_sub);
        let sockets = self.ports.entry(port).insert_entry(sockets).into_mut();

        for (socket, index) in sockets.iter().zip(0..) {
            match &mut self.ring {
                Some(ring) => ring.add(socket.clone()),
                None => poller.watch_socket(socket, SocketId { port, index })?,
            }
        }
        Ok(())
    }

    /// Stops reading a port, and returns its sockets.
    pub(super) fn remove(&mut self, port: u16, poller: &Poller) -> Vec<Arc<Socket>> {
        let sockets = self.ports.remove(&port).unwrap_or_default();
        for socket in &sockets {
            match &mut self.ring {
                Some(ring) => ring.remove(socket),
                None => poller.forget(socket),
            }
            self.drops_base = self.drops_base.wrapping_add(socket.drops());
        }
        sockets
    }

    /// Returns how many frames io_uring holds.
    pub(super) fn frames_with_kernel(&self) -> u32 {
        self.ring.as_ref().map_or(0, uring::Receiver::frames_with_kernel)
    }

    pub(super) fn drops(&self) -> SocketDrops {
        SocketDrops { sockets: self.ports.values().flatten().cloned().collect(), base: self.drops_base }
    }
}

fn find(ports: &BTreeMap<u16, Vec<Arc<Socket>>>, id: SocketId) -> Option<&Socket> {
    Some(ports.get(&id.port)?.get(usize::from(id.index))?)
}
