//! A socket for quinn's client that counts the ECN marks on what passes through it.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

#[derive(Debug)]
pub struct EcnCounter {
    socket: Arc<dyn AsyncUdpSocket>,
    pub sent: Marks,
    pub received: Marks,
}

/// How many datagrams, or trains of them, had quinn's mark, and how many did not.
#[derive(Debug, Default)]
pub struct Marks {
    marked: AtomicU64,
    unmarked: AtomicU64,
}

impl Marks {
    fn count(&self, ecn: Option<EcnCodepoint>) {
        let counter = if ecn == Some(EcnCodepoint::Ect0) { &self.marked } else { &self.unmarked };
        counter.fetch_add(1, Relaxed);
    }

    #[track_caller]
    pub fn assert_all_marked(&self) {
        assert!(self.marked.load(Relaxed) > 0 && self.unmarked.load(Relaxed) == 0, "{self:?}");
    }
}

impl EcnCounter {
    pub fn new(socket: Arc<dyn AsyncUdpSocket>) -> Self {
        Self { socket, sent: Marks::default(), received: Marks::default() }
    }
}

impl AsyncUdpSocket for EcnCounter {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.sent.count(transmit.ecn);
        self.socket.try_send(transmit)
    }

    fn poll_recv(&self, cx: &mut Context, bufs: &mut [IoSliceMut], meta: &mut [RecvMeta]) -> Poll<io::Result<usize>> {
        let count = ready!(self.socket.poll_recv(cx, bufs, meta))?;
        for datagram in &meta[..count] {
            self.received.count(datagram.ecn);
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}
