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

mod readiness;

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use net64_node::{Batch, Received};
use readiness::Readiness;

/// How often `bind` looks for a router that has not started. It does not wait in the SDK, because a runtime could then
/// not shut down while there is no router.
const ATTACH_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A [`net64_node::Socket`] whose calls can be awaited. Share it between tasks in an `Arc`.
#[derive(Debug)]
pub struct Socket {
    socket: net64_node::Socket,
    descriptor: Readiness,
}

impl Socket {
    /// Takes `port` on every address that the router serves, as [`net64_node::Socket::bind`] does. If no router is
    /// running, this says so on standard error, and waits for one.
    pub async fn bind(port: u16) -> io::Result<Self> {
        let mut should_announce = true;
        loop {
            let node = net64_node::Node::builder().port(port).timeout(Duration::ZERO);
            match tokio::task::spawn_blocking(|| node.socket()).await? {
                Err(net64_node::Error::NoRouter { searched, .. }) => {
                    if std::mem::take(&mut should_announce) {
                        _ = writeln!(io::stderr(), "{}", net64_node::waiting_for_router(&searched));
                    }
                    tokio::time::sleep(ATTACH_RETRY_INTERVAL).await;
                }
                socket => return Self::new(socket?),
            }
        }
    }

    /// Makes the socket non-blocking, and registers it with the runtime.
    pub fn new(socket: net64_node::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { descriptor: Readiness::new(socket.descriptor()?)?, socket })
    }

    /// The underlying socket, for the calls that never wait, such as `accept`, `set_tos` and `losses`.
    pub fn get_ref(&self) -> &net64_node::Socket {
        &self.socket
    }

    /// Waits for a datagram and copies it to `buffer`, as [`net64_node::Socket::recv_from`] does. No datagram is lost if
    /// the future is cancelled.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.descriptor.async_io(|| self.socket.try_recv_from(buffer)).await
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns the address to which the datagram came, its
    /// TOS, and when it arrived.
    pub async fn recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.descriptor.async_io(|| self.socket.try_recv_with_info(buffer)).await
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
            ready!(self.descriptor.poll(context))?;
            match self.descriptor.try_io(&mut try_recv) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    /// Sends a datagram, as [`net64_node::Socket::send_to`] does on a blocking socket.
    pub async fn send_to(&self, payload: &[u8], peer: SocketAddr) -> io::Result<usize> {
        send_or_lose(payload.len(), || self.socket.send_to(payload, peer)).await
    }

    /// Sends as [`send_to`](Self::send_to) does, but gives this one datagram another
    /// [TOS](net64_node::Socket::set_tos).
    pub async fn send_with_tos(&self, payload: &[u8], peer: SocketAddr, tos: u8) -> io::Result<usize> {
        send_or_lose(payload.len(), || self.socket.send_with_tos(payload, peer, tos)).await
    }
}

/// Makes a send of `len` bytes. If the router has stopped taking datagrams, this one is lost and counted.
async fn send_or_lose(len: usize, send: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    // A loop that only sends must still let other tasks run. This comes first, so that a cancelled send has sent nothing.
    tokio::task::coop::consume_budget().await;
    match send() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(len),
        outcome => outcome,
    }
}

/// A [`net64_node::Inbox`] that can be awaited. The node's `Outbox` needs no wrapper, because it waits only
/// for the router to catch up, as a send on a socket waits for the kernel's stack.
#[derive(Debug)]
pub struct Inbox {
    inbox: net64_node::Inbox,
    descriptor: Readiness,
}

impl Inbox {
    /// Registers the inbox with the runtime.
    pub fn new(mut inbox: net64_node::Inbox) -> io::Result<Self> {
        Ok(Self { descriptor: Readiness::new(inbox.descriptor()?)?, inbox })
    }

    /// The underlying inbox, for the calls that never wait, such as `port`.
    pub fn get_ref(&self) -> &net64_node::Inbox {
        &self.inbox
    }

    /// Waits for a batch, which may be empty. Flush the outbox after each batch. No event is lost if the future is
    /// cancelled.
    pub async fn recv(&mut self) -> io::Result<Batch<'_>> {
        tokio::task::coop::consume_budget().await;
        let Self { inbox, descriptor } = self;
        std::future::poll_fn(|context| descriptor.poll(context)).await?;
        let mut inbox = Some(inbox);
        let mut received = None;
        _ = descriptor.try_io(|| match received.insert(inbox.take().map(net64_node::Inbox::try_recv)) {
            Some(Ok(batch)) if batch.is_empty() => Err(ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        });
        let received = received.flatten().or_else(|| inbox.map(net64_node::Inbox::try_recv));
        Ok(received.expect("one of the two has had the inbox")?)
    }
}
