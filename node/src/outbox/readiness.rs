//! Telling operators whether a node can do its job.

use std::sync::atomic::Ordering;

use net64_abi::lane;

use super::Outbox;

impl Outbox {
    /// Says whether the node can do its job. It cannot, for example, while its database is away. A node starts ready.
    ///
    /// `net64 status` shows a node that is not ready as `not-ready`, and the router's `/ready` does not count it. The
    /// node still gets new sessions, so that it can tell their clients to wait. The call needs no flush, makes no
    /// system call, and holds for later routers too.
    pub fn set_ready(&mut self, is_ready: bool) {
        if self.is_ready != is_ready {
            self.is_ready = is_ready;
            self.publish_readiness();
        }
    }

    /// Tells the current router whether the node is ready.
    pub(super) fn publish_readiness(&self) {
        if let Some(word) = self.attachment().word(lane::NOT_READY) {
            word.store(u64::from(!self.is_ready), Ordering::Relaxed);
        }
    }
}
