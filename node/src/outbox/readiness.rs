//! Telling the router whether a node can do its job, and whether it wants new sessions.

use std::sync::atomic::Ordering;

use net64_abi::control::Header;
use net64_abi::lane;

use super::Outbox;

impl Outbox {
    /// Says whether the node can do its job. It cannot, for example, while its database is away. A node starts ready.
    ///
    /// `net64 status` shows a node that is not ready as `not-ready`, and the router's `/ready` does not count it. The
    /// node still gets new sessions, so that it can tell their clients to wait, unless it has
    /// [taken over](crate::Builder::takeover) from a node that is still there. The call needs no flush, makes no
    /// system call, and holds for later routers too.
    pub fn set_ready(&mut self, is_ready: bool) {
        if self.is_ready != is_ready {
            self.is_ready = is_ready;
            self.publish_readiness();
        }
    }

    /// Drains this node as `net64 drain` does, or undoes that. It keeps its sessions, and gets no new ones from the moment of
    /// [`Event::Draining`](crate::Event::Draining). The call needs no flush, and holds for later routers too.
    pub fn set_draining(&mut self, is_draining: bool) {
        self.follow_inbox();
        self.is_draining = is_draining;
        self.attachment().link().request(if is_draining { Header::DRAIN } else { Header::SERVE }, "");
    }

    /// Tells a new router what this node has said of itself.
    pub(super) fn repeat_own_state(&self) {
        self.publish_readiness();
        if self.is_draining {
            self.attachment().link().request(Header::DRAIN, "");
        }
    }

    fn publish_readiness(&self) {
        if let Some(word) = self.attachment().word(lane::NOT_READY) {
            word.store(u64::from(!self.is_ready), Ordering::Relaxed);
        }
    }
}
