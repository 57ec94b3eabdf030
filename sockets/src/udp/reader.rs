//! Receiving from kernel sockets into frames.

use std::sync::atomic::Ordering::Relaxed;

use net64_abi::drops::DropReason;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, MAX_PAYLOAD, SOCKET_HEADROOM, Span};

use super::message::{Messages, describe};
use super::{BATCH, Socket};

/// The longest payload that fits a frame.
const FRAME_ROOM: u32 = FRAME_BYTES - SOCKET_HEADROOM;
/// How much of the longest payload does not fit a frame.
const OVERFLOW_BYTES: usize = MAX_PAYLOAD as usize - FRAME_ROOM as usize;

/// How many frames a quiet socket is offered. Preparing a full batch costs as much as reading one.
const FEW: usize = 8;

/// A datagram that was read and could not be kept.
#[derive(Clone, Copy, Debug)]
pub struct Discarded {
    /// The flow that the datagram belonged to.
    pub flow: Flow,
    /// The datagram was longer than [`MAX_PAYLOAD`], or was too long for a frame while no large buffer was free.
    pub reason: DropReason,
}

/// Reads batches from any number of sockets.
pub struct Reader<'a> {
    memory: Memory<'a>,
    messages: Messages<'a>,
    /// A datagram's size is not known until it is read, so the end of one that outgrows its frame lands here, and the
    /// whole is then copied to a large buffer. The pages cost nothing until that happens.
    overflow: Box<[u8]>,
    /// What has been discarded. It never grows if the caller empties it after each read.
    pub discarded: Vec<Discarded>,
}

impl<'a> Reader<'a> {
    /// Makes a reader that fills frames of `memory`.
    pub fn new(memory: Memory<'a>) -> Self {
        let overflow = vec![0; BATCH * OVERFLOW_BYTES].into();
        Self { memory, messages: Messages::new(), overflow, discarded: Vec::with_capacity(BATCH) }
    }

    /// Makes one system call, and appends up to [`BATCH`] datagrams to `datagrams`. Each takes its buffer from the end
    /// of `frames` or `large_buffers`. Returns whether more may be waiting.
    pub fn read(
        &mut self,
        socket: &Socket,
        frames: &mut Vec<u32>,
        large_buffers: &mut Vec<u32>,
        datagrams: &mut Vec<Datagram>,
    ) -> bool {
        self.messages.clear();
        let offer = if socket.is_quiet.load(Relaxed) { FEW } else { BATCH };
        let mut offered = [0; BATCH];
        for (slot, &frame) in offered[..offer].iter_mut().zip(frames.iter().rev()) {
            let Some(room) = self.memory.slice(frame + SOCKET_HEADROOM, FRAME_ROOM) else { break };
            self.messages.push(room);
            *slot = frame;
        }

        // An unconnected socket reports nothing but "empty" and "interrupted". Either way it is polled again.
        let count = self.messages.receive(socket, &mut self.overflow, 0).unwrap_or(0);
        frames.truncate(frames.len() - count);

        for (n, &frame) in offered.iter().enumerate().take(count) {
            let datagram = self.take(socket, n, frame, large_buffers);
            if datagram.is_none_or(|datagram| datagram.payload.offset != frame + SOCKET_HEADROOM) {
                frames.push(frame);
            }
            if let Some(datagram) = datagram {
                datagrams.push(datagram);
            }
        }
        if count > 0 {
            socket.is_quiet.store(count < FEW, Relaxed);
        }
        count == offer
    }

    /// Describes message `n`, which starts in `frame`, unless it is to be discarded.
    #[inline]
    fn take(&mut self, socket: &Socket, n: usize, frame: u32, large_buffers: &mut Vec<u32>) -> Option<Datagram> {
        let datagram = describe(socket.binding(), self.messages.peer(n), &self.messages.received(n), Span::default())?;
        let Some(len) = self.messages.received_len(n) else {
            self.discarded.push(Discarded { flow: datagram.flow, reason: DropReason::TooLarge });
            return None;
        };
        let buffer =
            if len <= FRAME_ROOM { Some(frame) } else { self.move_to_large_buffer(n, frame, len, large_buffers) };
        let Some(buffer) = buffer else {
            self.discarded.push(Discarded { flow: datagram.flow, reason: DropReason::NoLargeBuffer });
            return None;
        };
        Some(Datagram { payload: Span { offset: buffer + SOCKET_HEADROOM, len }, ..datagram })
    }

    /// Joins the two parts of message `n` in a large buffer from `free`, and returns that buffer.
    #[cold]
    fn move_to_large_buffer(&mut self, n: usize, frame: u32, len: u32, free: &mut Vec<u32>) -> Option<u32> {
        let &buffer = free.last()?;
        let start: [u8; FRAME_ROOM as usize] = self.memory.read(frame + SOCKET_HEADROOM)?;
        let rest = self.overflow.get(n * OVERFLOW_BYTES..)?.get(..(len - FRAME_ROOM) as usize)?;
        self.memory.write(buffer + SOCKET_HEADROOM, start)?;
        self.memory.write_bytes(buffer + FRAME_BYTES, rest)?;
        free.pop()
    }
}
