//! A node's parts as the preload library needs them. **Internal:** anything here may change in any release.
//!
//! A [preloaded](net64_abi::preload) node lives in a program that knows nothing of it. So it waits for no router, prints
//! nothing, and leaves the choice of its descriptors' numbers to the library.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use net64_abi::control::Hello;
use net64_abi::lane;
use net64_abi::preload::{ASK, ATTACH, Binding, REBIND, Served};
use shm_ring::Signal;

use crate::builder::{Halves, padded, program_name};
use crate::inbox::Receiver;
use crate::link::handshake::{Channel, Routers};
use crate::{Arrival, Error, Event, Outbox, Session, WaitStrategy};

/// The most events that one [`Link::read`] takes.
const BATCH: usize = 64;

/// The secret by which a router knows an attached node. Zeros stand for a node that has yet to attach.
pub type Ticket = [u8; 16];

/// Makes a preloaded node's requests. Each fails at once if there is no router.
pub struct Caller {
    routers: Routers,
    name: [u8; Hello::NAME_BYTES],
}

impl Caller {
    /// Without a `control` path or a `name`, this works them out from the process's environment as it is now. `relocate` is
    /// given each descriptor that the node is to keep.
    pub fn new(control: Option<PathBuf>, name: Option<&str>, relocate: fn(OwnedFd) -> OwnedFd) -> Self {
        Self { routers: Routers::new(control, relocate), name: name.map_or_else(|| padded(&program_name()), padded) }
    }

    /// Asks whether the node could have these bindings, and returns what the router has bound on their ports.
    pub fn ask(&self, ticket: Ticket, bindings: &[Binding]) -> Result<Vec<Served>, Error> {
        self.routers.exchange(&self.hello(ASK, ticket), bindings)
    }

    /// Attaches a node that has these bindings.
    pub fn attach(&self, bindings: &[Binding]) -> Result<Link, Error> {
        let (grant, channel) = self.routers.attach(self.hello(ATTACH, Ticket::default()), bindings)?;
        let halves = Halves { max_batch: BATCH, wait: WaitStrategy::Sleep, ..Halves::default() };
        let (receiver, out) = halves.open(grant, None)?;
        Ok(Link { receiver, out, channel })
    }

    /// Changes an attached node's bindings, and returns what the router has bound on their ports.
    pub fn rebind(&self, ticket: Ticket, bindings: &[Binding]) -> Result<Vec<Served>, Error> {
        self.routers.exchange(&self.hello(REBIND, ticket), bindings)
    }

    fn hello(&self, claim: u16, ticket: Ticket) -> Hello {
        Hello { claim, port: 0, name: self.name, ticket, flags: Hello::UNLISTED | Hello::KEEP_WHILE_SENDING }
    }
}

/// What a preloaded node hears from its router.
#[allow(missing_docs)]
pub enum News<'a> {
    Opened { session: Session, peer: SocketAddr, local: SocketAddr },
    Datagram { session: Session, peer: SocketAddr, local: SocketAddr, tos: u8, arrived: Arrival, payload: &'a [u8] },
    Closed { session: Session, peer: SocketAddr },
}

/// An attached node. It follows a router that takes over, and ends with one that goes in any other way.
///
/// A child of `fork` does not inherit its memory, so there it must be forgotten and never dropped.
pub struct Link {
    receiver: Receiver,
    out: Outbox,
    channel: Arc<Channel>,
}

impl Link {
    /// The secret by which the router knows this node.
    pub fn ticket(&self) -> Ticket {
        self.receiver.attachment().welcome().ticket
    }

    /// Whether [`read`](Self::read) may find anything. It makes no system call.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.receiver.has_news()
    }

    /// Gives `hear` a batch of news, and admits each new client. If `hear` returns false, that news's session is closed.
    /// Fails once the router has gone and all has been read.
    #[inline]
    pub fn read(&mut self, mut hear: impl FnMut(News<'_>) -> bool) -> Result<(), Error> {
        self.receiver.look(&mut Some(Instant::now()))?;
        // A node that has just woken pays for each page that it touches, so the outbox is left alone if it can be.
        let attachment = self.receiver.attachment();
        let mut needs_flush = attachment.outbox_has_backlog() || !std::ptr::eq(attachment, self.out.attachment());
        if self.receiver.has_batch() {
            let mut events = self.receiver.events();
            for event in &mut events {
                let (session, news) = match event {
                    Event::Packet { session, peer, payload, arrived, info } => {
                        let local = info.local_addr();
                        (session, News::Datagram { session, peer, local, tos: info.tos(), arrived, payload })
                    }
                    Event::Opened { session, peer, info } => {
                        _ = self.out.admit(session);
                        needs_flush = true;
                        (session, News::Opened { session, peer, local: info.local_addr() })
                    }
                    Event::Closed { session, peer, .. } => (session, News::Closed { session, peer }),
                    _ => continue,
                };
                if !hear(news) {
                    self.out.close(session);
                    needs_flush = true;
                }
            }
            self.receiver.read_to(events.cursor());
        }
        if needs_flush {
            self.out.flush();
        }
        Ok(())
    }

    /// Reads what the router has said on the [connection](Self::connection). Fails if the router has gone, though there may
    /// still be news to [read](Self::read).
    pub fn check_router(&mut self) -> Result<(), Error> {
        self.receiver.follow_router_now(&mut |_| true)?;
        self.out.flush();
        Ok(())
    }

    /// Returns whether the router has asked for the node's bindings again, since this was last called.
    pub fn take_rebind_request(&self) -> bool {
        self.receiver.attachment().word(lane::REBIND_WANTED).is_some_and(|word| word.swap(0, Relaxed) != 0)
    }

    /// Shows the router that the process has not been stopped. Call it a few times a second.
    pub fn show_life(&self) {
        self.receiver.attachment().word(lane::SILENCE).inspect(|word| word.store(0, Relaxed));
    }

    /// The socket that is readable when the router has gone or been replaced. It stays the same through a takeover.
    pub fn connection(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// The wake word by which the router announces news.
    #[inline]
    pub fn signal(&self) -> &Signal {
        self.receiver.signal()
    }

    /// Asks the router to make the returned eventfd readable at its next news. Look for news afterwards.
    #[inline]
    pub fn arm_bell(&self) -> BorrowedFd<'_> {
        let attachment = self.receiver.attachment();
        if let Ok(bell) = attachment.signal(lane::NODE_BELL) {
            bell.arm();
        }
        attachment.node_bell().source().as_fd()
    }

    /// Makes that eventfd unreadable.
    pub fn silence_bell(&self) {
        self.receiver.attachment().node_bell().silence();
    }

    /// Counts a datagram that was read from the router, and that the program will never get.
    pub fn count_skipped(&self) {
        self.receiver.count_skipped_packet();
    }

    /// The node's sending half.
    #[inline]
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.out
    }

    /// Wakes the router if it has yet to send what the outbox was given. In a nap it would leave that until the nap's end.
    pub fn hurry_router(&self) {
        self.out.hurry_router();
    }

    /// Waits until the router has sent all that the outbox was given, or for at most `timeout`.
    pub fn wait_until_sent(&mut self, timeout: Duration) {
        self.out.wait_until_sent(timeout);
    }
}
