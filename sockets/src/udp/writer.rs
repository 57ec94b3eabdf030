//! Sending from frames through kernel sockets.

use std::io;
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Written};

use super::message::{Messages, Peer};
use super::{BATCH, Socket};
use crate::uring;

/// Consecutive datagrams for one client go through the kernel's stack as one message (UDP GSO), if each has a length in
/// this range, which fits an ordinary MTU.
const JOINABLE_BYTES: std::ops::RangeInclusive<u32> = 1..=1452;
/// The most datagrams in one message, which keeps it under 64 KiB.
const MAX_SEGMENTS: usize = 44;

/// The last message of a batch, while more datagrams may join it.
#[derive(Clone, Copy)]
struct OpenMessage<'d> {
    /// The datagram that sets the message's flow and segment size.
    first: &'d Datagram,
    /// How many more datagrams the message may take.
    room: usize,
}

/// What UDP GSO is used for. The kernel may refuse it, and each refusal is followed by a try with less.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Segments {
    /// Neighbouring datagrams are joined, besides what [`Segments::Single`] does.
    Join,
    /// A datagram that must not be fragmented is a message of one segment, which the kernel sends whole or not at all.
    /// IPv4 has no other way to ask that for a single message.
    Single,
    Never,
}

/// Sends batches through any number of sockets.
pub struct Writer<'a> {
    memory: Memory<'a>,
    messages: Messages<'a>,
    /// The io_uring that is used in place of `sendmmsg`, if there is one.
    ring: Option<uring::Sender>,
}

impl<'a> Writer<'a> {
    /// Makes a writer that sends payloads in `memory` with `sendmmsg`.
    pub fn new(memory: Memory<'a>) -> Self {
        Self { memory, messages: Messages::new(), ring: None }
    }

    /// Makes a writer that sends payloads in `memory` through io_uring.
    pub fn with_uring(memory: Memory<'a>) -> Result<Self, uring::Unavailable> {
        Ok(Self { ring: Some(uring::Sender::new()?), ..Self::new(memory) })
    }

    /// Sends `datagrams` in order, each through the one of `sockets` that has its local address.
    pub fn write(&mut self, sockets: &[Arc<Socket>], datagrams: &[Datagram]) -> Written {
        let mut written = Written::default();
        while let Some(rest @ [first, ..]) = datagrams.get(written.sent + written.failed..) {
            let socket = sockets.iter().find(|socket| socket.serves(first.flow.local_ip));
            // A failure after the first message only shortens the count. The next round starts there and sees why.
            match socket.map(|socket| self.write_run(socket, rest, Segments::Join)) {
                Some(Ok(count @ 1..)) => written.sent += count,
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => written.failed += 1,
            }
        }
        written
    }

    /// Sends the datagrams at the front that belong to `socket`, with one system call, and returns how many went.
    fn write_run(&mut self, socket: &Socket, datagrams: &[Datagram], segments: Segments) -> io::Result<usize> {
        self.fill_messages(socket, datagrams, segments);
        let sent = match &mut self.ring {
            Some(ring) => ring.send(&mut self.messages, socket),
            None => self.messages.send(socket),
        };
        match sent {
            Ok(messages) => Ok(self.messages.datagrams_in(messages)),
            // A narrow route refuses segments that it would fragment.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock && self.messages.datagrams_in(1) > 1 => {
                self.write_run(socket, datagrams, Segments::Single)
            }
            // Some tunnels and devices refuse any segment.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && segments != Segments::Never => {
                self.write_run(socket, &datagrams[..1], Segments::Never)
            }
            Err(error) => Err(error),
        }
    }

    /// Makes messages of the datagrams at the front that belong to `socket`.
    fn fill_messages(&mut self, socket: &Socket, datagrams: &[Datagram], segments: Segments) {
        self.messages.clear();
        let mut open: Option<OpenMessage<'_>> = None;
        for datagram @ Datagram { flow, scope, payload, options, wants_frame, .. } in datagrams.iter().take(BATCH) {
            let Some(bytes) = self.memory.slice(payload.offset, payload.len) else { break };
            if !socket.serves(flow.local_ip) {
                break;
            }

            if let Some(OpenMessage { first, room: room @ 1.. }) = open
                && (first.flow, first.scope, first.options) == (*flow, *scope, *options)
                && !wants_frame
                && (1..=first.payload.len).contains(&payload.len)
            {
                self.messages.join(bytes, first.payload.len as u16);
                // A shorter segment must be the last.
                open = (payload.len == first.payload.len).then_some(OpenMessage { first, room: room - 1 });
                continue;
            }

            // The frame of a joined message would be none that a wire carries.
            let is_joinable = segments == Segments::Join && JOINABLE_BYTES.contains(&payload.len) && !wants_frame;
            open = is_joinable.then_some(OpenMessage { first: datagram, room: MAX_SEGMENTS - 1 });

            let metadata = self.messages.push(bytes);
            metadata.peer = Peer::new(flow.peer_ip, flow.peer_port, *scope);
            if socket.is_wildcard() {
                metadata.control.set_source(flow.local_ip);
            }
            if options.tos != 0 {
                metadata.control.set_tos(flow.peer_ip.as_v4().is_some(), options.tos);
            }
            if options.dont_fragment && segments != Segments::Never {
                metadata.control.set_segment_size(payload.len as u16);
            }
            if *wants_frame {
                metadata.control.ask_for_frame();
            }
        }
    }
}
