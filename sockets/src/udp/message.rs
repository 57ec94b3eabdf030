//! The arguments of `recvmmsg` and `sendmmsg`, allocated once.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use bytemuck::{Pod, Zeroable};
use libc::c_int;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, Ip, Span};
use net64_abi::record::IpOptions;

use super::control::{CONTROL_BYTES, Control, Received};
use super::{BATCH, Binding, Socket};

/// A `sockaddr_in6`, whose first 8 bytes also serve as a `sockaddr_in`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Peer {
    family: u16,
    port: [u8; 2],
    ipv4_or_flow_label: [u8; 4],
    ipv6: [u8; 16],
    pub scope: u32,
}

impl Peer {
    #[inline]
    pub fn new(ip: Ip, port: u16, scope: u32) -> Self {
        let port = port.to_be_bytes();
        match ip.as_v4() {
            Some(ipv4) => Self { family: libc::AF_INET as u16, port, ipv4_or_flow_label: ipv4, ..Self::zeroed() },
            None => Self { family: libc::AF_INET6 as u16, port, ipv4_or_flow_label: [0; 4], ipv6: ip.0, scope },
        }
    }

    #[inline]
    pub fn ip(&self) -> Ip {
        if self.family == libc::AF_INET as u16 { Ip::v4(self.ipv4_or_flow_label) } else { Ip(self.ipv6) }
    }

    #[inline]
    pub fn port(&self) -> u16 {
        u16::from_be_bytes(self.port)
    }
}

const _: () = assert!(size_of::<Peer>() == size_of::<libc::sockaddr_in6>());

/// Describes a datagram that a socket has received from `peer`. Returns `None` if it is another socket's to deliver.
#[inline]
pub fn describe(receiver: Binding, peer: &Peer, received: &Received, payload: Span) -> Option<Datagram> {
    if received.is_for_group && !receiver.hears_groups {
        return None;
    }

    let bound = receiver.address;
    let is_told = received.is_for_group || bound.ip().is_unspecified();
    let flow = Flow {
        peer_ip: peer.ip(),
        local_ip: if is_told { received.local } else { bound.ip().into() },
        peer_port: peer.port(),
        local_port: bound.port(),
    };
    Some(Datagram {
        scope: if bound.is_ipv6() { peer.scope } else { 0 },
        options: IpOptions { tos: received.tos, dont_fragment: false },
        interface: if received.is_for_group { 0 } else { received.interface },
        ..Datagram::new(flow, payload)
    })
}

/// What one message needs beside its payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Metadata {
    pub control: Control,
    pub peer: Peer,
    /// How many datagrams a message that is being sent has.
    datagrams: u32,
}

/// Messages with up to [`BATCH`] payloads among them, which lie in memory that lives for `'a`.
pub struct Messages<'a> {
    metadata: Box<[Metadata; BATCH]>,
    payloads: Box<[libc::iovec; BATCH]>,
    /// The two parts of each message that is received: its payload, and then room for what does not fit there.
    parts: Box<[[libc::iovec; 2]; BATCH]>,
    headers: Box<[libc::mmsghdr; BATCH]>,
    len: usize,
    payload_count: usize,
    memory: std::marker::PhantomData<Memory<'a>>,
}

impl<'a> Messages<'a> {
    pub fn new() -> Self {
        Self {
            metadata: bytemuck::zeroed_box(),
            // SAFETY: all zeros is a valid `iovec`.
            payloads: Box::new(unsafe { std::mem::zeroed() }),
            // SAFETY: all zeros is a valid pair of `iovec`s.
            parts: Box::new(unsafe { std::mem::zeroed() }),
            // SAFETY: all zeros is a valid `mmsghdr`.
            headers: Box::new(unsafe { std::mem::zeroed() }),
            len: 0,
            payload_count: 0,
            memory: std::marker::PhantomData,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
        self.payload_count = 0;
    }

    /// Adds a message, and returns its metadata. There must be fewer than [`BATCH`] payloads.
    #[inline]
    pub fn push(&mut self, payload: Memory<'a>) -> &mut Metadata {
        self.push_payload(payload);
        self.len += 1;
        let entry = &mut self.metadata[self.len - 1];
        entry.datagrams = 1;
        entry.control.len = 0;
        entry
    }

    /// Adds a datagram to the last message, to be sent as a segment of it. Those before it must all be `segment_len`
    /// long, and it no longer.
    #[inline]
    pub fn join(&mut self, payload: Memory<'a>, segment_len: u16) {
        self.push_payload(payload);
        let entry = &mut self.metadata[self.len - 1];
        if entry.datagrams == 1 {
            entry.control.set_segment_size(segment_len);
        }
        entry.datagrams += 1;
    }

    #[inline]
    fn push_payload(&mut self, payload: Memory<'a>) {
        self.payloads[self.payload_count] =
            libc::iovec { iov_base: payload.as_ptr().cast(), iov_len: payload.len() as usize };
        self.payload_count += 1;
    }

    /// Returns how many datagrams the first `messages` have.
    #[inline]
    pub fn datagrams_in(&self, messages: usize) -> usize {
        self.metadata[..messages.min(self.len)].iter().map(|entry| entry.datagrams as usize).sum()
    }

    /// Receives into the messages. Whatever does not fit message `n` goes on in the `n`th of [`BATCH`] equal parts of
    /// `overflow`.
    #[inline]
    pub fn receive(&mut self, socket: &Socket, overflow: &mut [u8], flags: c_int) -> io::Result<usize> {
        self.prepare_headers();
        let rests = overflow.chunks_exact_mut(overflow.len() / BATCH);
        let messages = self.headers[..self.len].iter_mut().zip(self.parts.iter_mut()).zip(self.payloads.iter());
        for (((header, parts), &payload), rest) in messages.zip(rests) {
            *parts = [payload, libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() }];
            header.msg_hdr.msg_iov = parts.as_mut_ptr();
            header.msg_hdr.msg_iovlen = 2;
            header.msg_hdr.msg_controllen = CONTROL_BYTES as _;
        }

        let headers = self.headers.as_mut_ptr();
        let len = self.len as u32;
        // SAFETY: the first `len` headers point at live memory of the stated sizes, which may be written.
        checked(unsafe { libc::recvmmsg(socket.fd.as_raw_fd(), headers, len, flags as _, std::ptr::null_mut()) })
    }

    /// Sends the messages, and returns how many went before the first failure.
    #[inline]
    pub fn send(&mut self, socket: &Socket) -> io::Result<usize> {
        self.prepare_headers();
        // SAFETY: `prepare_headers` pointed the first `len` headers at live memory of the stated sizes. Their payloads
        // are among the `payload_count` that `push` and `join` have set.
        checked(unsafe { libc::sendmmsg(socket.fd.as_raw_fd(), self.headers.as_mut_ptr(), self.len as u32, 0) })
    }

    /// Returns the messages' headers, for sending them through io_uring. What they point to is valid while they are
    /// borrowed.
    #[inline]
    pub fn for_sending(&mut self) -> &[libc::mmsghdr] {
        self.prepare_headers();
        &self.headers[..self.len]
    }

    /// Returns the sender of received message `n`.
    #[inline]
    pub fn peer(&self, n: usize) -> &Peer {
        &self.metadata[n].peer
    }

    /// Returns what the control messages of received message `n` say.
    #[inline]
    pub fn received(&self, n: usize) -> Received {
        let control = self.metadata[n].control.bytes.as_flattened();
        let len: usize = self.headers[n].msg_hdr.msg_controllen as _;
        Received::parse(control.get(..len).unwrap_or_default())
    }

    /// Returns the length of received message `n`, or `None` if it was cut short.
    #[inline]
    pub fn received_len(&self, n: usize) -> Option<u32> {
        let header = &self.headers[n];
        (header.msg_hdr.msg_flags & libc::MSG_TRUNC == 0).then_some(header.msg_len)
    }

    /// Points each message's header at its address, its control messages and its payloads.
    #[inline]
    fn prepare_headers(&mut self) {
        let mut payloads = self.payloads.as_mut_ptr();
        for (header, entry) in self.headers.iter_mut().zip(self.metadata.iter_mut()).take(self.len) {
            let header = &mut header.msg_hdr;
            let datagrams = entry.datagrams as usize;
            header.msg_controllen = entry.control.len as _;
            let entry = std::ptr::from_mut(entry);

            header.msg_name = entry.wrapping_byte_add(std::mem::offset_of!(Metadata, peer)).cast();
            header.msg_namelen = size_of::<Peer>() as _;
            header.msg_control = entry.wrapping_byte_add(std::mem::offset_of!(Metadata, control.bytes)).cast();
            header.msg_iov = payloads;
            header.msg_iovlen = datagrams as _;
            payloads = payloads.wrapping_add(datagrams);
        }
    }
}

/// Converts the result of `recvmmsg` or `sendmmsg`.
fn checked(count: c_int) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
