//! A server on `recvmmsg` and `sendmmsg`, which echoes in place and allocates nothing.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::{mem, ptr};

use anyhow::Result;

use super::{DATAGRAM_BYTES, SNAPSHOT_BYTES, SocketServer, Transport};

/// The most packets in a system call: more than any window, so that one call can take all that is waiting.
const BATCH: usize = 256;

/// The memory that one message header points to.
struct Slot {
    vector: libc::iovec,
    peer: libc::sockaddr_in,
    payload: [u8; DATAGRAM_BYTES],
}

pub struct Server {
    socket: UdpSocket,
    slots: Box<[Slot]>,
    headers: Box<[libc::mmsghdr]>,
    /// How many slots, from the first, are waiting to be sent.
    queued: usize,
    /// How many headers, from the last, are still set up for receiving.
    armed: usize,
}

impl Server {
    pub fn new(socket: UdpSocket) -> Self {
        // SAFETY: a `Slot` holds only integers and a raw pointer, which are valid as all zeros.
        let slots = (0..BATCH).map(|_| unsafe { mem::zeroed() }).collect();
        // SAFETY: an `mmsghdr` holds only integers and raw pointers, which are valid as all zeros.
        let headers = (0..BATCH).map(|_| unsafe { mem::zeroed() }).collect();
        let mut server = Self { socket, slots, headers, queued: 0, armed: BATCH };
        for index in 0..BATCH {
            server.point(index, DATAGRAM_BYTES);
        }
        server
    }

    /// Points a header at the first `len` bytes of its slot.
    fn point(&mut self, index: usize, len: usize) {
        let slot = &mut self.slots[index];
        let header = &mut self.headers[index].msg_hdr;
        slot.vector = libc::iovec { iov_base: (&raw mut slot.payload).cast(), iov_len: len.min(DATAGRAM_BYTES) };
        header.msg_name = (&raw mut slot.peer).cast();
        header.msg_namelen = size_of::<libc::sockaddr_in>() as _;
        header.msg_iov = &raw mut slot.vector;
        header.msg_iovlen = 1;
    }

    /// Receives a batch into the slots from the first on, and returns its size.
    fn receive(&mut self, flags: libc::c_int) -> io::Result<usize> {
        // The headers that were used for sending get their full length back.
        for index in 0..BATCH - self.armed {
            self.point(index, DATAGRAM_BYTES);
        }
        self.armed = BATCH;

        let socket = self.socket.as_raw_fd();
        let headers = self.headers.as_mut_ptr();
        // SAFETY: there are BATCH headers, and each points to a live slot of the sizes that it gives.
        count(unsafe { libc::recvmmsg(socket, headers, BATCH as _, flags, ptr::null_mut()) })
    }

    /// Queues the next slot.
    fn queue(&mut self, len: usize) {
        self.point(self.queued, len);
        self.queued += 1;
        self.armed = self.armed.min(BATCH - self.queued);
    }
}

impl SocketServer for Server {
    fn echo(mut self) -> Result<Infallible> {
        loop {
            for index in 0..self.receive(libc::MSG_WAITFORONE)? {
                self.queue(self.headers[index].msg_len as usize);
            }
            self.flush()?;
        }
    }
}

impl Transport for Server {
    type Peer = libc::sockaddr_in;

    fn drain(&mut self, mut each: impl FnMut(Self::Peer, &[u8])) -> Result<()> {
        loop {
            let received = self.receive(libc::MSG_DONTWAIT)?;
            for (slot, header) in self.slots.iter().zip(&self.headers).take(received) {
                each(slot.peer, &slot.payload[..header.msg_len as usize]);
            }
            if received < BATCH {
                return Ok(());
            }
        }
    }

    fn send(&mut self, peer: Self::Peer, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let slot = &mut self.slots[self.queued];
        slot.peer = peer;
        write(&mut slot.payload[..SNAPSHOT_BYTES]);
        self.queue(SNAPSHOT_BYTES);
        if self.queued == BATCH { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let mut rest = &mut self.headers[..mem::take(&mut self.queued)];
        while !rest.is_empty() {
            // SAFETY: each header points to a live slot, of at least the length that it gives.
            let sent = unsafe { libc::sendmmsg(self.socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0) };
            rest = &mut rest[count(sent)?..];
        }
        Ok(())
    }
}

/// The number of packets that a system call moved. An interruption or an empty socket counts as none.
fn count(result: libc::c_int) -> io::Result<usize> {
    match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
        Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => Ok(0),
        outcome => outcome,
    }
}
