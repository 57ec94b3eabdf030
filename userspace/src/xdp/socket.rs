//! Opening and binding an AF_XDP socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_abi::packet::FRAME_BYTES;
use net64_attach::umem::Umem;
use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING,
    XDP_UMEM_PGOFF_FILL_RING, XdpOptionsFlags, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::fill::FillRing;
use super::ring::{Consumer, Producer, Ring};
use super::{Receiver, Transmitter, Window};
use crate::{sys, udp};

/// How many packets one system call may send in copy mode, on kernels that can go past 32.
const TX_BUDGET: i32 = 256;
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

/// How many packets one busy poll may take from the driver: as many as an interrupt's.
const BUSY_POLL_BUDGET: i32 = 64;

/// How long a bind waits for its queue. The kernel frees a closed socket's queue in the background, so a quick restart
/// finds it busy for a moment.
const BUSY_QUEUE_TIMEOUT: Duration = Duration::from_secs(3);

/// How packets get into and out of the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindMode {
    /// The NIC reads and writes the frames itself.
    ZeroCopy,
    /// The kernel copies between the frames and its own buffers.
    Copy,
}

/// Why an AF_XDP socket could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    /// The process may not open AF_XDP sockets.
    #[error("AF_XDP needs CAP_NET_RAW: run as root, or grant it with `setcap`")]
    NotPermitted,
    /// The frames could not be pinned.
    #[error("cannot lock {0} MiB more of frames in memory: raise `ulimit -l`, or grant CAP_IPC_LOCK")]
    MemoryLock(u32),
    /// Another socket has the queue.
    #[error("queue {0} belongs to another AF_XDP socket: stop the program that has it")]
    QueueTaken(u32),
    /// The named step failed for another reason.
    #[error("cannot {0}: {1}")]
    Failed(&'static str, io::Error),
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl Fn(E) -> SocketError {
    move |error| SocketError::Failed(step, error.into())
}

/// An AF_XDP socket for one queue. Fill its [`receiver`](Self::receiver) before binding it: a zero-copy queue with no
/// frames receives nothing, not even for the kernel.
pub struct Socket {
    fd: Arc<OwnedFd>,
    /// The receiving half.
    pub receiver: Receiver,
    /// The sending half, which may go to another thread.
    pub transmitter: Transmitter,
}

impl Socket {
    /// Opens a socket, and registers a window of the frames with the kernel.
    pub fn open(umem: &Umem, window: Window) -> Result<Self, SocketError> {
        let fd = open()?;
        // The kernel pins the pages, so this mapping is needed only until they are registered.
        let mapping = umem.map_shared(window.frames, window.sends_from).map_err(failed("map the frames for AF_XDP"))?;
        let len = window.locked_bytes(umem.memory().len());
        // All of our frames are aligned. In unaligned mode the kernel reuses its most recent record of a frame, which saves
        // a cache miss a packet. But chunks of a page are for a NIC, and mlx5 maps those faster if it is told the truth.
        let is_for_nic = window.chunk_bytes > FRAME_BYTES;
        let registration = XdpUmemReg {
            addr: mapping.address(0, len) as u64,
            len: len.into(),
            chunk_size: window.chunk_bytes,
            headroom: 0,
            flags: if is_for_nic { XdpUmemRegFlags::empty() } else { XdpUmemRegFlags::XDP_UMEM_UNALIGNED_CHUNK_FLAG },
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(&fd, registration).map_err(|errno| match errno {
            Errno::NOBUFS => SocketError::MemoryLock(len.div_ceil(1 << 20)),
            other => failed("register the frames with AF_XDP")(other),
        })?;
        Self::with_rings(fd, window).map_err(failed("make the AF_XDP rings"))
    }

    fn with_rings(fd: OwnedFd, window: Window) -> io::Result<Self> {
        let (receiving, sending) = (window.receive_entries(), window.send_entries());
        sockopt::set_xdp_umem_fill_ring_size(&fd, receiving)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, sending)?;
        sockopt::set_xdp_rx_ring_size(&fd, receiving)?;
        sockopt::set_xdp_tx_ring_size(&fd, sending)?;
        sys::enlarge_buffers(&fd, udp::BUFFER_BYTES)?;
        // Older kernels refuse this, and `Transmitter::kick` then makes more calls.
        _ = sys::set_option(&fd, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, TX_BUDGET);

        let at = sockopt::xdp_mmap_offsets(&fd)?;
        let fill = Producer::new(Ring::map(fd.as_fd(), XDP_UMEM_PGOFF_FILL_RING, at.fr, receiving)?);
        let rx = Consumer::new(Ring::map(fd.as_fd(), XDP_PGOFF_RX_RING, at.rx, receiving)?);
        let tx = Producer::new(Ring::map(fd.as_fd(), XDP_PGOFF_TX_RING, at.tx, sending)?);
        let completion = Consumer::new(Ring::map(fd.as_fd(), XDP_UMEM_PGOFF_COMPLETION_RING, at.cr, sending)?);

        let fd = Arc::new(fd);
        Ok(Self {
            receiver: Receiver::new(fd.clone(), FillRing::new(fill, window.frames, window.fill_frames), rx),
            transmitter: Transmitter::new(fd.clone(), tx, completion, window),
            fd,
        })
    }

    /// Binds the socket in exactly this mode. After a failure another mode may be tried.
    pub fn bind(&mut self, ifindex: u32, queue: u32, mode: BindMode) -> Result<(), SocketError> {
        let mode_flag = match mode {
            BindMode::ZeroCopy => SocketAddrXdpFlags::XDP_ZEROCOPY,
            BindMode::Copy => SocketAddrXdpFlags::XDP_COPY,
        };
        let flags = mode_flag | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        bind_when_free(queue, || rustix::net::bind(&self.fd, &SocketAddrXdp::new(flags, ifindex, queue)))?;
        self.record_mode()
    }

    /// Has the receiver run the driver itself whenever it finds no packet, and asks the kernel to leave that to it.
    ///
    /// The kernel does so for the interface's `gro_flush_timeout` after each poll, and then goes back to interrupts. So
    /// the socket can still be slept on.
    pub fn poll_busily(&mut self) -> Result<(), SocketError> {
        // A non-blocking call polls once, whatever the time in SO_BUSY_POLL, but zero would turn polling off.
        let options =
            [(libc::SO_PREFER_BUSY_POLL, 1), (libc::SO_BUSY_POLL, 1), (libc::SO_BUSY_POLL_BUDGET, BUSY_POLL_BUDGET)];
        for (name, value) in options {
            sys::set_option(&self.fd, libc::SOL_SOCKET, name, value).map_err(failed("turn busy polling on"))?;
        }

        self.receiver.poll_busily();
        self.transmitter.poll_busily();
        Ok(())
    }

    /// Asks the kernel in which mode the socket is bound, and tells both halves.
    fn record_mode(&mut self) -> Result<(), SocketError> {
        let options = sockopt::xdp_options(&self.fd).map_err(failed("ask for the AF_XDP mode"))?;
        let zero_copy = options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        let mode = if zero_copy { BindMode::ZeroCopy } else { BindMode::Copy };
        self.transmitter.set_mode(mode);
        self.receiver.set_mode(mode);
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn open() -> Result<OwnedFd, SocketError> {
    rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None).map_err(|errno| {
        if errno == Errno::PERM { SocketError::NotPermitted } else { failed("open an AF_XDP socket")(errno) }
    })
}

/// Calls `bind` again for as long as the queue is busy, up to [`BUSY_QUEUE_TIMEOUT`].
fn bind_when_free(queue: u32, bind: impl Fn() -> rustix::io::Result<()>) -> Result<(), SocketError> {
    let deadline = Instant::now() + BUSY_QUEUE_TIMEOUT;
    loop {
        match bind() {
            Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            Err(Errno::BUSY) => return Err(SocketError::QueueTaken(queue)),
            outcome => return outcome.map_err(failed("bind an AF_XDP socket")),
        }
    }
}
