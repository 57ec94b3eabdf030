//! Copying packets out for [captures](crate::capture). With none running, a batch costs one comparison.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, Ip, Span};
use net64_attach::clock::real_time;
use rustix::net::SendFlags;

use crate::protocol::capture::{Direction, Filter, Head, MESSAGE_BYTES};

/// How much of a frame is read to find its flow. It covers all headers that a filter looks at.
const HEADER_BYTES: usize = 128;

/// One capture's socket, which all threads write to.
pub(crate) struct CaptureSink {
    socket: OwnedFd,
    filter: Filter,
    snap: u32,
    lost: AtomicU64,
}

impl CaptureSink {
    pub(crate) fn new(socket: OwnedFd, filter: Filter, snap: u32) -> Self {
        Self { socket, filter, snap, lost: AtomicU64::new(0) }
    }

    /// Returns how many packets matched, and found the socket full.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }
}

/// One thread's way into a capture's sink.
pub(super) struct Tap {
    sink: Arc<CaptureSink>,
    /// The message that is being put together. Its capacity never grows.
    message: Vec<u8>,
    /// How many packets the message holds.
    packets: u64,
}

impl Tap {
    pub(super) fn new(sink: Arc<CaptureSink>) -> Self {
        Self { sink, message: Vec::with_capacity(MESSAGE_BYTES), packets: 0 }
    }

    /// Adds the packet at `offset` to the message, if it passes the filter.
    fn offer(&mut self, memory: Memory<'_>, head: Head, offset: u32) {
        if !self.sink.filter.matches(&head) {
            return;
        }

        let head = head.snapped_to(self.sink.snap);
        if self.message.len() + size_of::<Head>() + head.captured_len() > MESSAGE_BYTES {
            self.flush();
        }
        self.message.extend(bytemuck::bytes_of(&head));
        let start = self.message.len();
        self.message.resize(start + head.captured_len(), 0);
        memory.read_bytes(offset, &mut self.message[start..]).expect("a packet lies within the frame memory");
        self.packets += 1;
    }

    /// Sends the message. A reader that is behind loses packets, and holds up nobody.
    fn flush(&mut self) {
        let packets = std::mem::take(&mut self.packets);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if packets > 0 && rustix::net::send(&self.sink.socket, &self.message, flags).is_err() {
            self.sink.lost.fetch_add(packets, Ordering::Relaxed);
        }
        self.message.clear();
    }
}

/// The taps at one place of the packet path.
pub(super) struct Taps<'a> {
    taps: Vec<Tap>,
    memory: Memory<'a>,
    direction: Direction,
}

impl<'a> Taps<'a> {
    pub(super) fn new(memory: Memory<'a>, direction: Direction) -> Self {
        Self { taps: Vec::new(), memory, direction }
    }

    pub(super) fn add(&mut self, tap: Tap) {
        self.taps.push(tap);
    }

    pub(super) fn remove(&mut self, sink: &Arc<CaptureSink>) -> Option<Tap> {
        self.taps.extract_if(.., |tap| Arc::ptr_eq(&tap.sink, sink)).next()
    }

    /// Copies Ethernet frames to the captures that want them.
    #[inline]
    pub(super) fn frames(&mut self, frames: &[Span]) {
        if !self.taps.is_empty() {
            self.copy_frames(frames);
        }
    }

    /// Copies the payloads of datagrams to the captures that want them.
    #[inline]
    pub(super) fn datagrams(&mut self, datagrams: &[Datagram]) {
        if !self.taps.is_empty() {
            self.copy_datagrams(datagrams);
        }
    }

    #[cold]
    fn copy_frames(&mut self, frames: &[Span]) {
        let time = real_time();
        for &frame in frames {
            let flow = flow_of(self.memory, frame, self.direction).unwrap_or_else(Flow::zeroed);
            self.offer(Head::of_frame(time, self.direction, flow, frame.len), frame.offset);
        }
        self.flush();
    }

    #[cold]
    fn copy_datagrams(&mut self, datagrams: &[Datagram]) {
        let time = real_time();
        for &Datagram { flow, payload, .. } in datagrams {
            self.offer(Head::of_payload(time, self.direction, flow, payload.len), payload.offset);
        }
        self.flush();
    }

    fn offer(&mut self, head: Head, offset: u32) {
        for tap in &mut self.taps {
            tap.offer(self.memory, head, offset);
        }
    }

    /// Sends what the taps hold. That is done after every batch, so a packet is on its way to the reader before any reply
    /// to it can be.
    fn flush(&mut self) {
        for tap in &mut self.taps {
            tap.flush();
        }
    }
}

/// Reads a frame's flow. It checks nothing, so that a filter also finds the packets that the router is about to refuse.
fn flow_of(memory: Memory<'_>, frame: Span, direction: Direction) -> Option<Flow> {
    let mut headers = [0; HEADER_BYTES];
    let headers = &mut headers[..HEADER_BYTES.min(frame.len as usize)];
    memory.read_bytes(frame.offset, headers)?;
    let packet = LaxSlicedPacket::from_ethernet(headers).ok()?;

    let (source_ip, destination_ip) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => (Ip::v4(ip.header().source()), Ip::v4(ip.header().destination())),
        LaxNetSlice::Ipv6(ip) => (Ip(ip.header().source()), Ip(ip.header().destination())),
        LaxNetSlice::Arp(_) => return None,
    };
    let (source_port, destination_port) = match packet.transport {
        Some(TransportSlice::Udp(udp)) => (udp.source_port(), udp.destination_port()),
        _ => (0, 0),
    };
    Some(match direction {
        Direction::Inbound => {
            Flow { peer_ip: source_ip, peer_port: source_port, local_ip: destination_ip, local_port: destination_port }
        }
        Direction::Outbound => {
            Flow { peer_ip: destination_ip, peer_port: destination_port, local_ip: source_ip, local_port: source_port }
        }
    })
}
