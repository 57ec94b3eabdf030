//! The [Net64 SDK](net64_node) on tokio. [`Socket`] is used like tokio's `UdpSocket`. [`Inbox`] gives events whose
//! payloads are not copied.
//!
//! Create either inside a runtime that has its I/O and time drivers enabled.
//!
//! ```no_run
//! # async fn serve() -> std::io::Result<()> {
//! let socket = net64_tokio::Socket::bind(7777).await?;
//! let mut buffer = [0; 1500];
//! loop {
//!     let (len, peer) = socket.recv_from(&mut buffer).await?;
//!     socket.send_to(&buffer[..len], peer).await?;
//! }
//! # }
//! ```

#![warn(missing_docs)]

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use net64_node::{Batch, Received};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Nothing announces that a full outbox has room again, so a send tries this many times, at each tick of tokio's timer.
const SEND_ATTEMPTS: u32 = 100;
const SEND_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// How long one attempt to attach lasts. Each must end, so that a runtime can shut down while there is no router.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(100);

#[allow(unsafe_code)]
fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` is open and stays the same, and nothing here asks the `AsyncFd` for a mutable reference to it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// A [`net64_node::Socket`] whose calls can be awaited. Share it between tasks in an `Arc`.
#[derive(Debug)]
pub struct Socket {
    socket: net64_node::Socket,
    descriptor: AsyncFd<OwnedFd>,
}

impl Socket {
    /// Takes `port` on every address that the router serves, as [`net64_node::Socket::bind`] does. If no router is
    /// running, this waits for one.
    pub async fn bind(port: u16) -> io::Result<Self> {
        loop {
            let node = net64_node::Node::builder().port(port).timeout(ATTACH_TIMEOUT);
            match tokio::task::spawn_blocking(|| node.socket()).await? {
                Err(net64_node::Error::NoRouter { .. }) => {}
                socket => return Self::new(socket?),
            }
        }
    }

    /// Makes the socket non-blocking, and registers it with the runtime.
    pub fn new(socket: net64_node::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { descriptor: register(socket.descriptor()?)?, socket })
    }

    /// The underlying socket, for the calls that never wait, such as `accept` and `set_tos`.
    pub fn get_ref(&self) -> &net64_node::Socket {
        &self.socket
    }

    /// Waits for a datagram and copies it to `buffer`, as [`net64_node::Socket::recv_from`] does. No datagram is lost if
    /// the future is cancelled.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.descriptor.async_io(Interest::READABLE, |_| self.socket.try_recv_from(buffer)).await
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns the address to which the datagram came, its
    /// TOS, and when it arrived.
    pub async fn recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.descriptor.async_io(Interest::READABLE, |_| self.socket.try_recv_with_info(buffer)).await
    }

    /// Polls for a datagram, for use in a future of your own. Only the last task to have called this is woken.
    pub fn poll_recv_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.poll_recv(context, || self.socket.try_recv_from(buffer))
    }

    /// Polls as [`poll_recv_from`](Self::poll_recv_from) does, and returns what
    /// [`recv_with_info`](Self::recv_with_info) does.
    pub fn poll_recv_with_info(&self, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<Received>> {
        self.poll_recv(context, || self.socket.try_recv_with_info(buffer))
    }

    fn poll_recv<T>(
        &self,
        context: &mut Context<'_>,
        mut try_recv: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let mut readable = ready!(self.descriptor.poll_read_ready(context))?;
            if let Ok(outcome) = readable.try_io(|_| try_recv()) {
                return Poll::Ready(outcome);
            }
        }
    }

    /// Sends a datagram, as [`net64_node::Socket::send_to`] does. If the outbox is full this waits for room, and after
    /// 100 tries a millisecond apart the datagram is lost.
    pub async fn send_to(&self, payload: &[u8], peer: SocketAddr) -> io::Result<usize> {
        send_when_there_is_room(payload.len(), || self.socket.send_to(payload, peer)).await
    }

    /// Sends as [`send_to`](Self::send_to) does, but gives this one datagram another
    /// [TOS](net64_node::Socket::set_tos).
    pub async fn send_with_tos(&self, payload: &[u8], peer: SocketAddr, tos: u8) -> io::Result<usize> {
        send_when_there_is_room(payload.len(), || self.socket.send_with_tos(payload, peer, tos)).await
    }
}

/// Repeats a send of `len` bytes while the outbox is full. If it stays full, the datagram is lost and counts as sent.
async fn send_when_there_is_room(len: usize, send: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    for _ in 0..SEND_ATTEMPTS {
        match send() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => tokio::time::sleep(SEND_RETRY_INTERVAL).await,
            outcome => return outcome,
        }
    }
    Ok(len)
}

/// A [`net64_node::Inbox`] that can be awaited. The node's `Outbox` needs no wrapper, because it never waits.
#[derive(Debug)]
pub struct Inbox {
    inbox: net64_node::Inbox,
    descriptor: AsyncFd<OwnedFd>,
}

impl Inbox {
    /// Registers the inbox with the runtime.
    pub fn new(mut inbox: net64_node::Inbox) -> io::Result<Self> {
        Ok(Self { descriptor: register(inbox.descriptor()?)?, inbox })
    }

    /// The underlying inbox, for the calls that never wait, such as `port`.
    pub fn get_ref(&self) -> &net64_node::Inbox {
        &self.inbox
    }

    /// Waits for a batch, which may be empty. Flush the outbox after each batch. No event is lost if the future is
    /// cancelled.
    pub async fn recv(&mut self) -> io::Result<Batch<'_>> {
        tokio::task::coop::consume_budget().await;
        let mut readable = self.descriptor.readable().await?;
        let batch = self.inbox.try_recv()?;
        if batch.is_empty() {
            readable.clear_ready();
        }
        Ok(batch)
    }
}
