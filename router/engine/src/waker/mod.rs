//! Waking a node, however it sleeps.

mod aio;
mod budget;
mod user_wakes;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use net64_abi::lane;
use rustix::event::EventfdFlags;
use shm_ring::{Segment, Signal};
use user_wakes::IsolatedWaker;
pub use user_wakes::UserWakes;

/// A node's two wake words: one for a futex, and one for an eventfd.
#[derive(Clone)]
pub struct Waker {
    signal: Signal,
    bell: Signal,
    /// The eventfd on which a node that polls waits. It gets a copy when it attaches.
    pub eventfd: Arc<OwnedFd>,
    isolated: Option<Arc<IsolatedWaker>>,
}

impl Waker {
    pub(crate) fn new(segment: &Segment, is_isolated: bool) -> std::io::Result<Self> {
        let at = |offset| Signal::at(segment, offset).map_err(std::io::Error::other);
        let signal = at(lane::NODE_SIGNAL)?;
        let bell = at(lane::NODE_BELL)?;
        let eventfd = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let isolated = is_isolated.then(|| IsolatedWaker::new(signal.clone(), bell.clone(), eventfd.clone()));
        Ok(Self { signal, bell, eventfd, isolated: isolated.transpose()?.map(Arc::new) })
    }

    /// Wakes the node. That takes a system call only if the node is asleep.
    #[inline]
    pub fn notify(&self) {
        match &self.isolated {
            None => {
                self.signal.notify();
                // A write fails only if the count is about to overflow, and then the node is woken anyway.
                self.bell.notify_with(|| _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes()));
            }
            Some(isolated) => isolated.notify(),
        }
    }

    /// Charges the wake-ups of an isolated node to its user from now on. Only the first call has an effect.
    pub fn charge_to(&self, user: &Arc<UserWakes>) {
        if let Some(isolated) = &self.isolated {
            isolated.charge_to(user);
        }
    }
}
