//! The sending half of an AF_XDP socket: the TX ring and the completion ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use net64_abi::packet::Span;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::ring::{Consumer, Descriptor, Producer};
use super::{BindMode, Window};

/// Hands the kernel Ethernet frames to send, and reports when it has finished reading them.
pub struct Transmitter {
    socket: Arc<OwnedFd>,
    tx: Producer<Descriptor>,
    completion: Consumer<u64>,
    /// How many packets are submitted and not yet completed. Keeping this within one ring's length means that neither
    /// ring overflows.
    in_flight: u32,
    ring_entries: u32,
    /// What to add to a frame's offset, modulo 2^32, to get its address in the kernel.
    shift: u32,
    mode: BindMode,
    polls_busily: bool,
}

impl Transmitter {
    pub(super) fn new(
        socket: Arc<OwnedFd>,
        tx: Producer<Descriptor>,
        completion: Consumer<u64>,
        window: Window,
    ) -> Self {
        let (ring_entries, shift) = (window.send_entries(), window.send_shift());
        Self { socket, tx, completion, in_flight: 0, ring_entries, shift, mode: BindMode::Copy, polls_busily: false }
    }

    pub(super) fn set_mode(&mut self, mode: BindMode) {
        self.mode = mode;
    }

    pub(super) fn poll_busily(&mut self) {
        self.polls_busily = true;
    }

    /// Returns how many packets [`submit`](Self::submit) can take.
    #[inline]
    pub fn room(&self) -> u32 {
        self.ring_entries - self.in_flight
    }

    /// Returns how many packets the kernel has not finished with.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Returns how many submitted packets are still waiting for a [`kick`](Self::kick) to take them.
    #[inline]
    pub fn backlog(&self) -> u32 {
        self.tx.waiting()
    }

    /// Returns how many packets the kernel has taken in all, modulo 2^32.
    pub fn taken(&self) -> u32 {
        self.tx.taken()
    }

    /// Queues at most [`room`](Self::room) packets. Each must lie within one frame: older kernels never complete one
    /// that does not.
    #[inline]
    pub fn submit(&mut self, packets: &[Span]) {
        let shift = self.shift;
        let entries = packets.iter().map(|&Span { offset, len }| Descriptor {
            offset: offset.wrapping_add(shift).into(),
            len,
            options: 0,
        });
        let queued = self.tx.push(entries);
        debug_assert_eq!(queued as usize, packets.len());
        self.in_flight += queued;
    }

    /// Makes the kernel send what is queued, as far as it will now. Returns how many packets the device dropped.
    #[inline]
    pub fn kick(&mut self) -> u32 {
        if self.mode == BindMode::ZeroCopy {
            self.wake_driver();
            return 0;
        }

        let mut dropped = 0;
        let mut waiting = self.tx.waiting();
        while waiting > 0 {
            // EBUSY means that one packet was dropped and completed. EAGAIN means that the budget of one call is spent
            // or that the device is full, and progress tells which. With the link down there is no progress either.
            let outcome = rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT);
            dropped += u32::from(outcome == Err(Errno::BUSY));

            let before = waiting;
            waiting = self.tx.waiting();
            if waiting == before {
                break;
            }
        }
        dropped
    }

    fn wake_driver(&self) {
        let waiting = self.tx.waiting();
        if waiting == 0 || !(self.polls_busily || self.tx.needs_wakeup()) {
            return;
        }
        _ = rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT);
        // With busy polling, that only ran the code that receives for the queue. Some drivers, such as virtio-net and
        // igb, send from elsewhere, and `poll` is the one call that still wakes them.
        if self.polls_busily && self.tx.waiting() == waiting {
            _ = rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::empty())], Some(&Timespec::default()));
        }
    }

    /// Passes the offset of each packet that the kernel has finished with to `done`, and returns how many there were.
    #[inline]
    pub fn reap(&mut self, mut done: impl FnMut(u32)) -> u32 {
        let count = self.completion.pop(self.in_flight, |address| done((address as u32).wrapping_sub(self.shift)));
        self.in_flight -= count;
        count
    }
}

impl AsFd for Transmitter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
