//! Waking a node, however it sleeps.

mod aio;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aio::Signaller;
use net64_abi::lane;
use rustix::event::EventfdFlags;
use shm_ring::{Segment, Signal};

/// A node's two wake words: one for a futex, and one for an eventfd.
#[derive(Clone)]
pub struct Waker {
    signal: Signal,
    bell: Signal,
    /// The eventfd on which a node that polls waits. It gets a copy when it attaches.
    pub eventfd: Arc<OwnedFd>,
    /// What signals the eventfd of an isolated node, which could make a plain write block.
    signaller: Option<&'static Signaller>,
}

impl Waker {
    pub(crate) fn new(segment: &Segment, is_isolated: bool) -> std::io::Result<Self> {
        let at = |offset| Signal::at(segment, offset).map_err(std::io::Error::other);
        let eventfd = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let signaller = is_isolated.then(Signaller::get).transpose()?;
        Ok(Self { signal: at(lane::NODE_SIGNAL)?, bell: at(lane::NODE_BELL)?, eventfd, signaller })
    }

    /// Wakes the node. That takes a system call only if the node is asleep.
    #[inline]
    pub fn notify(&self) {
        self.signal.notify();
        self.bell.notify_with(|| match self.signaller {
            Some(signaller) => signaller.signal(self.eventfd.as_fd()),
            // A write fails only if the count is about to overflow, and then the node is woken anyway.
            None => _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes()),
        });
    }
}
