//! The receiving half of an AF_XDP socket: the fill ring and the RX ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use net64_abi::packet::Span;
use rustix::net::xdp::XdpStatistics;
use rustix::net::{RecvFlags, sockopt};

use super::BindMode;
use super::fill::FillRing;
use super::ring::{Consumer, Descriptor};

/// Gives the kernel empty frames and gets them back full.
pub struct Receiver {
    socket: Arc<OwnedFd>,
    fill: FillRing,
    rx: Consumer<Descriptor>,
    mode: BindMode,
    polls_busily: bool,
}

impl Receiver {
    pub(super) fn new(socket: Arc<OwnedFd>, fill: FillRing, rx: Consumer<Descriptor>) -> Self {
        Self { socket, fill, rx, mode: BindMode::Copy, polls_busily: false }
    }

    pub(super) fn set_mode(&mut self, mode: BindMode) {
        self.mode = mode;
        self.fill.set_uses_stand_ins(mode == BindMode::Copy);
    }

    /// Whether the kernel reports that the socket is bound in zero-copy mode.
    pub fn is_zero_copy(&self) -> bool {
        self.mode == BindMode::ZeroCopy
    }

    pub(super) fn poll_busily(&mut self) {
        self.polls_busily = true;
    }

    /// Returns for how many more packets than [`receive`](Self::receive) has given out the kernel has frames.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.fill.entries()
    }

    /// Returns how many more frames the kernel should have.
    #[inline]
    pub fn shortfall(&self) -> u32 {
        self.fill.shortfall()
    }

    /// Whether a packet is waiting.
    #[inline]
    pub fn has_packets(&self) -> bool {
        if self.polls_busily && self.rx.waiting() == 0 {
            self.run_driver();
        }
        self.rx.waiting() != 0
    }

    /// Appends up to `limit` Ethernet frames to `packets`. Their frames are the caller's from now on.
    #[inline]
    pub fn receive(&mut self, packets: &mut Vec<Span>, limit: u32) {
        let start = packets.len();
        let span = |entry: &Descriptor| Span { offset: entry.packet_address(), len: entry.len };
        self.rx.pop_runs(limit, |run| packets.extend(run.iter().map(span)));
        self.fill.take(&mut packets[start..]);
    }

    /// Tops the kernel up from the end of `free`, which must be frames of the socket's window.
    #[inline]
    pub fn refill(&mut self, free: &mut Vec<u32>) {
        self.fill.refill(free);
        // The fill ring needs a wake-up when a zero-copy driver has run out of frames and stopped.
        if self.fill.needs_wakeup() || self.polls_busily {
            self.run_driver();
        }
    }

    /// Has the driver look for packets and for empty frames. If that fails the link is down, and the next call tries
    /// again.
    fn run_driver(&self) {
        _ = rustix::net::recv(&self.socket, &mut [0_u8; 0], RecvFlags::DONTWAIT);
    }

    /// Returns how many frames the kernel holds.
    pub fn frames_with_kernel(&self) -> u32 {
        self.fill.frames()
    }

    /// Returns the frames that the kernel holds. They may be used again once it has let go of the socket's queue.
    pub fn frames(&self) -> Vec<u32> {
        self.fill.held_frames()
    }

    /// Whether the socket's device has been removed, or moved to another namespace.
    pub fn has_lost_device(&self) -> bool {
        rustix::net::recv(&self.socket, &mut [0_u8; 0], RecvFlags::DONTWAIT).err() == Some(rustix::io::Errno::NXIO)
    }

    /// Returns how many packets wait in the RX ring, and how many empty frames in the fill ring.
    pub fn depths(&self) -> (u32, u32) {
        (self.rx.waiting(), self.fill.waiting())
    }

    /// Returns a handle through which another thread can read the kernel's counts, which takes a system call.
    pub fn statistics_reader(&self) -> StatisticsReader {
        StatisticsReader(self.socket.clone())
    }
}

/// A handle for reading a socket's [`Statistics`]. It keeps the socket open.
pub struct StatisticsReader(Arc<OwnedFd>);

impl StatisticsReader {
    /// Returns the counts so far, or zeros if the kernel does not give them.
    pub fn read(&self) -> Statistics {
        let known = |counts: XdpStatistics| Statistics {
            rx_dropped: counts.rx_dropped,
            rx_ring_full: counts.rx_ring_full.unwrap_or(0),
            rx_fill_ring_empty: counts.rx_fill_ring_empty_descs.unwrap_or(0),
            rx_invalid_descs: counts.rx_invalid_descs,
            tx_invalid_descs: counts.tx_invalid_descs,
            tx_ring_empty: counts.tx_ring_empty_descs.unwrap_or(0),
        };
        sockopt::xdp_statistics(&self.0).map(known).unwrap_or_default()
    }
}

/// The kernel's `XDP_STATISTICS` of one socket.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Statistics {
    pub rx_dropped: u64,
    pub rx_ring_full: u64,
    pub rx_fill_ring_empty: u64,
    pub rx_invalid_descs: u64,
    pub tx_invalid_descs: u64,
    pub tx_ring_empty: u64,
}

impl Statistics {
    /// Returns how many packets the kernel has dropped because it had no empty frame: the router was behind.
    pub fn drops(&self) -> u64 {
        self.rx_dropped + self.rx_ring_full
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
