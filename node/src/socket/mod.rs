//! A node in the shape of a UDP socket.

#![allow(clippy::disallowed_types, reason = "the locks are what lets any thread send; Inbox and Outbox have none")]

mod clients;
mod departed;
mod groups;
mod reader;
mod received;
mod writer;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use reader::{Reader, Then};
use received::Copied;
pub use received::Received;
use shm_ring::Interruption;
use writer::{Approval, Writer};

use crate::addresses::canonical;
use crate::clock::coarse_now;
use crate::{Arrival, Builder, Error, Losses, Node, OwnedDescriptor, SendError, UnreachableReason};

/// A send reads the router's events itself if no call has for this long. With a shorter time, a loop that receives on
/// every tick would have datagrams copied twice. With a longer one, more sends would go to sessions that have ended.
const UNREAD_AFTER_NS: u64 = 20_000_000;

/// A send also reads the router's events after this many have opened sessions. Each of those causes an event, and the
/// router opens no more once the node's quota is used up.
const UNREAD_FIRST_SENDS: u32 = 32;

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
/// Each datagram is copied once, between your buffer and the frame that the NIC uses. Any number of threads may send
/// and receive at once, and a program may do only one of the two.
///
/// The socket does not know your handshake, so it [admits](crate::Outbox::admit) every client and vouches for none. You
/// may send a client anything, and a client becomes safe from floods once traffic has gone both ways for a while. If
/// your protocol has a handshake, [accept clients yourself](Self::set_manual_accept), which protects them at once.
///
/// A datagram leaves from the server's address that its recipient last sent to.
pub struct Socket {
    shared: Arc<Shared>,
}

/// All that a socket and its clones have.
struct Shared {
    /// No thread has this lock while it waits for a datagram. One that needs both locks takes this one first.
    reader: Mutex<Reader>,
    writer: Mutex<Writer>,
    port: u16,
    /// When a call last read the router's events, on the coarse clock.
    read_at: AtomicU64,
    /// Zero means that a receive waits for ever.
    read_timeout_ns: AtomicU64,
    is_nonblocking: AtomicBool,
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
        UnreachableReason::Taken => (io::ErrorKind::AddrInUse, "it is a client of another user's node"),
        UnreachableReason::NoRoom => (io::ErrorKind::OutOfMemory, "the router has no room for another session"),
        UnreachableReason::Other => (io::ErrorKind::Other, "the router refused"),
    };
    io::Error::new(kind, format!("nothing was sent to {peer}: {cause}"))
}

impl Builder {
    /// Attaches to the router, and returns a [`Socket`], which is used like a `UdpSocket`. Such a node is always
    /// [unlisted](Self::unlisted), and [keeps the sessions that it sends to](Self::keep_while_sending).
    pub fn socket(self) -> Result<Socket, Error> {
        if self.has_several_ports() {
            return Err(Error::Setting("a socket has one port, as a `UdpSocket` has: make one for each".to_owned()));
        }
        let (receiver, out) = self.unlisted().keep_while_sending().attach_receiver()?;
        let shared = Shared {
            port: receiver.port(),
            reader: Mutex::new(Reader::new(receiver)),
            writer: Mutex::new(Writer::new(out)),
            read_at: AtomicU64::new(0),
            read_timeout_ns: AtomicU64::new(0),
            is_nonblocking: AtomicBool::new(false),
        };
        Ok(Socket { shared: Arc::new(shared) })
    }
}

impl Socket {
    /// Takes `port` on every address that the router serves. Zero takes any free port. If no router is running, this
    /// waits for one.
    ///
    /// For more settings, use [`Builder::socket`](crate::Builder::socket).
    pub fn bind(port: u16) -> io::Result<Self> {
        Ok(Node::builder().port(port).socket()?)
    }

    /// The port that the socket serves.
    pub fn port(&self) -> u16 {
        self.shared.port
    }

    /// Returns the socket's port on the unspecified address, `0.0.0.0`, because the router chooses the addresses. It never fails.
    ///
    /// [`recv_with_info`](Self::recv_with_info) gives the address that a datagram came to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok((Ipv4Addr::UNSPECIFIED, self.port()).into())
    }

    /// Returns another handle of this socket, with the same datagrams and settings. It never fails.
    ///
    /// The port is served until the last handle is dropped.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { shared: self.shared.clone() })
    }

    /// Makes a receive fail with `WouldBlock` instead of waiting. A send still waits while the router works through a
    /// full outbox, and fails with `WouldBlock` if the router is stuck.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.shared.is_nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// Makes a receive fail with `WouldBlock` once it has waited this long. A time-out of zero is an error, as it is for
    /// a `UdpSocket`.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(Error::Setting("a time-out cannot be zero: use `set_nonblocking`".to_owned()).into());
        }
        let timeout_ns = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(0);
        self.shared.read_timeout_ns.store(timeout_ns, Relaxed);
        Ok(())
    }

    /// Leaves it to you to [`accept`](Self::accept) each client, once your handshake has shown that it is real.
    ///
    /// Until a client is accepted, sending it more than three times as much as it has sent fails with
    /// `PermissionDenied`, and sending to it when it has no session fails with `NotConnected`. Once it is accepted, you
    /// can reach it until you [close](Self::close) it, even if the router ends its session.
    pub fn set_manual_accept(&self, manual: bool) {
        lock(&self.shared.writer).set_manual_accept(manual);
    }

    /// Holds sends back until you call [`flush`](Self::flush), or until a receive has to fetch more packets from the
    /// router. The router is then woken once for many sends, and not for each.
    pub fn set_buffered(&self, buffered: bool) {
        lock(&self.shared.writer).set_buffered(buffered);
    }

    /// Sets the TOS, or for IPv6 the traffic class, of every datagram that is sent from now on, as [`Outbox::set_tos`](crate::Outbox::set_tos)
    /// does.
    pub fn set_tos(&self, tos: u8) {
        lock(&self.shared.writer).outbox().set_tos(tos);
    }

    /// The TOS that [`set_tos`](Self::set_tos) has set. It starts as zero.
    pub fn tos(&self) -> u8 {
        lock(&self.shared.writer).outbox().tos()
    }

    /// Forbids or allows fragmenting the datagrams that are sent from now on, as [`Outbox::set_dont_fragment`](crate::Outbox::set_dont_fragment) does.
    pub fn set_dont_fragment(&self, dont_fragment: bool) {
        lock(&self.shared.writer).outbox().set_dont_fragment(dont_fragment);
    }

    /// Whether fragmenting is [forbidden](Self::set_dont_fragment).
    pub fn dont_fragment(&self) -> bool {
        lock(&self.shared.writer).outbox().dont_fragment()
    }

    /// Returns the last failure to reach an address that had no session, and forgets it. If there was no route, its
    /// kind is `NetworkUnreachable`.
    ///
    /// The router finds such a failure only after the send has returned.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.catch_up_if_unread()?;
        Ok(lock(&self.shared.writer).take_unreachable().map(|(peer, reason)| unreachable_error(peer, reason)))
    }

    /// Returns a file descriptor for `poll` or `epoll`, as [`Inbox::descriptor`](crate::Inbox::descriptor) does. It stays readable until a receive
    /// fails with `WouldBlock`.
    pub fn descriptor(&self) -> io::Result<OwnedDescriptor> {
        Ok(lock(&self.shared.reader).receiver().descriptor()?)
    }

    /// Copies the next datagram to `buffer`, and returns the number of bytes copied and the sender's address. If the
    /// datagram is longer than the buffer, the rest is lost.
    ///
    /// As on a kernel socket, a signal handler makes a waiting receive fail with `Interrupted`, unless the handler has
    /// `SA_RESTART` and the socket has no read time-out.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, self.may_wait(), Then::Remove, |copied| (copied.len, copied.peer))
    }

    /// Receives as [`recv_from`](Self::recv_from) does, but leaves the whole datagram for the next call too.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, self.may_wait(), Then::Leave, |copied| (copied.len, copied.peer))
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns when the datagram arrived.
    pub fn recv_with_arrival(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr, Arrival)> {
        self.receive(buffer, self.may_wait(), Then::Remove, |copied| (copied.len, copied.peer, copied.arrived))
    }

    /// Receives as [`recv_from`](Self::recv_from) does, and also returns the address to which the datagram came, its
    /// TOS, and when it arrived.
    pub fn recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.receive(buffer, self.may_wait(), Then::Remove, Received::new)
    }

    /// Receives as [`recv_from`](Self::recv_from) does, but fails with `WouldBlock` if no datagram is there.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, false, Then::Remove, |copied| (copied.len, copied.peer))
    }

    /// Receives as [`recv_with_info`](Self::recv_with_info) does, but fails with `WouldBlock` if no datagram is there.
    pub fn try_recv_with_info(&self, buffer: &mut [u8]) -> io::Result<Received> {
        self.receive(buffer, false, Then::Remove, Received::new)
    }

    fn may_wait(&self) -> bool {
        !self.shared.is_nonblocking.load(Relaxed)
    }

    /// Copies the next datagram to `buffer`, and returns what `describe` says of it.
    fn receive<T>(
        &self,
        buffer: &mut [u8],
        may_wait: bool,
        then: Then,
        describe: impl Fn(Copied<'_>) -> T,
    ) -> io::Result<T> {
        self.note_receive();
        let mut deadline = None;
        let mut reader = lock(&self.shared.reader);
        loop {
            if let Some(datagram) = reader.next_datagram(&self.shared.writer, buffer, then, &describe) {
                return Ok(datagram);
            }
            // Besides sending what is buffered, this has the outbox follow the receiver to a new router.
            self.flush();

            deadline = deadline.or_else(|| self.read_deadline());
            if let Some(wake_at) = reader.fetch(may_wait, deadline)? {
                // A kernel socket that has a time-out is not restarted after a signal.
                let interruption =
                    if deadline.is_some() { Interruption::Always } else { Interruption::UnlessRestarted };
                reader = self.wait_for_news(reader, wake_at, interruption)?;
            } else if !reader.receiver().has_batch()
                && (!may_wait || deadline.is_some_and(|deadline| Instant::now() >= deadline))
            {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
    }

    /// Records that the router's events are being read.
    #[inline]
    fn note_receive(&self) {
        let now = coarse_now();
        if self.shared.read_at.load(Relaxed) != now {
            self.shared.read_at.store(now, Relaxed);
            lock(&self.shared.reader).keep_up(&self.shared.writer);
        }
    }

    /// Lets go of the reader until it may have something new, or until `wake_at`.
    fn wait_for_news<'a>(
        &'a self,
        mut reader: MutexGuard<'a, Reader>,
        wake_at: Instant,
        interruption: Interruption,
    ) -> io::Result<MutexGuard<'a, Reader>> {
        let signal = reader.receiver().signal().clone();
        let mut waiter = reader.receiver().waiter().clone();
        drop(reader);

        waiter.wait_interruptibly(&signal, wake_at, interruption, || lock(&self.shared.reader).has_news())?;
        self.shared.read_at.store(coarse_now(), Relaxed);
        let mut reader = lock(&self.shared.reader);
        *reader.receiver().waiter() = waiter;
        Ok(reader)
    }

    /// When a receive that starts to wait now should give up.
    fn read_deadline(&self) -> Option<Instant> {
        match self.shared.read_timeout_ns.load(Relaxed) {
            0 => None,
            timeout_ns => Instant::now().checked_add(Duration::from_nanos(timeout_ns)),
        }
    }

    /// Sends a datagram to `peer`, and returns its length.
    ///
    /// If there is no session with that address, this [opens one](crate::Outbox::send_first). It fails with
    /// `NotConnected` instead if the pool routes by token, or if you [accept clients yourself](Self::set_manual_accept)
    /// and have not accepted this one. A broadcast or multicast address is sent to either way.
    ///
    /// As with any UDP send, success does not mean delivery. While there is no router, the datagram is lost and
    /// [counted](Self::losses).
    ///
    /// The call fails if a new address has no route, or if the datagram is too long for its path and
    /// [may not be fragmented](Self::set_dont_fragment). A node that is not in the router's network namespace cannot foresee
    /// either: its datagram is counted as lost, and [`take_error`](Self::take_error) tells of the missing route.
    pub fn send_to(&self, payload: &[u8], peer: impl ToSocketAddrs) -> io::Result<usize> {
        let peer = resolve(peer)?;
        self.send(payload.len(), |writer| writer.send_to(payload, peer))
    }

    /// Sends as [`send_to`](Self::send_to) does, but gives this one datagram another [TOS](Self::set_tos).
    pub fn send_with_tos(&self, payload: &[u8], peer: impl ToSocketAddrs, tos: u8) -> io::Result<usize> {
        let peer = resolve(peer)?;
        self.send(payload.len(), |writer| {
            let usual_tos = writer.outbox().tos();
            writer.outbox().set_tos(tos);
            let outcome = writer.send_to(payload, peer);
            writer.outbox().set_tos(usual_tos);
            outcome
        })
    }

    /// Sends a datagram to an address that you trust, such as a master server's, and returns its length. The session
    /// with that address is opened if need be and admitted, even if you [accept clients yourself](Self::set_manual_accept).
    pub fn send_first(&self, payload: &[u8], peer: impl ToSocketAddrs) -> io::Result<usize> {
        let peer = resolve(peer)?;
        self.send(payload.len(), |writer| writer.send_first(payload, peer))
    }

    /// Declares that the client at this address is real, as [`Outbox::accept`](crate::Outbox::accept) does. It fails
    /// with `NotConnected` if the address has no session, or has only [brought another address's token](Self::moved_from).
    pub fn accept(&self, peer: SocketAddr) -> io::Result<()> {
        self.write(|writer| writer.approve(canonical(peer), Approval::Accept))
    }

    /// Lets a client in as [`accept`](Self::accept) does, but does not vouch for it. Use this if you accept clients
    /// yourself, and your handshake could be completed from a forged address.
    pub fn admit(&self, peer: SocketAddr) -> io::Result<()> {
        self.write(|writer| writer.approve(canonical(peer), Approval::Admit))
    }

    /// In a pool that routes by token, returns the address whose token has come from `peer`, until you
    /// [confirm](Self::confirm_address) `peer`. Meanwhile what you send there is a [challenge](crate::Outbox::challenge_address).
    pub fn moved_from(&self, peer: SocketAddr) -> Option<SocketAddr> {
        lock(&self.shared.writer).moved_from(canonical(peer))
    }

    /// Moves the session whose token has come from `peer` to that address, and accepts it.
    ///
    /// Anybody who has seen a token can send it, and can complete an ordinary handshake. So first make sure that `peer` and
    /// [the session's address](Self::moved_from) are the same player.
    pub fn confirm_address(&self, peer: SocketAddr) -> io::Result<()> {
        self.write(|writer| writer.confirm_address(canonical(peer)))
    }

    /// Ends the sessions with this address, if there are any. The client's next packet opens another.
    pub fn close(&self, peer: SocketAddr) {
        _ = self.write(|writer| {
            writer.close(canonical(peer));
            Ok(())
        });
    }

    /// Hands buffered sends to the router.
    pub fn flush(&self) {
        lock(&self.shared.writer).outbox().flush();
    }

    /// Returns the counts of the packets that were lost on their way to or from this socket, on this host.
    pub fn losses(&self) -> Losses {
        lock(&self.shared.writer).outbox().losses()
    }

    /// Makes a call that sends a datagram of `len` bytes. Where a kernel socket would not fail, the loss is only counted.
    fn send(&self, len: usize, call: impl FnOnce(&mut Writer) -> Result<(), SendError>) -> io::Result<usize> {
        self.write(|writer| match call(writer) {
            Err(SendError::Detached) => {
                writer.outbox().count_unsent();
                Ok(())
            }
            // The outbox has waited for room, and has counted the datagram.
            Err(SendError::Full) if self.may_wait() => Ok(()),
            outcome => outcome,
        })?;
        Ok(len)
    }

    /// Makes a call on the writer once that is up to date, and flushes unless sends are buffered.
    fn write(&self, call: impl FnOnce(&mut Writer) -> Result<(), SendError>) -> io::Result<()> {
        self.catch_up_if_unread()?;
        let mut writer = lock(&self.shared.writer);
        let outcome = call(&mut writer);
        writer.flush_unless_buffered();
        if writer.take_first_sends(UNREAD_FIRST_SENDS) {
            // The next call catches up.
            self.shared.read_at.store(0, Relaxed);
        }
        outcome.map_err(|error| Error::Send(error).into())
    }

    /// Reads the router's events unless a call has lately done so. They tell of sessions, and of the next router.
    #[inline]
    fn catch_up_if_unread(&self) -> io::Result<()> {
        let now = coarse_now();
        if now.saturating_sub(self.shared.read_at.load(Relaxed)) >= UNREAD_AFTER_NS {
            lock(&self.shared.reader).catch_up(&self.shared.writer)?;
            self.shared.read_at.store(now, Relaxed);
        }
        Ok(())
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket").field("port", &self.shared.port).finish_non_exhaustive()
    }
}
