//! A ring that sends a batch with one system call.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use io_uring::squeue::Flags;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};

use crate::udp::message::Messages;
use crate::udp::{BATCH, Socket};

pub struct Sender(IoUring);

impl Sender {
    pub fn new() -> io::Result<Self> {
        IoUring::builder().setup_coop_taskrun().setup_submit_all().build(BATCH as u32).map(Self)
    }

    /// Sends the messages in order, and returns how many went before the first failure, or that failure if none did.
    ///
    /// The requests are linked, so a failure cancels all after it and none can overtake. They may not wait for room, so
    /// they are over when this returns, and the kernel keeps neither a node's frames nor its socket.
    pub fn send(&mut self, messages: &mut Messages<'_>, socket: &Socket) -> io::Result<usize> {
        let headers = messages.for_sending(socket);
        let mut queue = self.0.submission();
        for (n, header) in headers.iter().enumerate() {
            let send = opcode::SendMsg::new(Fd(socket.as_fd().as_raw_fd()), &raw const header.msg_hdr);
            let link = if n + 1 < headers.len() { Flags::IO_LINK } else { Flags::empty() };
            let send = send.flags(libc::MSG_DONTWAIT as u32).build().flags(link).user_data(n as u64);
            // SAFETY: the header and all that it points to are borrowed until every request has completed, below.
            unsafe { queue.push(&send) }.expect("the queue starts empty, and holds a batch");
        }
        drop(queue);

        let mut results = [0; BATCH];
        let mut outstanding = headers.len();
        while outstanding > 0 {
            // A signal or a passing want of memory can cut this short.
            _ = self.0.submit_and_wait(outstanding);
            for completion in self.0.completion() {
                results[completion.user_data() as usize] = completion.result();
                outstanding -= 1;
            }
        }
        match results[..headers.len()].iter().position(|&result| result < 0) {
            Some(0) => Err(io::Error::from_raw_os_error(-results[0])),
            failure => Ok(failure.unwrap_or(headers.len())),
        }
    }
}
