//! Copying packets out for [captures](crate::capture). With none running, a batch pays one test.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, Ip, Span};
use rustix::net::SendFlags;

use crate::capture::{Direction, Filter, Head, MESSAGE_BYTES};
use net64_attach::clock::real_time;

/// Enough of a frame for all headers that a filter looks at.
const HEADER_BYTES: usize = 128;

/// One capture's socket, which all threads write to.
pub(crate) struct Outlet {
    socket: OwnedFd,
    filter: Filter,
    snap: u32,
    lost: AtomicU64,
}

impl Outlet {
    pub(crate) fn new(socket: OwnedFd, filter: Filter, snap: u32) -> Self {
        Self { socket, filter, snap, lost: AtomicU64::new(0) }
    }

    /// How many packets matched, and found the socket full.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }
}

/// One thread's way into an outlet.
pub(crate) struct Tap {
    outlet: Arc<Outlet>,
    /// It never grows.
    message: Vec<u8>,
    packets: u64,
}

impl Tap {
    pub(crate) fn new(outlet: Arc<Outlet>) -> Self {
        Self { outlet, message: Vec::with_capacity(MESSAGE_BYTES), packets: 0 }
    }

    fn offer(&mut self, memory: Memory<'_>, head: Head, offset: u32) {
        if !self.outlet.filter.matches(&head) {
            return;
        }
        let head = Head { captured: head.len.min(self.outlet.snap), ..head };
        if self.message.len() + size_of::<Head>() + head.captured as usize > MESSAGE_BYTES {
            self.flush();
        }
        self.message.extend(bytemuck::bytes_of(&head));
        let start = self.message.len();
        self.message.resize(start + head.captured as usize, 0);
        memory.read_bytes(offset, &mut self.message[start..]);
        self.packets += 1;
    }

    /// A reader that is behind loses packets, and holds up nobody.
    fn flush(&mut self) {
        let (packets, flags) = (std::mem::take(&mut self.packets), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        if packets > 0 && rustix::net::send(&self.outlet.socket, &self.message, flags).is_err() {
            self.outlet.lost.fetch_add(packets, Ordering::Relaxed);
        }
        self.message.clear();
    }
}

/// The taps at one place of the packet path.
pub(crate) struct Taps<'a> {
    taps: Vec<Tap>,
    memory: Memory<'a>,
    direction: Direction,
}

impl<'a> Taps<'a> {
    pub(super) fn new(memory: Memory<'a>, direction: Direction) -> Self {
        Self { taps: Vec::new(), memory, direction }
    }

    pub(crate) fn add(&mut self, tap: Tap) {
        self.taps.push(tap);
    }

    pub(crate) fn remove(&mut self, outlet: &Arc<Outlet>) -> Option<Tap> {
        self.taps.extract_if(.., |tap| Arc::ptr_eq(&tap.outlet, outlet)).next()
    }

    #[inline]
    pub(super) fn frames(&mut self, frames: &[Span]) {
        if !self.taps.is_empty() {
            let (memory, direction) = (self.memory, self.direction);
            self.copy(
                true,
                &mut frames
                    .iter()
                    .map(|&frame| (flow_of(memory, frame, direction).unwrap_or_else(Flow::zeroed), frame)),
            );
        }
    }

    #[inline]
    pub(super) fn datagrams(&mut self, datagrams: &[Datagram]) {
        if !self.taps.is_empty() {
            self.copy(false, &mut datagrams.iter().map(|datagram| (datagram.flow, datagram.payload)));
        }
    }

    /// It sends at once, so a packet is on its way to the reader before any reply to it can be.
    #[cold]
    fn copy(&mut self, are_frames: bool, packets: &mut dyn Iterator<Item = (Flow, Span)>) {
        let time = real_time();
        for (flow, Span { offset, len }) in packets {
            let head = Head::new(time, self.direction, are_frames, flow, len);
            self.taps.iter_mut().for_each(|tap| tap.offer(self.memory, head, offset));
        }
        self.taps.iter_mut().for_each(Tap::flush);
    }
}

/// It checks nothing, so that a filter also finds the packets that the router is about to refuse.
fn flow_of(memory: Memory<'_>, frame: Span, direction: Direction) -> Option<Flow> {
    let mut headers = [0; HEADER_BYTES];
    let headers = &mut headers[..HEADER_BYTES.min(frame.len as usize)];
    memory.read_bytes(frame.offset, headers)?;
    let packet = LaxSlicedPacket::from_ethernet(headers).ok()?;
    let ips = match packet.net? {
        LaxNetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(Ip::v4),
        LaxNetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(Ip),
        LaxNetSlice::Arp(_) => return None,
    };
    let ports = match packet.transport {
        Some(TransportSlice::Udp(udp)) => [udp.source_port(), udp.destination_port()],
        _ => [0; 2],
    };
    let (peer, local) = if direction == Direction::Inbound { (0, 1) } else { (1, 0) };
    Some(Flow { peer_ip: ips[peer], local_ip: ips[local], peer_port: ports[peer], local_port: ports[local] })
}
