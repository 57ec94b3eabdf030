//! A ring that sends a batch with one system call.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{CancelBuilder, Fd};
use io_uring::{IoUring, opcode};

use crate::udp::message::Messages;
use crate::udp::{BATCH, Socket};

/// Sends batches of messages through io_uring.
pub struct Sender {
    /// The ring is given up if the kernel ever fails to take a whole batch, and `sendmmsg` is used from then on.
    ring: Option<IoUring>,
}

impl Sender {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_coop_taskrun().setup_submit_all().build(BATCH as u32)?;
        Ok(Self { ring: Some(ring) })
    }

    /// Sends the messages in order, and returns how many went before the first failure, or that failure if none did.
    ///
    /// The requests are linked, so a failure cancels all after it and none can overtake. They may not wait for room, so
    /// they are over when this returns, and the kernel keeps neither a node's frames nor its socket.
    pub fn send(&mut self, messages: &mut Messages<'_>, socket: &Socket) -> io::Result<usize> {
        let Some(ring) = &mut self.ring else { return messages.send(socket) };
        let headers = messages.for_sending();
        let fd = Fd(socket.as_fd().as_raw_fd());

        let mut queue = ring.submission();
        for (n, header) in headers.iter().enumerate() {
            // A chain of such requests leaves one completion: that of the one that failed, or else of the last.
            let flags = if n + 1 < headers.len() { Flags::IO_LINK | Flags::SKIP_SUCCESS } else { Flags::empty() };
            let entry = request(fd, &header.msg_hdr).flags(flags).user_data(n as u64);
            // SAFETY: the header and all that it points to are borrowed until the chain has completed or the ring is
            // gone, below.
            unsafe { queue.push(&entry) }.expect("the queue starts empty, and holds a batch");
        }
        drop(queue);

        while !headers.is_empty() {
            // A signal can cut the wait short, and a want of memory the submission.
            _ = ring.submit_and_wait(1);
            let taken = headers.len() - ring.submission().len();
            if taken < headers.len() {
                // The chain is broken, and the rest of it can be taken back only with the ring.
                _ = ring.submitter().register_sync_cancel(None, CancelBuilder::any());
                let outcome = outcome(ring).unwrap_or(Ok(taken));
                self.ring = None;
                return if taken == 0 { messages.send(socket) } else { outcome };
            }
            if let Some(outcome) = outcome(ring) {
                return outcome;
            }
        }
        Ok(0)
    }
}

/// Returns how many messages of a chain were sent, or why the first failed. `None` until the chain has completed.
fn outcome(ring: &mut IoUring) -> Option<io::Result<usize>> {
    let last = ring.completion().next()?;
    Some(match (last.user_data() as usize, last.result()) {
        (0, errno @ ..0) => Err(io::Error::from_raw_os_error(-errno)),
        (index, ..0) => Ok(index),
        (index, _) => Ok(index + 1),
    })
}

/// Builds the request for one message. A plain send spares the kernel reading a header, but can have no control
/// message.
fn request(fd: Fd, header: &libc::msghdr) -> Entry {
    if header.msg_controllen != 0 {
        return opcode::SendMsg::new(fd, header).flags(libc::MSG_DONTWAIT as u32).build();
    }
    // SAFETY: a header with no control message points to one payload.
    let payload = unsafe { *header.msg_iov };
    let send = opcode::Send::new(fd, payload.iov_base.cast(), payload.iov_len as u32).flags(libc::MSG_DONTWAIT);
    send.dest_addr(header.msg_name.cast()).dest_addr_len(header.msg_namelen).build()
}
