//! A ring for multishot `recvmsg`, and the ring of buffers that it draws on.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use bytemuck::{Pod, Zeroable};
use io_uring::types::{CancelBuilder, Fd};
use io_uring::{IoUring, cqueue, opcode};
use memmap2::{MmapMut, MmapRaw};
use net64_attach::umem::Umem;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::strips::STRIPS;
use crate::udp::control::DATAGRAM_CONTROL_BYTES;
use crate::udp::message::Peer;

/// How many receives one system call can start.
const SUBMISSIONS: u32 = 64;
/// The size of the completion queue: an entry for each buffer, and the rest for receives that end. The kernel keeps any
/// more aside, which is only slower.
const COMPLETIONS: u32 = 512;
const BUFFER_GROUP: u16 = 0;

/// What the kernel writes at the start of a buffer: `io_uring_recvmsg_out`, the name and the control messages. The
/// payload follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Preamble {
    name_len: u32,
    pub control_len: u32,
    /// The length of the whole datagram, even if it was cut short: `MSG_TRUNC` asks for that.
    pub payload_len: u32,
    flags: u32,
    pub peer: Peer,
    padding: u32,
    pub control: [u8; DATAGRAM_CONTROL_BYTES],
}

/// The kernel's `io_uring_buf`, without its last two bytes. In the first entry, those are the ring's tail.
#[repr(C, packed)]
struct Buffer {
    address: u64,
    len: u32,
    id: u16,
}

const BUFFER_STRIDE: usize = size_of::<Buffer>() + size_of::<u16>();

/// One thing that happened to a receive.
pub struct Completion {
    /// The token with which the receive was started.
    pub token: u64,
    /// The buffer that the kernel has given back.
    pub buffer: Option<u16>,
    /// The bytes written, or a negated `errno`.
    pub result: i32,
    /// Whether the receive is over, for whatever reason.
    pub ended: bool,
}

/// An io_uring whose receives write to the frames of a [`Umem`].
///
/// The kernel goes on writing until `drop` has ended the receives, and a value can be leaked without being dropped. So
/// a borrow of the frames would not do. This type owns all that the kernel uses, and leaking it leaks that too.
pub struct Multishot {
    ring: IoUring,
    buffers: MmapRaw,
    tail: u16,
    /// The header that gives the sizes of a [`Preamble`]'s parts. It is boxed, because the kernel reads it at the next
    /// `enter`.
    header: Box<libc::msghdr>,
    /// How many receives have started whose last completion has not been taken.
    running: usize,
    /// The only memory from which buffers are provided. A probe has none.
    umem: Option<Arc<Umem>>,
}

impl Multishot {
    pub fn new(umem: Option<Arc<Umem>>) -> io::Result<Self> {
        // The kernel does the receiving on this thread, when the thread next enters it, and raises a flag meanwhile.
        // It ends a sleep in epoll for that, which it would not with `DEFER_TASKRUN`.
        let ring: IoUring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;

        let buffers = MmapRaw::from(MmapMut::map_anon(usize::from(STRIPS) * BUFFER_STRIDE)?);
        // SAFETY: the mapping has that many entries, and is dropped after the ring.
        unsafe { ring.submitter().register_buf_ring_with_flags(buffers.as_ptr() as u64, STRIPS, BUFFER_GROUP, 0) }?;

        // SAFETY: all zeros is a valid `msghdr`.
        let mut header: Box<libc::msghdr> = Box::new(unsafe { std::mem::zeroed() });
        header.msg_namelen = (std::mem::offset_of!(Preamble, control) - std::mem::offset_of!(Preamble, peer)) as _;
        header.msg_controllen = DATAGRAM_CONTROL_BYTES as _;
        Ok(Self { ring, buffers, tail: 0, header, running: 0, umem })
    }

    /// Gives the kernel the `len` bytes at `offset` as a buffer, if they are inside the frames. The kernel must hold
    /// fewer than [`STRIPS`] buffers.
    #[inline]
    pub fn provide(&mut self, id: u16, offset: u32, len: u32) {
        let Some(bytes) = self.umem.as_ref().and_then(|umem| umem.memory().slice(offset, len)) else { return };
        let buffer = Buffer { address: bytes.as_ptr() as u64, len, id };
        let entry = self.buffers.as_mut_ptr().wrapping_add(usize::from(self.tail % STRIPS) * BUFFER_STRIDE);
        // SAFETY: the entry is inside the mapping, and the kernel does not read it before the tail has passed it. The
        // kernel has finished with the last lap's, since it holds fewer buffers than there are entries.
        unsafe { entry.cast::<Buffer>().write(buffer) };

        self.tail = self.tail.wrapping_add(1);
        let tail = self.buffers.as_mut_ptr().wrapping_add(size_of::<Buffer>());
        // SAFETY: the tail is inside the mapping and aligned, and is only ever reached atomically.
        unsafe { AtomicU16::from_ptr(tail.cast()) }.store(self.tail, Ordering::Release);
    }

    /// Queues a receive, and returns whether the queue had room. The socket must stay open until the receive has ended.
    pub fn start(&mut self, socket: BorrowedFd<'_>, token: u64) -> bool {
        let receive = opcode::RecvMsgMulti::new(Fd(socket.as_raw_fd()), &raw const *self.header, BUFFER_GROUP)
            .flags(libc::MSG_TRUNC as u32);
        // SAFETY: the kernel reads `header` and writes to the provided buffers, to which no reference is ever made.
        // `self` keeps both alive until `drop` has seen every receive end, or for ever if it is leaked.
        let queued = unsafe { self.ring.submission().push(&receive.build().user_data(token)) }.is_ok();
        self.running += usize::from(queued);
        queued
    }

    /// Asks the kernel to end a receive. Its last completion says when it has.
    pub fn cancel(&mut self, token: u64) {
        self.cancel_matching(CancelBuilder::user_data(token));
    }

    fn cancel_matching(&mut self, which: CancelBuilder) {
        self.enter();
        // This fails if the receive has ended by itself.
        _ = self.ring.submitter().register_sync_cancel(None, which);
    }

    /// Whether [`enter`](Self::enter) or [`completion`](Self::completion) has something to do.
    #[inline]
    pub fn has_work(&mut self) -> bool {
        self.needs_entering() || !self.ring.completion().is_empty()
    }

    #[inline]
    fn needs_entering(&mut self) -> bool {
        let queue = self.ring.submission();
        queue.taskrun() || queue.cq_overflow() || !queue.is_empty()
    }

    /// Starts the queued receives, and lets the running ones proceed. It makes a system call only if there is cause.
    #[inline]
    pub fn enter(&mut self) {
        if self.needs_entering() {
            // What fails for want of memory stays queued, and the next call tries again.
            _ = self.ring.submit();
        }
    }

    /// Takes the oldest completion, if there is one.
    #[inline]
    pub fn completion(&mut self) -> Option<Completion> {
        let entry = self.ring.completion().next()?;
        let ended = !cqueue::more(entry.flags());
        self.running -= usize::from(ended);
        let buffer = cqueue::buffer_select(entry.flags());
        Some(Completion { token: entry.user_data(), buffer, result: entry.result(), ended })
    }
}

impl AsFd for Multishot {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl Drop for Multishot {
    /// Closing the ring would end its receives too, but some time later, and until then they keep their ports.
    fn drop(&mut self) {
        while self.running > 0 {
            self.cancel_matching(CancelBuilder::any());
            while self.completion().is_some() {}
        }
    }
}

/// Starts and ends one receive, to see whether the kernel has all that this module needs.
pub fn probe() -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut multishot = Multishot::new(None)?;
    multishot.ring.submit()?;

    // A kernel that knows the request ends it for want of a buffer, or when told to.
    multishot.start(socket.as_fd(), 0);
    loop {
        match multishot.completion() {
            Some(Completion { result, .. }) if matches!(-result, libc::ENOBUFS | libc::ECANCELED) => return Ok(()),
            Some(Completion { result, .. }) => return Err(io::Error::from_raw_os_error(-result)),
            None => multishot.cancel(0),
        }
    }
}
