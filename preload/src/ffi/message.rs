//! The program's `msghdr`, into which every kind of receive and send is turned.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::{ptr, slice};

use libc::{iovec, msghdr, sockaddr_in, sockaddr_in6};
use rustix::io::Errno;

use super::{real, sys};

/// The size of a `cmsghdr`: the length with this header in a word, and then the level and the type.
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();
const WORD: usize = size_of::<usize>();

/// Borrows an array of the program's, whose pointer may be null if it is empty.
///
/// # Safety
///
/// Unless `start` is null, it must point at `len` elements that nothing changes during `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for any pointer but null.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// Borrows an array of the program's mutably, whose pointer may be null if it is empty.
///
/// # Safety
///
/// Unless `start` is null, it must point at `len` elements that nothing else uses during `'a`.
pub(crate) unsafe fn array_mut<'a, T>(start: *mut T, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for any pointer but null.
    if start.is_null() { &mut [] } else { unsafe { slice::from_raw_parts_mut(start, len) } }
}

/// Makes a header for a call that has only buffers and an address.
pub(crate) fn header(parts: *const iovec, count: usize, name: *const libc::sockaddr, name_len: u32) -> msghdr {
    // SAFETY: the struct has only integers and pointers, for which zero is valid.
    let mut header: msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = parts.cast_mut();
    header.msg_iovlen = count;
    header.msg_name = name.cast_mut().cast();
    header.msg_namelen = name_len;
    header
}

/// Returns a header's buffers, or `None` if the kernel would refuse the header. It is then left to say why.
///
/// # Safety
///
/// The header's list of buffers must be readable, unless its pointer is null.
unsafe fn checked_parts<'a>(header: &msghdr) -> Option<&'a [iovec]> {
    if header.msg_iovlen > libc::UIO_MAXIOV as usize || header.msg_namelen.cast_signed() < 0 {
        return None;
    }
    // SAFETY: the caller vouches for the list.
    let parts = unsafe { array(header.msg_iov, header.msg_iovlen) };
    let is_sound = |part: &iovec| part.iov_len <= i32::MAX as usize && (part.iov_len == 0 || !part.iov_base.is_null());
    (parts.len() == header.msg_iovlen && parts.iter().all(is_sound)).then_some(parts)
}

/// Reads an IPv4 or IPv6 socket address.
pub(crate) fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let family = c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?));
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    match family {
        libc::AF_INET if bytes.len() >= size_of::<sockaddr_in>() => {
            Some((Ipv4Addr::from(*bytes[4..].first_chunk::<4>()?), port).into())
        }
        libc::AF_INET6 if bytes.len() >= size_of::<sockaddr_in6>() => {
            let ip = *bytes[8..].first_chunk::<16>()?;
            Some(SocketAddrV6::new(ip.into(), port, 0, u32::from_ne_bytes(*bytes[24..].first_chunk()?)).into())
        }
        _ => None,
    }
}

/// Returns the bytes of a socket address, and how many of them count.
fn address_bytes(address: SocketAddr) -> ([u8; size_of::<sockaddr_in6>()], usize) {
    let mut bytes = [0; _];
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    let (family, len) = match address {
        SocketAddr::V4(address) => {
            bytes[4..8].copy_from_slice(&address.ip().octets());
            (libc::AF_INET, size_of::<sockaddr_in>())
        }
        SocketAddr::V6(address) => {
            bytes[8..24].copy_from_slice(&address.ip().octets());
            bytes[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
            (libc::AF_INET6, size_of::<sockaddr_in6>())
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    (bytes, len)
}

/// Where the program wants a datagram.
pub(crate) struct Incoming<'a> {
    header: &'a mut msghdr,
    parts: &'a [iovec],
}

impl<'a> Incoming<'a> {
    /// Returns `None` if the kernel would refuse the header.
    ///
    /// # Safety
    ///
    /// The header must be one that may be passed to `recvmsg`.
    #[inline]
    pub(crate) unsafe fn new(header: &'a mut msghdr) -> Option<Self> {
        // SAFETY: `recvmsg` would read the list.
        let parts = unsafe { checked_parts(header) }?;
        Some(Self { header, parts })
    }

    /// Whether the buffers have room for no byte at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.parts.iter().all(|part| part.iov_len == 0)
    }

    /// Has the kernel fill the message from a socket, without waiting.
    pub(crate) fn fill_from_kernel(&mut self, fd: RawFd, flags: c_int) -> Result<usize, Errno> {
        // SAFETY: the header may be passed to `recvmsg`.
        sys::checked(unsafe { real::recvmsg(fd, self.header, flags | libc::MSG_DONTWAIT) })
    }

    /// Writes a datagram's sender and as much of its payload as fits, and returns how much that is. The payload may be in
    /// two pieces.
    #[inline]
    pub(crate) fn fill(&mut self, sender: SocketAddr, mut payload: [&[u8]; 2]) -> usize {
        if !self.header.msg_name.is_null() {
            let (bytes, len) = address_bytes(sender);
            let room = len.min(self.header.msg_namelen as usize);
            // SAFETY: the name has room for `msg_namelen` bytes.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.header.msg_name.cast(), room) };
            self.header.msg_namelen = len as u32;
        }

        let mut copied = 0;
        for part in self.parts {
            let mut used = 0;
            for piece in &mut payload {
                let (now, later) = piece.split_at(piece.len().min(part.iov_len - used));
                let place = part.iov_base.cast::<u8>().wrapping_add(used);
                // SAFETY: the buffer has room for `iov_len` bytes, and the payload is the library's own.
                unsafe { ptr::copy_nonoverlapping(now.as_ptr(), place, now.len()) };
                used += now.len();
                *piece = later;
            }
            copied += used;
        }
        self.header.msg_flags = if payload.iter().all(|rest| rest.is_empty()) { 0 } else { libc::MSG_TRUNC };
        copied
    }

    /// Starts writing control messages. Call it after [`fill`](Self::fill), even if there are none.
    #[inline]
    pub(crate) fn controls(&mut self) -> Controls<'_> {
        let room = std::mem::take(&mut self.header.msg_controllen);
        // SAFETY: the control buffer had room for `msg_controllen` bytes.
        let free = unsafe { array_mut(self.header.msg_control.cast(), room) };
        Controls { header: self.header, free }
    }
}

/// Writes the control messages of an [`Incoming`].
pub(crate) struct Controls<'a> {
    header: &'a mut msghdr,
    free: &'a mut [u8],
}

impl Controls<'_> {
    /// Adds a message whose data are these fields, and cuts it short as the kernel does if there is too little room.
    pub(crate) fn add(&mut self, level: c_int, kind: c_int, fields: &[&[u8]]) {
        let whole = CONTROL_HEADER + fields.iter().map(|field| field.len()).sum::<usize>();
        let len = whole.min(self.free.len());
        if len < whole {
            self.header.msg_flags |= libc::MSG_CTRUNC;
        }
        if len < CONTROL_HEADER {
            return;
        }

        let header: [&[u8]; 3] = [&len.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()];
        for (place, &byte) in self.free.iter_mut().zip(header.iter().chain(fields).copied().flatten()) {
            *place = byte;
        }
        let used = whole.next_multiple_of(WORD).min(self.free.len());
        self.header.msg_controllen += used;
        self.free = &mut std::mem::take(&mut self.free)[used..];
    }
}

/// A datagram that the program wants to send.
pub(crate) struct Outgoing<'a> {
    header: &'a msghdr,
    parts: &'a [iovec],
}

/// One control message of an [`Outgoing`].
pub(crate) struct Control<'a> {
    pub(crate) level: c_int,
    pub(crate) kind: c_int,
    pub(crate) data: &'a [u8],
}

impl<'a> Outgoing<'a> {
    /// Returns `None` if the kernel would refuse the header.
    ///
    /// # Safety
    ///
    /// The header must be one that may be passed to `sendmsg`.
    #[inline]
    pub(crate) unsafe fn new(header: &'a msghdr) -> Option<Self> {
        // SAFETY: `sendmsg` would read the list.
        let parts = unsafe { checked_parts(header) }?;
        Some(Self { header, parts })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.iov_len).sum()
    }

    /// The bytes of the recipient's address, of which there are none for a send on a connected socket.
    #[inline]
    pub(crate) fn name(&self) -> &'a [u8] {
        // SAFETY: the name has `msg_namelen` bytes.
        unsafe { array(self.header.msg_name.cast(), self.header.msg_namelen as usize) }
    }

    /// Has the kernel send the message from a socket, to a recipient that the message does not name.
    pub(crate) fn send_by_kernel(&self, fd: RawFd, recipient: SocketAddr, flags: c_int) -> Result<usize, Errno> {
        let (mut name, len) = address_bytes(recipient);
        let header = msghdr { msg_name: name.as_mut_ptr().cast(), msg_namelen: len as u32, ..*self.header };
        // SAFETY: the name is here, and the rest of the header may be passed to `sendmsg`.
        sys::checked(unsafe { real::sendmsg(fd, &header, flags) })
    }

    /// Fills `buffer` with the payload's bytes from `start` on.
    #[inline]
    pub(crate) fn copy_to(&self, mut buffer: &mut [u8], mut start: usize) {
        for part in self.parts {
            // SAFETY: the buffer has `iov_len` bytes.
            let bytes = unsafe { array::<u8>(part.iov_base.cast(), part.iov_len) };
            let wanted = bytes.get(start..).unwrap_or_default();
            start = start.saturating_sub(bytes.len());
            let (now, later) = buffer.split_at_mut(wanted.len().min(buffer.len()));
            now.copy_from_slice(&wanted[..now.len()]);
            buffer = later;
        }
    }

    /// Returns the descriptors that the message would pass over a Unix socket.
    pub(crate) fn passed_descriptors(&self) -> impl Iterator<Item = RawFd> {
        let passes = |control: &Control<'_>| (control.level, control.kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        self.controls()
            .flatten()
            .filter(passes)
            .flat_map(|control| control.data.as_chunks().0)
            .map(|&fd| RawFd::from_ne_bytes(fd))
    }

    /// Returns each control message, and `None` in place of one that is malformed.
    #[inline]
    pub(crate) fn controls(&self) -> impl Iterator<Item = Option<Control<'a>>> {
        // SAFETY: the control buffer has `msg_controllen` bytes.
        let mut rest = unsafe { array::<u8>(self.header.msg_control.cast(), self.header.msg_controllen) };
        std::iter::from_fn(move || {
            let (len, after) = rest.split_first_chunk()?;
            let (level, after) = after.split_first_chunk()?;
            let kind = after.first_chunk()?;
            let len = usize::from_ne_bytes(*len);
            let data = rest.get(CONTROL_HEADER..len);
            rest = data.and_then(|_| rest.get(len.next_multiple_of(WORD)..)).unwrap_or_default();
            Some(data.map(|data| Control {
                level: c_int::from_ne_bytes(*level),
                kind: c_int::from_ne_bytes(*kind),
                data,
            }))
        })
    }
}
