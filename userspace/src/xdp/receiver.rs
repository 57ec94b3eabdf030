//! The receiving half of an AF_XDP socket: the fill ring and the RX ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use net64_abi::packet::Span;
use rustix::net::{RecvFlags, sockopt};

use super::RING_ENTRIES;
use super::ring::{Consumer, Descriptor, Producer};

/// Gives the kernel empty frames and gets them back full.
pub struct Receiver {
    socket: Arc<OwnedFd>,
    fill: Producer<u64>,
    rx: Consumer<Descriptor>,
    /// Frames in either ring or in the driver. Keeping this within one ring's length means that neither overflows.
    with_kernel: u32,
}

impl Receiver {
    pub(super) fn new(socket: Arc<OwnedFd>, fill: Producer<u64>, rx: Consumer<Descriptor>) -> Self {
        Self { socket, fill, rx, with_kernel: 0 }
    }

    /// Whether a packet is waiting.
    #[inline]
    pub fn has_packets(&self) -> bool {
        self.rx.waiting() != 0
    }

    /// Appends up to `limit` Ethernet frames to `packets`. Their frames are the caller's from now on.
    #[inline]
    pub fn receive(&mut self, packets: &mut Vec<Span>, limit: u32) {
        let count = self.rx.pop(limit, |entry| packets.push(Span { offset: entry.packet_offset(), len: entry.len }));
        self.with_kernel = self.with_kernel.saturating_sub(count);
    }

    /// Tops the kernel up from the end of `free`.
    #[inline]
    pub fn refill(&mut self, free: &mut Vec<u32>) {
        let wanted = RING_ENTRIES - self.with_kernel;
        if wanted > 0 {
            let given = self.fill.push(free.iter().rev().take(wanted as usize).map(|&frame| frame.into()));
            free.truncate(free.len() - given as usize);
            self.with_kernel += given;
        }
        if self.fill.needs_wakeup() {
            // A zero-copy driver ran dry and stopped. If this fails the link is down, and the next call tries again.
            _ = rustix::net::recv(&self.socket, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        }
    }

    /// How many frames the kernel holds.
    pub fn frames_with_kernel(&self) -> u32 {
        self.with_kernel
    }

    /// How many packets the kernel has dropped because it had no empty frame: the router was behind.
    pub fn drops(&self) -> u64 {
        sockopt::xdp_statistics(&self.socket).map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
