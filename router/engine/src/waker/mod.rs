//! Waking a node, however it sleeps.

#[cfg(target_os = "linux")]
mod aio;
mod bell;
#[cfg(target_os = "linux")]
mod budget;
#[cfg(target_os = "linux")]
mod user_wakes;

use std::sync::Arc;

pub use bell::Bell;
use net64_abi::lane;
use shm_ring::{Segment, Signal};
#[cfg(target_os = "linux")]
use user_wakes::IsolatedWaker;
#[cfg(target_os = "linux")]
pub use user_wakes::UserWakes;

/// A node's two wake words: one for a futex, and one for a bell.
#[derive(Clone)]
pub struct Waker {
    signal: Signal,
    bell_word: Signal,
    /// The bell on which a node that polls waits. It gets a copy when it attaches.
    pub bell: Arc<Bell>,
    #[cfg(target_os = "linux")]
    isolated: Option<Arc<IsolatedWaker>>,
}

impl Waker {
    pub(crate) fn new(segment: &Segment) -> std::io::Result<Self> {
        let at = |offset| Signal::at(segment, offset).map_err(std::io::Error::other);
        Ok(Self {
            signal: at(lane::NODE_SIGNAL)?,
            bell_word: at(lane::NODE_BELL)?,
            bell: Arc::new(Bell::new()?),
            #[cfg(target_os = "linux")]
            isolated: None,
        })
    }

    /// Makes this the waker of an isolated node, which must not be able to hold up whoever wakes it.
    #[cfg(target_os = "linux")]
    pub(crate) fn isolated(self) -> std::io::Result<Self> {
        let isolated = IsolatedWaker::new(self.signal.clone(), self.bell_word.clone(), self.bell.clone())?;
        Ok(Self { isolated: Some(Arc::new(isolated)), ..self })
    }

    /// Wakes the node. That takes a system call only if the node is asleep.
    #[inline]
    pub fn notify(&self) {
        #[cfg(target_os = "linux")]
        if let Some(isolated) = &self.isolated {
            return isolated.notify();
        }
        self.signal.notify();
        self.bell_word.notify_with(|| self.bell.ring());
    }

    /// Has the node look at its roster, its standing and its notices. `lanes` is its segment.
    pub fn announce(&self, lanes: &Segment) {
        if let Ok(departures) = lanes.atomic_u64(lane::DEPARTURES) {
            departures.fetch_add(1, std::sync::atomic::Ordering::Release);
        }
        self.notify();
    }

    /// Charges the wake-ups of an isolated node to its user from now on. Only the first call has an effect.
    #[cfg(target_os = "linux")]
    pub fn charge_to(&self, user: &Arc<UserWakes>) {
        if let Some(isolated) = &self.isolated {
            isolated.charge_to(user);
        }
    }
}
