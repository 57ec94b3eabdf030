//! Waking a node, however it sleeps.

mod aio;
mod cost;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aio::Signaller;
use cost::WakeCost;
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
    precautions: Option<Arc<Precautions>>,
}

/// What it takes to wake an isolated node.
struct Precautions {
    /// What signals the eventfd, on which the node could make a plain write block.
    signaller: &'static Signaller,
    futex_cost: WakeCost,
    eventfd_cost: WakeCost,
}

impl Waker {
    pub(crate) fn new(segment: &Segment, is_isolated: bool) -> std::io::Result<Self> {
        let at = |offset| Signal::at(segment, offset).map_err(std::io::Error::other);
        let eventfd = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let precautions = is_isolated.then(Signaller::get).transpose()?.map(|signaller| {
            Arc::new(Precautions { signaller, futex_cost: WakeCost::default(), eventfd_cost: WakeCost::default() })
        });
        Ok(Self { signal: at(lane::NODE_SIGNAL)?, bell: at(lane::NODE_BELL)?, eventfd, precautions })
    }

    /// Wakes the node. That takes a system call only if the node is asleep.
    #[inline]
    pub fn notify(&self) {
        match self.precautions.as_deref() {
            None => {
                self.signal.notify();
                // A write fails only if the count is about to overflow, and then the node is woken anyway.
                self.bell.notify_with(|| _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes()));
            }
            Some(Precautions { signaller, futex_cost, eventfd_cost }) => {
                // The outer call keeps the clock from being read for a node that is awake. The inner one wakes it.
                self.signal.notify_with(|| futex_cost.measure(|| self.signal.notify()));
                self.bell.notify_with(|| eventfd_cost.measure(|| signaller.signal(self.eventfd.as_fd())));
            }
        }
    }

    /// Returns whether the node has made its wake-ups so costly that they have been stopped. It should be detached.
    #[inline]
    pub fn is_too_costly(&self) -> bool {
        self.precautions.as_ref().is_some_and(|node| node.futex_cost.is_excessive() || node.eventfd_cost.is_excessive())
    }
}
