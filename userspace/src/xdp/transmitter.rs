//! The sending half of an AF_XDP socket: the TX ring and the completion ring.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use net64_abi::packet::Span;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::ring::{Consumer, Descriptor, Producer};
use super::{BindMode, RING_ENTRIES};

/// Hands the kernel Ethernet frames to send, and reports when it has finished reading them.
pub struct Transmitter {
    socket: Arc<OwnedFd>,
    tx: Producer<Descriptor>,
    completion: Consumer<u64>,
    /// Submitted and not yet completed. Keeping this within one ring's length means that neither ring overflows.
    in_flight: u32,
    pub(super) mode: BindMode,
}

impl Transmitter {
    pub(super) fn new(socket: Arc<OwnedFd>, tx: Producer<Descriptor>, completion: Consumer<u64>) -> Self {
        Self { socket, tx, completion, in_flight: 0, mode: BindMode::Copy }
    }

    /// How many packets [`submit`](Self::submit) can take.
    #[inline]
    pub fn room(&self) -> u32 {
        RING_ENTRIES - self.in_flight
    }

    /// How many packets the kernel has not finished with.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Whether some of those are still waiting for a [`kick`](Self::kick) to take them.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.tx.waiting() > 0
    }

    /// Queues at most [`room`](Self::room) packets. Each must lie within one frame: older kernels never complete one
    /// that does not.
    #[inline]
    pub fn submit(&mut self, packets: &[Span]) {
        let entries = packets.iter().map(|span| Descriptor { offset: span.offset.into(), len: span.len, options: 0 });
        let queued = self.tx.push(entries);
        debug_assert_eq!(queued as usize, packets.len());
        self.in_flight += queued;
    }

    /// Makes the kernel send what is queued, as far as it will now. Returns how many packets the device dropped.
    #[inline]
    pub fn kick(&mut self) -> u32 {
        let mut dropped = 0;
        let mut waiting = self.tx.waiting();
        while waiting > 0 && (self.mode == BindMode::Copy || self.tx.needs_wakeup()) {
            // EBUSY means that one packet was dropped and completed. EAGAIN means that the budget of one call is spent
            // or that the device is full, and progress tells which. With the link down there is no progress either.
            let outcome = rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT);
            if self.mode == BindMode::ZeroCopy {
                break;
            }
            dropped += u32::from(outcome == Err(Errno::BUSY));
            let before = std::mem::replace(&mut waiting, self.tx.waiting());
            if waiting == before {
                break;
            }
        }
        dropped
    }

    /// Passes the offset of each packet that the kernel has finished with to `done`, and returns how many there were.
    #[inline]
    pub fn reap(&mut self, mut done: impl FnMut(u32)) -> u32 {
        let count = self.completion.pop(self.in_flight, |offset| done(offset as u32));
        self.in_flight -= count;
        count
    }
}
