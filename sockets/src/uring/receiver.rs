//! Receiving from any number of kernel sockets, with a standing request on each.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use net64_abi::drops::DropReason;
use net64_abi::packet::{Datagram, FRAME_BYTES, LARGE_BYTES, MAX_PAYLOAD, SOCKET_HEADROOM, Span};
use net64_attach::umem::Umem;

use super::Unavailable;
use super::multishot::{Completion, Multishot, Preamble};
use super::strips::{STRIPS, Strips};
use crate::udp::control::Received;
use crate::udp::message::describe;
use crate::udp::{Binding, Discarded, Socket};

/// Where a buffer starts within its frame, so that the payload lands where `recvmmsg` would put it.
const PREAMBLE_AT: u32 = SOCKET_HEADROOM - size_of::<Preamble>() as u32;
const BUFFER_BYTES: u32 = size_of::<Preamble>() as u32 + MAX_PAYLOAD as u32;
const _: () = assert!(PREAMBLE_AT + BUFFER_BYTES <= LARGE_BYTES);

/// A socket that is being read.
struct Source {
    socket: Arc<Socket>,
    /// The value of `Receiver::arrivals` at its latest datagram.
    last_served: u64,
}

/// A datagram that the kernel has written to a strip's window.
#[derive(Clone, Copy)]
struct Arrival {
    strip: u16,
    /// The address to which the datagram's socket is bound.
    binding: Binding,
}

/// Receives datagrams of every size into frames, in each socket's order.
///
/// The kernel does its part on the thread that calls [`receive`](Self::receive), so all calls but `new` belong on one
/// thread. That thread may sleep in epoll on the receiver's descriptor unless it [has work](Self::has_work).
///
/// The kernel writes to the frames until the receiver is dropped, so the receiver keeps a share of them.
pub struct Receiver {
    /// The ring comes first, so that it is dropped before the sockets that it uses.
    ring: Multishot,
    umem: Arc<Umem>,
    strips: Strips,
    /// The window that each strip has on offer.
    offered: [u32; STRIPS as usize],
    /// The sockets that are being read, indexed by the token of their receive.
    sources: Vec<Option<Source>>,
    /// The tokens of the sources that have no receive running. The vector has the capacity for all tokens.
    stopped: Vec<usize>,
    /// The datagrams that are still in their windows, oldest first.
    arrived: Vec<Arrival>,
    /// How many datagrams have arrived in all.
    arrivals: u64,
    /// Room for a payload that is being copied out of its window.
    scratch: Box<[u8]>,
    /// What has been discarded. It never grows if the caller empties it after each [`receive`](Self::receive).
    pub discarded: Vec<Discarded>,
}

impl Receiver {
    /// The most datagrams that one call of [`receive`](Self::receive) yields.
    pub const BATCH: usize = STRIPS as usize;

    /// Takes [`KERNEL_FRAMES`](super::KERNEL_FRAMES) from the end of `frames`, which must be adjacent frames of
    /// `umem` with the lowest last.
    pub fn new(umem: Arc<Umem>, frames: &mut Vec<u32>) -> Result<Self, Unavailable> {
        let ring = Multishot::new(Some(Arc::clone(&umem)))?;
        let strips = Strips::take_from(frames).ok_or_else(|| io::Error::other("too few adjacent frames"))?;
        let mut receiver = Self {
            ring,
            umem,
            strips,
            offered: [0; _],
            sources: Vec::new(),
            stopped: Vec::new(),
            arrived: Vec::with_capacity(Self::BATCH),
            arrivals: 0,
            scratch: vec![0; MAX_PAYLOAD.into()].into(),
            discarded: Vec::with_capacity(Self::BATCH),
        };
        for strip in 0..STRIPS {
            receiver.offer(strip);
        }
        Ok(receiver)
    }

    /// Reads this socket from the next [`receive`](Self::receive) on. It stays bound until it is
    /// [removed](Self::remove).
    pub fn add(&mut self, socket: Arc<Socket>) {
        let token = self.sources.iter().position(Option::is_none).unwrap_or(self.sources.len());
        if token == self.sources.len() {
            self.sources.push(None);
        }
        self.sources[token] = Some(Source { socket, last_served: 0 });

        self.stopped.reserve(self.sources.len() - self.stopped.len());
        self.stopped.push(token);
    }

    /// Stops reading this socket, and waits until the kernel has let go of it: closing it then frees its port at once.
    /// What had been read by then still comes out of the next [`receive`](Self::receive).
    pub fn remove(&mut self, socket: &Arc<Socket>) {
        let has_socket =
            |source: &Option<Source>| source.as_ref().is_some_and(|source| Arc::ptr_eq(&source.socket, socket));
        let Some(token) = self.sources.iter().position(has_socket) else { return };

        while !self.stopped.contains(&token) {
            self.ring.cancel(token as u64);
            self.take_completions();
        }
        self.stopped.retain(|&other| other != token);
        self.sources[token] = None;
    }

    /// Appends the datagrams that have arrived. Each is in a frame that the receiver had, or in a buffer from the end
    /// of `frames` or `large_buffers`. The caller puts all of them back there, and a later call takes the receiver's.
    pub fn receive(&mut self, frames: &mut Vec<u32>, large_buffers: &mut Vec<u32>, datagrams: &mut Vec<Datagram>) {
        self.strips.collect(frames);
        self.restart();
        self.ring.enter();
        self.take_completions();

        let had_large_buffers = !large_buffers.is_empty();
        let mut taken = 0;
        while let Some(&Arrival { strip, binding }) = self.arrived.get(taken) {
            // The caller frees large buffers as it delivers, so the rest do better to wait in their windows.
            if had_large_buffers && large_buffers.is_empty() {
                break;
            }
            taken += 1;
            let window = self.offered[usize::from(strip)];
            if let Some(datagram) = self.take_datagram(window, binding, frames, large_buffers) {
                datagrams.push(datagram);
            }
            self.offer(strip);
        }
        self.arrived.drain(..taken);
    }

    /// Whether [`receive`](Self::receive) has anything to do. Makes no system call.
    #[inline]
    pub fn has_work(&mut self) -> bool {
        self.ring.has_work() || !self.stopped.is_empty() || !self.arrived.is_empty()
    }

    /// Returns how many frames the receiver holds for the kernel.
    pub fn frames_with_kernel(&self) -> u32 {
        self.strips.frames()
    }

    /// Gives the kernel the strip's current window as a buffer.
    #[inline]
    fn offer(&mut self, strip: u16) {
        let window = self.strips.window(strip);
        self.offered[usize::from(strip)] = window;
        self.ring.provide(strip, window + PREAMBLE_AT, BUFFER_BYTES);
    }

    /// Starts the stopped receives again. A receive ends whenever the buffers run out, even on an idle socket, and its
    /// datagrams then wait in the socket. The first to start again may take every buffer, so that is the one which has
    /// gone longest without.
    #[inline]
    fn restart(&mut self) {
        let Self { stopped, sources, ring, .. } = self;
        stopped.sort_unstable_by_key(|&token| sources[token].as_ref().map(|source| source.last_served));
        stopped.retain(|&token| {
            let Some(source) = &sources[token] else { return false };
            let started = ring.start(source.socket.as_fd(), token as u64);
            !started
        });
    }

    #[inline]
    fn take_completions(&mut self) {
        while let Some(Completion { token, buffer, result, ended }) = self.ring.completion() {
            let Some(Some(source)) = self.sources.get_mut(token as usize) else { continue };
            match buffer {
                Some(strip) if result >= size_of::<Preamble>() as i32 => {
                    self.arrivals += 1;
                    source.last_served = self.arrivals;
                    self.arrived.push(Arrival { strip, binding: source.socket.binding() });
                }
                Some(strip) => self.offer(strip),
                None => {}
            }
            if ended {
                self.stopped.push(token as usize);
            }
        }
    }

    /// Leaves the datagram in its window's first frame if it can, and otherwise copies it out.
    #[inline]
    fn take_datagram(
        &mut self,
        window: u32,
        binding: Binding,
        frames: &mut Vec<u32>,
        large_buffers: &mut Vec<u32>,
    ) -> Option<Datagram> {
        let memory = self.umem.memory();
        let Preamble { payload_len: len, peer, control_len, control, .. } = memory.read(window + PREAMBLE_AT)?;
        let received = Received::parse(control.get(..control_len as usize)?);
        let datagram = describe(binding, &peer, &received, Span::default())?;
        if len > MAX_PAYLOAD.into() {
            self.discarded.push(Discarded { flow: datagram.flow, reason: DropReason::TooLarge });
            return None;
        }

        let fits = len <= FRAME_BYTES - SOCKET_HEADROOM;
        let buffer = if fits && self.strips.lend(window) {
            window
        } else {
            // A large buffer does for a small datagram too, though the caller's budget never lets frames run out.
            let frame = if fits { self.strips.spare_frame(frames) } else { None };
            let Some(buffer) = frame.or_else(|| large_buffers.pop()) else {
                self.discarded.push(Discarded { flow: datagram.flow, reason: DropReason::NoLargeBuffer });
                return None;
            };
            let payload = &mut self.scratch[..len as usize];
            memory.read_bytes(window + SOCKET_HEADROOM, payload)?;
            memory.write_bytes(buffer + SOCKET_HEADROOM, payload)?;
            buffer
        };
        Some(Datagram { payload: Span { offset: buffer + SOCKET_HEADROOM, len }, ..datagram })
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
