//! A server on io_uring, with all that makes it fast: one multishot `recvmsg` into a ring of provided buffers, a
//! registered socket, deferred task work, and sends that leave no completion. It echoes in place.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::{io, mem};

use anyhow::{Context, Result};
use io_uring::types::{BufRingEntry, Fixed};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use memmap2::MmapMut;

use super::{DATAGRAM_BYTES, GameRules, SNAPSHOT_BYTES, SocketServer, Transport};

/// The most sends in a system call: more than any window.
const BATCH: u16 = 256;
const SOCKET: Fixed = Fixed(0);
/// The `user_data` of the receive request.
const RECEIVE: u64 = 1;

type Peer = [u8; size_of::<libc::sockaddr_in>()];

/// A receive buffer, laid out as a multishot `recvmsg` fills it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Buffer {
    _name_and_control_len: [u32; 2],
    len: u32,
    _flags: u32,
    peer: Peer,
    payload: [u8; DATAGRAM_BYTES],
}

pub struct Server {
    /// The ring is the first field, so that it is dropped before the memory that it uses.
    ring: IoUring,
    _socket: UdpSocket,
    /// The buffers to receive into, and then a batch of buffers to write snapshots in.
    buffers: Box<[Buffer]>,
    /// The ring through which buffers are provided to the kernel. It has `entries` entries, and ends at `tail`.
    provided: MmapMut,
    entries: u16,
    tail: u16,
    /// The header that tells the kernel how much of each buffer to keep for the sender's address.
    receive_header: Box<libc::msghdr>,
    is_receiving: bool,
    /// The buffers that the last completions filled.
    filled: Vec<u16>,
    /// How many snapshots are waiting to be submitted.
    queued: u16,
}

impl Server {
    pub fn new(socket: UdpSocket, game: Option<GameRules>) -> Result<Self> {
        // A game's buffers hold a tick's input.
        let entries = game.map_or(BATCH, |rules| (2 * rules.players as u16).next_power_of_two());
        let mut builder = IoUring::builder();
        builder.setup_single_issuer().setup_defer_taskrun().setup_submit_all().setup_cqsize(8192);
        let ring: IoUring = builder.build((4 * BATCH).into()).context("cannot make an io_uring")?;
        ring.submitter().register_files(&[socket.as_raw_fd()])?;

        let provided = MmapMut::map_anon(usize::from(entries) * size_of::<BufRingEntry>())?;
        // SAFETY: the mapping has that many entries, and outlives the ring.
        unsafe { ring.submitter().register_buf_ring_with_flags(provided.as_ptr() as u64, entries, 0, 0) }?;

        // SAFETY: a `Buffer` holds only integers, which are valid as all zeros.
        let buffer: Buffer = unsafe { mem::zeroed() };
        // SAFETY: a `msghdr` holds only integers and raw pointers, which are valid as all zeros.
        let mut receive_header: libc::msghdr = unsafe { mem::zeroed() };
        receive_header.msg_namelen = size_of::<Peer>() as _;
        Ok(Self {
            ring,
            _socket: socket,
            buffers: vec![buffer; (entries + BATCH).into()].into(),
            provided,
            entries,
            tail: 0,
            receive_header: Box::new(receive_header),
            is_receiving: false,
            filled: (0..entries).collect(),
            queued: 0,
        })
    }

    /// Gives the kernel these buffers to receive into.
    fn provide(&mut self, ids: &[u16]) {
        let entries = self.provided.as_mut_ptr().cast::<BufRingEntry>();
        for &id in ids {
            // SAFETY: the entry is inside the mapping, and the kernel reads it only during our system calls.
            let entry = unsafe { &mut *entries.wrapping_add((self.tail % self.entries).into()) };
            entry.set_addr(&raw mut self.buffers[usize::from(id)] as u64);
            entry.set_len(size_of::<Buffer>() as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
        }
        // SAFETY: `entries` is the start of the registered ring, which is still mapped.
        unsafe { BufRingEntry::publish_tail(entries, self.tail) };
    }

    /// Makes one system call, which sends what is queued and then receives into [`Self::filled`].
    fn enter(&mut self, wait: bool) -> Result<()> {
        if !self.is_receiving {
            self.is_receiving = true;
            let receive = opcode::RecvMsgMulti::new(SOCKET, &raw const *self.receive_header, 0);
            self.push(&receive.build().user_data(RECEIVE))?;
        }

        let queued = self.ring.submission().len() as u32;
        // SAFETY: the flags ask for no extra argument, and none is passed.
        match unsafe { self.ring.submitter().enter::<()>(queued, wait.into(), EnterFlags::GETEVENTS.bits(), None) } {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }

        for completion in self.ring.completion() {
            if completion.result() < 0 && completion.result() != -libc::ENOBUFS {
                return Err(io::Error::from_raw_os_error(-completion.result()).into());
            }
            if completion.user_data() == RECEIVE && !cqueue::more(completion.flags()) {
                self.is_receiving = false;
            }
            if let Some(id) = cqueue::buffer_select(completion.flags()) {
                self.filled.push(id);
            }
        }
        Ok(())
    }

    /// Queues a send of buffer `id`. The send may not wait, so the buffer is free after the next system call.
    fn queue_send(&mut self, id: u16) -> Result<()> {
        let Buffer { len, peer, payload, .. } = &self.buffers[usize::from(id)];
        let send = opcode::Send::new(SOCKET, payload.as_ptr(), (*len).min(DATAGRAM_BYTES as u32));
        let send = send.dest_addr(peer.as_ptr().cast()).dest_addr_len(peer.len() as _).flags(libc::MSG_DONTWAIT);
        self.push(&send.build().flags(squeue::Flags::SKIP_SUCCESS))
    }

    fn push(&mut self, request: &squeue::Entry) -> Result<()> {
        // SAFETY: every request points only to boxes that outlive the ring.
        unsafe { self.ring.submission().push(request) }.context("the submission queue is full")
    }
}

impl SocketServer for Server {
    fn echo(mut self) -> Result<Infallible> {
        let mut sending = mem::take(&mut self.filled);
        loop {
            // The sends are made before the receives of the same call, so their buffers can be offered already. A receive
            // that has ended is queued after them.
            self.provide(&sending);
            self.enter(true)?;
            sending.clear();
            mem::swap(&mut sending, &mut self.filled);
            for &id in &sending {
                self.queue_send(id)?;
            }
        }
    }
}

impl Transport for Server {
    type Peer = Peer;

    fn drain(&mut self, mut each: impl FnMut(Peer, &[u8])) -> Result<()> {
        loop {
            let mut spent = mem::take(&mut self.filled);
            self.provide(&spent);
            spent.clear();
            self.filled = spent;
            self.enter(false)?;
            if self.filled.is_empty() && self.is_receiving {
                return Ok(());
            }
            for Buffer { len, peer, payload, .. } in self.filled.iter().map(|&id| &self.buffers[usize::from(id)]) {
                each(*peer, &payload[..DATAGRAM_BYTES.min(*len as usize)]);
            }
        }
    }

    fn send(&mut self, peer: Peer, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let id = self.entries + self.queued;
        let buffer = &mut self.buffers[usize::from(id)];
        buffer.peer = peer;
        buffer.len = SNAPSHOT_BYTES as u32;
        write(&mut buffer.payload[..SNAPSHOT_BYTES]);
        self.queue_send(id)?;
        self.queued += 1;
        if self.queued == BATCH { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.queued = 0;
        self.ring.submit()?;
        Ok(())
    }
}
