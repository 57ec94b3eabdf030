//! The arguments of `recvmmsg` and `sendmmsg`, allocated once.

#![allow(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use bytemuck::{Pod, Zeroable};
use libc::c_int;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Flow, Ip, Span};

use super::{BATCH, Socket};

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

/// One control message: a `cmsghdr`, then an `in_pktinfo` or an `in6_pktinfo`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LocalAddress {
    len: usize,
    level: c_int,
    kind: c_int,
    data: [[u8; 4]; 6],
}

const _: () = assert!(size_of::<Peer>() == size_of::<libc::sockaddr_in6>());
const _: () = assert!(std::mem::offset_of!(LocalAddress, data) == size_of::<libc::cmsghdr>());

impl LocalAddress {
    #[inline]
    pub fn new(ip: Ip) -> Self {
        let mut data = [[0; 4]; 6];
        let (level, kind, len) = if let Some(ipv4) = ip.as_v4() {
            data[1] = ipv4;
            (libc::IPPROTO_IP, libc::IP_PKTINFO, size_of::<libc::in_pktinfo>())
        } else {
            data[..4].as_flattened_mut().copy_from_slice(&ip.0);
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, size_of::<libc::in6_pktinfo>())
        };
        Self { len: size_of::<libc::cmsghdr>() + len, level, kind, data }
    }

    /// The address to answer from. A broadcast or multicast destination is not one: IPv4 names the interface's own
    /// address instead, and for IPv6 the unspecified address lets the kernel choose.
    #[inline]
    pub fn ip(&self) -> Ip {
        let [a, b, c, d, ..] = self.data;
        match (self.level, a) {
            (libc::IPPROTO_IP, _) => Ip::v4(b),
            (_, [0xff, ..]) => Ip::zeroed(),
            _ => Ip(bytemuck::cast([a, b, c, d])),
        }
    }
}

/// A datagram that came from `peer` to the socket that is bound to `bound`. Only a wildcard socket is told `local`.
#[inline]
pub fn describe(bound: SocketAddr, peer: &Peer, local: &LocalAddress, payload: Span) -> Datagram {
    let flow = Flow {
        peer_ip: peer.ip(),
        local_ip: if bound.ip().is_unspecified() { local.ip() } else { bound.ip().into() },
        peer_port: peer.port(),
        local_port: bound.port(),
    };
    Datagram { flow, scope: if bound.is_ipv6() { peer.scope } else { 0 }, payload }
}

/// What one datagram needs beside its payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Envelope {
    pub local: LocalAddress,
    pub peer: Peer,
    padding: u32,
}

/// Up to [`BATCH`] messages, each with a payload in two parts that lie in memory that lives for `'a`.
pub struct Messages<'a> {
    pub envelopes: Box<[Envelope; BATCH]>,
    parts: Box<[[libc::iovec; 2]; BATCH]>,
    headers: Box<[libc::mmsghdr; BATCH]>,
    len: usize,
    memory: std::marker::PhantomData<Memory<'a>>,
}

// SAFETY: the pointers inside lead to the boxes that move with it, and to `Memory`, which is `Send`.
unsafe impl Send for Messages<'_> {}

impl<'a> Messages<'a> {
    pub fn new() -> Self {
        Self {
            envelopes: bytemuck::zeroed_box(),
            // SAFETY: all zeros is a valid `iovec`.
            parts: Box::new(unsafe { std::mem::zeroed() }),
            // SAFETY: all zeros is a valid `mmsghdr`.
            headers: Box::new(unsafe { std::mem::zeroed() }),
            len: 0,
            memory: std::marker::PhantomData,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds a message, and returns its envelope. There must be fewer than [`BATCH`].
    #[inline]
    pub fn push(&mut self, payload: Memory<'a>) -> &mut Envelope {
        let at = self.len;
        self.len += 1;
        self.parts[at][0] = libc::iovec { iov_base: payload.as_ptr().cast(), iov_len: payload.len() as usize };
        &mut self.envelopes[at]
    }

    /// Receives into the messages. Whatever does not fit message `n` goes on in the `n`th of [`BATCH`] equal parts of
    /// `overflow`.
    #[inline]
    pub fn receive(&mut self, socket: &Socket, overflow: &mut [u8]) -> io::Result<usize> {
        let part_len = overflow.len() / BATCH;
        for (parts, rest) in self.parts[..self.len].iter_mut().zip(overflow.chunks_exact_mut(part_len)) {
            parts[1] = libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
        }
        let (headers, len) = (self.link(socket, 2), self.len as u32);
        // SAFETY: `link` pointed the first `len` headers at live memory of the stated sizes, which may be written.
        checked(unsafe { libc::recvmmsg(socket.fd.as_raw_fd(), headers, len, 0, std::ptr::null_mut()) })
    }

    /// Sends the messages, and returns how many went before the first failure.
    #[inline]
    pub fn send(&mut self, socket: &Socket) -> io::Result<usize> {
        let (headers, len) = (self.link(socket, 1), self.len as u32);
        // SAFETY: `link` pointed the first `len` headers at live memory of the stated sizes.
        checked(unsafe { libc::sendmmsg(socket.fd.as_raw_fd(), headers, len, 0) })
    }

    /// The messages' headers, for sending them some other way. What they point to is valid while they are borrowed.
    #[inline]
    pub fn for_sending(&mut self, socket: &Socket) -> &[libc::mmsghdr] {
        self.link(socket, 1);
        &self.headers[..self.len]
    }

    /// The length of received message `n`, or `None` if it was cut short.
    #[inline]
    pub fn received_len(&self, n: usize) -> Option<u32> {
        let header = &self.headers[n];
        (header.msg_hdr.msg_flags & libc::MSG_TRUNC == 0).then_some(header.msg_len)
    }

    #[inline]
    fn link(&mut self, socket: &Socket, parts_used: usize) -> *mut libc::mmsghdr {
        let control_len = if socket.is_wildcard() { size_of::<LocalAddress>() } else { 0 };
        let messages = self.headers.iter_mut().zip(self.envelopes.iter_mut()).zip(self.parts.iter_mut());
        for ((header, envelope), parts) in messages.take(self.len) {
            let header = &mut header.msg_hdr;
            header.msg_name = (&raw mut envelope.peer).cast();
            header.msg_namelen = size_of::<Peer>() as _;
            header.msg_control = (&raw mut envelope.local).cast();
            header.msg_controllen = control_len as _;
            header.msg_iov = parts.as_mut_ptr();
            header.msg_iovlen = parts_used as _;
        }
        self.headers.as_mut_ptr()
    }
}

fn checked(count: c_int) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
