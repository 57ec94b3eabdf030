//! A node in the shape of a UDP socket.

#![allow(clippy::disallowed_types, reason = "the locks are what lets any thread send; Inbox and Outbox have none")]

mod groups;
mod received;
mod writer;

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use received::Copied;
pub use received::Received;
use writer::Writer;

use crate::addresses::canonical;
use crate::inbox::Cursor;
use crate::{Arrival, Builder, Error, Event, Inbox, Node, Outbox, SendError, UnreachableReason};

/// How long a blocking send waits for room. A router that takes longer has stopped, and the datagram is better lost.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);
const SEND_RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// Stands in for a [`std::net::UdpSocket`].
///
/// ```no_run
/// let socket = net64_node::Socket::bind(7777)?;
/// let mut buffer = [0; 1500];
/// loop {
///     let (len, peer) = socket.recv_from(&mut buffer)?;
///     socket.send_to(&buffer[..len], peer)?;
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// Each datagram is copied once, between your buffer and the frame that the NIC uses. Any thread may send while another
/// receives. Some thread must keep receiving, because that is also how the socket learns of sessions and of a new
/// router.
///
/// The socket does not know your handshake, so it [accepts](Outbox::accept) a client when that client sends again after
/// a reply, or when you send it more than three times as much as it has sent. That keeps out floods of single packets,
/// but a forger who knows the rule can pass it. If your protocol has a handshake,
/// [accept clients yourself](Self::set_manual_accept).
pub struct Socket {
    reader: Mutex<Reader>,
    writer: Mutex<Writer>,
    port: u16,
    /// Zero means that a receive waits for ever.
    read_timeout_ns: AtomicU64,
    is_nonblocking: AtomicBool,
    accepts_manually: AtomicBool,
    is_buffered: AtomicBool,
}

/// A socket's receiving half.
struct Reader {
    inbox: Inbox,
    /// How far the inbox's batch has been read, while it holds one.
    cursor: Option<Cursor>,
}

/// No call leaves either half changed in part, so another thread's panic is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn resolve(peer: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    peer.to_socket_addrs()?.next().map(canonical).ok_or_else(|| Error::Send(SendError::BadAddress).into())
}

fn unreachable_error(peer: SocketAddr, reason: UnreachableReason) -> io::Error {
    let (kind, cause) = match reason {
        UnreachableReason::NoRoute => (io::ErrorKind::NetworkUnreachable, "no address of the router has a route to it"),
        UnreachableReason::Taken => (io::ErrorKind::AddrInUse, "it has a session with another node of the pool"),
        UnreachableReason::NoRoom => (io::ErrorKind::OutOfMemory, "the router has no room for another session"),
        UnreachableReason::Other => (io::ErrorKind::Other, "the router refused"),
    };
    io::Error::new(kind, format!("nothing was sent to {peer}: {cause}"))
}

impl Builder {
    /// Attaches to the router, and returns a [`Socket`], which is used like a `UdpSocket`. Such a node is always
    /// [unlisted](Self::unlisted).
    pub fn socket(self) -> Result<Socket, Error> {
        let (inbox, outbox) = self.unlisted().attach()?;
        Ok(Socket::new(inbox, outbox))
    }
}

impl Socket {
    pub(crate) fn new(inbox: Inbox, out: Outbox) -> Self {
        Self {
            port: inbox.port(),
            reader: Mutex::new(Reader { inbox, cursor: None }),
            writer: Mutex::new(Writer::new(out)),
            read_timeout_ns: AtomicU64::new(0),
            is_nonblocking: AtomicBool::new(false),
            accepts_manually: AtomicBool::new(false),
            is_buffered: AtomicBool::new(false),
        }
    }

    /// Takes `port` on every address that the router serves. Zero takes any free port. If no router is running, this
    /// waits for one.
    ///
    /// For more settings, use [`Builder::socket`](crate::Builder::socket).
    pub fn bind(port: u16) -> io::Result<Self> {
        Ok(Node::builder().port(port).socket()?)
    }

    /// The port that the socket serves.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Makes receives and sends fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.is_nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// Makes a receive fail with `WouldBlock` once it has waited this long. A time-out of zero is an error, as it is for
    /// a `UdpSocket`.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(Error::Setting("a time-out cannot be zero: use `set_nonblocking`".to_owned()).into());
        }
        let timeout_ns = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(0);
        self.read_timeout_ns.store(timeout_ns, Relaxed);
        Ok(())
    }

    /// Leaves it to you to [`accept`](Self::accept) each client, once your handshake has shown that it is real.
    ///
    /// Until a client is accepted, sending it more than three times as much as it has sent fails with
    /// `PermissionDenied`. Sending to an address that has no session fails with `NotConnected`.
    pub fn set_manual_accept(&self, manual: bool) {
        self.accepts_manually.store(manual, Relaxed);
    }

    /// Holds sends back until you call [`flush`](Self::flush), or until a receive has to fetch more packets from the
    /// router. The router is then woken once for many sends, and not for each.
    pub fn set_buffered(&self, buffered: bool) {
        self.is_buffered.store(buffered, Relaxed);
    }

    /// Sets the TOS, or for IPv6 the traffic class, of every datagram that is sent from now on, as [`Outbox::set_tos`]
    /// does.
    pub fn set_tos(&self, tos: u8) {
        lock(&self.writer).outbox().set_tos(tos);
    }

    /// The TOS that [`set_tos`](Self::set_tos) has set. It starts as zero.
    pub fn tos(&self) -> u8 {
        lock(&self.writer).outbox().tos()
    }

    /// Forbids or allows fragmenting the datagrams that are sent from now on, as [`Outbox::set_dont_fragment`] does.
    pub fn set_dont_fragment(&self, dont_fragment: bool) {
        lock(&self.writer).outbox().set_dont_fragment(dont_fragment);
    }

    /// Whether fragmenting is [forbidden](Self::set_dont_fragment).
    pub fn dont_fragment(&self) -> bool {
        lock(&self.writer).outbox().dont_fragment()
    }

    /// Returns the last failure to reach an address that had no session, and forgets it. If there was no route, its
    /// kind is `NetworkUnreachable`.
    ///
    /// The router finds such a failure only after the send has returned, and the socket learns of it in a later
    /// receive.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(lock(&self.writer).take_unreachable().map(|(peer, reason)| unreachable_error(peer, reason)))
    }

    /// Returns a file descriptor for `poll` or `epoll`, as [`Inbox::descriptor`] does. It stays readable until a receive
    /// fails with `WouldBlock`.
    ///
    /// Ask for it before any thread blocks in a receive, because this call waits for that thread.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        Ok(lock(&self.reader).inbox.descriptor()?)
    }

    /// Copies the next datagram to `buffer`, and returns the number of bytes copied and the sender's address. If the
    /// datagram is longer than the buffer, the rest is lost.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, self.may_wait(), |copied| (copied.len, copied.peer))
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns when the datagram arrived.
    pub fn recv_with_arrival(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr, Arrival)> {
        self.receive(buffer, self.may_wait(), |copied| (copied.len, copied.peer, copied.arrived))
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns the address to which the datagram came, its
    /// TOS, and when it arrived.
    pub fn recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.receive(buffer, self.may_wait(), Received::new)
    }

    /// Receives as [`recv_from`](Self::recv_from) does, but fails with `WouldBlock` if no datagram is there. It does
    /// wait while another thread is in a receive.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, false, |copied| (copied.len, copied.peer))
    }

    /// Receives as [`recv_with_info`](Self::recv_with_info) does, but waits no more than
    /// [`try_recv_from`](Self::try_recv_from).
    pub fn try_recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.receive(buffer, false, Received::new)
    }

    fn may_wait(&self) -> bool {
        !self.is_nonblocking.load(Relaxed)
    }

    /// Copies the next datagram to `buffer`, and returns what `describe` says of it.
    fn receive<T>(&self, buffer: &mut [u8], may_wait: bool, describe: impl Fn(Copied<'_>) -> T) -> io::Result<T> {
        let reader = &mut *lock(&self.reader);
        let mut deadline = None;
        loop {
            if let Some(datagram) = self.next_in_batch(reader, buffer, &describe) {
                return Ok(datagram);
            }
            // Besides sending what is buffered, this has the outbox follow the inbox to a new router.
            self.flush();

            deadline = deadline.or_else(|| self.read_deadline());
            if may_wait {
                reader.inbox.wait_for_batch(deadline)?;
            } else {
                reader.inbox.poll_for_batch()?;
            }

            if !reader.inbox.is_batch_empty() {
                reader.cursor = Some(Cursor::default());
            } else if !may_wait || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
    }

    /// When a receive that starts to wait now should give up.
    fn read_deadline(&self) -> Option<Instant> {
        match self.read_timeout_ns.load(Relaxed) {
            0 => None,
            timeout_ns => Instant::now().checked_add(Duration::from_nanos(timeout_ns)),
        }
    }

    /// Copies the batch's next packet to `buffer`, and passes the events before it to the writer. Releases the batch if
    /// that was the end of it.
    fn next_in_batch<T>(
        &self,
        reader: &mut Reader,
        buffer: &mut [u8],
        describe: impl Fn(Copied<'_>) -> T,
    ) -> Option<T> {
        let mut events = reader.inbox.events(reader.cursor?);
        let mut datagram = None;
        for event in &mut events {
            let Event::Packet { session, peer, payload, arrived, info } = event else {
                lock(&self.writer).track(event);
                continue;
            };
            if !self.accepts_manually.load(Relaxed) && reader.inbox.is_pending_and_answered(session) {
                lock(&self.writer).accept_session(session);
            }
            let len = payload.len().min(buffer.len());
            buffer[..len].copy_from_slice(&payload[..len]);
            datagram = Some(describe(Copied { len, peer, arrived, info }));
            break;
        }

        reader.cursor = if datagram.is_some() { events.rest() } else { None };
        if reader.cursor.is_none() {
            reader.inbox.release();
        }
        datagram
    }

    /// Sends a datagram to `peer`, and returns its length.
    ///
    /// If there is no session with that address, this [opens one](Outbox::send_first). It fails with `NotConnected`
    /// instead if you [accept clients yourself](Self::set_manual_accept), or if the pool routes by token. A broadcast
    /// or multicast address is sent to either way.
    ///
    /// As with any UDP send, success does not mean delivery. While there is no router, the datagram is lost. If there
    /// is no route it is lost too, and [`take_error`](Self::take_error) then says so.
    pub fn send_to(&self, payload: &[u8], peer: impl ToSocketAddrs) -> io::Result<usize> {
        let peer = resolve(peer)?;
        let accepts_manually = self.accepts_manually.load(Relaxed);
        self.write(|writer| writer.send_to(payload, peer, accepts_manually))?;
        Ok(payload.len())
    }

    /// Sends as [`send_to`](Self::send_to) does, but gives this one datagram another [TOS](Self::set_tos).
    pub fn send_with_tos(&self, payload: &[u8], peer: impl ToSocketAddrs, tos: u8) -> io::Result<usize> {
        let peer = resolve(peer)?;
        let accepts_manually = self.accepts_manually.load(Relaxed);
        self.write(|writer| {
            let usual_tos = writer.outbox().tos();
            writer.outbox().set_tos(tos);
            let outcome = writer.send_to(payload, peer, accepts_manually);
            writer.outbox().set_tos(usual_tos);
            outcome
        })?;
        Ok(payload.len())
    }

    /// Sends a datagram to an address that you trust, such as a master server's, and returns its length. The session
    /// with that address is opened if need be and accepted, even if you [accept clients yourself](Self::set_manual_accept).
    pub fn send_first(&self, payload: &[u8], peer: impl ToSocketAddrs) -> io::Result<usize> {
        let peer = resolve(peer)?;
        self.write(|writer| writer.send_first(payload, peer))?;
        Ok(payload.len())
    }

    /// Declares that the client at this address is real. It fails with `NotConnected` if the address has no session.
    ///
    /// In a pool that routes by token, this also [confirms](Outbox::confirm_address) the new address of a client that
    /// has moved.
    pub fn accept(&self, peer: SocketAddr) -> io::Result<()> {
        self.write(|writer| writer.accept(canonical(peer)))
    }

    /// Ends the session with this address, if there is one. The client's next packet opens another.
    pub fn close(&self, peer: SocketAddr) {
        _ = self.write(|writer| writer.close(canonical(peer)));
    }

    /// Hands buffered sends to the router.
    pub fn flush(&self) {
        lock(&self.writer).flush();
    }

    /// Makes a call on the writer, and flushes unless sends are buffered. A blocking socket tries again while the outbox
    /// is full.
    fn write(&self, call: impl Fn(&mut Writer) -> Result<(), SendError>) -> io::Result<()> {
        let mut full_since = None;
        loop {
            let mut writer = lock(&self.writer);
            match call(&mut writer) {
                Ok(()) if !self.is_buffered.load(Relaxed) => {
                    writer.flush();
                    return Ok(());
                }
                Ok(()) | Err(SendError::Detached) => return Ok(()),
                Err(SendError::Full) if self.may_wait() => drop(writer),
                Err(error) => return Err(Error::Send(error).into()),
            }
            if full_since.get_or_insert_with(Instant::now).elapsed() >= SEND_TIMEOUT {
                return Ok(());
            }
            std::thread::sleep(SEND_RETRY_INTERVAL);
        }
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket").field("port", &self.port).finish_non_exhaustive()
    }
}
