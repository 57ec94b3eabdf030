//! A single-process echo server on `recvmmsg` and `sendmmsg`.
//!
//! It echoes in place and allocates nothing. UDP_GRO and UDP_SEGMENT are left out because they join datagrams of one
//! flow only, and here neighbours never share one.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::{mem, ptr};

use anyhow::{Context, Result};

use super::socket_server::{self, Napi};
use super::{Contender, Kind};

pub const WITH_GRO: Contender = Contender {
    name: "recvmmsg",
    description: "recvmmsg/sendmmsg in place, batches of 256, 8 MiB buffers, SCHED_BATCH; veth with GRO",
    kind: Kind::SocketServer,
    start: |site| socket_server::start(site, WITH_GRO.name, Napi::Gro),
    serve: Some(serve),
};

pub const WITH_XDP_PASS: Contender = Contender {
    name: "recvmmsg-pass",
    description: "the same server; veth without GRO, behind an XDP program that passes everything",
    kind: Kind::SocketServer,
    start: |site| socket_server::start(site, WITH_XDP_PASS.name, Napi::XdpPass),
    serve: Some(serve),
};

/// More than any window, so that one call can take all that is waiting.
const BATCH: usize = 256;
/// Holds any datagram within the MTU. Not a power of two, which would crowd the payloads into few cache sets.
const BUFFER_BYTES: usize = 1472;

/// The memory that one message header points to.
struct Slot {
    vector: libc::iovec,
    peer: libc::sockaddr_in,
    payload: [u8; BUFFER_BYTES],
}

fn serve(address: SocketAddr) -> Result<Infallible> {
    let socket = socket_server::listen(address)?;
    // SAFETY: integers and null pointers are valid as all zeros.
    let mut slots: Vec<Slot> = (0..BATCH).map(|_| unsafe { mem::zeroed() }).collect();
    let mut headers: Vec<_> = slots.iter_mut().map(header_for).collect();
    // From here on the slots are reached only through the headers.
    loop {
        // SAFETY: there are BATCH headers, and each points to a live slot of the sizes that it gives.
        let received = retry(|| unsafe {
            libc::recvmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), BATCH as _, libc::MSG_WAITFORONE, ptr::null_mut())
        });
        let batch = &mut headers[..received.context("recvmmsg failed")?];
        batch.iter_mut().for_each(|header| set_length(header, header.msg_len as usize));
        let mut sent = 0;
        while sent < batch.len() {
            let rest = &mut batch[sent..];
            // SAFETY: each header points to a live slot, and gives the length that was received into it.
            sent += retry(|| unsafe { libc::sendmmsg(socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0) })
                .context("sendmmsg failed")?;
        }
        batch.iter_mut().for_each(|header| set_length(header, BUFFER_BYTES));
    }
}

fn header_for(slot: &mut Slot) -> libc::mmsghdr {
    slot.vector = libc::iovec { iov_base: (&raw mut slot.payload).cast(), iov_len: BUFFER_BYTES };
    // SAFETY: integers and null pointers are valid as all zeros.
    let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
    header.msg_hdr.msg_name = (&raw mut slot.peer).cast();
    header.msg_hdr.msg_namelen = size_of::<libc::sockaddr_in>() as _;
    header.msg_hdr.msg_iov = &raw mut slot.vector;
    header.msg_hdr.msg_iovlen = 1;
    header
}

fn set_length(header: &mut libc::mmsghdr, length: usize) {
    // SAFETY: every header here comes from `header_for`, its slot is alive, and no system call is using it.
    unsafe { (*header.msg_hdr.msg_iov).iov_len = length };
}

fn retry(mut call: impl FnMut() -> libc::c_int) -> io::Result<usize> {
    loop {
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
