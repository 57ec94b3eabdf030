//! The two kinds of router that a node can have, behind one face: a process of its own, or one inside the node's.

#[cfg(target_os = "linux")]
mod channel;
#[cfg(target_os = "linux")]
pub(crate) mod handshake;
pub(crate) mod local;

use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use net64_abi::control::Welcome;
use net64_engine::{Bell, Ownership};
use shm_ring::Segment;

use crate::Error;
use crate::areas::{ReceiveArea, SendArea};

/// What a router gives a node that it lets in.
pub(crate) struct Grant {
    pub(crate) welcome: Welcome,
    pub(crate) receive_area: ReceiveArea,
    pub(crate) send_area: SendArea,
    /// The [segment](net64_abi::lane) with the node's rings, its counters and its roster.
    pub(crate) segment: Segment,
    /// The bell by which the router wakes a node that polls.
    pub(crate) node_bell: Arc<Bell>,
    /// What to add to the router's times, wrapping, to get this process's.
    pub(crate) clock_shift: u64,
    /// Dropping this tells the router that the node has left, so it comes after the mappings.
    pub(crate) link: Box<dyn Link>,
}

/// All that passes between a node and one router outside their memory. Both halves of the node may call at once.
pub(crate) trait Link: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Has the router read a sending ring. The outboxes are numbered first, and then the rings of commands.
    fn ring(&self, ring: usize);

    /// Fails if the router no longer serves the node. Returns the grant of one that has taken over, if there is one.
    fn check(&self) -> Result<Option<Grant>, Error>;

    /// Whether [`check`](Self::check) would fail. It leaves the reason for that call to find.
    fn has_ended(&self) -> bool;

    /// Makes a [request](net64_abi::control), which may be about a key. It never waits.
    fn request(&self, kind: u16, key: &str);

    /// Takes what the router has said of keys.
    fn take_notices(&self) -> Vec<Ownership>;

    /// Whether a test has stalled the node, which must then be given no events.
    fn is_held_back(&self) -> bool {
        false
    }
}

/// Where a node looks for another router, once its own has gone.
pub(crate) trait Door: Send + Sync {
    /// Asks a new router for what the `last` one gave, without waiting. Returns `None` if no router is listening.
    fn call_again(&self, last: &Welcome, standing: u64) -> Option<Arc<dyn Call>>;

    /// Says that the node has lost its router, and where it waits for the next.
    fn announce_wait(&self);
}

/// A request to attach that a router has yet to answer.
pub(crate) trait Call: Send + Sync {
    /// Returns the answer, if that has come.
    fn answer(self: Arc<Self>) -> Result<Option<Grant>, Error>;

    /// Waits until there is an answer, and returns whether that happened in time.
    fn wait(&self, timeout: Duration) -> bool;
}

/// Writes a line to standard error. Unlike `eprintln`, it does not panic if that is closed.
pub(crate) fn say(line: std::fmt::Arguments<'_>) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
