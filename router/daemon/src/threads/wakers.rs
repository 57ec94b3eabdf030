//! How the router's threads wake each other, with no lock and no allocation.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use net64_engine::{Layout, NodeSlot};
use rustix::event::EventfdFlags;
use shm_ring::{Segment, Signal};

/// The distance between two loops' signals, which keeps them off each other's cache lines.
const SIGNAL_SPACING: usize = 128;

/// An eventfd that wakes a thread. Packet threads watch it edge-triggered, so they never have to read it.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn ring(&self) {
        // It could only fail after 2^64 rings.
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable until the bell next rings.
    fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The means by which a packet thread wakes a receive loop, or the control thread.
pub(super) struct Wakers {
    loops: Vec<LoopWaker>,
    control: Arc<Bell>,
    /// For each node slot, whether a thread has found that the node's rings make no sense.
    corrupt: Vec<AtomicBool>,
    /// Whether a datagram has had to wait for room in a socket.
    has_full_socket: AtomicBool,
    /// The addresses to which loops want a port bound. The channel never grows.
    wanted_addresses: mpsc::SyncSender<SocketAddr>,
}

struct LoopWaker {
    bell: Arc<Bell>,
    /// The signal by which the loop says that it is asleep.
    asleep: Signal,
}

impl Wakers {
    pub(super) fn new(layout: &Layout, wanted_addresses: mpsc::SyncSender<SocketAddr>) -> anyhow::Result<Self> {
        let loop_count = layout.loops as usize;
        let (signals, _descriptor) = Segment::anonymous("net64-router", loop_count * SIGNAL_SPACING)?;

        let mut loops = Vec::new();
        for index in 0..loop_count {
            let asleep = Signal::at(&signals, index * SIGNAL_SPACING)?;
            loops.push(LoopWaker { bell: Arc::new(Bell::new()?), asleep });
        }
        let corrupt = (0..layout.max_nodes).map(|_| AtomicBool::new(false)).collect();
        let control = Arc::new(Bell::new()?);
        Ok(Self { loops, control, corrupt, has_full_socket: AtomicBool::new(false), wanted_addresses })
    }

    pub(super) fn loop_bell(&self, index: usize) -> &Arc<Bell> {
        &self.loops[index].bell
    }

    pub(super) fn control_bell(&self) -> &Arc<Bell> {
        &self.control
    }

    /// Says that a loop is about to sleep, and wants waking when another passes it packets, or when its TX worker comes to
    /// a barrier for which it `is_waiting`.
    pub(super) fn arm_loop(&self, index: usize, is_waiting: bool) {
        if is_waiting || self.loops.len() > 1 {
            self.loops[index].asleep.arm();
        }
    }

    /// Wakes a loop, if it has said that it is asleep.
    pub(super) fn wake_loop(&self, index: usize) {
        let LoopWaker { bell, asleep } = &self.loops[index];
        asleep.notify_with(|| bell.ring());
    }

    /// Tells the control thread that a node's rings make no sense.
    pub(super) fn report_corrupt(&self, node: NodeSlot) {
        self.corrupt[usize::from(node)].store(true, Ordering::Release);
        self.control.ring();
    }

    /// Asks the control thread to bind a port to another address. A loop asks until that is done, so a request may be lost.
    pub(super) fn want_address(&self, address: SocketAddr) {
        _ = self.wanted_addresses.try_send(address);
        self.control.ring();
    }

    /// Tells the control thread that a datagram has to wait for room in a socket.
    pub(super) fn report_full_socket(&self) {
        if !self.has_full_socket.swap(true, Ordering::Relaxed) {
            self.control.ring();
        }
    }

    /// Returns whether a socket has been reported full since the last call.
    pub(super) fn take_full_socket(&self) -> bool {
        self.has_full_socket.swap(false, Ordering::Relaxed)
    }

    /// Drops any report about the last node to have this slot.
    pub(super) fn forget_corrupt(&self, node: NodeSlot) {
        self.corrupt[usize::from(node)].store(false, Ordering::Relaxed);
    }

    /// Silences the control thread's bell, and returns the nodes that have been reported since the last call.
    pub(super) fn take_corrupt(&self) -> Vec<NodeSlot> {
        self.control.silence();

        let mut nodes = Vec::new();
        for (flag, node) in self.corrupt.iter().zip(0..) {
            if flag.swap(false, Ordering::Acquire) {
                nodes.push(node);
            }
        }
        nodes
    }
}
