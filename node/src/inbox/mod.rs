//! The [`Inbox`], and all that receives behind it.
//!
//! A packet's way through the node starts at [`Receiver::look`]. [`lanes`] pops its entry from a ring, and [`events`]
//! turns the entry into an [`Event`](crate::Event). Dropping the [`batch`] gives the frame back.

mod batch;
mod batch_delay;
mod connection;
#[cfg_attr(not(target_os = "linux"), path = "plain_descriptor.rs")]
mod descriptor;
mod events;
mod lanes;
mod overload;
mod parts;
mod peers;
mod receiver;
mod saved;
mod sharing;
mod staleness;
mod updates;
mod wait_times;

use std::fmt;
#[cfg(unix)]
pub(crate) use std::os::fd::OwnedFd as OwnedDescriptor;
#[cfg(windows)]
pub(crate) use std::os::windows::io::OwnedSocket as OwnedDescriptor;
use std::time::Instant;

pub use batch::{Batch, Events};
pub(crate) use connection::Connection;
#[cfg(target_os = "linux")]
pub(crate) use connection::RETRY_INTERVAL;
pub(crate) use lanes::ReceiveLanes;
pub(crate) use peers::Peers;
pub(crate) use receiver::Receiver;
use sharing::InboxShare;
pub(crate) use sharing::OutboxShare;

use crate::Error;

/// The receiving half of a node.
///
/// Each receive call returns one [`Batch`] of events, as soon as there is anything to put in it. A batch has a bounded
/// size, so no flood can keep a node from its tick.
///
/// While there is no router, the calls look for the next one, and otherwise act as if nothing had come. If a router
/// refuses or detaches this node, they first return the events from before that, and then fail.
pub struct Inbox {
    share: InboxShare,
    port: u16,
}

impl Inbox {
    /// Returns an inbox, and what its outbox needs in order to follow the router while the inbox is not being read.
    pub(crate) fn new(receiver: Receiver) -> (Self, OutboxShare) {
        let port = receiver.port();
        let (share, outbox_share) = sharing::share(receiver);
        (Self { share, port }, outbox_share)
    }

    /// The port that this node serves, or the first of them.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether the node had a router when it last checked. The receive calls check ten times a second.
    pub fn is_attached(&self) -> bool {
        self.share.inspect(Receiver::is_attached)
    }

    /// Returns a file descriptor for `poll`, `epoll` or an async runtime, so that you can wait for other things too. On
    /// Windows it is an `OwnedSocket`.
    ///
    /// When the descriptor is readable, call [`try_recv`](Self::try_recv). It stays readable until that returns an empty
    /// batch. Never read from the descriptor itself. It remains valid when the router is replaced.
    ///
    /// About ten times a second it is readable though there are no events, so that the node can check on its router.
    pub fn descriptor(&mut self) -> Result<OwnedDescriptor, Error> {
        self.share.take().descriptor()
    }

    /// Waits until there are events, and returns them. Flush the outbox after each batch, even an empty one.
    ///
    /// The batch is empty if a signal handler has interrupted the wait, or if the outbox needs a flush. It needs one
    /// when the node has just moved to another router or found `net64-cluster`, or when the last flush did not find room
    /// for everything.
    pub fn recv(&mut self) -> Result<Batch<'_>, Error> {
        Batch::receive(self.share.take(), |receiver| receiver.wait_for_batch(None))
    }

    /// Waits until there are events or it is `deadline`. Events that are already there are returned even after the
    /// deadline.
    ///
    /// The batch is empty if nothing came in time, or for the reasons that [`recv`](Self::recv) gives.
    pub fn recv_until(&mut self, deadline: Instant) -> Result<Batch<'_>, Error> {
        Batch::receive(self.share.take(), |receiver| receiver.wait_for_batch(Some(deadline)))
    }

    /// Returns the events that are already there, without waiting. The batch may be empty.
    ///
    /// The cheapest way to run a node is to sleep until each tick and then call this. The router notices that rhythm,
    /// and under heavy traffic it sleeps too while packets collect. That can delay a packet by a 32nd of the tick, and
    /// by default by at most half a millisecond.
    pub fn try_recv(&mut self) -> Result<Batch<'_>, Error> {
        Batch::receive(self.share.take(), Receiver::poll_for_batch)
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("port", &self.port).finish_non_exhaustive()
    }
}
